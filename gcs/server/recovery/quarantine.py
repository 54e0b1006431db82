"""Holds back the agents that return after a restore, until an admin releases them.

A backup knows neither the work that a node took on later, nor whether its token was revoked.
"""

from collections.abc import Callable, Collection
from functools import partial

import structlog

from gcs.server.auth.access import Call
from gcs.server.auth.identity import Identity
from gcs.server.auth.principal import Principal
from gcs.server.auth.returning import ReturningAgent, returning_entry
from gcs.server.engine.loop import Event, Loop, Reply
from gcs.store import Table
from gcs_common.model.errors import AlreadyExists, FailedPrecondition, NotFound, quote
from gcs_protos.v1.backup_service_pb2 import QuarantinedNode
from gcs_protos.v1.node_pb2 import Node
from gcs_protos.v1.node_service_pb2 import AttachAgentRequest

log = structlog.get_logger()


class Quarantine:
    """An agent in quarantine is heard, but is told nothing, so it changes nothing.

    Only releases are stored, so nothing that an agent says of itself can get it out.
    """

    def __init__(self, loop: Loop, identity: Identity) -> None:
        self._state = loop.state
        self._scheduler = loop.state.scheduler
        self._tokens, self._restored_term = identity.tokens, identity.restored_term
        entry = returning_entry(self._tokens)
        self._released = set(entry.stored.released_agent_ids if entry else ())
        self._waiting: dict[Call, AttachAgentRequest] = {}

    def screen(
        self, call: Call, request: AttachAgentRequest, attach: Event, listen: Callable[[], object]
    ) -> Reply | None:
        """Attach an agent, or only listen to it if it has yet to be released."""
        if not (self._is_quarantined(call.principal) or self._predates_restore(request)):
            return attach()
        nodes = _node_ids(request)
        for node_id in nodes:
            known = node_id in self._scheduler.node_ids
            if known and self._scheduler.node_record(node_id).agent_id != request.agent_id:
                raise AlreadyExists(f"node_id: {node_id!r} belongs to another agent")
        listen()
        self._waiting[call] = request
        call.on_close(partial(self._waiting.pop, call, None))
        log.warning("nodes are in quarantine; see `gcs release`", nodes=",".join(sorted(nodes)))
        return None

    def check_may_add_nodes(self, principal: Principal, agent_id: str) -> None:
        """Refuse an agent in quarantine, and have it attach again so that its nodes are listed."""
        if self._is_quarantined(principal):
            error = FailedPrecondition("the agent is in quarantine, and may add no node")
            for call in [c for c, held in self._waiting.items() if held.agent_id == agent_id]:
                call.fail(error)
            raise error

    def nodes(self) -> list[QuarantinedNode]:
        """The nodes in quarantine."""
        return [node for request in self._waiting.values() for node in self._compare(request)]

    def node_records(self) -> list[bytes]:
        """The daemon's records of nodes, with those in quarantine marked or added."""
        records = self._state.node_records()
        if not self._waiting:
            return records
        nodes = {node.node_id: node for node in map(Node.FromString, records)}
        for held in self.nodes():
            if held.node_id not in self._scheduler.node_ids:
                nodes[held.node_id] = Node(node_id=held.node_id, hostname=held.hostname, alive=True)
            nodes[held.node_id].quarantined = True
        return [node.SerializeToString() for node in nodes.values()]

    def release(self, node_ids: Collection[str]) -> None:
        """Trust these nodes' agents again, and let the daemon's record win on them."""
        if (entry := returning_entry(self._tokens)) is None:
            raise NotFound("no node is in quarantine")
        named = set(node_ids)
        if missing := named - {node.node_id for node in self.nodes()}:
            raise NotFound(f"no node in quarantine has the id {quote(min(missing))}")
        chosen = {call: held for call, held in self._waiting.items() if named & _node_ids(held)}
        for held in chosen.values():
            if others := _node_ids(held) - named:
                raise FailedPrecondition(
                    f"the node {quote(min(others))} shares an agent with one of these; name it too"
                )
        for call, held in chosen.items():
            self._released.add(held.agent_id)
            entry.stored.released_agent_ids.append(held.agent_id)
            call.fail(FailedPrecondition("the agent was released, and is to attach again"))
        self._state.put(Table.TOKENS, entry.key, entry.stored.SerializeToString())

    def _is_quarantined(self, principal: Principal) -> bool:
        return isinstance(principal, ReturningAgent) and principal.agent_id not in self._released

    def _predates_restore(self, request: AttachAgentRequest) -> bool:
        """An agent whose work outlives it comes back with a new token, but with that work."""
        return (
            0 < request.term < self._restored_term
            and request.agent_id not in self._released
            and returning_entry(self._tokens) is not None
        )

    def _compare(self, request: AttachAgentRequest) -> list[QuarantinedNode]:
        """An agent's nodes, with what each holds beyond the daemon's record as it is now."""
        nodes: dict[str, QuarantinedNode] = {}
        recorded: set[tuple[str, str, int]] = set()
        for spec in request.nodes:
            node_id, known = spec.node_id, spec.node_id in self._scheduler.node_ids
            nodes[node_id] = QuarantinedNode(node_id=node_id, hostname=spec.hostname, known=known)
            if known:
                assignments = self._scheduler.assignments(node_id)
                recorded.update((node_id, a.placement_group_id, a.epoch) for a in assignments)
        for held in request.holdings:
            node = nodes.get(held.node_id)
            if node and (held.node_id, held.placement_group_id, held.epoch) not in recorded:
                node.unknown_group_ids.append(held.placement_group_id)
        return list(nodes.values())


def _node_ids(request: AttachAgentRequest) -> set[str]:
    return {spec.node_id for spec in request.nodes}
