"""Decides which waiting groups get a reservation, and when.

The groups at the front of the queue get one once they have waited `starvation_after`. Those further
back get one once they have been overtaken. Behind many reservations, a group gets one only if no
earlier group is in its way, so that those which wait for older work cannot use up the table.
"""

import math
from itertools import islice

from gcs.core.policy.interface import SchedulingPolicy
from gcs.core.policy.readiness import Forecast
from gcs.core.queue.queue import SchedulingQueue
from gcs.core.queue.tracker import ReservationTracker, may_reserve
from gcs.core.slicing import UNFINISHED, Budget, Sliced
from gcs.core.state import transitions
from gcs.core.state.accounts import Account
from gcs.core.state.candidates import could_use
from gcs.core.state.cluster import ClusterState
from gcs.core.state.group import Group, PendingRequest, Position
from gcs.core.state.node import NodeInfo

_FRONT = 16
_RESERVATIONS = 128
_OVERTAKERS = 256
_SHARES_INTERVAL = 60.0
_REST = 0.03
"""Seconds of rest for each slice of planning, so that it takes a tenth of the time at most."""
_IMPROVING_SLICES = 4
"""About how much one round spends on better reservations. New groups wait for all of it."""


class Reserver:
    """Looks over the queue now and then, and has each group that is due reserve at its attempt."""

    def __init__(
        self, state: ClusterState, policy: SchedulingPolicy, queue: SchedulingQueue
    ) -> None:
        self._state, self._policy, self._queue = state, policy, queue
        self.trackers: dict[Group, ReservationTracker] = {}
        self._version = 1
        """Grows with each change that could help a group for which no reservation was found."""
        self._usability_changes = 0
        self._rest_until = self._next_routine = self._shares_due = 0.0
        self._last_visited: Position | None = None

    def note_overtaking(self) -> None:
        """A group was placed while an earlier one waits."""
        self._note_change()

    def reserve(self, request: PendingRequest, is_first_attempt: bool) -> Sliced[None]:
        """After a failed attempt, reserve the nodes that will be ready first, if that is due."""
        state, group = self._state, request.group
        is_due, group.cache.plan_due = group.cache.plan_due, False
        tracker = self.trackers.get(group)
        is_due |= bool(tracker and tracker.is_outdated())
        has_planned = tracker or group.cache.planned_version == self._version
        if (has_planned and not is_due) or not self._could_starve(request):
            return
        if not is_due:
            at_front = self._queue.count_before(request.position) < _FRONT
            # One that has waited long under another request must not leave a gap for later ones.
            if not (at_front and is_first_attempt and state.clock.now >= self._starving_at(group)):
                is_prompt = at_front and not group.cache.planned_version
                self._schedule_round(self._starving_at(group), promptly=is_prompt)
                return
        group.cache.planned_version = self._version
        ahead = sum(
            self._policy.precedes(self._policy.position(g), request.position)
            for g in self.trackers
            if g.status.reservation and g.status.reservation.slots
        )
        planning = Forecast(state, self._policy, request).soonest(behind_only=ahead >= _FRONT)
        slices = 0
        while True:
            yield  # Even the shortest search takes about a slice.
            slices += 1
            self._rest_until = max(self._rest_until, state.clock.now) + _REST
            if (plan := Budget().run(planning, slices=1)) is not UNFINISHED:
                break
        tracker = self.trackers.get(group) or ReservationTracker(state, self._policy, group)
        tracker.planned_at, tracker.plan_slices = state.clock.now, slices
        if tracker.adopt(plan):
            self.trackers[group] = tracker
            self._sort_table()

    def reconcile(self, group: Group) -> float:
        """Bring a group's reservation up to date. Returns when it would lapse."""
        tracker = self.trackers.get(group)
        if tracker is None and group.status.reservation:  # It was stored by an earlier daemon.
            tracker = self.trackers[group] = ReservationTracker(self._state, self._policy, group)
        lapses_at = tracker.reconcile() if tracker else math.inf
        if tracker and not group.status.reservation:
            del self.trackers[group]
            self._note_change()
            if not (group.cache.request or tracker.was_used()):
                self._round()  # What it kept goes to the next that waits, before any later one.
        elif tracker and tracker.needs_plan:
            self._plan_at_attempt(group)
        return lapses_at

    def node_changed(self, node: NodeInfo) -> int:
        """Reconsider each reservation in the light of a node. Returns how many it concerns."""
        if self._usability_changes != self._state.usability_changes:
            self._usability_changes = self._state.usability_changes
            self._note_change()
        concerned = 0
        for group, tracker in self.trackers.items():
            concerned += tracker.node_changed(node)
            if tracker.needs_plan:
                self._plan_at_attempt(group)
            elif tracker.could_improve:
                self._schedule_round()
        return concerned

    def quota_changed(self, account: Account | None) -> None:
        """Reconsider the reservations of quota, in the light of a team's account or of all."""
        for group, reservation in list(self._state.reservations.waiting.items()):
            is_own = account is None or group.spec.namespace == account.namespace
            if (is_own or not reservation.over_limit) and (tracker := self.trackers.get(group)):
                tracker.quota_changed()
                if tracker.needs_plan:
                    self._plan_at_attempt(group)

    def follow_shares(self) -> None:
        """Time changes the order of teams, and so whom a reservation keeps out."""
        state = self._state
        if state.accounts.with_quota and state.clock.now >= self._shares_due:
            self._shares_due = state.clock.now + _SHARES_INTERVAL
            for reservation in state.reservations.waiting.values():
                state.accounts.has_opened = True
                transitions.note_rebooked(state, reservation.group)
                for node in reservation.nodes:
                    self._queue.unschedulable.offer(node)

    def _round(self) -> None:
        """Visit the front of the queue, and a stretch of it that moves on each time."""
        state, feasible = self._state, self._queue.unschedulable.feasible
        self._rest_until = max(self._rest_until, state.clock.now + _REST)
        self._next_routine = state.clock.now + state.settings.starvation_after / 10
        front = feasible(None, _FRONT)
        stretch = (
            feasible(self._last_visited or Position("", ()), _FRONT) if len(front) >= _FRONT else []
        )
        self._last_visited = stretch[_FRONT - 1].position if len(stretch) >= _FRONT else None
        last, key = self._sort_table(), self._policy.reservation_key
        self._improve_some()
        for number, request in enumerate(front + stretch):
            group = request.group
            if group in self.trackers or group.cache.planned_version == self._version:
                continue
            if last and key(last) < key(group):
                # Its reservation would be the one too many, until the order of teams changes.
                self._schedule_round(state.clock.now + _SHARES_INTERVAL)
            elif state.clock.now < self._starving_at(group):
                self._schedule_round(self._starving_at(group), promptly=number < len(front))
            elif self._could_starve(request) and (
                number < len(front) or self._was_overtaken(request)
            ):
                self._plan_at_attempt(group)

    def _improve_some(self) -> None:
        """Plan again the reservations that could be better, the one with the oldest plan first."""
        due = [(g, tracker) for g, tracker in self.trackers.items() if tracker.could_improve]
        slices = 0
        for group, tracker in sorted(due, key=lambda pair: pair[1].planned_at):
            if slices >= _IMPROVING_SLICES:
                self._schedule_round()
                return
            self._plan_at_attempt(group)
            slices += tracker.plan_slices if group.cache.plan_due else 0

    def _plan_at_attempt(self, group: Group) -> None:
        if (request := group.cache.request) and request.ready:
            group.cache.plan_due = True
            self._queue.active.add(request)

    def _note_change(self) -> None:
        self._version += 1
        if self._queue.class_of:
            self._schedule_round()

    def _schedule_round(self, not_before: float = 0, *, promptly: bool = False) -> None:
        """Routine rounds keep apart. The first reservation of a group at the front is on time."""
        clock = self._state.clock
        when = max(not_before, self._rest_until, clock.now)
        when = when if promptly else max(when, self._next_routine, clock.now + _REST)
        if when < clock.due(self):
            clock.set(self, when, Reserver._round)

    def _could_starve(self, request: PendingRequest) -> bool:
        """One that asks for the least that anyone does can use whatever a later group could."""
        (first, *others), least = request.group.options, self._state.least_asked
        resources = first.bundles[0].resources
        is_single = not others and len(first.bundles) == len(resources) == 1
        is_least = is_single and least.get(resources[0][0]) == resources[0][1]
        return may_reserve(request) and not is_least

    def _starving_at(self, group: Group) -> float:
        return group.status.starving_since + self._state.settings.starvation_after

    def _was_overtaken(self, request: PendingRequest) -> bool:
        """Whether a later group has been placed, during its wait, on a node that it could use."""
        state, policy, group = self._state, self._policy, request.group
        for other in islice(reversed(state.placed), _OVERTAKERS):
            if other.status.placement and other.status.placement.time < group.status.waiting_since:
                break
            is_later = policy.precedes(request.position, policy.position(other))
            if is_later and could_use(state, request, other.nodes):
                return True
        return False

    def _sort_table(self) -> Group | None:
        """Mark the first reservations and drop any excess. Returns the last of a full table."""
        waiting = self._state.reservations.waiting
        groups = sorted(waiting, key=self._policy.reservation_key)
        on_nodes = (self.trackers[g] for g in groups if g in self.trackers and waiting[g].nodes)
        for place, tracker in enumerate(on_nodes):
            tracker.set_at_front(place < _FRONT)
        for group in groups[_RESERVATIONS:]:
            transitions.drop_reservation(self._state, group)
        return groups[_RESERVATIONS - 1] if len(groups) >= _RESERVATIONS else None
