"""Every pending request, in order.

A request is active when it is new. If its attempt fails it joins the class of those that ask for
the same, and is unschedulable until something happens that could help the first of them.
"""

from bisect import bisect_left, insort
from collections.abc import Hashable, Iterator
from heapq import merge
from itertools import chain
from typing import Any

from gcs.core.policy.interface import SchedulingPolicy
from gcs.core.queue.active import ActiveQueue
from gcs.core.queue.classes import ClassesByNode, EquivalenceClass, class_key
from gcs.core.queue.index import position_of
from gcs.core.queue.unschedulable import Unschedulable
from gcs.core.state.cluster import ClusterState
from gcs.core.state.group import Group, PendingRequest, Position


class SchedulingQueue:
    """The pending requests, and the classes of those that have been attempted."""

    def __init__(self, state: ClusterState, policy: SchedulingPolicy) -> None:
        self._state, self._policy = state, policy
        self.active = ActiveQueue(policy)
        self.unschedulable = Unschedulable(state, policy, self.active)
        self.overdue: dict[Group, None] = {}
        """The groups whose repair has run out of time."""
        self.class_of: dict[Group, EquivalenceClass] = {}
        self.proofs = ClassesByNode()
        """For a class that is known to be feasible, nodes that would hold it if they were empty."""
        self._pending: dict[str, list[PendingRequest]] = {}
        self._classes: dict[Hashable, EquivalenceClass] = {}

    def __iter__(self) -> Iterator[PendingRequest]:
        return merge(*self._pending.values(), key=self._sort_key)

    def unordered(self) -> Iterator[PendingRequest]:
        """Every request, without asking the policy."""
        return chain.from_iterable(self._pending.values())

    def count_before(self, position: Position) -> int:
        """How many requests go before a position in its own queue."""
        return bisect_left(self._pending.get(position.queue, ()), position, key=position_of)

    def place_of(self, request: PendingRequest) -> int:
        """How many requests of all queues would be attempted before one, as things stand."""
        if self._pending.keys() <= {request.position.queue}:
            return self.count_before(request.position)
        queues, name = self._pending, request.position.queue
        own = [*queues.get(name, [])[: self.count_before(request.position)], request]
        merged = merge(*(queues | {name: own}).values(), key=self._sort_key)
        return next(place for place, other in enumerate(merged) if other is request)

    def has_any_before(self, position: Position) -> bool:
        """False only if no request goes before a position."""
        for name, queue in self._pending.items():
            if name != position.queue or queue[0].position < position:
                return True
        return False

    def update(self, group: Group, request: PendingRequest | None) -> None:
        """Replace what a group asks for."""
        if old := group.cache.request:
            self._remove(old)
        group.cache.request, group.cache.encoded_demand = request, None
        self._state.unstored_changes += 1
        if request:
            insort(self._pending.setdefault(request.position.queue, []), request, key=position_of)
            if request.ready:
                self.active.add(request)
            if request.overdue:
                self.overdue[group] = None
                self._state.offer(group.nodes)

    def is_behind_its_like(self, request: PendingRequest) -> bool:
        """Whether an earlier request for the same has been attempted, in vain."""
        waiting = self._classes.get(class_key(self._state, request)) if self._classes else None
        return waiting is not None and waiting.requests[0].position < request.position

    def park(self, request: PendingRequest) -> EquivalenceClass:
        """Make a request unschedulable, until a change could give it what it lacks now."""
        group = request.group
        if (waiting := self.class_of.get(group)) is None:
            if (waiting := self._classes.get(key := class_key(self._state, request))) is None:
                waiting = self._classes[key] = EquivalenceClass(key, group.status.infeasible)
            self.class_of[group] = waiting
            insort(waiting.requests, request, key=position_of)
        if waiting.requests[0] is request:
            self.unschedulable.reindex(waiting)
        return waiting

    def _remove(self, request: PendingRequest) -> None:
        group, position = request.group, request.position
        queue = self._pending[position.queue]
        del queue[bisect_left(queue, position, key=position_of)]
        if not queue:
            del self._pending[position.queue]
        self.active.discard(group)
        self.overdue.pop(group, None)
        if (waiting := self.class_of.pop(group, None)) is None:
            return
        del waiting.requests[at := bisect_left(waiting.requests, position, key=position_of)]
        if at == 0:
            self.unschedulable.reindex(waiting)
        if not waiting.requests:
            del self._classes[waiting.key]
            self.proofs.link(waiting, ())
            self._state.clock.cancel(waiting)
        elif at == 0:
            self.active.add(waiting.requests[0])

    def _sort_key(self, request: PendingRequest) -> tuple[Any, ...]:
        return self._policy.sort_key(request.position)
