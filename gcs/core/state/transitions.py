"""Every change to a group's status. Each saves the group, keeps the accounts and requeues it.

    PENDING ──assign──▶ PREPARED ──confirm──▶ CREATED
       ▲                 ▲    ╰─────lose, release─────▶ RESCHEDULING ──╮
       │                 ╰────────────────────assign───────────────────╯
       ╰──resume── PAUSED ◀── pause, once it holds nothing      any ──remove──▶ REMOVED

Capacity is taken in `assign` and given back in `_free`, and `_rebook` charges the group's team.
"""

import math
from collections.abc import Collection, Iterable
from functools import partial
from operator import attrgetter

from gcs.core.placement import Candidate
from gcs.core.placement.node import Slot, footprints
from gcs.core.slicing import Sliced, for_each
from gcs.core.state import events, records
from gcs.core.state.booking import UNBOOKED, Booking, charge_of, least_charge, minus, plus
from gcs.core.state.cluster import ArrayUpgrades, ClusterState
from gcs.core.state.group import (
    Group,
    Move,
    Proposal,
    Reason,
    ReservedSlots,
    WorkFailure,
)
from gcs.core.state.node import NodeInfo
from gcs.core.state.placement import GroupPlacement
from gcs.core.state.reservations import Reservation, WaitReservation, shortfall
from gcs.core.state.spec import Phase
from gcs_protos.v1.group_pb2 import Notice

ARRIVALS_PER_SLICE = 200
_ASSIGNMENTS_PER_SLICE = 1000
_COOLDOWN_DOUBLINGS = 7
_mention = attrgetter("mention")


# What users ask for


def create(state: ClusterState, group: Group) -> None:
    """Add a group, which asks for bundles at once."""
    register(state, group)
    _submit(state, group)
    _changed(state, group, events.Created())


def create_batch(state: ClusterState, batch: dict[Group, events.GroupChange]) -> None:
    """Add many groups, which ask for bundles a part at a time, the highest priority first."""
    for group in batch:
        register(state, group)
    state.changes.batched |= batch
    state.changes.must_sync = True

    def arrive() -> Sliced[None]:
        yield  # The step that stores them is long enough.
        in_order = sorted(batch, key=attrgetter("policy.priority"), reverse=True)
        yield from for_each(in_order, partial(_submit, state), ARRIVALS_PER_SLICE)

    state.arriving.append(arrive())


def register(state: ClusterState, group: Group) -> None:
    """List a new or restored group among the live ones."""
    state.groups[group.id] = group
    _index_accusations(state, group)
    account = state.accounts.of(group.spec.namespace, state.clock.now)
    account.groups[group] = None
    account.spec_bytes += len(group.spec.requirements.encoded)
    for name, units in group.spec.requirements.amounts:
        if units < state.least_asked.get(name, 0):
            state.least_asked[name] = units
    if group.spec.name:
        state.names[group.spec.namespace, group.spec.name] = group
    if group.spec.array_id and group.policy.upgrade:
        array = state.arrays.setdefault(group.spec.array_id, ArrayUpgrades())
        array.members[group] = None
        after_cooldown = min(group.status.next_upgrade_time, state.clock.now + _cooldown(state, 0))
        array.next_time = max(array.next_time, after_cooldown)


def remove(state: ClusterState, group: Group, cause: str, by: str = "") -> None:
    """Free a group's bundles with no notice, and forget it."""
    del state.groups[group.id]
    account = state.accounts.teams[group.spec.namespace]
    del account.groups[group]
    account.spec_bytes -= len(group.spec.requirements.encoded)
    if group.spec.name:
        del state.names[group.spec.namespace, group.spec.name]
    if array := state.arrays.get(group.spec.array_id):
        del array.members[group]
        if not array.members:
            del state.arrays[group.spec.array_id]
    event = events.Removed(cause, by, _names(group.nodes))
    _free(state, group, None)
    group.status.phase, group.status.removal_cause = Phase.REMOVED, cause
    _changed(state, group, event)


