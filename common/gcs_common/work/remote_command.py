"""The caller's side of a command that runs beside a job's rank."""

import secrets
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, suppress

from gcs_common.model.arguments import count
from gcs_common.model.errors import ClientClosed, FailedPrecondition, GcsError, InvalidArgument
from gcs_common.transport.calls import Stream
from gcs_common.transport.connection import Connection
from gcs_common.transport.trust import Token
from gcs_common.work import exits
from gcs_common.work.agents import agent_target
from gcs_common.work.attempt import node_of
from gcs_protos.v1 import task_service_pb2 as pb
from gcs_protos.v1.job_pb2 import JobRecord
from gcs_protos.v1.work_pb2 import Ending

_INPUT_BYTES = 1 << 18


class RemoteCommand(AbstractContextManager["RemoteCommand"]):
    """It has a connection of its own, so the takers of its output may block. Closing ends it."""

    def __init__(
        self,
        job: JobRecord,
        token: Token,
        rank: int,
        command: Sequence[str],
        stdout: Callable[[bytes], object],
        stderr: Callable[[bytes], object],
        terminal: pb.Terminal | None = None,
    ) -> None:
        attempt = job.attempts[-1]
        if count(rank, "rank") >= len(attempt.ranks):
            raise InvalidArgument(
                f"rank: is {rank}, and the job's last is {len(attempt.ranks) - 1}"
            )
        node = node_of(attempt, rank).endpoint
        self._id, self._stdout, self._stderr = secrets.token_hex(8), stdout, stderr
        self._started = threading.Event()
        self._ending: Future[Ending] = Future()
        self._connection = Connection(agent_target(token, node.agent_id, node.address))
        request = pb.ExecRequest(
            exec_id=self._id,
            run_id=job.job_id,
            rank=rank,
            command=command,
            stdin=True,
            terminal=terminal,
        )
        self._connection.start(
            Stream(request, pb.ExecResponse, on_response=self._take, on_end=self._end)
        )

    @staticmethod
    def group_of(job: JobRecord) -> str:
        """The id of the group whose secret is needed. Refuses a job that has no ranks to join."""
        if job.HasField("array"):
            raise FailedPrecondition("that is an array; name one of its members")
        if job.state != JobRecord.RUNNING:
            raise FailedPrecondition(
                f"the job is {JobRecord.State.Name(job.state)}, so no rank runs"
            )
        return job.placement_group_id

    def write(self, data: bytes, *, end: bool = False) -> None:
        """Block until the command has taken some input, or has ended."""
        for start in range(0, max(len(data), 1), _INPUT_BYTES):
            is_last = end and start + _INPUT_BYTES >= len(data)
            self._send(pb.SendInputRequest(data=data[start : start + _INPUT_BYTES], end=is_last))

    def resize(self, terminal: pb.Terminal) -> None:
        """Tell the command its terminal's new size."""
        self._send(pb.SendInputRequest(terminal=terminal))

    def wait(self) -> int:
        """Block until it has ended, and return its exit code, which is negative for a signal."""
        if (ending := self._ending.result()).kind == Ending.RELEASED:
            raise FailedPrecondition("the command was ended with the job's ranks on its node")
        if ending.kind != Ending.EXITED:
            raise exits.error_of(Ending(kind=ending.kind, detail=ending.detail), "the command")
        return ending.exit_code

    def __exit__(self, *exc_info: object) -> None:
        self._connection.close(wait=False)

    def _send(self, request: pb.SendInputRequest) -> None:
        self._started.wait()
        request.exec_id, taken = self._id, threading.Event()
        with suppress(ClientClosed):
            if not self._ending.done():
                self._connection.start(
                    Stream(request, pb.SendInputResponse, on_end=lambda _: taken.set())
                )
                taken.wait()

    def _take(self, news: pb.ExecResponse) -> None:
        self._started.set()
        try:
            for data, write in ((news.stdout, self._stdout), (news.stderr, self._stderr)):
                if data:
                    write(data)
        except OSError as error:
            self._end(GcsError(f"cannot pass on the command's output: {error}"))
        if news.HasField("ending") and not self._ending.done():
            self._ending.set_result(news.ending)

    def _end(self, error: GcsError | None) -> None:
        if not self._ending.done():
            self._ending.set_exception(error or GcsError("the node did not say how it ended"))
        self._started.set()
