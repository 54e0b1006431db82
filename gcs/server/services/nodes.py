"""The handlers of `NodeService`."""

import os
import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from gcs.server.auth.access import Call
from gcs.server.auth.authority import RENEWAL_POINT
from gcs.server.auth.hosts import public_host
from gcs.server.auth.identity import Identity
from gcs.server.auth.principal import Role
from gcs.server.auth.returning import return_secret
from gcs.server.engine import pages
from gcs.server.engine.loop import Loop
from gcs.server.engine.node_names import CORDON, DRAIN, GPUS
from gcs.server.liveness.agents import Agents
from gcs.server.liveness.probe import Probe
from gcs.server.recovery.quarantine import Quarantine
from gcs.server.settings import Settings
from gcs.server.telemetry import audit
from gcs_common.model import labels, limits
from gcs_common.model.errors import FailedPrecondition, InvalidArgument, quote
from gcs_common.model.nodes import check_status, parse_node
from gcs_common.transport import local
from gcs_common.transport.trust import Address, agent_name
from gcs_protos.v1 import node_service_pb2 as pb
from gcs_protos.v1.node_pb2 import Node, NodeSpec


class NodeService:
    """Validates each request, then reads committed state or queues a write."""

    def __init__(
        self,
        loop: Loop,
        identity: Identity,
        agents: Agents,
        quarantine: Quarantine,
        listings: pages.Listings,
        settings: Settings,
    ) -> None:
        self._loop = loop
        self._state = loop.state
        self._scheduler = loop.state.scheduler
        self._identity = identity
        self._agents = agents
        self._quarantine = quarantine
        self._listings = listings
        self._certificate_lifetime = settings.certificate_lifetime
        folder = (settings.data_dir or local.default_data_dir()).expanduser().resolve()
        self._data_dir = os.fsencode(folder).decode(errors="replace")
        self._host = public_host(Address.parse(settings.listen))

    def enroll_agent(self, call: Call, request: pb.EnrollAgentRequest) -> None:
        agent_id = request.agent_id or call.principal.new_agent_id()
        if not re.fullmatch("[0-9a-f]{1,63}", agent_id):
            raise InvalidArgument(f"agent_id: {quote(agent_id)} did not come from EnrollAgent")
        call.principal.check_agent(agent_id)
        audit.record([(call, request, [agent_id])])
        lifetime = self._certificate_lifetime
        key, certificate = self._identity.authority.issue([agent_name(agent_id)], lifetime)
        call.finish(
            pb.EnrollAgentResponse(
                agent_id=agent_id,
                cluster_id=self._identity.cluster_id,
                certificate=certificate,
                private_key=key,
                return_secret=return_secret(self._identity, agent_id, self._state.term),
                renew_after=lifetime * RENEWAL_POINT,
                daemon_host=self._host,
                is_admin=call.principal.role is Role.ADMIN,
                data_dir=self._data_dir,
                peer_secret=self._identity.peer_secret(agent_id),
            )
        )

    def attach_agent(self, call: Call, request: pb.AttachAgentRequest) -> None:
        agent_id = labels.check_value(request.agent_id, "agent_id")
        call.principal.check_agent(agent_id)
        if request.cluster_id != self._identity.cluster_id:
            raise FailedPrecondition("the agent enrolled in another cluster")
        if request.term > self._state.term:
            raise FailedPrecondition(
                f"the agent has seen term {request.term}, and this daemon's is {self._state.term}"
            )
        nodes = _parse_nodes(request.nodes, "nodes")
        address = limits.check_name(request.address, "address")
        probe = Probe(call.peer, Address.parse(address).port) if address else None
        process_id = limits.check_name(request.process_id, "process_id")
        attach = partial(self._agents.attach, call, agent_id, process_id, address, nodes, probe)
        listen = partial(self._agents.listen, call, agent_id, process_id, nodes, probe)
        self._loop.submit(partial(self._quarantine.screen, call, request, attach, listen), call)

    def report_agent(self, call: Call, request: pb.ReportAgentRequest) -> None:
        call.principal.check_agent(request.agent_id)
        self._agents.hear(request.agent_id)
        if request.HasField("heartbeat"):
            limits.check_seconds(request.heartbeat.frozen_seconds, "heartbeat.frozen_seconds")
            self._agents.answer(request.agent_id, request.heartbeat)
            call.finish(pb.ReportAgentResponse())
            return
        for index, report in enumerate(request.holdings):
            place = f"holdings[{index}].refusal"
            limits.check_count(len(report.refusal), limits.METADATA_VALUE_BYTES, "bytes", place)
        added = _parse_nodes(request.added_nodes, "added_nodes")
        if added:
            self._quarantine.check_may_add_nodes(call.principal, request.agent_id)
        for node_id in request.statuses:
            labels.check_value(node_id, "statuses")
            check_status(request.statuses[node_id], f"statuses[{quote(node_id)}]")
        news = request.holdings, added, request.retired_node_ids, request.statuses
        report_all = partial(self._agents.report, request.agent_id, *news)
        self._loop.write(call, request, "", report_all, lambda _: pb.ReportAgentResponse())

    def list_nodes(self, call: Call, request: pb.ListNodesRequest) -> None:
        snapshot, revision = self._quarantine.node_records, self._state.revision
        call.finish(self._listings.page(request, pb.ListNodesResponse, None, snapshot, revision))

    def drain_node(self, call: Call, request: pb.DrainNodeRequest) -> None:
        seconds = None
        if request.HasField("deadline_seconds"):
            seconds = limits.check_seconds(request.deadline_seconds, "deadline_seconds")
        by = str(call.principal)
        terms = seconds, request.only_if_idle, by, request.only_if_movable
        drain = partial(self._scheduler.drain, request.node_id, *terms)
        lasting = () if request.transient else DRAIN
        self._change(call, request, drain, pb.DrainNodeResponse, lasting)

    def undrain_node(self, call: Call, request: pb.UndrainNodeRequest) -> None:
        undrain = partial(self._scheduler.undrain, request.node_id, str(call.principal))
        self._change(call, request, undrain, pb.UndrainNodeResponse, DRAIN)

    def cordon_node(self, call: Call, request: pb.CordonNodeRequest) -> None:
        cordon = partial(self._scheduler.cordon, request.node_id, str(call.principal))
        self._change(call, request, cordon, pb.CordonNodeResponse, CORDON)

    def uncordon_node(self, call: Call, request: pb.UncordonNodeRequest) -> None:
        uncordon = partial(self._scheduler.uncordon, request.node_id, str(call.principal))
        self._change(call, request, uncordon, pb.UncordonNodeResponse, CORDON)

    def enable_gpu(self, call: Call, request: pb.EnableGpuRequest) -> None:
        enable = partial(
            self._scheduler.enable_gpu, request.node_id, request.gpu, str(call.principal)
        )
        self._change(call, request, enable, pb.EnableGpuResponse, GPUS)

    def enable_node(self, call: Call, request: pb.EnableNodeRequest) -> None:
        enable = partial(self._scheduler.enable_node, request.node_id)
        self._change(call, request, enable, pb.EnableNodeResponse, ())

    def _change(
        self,
        call: Call,
        request: pb.DrainNodeRequest
        | pb.UndrainNodeRequest
        | pb.CordonNodeRequest
        | pb.UncordonNodeRequest
        | pb.EnableGpuRequest
        | pb.EnableNodeRequest,
        change: Callable[[], None],
        response_type: Callable[..., Any],
        lasting: tuple[str, ...],
    ) -> None:
        """`lasting` are the fields of the node's record that then belong to its name."""
        node_id = limits.check_name(request.node_id, "node_id")

        def apply() -> None:
            if node_id in self._scheduler.node_ids:
                call.principal.check_agent(self._scheduler.node_record(node_id).agent_id)
            change()
            # An agent chooses its own name, so its token must not decide what others inherit.
            if lasting and call.principal.role not in (Role.NODE, Role.BRIDGE):
                self._state.node_names.remember(self._scheduler.node_record(node_id), lasting)

        def respond(_: object) -> Any:
            if node_id in self._scheduler.node_ids:
                return response_type(node=self._scheduler.node_record(node_id))
            return response_type(node=Node(node_id=node_id, alive=False))

        self._loop.write(call, request, request.request_id, apply, respond)


def _parse_nodes(specs: Iterable[NodeSpec], place: str) -> list[Node]:
    nodes: dict[str, Node] = {}
    for index, spec in enumerate(specs):
        if spec.node_id in nodes:
            raise InvalidArgument(f"{place}[{index}].node_id: {spec.node_id!r} is given twice")
        nodes[spec.node_id] = parse_node(spec, f"{place}[{index}].")
    return list(nodes.values())
