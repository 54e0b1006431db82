"""Gives each agent its peers, and tells from those whether a silent agent's work is frozen."""

import hashlib
import math
from bisect import bisect, insort
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

from gcs.server.auth.identity import Identity
from gcs_common.model import fencing
from gcs_common.model.fencing import Span
from gcs_protos.v1.heartbeat_pb2 import Heartbeat, HeartbeatReceipt

_PEERS = 5
_LONG_GONE = Span(-math.inf, math.inf)


class _PeerSet(NamedTuple):
    id: str
    addresses: dict[str, str]
    """By agent."""
    quorum: int


@dataclass(slots=True)
class _Member:
    host: bytes
    """Its machine's place on the ring."""
    peer_sets: list[_PeerSet] = field(default_factory=list)
    """Those that it may have. The last is the one that it should."""
    chosen_at: int = -1


class Peers:
    """The agents that have fenced nodes.

    Peers are on other machines, picked by consistent hashing. So a join changes few sets, racks
    need no labels, and a new term works out the sets that the last one gave.
    """

    def __init__(self, identity: Identity, term: int, timeout: float) -> None:
        self._identity, self._term, self._timeout = identity, term, timeout
        self._members: dict[str, _Member] = {}
        self._ring: list[bytes] = []
        self._on_host: dict[bytes, dict[str, str]] = {}
        self._changes = 0
        self._spans: dict[str, Span] = {}
        """An agent that has none has long been gone."""
        self._gone: OrderedDict[str, float] = OrderedDict()

    def join(self, agent_id: str, address: str) -> None:
        """Have others ask an agent."""
        if agent_id not in self._members:
            host = _hash(address.rpartition(":")[0].encode())
            if host not in self._on_host:
                insort(self._ring, host)
            self._on_host.setdefault(host, {})[agent_id] = address
            self._members[agent_id] = _Member(host)
            if self._spans.get(agent_id, _LONG_GONE).until == math.inf:
                self._spans[agent_id] = Span()
            self._changes += 1

    def restore_sets(self) -> None:
        """Work out the peers of agents that have yet to attach in this term."""
        for agent_id, member in self._members.items():
            self._renew(agent_id, member)

    def leave(self, agent_id: str, now: float) -> None:
        """Learn that an agent is gone, or frozen, and so answers nobody."""
        if member := self._members.pop(agent_id, None):
            del self._on_host[member.host][agent_id]
            if not self._on_host[member.host]:
                del self._on_host[member.host], self._ring[bisect(self._ring, member.host) - 1]
            self._changes += 1
        if agent_id in self._spans and self._spans[agent_id].until < math.inf:
            self._spans[agent_id], self._gone[agent_id] = Span(now, math.inf), now
            self._gone.move_to_end(agent_id)
        while self._gone and next(iter(self._gone.values())) < now - self._timeout:
            if self._spans[oldest := self._gone.popitem(last=False)[0]].until == math.inf:
                del self._spans[oldest]

    def answer(
        self, agent_id: str, heartbeat: Heartbeat, now: float, trusted: bool
    ) -> HeartbeatReceipt:
        """Note what an agent hears. One that is `trusted` is told of any change to its peers."""
        until = min(heartbeat.last_receive_time, now) + fencing.SILENCE * self._timeout
        in_this_term = heartbeat.term == self._term
        self._spans[agent_id] = Span(now - heartbeat.heard_for, until) if in_this_term else Span()
        receipt = HeartbeatReceipt(
            send_time=heartbeat.send_time,
            receive_time=now,
            term=self._term,
            node_timeout=self._timeout,
        )
        if trusted and (member := self._members.get(agent_id)):
            if not member.peer_sets or member.peer_sets[-1].id == heartbeat.peer_set_id:
                del member.peer_sets[:-1]
                self._renew(agent_id, member)
            if (wanted := member.peer_sets[-1]).id != heartbeat.peer_set_id:
                receipt.peer_set.peer_set_id, receipt.peer_set.quorum = wanted.id, wanted.quorum
                for peer, address in wanted.addresses.items():
                    token = self._identity.token(self._identity.peer_secret(peer)).reveal()
                    receipt.peer_set.peers.add(agent_id=peer, address=address, token=token)
        return receipt

    def informed_until(self, agent_id: str) -> float:
        """An agent has had all that it was sent before this. One without a fence does not say."""
        if agent_id not in self._members:
            return math.inf
        return self._spans[agent_id].until - fencing.SILENCE * self._timeout

    def may_be_running(self, agent_id: str, now: float) -> bool:
        """Whether a silent agent may have learned from its peers that the daemon is away."""
        return agent_id in self._members and not all(
            fencing.must_be_frozen(
                now,
                self._timeout,
                (self._spans.get(peer, _LONG_GONE) for peer in peer_set.addresses),
                peer_set.quorum,
            )
            for peer_set in self._members[agent_id].peer_sets
        )

    def _renew(self, agent_id: str, member: _Member) -> None:
        if member.chosen_at != self._changes:
            member.chosen_at = self._changes
            if (chosen := self._choose(agent_id, member.host)) not in member.peer_sets:
                member.peer_sets.append(chosen)

    def _choose(self, agent_id: str, own: bytes) -> _PeerSet:
        ring, hosts = self._ring, [own]
        for draw in range(min(_PEERS, len(ring) - 1)):
            at = bisect(ring, _hash(own + bytes([draw])))
            while ring[at % len(ring)] in hosts:
                at += 1
            hosts.append(ring[at % len(ring)])
        peers = dict(min(self._on_host[host].items()) for host in hosts[1:])
        quorum = fencing.quorum_of(len(peers))
        if not peers and (others := self._on_host[own].keys() - {agent_id}):
            # One on the same machine may hear the daemon, but is cut off along with the asker.
            peers, quorum = {min(others): self._on_host[own][min(others)]}, 2
        return _PeerSet(_hash(repr((sorted(peers), quorum)).encode()).hex(), peers, quorum)


def _hash(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=8).digest()
