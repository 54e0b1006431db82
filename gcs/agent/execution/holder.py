"""Holds a node's bundles, and clears them of one group's processes before the next may use them."""

import asyncio
import threading
from collections.abc import Sequence
from concurrent.futures import Future

from gcs.agent.execution.folders import Scratch
from gcs.agent.execution.launch_table import LaunchTable
from gcs.agent.execution.memory import MemoryGuard
from gcs.agent.execution.pool import WorkerPool
from gcs.agent.execution.runtime import GroupRuntime, OnFailure
from gcs.agent.host.gpus import Gpu
from gcs_common.model.errors import FailedPrecondition, Unauthenticated
from gcs_common.transport.trust import digest
from gcs_protos.v1.node_pb2 import Holding
from gcs_protos.v1.work_pb2 import Ending


class BundleHolder:
    """The `AssignmentHandler` of a real node.

    Until work arrives for a group, its assignment is only an entry in a table, made on the link's
    thread. After that the group has a `GroupRuntime`, which lives on the event loop.
    """

    def __init__(
        self,
        gpus: Sequence[Gpu],
        scratch: Scratch,
        on_failure: OnFailure,
        deadline: int,
        workers: WorkerPool,
    ) -> None:
        """`deadline` is the descriptor of the `DeadlineFile` that all work obeys."""
        self._on_failure, self._deadline, self._workers = on_failure, deadline, workers
        self.launches = LaunchTable()
        self._gpus, self._scratch = gpus, scratch
        self._loop = asyncio.get_running_loop()
        self._guard = MemoryGuard()
        self._dying: set[asyncio.Future[Ending]] = set()
        self._lock = threading.Lock()
        self._assignments: dict[str, Holding] = {}
        self._by_secret: dict[bytes, str] = {}
        self._runtimes: dict[str, GroupRuntime] = {}
        self._changing = 0
        """How many assignments the event loop has yet to apply. Later ones queue behind them."""
        self._unconfirmed: dict[str, Holding] = {}
        self._emptied: Future[None] | None = None

    def hold(self, assignment: Holding) -> Future[None] | None:
        """See `AssignmentHandler`."""
        group_id = assignment.placement_group_id
        with self._lock:
            previous = self._assignments.pop(group_id, None)
            if previous is not None:
                self._by_secret.pop(previous.secret_digest, None)
            if assignment.bundles:
                self._assignments[group_id] = assignment
                self._by_secret[assignment.secret_digest] = group_id
            elif self._emptied is not None and not self._assignments:
                self._emptied.set_result(None)
                self._emptied = None
            if not self._changing and group_id not in self._runtimes:
                return None
            self._changing += 1
            if previous is None or assignment.epoch > previous.epoch:
                self._unconfirmed[group_id] = assignment
        return asyncio.run_coroutine_threadsafe(self._change(assignment), self._loop)

    def vacate(self, assignment: Holding) -> Future[None] | None:
        """See `AssignmentHandler`."""
        with self._lock:
            runtime = self._runtimes.get(assignment.placement_group_id)
        if runtime is None:
            return None
        return asyncio.run_coroutine_threadsafe(runtime.vacated(), self._loop)

    def authenticate(self, secret: str) -> str:
        """The id of the group whose secret this is. Its ranks can be followed after its release."""
        with self._lock:
            group_id = self._by_secret.get(key := digest(secret)) or self.launches.groups.get(key)
        if group_id is None:
            raise Unauthenticated("this node holds no group with that secret")
        return group_id

    def runtime(self, group_id: str) -> GroupRuntime | None:
        """A group's runtime, if work has arrived for it."""
        return self._runtimes.get(group_id)

    def admit(self, group_id: str) -> GroupRuntime:
        """The runtime for a group's new work."""
        with self._lock:
            assignment = self._assignments.get(group_id)
            if assignment is None or group_id in self._unconfirmed:
                raise FailedPrecondition("the node does not hold this group's bundles now")
            if group_id not in self._runtimes:
                runtime = GroupRuntime(
                    assignment,
                    self._gpus,
                    self._guard,
                    self._scratch,
                    self._on_failure,
                    self._deadline,
                    self._workers,
                )
                self._runtimes[group_id] = runtime
            return self._runtimes[group_id]

    def emptied(self) -> Future[None] | None:
        """A future of the last group's release, or None if no group is held."""
        with self._lock:
            if self._assignments:
                self._emptied = Future()
                self._emptied.set_running_or_notify_cancel()
            return self._emptied

    async def close(self) -> None:
        """End all work."""
        for group_id in list(self._runtimes):
            if ended := self.hold(Holding(placement_group_id=group_id)):
                await asyncio.wrap_future(ended)

    async def _change(self, assignment: Holding) -> None:
        group_id = assignment.placement_group_id
        with self._lock:
            # The runtime may have been made from a later assignment, so apply the latest.
            latest = self._assignments.get(group_id)
            runtime = (self._runtimes.get if latest else self._runtimes.pop)(group_id, None)
        try:
            for ended in runtime.update(latest or Holding()) if runtime else ():
                self._dying.add(ended)
                ended.add_done_callback(self._dying.discard)
            if self._dying:
                await asyncio.wait(self._dying)
            if runtime and not latest:
                runtime.close()
        finally:
            with self._lock:
                self._changing -= 1
                if self._unconfirmed.get(group_id) is assignment:
                    del self._unconfirmed[group_id]
