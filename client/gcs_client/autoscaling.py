"""The calls that autoscalers make, and those that watch them, as futures."""

import time
from concurrent.futures import Future

from gcs_client.pages import collect
from gcs_client.session import Session
from gcs_common.model import limits
from gcs_common.model.errors import GcsError
from gcs_common.transport.calls import Call
from gcs_protos.v1 import autoscaler_service_pb2 as pb
from gcs_protos.v1.autoscaler_report_pb2 import AutoscalerReport, AutoscalerStatus


def poll(
    session: Session, known_version: int = 0, wait_seconds: float = 0
) -> Future[pb.PollClusterResponse]:
    """Fetch a whole view of demand and nodes. One with `known_version` is unchanged, and empty."""
    call = _Poll(pb.PollClusterRequest(known_version=known_version, wait_seconds=wait_seconds))
    session.connection.start(call)
    return call.future


def report(
    session: Session, report: AutoscalerReport, ttl_seconds: float | None = None
) -> Future[pb.ReportAutoscalerResponse]:
    """Replace an autoscaler's report."""
    request = pb.ReportAutoscalerRequest(report=report, ttl_seconds=ttl_seconds)
    return session.call(request, pb.ReportAutoscalerResponse)


def autoscalers(session: Session) -> Future[list[AutoscalerStatus]]:
    """Fetch the standing reports."""
    request, response_type = pb.ListAutoscalersRequest(), pb.ListAutoscalersResponse
    return collect(session.call, request, response_type, lambda page: page.autoscalers)


class _Poll(Call[pb.PollClusterResponse]):
    """Joins the parts of a view, and starts again if the connection breaks."""

    def __init__(self, request: pb.PollClusterRequest) -> None:
        super().__init__(request, pb.PollClusterResponse)
        self.future: Future[pb.PollClusterResponse] = Future()
        self.future.set_running_or_notify_cancel()
        self._view = pb.PollClusterResponse()
        self._deadline = time.monotonic() + request.wait_seconds + limits.RETRY_SECONDS

    def received(self, response: pb.PollClusterResponse) -> None:
        if self._view.version:
            self._view.MergeFrom(response)
        else:
            self._view = response

    def interrupted(self, error: GcsError) -> bool:
        self._view = pb.PollClusterResponse()
        return error.retryable and time.monotonic() < self._deadline

    def ended(self, error: GcsError | None) -> None:
        if error is None:
            self.future.set_result(self._view)
        else:
            self.future.set_exception(error)
