"""The default policy: one queue, by priority and then by creation."""

import math
from collections.abc import Iterator

from gcs.core.placement import Candidate
from gcs.core.policy import backfill
from gcs.core.policy.interface import SchedulingPolicy
from gcs.core.state.cluster import ClusterState
from gcs.core.state.group import Group, Leaver, PendingRequest, Position, RequestKind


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
        self, request: PendingRequest, candidate: Candidate, delay: float = 0
    ) -> list[Candidate]:
        if not self._state.reservations.waiting:
            return [candidate]
        return backfill.admit(self._state, self, request, candidate, delay)

    def could_evict(self, group: Group, victim: Group) -> bool:
        if not victim.policy.preemptible:
            return False
        if (evictor := victim.cache.evictor) and not self.outranks(group, evictor):
            return False
        return self.outranks(group, victim) or backfill.has_borrowed(self._state, victim, group)

    def may_evict(self, group: Group, victim: Group) -> bool:
        is_safe = self._state.clock.now < self._state.safe_until(victim)
        return not is_safe and self.could_evict(group, victim)

    def may_evict_any(self, group: Group) -> bool:
        if not (priorities := self._state.preemptible):
            return False
        return group.policy.priority > min(priorities) or bool(group.status.reservation)

    def victims(self, group: Group) -> Iterator[Leaver]:
        state = self._state
        for mover in list(state.reservations.moving):
            move = mover.status.move
            if move and move.victims and self.outranks(group, mover):
                yield Leaver(mover, (-math.inf,), 1, claim=True)
        for priority in sorted(p for p in state.preemptible if p < group.policy.priority):
            for _, peers in sorted(state.preemptible.get(priority, {}).items()):
                for victim in reversed(list(peers)):
                    if victim.status.placement and self.may_evict(group, victim):
                        yield self._price(victim)
        if reservation := state.reservations.waiting.get(group):
            nearby = {g: None for node in reservation.nodes for g in state.residents.get(node, ())}
            equals = (g for g in nearby if not self.outranks(group, g) and self.may_evict(group, g))
            yield from sorted(map(self._price, equals), key=lambda leaver: leaver.cost)

    def _price(self, victim: Group) -> Leaver:
        """The least work is the smallest. Then come fewer groups, lower ones, and later ones."""
        assert victim.status.placement
        priority, age = victim.policy.priority, self._state.clock.now - victim.status.placement.time
        cost = (victim.cache.size << 128) + (priority + 2**32 << 64) + int(age * 1000)
        return Leaver(victim, (priority,), cost)
