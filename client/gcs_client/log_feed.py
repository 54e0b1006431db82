"""Reads a job's log a page at a time, so that a slow reader holds only one."""

import math
from functools import partial

from gcs_common.model.errors import ClientClosed, GcsError
from gcs_common.transport import retries
from gcs_common.transport.calls import Stream
from gcs_common.transport.connection import Connection
from gcs_common.transport.feed import Feed
from gcs_protos.v1.run_service_pb2 import ReadRunLogRequest, ReadRunLogResponse


class LogFeed(Feed[ReadRunLogResponse]):
    """Asks for the next page as each is taken. It rides out a restart of the daemon."""

    def __init__(self, connection: Connection, request: ReadRunLogRequest, timeout: float) -> None:
        super().__init__()
        self._connection, self._request = connection, request
        self._timeout = math.inf if request.follow else timeout
        self._ask()

    def get(self, timeout: float | None = None) -> ReadRunLogResponse | None:
        if (page := super().get(timeout)) is not None and page.last:
            self.put(None)
        elif page is not None:
            self._request.name_or_id, self._request.position = page.job_id, page.position
            try:
                self._ask()
            except ClientClosed as error:
                self.put(error)
        return page

    def _ask(self) -> None:
        def ended(error: GcsError | None) -> None:
            if error is not None:
                self.put(error)

        call = Stream(
            self._request,
            ReadRunLogResponse,
            retries.if_transient,
            self._timeout,
            on_response=self.put,
            on_end=ended,
        )
        self.close = partial(self._connection.cancel, self._connection.start(call))
