"""A process that runs in a bundle, with all of its descendants."""

import asyncio
import fcntl
import math
import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Protocol

from gcs.agent.execution import shim
from gcs_common.model.errors import GcsError
from gcs_protos.v1.work_pb2 import Ending

_SHIM = (sys.executable, "-I", "-S", shim.__file__)
_CHUNK = 1 << 16
_TERMINAL_READS = 64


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
        stdin: int = subprocess.DEVNULL,
        terminal: int | None = None,
        line_wait: float = math.inf,
        deadline: int | None = None,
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
            descriptors = [control.fileno(), *([] if deadline is None else [deadline])]
            self._shim = subprocess.Popen(
                [*_SHIM, ",".join(map(str, descriptors)), *command],
                stdin=stdin,
                stdout=subprocess.PIPE if terminal is None else stdin,
                stderr=subprocess.PIPE,
                env={**env, "PWD": cwd} if cwd else env,
                cwd=cwd,
                pass_fds=[*descriptors, *pass_fds],
                start_new_session=True,
            )
            ours.pop_all()
        self.shim_pid = self._shim.pid
        stdout = self._shim.stdout if terminal is None else os.fdopen(os.dup(terminal), "rb")
        self._pipes = [pipe for pipe in (stdout, self._shim.stderr) if pipe]
        self._partial_lines = {pipe.fileno(): b"" for pipe in self._pipes}
        self._stderr = self._pipes[1].fileno()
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
        reaped = self._loop.run_in_executor(None, self._reap, report)
        reaped.add_done_callback(lambda _: self._finish(reaped.result(), b"!" in report))

    def _reap(self, report: bytes) -> int:
        """Wait for the shim. If it was killed before it could report, kill its session."""
        # Until it is waited for, its id cannot come to mean another session.
        while not report and _kill_session(self.shim_pid):
            time.sleep(0.01)
        own_code = self._shim.wait()
        return int(report.rstrip(b"!") or own_code)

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


def _kill_session(leader: int) -> bool:
    """Kill the members of a session, and say whether any had yet to end."""
    found = False
    for entry in Path("/proc").iterdir():
        with suppress(OSError, ValueError):
            if os.getsid(pid := int(entry.name)) == leader:
                state = (entry / "stat").read_bytes().rpartition(b") ")[2][:1]
                os.kill(pid, signal.SIGKILL)
                found |= state != b"Z"
    return found


def _oom_kills() -> str:
    """How many processes the kernel has killed for memory, where it tells."""
    with suppress(OSError):
        return Path("/proc/vmstat").read_text().partition("\noom_kill ")[2].partition("\n")[0]
    return ""
