"""Asks other agents whether they hear the daemon, and answers them."""

import asyncio
import math
from collections.abc import Sequence
from typing import Any

import grpc

from gcs.agent.link.fencer import Fencer
from gcs.rpc import Call, knock
from gcs_common.model.errors import FailedPrecondition
from gcs_common.transport.connection import Connection
from gcs_common.transport.methods import path_of
from gcs_common.transport.trust import Token
from gcs_common.work.agents import agent_target
from gcs_protos.v1.heartbeat_pb2 import Peer
from gcs_protos.v1.peer_service_pb2 import AskPeerRequest, AskPeerResponse


class PeerNetwork:
    """The real `Network`. It holds no connection, so it costs nothing while the daemon is heard."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.reconnect = connection.reconnect

    async def ask(self, peer: Peer, timeout: float) -> float | None:
        """See `Network`."""
        target = agent_target(Token.parse(peer.token), peer.agent_id, peer.address)
        credentials, options = target.channel_settings(address := target.addresses[0])
        if credentials is None:
            return None
        async with grpc.aio.secure_channel(address.target, credentials, options) as channel:
            call: grpc.aio.UnaryUnaryMultiCallable[bytes, AskPeerResponse] = channel.unary_unary(
                path_of(AskPeerRequest), response_deserializer=AskPeerResponse.FromString
            )
            try:
                answer = await call(b"", timeout=timeout, metadata=target.metadata)
            except grpc.RpcError:
                return None
        return answer.heard_for if 0 <= answer.heard_for < math.inf else None

    async def knock(self, timeout: float) -> Sequence[bool | None]:
        """See `Network`."""
        addresses = self._connection.target.addresses
        return await asyncio.gather(*(knock(address, timeout) for address in addresses))


class PeerService:
    """The handler of `PeerService`."""

    def __init__(self, fencer: Fencer) -> None:
        self._fencer = fencer

    def ask_peer(self, call: Call[Any], request: AskPeerRequest) -> None:
        if (heard_for := self._fencer.heard_for()) is None:
            raise FailedPrecondition("this node is cut off, and has frozen its work")
        call.finish(AskPeerResponse(heard_for=heard_for))
