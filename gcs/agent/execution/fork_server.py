"""A small process that forks each shim, which is ten times as fast as starting a Python for it.

The agent cannot fork them itself, since it is large and has threads. The server first says why it
will not serve, which is usually nothing. The agent then sends a byte with descriptors, and a
`Request`, and is answered with a process id or a negated errno.
"""

import errno
import fcntl
import marshal
import os
import resource
import select
import signal
import socket
import sys
from contextlib import suppress
from typing import NamedTuple

from gcs.agent.execution import shim

_MOST_DESCRIPTORS = 16
_SWEEP_MILLISECONDS = 10


class Request(NamedTuple):
    """Its descriptors are the control socket, the folder, those for `numbers`, and any deadline."""

    command: list[bytes]
    """If it is empty, `main` returns in the shim's child."""
    env: dict[bytes, bytes]
    numbers: list[int]
    """Under which the command inherits descriptors."""


class _Server:
    def __init__(self, agent: socket.socket) -> None:
        self._agent, self._requests = agent, agent.makefile("rb")
        self._wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._controls: dict[int, int] = {}
        """The control socket of each shim, by its process id."""

    def serve(self) -> Request | None:
        """Return once the agent has let go and the last shim has ended, or in a shim's child."""
        signal.set_wakeup_fd(self._wakeup[1], warn_on_full_buffer=False)
        for number in shim.CAUGHT:
            signal.signal(number, lambda *_: None)
        poll, sweeping, wanted = select.poll(), False, True
        for descriptor in (self._agent.fileno(), self._wakeup[0]):
            poll.register(descriptor, select.POLLIN)
        while wanted or self._controls:
            ready = dict(poll.poll(_SWEEP_MILLISECONDS if sweeping else None))
            if self._agent.fileno() in ready:
                try:
                    if request := self._answer():
                        return request
                except (ConnectionError, EOFError):
                    wanted = False
                    poll.unregister(self._agent)
            if self._wakeup[0] in ready:
                os.read(self._wakeup[0], 4096)
            if sweeping or self._wakeup[0] in ready:
                sweeping = sum(map(self._reap, list(self._controls))) > 0
        return None

    def _answer(self) -> Request | None:
        byte, descriptors, _, _ = socket.recv_fds(self._agent, 1, _MOST_DESCRIPTORS)
        if not byte:
            raise EOFError
        request = Request(*marshal.load(self._requests))
        try:
            pid = os.fork()
        except OSError as error:
            pid = -(error.errno or errno.EAGAIN)
        if not pid:
            self._become_shim(request, descriptors)
            return request
        if pid > 0:
            self._controls[pid] = descriptors.pop(0)
        for descriptor in descriptors:
            os.close(descriptor)
        self._agent.sendall(marshal.dumps(pid))
        return None

    def _become_shim(self, request: Request, received: list[int]) -> None:
        """It returns only in the child of a shim that has no command."""
        try:
            os.setsid()
            self._agent.detach()
            signal.set_wakeup_fd(-1)
            # Out of the way first, since one may have the number that another is to get.
            above = max(request.numbers) + 1
            control, folder, *rest = (
                fcntl.fcntl(d, fcntl.F_DUPFD_CLOEXEC, above) for d in received
            )
            for descriptor in (*received, *self._controls.values(), *self._wakeup):
                os.close(descriptor)
            for number in request.numbers:
                os.dup2(descriptor := rest.pop(0), number)
                os.close(descriptor)
            os.fchdir(folder)
            os.close(folder)
            with suppress(ConnectionError):  # The agent has died, and the command has been ended.
                if shim.main(request.command, request.env, control, *rest):
                    return
            os._exit(0)
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(1)

    def _reap(self, pid: int) -> bool:
        """Finish the work of a shim that was killed. Returns whether some of that is left."""
        # Until it is waited for, its id cannot come to mean another session.
        if not (ended := os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)):
            return False
        if ended.si_status and shim.kill_session(pid):
            return True
        control = self._controls.pop(pid)
        if code := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]):
            with suppress(ConnectionError):
                shim.report(control, code)
        os.close(control)
        return False


def main(refusal: str = "") -> Request | None:
    """Serve the socket that is the standard input, which each shim replaces with its own."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    agent = socket.socket(fileno=0)
    with suppress(ConnectionError):
        agent.sendall(marshal.dumps(refusal))
    return None if refusal else _Server(agent).serve()
