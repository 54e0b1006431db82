"""All that the daemon knows, loaded from the store and written back to it."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from time import perf_counter
from typing import NamedTuple

from gcs.core import Decisions, GroupChange, Phase, Scheduler
from gcs.core.slicing import Sliced, for_each
from gcs.server.engine.event_log import EventLog
from gcs.server.engine.node_names import NodeNames
from gcs.server.engine.retention import Retention
from gcs.server.engine.usage import UsageLedger
from gcs.server.settings import Settings
from gcs.store import Store, Table
from gcs_common.model.errors import NotFound, quote
from gcs_common.model.quotas import TeamQuota, describe_quota, parse_quota
from gcs_protos.v1.event_pb2 import ClusterEvent
from gcs_protos.v1.group_pb2 import PlacementGroupTableData
from gcs_protos.v1.node_pb2 import Holding, Node
from gcs_protos.v1.quota_pb2 import Quota
from gcs_protos.v1.storage_pb2 import Outcome

# Revisions start afresh in each term, so they never repeat, even after a commit that was not
# synced is lost.
REVISIONS_PER_TERM = 10**9
_RETAINED_BYTES = 16 << 20
_COLLECTED_PER_SLICE = 2000


class Commit(NamedTuple):
    """What may be let out now that it is stored."""

    groups: list[GroupChange]
    nodes: list[Node]
    assignments: list[Holding]
    seconds: float
    """How long the store took, or 0 if there was nothing to store."""


class StoredQuota(NamedTuple):
    """A team's quota, and its key in the store."""

    key: int
    quota: TeamQuota


