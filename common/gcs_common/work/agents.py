"""Connections to agents, which all of a process's work in one group shares.

Each is a stream with the group's secret. Those to one agent share a channel, so that a new group
does not wait for a TLS handshake.
"""

import os
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import grpc

from gcs_common.model import limits
from gcs_common.transport.connection import Connection
from gcs_common.transport.target import Target
from gcs_common.transport.trust import Address, Token, agent_name
from gcs_common.work import timers
from gcs_common.work.pickling import PART_BYTES, PAYLOAD_BYTES

REQUEST_BYTES = PAYLOAD_BYTES + limits.REQUEST_BYTES
PARTS_IN_FLIGHT = 16
"""How many parts of a large call are on their way to an agent at once."""

_LINGER_SECONDS, _CROWDED_LINGER_SECONDS = 10.0, 1.0
_CROWD = 16
"""Each stream has threads, and a program can go through a hundred groups in a second."""


def reuse_buffers() -> None:
    """Keep glibc from returning each part's buffers to the kernel, only to fault them in again.

    It keeps up to twice the largest block that it has unmapped. This one is never touched.
    """
    bytes(2 * PARTS_IN_FLIGHT * PART_BYTES)


def agent_target(token: Token, agent_id: str, address: str) -> Target:
    """An agent, which must prove itself before it is told the group's secret."""
    return Target((Address.parse(address),), token, agent_name(agent_id))


@dataclass
class _Shared:
    connection: Connection
    users: int = 0
    releases: int = 0


_shared: dict[tuple[int, Target], _Shared] = {}
_channels: dict[object, grpc.Channel] = {}
_streams: Counter[object] = Counter()
_lock = threading.Lock()


def _channel_key(target: Target) -> object:
    return os.getpid(), target.addresses, target.server_name, target.token.root


@contextmanager
def _channel(target: Target, address: Address) -> Iterator[grpc.Channel]:
    """It closes with its last stream, so one that fails is replaced, and gRPC never backs off."""
    key = _channel_key(target)
    with _lock:
        if key not in _channels:
            _channels[key] = target.open(address)
        channel = _channels[key]
        _streams[key] += 1
    try:
        yield channel
    finally:
        with _lock:
            _streams[key] -= 1
            if is_last := not _streams[key]:
                del _streams[key], _channels[key]
        if is_last:
            channel.close()


class SharedConnection:
    """One user's share of a `Connection`, which stays open a little longer for the next user."""

    def __init__(self, target: Target) -> None:
        self._key = (os.getpid(), target)
        with _lock:
            if self._key not in _shared:
                connection = Connection(target, REQUEST_BYTES, partial(_channel, target))
                _shared[self._key] = _Shared(connection)
            self._shared = _shared[self._key]
            self._shared.users += 1
        connection = self._shared.connection
        self.start, self.cancel = connection.start, connection.cancel
        self.call, self.stream = connection.call, connection.stream

    def release(self) -> None:
        """Give up the share."""
        shared = self._shared
        with _lock:
            shared.users -= 1
            last = shared.releases = shared.releases + 1
            is_crowded = _streams[_channel_key(shared.connection.target)] > _CROWD

        def close() -> None:
            with _lock:
                if not shared.users and shared.releases == last:
                    _shared.pop(self._key).connection.close(wait=False)

        timers.call_later(_CROWDED_LINGER_SECONDS if is_crowded else _LINGER_SECONDS, close)
