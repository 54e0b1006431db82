"""The agent's end of the fork server."""

import marshal
import os
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from gcs.agent.execution import environment, fork_server

_ROOT = str(Path(fork_server.__file__).parents[fork_server.__name__.count(".")])
# Without `site`, whose hooks could start threads or make each shim larger.
_MAIN = f"import sys; sys.path.append(sys.argv[1]); import {fork_server.__name__} as s; s.main()"
_ANSWER_SECONDS = 10.0


class Spawner:
    """Starts the server when it is first needed, and again if it has been killed."""

    def __init__(self) -> None:
        self._server: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def spawn(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        cwd: str,
        inherited: Mapping[int, int],
        control: int,
        deadline: int | None,
    ) -> int:
        """Start a shim, and return its id. `inherited` has descriptors by their numbers there."""
        request = fork_server.Request(
            [os.fsencode(word) for word in command],
            {os.fsencode(name): os.fsencode(value) for name, value in env.items()},
            list(inherited),
        )
        with ExitStack() as stack:
            stack.callback(os.close, folder := os.open(cwd, os.O_PATH | os.O_DIRECTORY))
            descriptors = [control, folder, *inherited.values()]
            pid = self._ask(request, descriptors if deadline is None else [*descriptors, deadline])
        if pid <= 0:
            raise OSError(-pid, os.strerror(-pid))
        return pid

    def _ask(self, request: fork_server.Request, descriptors: list[int]) -> int:
        if self._server and self._server[0].poll() is not None:
            self._stop()
        _, connection = self._server = self._server or _start()
        try:
            socket.send_fds(connection, [b"."], descriptors)
            connection.sendall(marshal.dumps(tuple(request)))
            return int(marshal.loads(connection.recv(64)))
        except (OSError, EOFError) as error:  # It may have forked, so it is not asked again.
            self._stop()
            raise OSError(f"the process that forks shims has failed: {error}") from None

    def _stop(self) -> None:
        assert self._server
        (process, connection), self._server = self._server, None
        connection.close()
        process.kill()
        process.wait()


def _start() -> tuple[subprocess.Popen[bytes], socket.socket]:
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _MAIN, _ROOT],
            stdin=theirs.fileno(),
            stdout=subprocess.DEVNULL,
            env=environment.inherited(1),
            start_new_session=True,
        )
    ours.settimeout(_ANSWER_SECONDS)
    return process, ours