def pause(state: ClusterState, group: Group, by: str) -> None:
    """Have a group ask for nothing. It is PAUSED once it has released what it holds."""
    group.status.pause_requested = True
    if group.status.placement is None:
        group.status.phase = Phase.PAUSED
    _changed(state, group, events.Paused(by))


def resume(state: ClusterState, group: Group, by: str) -> None:
    """Undo a pause. A group that has given up its bundles starts again as if it were new."""
    status = group.status
    status.pause_requested = False
    if status.placement is None:
        status.phase, status.displaced = Phase.PENDING, False
        status.waiting_since = status.patient_since = state.clock.now
        group.cache.answered = False
        state.unanswered.append(group)
    _changed(state, group, events.Resumed(by))


def answer(state: ClusterState, group: Group, infeasible: bool) -> None:
    """Let the caller of a group that has no new bundles know where it stands."""
    if not group.cache.answered or group.status.infeasible != infeasible:
        group.cache.answered, group.status.infeasible = True, infeasible
        save(state, group)


# Gaining and losing bundles


def assign(state: ClusterState, group: Group, proposal: Proposal, *, moved: bool = False) -> bool:
    """Make a group whole and ask its new nodes to confirm; or say that the slots are gone."""
    status, cache, now = group.status, group.cache, state.clock.now
    option_index, slots, passed_over, victims, _, loans = proposal
    option = group.options[option_index]
    bundles = [option.bundles[index] for index in slots]
    if not state.capacity.take(bundles, list(slots.values()), even_unusable=moved):
        return False
    if (placement := status.placement) is None:
        placement, status.held_since = GroupPlacement(option_index, option, passed_over), now
    placement.loans += loans
    status.lapsed_reservations = status.lapse_time = 0
    status.phase, status.infeasible, placement.time = Phase.PREPARED, False, now
    status.epoch += 1
    nodes: dict[NodeInfo, None] = {}
    for index, slot in slots.items():
        nodes[node := state.nodes[slot.node_id]] = None
        placement.put(index, slot, node, status.epoch)
    occupy(state, group, placement)
    if state.reservations.waiting:
        drop_reservation(state, group)
        _note_taken(state, nodes)
    cache.answered, cache.unconfirmed = True, nodes
    cache.confirm_by = now + state.settings.assignment_timeout
    if cache.still_running is not None:
        cache.still_running.update(nodes)
    if len(nodes) <= _ASSIGNMENTS_PER_SLICE:
        _send(state, group, nodes)
    else:
        # Unlike a release this can wait, and each message is as of the moment that it is sent.
        state.unsent.append(
            for_each(list(nodes), lambda node: _send(state, group, [node]), _ASSIGNMENTS_PER_SLICE)
        )
    whole, evicted = len(slots) == len(option.bundles), tuple([victim.spec for victim in victims])
    event = events.Assigned(
        option_index, len(slots), whole, evicted, passed_over, bool(loans), _names(nodes)
    )
    _changed(state, group, event)
    return True


def occupy(state: ClusterState, group: Group, placement: GroupPlacement) -> None:
    """Record a new or restored placement, whose capacity has been taken."""
    group.status.placement = placement
    for node in placement.nodes:
        if node.alive:
            state.residents[node][group] = None
    state.placed.pop(group, None)
    state.placed[group] = None
    _rebook(state, group)


def confirm(state: ClusterState, group: Group) -> None:
    """The last node has confirmed. This needs no sync, since nodes repeat it after a restart."""
    status = group.status
    assert status.placement
    status.phase, group.cache.unconfirmed = Phase.CREATED, None
    whole = min(status.placement.epochs) == status.epoch
    waited = state.clock.now - status.waiting_since
    event = events.Confirmed(status.placement.option_index, whole, waited)
    state.changes.groups.setdefault(group, []).append(event)
    state.enqueue(group)


