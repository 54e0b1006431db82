"""Tracks agent processes: sends them their assignments, and decides when their nodes are dead."""

import asyncio
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import structlog

from gcs.server.auth.access import Call
from gcs.server.auth.identity import Identity
from gcs.server.engine import clock, pages
from gcs.server.engine.loop import Loop, Observer, Reply
from gcs.server.engine.node_names import GPUS
from gcs.server.engine.state import Commit
from gcs.server.liveness.peers import Peers
from gcs.server.liveness.probe import Probe
from gcs.server.settings import Settings
from gcs_common.model import fencing, limits
from gcs_common.model.errors import AlreadyExists, FailedPrecondition, NotFound, quote
from gcs_common.transport.trust import digest
from gcs_protos.v1.heartbeat_pb2 import Heartbeat
from gcs_protos.v1.node_pb2 import Holding, HoldingReport, Node, NodeStatus
from gcs_protos.v1.node_service_pb2 import AttachAgentResponse

log = structlog.get_logger()

_LULL = 0.002
_LONGEST_DELAY = 0.02


@dataclass(eq=False)
class _AgentInfo:
    id: str
    heard: float
    address: str = ""
    process_id: str = ""
    nodes: dict[str, None] = field(default_factory=dict)
    call: Call | None = None
    synced: bool = False
    """Whether `call` has had the opening list, and so can take changes to it."""
    unsent: list[Holding] = field(default_factory=list)
    probing: asyncio.Task[None] | None = None
    has_dead_nodes: bool = False
    """Whether it attached with nodes that were declared dead."""
    awaited: bool = False
    """Whether it is past `node_timeout`, and its work may be running still."""


