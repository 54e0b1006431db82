"""Connections to agents, which all of a process's work in one group shares."""

import math
import os
import threading
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from google.protobuf.message import Message

from gcs_client.work import timers
from gcs_common.model import limits
from gcs_common.transport.calls import Call, Unary
from gcs_common.transport.connection import Connection
from gcs_common.transport.target import Target
from gcs_common.transport.trust import Address, Token, agent_name
from gcs_common.work.pickling import PAYLOAD_BYTES

REQUEST_BYTES = PAYLOAD_BYTES + limits.REQUEST_BYTES

_LINGER_SECONDS = 10.0


def agent_target(token: Token, agent_id: str, address: str) -> Target:
    """An agent, which must prove itself before it is told the group's secret."""
    return Target((Address.parse(address),), token, agent_name(agent_id))


@dataclass
class _Shared:
    connection: Connection
    users: int = 0
    releases: int = 0


_shared: dict[tuple[int, Target], _Shared] = {}
_lock = threading.Lock()


class Line:
    """One user's hold on a connection. It stays open a little longer, for the next user."""

    def __init__(self, target: Target) -> None:
        self._key = (os.getpid(), target)
        with _lock:
            if self._key not in _shared:
                _shared[self._key] = _Shared(Connection(target, REQUEST_BYTES))
            self._shared = _shared[self._key]
            self._shared.users += 1

    def start(self, call: Call[Any]) -> int:
        """As `Connection.start`."""
        return self._shared.connection.start(call)

    def cancel(self, call_id: int) -> None:
        """As `Connection.cancel`."""
        self._shared.connection.cancel(call_id)

    def tell(self, request: Message, response_type: type[Message]) -> Future[None]:
        """Make a call that is repeated while the connection lasts, and may fail unheard."""
        call = Unary(request, response_type, lambda _: None, math.inf)
        self.start(call)
        return call.future

    def release(self) -> None:
        """Give up the hold."""
        shared = self._shared
        with _lock:
            shared.users -= 1
            last = shared.releases = shared.releases + 1

        def close() -> None:
            with _lock:
                if not shared.users and shared.releases == last:
                    _shared.pop(self._key).connection.close(wait=False)

        timers.call_later(_LINGER_SECONDS, close)
