"""A command that someone runs beside a rank, to look inside a job."""

import asyncio
import fcntl
import os
import struct
import termios
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

from gcs.agent.execution.process import ProcessTree
from gcs.rpc import Call
from gcs_common.model.errors import FailedPrecondition
from gcs_protos.v1 import task_service_pb2 as pb
from gcs_protos.v1.work_pb2 import Ending


class ExecSession:
    """Joins a call to a process, byte for byte. The end of either ends the other."""

    def __init__(self, call: Call[Any], request: pb.ExecRequest) -> None:
        self._call, self._request = call, request
        self._loop = asyncio.get_running_loop()
        self._on_terminal = request.HasField("terminal")
        self._input: int | None = None
        self._unsent: deque[tuple[memoryview, bool, Call[Any]]] = deque()

    def start(self, env: dict[str, str], cwd: str, deadline: int) -> ProcessTree:
        """Start the command, on a terminal or on pipes."""
        request = self._request
        if self._on_terminal:
            env["TERM"] = request.terminal.term or "xterm"
        try:
            process = self._spawn(request.command, env, cwd, deadline)
        except (OSError, ValueError) as error:
            self._close_input()
            raise FailedPrecondition(f"the command could not be started: {error}") from None
        process.sink = self
        process.when_ended(self._end)
        self._call.on_close(process.kill)
        self._call.send(pb.ExecResponse())
        return process

    def take_input(self, call: Call[Any], request: pb.SendInputRequest) -> None:
        """Write to the command, and answer once it has taken that."""
        if request.HasField("terminal") and self._on_terminal and self._input is not None:
            _resize(self._input, request.terminal)
        # A terminal has no end, only a key that stands for one.
        data = request.data + b"\x04" * (request.end and self._on_terminal)
        self._unsent.append((memoryview(data), request.end and not self._on_terminal, call))
        self._send()

    def write(self, stderr: bool, lines: bytes) -> None:
        """See `OutputSink`."""
        self._call.send(pb.ExecResponse(stderr=lines) if stderr else pb.ExecResponse(stdout=lines))

    async def room(self) -> None:
        """See `OutputSink`."""
        await self._call.drained()

    def _spawn(
        self, command: Sequence[str], env: dict[str, str], cwd: str, deadline: int
    ) -> ProcessTree:
        with ExitStack() as theirs:
            if self._on_terminal:
                self._input, stdin = os.openpty()
                _resize(self._input, self._request.terminal)
            else:
                stdin, self._input = os.pipe()
            theirs.callback(os.close, stdin)
            os.set_blocking(self._input, False)
            terminal = self._input if self._on_terminal else None
            if not (self._request.stdin or self._on_terminal):
                self._close_input()
            return ProcessTree(
                command, env, cwd, stdin=stdin, terminal=terminal, line_wait=0, deadline=deadline
            )

    def _send(self) -> None:
        if self._input is not None:
            self._loop.remove_writer(self._input)
        while self._unsent:
            data, is_last, call = self._unsent.popleft()
            sent = len(data)
            if self._input is not None:
                with suppress(OSError):  # It has closed its input, and will hear no more.
                    sent = _write(self._input, data)
            if sent < len(data) and self._input is not None:
                self._unsent.appendleft((data[sent:], is_last, call))
                self._loop.add_writer(self._input, self._send)
                return
            if is_last:
                self._close_input()
            call.finish(pb.SendInputResponse())

    def _close_input(self) -> None:
        if self._input is not None:
            self._loop.remove_writer(self._input)
            os.close(self._input)
            self._input = None

    def _end(self, status: Ending) -> None:
        self._close_input()
        self._send()
        self._call.finish(pb.ExecResponse(ending=status))


def _write(descriptor: int, data: memoryview) -> int:
    try:
        return os.write(descriptor, data)
    except BlockingIOError:
        return 0


def _resize(descriptor: int, size: pb.Terminal) -> None:
    rows, columns = min(size.rows, 0xFFFF), min(size.columns, 0xFFFF)
    fcntl.ioctl(descriptor, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))
