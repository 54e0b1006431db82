"""One task on its node, from its arrival to its exit status."""

from collections.abc import Callable
from typing import Any

from gcs.agent.execution.workers import Worker
from gcs.rpc import Call
from gcs_common.model.errors import InvalidArgument
from gcs_protos.v1.task_service_pb2 import RunTaskRequest, RunTaskResponse
from gcs_protos.v1.work_pb2 import Ending, Output

DECLINED = RunTaskResponse(ending=Ending(kind=Ending.DECLINED)).SerializeToString()


class TaskRun:
    """Joins a submitter's call to a worker. The end of either ends the other."""

    __slots__ = ("_on_end", "_remaining", "_worker", "call", "rank", "request")

    def __init__(self, call: Call[Any], request: RunTaskRequest) -> None:
        self.call = call
        self.request = request
        self.rank = 0
        self._remaining = request.remaining
        self._worker: Worker | None = None
        self._on_end: Callable[[Ending], object] | None = None
        call.on_close(self._abandon)

    def start(
        self, worker: Worker, roster: int, function: int, on_end: Callable[[Ending], object]
    ) -> None:
        """Run it. The callback must see to it that `answer` is called."""
        self._worker, self._on_end = worker, on_end
        request = self.request
        worker.call(self, request.call, self._remaining, roster, request.submit_time, function)
        if self.call.closed:
            worker.kill()

    def feed(self, part: bytes, on_taken: Callable[[], object]) -> None:
        """Pass on the next part of a large call."""
        if len(part) > self._remaining or self._worker is None:
            raise InvalidArgument(f"part: is more than the {self._remaining:,} bytes that remain")
        self._remaining -= len(part)
        self._worker.feed(part, on_taken)

    def write(self, stderr: bool, lines: bytes) -> None:
        """See `OutputSink`."""
        self.call.send(RunTaskResponse(output=Output(rank=self.rank, stderr=stderr, lines=lines)))

    async def room(self) -> None:
        """See `OutputSink`."""
        await self.call.drained()

    def take_part(self, part: bytes) -> None:
        """See `Caller`."""
        self.call.send(RunTaskResponse(part=part))

    def end(self, status: Ending) -> None:
        """See `Caller`."""
        worker, on_end, self._worker, self._on_end = self._worker, self._on_end, None, None
        if worker is not None and on_end is not None:
            worker.sink = None
            on_end(status)

    def answer(self, status: Ending) -> None:
        """Tell the submitter how it ended."""
        status.rank = self.rank
        self.call.finish(RunTaskResponse(ending=status))

    def _abandon(self) -> None:
        if self._worker is not None:
            self._worker.kill()
