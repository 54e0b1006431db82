"""Reserves nodes for a waiting group that keeps being overtaken.

A group is starving if it would fit but for later groups that were placed while it waited. One that
is kept out by anything else gains nothing from a reservation, and so blocks nobody. These
reservations are not stored: after a restart they form again.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from gcs.core.policy.interface import SchedulingPolicy
from gcs.core.policy.preemption import fewest_leavers
from gcs.core.policy.priority import resources_of
from gcs.core.queue.queue import SchedulingQueue
from gcs.core.slicing import Runner, Sliced, run_while
from gcs.core.state.candidates import candidates_of
from gcs.core.state.cluster import ClusterState
from gcs.core.state.group import Group, PendingRequest, Position, RequestKind
from gcs.core.state.reservations import Purpose, Reservation

_RESERVATIONS = 16
_GROUPS_PER_ROUND = 16
_OVERTAKERS = 20_000
_REST = 0.03
"""Seconds of rest for each slice of a round, so that rounds take a tenth of the time at most."""


@dataclass
class _Progress:
    epoch: int
    blockers: list[Group]
    """The overtakers that have yet to leave."""
    time: float


class Starvation:
    """Looks for starving groups now and then, for as long as groups are being overtaken."""

    def __init__(
        self,
        state: ClusterState,
        policy: SchedulingPolicy,
        queue: SchedulingQueue,
        background: Runner,
    ) -> None:
        self._state, self._policy, self._queue = state, policy, queue
        self._background = background
        self._progress: dict[Group, _Progress] = {}
        self._given_up: dict[Group, float] = {}
        self._round_due = self._overtaken = False
        self._last_visited: Position | None = None

    def note_overtaking(self) -> None:
        """A group was placed while an earlier one waits."""
        self._overtaken = True
        self._schedule_round(0)

    def reconcile(self, group: Group) -> None:
        """End a group's reservation if it no longer waits as it did."""
        progress = self._progress.get(group)
        if progress and (progress.epoch != group.status.epoch or not _may_starve(group)):
            self._drop(group)

    def _schedule_round(self, rest: float) -> None:
        if not self._round_due:
            self._round_due = True
            clock = self._state.clock
            when = clock.now + max(rest, _REST, self._state.settings.starvation_after / 4)
            clock.set(self, when, lambda _: self._background.append(self._round()))

    def _round(self) -> Sliced[None]:
        """Visit the front of the queue, and a stretch of it that moves on each time."""
        state, self._overtaken = self._state, False
        front = self._queue.unschedulable.feasible(None, _GROUPS_PER_ROUND)
        visited = filter(None, [self._last_visited, *(request.position for request in front)])
        stretch = self._queue.unschedulable.feasible(max(visited, default=None), _GROUPS_PER_ROUND)
        self._last_visited = stretch[-1].position if len(stretch) == _GROUPS_PER_ROUND else None
        self._check_progress()
        too_early, slices = False, 0
        for group in [request.group for request in front + stretch]:
            request = group.cache.request
            if not (request and _may_starve(group)) or group in self._progress:
                continue
            if len(self._progress) >= _RESERVATIONS:
                break
            since = max(group.status.waiting_since, self._given_up.get(group, 0))
            if state.clock.now < since + state.settings.starvation_after:
                too_early = True
            elif any(self._overtakers(request, max(since, group.cache.starvation_checked))):
                group.cache.starvation_checked = state.clock.now
                for _ in run_while(request.is_current, self._reserve(request, since)):
                    slices += 1
                    yield
        self._round_due = False
        if self._overtaken or too_early or self._progress:
            self._schedule_round(slices * _REST)

    def _overtakers(self, request: PendingRequest, since: float) -> Iterator[Group]:
        """Latest first: in a stream of short groups, the old ones are those that will not leave."""
        for other in islice(reversed(self._state.placed), _OVERTAKERS):
            if not other.status.placement or other.status.placement.time < since:
                return
            if self._policy.precedes(request.position, self._policy.position(other)):
                yield other

    def _reserve(self, request: PendingRequest, since: float) -> Sliced[None]:
        state, group = self._state, request.group
        overtakers = dict.fromkeys(self._overtakers(request, since))
        for candidate in candidates_of(state, request):
            admitted = self._policy.admit(request, candidate)
            found = yield from fewest_leavers(
                state, group, admitted, overtakers, overtakers.__contains__
            )
            if found and found.victims:
                group.cache.starvation_checked = 0
                node_ids = [slot.node_id for slot in found.slots.values()]
                nodes = dict.fromkeys(filter(None, map(state.nodes.get, node_ids)))
                closed = resources_of(candidate.option)
                state.reservations.add(Reservation(group, Purpose.STARVATION, nodes, closed=closed))
                progress = _Progress(group.status.epoch, list(found.victims), state.clock.now)
                self._progress[group] = progress
                break
        yield

    def _check_progress(self) -> None:
        state, now = self._state, self._state.clock.now
        self._given_up = {g: time for g, time in self._given_up.items() if g.cache.request}
        for group, progress in list(self._progress.items()):
            nodes = state.reservations.starving[group].nodes
            blockers = [b for b in progress.blockers if any(node in nodes for node in b.nodes)]
            if len(blockers) < len(progress.blockers):
                progress.blockers, progress.time = blockers, now
            if not blockers or not all(node.usable for node in nodes):
                self._drop(group)
            elif now >= progress.time + state.settings.hold_timeout:
                self._drop(group)
                self._given_up[group] = now

    def _drop(self, group: Group) -> None:
        del self._progress[group]
        if group in self._state.reservations.starving:
            self._state.offer(self._state.reservations.drop(group))


def _may_starve(group: Group) -> bool:
    request = group.cache.request
    return request is not None and request.kind is not RequestKind.UPGRADE and not request.moving
