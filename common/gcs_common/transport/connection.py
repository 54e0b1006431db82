"""Carries many calls over one stream to a server, and reconnects when the stream breaks."""

import itertools
import logging
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeAlias, TypeVar

import grpc
from google.protobuf.message import Message

from gcs_common.model import limits
from gcs_common.model.errors import (
    ClientClosed,
    DaemonFault,
    GcsError,
    Overloaded,
    Unavailable,
    from_status,
)
from gcs_common.transport import forking, retries
from gcs_common.transport.calls import ClientCall, Stream, Unary, same
from gcs_common.transport.failures import translate
from gcs_common.transport.feed import Feed
from gcs_common.transport.methods import path_of
from gcs_common.transport.retries import Backoff
from gcs_common.transport.target import Target
from gcs_common.transport.trust import Address
from gcs_protos.v1.multiplex_service_pb2 import (
    CallFrame,
    MultiplexRequest,
    MultiplexResponse,
    ReplyFrame,
)

log = logging.getLogger("gcs_client")

R = TypeVar("R", bound=Message)

RECONNECT_BACKOFF = Backoff(0.02, 1.5, 1.0, jitter=0.5)
_OVERLOAD_BACKOFF = Backoff(0.25, 1, 0.25, jitter=0.5)
_WARNING_INTERVAL = 30.0
_BATCH_BYTES = 1 << 20

_Outbox: TypeAlias = SimpleQueue[bytes | None]