class Agents(Observer):
    """The methods that change the scheduler are events, to be run by the loop."""

    def __init__(self, loop: Loop, identity: Identity, settings: Settings) -> None:
        self.unhurried: set[str] = set()
        """The groups made in this turn for which, as for a release, nobody waits yet."""
        self._loop = loop
        self._state = loop.state
        self._scheduler = loop.state.scheduler
        self._identity = identity
        self._timeout, self._lease_grace = settings.node_timeout, settings.lease_grace
        self._partition_timeout = settings.partition_timeout
        self._peers = Peers(identity, loop.state.term, self._timeout)
        self._agents: dict[str, _AgentInfo] = {}
        self._of_node: dict[str, _AgentInfo] = {}
        self._newly_dead: set[str] = set()
        """The nodes that have died in this turn, and so are not among the stored dead yet."""
        self._batched: dict[_AgentInfo, None] = {}
        self._last_batched = 0.0
        for node_id in self._scheduler.node_ids:
            node = self._scheduler.node_record(node_id)
            self._adopt(self._agent(node.agent_id), node)
        self._peers.restore_sets()

    def hear(self, agent_id: str) -> None:
        """Note a sign of life."""
        if (agent := self._agents.get(agent_id)) and agent.call is not None:
            agent.heard = clock.now()

    def answer(self, agent_id: str, heartbeat: Heartbeat) -> None:
        """Give a receipt, behind all that the agent has to do before it may thaw its work."""
        if (agent := self._agents.get(agent_id)) is None or agent.call is None:
            raise FailedPrecondition("the agent is not attached")
        if agent.has_dead_nodes and not agent.synced:
            return  # In quarantine it is not told which work to end, so all must stay frozen.
        receipt = self._peers.answer(agent_id, heartbeat, agent.heard, trusted=agent.synced)
        if agent.synced and agent.unsent:
            self._send(agent, AttachAgentResponse())
        agent.call.send(AttachAgentResponse(receipt=receipt))
        if heartbeat.frozen_seconds:
            self._loop.submit(partial(self._note_thaw, agent, heartbeat.frozen_seconds))

    def informed_until(self, node_id: str) -> float:
        """A node has had all that it was sent before this time, unless it is dead."""
        agent = self._of_node.get(node_id)
        return self._peers.informed_until(agent.id) if agent else math.inf

    def listen(
        self, call: Call, agent_id: str, process_id: str, nodes: list[Node], probe: Probe | None
    ) -> None:
        """Count an agent's signs of life while a call lasts, and tell it nothing yet."""
        agent = self._agent(agent_id)
        if agent.call is not None and agent.process_id != process_id:
            raise AlreadyExists(f"agent_id: another process is attached as {agent_id!r}")
        agent.process_id = process_id
        superseded, agent.call, agent.synced = agent.call, call, False
        if superseded is not None and superseded is not call:
            superseded.finish()
        if agent.probing is not None:
            agent.probing.cancel()
        agent.heard, agent.awaited = clock.now(), False
        agent.has_dead_nodes = any(self._is_dead(node.node_id) for node in nodes)
        call.on_close(partial(self._loop.submit, partial(self._detach, agent, call, probe)))

    def attach(
        self,
        call: Call,
        agent_id: str,
        process_id: str,
        address: str,
        nodes: list[Node],
        probe: Probe | None,
    ) -> Reply:
        """Take an agent's word for which nodes it has, and then tell it what they should hold."""
        self._check_new(agent_id, nodes)
        self.listen(call, agent_id, process_id, nodes, probe)
        agent = self._agents[agent_id]
        agent.address = address
        self._mark_dead(
            agent.nodes.keys() - {node.node_id for node in nodes}, "its agent retired it"
        )
        for node_id in agent.nodes:
            self._scheduler.set_reachable(node_id, True)
        self._register(agent, nodes)
        dead = [node.node_id for node in nodes if node.node_id not in agent.nodes]
        return partial(self._sync, agent, call, dead)

    def report(
        self,
        agent_id: str,
        reports: Iterable[HoldingReport],
        added: list[Node],
        retired: Iterable[str],
        statuses: Mapping[str, NodeStatus],
    ) -> None:
        """Take an agent's answers, and changes to its set of nodes."""
        agent = self._agents.get(agent_id)
        if agent is None or agent.call is None:
            raise FailedPrecondition("the agent is not attached")
        if unknown := [node_id for node_id in statuses if node_id not in agent.nodes]:
            raise NotFound(f"statuses: the agent has no live node {quote(min(unknown))}")
        if added:
            self._check_new(agent_id, added)
            self._register(agent, added)
        for node_id in sorted(statuses):
            if self._scheduler.set_status(node_id, statuses[node_id]):
                self._state.node_names.remember(self._scheduler.node_record(node_id), GPUS)
        for report in reports:
            if report.node_id in agent.nodes:
                self._scheduler.report(report)
        self._mark_dead(agent.nodes.keys() & retired, "its agent retired it")

    def committed(self, commit: Commit) -> None:
        urgent: dict[_AgentInfo, None] = {}
        unhurried: dict[_AgentInfo, None] = {}
        for assignment in commit.assignments:
            if (agent := self._of_node.get(assignment.node_id)) and agent.synced:
                agent.unsent.append(assignment)
                if assignment.bundles and assignment.placement_group_id not in self.unhurried:
                    urgent[agent] = None
                else:
                    unhurried[agent] = None
        self.unhurried.clear()
        self._newly_dead.clear()
        for agent in urgent:
            self._send(agent, AttachAgentResponse())
        if unhurried:
            self._send_soon(unhurried)
        for node in commit.nodes:
            gone = not node.alive and node.node_id not in self._of_node
            if gone and (agent := self._agents.get(node.agent_id)) and agent.synced:
                self._send(agent, AttachAgentResponse(dead_node_ids=[node.node_id]))

    def tick(self, now: float) -> None:
        for agent in [a for a in self._agents.values() if now - a.heard > self._timeout]:
            cause = f"its agent was silent for {round(now - agent.heard, 1):g} s"
            if not self._peers.may_be_running(agent.id, now):
                timely = f"its agent was silent for {self._timeout:g} s"
                self._lose(agent, cause if agent.awaited else timely)
            elif now - agent.heard > self._partition_timeout:
                self._lose(agent, f"{cause}, as were its peers, so its work may be running still")
            elif not agent.awaited:
                self._await(agent)

    def excuse_stall(self, now: float) -> None:
        for agent in self._agents.values():
            agent.heard = now

    def close(self) -> None:
        """Stop the liveness probes."""
        for agent in self._agents.values():
            if agent.probing is not None:
                agent.probing.cancel()

    def _agent(self, agent_id: str) -> _AgentInfo:
        if agent_id not in self._agents:
            self._agents[agent_id] = _AgentInfo(agent_id, clock.now())
        return self._agents[agent_id]

    def _adopt(self, agent: _AgentInfo, node: Node) -> None:
        agent.nodes[node.node_id] = None
        self._of_node[node.node_id] = agent
        if node.fenced and node.address:
            self._peers.join(agent.id, node.address)

    def _is_dead(self, node_id: str) -> bool:
        return node_id in self._newly_dead or bool(self._state.dead_nodes.get(node_id))

    def _note_thaw(self, agent: _AgentInfo, seconds: float) -> None:
        for node_id in agent.nodes:
            log.warning(
                "a node froze its work for a while", node=node_id, seconds=round(seconds, 1)
            )
            self._scheduler.node_thawed(node_id, seconds)

    def _await(self, agent: _AgentInfo) -> None:
        """Give its nodes nothing new until it returns, as if its connection had closed."""
        agent.awaited = True
        nodes = ",".join(agent.nodes)
        log.warning("a node is silent, but may be running its work; waiting for peers", node=nodes)
        if agent.call is not None:
            agent.call.finish()

    def _check_new(self, agent_id: str, nodes: Sequence[Node]) -> None:
        count = len(self._of_node)
        for node in nodes:
            if (owner := self._of_node.get(node.node_id)) is None:
                count += 1
            elif owner.id != agent_id:
                raise AlreadyExists(f"node_id: {node.node_id!r} belongs to another agent")
        limits.check_count(count, limits.NODES, "nodes", "the cluster")

    def _register(self, agent: _AgentInfo, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if node.node_id in agent.nodes:
                self._scheduler.set_external_usage(node.node_id, node.resources_withheld)
                continue
            if node.outlives_agent:
                # Its id is not the agent's to choose, so it cannot rejoin under another.
                self._state.forget_dead_node(node.node_id)
                self._newly_dead.discard(node.node_id)
            if not self._is_dead(node.node_id):
                node.agent_id, node.address = agent.id, agent.address
                node.sequence = next(self._state.sequence)
                self._state.node_names.inherit(node)
                self._scheduler.add_node(node)
                self._adopt(agent, node)

    def _mark_dead(self, node_ids: Iterable[str], cause: str) -> None:
        for node_id in sorted(node_ids):
            del (agent := self._of_node.pop(node_id)).nodes[node_id]
            if not agent.nodes:
                self._peers.leave(agent.id, clock.now())
            self._scheduler.node_died(node_id, cause)
            self._newly_dead.add(node_id)

    def _sync(self, agent: _AgentInfo, call: Call, dead: list[str]) -> bool:
        if agent.call is call:
            agent.synced = True
            agent.unsent = [
                held for node in agent.nodes for held in self._scheduler.assignments(node)
            ]
            last = AttachAgentResponse(
                synced=True,
                dead_node_ids=dead,
                term=self._state.term,
                heartbeat_interval=self._timeout * fencing.HEARTBEAT_INTERVAL,
                lease_grace=self._lease_grace,
            )
            self._send(agent, last)
        return True

    def _send_soon(self, agents: dict[_AgentInfo, None]) -> None:
        """What nobody waits for shares a message, or single calls take 1.3-1.7 times as long."""
        self._last_batched = clock.now()
        if not self._batched:
            asyncio.get_running_loop().call_later(_LULL, self._send_batched, self._last_batched)
        self._batched |= agents

    def _send_batched(self, since: float) -> None:
        """Wait for a lull, but not for long."""
        if (wait := min(self._last_batched + _LULL, since + _LONGEST_DELAY) - clock.now()) > 0:
            asyncio.get_running_loop().call_later(wait, self._send_batched, since)
            return
        while self._batched:
            if (agent := self._batched.popitem()[0]).synced and agent.unsent:
                self._send(agent, AttachAgentResponse())

    def _send(self, agent: _AgentInfo, last: AttachAgentResponse) -> None:
        assert agent.call is not None
        assignments, agent.unsent = agent.unsent, []
        for assignment in assignments:
            if assignment.bundles:
                secret = self._identity.group_secret(assignment.placement_group_id)
                assignment.secret_digest = digest(secret)
        for chunk, is_last in pages.chunks(
            [assignment.SerializeToString() for assignment in assignments]
        ):
            agent.call.send(pages.respond(chunk, last if is_last else AttachAgentResponse()))

    def _detach(self, agent: _AgentInfo, call: Call, probe: Probe | None) -> None:
        if agent.call is not call:
            return
        agent.call, agent.synced = None, False
        for node_id in agent.nodes:
            self._scheduler.set_reachable(node_id, False)
        if probe is not None and agent.nodes:
            agent.probing = asyncio.create_task(self._probe(agent, probe))

    async def _probe(self, agent: _AgentInfo, probe: Probe) -> None:
        def conclude() -> None:
            if agent.call is None:
                self._lose(agent, "its agent's process ended")

        if await probe.refused():
            self._loop.submit(conclude)

    def _lose(self, agent: _AgentInfo, cause: str) -> None:
        nodes = map(self._scheduler.node_record, agent.nodes)
        self._mark_dead([node.node_id for node in nodes if not node.outlives_agent], cause)
        if agent.nodes:
            agent.heard = math.inf
            if agent.call is not None:
                agent.call.finish()
            return
        self._peers.leave(agent.id, clock.now())
        if agent.probing is not None:
            agent.probing.cancel()
        if agent.call is None and self._agents.get(agent.id) is agent:
            del self._agents[agent.id]