def lose(
    state: ClusterState,
    group: Group,
    indexes: Collection[int] | None,
    fault: events.Fault,
    nodes: Iterable[NodeInfo],
    detail: str = "",
) -> None:
    """Take some bundles, or all of them, from a group for the fault of some nodes."""
    status = group.status
    assert status.placement
    count = len(group.held(indexes))
    event = events.Lost(status.placement.option_index, count, fault, _names(nodes), detail)
    status.displaced |= fault in (events.Fault.DIED, events.Fault.BAD_GPU)
    group.cache.evicted = None
    if status.phase is Phase.PREPARED and len(group.last_assigned()) == len(status.placement.slots):
        status.held_since = state.clock.now  # Nothing could run, so its time limit is not charged.
    _free(state, group, indexes)
    _changed(state, group, event)


def note_thaw(state: ClusterState, group: Group, node: NodeInfo, seconds: float) -> None:
    """Record that one of a group's nodes had frozen its work for a while."""
    save(state, group).append(events.Thawed(_names([node]), seconds))


def start_over(state: ClusterState, group: Group) -> None:
    """Have a group that has lost every node hold out for its primary again."""
    cancel_move(state, group)
    group.status.waiting_since = group.status.patient_since = state.clock.now
    _changed(state, group)


def release(
    state: ClusterState, group: Group, indexes: Collection[int] | None, reason: Reason
) -> None:
    """Take bundles from a group whose work has stopped. The rest are no longer under notice."""
    status, evictor, left = group.status, group.cache.evictor, state.drained_nodes(group)
    assert status.placement
    if reason == Notice.RESTART:
        left, status.restart_by = state.failed_nodes(group), 0
    held = group.held(indexes)
    vacated = {slot.node_id for _, slot in held}
    event = events.Released(
        status.placement.option_index,
        len(held),
        reason,
        evictor.spec if evictor else None,
        _claim_of(state, evictor, status.placement),
        _names(left),
        left[0].record.drained_by if left else "",
        _names(node for node in group.nodes if node.id in vacated),
    )
    status.notice = group.cache.still_running = None
    status.displaced = True
    if reason in (Notice.DRAIN, Notice.PAUSE):
        group.cache.evicted = None
    _free(state, group, indexes)
    _send(state, group, group.nodes)
    _changed(state, group, event)


# Failures of its job


def set_failures(state: ClusterState, group: Group, failures: tuple[WorkFailure, ...]) -> None:
    """Replace the record of where a group's job has failed."""
    for failure in group.status.failures:
        if not failure.cleared:
            del state.accusers[failure.node_id][group]
            if not state.accusers[failure.node_id]:
                del state.accusers[failure.node_id]
    group.status.failures = failures
    _index_accusations(state, group)
    _changed(state, group)


def await_other_nodes(state: ClusterState, group: Group, until: float) -> None:
    """Have a group look for nodes on which its job has not failed, or with 0 stop looking."""
    group.status.restart_by = until
    _changed(state, group)


# Planned moves


def plan_move(state: ClusterState, group: Group, reason: Reason, proposal: Proposal) -> bool:
    """Reserve a next placement, if it is there once the victims and the group itself leave."""
    node_ids = [slot.node_id for slot in proposal.slots.values()]
    if (placement := group.status.placement) and group.stays_in_place(proposal):
        slots = enumerate(placement.slots)
        node_ids += [slot.node_id for i, slot in slots if slot and i not in proposal.slots]
    if not all(node_id in state.nodes for node_id in node_ids):
        return False
    nodes = [state.nodes[node_id] for node_id in dict.fromkeys(node_ids)]
    move = Move(reason, proposal, dict.fromkeys(proposal.victims))
    drop_reservation(state, group)
    if not state.reservations.add(group, Reservation(nodes, shortfall(group, move))):
        return False
    _note_taken(state, nodes)
    group.status.move, group.cache.answered = move, True
    if reason == Notice.UPGRADE:
        _defer_array(state, group, math.inf)
    for victim in move.victims:
        victim.cache.evictor = group
        _rebook(state, victim)
        state.enqueue(victim)
    if proposal.victims:
        state.evictors.setdefault(group.policy.priority, {})[group] = None
    _rebook(state, group)
    _changed(state, group)
    return True


