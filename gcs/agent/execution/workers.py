"""The agent's end of a worker process."""

import math
import pickle
import socket
import sys
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from gcs.agent.execution.process import OutputSink, ProcessTree
from gcs.agent.execution.spawner import Spawner
from gcs.agent.execution.worker_main import CALL, REPLY, SETUP
from gcs_common.work.pickling import PART_BYTES
from gcs_protos.v1.work_pb2 import Ending

_MAIN = (sys.executable, "-P", "-m", "gcs.agent.execution.worker_main")
_FIRST_READ = 1 << 16


class Caller(OutputSink, Protocol):
    """Whoever waits for a worker's answer, and takes its output."""

    def take_part(self, part: bytes) -> None:
        """Take bytes of a large payload, which come before those in the exit status."""

    def end(self, status: Ending) -> None:
        """Take the function's answer, or else the end of the process."""


class Worker(ProcessTree):
    """A process that runs one function at a time, once it has been set up."""

    def __init__(
        self,
        env: Mapping[str, str],
        cwd: str,
        line_wait: float = math.inf,
        *,
        deadline: int | None = None,
        template: Spawner | None = None,
    ) -> None:
        """With a `template`, it is a fork of that and has its variables. Otherwise it is new."""
        self._channel, theirs = socket.socketpair()
        with theirs:
            theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 * PART_BYTES)
            super().__init__(
                () if template else (*_MAIN, str(theirs.fileno())),
                env,
                cwd,
                [theirs.fileno()],
                line_wait=line_wait,
                deadline=deadline,
                spawner=template,
            )
        self._channel.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 * PART_BYTES)
        self._channel.setblocking(False)
        self._caller: Caller | None = None
        self._unsent: deque[tuple[memoryview, Callable[[], object] | None]] = deque()
        self._blocked = False
        self._header = b""
        self._unread = 0
        self._loop.add_reader(self._channel, self._receive)
        self.when_ended(self._close)

    def set_up(self, variables: dict[str, str], cwd: str, paths: Sequence[str]) -> None:
        """Give it further variables, its folder, and the first entries for `sys.path`."""
        setup = pickle.dumps((variables, cwd, [str(Path(cwd, path)) for path in paths]))
        self.feed(SETUP.pack(len(setup)) + setup)

    def call(
        self,
        caller: Caller,
        call: bytes,
        more: int,
        roster: int,
        submit_time: float,
        function: int = 0,
    ) -> None:
        """Run a pickled call, of which `more` bytes will follow through `feed`. See `CALL`."""
        self.sink = self._caller = caller
        self.feed(CALL.pack(len(call) + more, submit_time, roster, function) + call)

    def feed(self, part: bytes, on_taken: Callable[[], object] | None = None) -> None:
        """Write to the process, and call back once that is done or has no more point."""
        self._unsent.append((memoryview(part), on_taken))
        if not self._blocked:
            self._send()

    def dismiss(self) -> None:
        """Let the process exit as a Python program does."""
        with suppress(OSError):
            self._channel.shutdown(socket.SHUT_WR)

    def _send(self) -> None:
        while self._unsent:
            part, on_taken = self._unsent.popleft()
            try:
                sent = self._channel.send(part)
            except BlockingIOError:
                sent = 0
            except OSError:
                sent = len(part)  # The process is ending, which the caller will hear of.
            if sent < len(part):
                self._unsent.appendleft((part[sent:], on_taken))
                break
            if on_taken is not None:
                on_taken()
        if self._blocked != bool(self._unsent):
            self._blocked = not self._blocked
            if self._blocked:
                self._loop.add_writer(self._channel, self._send)
            else:
                self._loop.remove_writer(self._channel)

    def _receive(self) -> None:
        try:
            chunk = self._channel.recv(min(self._unread, PART_BYTES) or _FIRST_READ)
        except ConnectionError:
            chunk = b""
        if not chunk or self._caller is None:
            self._loop.remove_reader(self._channel)
            return
        if not self._unread:
            # The header is the start of one write, and far too short to be split.
            self._header, chunk = chunk[: REPLY.size], chunk[REPLY.size :]
            self._unread = REPLY.unpack(self._header)[0]
        self._unread -= len(chunk)
        if self._unread:
            self._caller.take_part(chunk)
            return
        _, raised, saw_notice = REPLY.unpack(self._header)
        kind = Ending.RAISED if raised else Ending.RETURNED
        self.flush()
        self._answer(Ending(kind=kind, payload=chunk, gave_way=saw_notice))

    def _answer(self, status: Ending) -> None:
        caller, self._caller = self._caller, None
        if caller is not None:
            caller.end(status)

    def _close(self, status: Ending) -> None:
        self._send()
        self._loop.remove_reader(self._channel)
        self._loop.remove_writer(self._channel)
        self._blocked = False
        self._channel.close()
        self._answer(status)
