"""The policy within one team: one queue, by priority and then by creation."""

import heapq
import math
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain

from gcs.core.placement import Candidate
from gcs.core.policy import backfill
from gcs.core.policy.interface import Eviction, SchedulingPolicy
from gcs.core.state.cluster import ClusterState
from gcs.core.state.group import Group, Leaver, PendingRequest, Position, Proposal, RequestKind
from gcs.core.state.placement import LoanId
from gcs.core.state.preemptibles import Preemptibles

_TEAMMATE = 1


class PriorityPolicy(SchedulingPolicy):
    """Higher priorities go first, and may evict preemptible groups of lower ones."""

    def __init__(self, state: ClusterState) -> None:
        self._state = state

    def position(self, group: Group, kind: RequestKind = RequestKind.NEW) -> Position:
        is_upgrade = kind is RequestKind.UPGRADE
        return Position("", (-group.policy.priority, is_upgrade, group.spec.sequence))

    def sort_key(self, position: Position) -> tuple[float, ...]:
        return position.order

    def outranks(self, group: Group, other: Group) -> bool:
        return group.policy.priority > other.policy.priority

    def admit(
        self, request: PendingRequest, candidate: Candidate, *, evicting: bool = False
    ) -> list[Candidate]:
        if not self._state.reservations.waiting:
            return [candidate]
        delay = self._state.settings.max_grace_period * evicting
        binds = backfill.outlasted(self._state, self, request, delay)
        return backfill.around(request, candidate, binds, evicting)

    def loans(self, request: PendingRequest, proposal: Proposal) -> tuple[LoanId, ...]:
        return tuple(g.loan_id for g in backfill.lenders(self._state, self, request, proposal))

    def may_evict_eventually(self, group: Group, victim: Group) -> bool:
        if not victim.policy.preemptible or group.must_spare(victim):
            return False
        if (evictor := victim.cache.evictor) and not self._overrules(group, evictor):
            return False
        return self.outranks(group, victim) or backfill.has_borrowed(self._state, victim, group)

    def may_evict(self, group: Group, victim: Group) -> bool:
        is_safe = self._state.clock.now < self._state.safe_until(victim)
        return not is_safe and self.may_evict_eventually(group, victim)

    def may_evict_any(self, group: Group) -> bool:
        state, priority = self._state, group.policy.priority
        if state.evictors and min(state.evictors) < priority:
            return True
        if group.status.reservation:
            return bool(state.accounts.preemptibles.by_priority)
        return self._preemptibles(group).has_any_below(priority)

    def highest_victim(self, group: Group) -> float:
        if not group.status.reservation:
            return group.policy.priority - 1
        # It may evict those who have borrowed from it, and any of them that others are evicting.
        return math.inf if self._state.evictors else group.policy.priority

    def evictions(self, request: PendingRequest, candidates: list[Candidate]) -> Iterator[Eviction]:
        admitted = [form for c in candidates for form in self.admit(request, c, evicting=True)]
        yield Eviction(admitted, partial(self.victims, request.group))

    def victims(self, group: Group) -> Iterator[Leaver]:
        """The claims of lower priorities, then their groups, then those who have borrowed."""
        state, priority, preemptibles = (
            self._state,
            group.policy.priority,
            self._preemptibles(group),
        )
        lower = [g for p, movers in state.evictors.items() if p < priority for g in movers]
        overruled = [
            (g, move) for g in lower if self._overrules(group, g) and (move := g.status.move)
        ]
        yield from (Leaver(g, (-math.inf,), 1, claim=True) for g, move in overruled if move.victims)
        others = {victim: None for _, move in overruled for victim in move.victims}
        if reservation := state.reservations.waiting.get(group):
            nearby = (g for node in reservation.nodes for g in state.residents.get(node, ()))
            others |= {g: None for g in nearby if g.policy.priority == priority}

        def priced(groups: Iterable[Group]) -> Iterator[Leaver]:
            for victim in groups:
                is_placed = victim.status.placement and self._are_teammates(group, victim)
                if is_placed and self.may_evict(group, victim):
                    theirs = victim.policy.priority
                    yield price(state, victim, (_TEAMMATE, theirs), theirs)

        levels = sorted(p for p in preemptibles.by_priority if p < priority)
        listed = priced(chain.from_iterable(map(preemptibles.at, levels)))
        yield from heapq.merge(listed, sorted(priced(others), key=Leaver.order), key=Leaver.order)

    def _overrules(self, group: Group, evictor: Group) -> bool:
        is_higher = self._are_teammates(group, evictor) and self.outranks(group, evictor)
        return is_higher and not group.must_spare(evictor)

    def _are_teammates(self, group: Group, other: Group) -> bool:
        return True

    def _preemptibles(self, group: Group) -> Preemptibles:
        return self._state.accounts.preemptibles


def price(state: ClusterState, victim: Group, level: tuple[int, int], priority: int = 0) -> Leaver:
    """The least work is the smallest. Then come fewer gangs, fewer groups, lower and later ones.

    A gang needs several nodes at once, so it takes longer to start again than its parts would.
    """
    assert victim.status.placement
    size, age = victim.cache.booking.work, state.clock.now - victim.status.placement.time
    work = (size << 128) + ((len(victim.nodes) > 1) << 112)
    return Leaver(victim, level, work + (priority + 2**32 << 64) + int(age * 1000))