class Connection:
    """A thread-safe channel to a daemon or an agent. Calls start in the order they are made."""

    def __init__(
        self,
        target: Target,
        request_limit: int = limits.REQUEST_BYTES,
        open_channel: Callable[[Address], AbstractContextManager[grpc.Channel]] | None = None,
    ) -> None:
        """By default, each attempt to connect has a channel of its own."""
        forking.prepare()
        self._open_channel = open_channel
        self.target = target
        self.opened: Future[None] = Future()
        """Done once a server has accepted the token, or a failure shows that none will."""
        self.last_error: GcsError | None = None
        """Why the connection is down, if it is."""
        self._request_limit = request_limit
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._next_warning = 0.0
        self._ids = itertools.count(1)
        self._calls: dict[int, ClientCall[Any]] = {}
        self._refused: list[int] = []
        self._outbox: _Outbox | None = None
        self._stream: grpc.RpcContext | None = None
        self._thread = threading.Thread(target=self._run, name="gcs-connection", daemon=True)
        self._thread.start()

    @property
    def inherited(self) -> bool:
        """Whether this process is a fork of the one that made the connection."""
        return os.getpid() != self._pid

    def check_usable(self) -> None:
        """Raise `ClientClosed` unless calls can be made."""
        if self.inherited:
            raise ClientClosed(
                "this client was inherited through fork and cannot be used. Start processes with "
                "'spawn', and call connect() in each or pass it a pickled group"
            )
        if self._closed.is_set():
            raise ClientClosed("the client is closed")

    def start(self, call: ClientCall[Any]) -> int:
        """Make a call as soon as there is a connection, and return its id."""
        self.check_usable()
        call_id = next(self._ids)
        frame = self._frame(call.request, call_id)
        with self._lock:
            self.check_usable()
            self._calls[call_id] = call
            if self._outbox is not None:
                call.sent = True
                self._outbox.put(frame)
        return call_id

    def call(
        self, request: Message, response_type: type[R], timeout: float = math.inf
    ) -> Future[R]:
        """Make a unary call that is safe to repeat."""
        call = Unary(request, response_type, same, timeout)
        self.start(call)
        return call.future

    def stream(
        self,
        request: Message,
        response_type: type[R],
        retry: retries.RetryPolicy = retries.never,
    ) -> Feed[R]:
        """Make a streaming call."""
        feed: Feed[R] = Feed()
        call = Stream(request, response_type, retry, on_response=feed.put, on_end=feed.put)
        feed.close = partial(self.cancel, self.start(call))
        return feed

    def cancel(self, call_id: int) -> None:
        """End a call from this side. It gets no further callbacks."""
        with self._lock:
            if self._calls.pop(call_id, None) and self._outbox is not None:
                self._outbox.put(_encode(CallFrame(call_id=call_id)))

    def notify(self, request: Message) -> None:
        """Make a call that has no reply, or drop it if there is no connection now."""
        if (outbox := self._outbox) is not None:
            outbox.put(self._frame(request, 0))

    def reconnect(self) -> None:
        """Drop the stream, as if it had broken."""
        with self._lock:
            if self._stream is not None:
                self._stream.cancel()

    def close(self, wait: bool = True) -> None:
        """Disconnect, and end every open call with `ClientClosed`."""
        if self.inherited:
            return
        with self._lock:
            self._closed.set()
            if self._stream is not None:
                self._stream.cancel()
        if wait and threading.current_thread() is not self._thread:
            self._thread.join()

    def _frame(self, request: Message, call_id: int) -> bytes:
        payload = request.SerializeToString()
        limits.check_count(len(payload), self._request_limit, "bytes", "request")
        method = path_of(request)
        return _encode(
            CallFrame(call_id=call_id, method=method, request=payload, one_way=not call_id)
        )

    def _run(self) -> None:
        failed_rounds = 0
        for attempt, address in enumerate(itertools.cycle(self.target.addresses), 1):
            began = time.monotonic()
            error = self._use(address)
            if self._closed.is_set():
                break
            self._interrupt(error)
            if time.monotonic() - began > RECONNECT_BACKOFF.longest:
                failed_rounds = 0
            if attempt % len(self.target.addresses) == 0:
                self._closed.wait(RECONNECT_BACKOFF.delay(failed_rounds))
                failed_rounds += 1
        for call_id in list(self._calls):
            self._end(call_id, ClientClosed("the client was closed"))

    def _use(self, address: Address) -> GcsError:
        """Carry calls over one stream until it fails, and return why it did."""
        outbox: _Outbox = SimpleQueue()
        with (self._open_channel or self.target.open)(address) as channel:
            multiplex: grpc.StreamStreamMultiCallable[bytes, MultiplexResponse]
            multiplex = channel.stream_stream(
                path_of(MultiplexRequest), response_deserializer=MultiplexResponse.FromString
            )
            try:
                with self._lock:
                    self.check_usable()
                    stream = multiplex(_batches(outbox), metadata=self.target.metadata)
                    self._stream = stream
                for message in stream:
                    if self._outbox is None:
                        self._resume(outbox)
                    for reply in message.replies:
                        self._deliver(reply)
                return Unavailable(f"{address} closed the connection")
            except grpc.RpcError as error:
                return translate(error, address, self.target.token)
            except GcsError as error:
                return error
            finally:
                self.reconnect()  # A shared channel would not end the stream by closing.
                with self._lock:
                    self._outbox = self._stream = None
                outbox.put(None)

    def _resume(self, outbox: _Outbox) -> None:
        # The process may have been stopped for any length of time since its last attempt.
        for call_id, call in list(self._calls.items()):
            if call.sent and call.overdue and self.last_error:
                self._end(call_id, self.last_error)
        with self._lock:
            self._refused.clear()
            for call_id, call in self._calls.items():
                call.sent = True
                outbox.put(self._frame(call.request, call_id))
            self._outbox = outbox
        self.last_error = None
        if not self.opened.done():
            self.opened.set_result(None)

    def _deliver(self, reply: ReplyFrame) -> None:
        if (call := self._calls.get(reply.call_id)) is None:
            return
        if reply.code == Unavailable.code:
            # The server cannot serve anyone now, so move on as if the connection had broken.
            raise Unavailable(reply.details)
        if reply.code == Overloaded.code and _may_repeat(call, Overloaded(reply.details)):
            self._repeat_later(reply.call_id)
            return
        try:
            if reply.HasField("response"):
                call.received(call.response_type.FromString(reply.response))
        except Exception as error:
            log.exception("could not handle a response to %s", path_of(call.request))
            self.cancel(reply.call_id)
            _tell_end(call, GcsError(f"could not handle the server's response: {error!r}"))
        if reply.done:
            self._end(reply.call_id, from_status(reply.code, reply.details) if reply.code else None)

    def _repeat_later(self, call_id: int) -> None:
        with self._lock:
            self._refused.append(call_id)
            if len(self._refused) == 1:
                timer = threading.Timer(_OVERLOAD_BACKOFF.delay(0), self._repeat)
                timer.daemon = True
                timer.start()

    def _repeat(self) -> None:
        with self._lock:
            refused, self._refused = self._refused, []
            for call_id in refused:
                if (call := self._calls.get(call_id)) and self._outbox is not None:
                    self._outbox.put(self._frame(call.request, call_id))

    def _interrupt(self, error: GcsError) -> None:
        self.last_error = error
        if isinstance(error, DaemonFault) and time.monotonic() > self._next_warning:
            self._next_warning = time.monotonic() + _WARNING_INTERVAL
            log.warning("%s. Calls wait, and are tried again", error)
        if not error.retryable and not self.opened.done():
            self.opened.set_exception(error)
        for call_id, call in list(self._calls.items()):
            if not _may_repeat(call, error):
                self._end(call_id, error)

    def _end(self, call_id: int, error: GcsError | None) -> None:
        with self._lock:
            call = self._calls.pop(call_id, None)
        if call is not None:
            _tell_end(call, error)


def _may_repeat(call: ClientCall[Any], error: GcsError) -> bool:
    try:
        call.interrupted(error)
        return call.may_repeat(error)
    except Exception:  # One call's fault must not end the thread that all calls wait on.
        log.exception("could not handle an interruption of %s", path_of(call.request))
        return False


def _tell_end(call: ClientCall[Any], error: GcsError | None) -> None:
    try:
        call.ended(error)
    except Exception:
        log.exception("could not handle the end of %s", path_of(call.request))


def _encode(frame: CallFrame) -> bytes:
    return MultiplexRequest(calls=[frame]).SerializeToString()


def _batches(outbox: _Outbox) -> Iterator[bytes]:
    """Join the frames that queued while the last message was being sent."""
    for frame in iter(outbox.get, None):
        batch, size = [frame], len(frame)
        while size < _BATCH_BYTES and not outbox.empty():
            if (following := outbox.get()) is None:
                return
            batch.append(following)
            size += len(following)
        # Encoded messages that are joined parse as one, with their repeated fields in order.
        yield b"".join(batch)
