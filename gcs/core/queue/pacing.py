"""How much one step of the scheduler does, and when a new group is told to wait instead."""

from gcs.core.slicing import Budget
from gcs.core.state import transitions
from gcs.core.state.cluster import ClusterState
from gcs.core.state.group import Group, PendingRequest

EVENT_STEPS = 3
"""What a timer, an offer or an ordinary reconciliation costs."""
_GROUP_STEPS = 20
_BUNDLE_STEPS = 3
_NODES_PER_STEP = 600

_STEP = 6_700
_BACKLOG_SHARE = 0.25
"""A step ends once this much of it has gone to older groups, so that callers are served sooner."""
_STEPS_OF_BACKLOG = 4
"""After so many such steps in a row, new groups are told that they wait."""


def reconcile_steps(group: Group) -> int:
    """What it will cost to reconcile a group."""
    return (
        _GROUP_STEPS + _BUNDLE_STEPS * len(group.held()) if group.cache.lost_node else EVENT_STEPS
    )


def attempt_steps(state: ClusterState, request: PendingRequest | None = None) -> int:
    """What an attempt or a scan has cost, besides any whole slices of searching."""
    placement = request.group.status.placement if request and not request.is_current() else None
    bundles = len(placement.slots) if placement else 0
    return _GROUP_STEPS + _BUNDLE_STEPS * bundles + len(state.nodes) // _NODES_PER_STEP


class Pacing:
    """Counts a step's work, and the part of it that no caller is waiting for."""

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._work = self._backlog = Budget()
        self._backlogged_steps = 0
        self._deferred = False

    def begin_step(self) -> None:
        """Start with a full budget."""
        self._work, self._backlog = Budget(_STEP), Budget(_STEP * _BACKLOG_SHARE)

    @property
    def has_time(self) -> bool:
        """Whether the step may do more."""
        return not (self._work.exhausted or self._backlog.exhausted)

    def spend(self, steps: int, *, backlog: bool = False) -> None:
        """Count some work."""
        self._work.spend(steps)
        if backlog:
            self._backlog.spend(steps)

    def answer_if_backlogged(self) -> None:
        """Nobody may jump the queue, so behind a long backlog the true first answer is to wait.

        The first attempts of other new groups are no backlog: a large batch gets real answers.
        """
        self._backlogged_steps = self._backlogged_steps + 1 if self._backlog.exhausted else 0
        unanswered, overdue = self._state.unanswered, self._backlogged_steps >= _STEPS_OF_BACKLOG
        while unanswered and (overdue or unanswered[0].cache.answered):
            group = unanswered.popleft()
            transitions.answer(self._state, group, group.status.infeasible)

    def defers_background(self) -> bool:
        """Work that can wait lets this step's callers have their replies first, but only once."""
        self._deferred = self._state.changes.must_sync and not self._deferred
        return self._deferred
