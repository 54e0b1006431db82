"""Finds the CPUs and memory that this process may use, within its affinity and cgroups."""

import errno
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

_PROC = Path("/proc/self")


def cpus(proc: Path = _PROC) -> float:
    """The CPUs that this process may run on, or its quota if that is less."""
    bounds: list[float] = [len(os.sched_getaffinity(0))]
    for folder in _cgroups("cpu", proc):
        quota = _words(folder / "cpu.max") or [
            *_words(folder / "cpu.cfs_quota_us"),
            *_words(folder / "cpu.cfs_period_us"),
        ]
        if quota and quota[0].isdigit():
            bounds.append(int(quota[0]) / int(quota[1]))
    return min(bounds)


def memory(proc: Path = _PROC) -> int:
    """The machine's bytes of memory, or this process's limit if that is less."""
    bounds = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in _cgroups("memory", proc):
        for name in ("memory.max", "memory.limit_in_bytes"):
            bounds += [int(word) for word in _words(folder / name) if word.isdigit()]
    return min(bounds)


def lock(key: str, claims: ExitStack) -> bool:
    """Keep something from the other agents here until `claims` ends, unless one of them has it."""
    # An abstract socket's name is seen by every user, and is freed however its owner dies.
    holder = socket.socket(socket.AF_UNIX)
    try:
        holder.bind(f"\0gcs-placement/{key}")
    except OSError as error:
        holder.close()
        if error.errno != errno.EADDRINUSE:
            raise
        return False
    claims.enter_context(holder)
    return True


class FatalLimit(NamedTuple):
    """A limit of memory at which the kernel kills this process along with the one at fault."""

    cgroup: Path
    size: int

    def used(self) -> int:
        """The bytes that count towards it, and that the kernel cannot reclaim."""
        words = _words(self.cgroup / "memory.stat")
        stat = dict(zip(words[::2], map(int, words[1::2]), strict=True))
        caches = sum(stat.get(k, 0) for k in ("active_file", "inactive_file", "slab_reclaimable"))
        return sum(map(int, _words(self.cgroup / "memory.current"))) - caches


def fatal_limit(proc: Path = _PROC) -> FatalLimit | None:
    """The tightest one, if this process's cgroup is killed as a whole, as a pod's container is."""
    limits, as_a_whole = [], False
    for folder in _cgroups("memory", proc):
        as_a_whole |= _words(folder / "memory.oom.group") == ["1"]
        sizes = filter(str.isdigit, _words(folder / "memory.max"))
        limits += [FatalLimit(folder, int(size)) for size in sizes if as_a_whole]
    return min(limits, key=lambda limit: limit.size, default=None)


def _cgroups(controller: str, proc: Path) -> Iterator[Path]:
    """This process's cgroup and its ancestors, any of which may hold the tightest limit."""
    paths = {}
    for membership in _words(proc / "cgroup", "\n"):
        _, controllers, path = membership.split(":", 2)
        if not controllers or controller in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = Path(path)
    for mount in _words(proc / "mountinfo", "\n"):
        _, _, _, root, point, *_, kind, _, options = mount.split(" ")
        if kind in paths and (kind == "cgroup2" or controller in options.split(",")):
            # A container may be shown only its own part of the hierarchy.
            own = paths[kind].relative_to(root) if paths[kind].is_relative_to(root) else Path()
            yield from (Path(point, part) for part in (own, *own.parents))


def _words(path: Path, separator: str | None = None) -> list[str]:
    try:
        return [word for word in path.read_text(errors="replace").split(separator) if word]
    except OSError:
        return []
