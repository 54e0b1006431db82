"""Follows one waiting group's reservation: its progress, its moves to better nodes, its lapse."""

import math

from gcs.core.placement import Candidate, Slot
from gcs.core.placement.layout import is_laid_out
from gcs.core.placement.node import footprints
from gcs.core.policy.departures import Departures
from gcs.core.policy.interface import SchedulingPolicy
from gcs.core.policy.readiness import Forecast
from gcs.core.state import transitions
from gcs.core.state.booking import least_charge
from gcs.core.state.candidates import candidates_of, could_use
from gcs.core.state.cluster import ClusterState
from gcs.core.state.group import Group, PendingRequest, ReservedSlots
from gcs.core.state.node import NodeInfo
from gcs.core.state.reservations import Readiness, WaitReservation

_SHAPES_COMPARED = 4


def may_reserve(request: PendingRequest) -> bool:
    """A group that can do without is not starving, and a planned move has its capacity already."""
    return not request.is_optional and not request.moving


class ReservationTracker:
    """Keeps the `Readiness` of a reservation true."""

    def __init__(self, state: ClusterState, policy: SchedulingPolicy, group: Group) -> None:
        self._state, self._policy, self._group = state, policy, group
        self.needs_plan = False
        """Whether waiting on its present nodes is of no use."""
        self.could_improve = False
        """Whether a search might find nodes that will be ready sooner."""
        self.planned_at, self.plan_slices = 0.0, 0
        """When the last search was, and how long it took."""
        self._at_front = True
        self._candidate: Candidate | None = None
        self._by_node: dict[NodeInfo, Readiness] = {}
        self._worst: list[NodeInfo] = []
        """For each kind of footprint, the node that will be ready last."""
        self._nearest: tuple[tuple[float, ...], int] | None = None
        """The lowest level and cost so far. Only a new low is progress."""

    def adopt(self, plan: Departures | None) -> bool:
        """Move to a plan if it is better. Returns whether the group has a reservation."""
        state, group = self._state, self._group
        present = None if self.needs_plan else state.reservations.waiting.get(group)
        self.needs_plan = self.could_improve = False
        if self._wait_for_quota():
            return True
        present = present if present and present.nodes and not self.is_outdated() else None
        judged = plan and plan.leavers and self._judge(plan.candidate, plan.slots)
        if plan and judged:
            if not present or Readiness.of(judged.values()).is_sooner_than(present.readiness):
                self._move(plan.candidate, plan.slots, judged)
        elif not present:
            transitions.drop_reservation(state, group)
        return group.status.reservation is not None

    def reconcile(self) -> float:
        """End the reservation if it has lapsed or is not wanted. Returns when it would lapse."""
        state, group = self._state, self._group
        reserved, request = group.status.reservation, group.cache.request
        if reserved is None:
            return math.inf
        candidates = candidates_of(state, request) if request and may_reserve(request) else ()
        candidate = next((c for c in candidates if _is_for(reserved, c)), None)
        if candidate is None:
            transitions.drop_reservation(state, group)
            return math.inf
        is_restored, self._candidate = self._candidate is None, candidate
        if is_restored and not reserved.slots:
            self.needs_plan = not self._wait_for_quota()
        elif is_restored:
            judged = self._judge(candidate, reserved.slots)
            self.needs_plan = judged is None
            self._publish(judged or {})
        # Waiting for time limits is progress too, however far off they are.
        ends_by = state.reservations.waiting[group].readiness.ends_by
        since = max(reserved.progress_time, ends_by if ends_by < math.inf else 0)
        if state.clock.now >= (lapses_at := since + state.hold_timeout(group)):
            transitions.lapse_reservation(state, group)
        return lapses_at

    def set_at_front(self, at_front: bool) -> None:
        """Say whether it is among the first, which alone may take the nodes of other teams."""
        self.could_improve |= at_front and not self._at_front and bool(self._worst)
        self._at_front = at_front

    def node_changed(self, node: NodeInfo) -> bool:
        """Judge a reserved node again, or see whether another has become better.

        Returns whether the node is of any concern.
        """
        reservation = self._state.reservations.waiting.get(self._group)
        if self.needs_plan or not (reservation and reservation.nodes and self._candidate):
            return False
        request, whole = self._request, not self._candidate.fixed
        if node not in reservation.nodes and not could_use(self._state, request, [node]):
            return False
        forecast = Forecast(self._state, self._policy, request)
        if node in reservation.nodes:
            if judged := forecast.on_node(node, reservation.footprints[node], whole):
                self._publish(self._by_node | {node: judged[1]})
            else:
                self.needs_plan = True
        elif node.usable:
            self.could_improve |= bool(self._worst) and len(request.allowed) > 1
            for worst in self._worst if self._may_move_to(node, reservation) else ():
                judged = forecast.on_node(node, reservation.footprints[worst], whole)
                if judged and judged[1].is_sooner_than(self._by_node[worst]):
                    if self._swap(worst, node, judged[1]):
                        break
                    self.could_improve = True
        return True

    def is_outdated(self) -> bool:
        """Whether quota no longer allows its nodes, or no longer holds back one that has none."""
        reservation = self._state.reservations.waiting.get(self._group)
        if not (reservation and self._candidate and self._state.accounts.with_quota):
            return False
        forecast = Forecast(self._state, self._policy, self._request)
        if not reservation.nodes:
            return bool(forecast.within_quota())
        return not forecast.allowance(self._candidate).fits(reservation.charge)

    def quota_changed(self) -> None:
        """Judge again a reservation of quota alone."""
        if (
            self._candidate
            and not (self._by_node or self.needs_plan)
            and self._group.status.reservation
        ):
            self.needs_plan = not self._wait_for_quota()

    def was_used(self) -> bool:
        """Whether the group now has bundles on every node that was reserved."""
        return all(node in self._group.nodes for node in self._by_node)

    @property
    def _request(self) -> PendingRequest:
        assert self._group.cache.request
        return self._group.cache.request

    def _wait_for_quota(self) -> bool:
        """If quota denies every option, keep what comes free of it. Returns whether it does."""
        state, group = self._state, self._group
        forecast = Forecast(state, self._policy, self._request)
        if not state.accounts.with_quota or forecast.within_quota():
            return False
        if (wait := forecast.for_quota()) is None:
            return False
        candidate, readiness, over_limit = wait
        old = group.status.reservation
        if not old or old[:2] != (candidate.option_index, {}):
            transitions.reserve(
                state,
                group,
                candidate.option_index,
                {},
                old.progress_time if old else state.clock.now,
            )
        reservation, self._candidate = state.reservations.waiting[group], candidate
        reservation.over_limit, reservation.charge = over_limit, least_charge(candidate)
        self._publish({}, readiness)
        return True

    def _judge(
        self, candidate: Candidate, slots: dict[int, Slot]
    ) -> dict[NodeInfo, Readiness] | None:
        forecast, by_node = Forecast(self._state, self._policy, self._request), {}
        bundles = candidate.option.bundles
        for footprint in footprints([(bundles[index], slot) for index, slot in slots.items()]):
            node = self._state.nodes.get(footprint.node_id)
            if not (node and (judged := forecast.on_node(node, footprint, not candidate.fixed))):
                return None
            by_node[node] = judged[1]
        return by_node

    def _may_move_to(self, node: NodeInfo, reservation: WaitReservation) -> bool:
        """Equals leave each other's nodes alone until those are ready, or one move would set off
        another all down the queue. Behind the front, two teams' groups count as equals too."""
        state, group, outranks = self._state, self._group, self._policy.outranks
        others = [r.group for r in state.reservations.waiting_on(node)]
        if all(outranks(group, o) and (self._at_front or not outranks(o, group)) for o in others):
            return True
        free = state.capacity.node(node.id)
        return any(free.covers(reservation.footprints[worst]) for worst in self._worst)

    def _swap(self, old: NodeInfo, new: NodeInfo, readiness: Readiness) -> bool:
        """Put one node in another's place, if the option's selectors and strategies allow that."""
        candidate, reserved = self._candidate, self._group.status.reservation
        assert candidate and reserved
        moved = {
            index: Slot(new.id, slot.devices)
            for index, slot in reserved.slots.items()
            if slot.node_id == old.id
        }
        slots = reserved.slots | moved
        kept = [slot for slot in candidate.fixed if slot]
        capacity, option = self._state.capacity, candidate.option
        matches = all(capacity.node(new.id).matches(option.bundles[index]) for index in moved)
        matches &= new.model_key == old.model_key or not self._state.accounts.with_quota
        is_intact = all(node.alive for node in self._by_node)
        if not (is_intact and matches and is_laid_out(capacity, option, [*kept, *slots.values()])):
            return False
        by_node = {node: ready for node, ready in self._by_node.items() if node is not old}
        self._move(candidate, slots, by_node | {new: readiness})
        return True

    def _move(
        self, candidate: Candidate, slots: dict[int, Slot], judged: dict[NodeInfo, Readiness]
    ) -> None:
        state, old, self._candidate = self._state, self._group.status.reservation, candidate
        progress_time = old.progress_time if old else state.clock.now
        transitions.reserve(state, self._group, candidate.option_index, slots, progress_time)
        self._publish(judged)

    def _publish(self, by_node: dict[NodeInfo, Readiness], *others: Readiness) -> None:
        state, group = self._state, self._group
        reservation = state.reservations.waiting[group]
        readiness = Readiness.of([*by_node.values(), *others])
        before, reservation.readiness, self._by_node = reservation.readiness, readiness, by_node
        shapes = {
            reservation.footprints[node][1:]: node
            for node in sorted(by_node, key=lambda node: by_node[node][:2])
            if by_node[node].level
        }
        self._worst = list(shapes.values())[-_SHAPES_COMPARED:]
        if (by_node or others) and (self._nearest is None or readiness[:2] < self._nearest):
            if self._nearest is not None:
                transitions.note_progress(state, group)
            self._nearest = readiness[:2]
        if readiness.admits_more_than(before) or readiness.exclusive > before.exclusive:
            state.offer(reservation.nodes)
            if state.accounts.with_quota:
                transitions.note_rebooked(state, group)
        if readiness.ends_by != before.ends_by:
            state.enqueue(group)


def _is_for(reserved: ReservedSlots, candidate: Candidate) -> bool:
    """Whether reserved slots are for just the bundles that a candidate lacks."""
    fixed = candidate.fixed or [None] * len(candidate.option.bundles)
    lacking = {index for index, slot in enumerate(fixed) if slot is None}
    is_alike = lacking == reserved.slots.keys() or not reserved.slots
    return candidate.option_index == reserved.option_index and is_alike
