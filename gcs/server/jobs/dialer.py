"""The daemon's calls to agents: one connection to each, however many jobs run there."""

import asyncio
import itertools
from dataclasses import dataclass
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from gcs.server.engine import clock
from gcs_common.model.errors import GcsError, Unavailable, from_status
from gcs_common.transport.calls import ClientCall
from gcs_common.transport.connection import RECONNECT_BACKOFF
from gcs_common.transport.methods import path_of
from gcs_common.transport.target import Target
from gcs_common.transport.trust import Token
from gcs_common.work.agents import agent_target
from gcs_protos.v1.group_pb2 import NodeEndpoint

_LINGER_SECONDS = 300.0
_RECONNECT = {"grpc.initial_reconnect_backoff_ms": 100, "grpc.max_reconnect_backoff_ms": 2_000}
_Code, _State = grpc.StatusCode, grpc.ChannelConnectivity
_TRANSIENT = (_Code.UNAVAILABLE, _Code.CANCELLED, _Code.UNKNOWN, _Code.RESOURCE_EXHAUSTED)


@dataclass(slots=True)
class _Channel:
    channel: grpc.aio.Channel
    calls: int = 0
    idle_since: float = 0.0


class Dialer:
    """Each call is a plain RPC with its own group's secret, and its own flow control."""

    def __init__(self) -> None:
        self._channels: dict[tuple[object, str], _Channel] = {}
        self._calls: dict[int, asyncio.Task[None]] = {}
        self._closing: set[asyncio.Task[None]] = set()
        self._ids = itertools.count(1)

    def line(self, node: NodeEndpoint, token: Token) -> "DialedLine":
        """A way to call a node's agent."""
        return DialedLine(self, agent_target(token, node.agent_id, node.address))

    def start(self, target: Target, call: ClientCall[Any]) -> int:
        """Make a call, and return its id."""
        call_id = next(self._ids)
        task = self._calls[call_id] = asyncio.create_task(self._carry(target, call))
        task.add_done_callback(lambda _: self._calls.pop(call_id))
        return call_id

    def cancel(self, call_id: int) -> None:
        """End a call from this side. It gets no further callbacks."""
        if task := self._calls.get(call_id):
            task.cancel()

    def close_idle(self, now: float) -> None:
        """Close the connections that have not been used for a while."""
        for key, shared in list(self._channels.items()):
            if not shared.calls and now - shared.idle_since > _LINGER_SECONDS:
                self._close(key)

    def close(self) -> None:
        """End all calls and connections."""
        for task in self._calls.values():
            task.cancel()
        for key in list(self._channels):
            self._close(key)

    def _close(self, key: tuple[object, str]) -> None:
        self._closing.add(task := asyncio.create_task(self._channels.pop(key).channel.close(None)))
        task.add_done_callback(self._closing.discard)

    async def _carry(self, target: Target, call: ClientCall[Any]) -> None:
        if (key := (target.addresses, target.server_name)) not in self._channels:
            self._channels[key] = _Channel(_open(target))
        shared = self._channels[key]
        shared.calls += 1
        try:
            for failures in itertools.count():
                error = await _try(shared.channel, target, call)
                if error is not None and error.retryable:
                    call.interrupted(error)
                if error is None or not (error.retryable and call.may_repeat(error)):
                    call.ended(error)
                    return
                await asyncio.sleep(RECONNECT_BACKOFF.delay(failures))
        finally:
            shared.calls -= 1
            shared.idle_since = clock.now()


class DialedLine:
    """An `AgentLine` through a `Dialer`."""

    def __init__(self, dialer: Dialer, target: Target) -> None:
        self._dialer, self._target = dialer, target
        self.cancel = dialer.cancel

    def start(self, call: ClientCall[Any]) -> int:
        """See `AgentLine`."""
        return self._dialer.start(self._target, call)

    def release(self) -> None:
        """See `AgentLine`."""


def _open(target: Target) -> grpc.aio.Channel:
    address = target.addresses[0]
    credentials, options = target.channel_settings(address)
    options += _RECONNECT.items()
    if credentials is None:
        return grpc.aio.insecure_channel(address.target, options)
    return grpc.aio.secure_channel(address.target, credentials, options)


async def _try(channel: grpc.aio.Channel, target: Target, call: ClientCall[Any]) -> GcsError | None:
    # Connecting comes first, so that a request that never left is known not to have.
    while (state := channel.get_state(try_to_connect=True)) != _State.READY:
        if state == _State.TRANSIENT_FAILURE:
            return Unavailable(f"the daemon cannot connect to {target.addresses[0]}")
        await channel.wait_for_state_change(state)
    call.sent = True
    method: grpc.aio.UnaryStreamMultiCallable[bytes, bytes]
    method = channel.unary_stream(path_of(call.request))
    stream = method(call.request.SerializeToString(), metadata=target.metadata)
    try:
        async for response in stream:
            call.received(call.response_type.FromString(response))
    except grpc.aio.AioRpcError as error:
        details = (error.details() or "")[:1000]
        if error.code() in _TRANSIENT:
            return Unavailable(f"the daemon's connection to {target.addresses[0]} broke: {details}")
        return from_status(error.code().value[0], details)
    except DecodeError:
        return GcsError("its answer makes no sense")
    finally:
        stream.cancel()
    return None
