"""What must be true after every step of the scheduler."""

from collections import Counter, defaultdict
from contextlib import contextmanager
from copy import copy
from functools import lru_cache
from types import SimpleNamespace

from gcs.core import Scheduler
from gcs.core.placement import DEFAULT_BUDGET
from gcs.core.placement.node import RELEASE
from gcs.core.slicing import run_to_end
from gcs.core.state.group import Proposal
from gcs.core.state.records import assignment, encode_group
from gcs_common.model.labels import ACCELERATOR_TYPE, POOL
from gcs_common.model.nodes import gpu_count
from gcs_common.model.quantities import GPU, UNIT, parse_resources
from gcs_common.model.requirements import parse_requirements
from gcs_protos.v1.explanation_pb2 import OptionExplanation
from gcs_protos.v1.group_pb2 import Notice
from gcs_protos.v1.group_pb2 import PlacementGroupTableData as Record
from gcs_protos.v1.node_pb2 import Holding
from tests.core.placement.helpers import obeys

remembered = lru_cache(maxsize=1024)


class Books:
    """What a scheduler has handed over, kept apart from its memory so that the two can be compared.

    A subclass has the `scheduler`, its `settings` and the time `now`.
    """

    def __init__(self):
        self.records, self.nodes, self.held = {}, {}, {}
        self.quotas = {}
        self.checked = {}
        """What each group and node looked like when it last passed."""

    def follow(self, records, nodes, holdings):
        """Take what one step has changed."""
        self.records.update(records)
        for node in nodes:
            if node.alive:
                self.nodes[node.node_id] = node
                self.held.setdefault(node.node_id, {})
            else:
                self.nodes.pop(node.node_id, None)
                self.held.pop(node.node_id, None)
        for holding in holdings:
            if (held := self.held.get(holding.node_id)) is None:
                continue
            if holding.bundles:
                held[holding.placement_group_id] = holding
            else:
                held.pop(holding.placement_group_id, None)
            check_no_overcommit(with_all_gpus(self.nodes[holding.node_id]), held.values())

    def live_records(self):
        records = {id_: read(encoded) for id_, encoded in self.records.items()}
        return {id_: record for id_, record in records.items() if record.state != Record.REMOVED}

    def stored(self):
        records = sorted(self.live_records().values(), key=lambda record: record.sequence)
        encoded = [[m.SerializeToString() for m in kind] for kind in (records, self.nodes.values())]
        return *encoded, list(self.quotas.values())

    def is_news(self, key, *looks):
        before, self.checked[key] = self.checked.get(key), looks
        return before != looks


@remembered
def read(encoded):
    """A record without the daemon's stamp. It is shared, and must not be changed."""
    record = Record.FromString(encoded)
    record.ClearField("revision")
    return record


def units(amounts):
    return _units(tuple(amounts.items()))


@remembered
def _units(amounts):
    return Counter(dict(parse_resources(dict(amounts), "amounts")))


