"""One RPC as its handler sees it, whichever way it arrived."""

from collections.abc import Callable
from typing import Generic, TypeVar

import structlog
from google.protobuf.message import Message

from gcs.rpc.outbox import Outbox
from gcs_common.model.errors import GcsError
from gcs_protos.v1.multiplex_service_pb2 import ReplyFrame

log = structlog.get_logger()

P = TypeVar("P")

_OK, _CANCELLED = 0, 1


class Call(Generic[P]):
    """A handler answers through this, at once or later. Answers to a closed call are dropped."""

    __slots__ = ("_id", "_on_close", "_outbox", "closed", "code", "peer", "principal")

    def __init__(self, call_id: int, outbox: Outbox | None, principal: P, peer: str) -> None:
        self.principal = principal
        """What the server's `authenticate` made of the caller's token."""
        self.peer = peer
        """Where the call came from, as gRPC writes it."""
        self.closed = False
        self.code = _CANCELLED
        """The gRPC status with which it has closed."""
        self._id = call_id
        self._outbox = outbox
        self._on_close: list[Callable[[], object]] = []

    def send(self, response: Message | bytes) -> None:
        """Send one response of a stream."""
        self._put(ReplyFrame(call_id=self._id, response=_encode(response)))

    def finish(self, response: Message | bytes | None = None) -> None:
        """End the call well, with its only or last response."""
        payload = None if response is None else _encode(response)
        self._put(ReplyFrame(call_id=self._id, response=payload, done=True))
        self.code = _OK
        self.close()

    def fail(self, error: GcsError) -> None:
        """End the call with an error."""
        self._put(ReplyFrame(call_id=self._id, done=True, code=error.code, details=str(error)))
        self.code = error.code
        self.close()

    def fail_from(self, error: Exception, **facts: object) -> None:
        """End the call with what its handler raised. The cause of a bug goes only to the log."""
        if not isinstance(error, GcsError):
            log.exception("a call failed", exc_info=error, **facts)
            error = GcsError("the server failed unexpectedly; its log has the cause")
        self.fail(error)

    async def drained(self) -> None:
        """Wait until the caller has taken what was sent, for a handler with much to send."""
        if self._outbox is not None:
            await self._outbox.drained()

    def on_close(self, callback: Callable[[], object]) -> None:
        """Run a callback once the call has ended or its caller has gone; now, if it has."""
        if self.closed:
            callback()
        else:
            self._on_close.append(callback)

    def close(self) -> None:
        """Forget the call without a word to the caller."""
        self.closed = True
        while self._on_close:
            self._on_close.pop()()

    def _put(self, frame: ReplyFrame) -> None:
        if self._outbox is not None and not self.closed:
            self._outbox.put(frame)


def _encode(response: Message | bytes) -> bytes:
    return response if isinstance(response, bytes) else response.SerializeToString()
