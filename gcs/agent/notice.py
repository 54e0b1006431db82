"""Runs the command that says when this machine is about to go, as a spot machine's cloud does."""

import asyncio
import signal
import time
from contextlib import suppress
from datetime import UTC, datetime

import structlog

from gcs.agent.execution import environment
from gcs.agent.execution.process import ProcessTree
from gcs.agent.execution.tail import Tail, last_line
from gcs.config.amounts import parse_seconds
from gcs_common.model.errors import InvalidArgument, quote

log = structlog.get_logger()

_RETRY_SECONDS = 5.0
_ANSWER_SECONDS = 3.0
_UNIX_TIME = 1e9
"""A number above this is a moment, since as a duration it would be over thirty years."""
_LONGEST_NOTICE = 30 * 86400
"""A later deadline is a slip, such as milliseconds, and work would wait for it without saving."""


class NoticeCommand:
    """Runs a shell command until it succeeds. Its last line is the deadline."""

    def __init__(self, command: str | None, default: float) -> None:
        command = (command or "").strip()  # A shell succeeds at once with a blank one.
        self._default = default
        self._process: ProcessTree | None = None
        self._tail = Tail()
        self._terminated = False
        self.seconds_left: asyncio.Future[float] = (
            asyncio.create_task(self._run(command)) if command else asyncio.Future()
        )
        """Done when the notice comes."""

    async def terminate(self) -> float:
        """Pass SIGTERM on, and return the seconds that the command then gives, or the default."""
        self._terminated = True
        if self._process is None:
            return self._default
        self._process.send_signal(signal.SIGTERM)
        await asyncio.wait([self.seconds_left], timeout=_ANSWER_SECONDS)
        return self.seconds_left.result() if self.seconds_left.done() else self._default

    async def close(self) -> None:
        """End the command, and all that it has started."""
        self.seconds_left.cancel()
        if self._process is not None:
            self._process.kill()
            await self._process.ended

    async def _run(self, command: str) -> float:
        logged = ""
        while failure := await self._attempt(command):
            if self._terminated:
                return self._default
            if failure != logged:
                log.warning("the notice command failed; it will be repeated", cause=failure)
            logged = failure
            await asyncio.sleep(_RETRY_SECONDS)
        try:
            line = last_line(self._tail.stdout)
            return parse_deadline(line) if line else self._default
        except InvalidArgument as error:
            log.warning("using --drain-deadline", cause=str(error))
            return self._default

    async def _attempt(self, command: str) -> str:
        """Why the command failed, or nothing."""
        try:
            self._process = ProcessTree(["/bin/sh", "-c", command], environment.inherited(1), None)
        except OSError as error:
            return str(error)
        self._process.sink = self._tail = Tail()
        code = (await asyncio.shield(self._process.ended)).exit_code
        self._process = None
        said = last_line(self._tail.stderr)
        return f"exit code {code}: {said}".removesuffix(": ") if code else ""


def parse_deadline(text: str) -> float:
    """The seconds left, from a duration, a Unix time, or an ISO 8601 time (in UTC by default)."""
    seconds = _seconds_left(text)
    if seconds is not None and seconds <= _LONGEST_NOTICE:
        return max(seconds, 0)
    fault = (
        "no duration such as 120 or 2m, and no time such as 2027-01-31T08:22:00Z"
        if seconds is None
        else "more than 30 days away"
    )
    raise InvalidArgument(f"the notice command printed {quote(text)}, which is {fault}")


def _seconds_left(text: str) -> float | None:
    with suppress(InvalidArgument):
        seconds = parse_seconds(text)
        return seconds - time.time() if seconds > _UNIX_TIME else seconds
    with suppress(ValueError):
        moment = datetime.fromisoformat(text.strip())
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() - time.time()
    return None