@remembered
def _usage(encoded):
    """The units that a holding takes of each resource, and of each device by its number."""
    used = Counter()
    for bundle in Holding.FromString(encoded).bundles:
        amounts = units(bundle.resources)
        assert len(set(bundle.devices)) == -(-amounts[GPU] // UNIT)
        used += amounts + Counter(dict.fromkeys(bundle.devices, min(amounts[GPU], UNIT)))
    return used


def with_all_gpus(node):
    return {**node.resources_total, GPU: gpu_count(node)}


def unheld(total, holdings):
    left = Counter(units(total))
    left.update(dict.fromkeys(range(left[GPU] // UNIT), UNIT))
    for holding in holdings:
        left.subtract(_usage(holding.SerializeToString()))
    return left


def check_no_overcommit(total, holdings):
    assert min(unheld(total, holdings).values()) >= 0, "a node or device is overcommitted"


def check_step(books):
    """Holds even while the scheduler has more to do."""
    scheduler, state = books.scheduler, books.scheduler._state
    # A large assignment is sent over several steps.
    for group in state.groups.values() if state.unsent else ():
        books.follow({}, [], [assignment(group, node) for node in group.cache.unconfirmed or ()])
    memory = {id_: encode_group(group) for id_, group in state.groups.items()}
    records = {id_: read(encoded) for id_, encoded in memory.items()}
    assert records == books.live_records(), "a change was not handed over for storing"
    assert set(scheduler.node_ids) == set(books.nodes)
    claimed = {b.node_id for record in records.values() for b in record.planned_move.bundles}
    cluster = state.capacity
    for node_id, held in books.held.items():
        groups = state.residents[state.nodes[node_id]]
        free = cluster.free(node_id), cluster.free_devices(node_id)
        residents = [memory[group.id] for group in groups]
        if books.is_news(node_id, free, node_id in claimed, residents, dict(held)):
            check_node(books, node_id, records, node_id in claimed)
    for group_id, record in records.items():
        holdings = [held.get(group_id) for held in books.held.values()]
        if books.is_news(group_id, memory[group_id], holdings):
            check_record(books, record)


def check_record(books, record):
    assert record.HasField("active_option_index") == bool(record.bundles)
    assert len(record.grants) == len(record.bundles)
    placed = [bundle.node_id for bundle in record.bundles if bundle.node_id]
    if not record.bundles:
        waiting = Record.RESCHEDULING if record.displaced else Record.PENDING
        assert record.state == (Record.PAUSED if record.pause_requested else waiting)
        assert not record.HasField("notice")
        return
    option = parse_requirements(record).options[record.active_option_index]
    indexes = [bundle.bundle_id.bundle_index for bundle in record.bundles]
    assert placed and indexes == list(range(len(option.bundles)))
    whole = len(placed) == len(indexes)
    assert record.state in ((Record.PREPARED, Record.CREATED) if whole else (Record.RESCHEDULING,))
    assert not (whole and record.infeasible)
    nodes = [books.nodes[node_id] for node_id in placed if node_id in books.nodes]
    labelled = {node.node_id: ((), node.labels) for node in nodes}
    assert obeys(labelled, option, [node.node_id for node in nodes])
    assert len({node.labels.get(POOL) for node in nodes}) <= 1
    if not record.policy.repair_timeout or any(node.whole_loss for node in nodes):
        assert {grant.epoch for grant in record.grants} == {record.epoch}
    for wanted, bundle, grant in zip(option.bundles, record.bundles, record.grants, strict=True):
        if node := books.nodes.get(bundle.node_id):
            assert all(term.matches(node.labels) for term in wanted.selector)
            holding = books.held[node.node_id][record.placement_group_id]
            (held,) = [
                b for b in holding.bundles if b.bundle_index == bundle.bundle_id.bundle_index
            ]
            assert units(held.resources) == dict(wanted.resources)
            assert (held.epoch, held.devices) == (grant.epoch, grant.devices)
            assert 0 < grant.epoch <= record.epoch
            assert holding.notice == record.notice


def check_node(books, node_id, records, claimed):
    held, state = books.held[node_id], books.scheduler._state
    assert held == {h.placement_group_id: h for h in books.scheduler.assignments(node_id)}
    for group_id, holding in held.items():
        assert all(
            records[group_id].bundles[b.bundle_index].node_id == node_id for b in holding.bundles
        )
    node = books.scheduler.node_record(node_id)
    free = units({k: v for k, v in node.resources_available.items() if k != GPU})
    free = free + Counter({n: round(share * UNIT) for n, share in enumerate(node.gpus_available)})
    left = unheld(with_all_gpus(node), held.values())
    for device in node.withdrawn_gpus:
        assert left.pop(device) == UNIT, "a withdrawn GPU holds a bundle"
    del left[GPU]
    reserved = claimed or state.reservations.of(state.nodes[node_id])
    assert free <= left if reserved else free == left, f"{node_id} has leaked"


def check_rest(books):
    """Holds whenever the scheduler has nothing more to do."""
    records = books.live_records()
    assert books.scheduler.wake_at is None or books.scheduler.wake_at > books.now
    for group_id, record in records.items():
        assert books.scheduler.is_answered(group_id)
        assert all(bundle.node_id in ("", *books.nodes) for bundle in record.bundles)
        if record.notice.reason == Notice.EVICTION:
            overdue = books.now >= record.waiting_since + record.policy.repair_timeout
            assert record.policy.preemptible or (record.state == Record.RESCHEDULING and overdue)
        waits = record.state in (Record.PENDING, Record.RESCHEDULING) and not record.bundles
        looks = books.records[group_id], list(books.nodes)
        if waits and books.is_news(("infeasible", group_id), *looks):
            check_infeasible(books, record)
    state = books.scheduler._state
    for node in state.nodes.values():
        assert node.record.resources_withheld or not state.reservations.of(node)
    check_nobody_overslept(books.scheduler)
    check_eviction_bounds(books.scheduler)
    check_accounts(books, records)
    if books.is_news("restart", records, dict(books.nodes)):
        check_restart_loads_the_same(books, records)


def charged(record, nodes):
    """What a group holds, by the keys of a quota."""
    charge = Counter()
    wanted = record.scheduling_strategy[record.active_option_index].bundles
    for asked, bundle in zip(wanted, record.bundles, strict=False):
        if node := nodes.get(bundle.node_id):
            charge += (amounts := units(asked.resources))
            if model := node.labels.get(ACCELERATOR_TYPE):
                charge += {f"GPU:{model}": amounts[GPU]}
    return charge


def check_accounts(books, records):
    """Each team is charged what its records hold, and the running totals have not drifted."""
    accounts, held = books.scheduler._state.accounts, defaultdict(Counter)
    for record in records.values():
        held[record.namespace] += charged(record, books.nodes)
    for account in accounts.teams.values():
        assert account.held() == held[account.namespace], f"{account.namespace} is mischarged"
    if accounts.with_quota:
        kept = [copy(x) for a in accounts.teams.values() for x in (a.committed, a.firm, a.staying)]
        unspoken = dict(accounts.open)
        accounts.rebuild(accounts.teams.values())
        accounts.share_out(books.scheduler._state.clock.now)
        assert kept == [
            x for a in accounts.teams.values() for x in (a.committed, a.firm, a.staying)
        ]
        assert unspoken == accounts.open


def check_nobody_overslept(scheduler, strictly=False):
    """The index may only save work: no sleeping group would gain from an attempt."""
    for request in scheduler._cycle.queue:
        if request.ready:
            with no_eviction_bounds(scheduler._state):
                outcome = run_to_end(scheduler._cycle.propose(request, DEFAULT_BUDGET))
            # The order of teams drifts with time, and reservations follow it only now and then.
            state = scheduler._state
            may_lag = state.accounts.with_quota and state.reservations.waiting and not strictly
            assert may_lag or not isinstance(outcome, Proposal), (
                f"{request.group.id} was never woken"
            )


@contextmanager
def no_eviction_bounds(state):
    """Have each search for victims run in full, as it does while its bound is far behind."""
    bounds, behind = state.eviction_bounds, SimpleNamespace(catch_up=lambda: False)
    state.eviction_bounds = SimpleNamespace(up_to=lambda _: behind)
    try:
        yield
    finally:
        state.eviction_bounds = bounds


def check_eviction_bounds(scheduler):
    """Each bound that has been in use has followed every change of every node."""
    state = scheduler._state
    for spared, bound in state.eviction_bounds._by_spared.items():
        while len(bound._stamps) and not bound.catch_up():
            pass
        for node in state.nodes.values() if len(bound._stamps) else ():
            freed = state.eviction_bounds._leaving(spared, node.id)
            expected = state.capacity.node(node.id).changed_by(freed, RELEASE)
            found = bound._cluster.node(node.id)
            assert (found.free, found.devices) == (expected.free, expected.devices), node.id
            assert bound._cluster.is_usable(node.id) == state.capacity.is_usable(node.id)


def check_infeasible(books, record):
    explanation = books.scheduler.explain(record.placement_group_id, books.now)
    verdicts = {option.verdict for option in explanation.options}
    if OptionExplanation.UNDECIDED not in verdicts and not record.HasField("planned_move"):
        infeasible = verdicts == {OptionExplanation.INFEASIBLE}
        assert record.infeasible == infeasible, f"{record.placement_group_id} is misjudged"


def check_restart_loads_the_same(books, records):
    restarted = Scheduler(books.settings, books.now, *books.stored())
    groups = restarted._state.groups.items()
    loaded = {id_: _untimed(read(encode_group(group))) for id_, group in groups}
    assert loaded == {id_: _untimed(record) for id_, record in records.items()}
    for node_id in books.nodes:
        before, after = (s.node_record(node_id) for s in (books.scheduler, restarted))
        before.idle_since = after.idle_since = 0
        del before.gpus[:], after.gpus[:]  # Its agent repeats them every few seconds.
        if before.resources_withheld:  # Its agent says that again when it attaches.
            for field in (
                "resources_withheld",
                "resources_available",
                "gpus_available",
                "resources_reserved",
            ):
                before.ClearField(field)
                after.ClearField(field)
        assert before == after, f"{node_id} is loaded differently"


def _untimed(record):
    """A restart begins the grace period again."""
    if record.HasField("notice"):
        record = Record.FromString(record.SerializeToString())
        record.notice.start_time = record.notice.deadline = 0
    return record
