"""A group that runs work on this node: its bundles, what waits for them, and its notice."""

import asyncio
import io
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol, TypeAlias

from gcs.agent.execution.barriers import Barrier
from gcs.agent.execution.bundle import LocalBundle, Share
from gcs.agent.execution.folders import Scratch, WorkFolder
from gcs.agent.execution.functions import FunctionTable
from gcs.agent.execution.memory import MemoryGuard
from gcs.agent.execution.notice import NoticeFlag
from gcs.agent.execution.pool import WorkerPool
from gcs.agent.execution.process import ProcessTree
from gcs.agent.execution.task import TaskRun
from gcs.agent.host.gpu_watch import GpuWatch
from gcs.agent.host.gpus import Gpu
from gcs_common.model.errors import FailedPrecondition
from gcs_protos.v1.node_pb2 import Holding
from gcs_protos.v1.work_pb2 import BundleClaim, Ending, Folder

OnFailure: TypeAlias = Callable[[], GpuWatch]
"""Is told that some work has failed, and gives what can tell whether a GPU is to blame."""


class Submission(Protocol):
    """A queue of tasks, or a launch of ranks."""

    bundles: list[LocalBundle]

    def advance(self, ahead: Sequence["Submission"]) -> bool:
        """Take what it waits for, unless one ahead keeps it, and say so. It may wait again."""

    def keeps(self, bundle: LocalBundle) -> bool:
        """Whether those who came later must leave a bundle alone while it waits."""

    def notice_changed(self) -> None:
        """Learn that a notice was given or withdrawn."""

    def evict(self) -> None:
        """Learn that one of its bundles is gone."""


class GroupRuntime:
    """Exists from a group's first work on this node until its last bundle here is released."""

    def __init__(
        self,
        assignment: Holding,
        gpus: Sequence[Gpu],
        guard: MemoryGuard,
        scratch: Scratch,
        on_failure: OnFailure,
        deadline: int,
        workers: WorkerPool,
    ) -> None:
        self.workers = workers
        self.on_failure = on_failure
        self.deadline = deadline
        self.assignment = Holding()
        self.gpus = gpus
        self.scratch = scratch
        self.under_notice = False
        """Whether a notice is in force. No work starts meanwhile."""
        self.submissions: dict[str, Submission] = {}
        self.barriers: dict[str, Barrier] = {}
        self.uploads: dict[str, TaskRun] = {}
        self.functions = FunctionTable()
        self.running = 0
        self._guard = guard
        self._bundles: dict[tuple[int, int], LocalBundle] = {}
        self._waiting: dict[Submission, None] = {}
        self._vacated = asyncio.Event()
        self._flag: NoticeFlag | None = None
        self._folders: dict[bytes, WorkFolder] = {}
        self.update(assignment)

    def update(self, assignment: Holding) -> list[asyncio.Future[Ending]]:
        """Apply an assignment, and return the ends of the processes that this kills."""
        previous, self.assignment = self.assignment, assignment
        held = {(b.bundle_index, b.epoch): b for b in assignment.bundles}
        gone = dict.fromkeys(
            self._bundles.pop(k) for k in sorted(self._bundles.keys() - held.keys())
        )
        self._bundles |= {key: LocalBundle(held[key]) for key in held.keys() - self._bundles.keys()}
        for submission in list(self.submissions.values()):
            if not gone.keys().isdisjoint(submission.bundles):
                submission.evict()
        killed = [process for bundle in gone for process in bundle.processes]
        for process in killed:
            process.kill(Ending(kind=Ending.RELEASED))
        if not held:
            for barrier in self.barriers.values():
                barrier.break_round("the bundles of the node where it meets were released")
        elif assignment.notice.notice_id != previous.notice.notice_id:
            self._set_notice(assignment.HasField("notice"))
        self.dispatch()
        return [process.ended for process in killed]

    def bundles_at(self, claims: Iterable[BundleClaim]) -> list[LocalBundle]:
        """The bundles that a submitter means, provided that each is held at the claimed epoch."""
        keys = dict.fromkeys((claim.bundle_index, claim.epoch) for claim in claims)
        if not keys or not keys.keys() <= self._bundles.keys():
            raise FailedPrecondition("the node does not hold these bundles at these epochs")
        return [self._bundles[key] for key in keys]

    def wait(self, submission: Submission) -> None:
        """Join those that wait. The next `dispatch` serves them."""
        self._waiting[submission] = None

    def stop_waiting(self, submission: Submission) -> None:
        """Leave those that wait."""
        self._waiting.pop(submission, None)

    def dispatch(self) -> None:
        """Serve those that wait, in order. One that does not fit may be passed."""
        while not self.under_notice:
            ahead: list[Submission] = []
            for submission in self._waiting:
                if submission.advance(ahead):
                    break
                ahead.append(submission)
            else:
                return

    def admit(self, process: ProcessTree, share: Share) -> None:
        """Count a new process towards its bundle."""
        share.bundle.admit(process, share)
        self._guard.watch(share.bundle)

    def kill_tasks(self, queue_id: str) -> list[asyncio.Future[Ending]]:
        """Kill the tasks that a queue has started, and return the ends of their processes."""
        killed = [
            process
            for bundle in self._bundles.values()
            for process in bundle.processes
            if isinstance(process.sink, TaskRun) and process.sink.request.queue_id == queue_id
        ]
        for process in killed:
            process.kill()
        return [process.ended for process in killed]

    def finished(self) -> None:
        """Learn that something counted in `running` has ended, and has given its shares back."""
        self.running -= 1
        if not self.running:
            self._vacated.set()
        self.dispatch()

    async def vacated(self) -> None:
        """Wait until no work runs."""
        if self.running:
            self._vacated.clear()
            await self._vacated.wait()

    def task_variables(self, roster: io.FileIO) -> dict[str, str]:
        """The variables through which a task finds its notice and its barrier."""
        self._flag = self._flag or NoticeFlag()
        self._flag.set(self.under_notice)
        return self._flag.variables(roster)

    def task_folder(self, wanted: Folder, token: str) -> WorkFolder:
        """A folder that tasks share. It is removed once it has no user, and another is wanted."""
        key = wanted.SerializeToString()
        for other, folder in list(self._folders.items()):
            if folder.failed or (other != key and not folder.users):
                self._folders.pop(other).close()
        if key not in self._folders:
            self._folders[key] = WorkFolder(self.scratch, wanted, token, self.dispatch)
        return self._folders[key]

    def close(self) -> None:
        """Free the tasks' files, once no process is left."""
        for each in (*self._folders.values(), self._flag, self.functions):
            if each is not None:
                each.close()

    def _set_notice(self, under_notice: bool) -> None:
        if self._flag is not None:
            self._flag.set(under_notice)
        self.under_notice = under_notice
        for submission in list(self.submissions.values()):
            submission.notice_changed()
