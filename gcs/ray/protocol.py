"""Answers Ray's autoscaler and tools from the daemon's public API, with each caller's own token."""

import threading
import time
from typing import Any, TypeAlias

import grpc
import structlog

from gcs.ray import views
from gcs.ray.rotation import Rotation
from gcs_common.model.demand import PresentNodes
from gcs_common.model.ray_names import HEAD_RESOURCE
from gcs_protos.ray import autoscaler_pb2 as pb
from gcs_protos.v1 import autoscaler_service_pb2 as daemon_pb
from gcs_protos.v1.autoscaler_report_pb2 import AutoscalerReport
from gcs_protos.v1.autoscaler_service_pb2_grpc import AutoscalerServiceStub
from gcs_protos.v1.explanation_pb2 import Explanation
from gcs_protos.v1.group_service_pb2 import ExplainPlacementGroupRequest
from gcs_protos.v1.group_service_pb2_grpc import PlacementGroupServiceStub
from gcs_protos.v1.node_service_pb2 import DrainNodeRequest
from gcs_protos.v1.node_service_pb2_grpc import NodeServiceStub

log = structlog.get_logger()

Caller: TypeAlias = dict[str, Any]
"""The keywords with which to call the daemon on a caller's behalf."""


_GANGS_SHOWN = 1000
"""As many as Ray shows. Its planner takes half a minute for them."""
_REPORT_NAME = "ray"
_SESSION = "gcs-placement"
_KEY_NOT_FOUND = 17
_VALUES = {b"__autoscaler_v2_enabled": b"1", b"session_name": _SESSION.encode()}


class RayProtocol:
    """The handlers. A refusal by the daemon passes through them as a `grpc.RpcError`."""

    def __init__(self, daemon: grpc.Channel, patience: float) -> None:
        self._autoscaling = AutoscalerServiceStub(daemon)
        self._groups = PlacementGroupServiceStub(daemon)
        self._nodes = NodeServiceStub(daemon)
        self._lock = threading.Lock()
        self._rotation = Rotation(patience, _GANGS_SHOWN)
        self._shown: dict[str, pb.GangResourceRequest] = {}
        self._autoscaling_state = pb.AutoscalingState()
        self._constraints: list[bytes] = []
        self._headless = False

    def admit(self, caller: Caller) -> None:
        """Refuse a caller who may not read the state of the whole cluster."""
        self._autoscaling.ListAutoscalers(daemon_pb.ListAutoscalersRequest(page_size=1), **caller)

    def get_cluster_id(self, caller: Caller, _: pb.Empty) -> pb.GetClusterIdReply:
        return pb.GetClusterIdReply(cluster_id=views.ray_id(self._poll(caller).cluster_id))

    def get_value(self, _: Caller, request: pb.InternalKVGetRequest) -> pb.InternalKVGetReply:
        if request.key in _VALUES:
            return pb.InternalKVGetReply(value=_VALUES[request.key])
        return pb.InternalKVGetReply(status=pb.GcsStatus(code=_KEY_NOT_FOUND))

    def discard(self, _: Caller, request: pb.Empty) -> pb.Empty:
        """Take what only Ray's dashboard and usage statistics would read."""
        return pb.Empty()

    def get_resource_state(self, caller: Caller, _: pb.Empty) -> pb.GetClusterResourceStateReply:
        return pb.GetClusterResourceStateReply(cluster_resource_state=self._resource_state(caller))

    def get_status(self, caller: Caller, _: pb.Empty) -> pb.GetClusterStatusReply:
        return pb.GetClusterStatusReply(
            autoscaling_state=self._autoscaling_state,
            cluster_resource_state=self._resource_state(caller),
        )

    def report_state(self, caller: Caller, request: pb.ReportAutoscalingStateRequest) -> pb.Empty:
        def explain(group_id: str) -> Explanation:
            asked = ExplainPlacementGroupRequest(name_or_id=group_id)
            try:
                return self._groups.ExplainPlacementGroup(asked, **caller).explanation
            except grpc.RpcError:  # The group has gone since it was shown.
                return Explanation()

        self._check_may_steer(caller)
        state = request.autoscaling_state
        with self._lock:
            self._autoscaling_state = state
            infeasible = {
                group_id
                for gang in state.infeasible_gang_resource_requests
                if (group_id := gang.details.partition(":")[0]) in self._shown
                and gang.requests == self._shown[group_id].requests
            }
            self._rotation.hear(infeasible, bool(state.pending_instances), time.monotonic())
            report = AutoscalerReport(name=_REPORT_NAME, options=self._rotation.reports(explain))
        asked = daemon_pb.ReportAutoscalerRequest(report=report)
        self._autoscaling.ReportAutoscaler(asked, **caller)
        return pb.Empty()

    def request_constraint(
        self, caller: Caller, request: pb.RequestClusterResourceConstraintRequest
    ) -> pb.Empty:
        self._check_may_steer(caller)
        self._constraints = [request.cluster_resource_constraint]
        return pb.Empty()

    def drain_node(self, caller: Caller, request: pb.DrainNodeRequest) -> pb.DrainNodeReply:
        self._check_may_steer(caller)
        nodes = (n for n in self._poll(caller).nodes if views.ray_id(n.node_id) == request.node_id)
        if (node := next(nodes, None)) is None:
            return pb.DrainNodeReply(
                rejection_reason_message="no node has this id; `ray status -v` lists them"
            )
        drain = DrainNodeRequest(
            node_id=node.node_id, only_if_idle=request.reason == request.IDLE_TERMINATION
        )
        if request.deadline_timestamp_ms:
            drain.deadline_seconds = max(request.deadline_timestamp_ms / 1000 - time.time(), 0)
        try:
            self._nodes.DrainNode(drain, **caller)
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.FAILED_PRECONDITION:
                return pb.DrainNodeReply(rejection_reason_message=error.details() or "")
            if error.code() != grpc.StatusCode.NOT_FOUND:  # A dead node needs no drain.
                raise
        return pb.DrainNodeReply(is_accepted=True)

    def _check_may_steer(self, caller: Caller) -> None:
        """Refuse a caller who may not report as an autoscaler."""
        request = daemon_pb.ReportAutoscalerRequest(
            report=AutoscalerReport(name=_REPORT_NAME), validate_only=True
        )
        self._autoscaling.ReportAutoscaler(request, **caller)

    def _poll(self, caller: Caller) -> daemon_pb.PollClusterResponse:
        view = daemon_pb.PollClusterResponse()
        for part in self._autoscaling.PollCluster(daemon_pb.PollClusterRequest(), **caller):
            view.MergeFrom(part)
        return view

    def _resource_state(self, caller: Caller) -> pb.ClusterResourceState:
        with self._lock:
            view = self._poll(caller)
            self._rotation.update(view.requests, time.monotonic())
            present, shown = PresentNodes(view.nodes, view.time), self._rotation.shown
            self._shown = {id_: views.gang_request(entry, present) for id_, entry in shown.items()}
            headless = not any(n.alive and HEAD_RESOURCE in n.resources_total for n in view.nodes)
            if headless and not self._headless:
                log.warning(f"Ray's autoscaler launches nothing until a node has {HEAD_RESOURCE}")
            self._headless = headless
            return pb.ClusterResourceState(
                cluster_resource_state_version=view.version,
                last_seen_autoscaler_state_version=self._autoscaling_state.autoscaler_state_version,
                node_states=views.node_states(view),
                pending_gang_resource_requests=self._shown.values(),
                cluster_resource_constraints=self._constraints,
                cluster_session_name=_SESSION,
            )
