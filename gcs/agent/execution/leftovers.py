"""Keeps what work wrote in a folder that was made for it, in case that was its only copy."""

import os
import shutil
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

KEPT_DAYS = 7
_BLOCK_BYTES = 4096
_CACHE_MARKS = ("CACHEDIR.TAG", "pyvenv.cfg")


class _Kept(NamedTuple):
    folder: Path
    size: int
    until: float


class Leftovers:
    """The oldest go once all take a quarter of the disk's room. One thread uses this."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._kept: deque[_Kept] = deque()
        self._size = 0

    def keep(self, folder: Path, written: dict[str, int]) -> None:
        """Remove all of a folder but some files, given by their paths and sizes."""
        if not written:
            remove(folder)
            return
        for parent, folders, files in os.walk(folder, topdown=False):
            for path in (f"{parent}/{name}" for name in (*files, *folders)):
                with suppress(OSError):
                    if path not in written:
                        (os.rmdir if _is_folder(path) else os.unlink)(path)
        self.trim()
        size = sum(written.values()) + _BLOCK_BYTES * (len(written) + 1)
        self._kept.append(_Kept(folder, size, time.time() + KEPT_DAYS * 86400))
        self._size += size

    def trim(self) -> None:
        """Remove what is too old, or takes room that new work may need."""
        budget = (shutil.disk_usage(self._root).free + self._size) // 4 if self._kept else 0
        while self._kept and (self._size > budget or self._kept[0].until < time.time()):
            oldest = self._kept.popleft()
            self._size -= oldest.size
            remove(oldest.folder)


def written_since(folder: Path, change_time_ns: int) -> dict[str, int]:
    """The size of each file that was made or changed after a time, but not in a cache."""
    written = {}
    for path in _files(folder):
        with suppress(OSError):
            if (status := os.lstat(path)).st_ctime_ns > change_time_ns:
                written[path] = status.st_size
    return written


def remove(folder: Path) -> None:
    """Remove a folder as far as that is possible."""
    shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():  # Some tools, such as Go's, leave folders that are read-only.
        for parent, names, _ in os.walk(folder):
            for path in (Path(parent, name) for name in names):
                with suppress(OSError):
                    if not path.is_symlink():
                        path.chmod(0o700)
        shutil.rmtree(folder, ignore_errors=True)


def _files(folder: Path) -> Iterator[str]:
    for parent, folders, files in os.walk(folder):
        is_cache = parent.endswith("/__pycache__") or any(mark in files for mark in _CACHE_MARKS)
        if is_cache and parent != str(folder):
            folders.clear()
        else:
            yield from (f"{parent}/{name}" for name in files)


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)  # noqa: PTH112, PTH114
