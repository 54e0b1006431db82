"""Runs scheduling attempts, so that a long one neither holds up the rest nor loses to them."""

import math

from gcs.core.placement import DEFAULT_BUDGET
from gcs.core.policy.interface import SchedulingPolicy
from gcs.core.queue.classes import EquivalenceClass
from gcs.core.queue.queue import SchedulingQueue
from gcs.core.slicing import UNFINISHED, Budget, Runner, Sliced, run_while
from gcs.core.state.cluster import ClusterState
from gcs.core.state.group import Group, PendingRequest, Position

_FOREGROUND_SLICES = 8
"""An attempt that takes longer than this goes on in the background, and lets later ones pass."""
_RETRIES = 4


class Attempts:
    """The attempts that are in flight, and those that are to be made again."""

    def __init__(
        self,
        state: ClusterState,
        policy: SchedulingPolicy,
        queue: SchedulingQueue,
        background: Runner,
    ) -> None:
        self._state, self._policy, self._queue = state, policy, queue
        self._background = background
        self._in_flight: dict[Group, bool] = {}
        """The groups whose attempt is in the background, and whether each needs another."""
        self.repeated = Runner()
        """At most one search that is made again, since others took part of what it had found."""
        self._repeated_at = Position("", ())

    def run(self, request: PendingRequest, attempt: Sliced[None]) -> int:
        """Make an attempt, unless the group's last is in flight. Returns the steps that it took."""
        group, budget = request.group, Budget()
        if group in self._in_flight:
            self._in_flight[group] = True
        elif budget.run(attempt, _FOREGROUND_SLICES) is UNFINISHED:
            self._queue.park(request)
            self._in_flight[group] = False
            self._background.append(self._finish(request, run_while(request.is_current, attempt)))
        return budget.spent

    def repeat(self, request: PendingRequest, attempt: Sliced[None]) -> None:
        """Search again while later requests wait, or a stream of them would spoil every search."""
        if self.repeated:
            self._queue.active.add(request)
        else:
            self._repeated_at = request.position
            self.repeated.append(run_while(request.is_current, attempt))

    def must_wait(self, position: Position) -> bool:
        """Whether a position is behind the search that is being repeated."""
        return bool(self.repeated) and not self._policy.precedes(position, self._repeated_at)

    def note_placed(self, placed: Group) -> None:
        """The attempts in flight began before this group was there to be evicted."""
        for group in self._in_flight:
            self._in_flight[group] |= self._policy.may_evict(group, placed)

    def note_failed(self, request: PendingRequest) -> None:
        """A failure indexes a request anew, where a scan that is under way may not look."""
        if request.group in self._in_flight:
            is_offered = self._queue.unschedulable.is_being_offered(request.position)
            self._in_flight[request.group] |= is_offered

    def search_steps(self, request: PendingRequest) -> int:
        """How long the next attempt may search: twice as long with each retry."""
        waiting = self._queue.class_of.get(request.group)
        if not (waiting and waiting.retry_due):
            return DEFAULT_BUDGET
        waiting.retry_due = False
        waiting.retries += 1
        return DEFAULT_BUDGET << waiting.retries

    def retry_later(self, waiting: EquivalenceClass) -> None:
        """Have a class whose search was undecided attempted again, a few times at most."""
        clock = self._state.clock
        if waiting.retries < _RETRIES and clock.due(waiting) == math.inf:
            delay = self._state.settings.search_retry * 2**waiting.retries
            clock.set(waiting, clock.now + delay, self._retry)

    def _retry(self, waiting: EquivalenceClass) -> None:
        waiting.retry_due = True
        self._queue.active.add(waiting.requests[0])

    def _finish(self, attempted: PendingRequest, work: Sliced[None]) -> Sliced[None]:
        while self.must_wait(attempted.position) or Budget().run(work, slices=1) is UNFINISHED:
            yield
        again, request = self._in_flight.pop(attempted.group), attempted.group.cache.request
        if again and request and request.ready:
            self._queue.active.add(request)
