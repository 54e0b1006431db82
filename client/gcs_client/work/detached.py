"""Hands a run over to the daemon, and reads its output back."""

import time
from collections.abc import Iterator
from queue import SimpleQueue

from gcs_client.session import Session
from gcs_client.specs import text
from gcs_common.model import limits
from gcs_common.model.errors import GcsError
from gcs_common.transport.calls import Call
from gcs_protos.v1 import run_service_pb2 as pb
from gcs_protos.v1.work_pb2 import RunSpec


def start(session: Session, group_id: str, spec: RunSpec, remove_group: bool) -> None:
    """Have the daemon supervise a command. It returns once that is durable."""
    request = pb.StartRunRequest(
        request_id=session.request_id(),
        placement_group_id=group_id,
        spec=spec,
        remove_group=remove_group,
    )
    session.call(request, pb.StartRunResponse).result()


def read_log(session: Session, name_or_id: str, follow: bool) -> Iterator[pb.ReadRunLogResponse]:
    """The output of a group's latest detached run. It rides out a restart of the daemon."""
    request = pb.ReadRunLogRequest(
        name_or_id=text(name_or_id, "name_or_id"), namespace=session.namespace, follow=follow
    )
    reading = _Reading(request)
    call_id = session.connection.start(reading)
    try:
        while isinstance(page := reading.pages.get(), pb.ReadRunLogResponse):
            yield page
    finally:
        session.connection.cancel(call_id)
    if page is not None:
        raise page


class _Reading(Call[pb.ReadRunLogResponse]):
    request: pb.ReadRunLogRequest

    def __init__(self, request: pb.ReadRunLogRequest) -> None:
        super().__init__(request, pb.ReadRunLogResponse)
        self.pages: SimpleQueue[pb.ReadRunLogResponse | GcsError | None] = SimpleQueue()
        self._heard = time.monotonic()

    def received(self, response: pb.ReadRunLogResponse) -> None:
        self.request.position, self._heard = response.position, time.monotonic()
        self.pages.put(response)

    def interrupted(self, error: GcsError) -> bool:
        patient = self.request.follow or time.monotonic() - self._heard < limits.RETRY_SECONDS
        return error.retryable and patient

    def ended(self, error: GcsError | None) -> None:
        self.pages.put(error)
