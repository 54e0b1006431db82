"""The agent's end of a fork server."""

import marshal
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from gcs.agent.execution import environment, fork_server

_ROOT = str(Path(fork_server.__file__).parents[fork_server.__name__.count(".")])
# Without `site`, whose hooks could start threads or make each shim larger.
_MAIN = f"import sys; sys.path.append(sys.argv[1]); import {fork_server.__name__} as s; s.main()"
_BARE = (sys.executable, "-I", "-S", "-c", _MAIN, _ROOT)
_ANSWER_SECONDS = 10.0


class Spawner:
    """Starts the server when it is first needed, and again if it has been killed."""

    def __init__(self, server_command: Sequence[str] = _BARE) -> None:
        self._server_command = server_command
        self._server: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def start(self) -> None:
        """Wait until the server serves, or raise an `OSError` that says why it does not."""
        if self._server and self._server[0].poll() is not None:
            self._stop()
        if self._server is None:
            self._server = _start(self._server_command)
            try:
                refusal = marshal.loads(self._server[1].recv(4096))
            except (OSError, EOFError) as error:
                refusal = f"the process that forks shims has not started: {error}"
            if refusal:
                self._stop()
                raise OSError(refusal)

    def close(self) -> None:
        """Let the server end, which it does after the last of its shims."""
        if self._server is not None:
            (process, connection), self._server = self._server, None
            connection.close()
            threading.Thread(target=process.wait, name="gcs-reaper", daemon=True).start()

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
        self.start()
        assert self._server
        _, connection = self._server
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


def _start(command: Sequence[str]) -> tuple[subprocess.Popen[bytes], socket.socket]:
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            command,
            stdin=theirs.fileno(),
            stdout=subprocess.DEVNULL,
            env=environment.inherited(1),
            start_new_session=True,
        )
    ours.settimeout(_ANSWER_SECONDS)
    return process, ours
