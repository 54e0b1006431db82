"""The real daemon, from its router down to its store, audited after every commit."""

import asyncio
from copy import copy

from gcs.rpc import Router
from gcs.server.engine.loop import Observer
from gcs.server.term import SERVICES, Term
from gcs.store import StoreError, Table
from gcs_common.model.quotas import parse_quota
from gcs_protos.v1.group_pb2 import PlacementGroupTableData as Record
from gcs_protos.v1.history_pb2 import GroupEvent
from gcs_protos.v1.node_pb2 import Node
from gcs_protos.v1.quota_pb2 import Quota
from tests.core import invariants
from tests.simulation.timeline import Process


@invariants.remembered
def read_quotas(rows):
    quotas = (parse_quota(Quota.FromString(row)) for row in rows)
    return {quota.namespace: quota for quota in quotas}


class Daemon:
    """One start of the daemon."""

    def __init__(self, simulation):
        self.process = Process(simulation.timeline)
        asyncio._set_running_loop(self.process)
        self.router = Router(SERVICES, authenticate=None)
        stores = simulation.disk, simulation.spool
        term = self.term = Term(simulation.settings, *stores, simulation.identity, self.router)
        self.auditor = Auditor(simulation, term.loop.state.scheduler)
        term.loop.observers.insert(0, self.auditor)
        term.loop._on_failure = self._fail
        self._simulation = simulation

    def _fail(self, error):
        if not isinstance(error, StoreError):
            raise error
        self._simulation.crash()


class Auditor(invariants.Books, Observer):
    """Keeps the books from what is on the disk, and so from what a restart would load."""

    def __init__(self, simulation, scheduler):
        super().__init__()
        self._simulation, self._disk = simulation, simulation.disk
        self.scheduler, self.settings = scheduler, simulation.settings
        self._step, scheduler.step = scheduler.step, self._watch_step
        self.busy = True
        self._loaded = False
        self._at_rest = None

    @property
    def now(self):
        return self.scheduler._state.clock.now

    def _watch_step(self):
        decisions = self._step()
        self.busy = decisions.busy
        return decisions

    def committed(self, commit):
        self._simulation.events += 1
        self.quotas = read_quotas(tuple(self._disk.synced[Table.QUOTAS].values()))
        before = self.live_records() if commit.groups else {}
        if commit.groups or commit.nodes or not self._loaded:
            self._follow(commit)
        for change in commit.groups:
            record = invariants.read(change.record)
            self._simulation.note_commit(record)
            if old := before.get(change.spec.id):
                self._check_work_was_spared(old, record)
            if record.state == Record.CREATED:
                self._check_confirmed(record)
        invariants.check_step(self)
        scheduler = self.scheduler
        looks = dict(self.checked), scheduler.unstored_changes, scheduler.wake_at
        if not self.busy and looks != self._at_rest:
            invariants.check_rest(self)
            self._at_rest = dict(self.checked), *looks[1:]

    def _follow(self, commit):
        self.records = {}
        for _, encoded in self._disk.read(Table.GROUPS):
            if (record := invariants.read(encoded)).state != Record.REMOVED:
                self.records[record.placement_group_id] = encoded
        if self._loaded:
            self.follow({}, commit.nodes, map(copy, commit.assignments))
        else:
            nodes = [Node.FromString(encoded) for _, encoded in self._disk.read(Table.NODES)]
            held = [h for id_ in self.scheduler.node_ids for h in self.scheduler.assignments(id_)]
            self.follow({}, nodes, held)
            self._loaded = True

    def _check_confirmed(self, record):
        for bundle, grant in zip(record.bundles, record.grants, strict=True):
            key = (bundle.node_id, record.placement_group_id, grant.epoch)
            assert key in self._simulation.confirmed, "CREATED before every node had confirmed"

    def _check_work_was_spared(self, old, new):
        """Bundles are given up only once work has stopped everywhere, or its time is up."""
        events = [event for event in new.history if event not in old.history]
        if [event.kind for event in events[:1]] != [GroupEvent.RELEASED]:
            return
        if old.restart_by:  # Its job has failed, and waits to be started again.
            return
        nodes = [self.nodes[b.node_id] for b in old.bundles if b.node_id in self.nodes]
        began = old.notice.start_time if old.HasField("notice") else self.now
        deadlines = [node.drain_deadline for node in nodes if node.HasField("drain_deadline")]
        if old.policy.preemptible or old.state == Record.RESCHEDULING:
            deadlines.append(began + self.settings.max_grace_period)
        if self.now < min([began + old.policy.grace_period, *deadlines]):
            for node in nodes:
                key = (node.node_id, old.placement_group_id, old.notice.notice_id)
                assert key in self._simulation.vacated, "work was cut short"
