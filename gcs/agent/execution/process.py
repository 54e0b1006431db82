"""A process that runs in a bundle, with all of its descendants."""

import asyncio
import fcntl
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

from gcs_protos.v1.work_pb2 import Ending

_SHIM = (sys.executable, "-I", "-S", str(Path(__file__).with_name("shim.py")))
_CHUNK = 1 << 16


class OutputSink(Protocol):
    """Takes what a process writes."""

    def write(self, stderr: bool, lines: bytes) -> None:
        """Take whole lines."""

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
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[Ending] = self._loop.create_future()
        self.sink: OutputSink | None = None
        """Without one, output is dropped."""
        self.killed = False
        self._kill_status: Ending | None = None
        self._oom_kills = _oom_kills()
        with ExitStack() as theirs, ExitStack() as ours:
            self._control, control = socket.socketpair()
            ours.enter_context(self._control)
            theirs.enter_context(control)
            self._shim = subprocess.Popen(
                [*_SHIM, str(control.fileno()), *command],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=env,
                cwd=cwd,
                pass_fds=[control.fileno(), *pass_fds],
                start_new_session=True,
            )
            ours.pop_all()
        self.shim_pid = self._shim.pid
        self._pipes = [pipe for pipe in (self._shim.stdout, self._shim.stderr) if pipe]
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

    def send_signal(self, number: int) -> None:
        """Signal the process itself or, if it is a wrapper that dies of that, what it ran."""
        with suppress(OSError):
            self._control.send(bytes([number]), socket.MSG_DONTWAIT)

    def kill(self, status: Ending | None = None) -> None:
        """End it and its descendants now. `status` is reported in place of its exit code."""
        if not self.killed:
            self.killed, self._kill_status = True, status
            with suppress(OSError):
                self._control.shutdown(socket.SHUT_WR)

    def flush(self) -> None:
        """Pass on all that it has written so far, even the start of a line."""
        for descriptor, _ in self._written.poll(0):
            self._read(descriptor, fcntl.fcntl(descriptor, fcntl.F_GETPIPE_SZ))
        for descriptor, rest in self._partial_lines.items():
            if rest:
                self._partial_lines[descriptor] = b""
                self._emit(descriptor, rest)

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

    def _read(self, descriptor: int, most: int) -> None:
        try:
            chunk = os.read(descriptor, most)
        except BlockingIOError:
            return
        if not chunk:
            self._loop.remove_reader(descriptor)
        self._unchecked += len(chunk)
        text = self._partial_lines[descriptor] + chunk
        # A carriage return ends a progress bar's line, unless a line feed may still follow it.
        end = max(text.rfind(b"\n"), text.rfind(b"\r", 0, -1)) + 1
        if len(text) - end > 16 * _CHUNK:
            end = len(text)
        self._partial_lines[descriptor] = text[end:]
        self._emit(descriptor, text[:end])

    def _emit(self, descriptor: int, lines: bytes) -> None:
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