def note_victims(state: ClusterState, group: Group, proposal: Proposal) -> None:
    """Remember whose place or claim a group takes. Without quotas, priorities rule out circles."""
    if state.accounts.with_quota and (others := proposal.victims + proposal.overruled):
        cache = group.cache
        cache.evicted = (cache.evicted or {}) | {other.id: other.cache.reclaims for other in others}
        cache.reclaims += any(other.spec.namespace != group.spec.namespace for other in others)


def cancel_move(state: ClusterState, group: Group) -> None:
    """Give up a group's planned move, if it has one. Work that has not yet stopped goes on."""
    status, now = group.status, state.clock.now
    if (move := status.move) is None:
        return
    status.move = None
    state.offer(state.reservations.drop(group))
    for victim in move.victims:
        victim.cache.evictor = None
        _rebook(state, victim)
        state.offer(victim.nodes)
        state.enqueue(victim)
    if move.proposal.victims:
        del state.evictors[priority := group.policy.priority][group]
        if not state.evictors[priority]:
            del state.evictors[priority]
    _rebook(state, group)
    if move.reason == Notice.UPGRADE:
        if now > status.next_upgrade_time + _cooldown(state, _COOLDOWN_DOUBLINGS):
            status.recent_upgrades = 0
        status.next_upgrade_time = now + _cooldown(state, status.recent_upgrades)
        status.recent_upgrades += 1
        _defer_array(state, group, now + _cooldown(state, 0))
    _changed(state, group)


def finish_eviction(state: ClusterState, victim: Group) -> None:
    """Strike a victim that holds nothing more from its evictor's move."""
    evictor, victim.cache.evictor = victim.cache.evictor, None
    assert evictor and evictor.status.move
    del evictor.status.move.victims[victim]
    _changed(state, evictor)


def give_notice(state: ClusterState, group: Group, reason: Reason) -> None:
    """Ask a group's work to stop. A notice that stands keeps its id and its start."""
    status, old = group.status, group.status.notice
    if old is None:
        status.last_notice_id += 1
        group.cache.still_running = set(group.nodes)
    start = old.start_time if old else state.clock.now
    deadline = min(start + group.policy.grace_period, group.expires_at(start))
    if group.cache.evictor:
        deadline = min(deadline, start + state.settings.max_grace_period)
    if (drain_deadline := state.drain_deadline(group)) is not None:
        deadline = min(deadline, drain_deadline)
    status.notice = Notice(
        notice_id=status.last_notice_id, reason=reason, deadline=deadline, start_time=start
    )
    if status.notice != old:
        _note_stopping(state, group)
        _send(state, group, group.nodes)
        save(state, group)


def withdraw_notice(state: ClusterState, group: Group) -> None:
    """Let a group's work go on, if it was asked to stop."""
    if group.status.notice:
        group.status.notice = group.cache.still_running = None
        _note_stopping(state, group)
        _send(state, group, group.nodes)
        save(state, group)


# Reservations for waiting groups


def reserve(
    state: ClusterState,
    group: Group,
    option_index: int,
    slots: dict[int, Slot],
    progress_time: float,
) -> None:
    """Keep capacity on some live nodes for a waiting group, or with no slots only quota."""
    bundles = group.options[option_index].bundles
    wanted = [(bundles[index], slot) for index, slot in slots.items()]
    whole = Candidate(option_index, group.options[option_index])
    charge = charge_of(wanted, state.nodes) if slots else least_charge(whole)
    new = {state.nodes[need.node_id]: need for need in footprints(wanted)}
    old = state.reservations.waiting.get(group)
    state.reservations.drop(group)
    state.reservations.add(group, reservation := WaitReservation(group, new, charge))
    group.status.reservation = ReservedSlots(option_index, slots, progress_time)
    before = old.footprints if old else {}
    state.offer(node for node in before | new if before.get(node) != new.get(node))
    if old:
        reservation.readiness = old.readiness
        if old.charge != charge:
            _note_quota_opened(state, group)
    _reservation_changed(state, group)