class DaemonState:
    """The scheduler and the records around it, for one term.

    The loop changes the scheduler and commits without yielding in between, so whatever a handler
    reads here is committed. After a commit fails, the whole object is discarded.
    """

    def __init__(self, store: Store, settings: Settings, now: float) -> None:
        self.records: dict[str, bytes] = {}
        """The encoded record of each live group."""
        self.removed = Retention(settings.retention, _RETAINED_BYTES)
        self.dead_nodes = Retention(settings.retention, _RETAINED_BYTES)
        self.outcomes = Retention(settings.outcome_retention)
        self._store = store
        self._changes: defaultdict[str, dict[int, bytes | None]] = defaultdict(dict)
        self._must_sync = False

        sequenced = (Table.GROUPS, Table.NODES, Table.NODE_NAMES, Table.OUTCOMES, Table.QUOTAS)
        tables = {table: store.read(table) for table in sequenced}
        last = max((rows[-1][0] for rows in tables.values() if rows), default=0)
        self.sequence = itertools.count(last + 1)
        """The keys of new records."""
        for key, record in tables[Table.OUTCOMES]:
            self.outcomes.add(Outcome.FromString(record).request_id, key, record, now)
        for key, record in tables[Table.GROUPS]:
            group = PlacementGroupTableData.FromString(record)
            self._keep_group(group.placement_group_id, group.state, key, record, now)
        live_nodes = []
        for key, record in tables[Table.NODES]:
            if (node := Node.FromString(record)).alive:
                live_nodes.append(record)
            else:
                self.dead_nodes.add(node.node_id, key, record, now)
        quotas = {
            key: parse_quota(Quota.FromString(record)) for key, record in tables[Table.QUOTAS]
        }
        self.quotas = {quota.namespace: StoredQuota(key, quota) for key, quota in quotas.items()}
        put_name = partial(self.put, Table.NODE_NAMES)
        self.node_names = NodeNames(tables[Table.NODE_NAMES], self.sequence, put_name)
        put_usage = partial(self.put, Table.USAGE, sync=False)
        self.usage = UsageLedger(store.read(Table.USAGE), put_usage, now)
        put_events = partial(self.put, Table.EVENTS, sync=False)
        self.events = EventLog(store, put_events, settings.event_log_limit)
        self.scheduler = Scheduler(
            settings,
            now,
            self.records.values(),
            live_nodes,
            quotas.values(),
            self.usage.recent_use(now),
        )
        # Last, so that nothing is written to a database that does not load.
        self.term = store.begin_term()
        self.revision = self.term * REVISIONS_PER_TERM

    def record(self, group_id: str) -> bytes | None:
        """The record of a live or lately removed group."""
        return self.records.get(group_id) or self.removed.get(group_id)

    def record_or_stand_in(self, group_id: str) -> bytes:
        """A group's record, or for one that has been collected, as much as is known of it."""
        return (
            self.record(group_id)
            or PlacementGroupTableData(
                placement_group_id=group_id,
                state=PlacementGroupTableData.REMOVED,
                removal_cause="the daemon no longer has a record of it",
            ).SerializeToString()
        )

    def node_records(self) -> list[bytes]:
        """The records of live and lately dead nodes, in order of registration."""
        records = self.scheduler.nodes.records()
        records.update((kept.key, kept.record) for kept in self.dead_nodes)
        return [records[sequence] for sequence in sorted(records)]

    def node_name(self, node_id: str) -> str:
        """The name of a live or lately dead node, if it has one."""
        if node_id in self.scheduler.node_ids:
            return self.scheduler.node_record(node_id).name
        return Node.FromString(self.dead_nodes.get(node_id) or b"").name

    def find(self, name_or_id: str, namespace: str) -> tuple[str, bytes]:
        """The id and record of a group."""
        if record := self.record(name_or_id):
            return name_or_id, record
        if name_or_id and (group := self.scheduler.named(namespace, name_or_id)):
            return group.id, self.records[group.id]
        raise NotFound(
            f"no group has the id {quote(name_or_id)}, or that name in namespace {namespace!r}"
        )

    def remember(self, outcome: Outcome, now: float) -> None:
        """Store what a write did, in the same commit as its effects."""
        key, record = next(self.sequence), outcome.SerializeToString()
        self.outcomes.add(outcome.request_id, key, record, now)
        self.put(Table.OUTCOMES, key, record)

    def put(self, table: Table, key: int, record: bytes | None, *, sync: bool = True) -> None:
        """Have the next commit write a record, or delete it."""
        self._changes[table][key] = record
        self._must_sync |= sync

    def set_quotas(self, quotas: Sequence[TeamQuota], removed: Sequence[str], by: str) -> None:
        """Replace some teams' quotas, and remove those of others, which must have one."""
        for namespace in removed:
            self.put(Table.QUOTAS, self.quotas.pop(namespace).key, None)
            self.events.add(_quota_changed(namespace, "removed", by))
        changed = []
        for quota in quotas:
            stored = self.quotas.get(quota.namespace)
            # A file is applied again and again, and must not cost teams their reservations.
            if stored is None or stored.quota != quota:
                key = stored.key if stored else next(self.sequence)
                self.quotas[quota.namespace] = StoredQuota(key, quota)
                self.put(Table.QUOTAS, key, quota.to_proto().SerializeToString())
                self.events.add(_quota_changed(quota.namespace, "set", by, quota))
                changed.append(quota)
        if changed or removed:
            self.scheduler.set_quotas(changed, removed)

    def forget_dead_node(self, node_id: str) -> None:
        """Let a node's id be used again."""
        if (key := self.dead_nodes.drop(node_id)) is not None:
            self._changes[Table.NODES][key] = None

    def collect(self, now: float) -> Sliced[None]:
        """Have the next commits delete the records that are due."""
        kept = {
            Table.GROUPS: self.removed,
            Table.NODES: self.dead_nodes,
            Table.OUTCOMES: self.outcomes,
        }
        due = ((table, key) for table, records in kept.items() for key in records.collect(now))
        yield from for_each(due, lambda row: self.put(*row, None, sync=False), _COLLECTED_PER_SLICE)
        yield from self.usage.thin(now)
        yield from self.events.trim()

    def commit(self, decisions: Decisions, now: float) -> Commit:
        """Store all changes in one transaction."""
        groups = []
        if decisions.groups or decisions.nodes:
            self.revision += 1
            if not self.revision % REVISIONS_PER_TERM:
                self.term = self._store.begin_term()
            self._must_sync |= decisions.sync
            stamp = PlacementGroupTableData(revision=self.revision).SerializeToString()
            for spec, phase, unstamped, events in decisions.groups:
                record = self._changes[Table.GROUPS][spec.sequence] = unstamped + stamp
                groups.append(GroupChange(spec, phase, record, events))
                self._keep_group(spec.id, phase, spec.sequence, record, now)
            for node in decisions.nodes:
                record = self._changes[Table.NODES][node.sequence] = node.SerializeToString()
                self.node_names.follow(node)
                if not node.alive:
                    self.forget_dead_node(node.node_id)
                    self.dead_nodes.add(node.node_id, node.sequence, record, now)
                if node.node_id in self.scheduler.node_ids:  # It may have died and returned.
                    self.forget_dead_node(node.node_id)
        self.usage.record(decisions.holdings, now)
        self.events.record(decisions, now)
        seconds = 0.0
        if self._changes:
            began = perf_counter()
            self._store.commit(self._changes, sync=self._must_sync)
            seconds = perf_counter() - began
            self._changes.clear()
            self._must_sync = False
        return Commit(groups, decisions.nodes, decisions.assignments, seconds)

    def _keep_group(self, group_id: str, state: int, key: int, record: bytes, now: float) -> None:
        if state == Phase.REMOVED:
            self.records.pop(group_id, None)
            self.removed.add(group_id, key, record, now)
        else:
            self.records[group_id] = record


def _quota_changed(team: str, how: str, by: str, quota: TeamQuota | None = None) -> ClusterEvent:
    words = f"had its quota {how} by {by}" + (f": {describe_quota(quota)}" if quota else "")
    return ClusterEvent(kind=ClusterEvent.QUOTA_CHANGED, namespace=team, by=by, description=words)
