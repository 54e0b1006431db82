"""Puts a `Router` behind a gRPC server, as plain methods and as the multiplexed stream."""

import asyncio
import resource
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import grpc

from gcs.rpc.call import Call
from gcs.rpc.outbox import Outbox
from gcs.rpc.router import Router
from gcs_common.model import limits
from gcs_common.model.errors import (
    REASON_TRAILER,
    FailedPrecondition,
    GcsError,
    InvalidArgument,
    Unavailable,
    from_status,
)
from gcs_common.transport.methods import path_of
from gcs_common.transport.trust import Address
from gcs_protos.v1.multiplex_service_pb2 import CallFrame, MultiplexRequest, MultiplexResponse

P = TypeVar("P")
_Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"
_Handler: TypeAlias = "grpc.RpcMethodHandler[Any, Any]"

_STATUS = {status.value[0]: status for status in grpc.StatusCode}
_OPEN_TO_ALL = "/grpc.health.v1.Health/"
_SLICE_SECONDS = 0.02
_UNREAD_CALLS = 20_000


class KeyPair(NamedTuple):
    """What a server proves itself with, in PEM."""

    private_key: bytes
    certificate_chain: bytes


def make_server(router: Router[P], options: Mapping[str, int] | None = None) -> grpc.aio.Server:
    """A server, not yet listening, on which every method but health needs a token."""
    defaults = {
        # Above the limit, so that a request that breaks it is refused by name.
        "grpc.max_receive_message_length": min(router.request_limit * 5 // 4, 2**31 - 1),
        # Otherwise a second server could share the port, and take half of its connections.
        "grpc.so_reuseport": 0,
        # A call waits its turn at a starved server for as long as a client would repeat it.
        "grpc.server_max_unrequested_time_in_server": limits.RETRY_SECONDS,
        # By default gRPC cancels calls at random once a burst is 1,000 ahead of the server.
        "grpc.server.max_pending_requests": _UNREAD_CALLS,
        "grpc.server.max_pending_requests_hard_limit": _UNREAD_CALLS,
        "grpc.http2.min_ping_interval_without_data_ms": 1_000,
        "grpc.http2.max_pings_without_data": 0,
    }
    merged = {**defaults, **(options or {})}
    return grpc.aio.server(interceptors=[_AuthInterceptor(router)], options=list(merged.items()))


def raise_descriptor_limit() -> None:
    """The usual soft limit is too low for a connection to each node, or pipes to each worker."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def listen(
    server: grpc.aio.Server | grpc.Server,
    address: Address,
    key_pairs: Callable[[], Sequence[KeyPair]],
) -> Address:
    """Bind a port, and return the address with the port that port 0 turned into.

    `key_pairs` is asked before each handshake, on a thread of gRPC's.
    """
    shown = key_pairs()

    def renewed() -> Any:
        """A new configuration, or None to keep the last."""
        nonlocal shown
        previous, shown = shown, key_pairs()
        return None if shown == previous else grpc.ssl_server_certificate_configuration(list(shown))

    try:
        if address.plaintext:
            port = server.add_insecure_port(address.target)
        else:
            first = grpc.ssl_server_certificate_configuration(list(shown))
            credentials = grpc.dynamic_ssl_server_credentials(first, renewed)
            port = server.add_secure_port(address.target, credentials)
    except RuntimeError:
        raise FailedPrecondition(
            f"cannot listen on {address}: the port is in use, or the host is not this machine"
        ) from None
    return address._replace(port=port)


class _AuthInterceptor(grpc.aio.ServerInterceptor, Generic[P]):
    """Checks the token before any message is read, then picks the call's handler."""

    def __init__(self, router: Router[P]) -> None:
        self._router = router

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable["_Handler | None"]],
        details: grpc.HandlerCallDetails,
    ) -> "_Handler | None":
        path = details.method
        if path.startswith(_OPEN_TO_ALL):
            return await continuation(details)
        try:
            self._router.authenticate(details.invocation_metadata)
        except GcsError as error:
            return grpc.stream_stream_rpc_method_handler(partial(_refuse, error))
        if path == path_of(MultiplexRequest):
            return grpc.stream_stream_rpc_method_handler(
                partial(_answer, self._router, details, _multiplex),
                request_deserializer=MultiplexRequest.FromString,
            )
        if (method := self._router.methods.get(path)) is None:
            return await continuation(details)
        serve = partial(_answer, self._router, details, partial(_plain, path))
        if method.streams:
            return grpc.unary_stream_rpc_method_handler(serve)
        return grpc.unary_unary_rpc_method_handler(serve)


async def _refuse(error: GcsError, _request: object, context: _Context) -> None:
    trailers = ((REASON_TRAILER, error.reason),) if error.reason else ()
    await context.abort(_STATUS[error.code], str(error), trailers)


async def _answer(
    router: Router[P],
    details: grpc.HandlerCallDetails,
    serve: Callable[[P, Router[P], Outbox, Any, _Context], Awaitable[bytes | None]],
    request: object,
    context: _Context,
) -> bytes | None:
    try:
        # Again, since a caller can send its token and then hold back its request for any time.
        principal = router.authenticate(details.invocation_metadata)
        with closing(router.connect(principal)) as outbox:
            return await serve(principal, router, outbox, request, context)
    except GcsError as error:
        await _refuse(error, request, context)
        return None


async def _plain(
    path: str, principal: P, router: Router[P], outbox: Outbox, request: bytes, context: _Context
) -> bytes | None:
    router.dispatch(outbox, Call(0, outbox, principal, context.peer()), path, request)
    while True:
        for frame in await outbox.take():
            if frame.code:
                raise from_status(frame.code, frame.details)
            if not router.methods[path].streams:
                return frame.response
            if frame.HasField("response"):
                await context.write(frame.response)
            if frame.done:
                return None


async def _multiplex(
    principal: P, router: Router[P], outbox: Outbox, _requests: object, context: _Context
) -> None:
    calls: dict[int, Call[P]] = {}
    peer = context.peer()

    def start(frame: CallFrame) -> None:
        if superseded := calls.get(frame.call_id):
            superseded.close()
        if frame.method:
            call = Call(frame.call_id, None if frame.one_way else outbox, principal, peer)
            if not frame.one_way:
                calls[frame.call_id] = call
                call.on_close(partial(calls.pop, frame.call_id))
            router.dispatch(outbox, call, frame.method, frame.request)

    reader = asyncio.create_task(_read(context, outbox, start))
    try:
        await context.write(b"")
        while True:
            await context.write(MultiplexResponse(replies=await outbox.take()).SerializeToString())
    finally:
        reader.cancel()


async def _read(context: _Context, outbox: Outbox, start: Callable[[CallFrame], None]) -> None:
    try:
        while isinstance(message := await context.read(), MultiplexRequest):
            limits.check_count(len(message.calls), limits.LIST_ENTRIES, "entries", "calls")
            yield_at = time.monotonic() + _SLICE_SECONDS
            for frame in message.calls:
                # One message can hold any number of calls, and others must be served meanwhile.
                if outbox.backed_up or time.monotonic() > yield_at:
                    await outbox.drained()
                    await asyncio.sleep(0)
                    yield_at = time.monotonic() + _SLICE_SECONDS
                if outbox.error is not None:
                    return
                start(frame)
        outbox.abort(Unavailable("the caller closed the stream"))
    except GcsError as error:
        outbox.abort(error)
    except Exception:
        outbox.abort(InvalidArgument("request: is not a valid MultiplexRequest"))
