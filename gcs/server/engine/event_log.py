"""The cluster's events. They are stored by the commits that cause them, and never loaded."""

from collections.abc import Callable

from gcs.core import Decisions, group_runs, node_run
from gcs.core.slicing import Sliced
from gcs.store import Store, Table
from gcs_protos.v1.event_pb2 import ClusterEvent
from gcs_protos.v1.storage_pb2 import EventRun, StoredEvents

_ROW_OVERHEAD = 32
_STRETCH_BYTES = 256 << 10
"""So much of the log is searched, or dropped, without a pause."""


class EventLog:
    """A row has the events of one commit. Its key is the size of all rows that came before it.

    A range of keys therefore bounds both what is kept, and what one read costs.
    """

    def __init__(
        self, store: Store, put: Callable[[int, bytes | None], object], byte_limit: int
    ) -> None:
        self._store, self._put, self._byte_limit = store, put, byte_limit
        self._added: list[EventRun] = []
        self._latest_time = 0.0
        keys = store.key_range(Table.EVENTS)
        self.start = self.end = keys.start
        for key, row in store.read_range(Table.EVENTS, keys[-1:]):
            self.end = key + len(row) + _ROW_OVERHEAD
            self._latest_time = StoredEvents.FromString(row).latest_time

    def add(self, event: ClusterEvent) -> None:
        """Have the next commit store an event that the scheduler knows nothing of."""
        self._added.append(EventRun(event=event))

    def record(self, decisions: Decisions, now: float) -> None:
        """Have the next commit store all that has happened since the last."""
        runs = [*self._added, *map(node_run, decisions.node_events), *group_runs(decisions.groups)]
        if runs:
            self._added.clear()
            self._latest_time = max(self._latest_time, now)
            stored = StoredEvents(time=now, latest_time=self._latest_time, runs=runs)
            self._put(self.end, row := stored.SerializeToString())
            self.end += len(row) + _ROW_OVERHEAD

    def trim(self) -> Sliced[None]:
        """Have the next commits delete the oldest rows, which are over the limit."""
        while (excess := self.end - self._byte_limit - self.start) > 0:
            due = range(self.start, self.start + min(excess, _STRETCH_BYTES))
            self.start = due.stop
            for key, row in self._store.read_range(Table.EVENTS, due):
                # The last row says where the log ends.
                if key + len(row) + _ROW_OVERHEAD < self.end:
                    self._put(key, None)
                else:
                    self.start = key
                    return
            yield

    def before(self, end: int) -> tuple[list[tuple[int, bytes]], int]:
        """A stretch of rows with keys below `end`, latest first, and where that stretch begins."""
        end = min(end, self.end)
        keys = range(max(self.start, end - _STRETCH_BYTES), end)
        return self._store.read_range(Table.EVENTS, keys)[::-1], keys.start
