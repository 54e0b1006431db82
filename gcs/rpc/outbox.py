"""The open calls and unwritten replies of a gRPC stream, and the bounds that all streams share."""

import asyncio
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from gcs_common.model.errors import GcsError, Overloaded, Unavailable
from gcs_protos.v1.multiplex_service_pb2 import ReplyFrame

_BATCH_BYTES = 1 << 20
# Roughly what each of these costs, apart from its message.
_REPLY_BYTES = 512
_CALL_BYTES = 1024
_STREAM_BYTES = 8192


class OpenCall(Protocol):
    """What an outbox needs of a `Call`."""

    def on_close(self, callback: Callable[[], object]) -> None: ...

    def close(self) -> None: ...


class MemoryBudget:
    """What a server holds for callers: up to `limit` bytes of requests, and as many of replies."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.requests = 0
        self.replies = 0
        self.outboxes: set[Outbox] = set()

    def shed(self) -> None:
        """Cut off the caller that is furthest behind."""
        slowest = max(self.outboxes, key=lambda outbox: outbox.unread)
        slowest.abort(Overloaded(f"the caller left {slowest.unread:,} bytes unread"))


class Outbox:
    """A reader that falls too far behind is cut off, and may call again."""

    def __init__(self, budget: MemoryBudget, principal: Any) -> None:
        if len(budget.outboxes) * _STREAM_BYTES >= budget.limit:
            raise Overloaded(f"the server has {len(budget.outboxes):,} streams open")
        budget.outboxes.add(self)
        self.principal = principal
        self.unread = 0
        self.error: GcsError | None = None
        """Why the stream is ending, if it is."""
        self._budget = budget
        self._calls: dict[OpenCall, int] = {}
        self._requests = 0
        self._frames: deque[tuple[ReplyFrame, int]] = deque()
        self._filled = asyncio.Event()
        self._drained = asyncio.Event()

    def admit(self, call: OpenCall, request_bytes: int) -> None:
        """Count a call until it closes.

        One stream can take only half of the budget, and one that holds little is never refused, so
        floods do not lock out heartbeats.
        """
        budget, size = self._budget, request_bytes + _CALL_BYTES
        if self._requests > budget.limit / 2 or (
            budget.requests > budget.limit and self._requests + size > _STREAM_BYTES
        ):
            raise Overloaded(f"too many calls are open: {len(self._calls):,} on this stream")
        self._calls[call] = size
        self._requests += size
        budget.requests += size
        call.on_close(partial(self._release, call))

    def put(self, frame: ReplyFrame) -> None:
        """Queue a reply."""
        budget = self._budget
        if self.error is None and budget.replies > budget.limit:
            budget.shed()
        if self.error is None:
            size = frame.ByteSize() + _REPLY_BYTES
            self._frames.append((frame, size))
            self.unread += size
            budget.replies += size
            self._filled.set()

    def end(self, error: GcsError) -> None:
        """Take no more replies, and have `take` raise the error after those that are queued."""
        self.error = self.error or error
        self._filled.set()

    def abort(self, error: GcsError) -> None:
        """Drop what is queued, and have `take` raise the error.

        The calls stay open until the caller has learnt of it, so one that is only paused keeps
        its lease.
        """
        self.end(error)
        self._frames.clear()
        self._budget.replies -= self.unread
        self.unread = 0
        self._drained.set()

    def close(self, error: GcsError | None = None) -> None:
        """Abort, and close every call now."""
        self.abort(error or Unavailable("the caller has gone"))
        self._budget.outboxes.discard(self)
        for call in list(self._calls):
            call.close()

    async def take(self) -> list[ReplyFrame]:
        """Wait for replies, and return as many as make one message."""
        await self._filled.wait()
        if self.error is not None and not self._frames:
            raise self.error
        batch, taken = [], 0
        while self._frames and taken < _BATCH_BYTES:
            frame, size = self._frames.popleft()
            batch.append(frame)
            taken += size
        self.unread -= taken
        self._budget.replies -= taken
        if not self._frames:
            self._drained.set()
            if self.error is None:
                self._filled.clear()
        return batch

    @property
    def backed_up(self) -> bool:
        """Whether more than one message's worth is queued."""
        return self.unread > _BATCH_BYTES

    async def drained(self) -> None:
        """Wait until little is queued."""
        while self.backed_up:
            self._drained.clear()
            await self._drained.wait()

    def _release(self, call: OpenCall) -> None:
        size = self._calls.pop(call)
        self._requests -= size
        self._budget.requests -= size
