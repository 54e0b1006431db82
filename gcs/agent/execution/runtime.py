"""A group that runs work on this node: its bundles, who waits for them, and its notice."""

import asyncio
import io
import os
from collections.abc import Iterable, Sequence
from typing import Protocol

from gcs.agent.execution.barriers import Barrier
from gcs.agent.execution.bundle import Bundle, Share
from gcs.agent.execution.memory import MemoryGuard
from gcs.agent.execution.process import Process
from gcs.agent.execution.task import Task
from gcs.agent.host.gpus import Gpu
from gcs_common.model.errors import FailedPrecondition
from gcs_protos.v1.node_pb2 import Holding
from gcs_protos.v1.work_pb2 import BundleClaim, Ending, Roster


class Claimant(Protocol):
    """A queue of tasks, or a launch of ranks."""

    bundles: list[Bundle]

    def advance(self, ahead: Sequence["Claimant"]) -> bool:
        """Take what it waits for, unless one ahead keeps it, and say so. It may wait again."""

    def keeps(self, bundle: Bundle) -> bool:
        """Whether those who came later must leave a bundle alone while it waits."""

    def notice_changed(self) -> None:
        """Learn that a notice was given or withdrawn."""

    def evict(self) -> None:
        """Learn that one of its bundles is gone."""


class Tenant:
    """Exists from a group's first work on this node until its last bundle here is released."""

    def __init__(self, holding: Holding, gpus: Sequence[Gpu], guard: MemoryGuard) -> None:
        self.holding = Holding()
        self.gpus = gpus
        self.noticed = False
        """Whether a notice is in force. No work starts meanwhile."""
        self.claimants: dict[str, Claimant] = {}
        self.barriers: dict[str, Barrier] = {}
        self.uploads: dict[str, Task] = {}
        self.running = 0
        self._guard = guard
        self._bundles: dict[tuple[int, int], Bundle] = {}
        self._waiting: dict[Claimant, None] = {}
        self._vacated: list[asyncio.Future[None]] = []
        # Processes open this pipe through /proc. It holds a byte while a notice is in force.
        self._flag, self._flagpole = map(io.FileIO, os.pipe(), "rw")
        self.update(holding)

    def update(self, holding: Holding) -> list[asyncio.Future[Ending]]:
        """Follow a holding, and return the ends of the processes that this kills."""
        previous, self.holding = self.holding, holding
        held = {(b.bundle_index, b.epoch): b for b in holding.bundles}
        gone = {self._bundles.pop(key) for key in self._bundles.keys() - held.keys()}
        self._bundles |= {key: Bundle(held[key]) for key in held.keys() - self._bundles.keys()}
        for claimant in list(self.claimants.values()):
            if not gone.isdisjoint(claimant.bundles):
                claimant.evict()
        doomed = [process for bundle in gone for process in bundle.processes]
        for process in doomed:
            process.kill(Ending(kind=Ending.RELEASED))
        if not held:
            for barrier in self.barriers.values():
                barrier.break_round("the bundles of the node where it meets were released")
        elif holding.notice.notice_id != previous.notice.notice_id:
            self._set_notice(holding.HasField("notice"))
        self.dispatch()
        return [process.ended for process in doomed]

    def claimed(self, claims: Iterable[BundleClaim]) -> list[Bundle]:
        """The bundles that a submitter means, provided that each is held at the claimed epoch."""
        keys = dict.fromkeys((claim.bundle_index, claim.epoch) for claim in claims)
        if not keys or not keys.keys() <= self._bundles.keys():
            raise FailedPrecondition("the node does not hold these bundles at these epochs")
        return [self._bundles[key] for key in keys]

    def wait(self, claimant: Claimant) -> None:
        """Join the line. It moves at the next `dispatch`."""
        self._waiting[claimant] = None

    def stop_waiting(self, claimant: Claimant) -> None:
        """Leave the line."""
        self._waiting.pop(claimant, None)

    def dispatch(self) -> None:
        """Serve those who wait, in turn. One that does not fit may be passed."""
        while not self.noticed:
            ahead: list[Claimant] = []
            for claimant in self._waiting:
                if claimant.advance(ahead):
                    break
                ahead.append(claimant)
            else:
                return

    def admit(self, process: Process, share: Share) -> None:
        """Count a new process towards its bundle."""
        share.bundle.admit(process, share)
        self._guard.watch(share.bundle)

    def kill_tasks(self, queue_id: str) -> list[asyncio.Future[Ending]]:
        """Kill the tasks that a queue has started, and return the ends of their processes."""
        doomed = [
            process
            for bundle in self._bundles.values()
            for process in bundle.processes
            if isinstance(process.sink, Task) and process.sink.request.queue_id == queue_id
        ]
        for process in doomed:
            process.kill()
        return [process.ended for process in doomed]

    def finished(self) -> None:
        """Learn that something counted in `running` has ended, and has given its shares back."""
        self.running -= 1
        while self._vacated and not self.running:
            self._vacated.pop().set_result(None)
        self.dispatch()

    async def vacated(self) -> None:
        """Wait until no work runs."""
        if self.running:
            self._vacated.append(asyncio.get_running_loop().create_future())
            await asyncio.shield(self._vacated[-1])

    def links(self, roster: io.FileIO) -> dict[str, str]:
        """The variables through which a process finds its notice and its barrier."""
        return {
            "GCS_AGENT_FILES": f"/proc/{os.getpid()}/fd",
            "GCS_NOTICE_FILE": str(self._flag.fileno()),
            "GCS_ROSTER_FILE": str(roster.fileno()),
        }

    def close(self) -> None:
        """Free the pipe, once no process is left."""
        self._flag.close()
        self._flagpole.close()

    def _set_notice(self, noticed: bool) -> None:
        if noticed and not self.noticed:
            self._flagpole.write(b"!")
        elif self.noticed and not noticed:
            os.set_blocking(self._flag.fileno(), False)
            self._flag.read(1)
        self.noticed = noticed
        for claimant in list(self.claimants.values()):
            claimant.notice_changed()


def roster_file(roster: Roster) -> io.FileIO:
    """A roster as a file in memory. In a variable, its secret would show in logs of `env`."""
    file = io.FileIO(os.memfd_create("gcs-roster"), "w")
    file.write(roster.SerializeToString())
    return file
