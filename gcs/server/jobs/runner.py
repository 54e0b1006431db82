"""Drives the state machine of one job that has been placed, on the daemon's loop."""

import asyncio
import math
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from gcs.server.auth.identity import Identity
from gcs.server.engine import clock
from gcs.server.jobs.dialer import Dialer
from gcs.server.jobs.spool import Spool
from gcs_common.work.driver import AgentLine, JobDriver, NodeRanks
from gcs_common.work.machine import JobMachine, JobStep
from gcs_common.work.nodes import SILENCE_SECONDS, UNREACHABLE_SECONDS
from gcs_protos.v1.group_pb2 import NodeEndpoint, PlacementGroupTableData
from gcs_protos.v1.run_service_pb2 import ReadRunLogResponse, RunLogEntry
from gcs_protos.v1.storage_pb2 import StoredJob
from gcs_protos.v1.task_service_pb2 import (
    LaunchRanksRequest,
    LaunchRanksResponse,
    SignalRanksRequest,
)

_UNREAD_BYTES = 1 << 20


@dataclass(frozen=True)
class RunnerServices:
    """What the runners of a term share."""

    identity: Identity
    dialer: Dialer
    spool: Spool
    cursors: Mapping[tuple[str, str], int]
    """How far the spool had read each job's sources when the term began."""
    wake: Callable[[str], object]
    """Has a job stepped in the next turn."""
    logged: Callable[[str], object]
    """Is told that a job's log is about to grow."""


class JobRunner:
    """The `DriverHost` in the daemon. The ranks outlast it, and the next term's finds them."""

    def __init__(
        self, stored: StoredJob, group: PlacementGroupTableData, services: RunnerServices
    ) -> None:
        self.stored, self._id, self._services = stored, stored.record.job_id, services
        self.machine = JobMachine(stored.record, group, UNREACHABLE_SECONDS, clock.now())
        launch = LaunchRanksRequest(spec=stored.record.spec, detached=True)
        launch.spec.env.update(stored.env)
        identity = services.identity
        self._token = identity.token(identity.group_secret(group.placement_group_id))
        self.driver = JobDriver(self.machine, launch, self._token, self)
        self._timer: asyncio.TimerHandle | None = None
        self._reminder: asyncio.TimerHandle | None = None
        self._read_to = math.inf
        """How far the reader has got for whom the ranks wait, if there is one."""
        self._unread: deque[tuple[int, Callable[[], object]]] = deque()

    def apply(self, step: JobStep) -> None:
        """Let out the effects of a step that has been committed."""
        now = clock.now()
        # A log's retention counts from its last write, so the job's end is one.
        if step.remarks or (self.stored.record.end_time and self.stored.record.attempts):
            remarks = (
                RunLogEntry(remark=r.text, attempt=r.attempt, time=now) for r in step.remarks
            )
            self._append(ReadRunLogResponse(entries=remarks))
        self.driver.apply(step)
        self._let_write()
        if self._timer is not None:
            self._timer.cancel()
        if not self.stored.record.end_time and (due := self.machine.wake_at) < math.inf:
            wake = partial(self._services.wake, self._id)
            self._timer = asyncio.get_running_loop().call_later(due - now, wake)

    def send_signal(self, name: str) -> None:
        """Have the nodes of the present attempt signal their ranks."""
        for ranks in self.driver.nodes.values():
            ranks.tell(SignalRanksRequest(signal=name))

    def pace(self, read_to: int) -> None:
        """Keep the ranks from getting far ahead of a reader."""
        self._read_to = read_to
        self._let_write()

    def close(self) -> None:
        """Leave the ranks to themselves."""
        if self._timer is not None:
            self._timer.cancel()
        self.driver.release()

    def connect(self, node: NodeEndpoint) -> AgentLine:
        """See `DriverHost`."""
        return self._services.dialer.line(node, self._token)

    def post(self, event: Callable[[float], object], step: bool = True) -> None:
        """See `DriverHost`. Callers read the stored record, so this need not wait for a turn."""
        event(clock.now())
        if step:
            self._services.wake(self._id)

    def take_output(self, ranks: NodeRanks, news: LaunchRanksResponse) -> None:
        """See `DriverHost`."""
        page = ReadRunLogResponse()
        for output in news.output:
            time = output.time if 0 < output.time < 1e11 else clock.now()
            page.entries.add(output=output, attempt=ranks.attempt, time=time)
            page.entries[-1].output.ClearField("time")
        written = self._append(page, _source(ranks.attempt, ranks.node_id), news.cursor)
        if news.acknowledge:
            consumed = partial(ranks.consumed, news.cursor)
            written.add_done_callback(lambda _: self._await_reader(written.result(), consumed))

    def after_output(self, event: Callable[[float], object]) -> None:
        """See `DriverHost`."""
        self._services.spool.run(lambda: None).add_done_callback(lambda _: self.post(event))

    def cursor(self, attempt: int, node_id: str) -> int:
        """See `DriverHost`."""
        return self._services.cursors.get((self._id, _source(attempt, node_id)), 0)

    def _append(
        self, page: ReadRunLogResponse, source: str = "", cursor: int = 0
    ) -> asyncio.Future[int]:
        spool, encoded = self._services.spool, page.SerializeToString()
        written = spool.run(spool.logs.append, self._id, encoded, clock.now(), source, cursor)
        self._services.logged(self._id)
        return written

    def _await_reader(self, end: int, consumed: Callable[[], object]) -> None:
        self._unread.append((end, consumed))
        self._let_write()

    def _let_write(self) -> None:
        """Ranks that must save themselves wait for nobody."""
        stopping = self.stored.record.HasField("cancellation") or self.machine.group.HasField(
            "notice"
        )
        while self._unread and (stopping or self._unread[0][0] <= self._read_to + _UNREAD_BYTES):
            self._unread.popleft()[1]()
        if self._unread and self._reminder is None:
            loop = asyncio.get_running_loop()
            self._reminder = loop.call_later(SILENCE_SECONDS / 5, self._remind)

    def _remind(self) -> None:
        """Tell nodes that the wait is for a reader, and not for a daemon that has gone."""
        self._reminder = None
        if self.driver.nodes:
            for ranks in self.driver.nodes.values():
                if ranks.requested > ranks.acknowledged:
                    ranks.consumed(ranks.acknowledged)
            self._let_write()


def _source(attempt: int, node_id: str) -> str:
    return f"{attempt}/{node_id}"