def note_progress(state: ClusterState, group: Group) -> None:
    """A group's reservation has come nearer to being ready."""
    assert group.status.reservation
    group.status.reservation = group.status.reservation._replace(progress_time=state.clock.now)
    _reservation_changed(state, group)


def drop_reservation(state: ClusterState, group: Group) -> None:
    """Keep nothing more for a waiting group."""
    if group.status.reservation:
        group.status.reservation = None
        state.offer(state.reservations.drop(group))
        _note_quota_opened(state, group)
        _reservation_changed(state, group)


def lapse_reservation(state: ClusterState, group: Group) -> None:
    """Let others in where a reservation has made no progress. The next may take twice as long."""
    _changed(state, group, events.Lapsed(state.hold_timeout(group)))
    group.status.lapsed_reservations += 1
    group.status.lapse_time = state.clock.now
    drop_reservation(state, group)


# After a restart


def renew_notice(state: ClusterState, group: Group, stored: Notice) -> None:
    """Begin the grace period again: the notice may have been stored but never sent."""
    now = state.clock.now
    group.status.notice = Notice(notice_id=stored.notice_id, reason=stored.reason, start_time=now)
    group.cache.still_running = set(group.nodes)


def rewind(state: ClusterState, group: Group) -> None:
    """On a clock that is behind the last daemon's, a wait that begins in the future begins now."""
    status, placement, now = group.status, group.status.placement, state.clock.now
    if status.restart_by and status.failures[-1].time > now:
        await_other_nodes(state, group, 0)
    next_upgrade_time = now + _cooldown(state, status.recent_upgrades)
    placed = placement.time if placement else 0
    times = status.waiting_since, status.patient_since, status.held_since, status.lapse_time, placed
    if max(times) > now or status.next_upgrade_time > next_upgrade_time:
        rewound = [min(time, now) for time in times]
        status.waiting_since, status.patient_since, status.held_since = rewound[:3]
        status.lapse_time, placed = rewound[3:]
        status.next_upgrade_time = min(status.next_upgrade_time, next_upgrade_time)
        if placement:
            placement.time = placed
        save(state, group)


def save(state: ClusterState, group: Group) -> list[events.Event]:
    """Have a group's record stored durably. Returns the events that go with it."""
    state.changes.must_sync = True
    return state.changes.groups.setdefault(group, [])


def _submit(state: ClusterState, group: Group) -> None:
    state.capacity.observe(group.options[0])
    state.unanswered.append(group)
    state.dirty[group] = None


def _changed(state: ClusterState, group: Group, *emitted: events.Event) -> None:
    save(state, group).extend(emitted)
    state.dirty[group] = None


def _index_accusations(state: ClusterState, group: Group) -> None:
    for failure in group.status.failures:
        if not failure.cleared:
            state.accusers.setdefault(failure.node_id, {})[group] = None


def _reservation_changed(state: ClusterState, group: Group) -> None:
    group.cache.encoded_demand = None
    state.unstored_changes += 1
    _changed(state, group)


def _note_quota_opened(state: ClusterState, group: Group) -> None:
    if state.accounts.with_quota:
        state.accounts.has_opened = True
        note_rebooked(state, group)


def _note_taken(state: ClusterState, nodes: Iterable[NodeInfo]) -> None:
    """Have the groups that wait for some nodes see that more is in their way."""
    state.offer(filter(state.reservations.waiting_on, nodes))


def _free(state: ClusterState, group: Group, indexes: Collection[int] | None) -> None:
    status, now = group.status, state.clock.now
    if (placement := status.placement) is None:
        return
    if status.phase is Phase.CREATED:
        status.waiting_since = now
    bundles, slots = placement.option.bundles, placement.slots
    # What was on a dead node is not given back: another may have joined under its id since.
    if dead := {node.id for node in placement.nodes if not node.alive}:
        slots = [None if slot and slot.node_id in dead else slot for slot in slots]
    if indexes is None or len(indexes) + placement.missing == len(slots):
        state.capacity.release(bundles, slots)
        nodes = left = list(placement.nodes)
        _vacate(state, group)
    else:
        state.capacity.release([bundles[i] for i in indexes], [slots[i] for i in indexes])
        nodes = placement.clear(indexes)
        left = [node for node in nodes if node not in placement.nodes]
        status.phase = Phase.RESCHEDULING
    _rebook(state, group)
    for node in left:
        if node.alive:
            del state.residents[node][group]
            node.idle_since = now
    if group.cache.still_running:
        group.cache.still_running.difference_update(left)
    status.epoch += 1
    group.cache.unconfirmed = None
    drop_reservation(state, group)
    state.offer(nodes)
    _send(state, group, nodes)


