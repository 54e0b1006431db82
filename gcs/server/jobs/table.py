"""The records of jobs. Live ones are in memory too, and ended ones only in the store."""

import heapq
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator
from typing import NamedTuple

from gcs.server.engine.state import DaemonState
from gcs.store import JobQuery, Store, Table
from gcs_common.model import limits
from gcs_common.model.errors import FailedPrecondition, InvalidArgument, NotFound, quote
from gcs_common.work.arrays import indexes_of
from gcs_protos.v1.job_pb2 import JobRecord
from gcs_protos.v1.storage_pb2 import StoredJob

FINAL_STATES = (JobRecord.SUCCEEDED, JobRecord.FAILED, JobRecord.CANCELLED)

_ID_PREFIX = re.compile("[0-9a-f]{4,24}")
_MEMBER = re.compile("(.+)_(0|[1-9][0-9]{0,8})")
_COLLECTED_AT_ONCE = 1000


class LiveJob:
    """All that a waiting job costs: its record, and what it is found by."""

    __slots__ = (
        "array_id",
        "awaits",
        "encoded",
        "id",
        "index_keys",
        "key",
        "namespace",
        "snapshot_id",
        "state",
        "weight",
    )

    def __init__(self, key: int, record: JobRecord) -> None:
        self.key, self.id, self.namespace = key, record.job_id, record.namespace
        self.array_id, self.snapshot_id = record.array_id, record.spec.cwd.snapshot_id
        self.state, self.awaits, self.encoded = record.state, False, b""
        self.index_keys: tuple[Hashable, ...] = ()
        self.weight = 0
        """How many jobs it counts as, towards its namespace's bound."""

    def load(self) -> StoredJob:
        """A copy of its stored form."""
        return StoredJob.FromString(self.encoded)


class JobFilter(NamedTuple):
    """Which jobs to list."""

    namespace: str | None
    states: Collection[int]
    ended_after: float
    array_id: str


