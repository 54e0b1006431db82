"""The handlers of `AutoscalerService`."""

from functools import partial

from gcs.server.auth.access import Call
from gcs.server.engine import clock, pages
from gcs.server.engine.loop import Loop
from gcs.server.services.polls import Polls
from gcs_common.model import limits
from gcs_common.model.errors import InvalidArgument
from gcs_protos.v1 import autoscaler_service_pb2 as pb
from gcs_protos.v1.autoscaler_report_pb2 import AutoscalerReport, OptionReport
from gcs_protos.v1.demand_pb2 import GangResourceRequest

_DEFAULT_TTL = 60.0
_STATUSES = {value: name for name, value in OptionReport.Status.items() if value}


class AutoscalerService:
    """Shows committed demand, and passes reports to the scheduler."""

    def __init__(self, loop: Loop, listings: pages.Listings, polls: Polls) -> None:
        self._loop = loop
        self._polls = polls
        self._state = loop.state
        self._listings = listings

    def get_pending_gang_resource_requests(
        self, call: Call, request: pb.GetPendingGangResourceRequestsRequest
    ) -> None:
        namespace = call.principal.namespace

        def snapshot() -> list[bytes]:
            return [
                waiting + GangResourceRequest(place=place).SerializeToString()
                for place, waiting in enumerate(self._state.scheduler.demand(clock.now()), 1)
                if not namespace or GangResourceRequest.FromString(waiting).namespace == namespace
            ]

        response_type, revision = pb.GetPendingGangResourceRequestsResponse, self._state.revision
        call.finish(self._listings.page(request, response_type, namespace, snapshot, revision))

    def poll_cluster(self, call: Call, request: pb.PollClusterRequest) -> None:
        wait = limits.check_seconds(request.wait_seconds, "wait_seconds", limits.POLL_SECONDS)
        self._polls.poll(call, request.known_version, wait)

    def report_autoscaler(self, call: Call, request: pb.ReportAutoscalerRequest) -> None:
        ttl = request.ttl_seconds if request.HasField("ttl_seconds") else _DEFAULT_TTL
        limits.check_seconds(ttl, "ttl_seconds", limits.REPORT_SECONDS)
        take = partial(self._state.scheduler.reports.take, _check_report(request.report), ttl)
        if request.validate_only:
            call.finish(pb.ReportAutoscalerResponse())
        else:
            self._loop.write(call, request, "", take, lambda _: pb.ReportAutoscalerResponse())

    def list_autoscalers(self, call: Call, request: pb.ListAutoscalersRequest) -> None:
        def snapshot() -> list[bytes]:
            return [s.SerializeToString() for s in self._state.scheduler.reports.statuses()]

        response_type, revision = pb.ListAutoscalersResponse, self._state.revision
        call.finish(self._listings.page(request, response_type, None, snapshot, revision))


def _check_report(report: AutoscalerReport) -> AutoscalerReport:
    if not limits.check_name(report.name, "report.name"):
        raise InvalidArgument("report.name: is empty")
    limits.check_name(report.run_id, "report.run_id")
    limits.check_count(len(report.options), limits.REPORTED_OPTIONS, "entries", "report.options")
    ids = sum(len(option.placement_group_ids) for option in report.options)
    limits.check_count(ids, limits.REPORTED_OPTIONS, "group ids in all", "report.options")
    bundles = sum(len(option.intended) for option in report.options)
    limits.check_count(bundles, limits.INTENDED_BUNDLES, "intended bundles", "report.options")
    for index, option in enumerate(report.options):
        place = f"report.options[{index}]"
        limits.check_name(option.detail, f"{place}.detail")
        if option.status not in _STATUSES:
            known = ", ".join(_STATUSES.values())
            raise InvalidArgument(f"{place}.status: is {option.status}, must be one of {known}")
    limits.check_count(len(report.node_types), limits.NODE_TYPES, "entries", "report.node_types")
    for index, node_type in enumerate(report.node_types):
        limits.check_name(node_type.name, f"report.node_types[{index}].name")
        limits.check_name(node_type.shortage, f"report.node_types[{index}].shortage")
    return report