def _vacate(state: ClusterState, group: Group) -> None:
    status = group.status
    waiting = Phase.RESCHEDULING if status.displaced else Phase.PENDING
    status.phase, status.placement = Phase.PAUSED if status.pause_requested else waiting, None
    status.held_seconds += state.clock.now - status.held_since
    status.held_since = status.restart_by = 0.0
    del state.placed[group]


def _rebook(state: ClusterState, group: Group) -> None:
    """Charge a group's team for what it holds now, and for what its planned move will add."""
    status, old, accounts = group.status, group.cache.booking, state.accounts
    homes = {node.id: node for node in group.nodes}  # Some may have just died.
    held = committed = charge_of(group.held(), homes) if status.placement else ()
    if status.move:
        proposal = status.move.proposal
        bundles = group.options[proposal.option_index].bundles
        added = [(bundles[index], slot) for index, slot in proposal.slots.items()]
        replaced = dict(charge_of(group.held(group.replaced_by(proposal)), homes))
        gained = minus(dict(charge_of(added, state.nodes)), replaced)
        committed = tuple(plus(dict(held), gained.items()).items())
    leaving = group.cache.evictor is not None
    new = Booking(held, committed, leaving, _is_stopping(group)) if committed else UNBOOKED
    group.cache.booking = new
    for booking, sign in ((old, -1), (new, 1)):
        if booking.committed:
            accounts.book(group, booking, sign, state.clock.now)
    if held != old.held:
        state.changes.owners[group.spec.namespace, group.spec.owner] = None
    if accounts.with_quota:
        note_rebooked(state, group, made_room=bool(old.committed))


def _is_stopping(group: Group) -> bool:
    notice = group.status.notice
    return notice is not None and notice.reason in (Notice.PAUSE, Notice.TIME_LIMIT)


def _note_stopping(state: ClusterState, group: Group) -> None:
    if _is_stopping(group) != group.cache.booking.stopping:
        _rebook(state, group)


def note_rebooked(state: ClusterState, group: Group, *, made_room: bool = True) -> None:
    """Have the groups that wait for quota see a change in a team's account."""
    account = state.accounts.teams[group.spec.namespace]
    state.rebooked[account] = made_room or state.rebooked.get(account, False)


def _send(state: ClusterState, group: Group, nodes: Iterable[NodeInfo]) -> None:
    for node in nodes:
        if node.alive:
            state.changes.assignments.append(records.assignment(group, node))


def _claim_of(state: ClusterState, evictor: Group | None, victim: GroupPlacement) -> events.Claim:
    if evictor and evictor.loan_id in victim.loans:
        return events.Claim.LOAN
    is_rival = evictor and evictor.status.placement and victim.missing
    return (
        events.Claim.GUARANTEE if state.accounts.with_quota and not is_rival else events.Claim.ORDER
    )


def _defer_array(state: ClusterState, group: Group, until: float) -> None:
    """Have the other groups of a job array wait with their upgrades."""
    if array := state.arrays.get(group.spec.array_id):
        array.next_time = until
        for member in array.members:
            if member.status.placement and member.status.placement.option_index:
                state.enqueue(member)


def _cooldown(state: ClusterState, recent_upgrades: int) -> float:
    """How long a group stays put after an upgrade that closely follows so many others."""
    return state.settings.upgrade_cooldown * (1 << min(recent_upgrades, _COOLDOWN_DOUBLINGS))


def _names(nodes: Iterable[NodeInfo]) -> tuple[events.NodeName, ...]:
    return tuple(map(_mention, nodes))
