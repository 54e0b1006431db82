"""A process that runs in a bundle, with all of its descendants."""

import asyncio
import fcntl
import io
import math
import os
import select
import signal
import socket
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Protocol

from gcs.agent.execution import shim
from gcs.agent.execution.spawner import Spawner
from gcs_common.model.errors import GcsError
from gcs_protos.v1.work_pb2 import Ending

_CHUNK = 1 << 16
_TERMINAL_READS = 64

_spawner = Spawner()


class OutputSink(Protocol):
    """Takes what a process writes."""

    def write(self, stderr: bool, lines: bytes) -> None:
        """Take lines, which are whole unless the process has a `line_wait`."""

    async def room(self) -> None:
        """Wait until more may be written."""


class ProcessTree:
    """Starts at once. `ended` is done when none of its descendants is left."""

    def __init__(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        cwd: str | None,
        pass_fds: Sequence[int] = (),
        *,
        stdin: int | None = None,
        terminal: int | None = None,
        line_wait: float = math.inf,
        deadline: int | None = None,
        spawner: Spawner | None = None,
    ) -> None:
        """`terminal` is the other end of `stdin`, if that is one.

        The start of a line is passed on once it has waited `line_wait` seconds for its end. All is
        frozen while the time is past in the `DeadlineFile` whose descriptor is `deadline`.
        """
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[Ending] = self._loop.create_future()
        self.sink: OutputSink | None = None
        """Without one, output is dropped."""
        self.killed = False
        self._line_wait = line_wait
        self._line_timers: dict[int, asyncio.TimerHandle] = {}
        self._kill_status: Ending | None = None
        self._oom_kills = _oom_kills()
        with ExitStack() as theirs, ExitStack() as ours:
            self._control, control = socket.socketpair()
            ours.enter_context(self._control)
            theirs.enter_context(control)
            if stdin is None:
                theirs.callback(os.close, stdin := os.open(os.devnull, os.O_RDWR))

            def pipe() -> tuple[io.FileIO, int]:
                reader, writer = os.pipe()
                theirs.callback(os.close, writer)
                return ours.enter_context(io.FileIO(reader)), writer

            if terminal is None:
                output, stdout = pipe()
            else:
                output, stdout = ours.enter_context(io.FileIO(os.dup(terminal))), stdin
            errors, stderr = pipe()
            self.shim_pid = (spawner or _spawner).spawn(
                command,
                {**env, "PWD": cwd} if cwd else env,
                cwd or os.curdir,
                {0: stdin, 1: stdout, 2: stderr} | {number: number for number in pass_fds},
                control.fileno(),
                deadline,
            )
            ours.pop_all()
        self._pipes = (output, errors)
        self._partial_lines = {pipe.fileno(): b"" for pipe in self._pipes}
        self._stderr = errors.fileno()
        self._written = select.poll()
        self._unchecked = 0
        """The bytes read since the sink last had room."""
        self._pause: asyncio.Task[None] | None = None
        for descriptor in self._partial_lines:
            os.set_blocking(descriptor, False)
            self._written.register(descriptor, select.POLLIN)
            self._loop.add_reader(descriptor, self._on_readable, descriptor)
        self._loop.add_reader(self._control, self._on_exit)

    def when_ended(self, callback: Callable[[Ending], object]) -> None:
        """Have a callback told of the exit status."""
        self.ended.add_done_callback(lambda ended: callback(ended.result()))

    def forget_oom_kills(self) -> None:
        """Keep the kernel's earlier kills from being taken for the cause of this one's end."""
        self._oom_kills = _oom_kills()

    def send_signal(self, number: int, ending: bool = True) -> None:
        """Signal the program, through any shell that wraps it. If `ending`, a kill will follow."""
        with suppress(OSError):
            self._control.send(bytes([number + shim.MERELY * (not ending)]), socket.MSG_DONTWAIT)

    def withdraw_signal(self) -> None:
        """Say that no kill will follow after all."""
        self.send_signal(shim.WITHDRAWN)

    def kill(self, status: Ending | None = None) -> None:
        """End it and its descendants now. `status` is reported in place of its exit code."""
        if not self.killed:
            self.killed, self._kill_status = True, status
            with suppress(OSError):
                self._control.shutdown(socket.SHUT_WR)

    def flush(self) -> None:
        """Pass on all that it has written so far, even the start of a line."""
        for descriptor, _ in self._written.poll(0):
            if os.isatty(descriptor):  # It gives a few kilobytes at a time.
                all(self._read(descriptor, _CHUNK) for _ in range(_TERMINAL_READS))
            else:
                self._read(descriptor, fcntl.fcntl(descriptor, fcntl.F_GETPIPE_SZ))
        for descriptor in self._partial_lines:
            self._pass_on(descriptor, self._partial_lines[descriptor], b"")

    def _on_readable(self, descriptor: int) -> None:
        self._read(descriptor, _CHUNK)
        if self._unchecked > 4 * _CHUNK and self.sink is not None and self._pause is None:
            self._pause = self._loop.create_task(self._await_room(self.sink))

    async def _await_room(self, sink: OutputSink) -> None:
        for descriptor in self._partial_lines:
            self._loop.remove_reader(descriptor)
        await sink.room()
        self._pause, self._unchecked = None, 0
        for descriptor in self._partial_lines:
            self._loop.add_reader(descriptor, self._on_readable, descriptor)

    def _read(self, descriptor: int, most: int) -> bool:
        try:
            chunk = os.read(descriptor, most)
        except BlockingIOError:
            return False
        except OSError:  # This is how a terminal ends.
            chunk = b""
        if not chunk:
            self._loop.remove_reader(descriptor)
        self._unchecked += len(chunk)
        text = self._partial_lines[descriptor] + chunk
        # A carriage return ends a progress bar's line, unless a line feed may still follow it.
        end = max(text.rfind(b"\n"), text.rfind(b"\r", 0, -1)) + 1
        if len(text) - end > 16 * _CHUNK or not self._line_wait:
            end = len(text)
        self._pass_on(descriptor, text[:end], text[end:])
        return bool(chunk)

    def _pass_on(self, descriptor: int, lines: bytes, rest: bytes) -> None:
        self._partial_lines[descriptor] = rest
        if lines and (timer := self._line_timers.pop(descriptor, None)):
            timer.cancel()
        if rest and descriptor not in self._line_timers and self._line_wait < math.inf:
            self._line_timers[descriptor] = self._loop.call_later(
                self._line_wait,
                lambda: self._pass_on(descriptor, self._partial_lines[descriptor], b""),
            )
        if lines and self.sink is not None:
            self.sink.write(descriptor == self._stderr, lines)

    def _on_exit(self) -> None:
        report = b""
        with suppress(ConnectionError):
            report = self._control.recv(16)
        self._loop.remove_reader(self._control)
        self._control.close()
        self._finish(*shim.parse_report(report))

    def _finish(self, exit_code: int, preempted: bool) -> None:
        if self._pause is not None:
            self._pause.cancel()
        self.flush()
        for pipe in self._pipes:
            self._loop.remove_reader(pipe)
            self._written.unregister(pipe)
            pipe.close()
        status = self._kill_status or Ending(kind=Ending.EXITED, exit_code=exit_code)
        status.gave_way |= preempted and not self.killed
        if exit_code == -signal.SIGKILL and not self.killed and _oom_kills() != self._oom_kills:
            status = Ending(kind=Ending.OUT_OF_MEMORY, detail="the kernel killed it")
        self.killed = True
        self.ended.set_result(status)


def has_failed(status: Ending) -> bool:
    """Whether work ended badly, and not because its bundle was taken away."""
    if status.kind == Ending.EXITED:
        return status.exit_code != 0
    return status.kind not in (Ending.RETURNED, Ending.RELEASED)


def not_started(error: Exception) -> Ending:
    """The exit status of work whose start raised this, even if that is the agent's own fault."""
    expected = isinstance(error, GcsError | OSError | ValueError)
    return Ending(kind=Ending.NOT_STARTED, detail=str(error) if expected else repr(error))


def _oom_kills() -> str:
    """How many processes the kernel has killed for memory, where it tells."""
    with suppress(OSError):
        return Path("/proc/vmstat").read_text().partition("\noom_kill ")[2].partition("\n")[0]
    return ""