class JobTable:
    """Changes go into the next commit, and so belong in an event."""

    def __init__(self, state: DaemonState, store: Store) -> None:
        self.live: dict[str, LiveJob] = {}
        """By id, oldest first."""
        self.changed: list[str] = []
        """The ids of the jobs that have changed in this turn."""
        self._state, self._store = state, store
        self._index: defaultdict[Hashable, dict[LiveJob, None]] = defaultdict(dict)
        """Live jobs by namespace and name, by their array, and by a group of another id."""
        self._snapshots: Counter[str] = Counter()
        self._counts, self._bytes = Counter[str](), Counter[str]()
        """By namespace."""
        self._ending: dict[str, StoredJob] = {}
        rows = store.read(Table.JOBS)
        for key, encoded in rows:
            stored = StoredJob.FromString(encoded)
            self._update(self._register(key, stored.record), stored, encoded)
        self._keys = itertools.count(rows[-1][0] + 1 if rows else 1)
        self._last_end = next((key for key, _ in store.find_jobs(JobQuery(1))), 0)

    def check_room(self, stored: StoredJob) -> None:
        """Refuse a new job for which its namespace has no room."""
        namespace, weight = stored.record.namespace, _weight(stored.record)
        size = weight * stored.ByteSize()
        for total, most, what in (
            (self._counts[namespace] + weight, limits.JOBS_PER_NAMESPACE, "live jobs"),
            (self._bytes[namespace] + size, limits.JOB_BYTES_PER_NAMESPACE, "bytes of live jobs"),
        ):
            if total > most:
                raise FailedPrecondition(
                    f"the namespace {quote(namespace)} would have {total:,} {what}, and the limit "
                    f"is {most:,}. Cancel some, or use an array with a limit, such as 0-9999%100"
                )

    def save(self, stored: StoredJob, *, sync: bool = True) -> LiveJob:
        """Store a new or changed job. One that has ended leaves memory."""
        record, encoded = stored.record, stored.SerializeToString()
        job = self.live.get(record.job_id) or self._register(next(self._keys), record)
        self._update(job, stored, encoded)
        self.changed.append(job.id)
        self._state.put(Table.JOBS, job.key, None if record.end_time else encoded, sync=sync)
        if record.end_time:
            self._last_end = max(self._last_end + 1, _key_at(record.end_time))
            self._state.put(Table.ENDED_JOBS, self._last_end, encoded)
            self._ending[job.id] = stored
            self._unregister(job)
        return job

    def committed(self) -> None:
        """Learn that the store has all changes so far."""
        self._ending.clear()
        self.changed.clear()

    def collect(self, before: float) -> bool:
        """Delete some jobs that ended before a time, and say whether there are more."""
        rows = self._store.find_jobs(JobQuery(_COLLECTED_AT_ONCE, before=_key_at(before)))
        for key, _ in rows:
            self._state.put(Table.ENDED_JOBS, key, None, sync=False)
        return len(rows) == _COLLECTED_AT_ONCE

    def is_live(self, job_id: str) -> bool:
        """See `SpoolUsers`."""
        return job_id in self.live

    def needs_snapshot(self, snapshot_id: str) -> bool:
        """See `SpoolUsers`."""
        return snapshot_id in self._snapshots

    def is_live_group(self, group_id: str) -> bool:
        """See `SpoolUsers`."""
        return group_id in self._state.records

    def named(self, namespace: str, name: str) -> list[LiveJob]:
        """The live jobs with a name, oldest first."""
        return list(self._index.get((namespace, name), ()))

    def within(self, group_or_array_id: str) -> list[LiveJob]:
        """The live members of an array, or jobs in a group that is not theirs, oldest first."""
        return list(self._index.get(group_or_array_id, ()))

    def in_group(self, group_id: str) -> Iterator[LiveJob]:
        """The live jobs in a group, oldest first."""
        if own := self.live.get(group_id):
            yield own
        yield from self._index.get(group_id, ())

    def get(self, job_id: str) -> StoredJob | None:
        """The job with an id."""
        if job := self.live.get(job_id):
            return job.load()
        if job_id in self._ending or not _ID_PREFIX.fullmatch(job_id):
            return self._ending.get(job_id)
        ended = self._ended(JobQuery(1, id_prefix=job_id))
        return next((stored for stored in ended if stored.record.job_id == job_id), None)

    def find(self, typed: str, namespace: str, scope: str | None) -> StoredJob:
        """The job that a request names. Only within `scope` may it be the start of an id."""
        if stored := typed and self.get(typed):
            return stored
        stored = self._latest(typed, namespace) if typed else None
        array = self.array_that_lacks(namespace, typed)
        if array and not (stored and stored.record.submit_time > array.submit_time):
            when = "was never made" if array.end_time else "has not been made yet"
            raise FailedPrecondition(f"the member {quote(typed)} of the latest array {when}")
        if stored:
            return stored
        found: dict[str, StoredJob] = {}
        if _ID_PREFIX.fullmatch(typed):
            live = (job for id_, job in self.live.items() if id_.startswith(typed))
            within = [job.load() for job in live if scope in (None, job.namespace)]
            ended = self._ended(JobQuery(2, id_prefix=typed, namespace=scope))
            found = {stored.record.job_id: stored for stored in (*within, *ended)}
        if len(found) > 1:
            raise InvalidArgument(f"{quote(typed)} begins the ids of several jobs; give more of it")
        if not found:
            raise NotFound(f"no job in the namespace {namespace!r} is called {quote(typed)}")
        return found.popitem()[1]

    def array_that_lacks(self, namespace: str, member: str) -> JobRecord | None:
        """The latest array of a name, if a member of it would be called so and is not made."""
        if match := _MEMBER.fullmatch(member):
            live = self.named(namespace, match[1])
            query = JobQuery(1, namespace=namespace, name=match[1])
            stored = live[-1].load() if live else next(iter(self._ended(query)), StoredJob())
            array = stored.record.array
            if array.size and int(match[2]) in indexes_of(array.indexes)[array.submitted :]:
                return stored.record
        return None

    def listing(self, wanted: JobFilter, after: int, limit: int) -> Iterator[tuple[int, bytes]]:
        """Up to `limit` encoded jobs in the order of a listing, each with its place.

        The place of a live job is its key, and that of an ended one its key, negated.
        """
        if after >= 0:
            pool = self.within(wanted.array_id) if wanted.array_id else self.live.values()
            live = (
                (job.key, job.encoded)
                for job in reversed(pool)
                if job.array_id == wanted.array_id
                and job.state in wanted.states
                and wanted.namespace in (None, job.namespace)
                and (not after or job.key < after)
            )
            yield from (rows := list(itertools.islice(live, limit)))
            limit -= len(rows)
        query = JobQuery(
            limit,
            after=_key_at(wanted.ended_after),
            before=-after if after < 0 else None,
            namespace=wanted.namespace,
            array_id=wanted.array_id,
        )
        states = [state for state in FINAL_STATES if state in wanted.states and limit]
        found = [self._store.find_jobs(query._replace(state=state)) for state in states]
        for key, encoded in itertools.islice(heapq.merge(*found, reverse=True), limit):
            yield -key, encoded

    def _latest(self, typed: str, namespace: str) -> StoredJob | None:
        """The latest job with a name, or in a group."""
        live = self.named(namespace, typed) or self.within(typed)
        if len(live) > 1:
            raise InvalidArgument(
                f"the group {quote(typed)} has {len(live):,} jobs that have not ended; "
                "give the id of one, which `gcs jobs` shows"
            )
        if live:
            return live[0].load()
        ending = (
            stored
            for stored in reversed(self._ending.values())
            if (stored.record.namespace, stored.record.name) == (namespace, typed)
        )
        queries = [JobQuery(1, namespace=namespace, name=typed), JobQuery(1, group_id=typed)]
        return next(itertools.chain(ending, *map(self._ended, queries)), None)

    def _ended(self, query: JobQuery) -> Iterable[StoredJob]:
        for _, encoded in self._store.find_jobs(query):
            yield StoredJob.FromString(encoded)

    def _register(self, key: int, record: JobRecord) -> LiveJob:
        job = self.live[record.job_id] = LiveJob(key, record)
        other = record.placement_group_id != job.id and record.placement_group_id
        keys = (record.name and (job.namespace, record.name), other, job.array_id)
        job.index_keys = tuple(filter(None, keys))
        for index_key in job.index_keys:
            self._index[index_key][job] = None
        self._snapshots[job.snapshot_id] += 1
        return job

    def _update(self, job: LiveJob, stored: StoredJob, encoded: bytes) -> None:
        weight, job.awaits = _weight(record := stored.record), bool(stored.awaited)
        self._counts[job.namespace] += weight - job.weight
        self._bytes[job.namespace] += weight * len(encoded) - job.weight * len(job.encoded)
        job.state, job.encoded, job.weight = record.state, encoded, weight

    def _unregister(self, job: LiveJob) -> None:
        del self.live[job.id]
        for index_key in job.index_keys:
            del self._index[index_key][job]
            if not self._index[index_key]:
                del self._index[index_key]
        self._snapshots[job.snapshot_id] -= 1
        if not self._snapshots[job.snapshot_id]:
            del self._snapshots[job.snapshot_id]


def _weight(record: JobRecord) -> int:
    """An array counts for all the members that it may have at once, so that none is refused."""
    if record.array_id or record.end_time:
        return 0
    array = record.array
    left = array.size - array.succeeded - array.failed - array.cancelled
    return 1 + min(left, array.limit or left)


def _key_at(unix_time: float) -> int:
    return int(max(unix_time, 0) * 1e6)
