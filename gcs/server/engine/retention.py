"""Records that are kept for a while after they stop mattering, then collected."""

import math
from collections import OrderedDict
from collections.abc import Iterator
from typing import NamedTuple


class Kept(NamedTuple):
    """An encoded record, its key in the store, and when it is collected."""

    record: bytes
    key: int
    expiry: float


class Retention:
    """Records by id, dropped oldest first once they are too old or take too many bytes."""

    def __init__(self, seconds: float, byte_limit: float = math.inf) -> None:
        self._seconds = seconds
        self._byte_limit = byte_limit
        self._bytes = 0
        self._excused = 0.0
        self._kept: OrderedDict[str, Kept] = OrderedDict()

    def add(self, record_id: str, key: int, record: bytes, now: float) -> None:
        """Keep a record that is not kept yet."""
        self._kept[record_id] = Kept(record, key, now - self._excused + self._seconds)
        self._bytes += len(record)

    def excuse(self, seconds: float) -> None:
        """Keep every present record for so much longer."""
        self._excused += seconds

    def get(self, record_id: str) -> bytes | None:
        """A record, if it is still kept."""
        kept = self._kept.get(record_id)
        return kept and kept.record

    def drop(self, record_id: str) -> int | None:
        """Drop a record early, and return its key if it was kept."""
        if (kept := self._kept.pop(record_id, None)) is None:
            return None
        self._bytes -= len(kept.record)
        return kept.key

    def __iter__(self) -> Iterator[Kept]:
        return iter(self._kept.values())

    def collect(self, now: float) -> Iterator[int]:
        """Drop what is due, and yield the keys to delete from the store."""
        while self._kept:
            oldest = next(iter(self._kept.values()))
            if oldest.expiry > now - self._excused and self._bytes <= self._byte_limit:
                return
            self._kept.popitem(last=False)
            self._bytes -= len(oldest.record)
            yield oldest.key
