"""One bundle on its node: the shares that are taken of it, and the processes that live in it."""

import asyncio
import time
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass

from gcs.agent.execution.process import ProcessTree
from gcs.agent.execution.workers import Worker
from gcs_common.model.quantities import GPU, MEMORY, UNIT, Resources, parse_resources
from gcs_common.work import shares
from gcs_protos.v1.node_pb2 import HeldBundle

_IDLE_SECONDS = 300


@dataclass(eq=False, slots=True)
class Share:
    """A part of a bundle that is in use."""

    bundle: "LocalBundle"
    resources: Resources
    devices: tuple[int, ...]
    """Positions in the node's list of GPUs."""


class LocalBundle:
    """The only account of a bundle's use, whichever processes submit to it."""

    def __init__(self, held: HeldBundle) -> None:
        self.index = held.bundle_index
        self.epoch = held.epoch
        self.resources = parse_resources(held.resources, "resources")
        self.free = dict(self.resources)
        self.memory = self.free.get(MEMORY, 0)
        self.shares: dict[Share, float] = {}
        """Those in use, each with when it was taken."""
        self.processes: dict[ProcessTree, Share] = {}
        """Each with the share of its latest work."""
        self.idle: dict[Worker, tuple[Hashable, tuple[int, ...], float]] = {}
        """Idle workers, each with its key, its devices, and since when it is idle."""
        self._most_shares = shares.most_tasks(self.resources)
        self._free_of_device = dict.fromkeys(held.devices, min(self.free.get(GPU, 0), UNIT))
        self._sweep: asyncio.TimerHandle | None = None

    def has_room(self, resources: Resources) -> bool:
        """Whether these resources are free."""
        for name, units in resources:
            if self.free.get(name, 0) < units or (name == GPU and not self._devices_for(units)):
                return False
        return len(self.shares) < self._most_shares

    def would_have_room(self, resources: Resources, since: float) -> bool:
        """Whether these amounts would be free without the shares taken since that moment."""
        free = Counter(self.free)
        for share, taken in self.shares.items():
            if taken > since:
                free.update(dict(share.resources))
        return all(free[name] >= units for name, units in resources)

    def take(self, resources: Resources) -> Share:
        """Take resources for which there is room."""
        share = Share(self, resources, self._devices_for(dict(resources).get(GPU, 0)))
        self.shares[share] = time.monotonic()
        self._count(share, 1)
        return share

    def give_back(self, share: Share) -> None:
        """Free a share."""
        del self.shares[share]
        self._count(share, -1)

    def admit(self, process: ProcessTree, share: Share) -> None:
        """Count a new process, and end idle workers that may still fill its devices' memory."""
        for worker, (_, devices, _) in list(self.idle.items()):
            if not set(devices).isdisjoint(share.devices):
                self.kill_idle(worker)
        self.processes[process] = share
        process.when_ended(lambda _: self._forget(process))

    def take_worker(self, key: Hashable, share: Share) -> Worker | None:
        """Take the latest idle worker that has this key and this share's devices."""
        for worker in reversed(self.idle):
            if self.idle[worker][:2] == (key, share.devices) and not worker.killed:
                del self.idle[worker]
                self.processes[worker] = share
                return worker
        return None

    def keep_worker(self, worker: Worker, key: Hashable, devices: tuple[int, ...]) -> None:
        """Keep an idle worker for a while, for later tasks whose environment has this key."""
        loop = asyncio.get_running_loop()
        self.idle[worker] = (key, devices, loop.time())
        if self._sweep is None:
            self._sweep = loop.call_later(_IDLE_SECONDS, self._kill_stale)

    def kill_idle(self, worker: Worker) -> None:
        """End an idle worker."""
        del self.idle[worker]
        worker.kill()

    def _kill_stale(self) -> None:
        loop = asyncio.get_running_loop()
        for worker, (_, _, since) in list(self.idle.items()):
            if loop.time() - since >= _IDLE_SECONDS:
                self.kill_idle(worker)
        self._sweep = loop.call_later(_IDLE_SECONDS / 5, self._kill_stale) if self.idle else None

    def _forget(self, process: ProcessTree) -> None:
        del self.processes[process]
        if isinstance(process, Worker):
            self.idle.pop(process, None)

    def _devices_for(self, units: int) -> tuple[int, ...]:
        """The fullest devices that have room, or none if too few do."""
        if not units:
            return ()
        free, count = self._free_of_device, -(-units // UNIT)
        fitting = sorted((d for d in free if free[d] >= min(units, UNIT)), key=free.__getitem__)
        return tuple(fitting[:count]) if len(fitting) >= count else ()

    def _count(self, share: Share, sign: int) -> None:
        for name, units in share.resources:
            self.free[name] -= sign * units
            if name == GPU:
                for device in share.devices:
                    self._free_of_device[device] -= sign * min(units, UNIT)
