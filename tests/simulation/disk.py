"""A store in memory, which can fail in a commit and lose what was not synced."""

import math
from collections import defaultdict

from gcs.store import StoreError, Table
from gcs.store.ended_jobs import JobColumns


class Disk:
    """The part of `gcs.store.Store` that a term uses."""

    def __init__(self, random):
        self.synced = defaultdict(dict)
        """What a power cut leaves at least, by table and key."""
        self.failing = False
        """Whether the next commit fails, having taken effect or not."""
        self._random = random
        self._unsynced = []
        self._term = 0

    def begin_term(self, at_least=0):
        self._term += 1
        self._flush()
        return self._term

    def read(self, table):
        rows = dict(self.synced[table])
        for changes in self._unsynced:
            _apply(rows, changes.get(table, {}))
        return sorted(rows.items())

    def key_range(self, table):
        rows = self.read(table)
        return range(rows[0][0], rows[-1][0] + 1) if rows else range(0)

    def read_range(self, table, keys):
        return [row for row in self.read(table) if row[0] in keys]

    def find_jobs(self, query):
        rows = self.read(Table.ENDED_JOBS)[::-1]
        return [row for row in rows if _matches(query, *row)][: query.limit]

    def insert(self, table, key, record):
        self.synced[table].setdefault(key, record)

    def commit(self, changes, *, sync=True):
        failing, self.failing = self.failing, False
        if not failing or self._random.random() < 0.5:
            self._unsynced.append({table: dict(rows) for table, rows in changes.items()})
        if failing:
            raise StoreError("the disk failed")
        if sync:
            self._flush()

    def cut_power(self):
        """Keep only the first few of the commits that were not synced."""
        del self._unsynced[self._random.randint(0, len(self._unsynced)) :]

    def _flush(self):
        for changes in self._unsynced:
            for table, rows in changes.items():
                _apply(self.synced[table], rows)
        self._unsynced.clear()


def _matches(query, key, record):
    columns = JobColumns.of(record)
    equal = all(
        getattr(query, name, None) in (None, has) for name, has in columns._asdict().items()
    )
    within = (query.after or 0) < key < (math.inf if query.before is None else query.before)
    return equal and within and columns.id.startswith(query.id_prefix or "")


def _apply(rows, changes):
    for key, record in changes.items():
        if record is None:
            rows.pop(key, None)
        else:
            rows[key] = record
