"""Sends a large call in parts, a few at a time, so that other tasks' messages get through."""

import secrets
from collections import deque
from contextlib import suppress
from threading import Lock

from gcs_common.model.errors import ClientClosed, GcsError
from gcs_common.transport.calls import Stream
from gcs_common.work.agents import PARTS_IN_FLIGHT, SharedConnection, reuse_buffers
from gcs_common.work.pickling import PART_BYTES, Payload
from gcs_protos.v1.task_service_pb2 import RunTaskRequest, SendPartRequest, SendPartResponse


def split(call: Payload, request: RunTaskRequest) -> list[bytes | memoryview]:
    """Put a call, or the start of a large one, into a request, and return the other parts."""
    if call.size <= PART_BYTES:
        request.call = bytes(call)
        return []
    first, *rest = call.parts
    request.call, request.remaining = bytes(first), call.size - len(first)
    request.upload_id = secrets.token_hex(8)
    return rest


class Upload:
    """Sends parts after their task. If one fails, the task's own call says why."""

    def __init__(
        self, connection: SharedConnection, upload_id: str, parts: list[bytes | memoryview]
    ) -> None:
        self._unsent = deque(parts)
        self._connection = connection
        self._id = upload_id
        self._in_order = Lock()
        reuse_buffers()
        for _ in range(min(len(parts), PARTS_IN_FLIGHT)):
            self._send_next()

    def _send_next(self) -> None:
        with self._in_order, suppress(IndexError, ClientClosed):
            request = SendPartRequest(upload_id=self._id, part=bytes(self._unsent.popleft()))
            self._connection.start(Stream(request, SendPartResponse, on_end=self._sent))

    def _sent(self, error: GcsError | None) -> None:
        if error is None:
            self._send_next()
        else:
            self._unsent.clear()
