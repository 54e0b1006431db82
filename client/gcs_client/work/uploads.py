"""Sends a large call in parts, a few at a time, so that other tasks' messages get through."""

import secrets
from collections import deque
from contextlib import suppress
from threading import Lock

from gcs_client.work.agents import Line
from gcs_common.errors import ClientClosed
from gcs_common.model.errors import GcsError
from gcs_common.transport.calls import Call
from gcs_common.work.pickling import PART_BYTES, Payload
from gcs_protos.v1.task_service_pb2 import RunTaskRequest, SendPartRequest, SendPartResponse

_WINDOW = 16


def reuse_buffers() -> None:
    """Keep glibc from returning each part's buffers to the kernel, only to fault them in again.

    It keeps up to twice the largest block that it has unmapped. This one is never touched.
    """
    bytes(2 * _WINDOW * PART_BYTES)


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

    def __init__(self, line: Line, upload_id: str, parts: list[bytes | memoryview]) -> None:
        self.unsent = deque(parts)
        self._line = line
        self._id = upload_id
        self._in_order = Lock()
        reuse_buffers()
        for _ in range(min(len(parts), _WINDOW)):
            self.send_next()

    def send_next(self) -> None:
        """Send a part, if one is left."""
        with self._in_order, suppress(IndexError, ClientClosed):
            request = SendPartRequest(upload_id=self._id, part=bytes(self.unsent.popleft()))
            self._line.start(_Part(self, request))


class _Part(Call[SendPartResponse]):
    def __init__(self, upload: Upload, request: SendPartRequest) -> None:
        super().__init__(request, SendPartResponse)
        self._upload = upload

    def received(self, response: SendPartResponse) -> None:
        self._upload.send_next()

    def interrupted(self, error: GcsError) -> bool:
        return False

    def ended(self, error: GcsError | None) -> None:
        if error is not None:
            self._upload.unsent.clear()
