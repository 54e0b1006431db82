"""Keeps the processes of each bundle within the bundle's memory, and all within a pod's."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from gcs.agent.execution.bundle import LocalBundle
from gcs.agent.execution.process import ProcessTree
from gcs.agent.host import machine
from gcs_common.model.quantities import MEMORY
from gcs_protos.v1.work_pb2 import Ending

_BUSY_INTERVAL = 0.05
_IDLE_INTERVAL = 1.0
_CPU_SHARE = 0.05
_LIMIT_INTERVAL = 0.02
_MOST_HEADROOM = 2 << 30
# Memory that the kernel cannot drop as it can a file's pages. The first count is cheap, and the
# second divides shared pages among those who share them.
_ROUGH = ("status", ("RssAnon", "RssShmem"))
_EXACT = ("smaps_rollup", ("Pss_Anon", "Pss_Shmem"))


class MemoryGuard:
    """Samples the bundles that have `memory` and processes, and sleeps when there are none."""

    def __init__(self) -> None:
        self._bundles: set[LocalBundle] = set()
        self._task: asyncio.Task[None] | None = None
        limit = machine.fatal_limit()
        self._container = limit and _ContainerGuard(limit)

    def watch(self, bundle: LocalBundle) -> None:
        """Guard a bundle until its last process ends."""
        if self._container:
            self._container.watch(bundle)
        if bundle.memory:
            self._bundles.add(bundle)
            if self._task is None or self._task.done():
                self._task = asyncio.create_task(self._run())

    async def _run(self) -> None:
        sampled = pause = 0.0
        while self._bundles:
            await asyncio.sleep(max(pause, _BUSY_INTERVAL))
            self._bundles = {bundle for bundle in self._bundles if bundle.processes}
            busy = any(bundle.shares for bundle in self._bundles)
            if busy or time.monotonic() - sampled > _IDLE_INTERVAL:
                shims = {b: [p.shim_pid for p in b.processes] for b in self._bundles}
                excesses, cost = await asyncio.to_thread(_sample, shims)
                for bundle, usage in excesses.items():
                    _enforce(bundle, usage)
                sampled, pause = time.monotonic(), cost / _CPU_SHARE


class _ContainerGuard:
    """Ends one process shortly before the kernel would end the agent and all of its work."""

    def __init__(self, limit: machine.FatalLimit) -> None:
        self._limit = limit
        self._threshold = limit.size - min(limit.size // 10, _MOST_HEADROOM)
        self._bundles: set[LocalBundle] = set()
        self._task: asyncio.Task[None] | None = None

    def watch(self, bundle: LocalBundle) -> None:
        self._bundles.add(bundle)
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._run())

    async def _run(self) -> None:
        while self._bundles:
            await asyncio.sleep(_LIMIT_INTERVAL)
            self._bundles = {bundle for bundle in self._bundles if bundle.processes}
            if self._bundles and (used := self._limit.used()) > self._threshold:
                await asyncio.wait([process.ended for process in self._relieve(used)], timeout=5)

    def _relieve(self, used: int) -> list[ProcessTree]:
        """Kill the idle workers, or else the process furthest above what it asked for."""
        if idle := {worker: bundle for bundle in self._bundles for worker in bundle.idle}:
            for worker, bundle in idle.items():
                bundle.kill_idle(worker)
            return [*idle]
        shares = {p: share for bundle in self._bundles for p, share in bundle.processes.items()}
        trees = _descendants(process.shim_pid for process in shares)
        usage = {process: _bytes(trees[process.shim_pid], *_ROUGH) for process in shares}
        offender = max(usage, key=lambda p: usage[p] - dict(shares[p].resources).get(MEMORY, 0))
        detail = (
            f"it used {usage[offender] >> 20:,} MiB, which took the node's container to "
            f"{used >> 20:,} MiB of its {self._limit.size >> 20:,} MiB"
        )
        offender.kill(Ending(kind=Ending.OUT_OF_MEMORY, detail=detail))
        return [offender]


def _enforce(bundle: LocalBundle, usage: dict[int, int]) -> None:
    """Kill idle workers and, if that is not enough, the process furthest above what it asked."""
    used = {p: usage.get(p.shim_pid, 0) for p in bundle.processes if not p.killed}
    if sum(used.values()) > bundle.memory:
        for worker in list(bundle.idle):
            bundle.kill_idle(worker)
            used.pop(worker, None)
    if (total := sum(used.values())) <= bundle.memory:
        return
    offender = max(used, key=lambda p: used[p] - dict(bundle.processes[p].resources).get(MEMORY, 0))
    detail = (
        f"it used {used[offender] >> 20:,} MiB, which took bundle {bundle.index} to "
        f"{total >> 20:,} MiB; the bundle's memory is {bundle.memory >> 20:,} MiB"
    )
    offender.kill(Ending(kind=Ending.OUT_OF_MEMORY, detail=detail))


def _sample(shims: dict[LocalBundle, list[int]]) -> tuple[dict[LocalBundle, dict[int, int]], float]:
    """The bytes under each shim of the bundles that may be over, and the CPU time it took."""
    began, excesses = time.thread_time(), {}
    descendants = _descendants(shim for pids in shims.values() for shim in pids)
    for bundle, pids in shims.items():
        trees = {shim: descendants[shim] for shim in pids}
        if sum(_bytes(tree, *_ROUGH) for tree in trees.values()) > bundle.memory:
            excesses[bundle] = {
                shim: _bytes(tree, *_EXACT) or _bytes(tree, *_ROUGH) for shim, tree in trees.items()
            }
    return excesses, time.thread_time() - began


def _descendants(shims: Iterable[int]) -> dict[int, list[int]]:
    import psutil  # Most nodes never need it.

    children = defaultdict(list)
    for process in psutil.process_iter(["ppid"]):
        children[process.info["ppid"]].append(process.pid)
    trees = {shim: children.pop(shim, []) for shim in shims}
    for found in trees.values():
        for pid in found:
            found += children.pop(pid, [])
    return trees


def _bytes(pids: Iterable[int], file: str, fields: Collection[str]) -> int:
    total = 0
    for pid in pids:
        with suppress(OSError):
            for line in Path(f"/proc/{pid}/{file}").read_text(errors="replace").splitlines():
                name, _, size = line.partition(":")
                if name in fields:
                    total += int(size.split()[0]) << 10
    return total
