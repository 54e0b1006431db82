"""How much one round of the cycle does, and when a new group is told to wait instead."""

from gcs.core.state import transitions
from gcs.core.state.cluster import ClusterState
from gcs.core.state.group import Group, Proposal

_EVENT_STEPS = 3
_GROUP_STEPS = 20
_BUNDLE_STEPS = 3
_RESERVATION_STEPS = 4
_NODES_PER_STEP = 600

_ROUND = 6_700
_BACKLOG_SHARE = 0.25
"""A round ends once this much of it has gone to older groups, so that callers are served sooner."""
_ROUNDS_OF_BACKLOG = 4
"""After so many such rounds in a row, new groups are told that they wait."""


class Pacing:
    """Counts the work of one round, in the steps of `slicing`, and the part that is backlog."""

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._spent = self._backlog = self._backlogged_rounds = 0
        self._deferred = False
        self._before_next_part = 0
        """How many of the unanswered groups came no later than a large batch's latest part."""

    def begin_round(self) -> None:
        """Start with a full budget."""
        self._spent = self._backlog = 0

    def let_batches_in(self) -> None:
        """Large batches take turns with other new groups, and add about as many as those did."""
        state, per_slice = self._state, transitions.ARRIVALS_PER_SLICE
        if state.arriving and self._before_next_part < per_slice:
            for _ in range(1 + len(state.unanswered) // per_slice):
                state.arriving.run_slice()
            self._before_next_part = len(state.unanswered)

    def has_time(self) -> bool:
        """Whether the round may do more. Each piece of work costs a little for being looked up."""
        self._spent += _EVENT_STEPS
        return self._spent <= _ROUND and self._backlog <= _ROUND * _BACKLOG_SHARE

    def charge_backlog(self, steps: int) -> None:
        """Count some work for groups that have had their first answer."""
        self._spent += steps
        self._backlog += steps

    def charge_loss(self, group: Group) -> None:
        """Count the reconciliation of a group that has lost a node."""
        self.charge_backlog(_GROUP_STEPS + _BUNDLE_STEPS * len(group.held()))

    def charge_scan(self) -> None:
        """Count a look for the next request that some freed room may help."""
        self.charge_backlog(self._lookup_steps())

    def charge_attempt(self, searched: int, backlog: bool) -> None:
        """Count an attempt, and the steps of any whole slices that it took."""
        kept_off = _RESERVATION_STEPS * len(self._state.reservations.waiting)
        self._spent += (steps := self._lookup_steps() + kept_off + searched)
        self._backlog += steps * backlog

    def charge_reservations(self, count: int) -> None:
        """Count the reservations that a node concerned, and a little for all that it was shown."""
        self.charge_backlog(_GROUP_STEPS * count + len(self._state.reservations.waiting))

    def charge_commit(self, proposal: Proposal) -> None:
        """Count the bundles of a placement."""
        self._spent += _BUNDLE_STEPS * len(proposal.slots)

    def answer_if_backlogged(self) -> None:
        """Nobody may jump the queue, so behind a long backlog the true first answer is to wait.

        The first attempts of other new groups are no backlog: a large batch gets real answers.
        """
        backlogged = self._backlog > _ROUND * _BACKLOG_SHARE
        self._backlogged_rounds = self._backlogged_rounds + 1 if backlogged else 0
        unanswered, overdue = self._state.unanswered, self._backlogged_rounds >= _ROUNDS_OF_BACKLOG
        while unanswered and (overdue or unanswered[0].cache.answered):
            self._before_next_part -= 1
            if not (group := unanswered.popleft()).cache.answered:
                transitions.answer(self._state, group, group.status.infeasible)

    def defers_background(self) -> bool:
        """Work that can wait lets this round's callers have their replies first, but only once."""
        self._deferred = self._state.changes.must_sync and not self._deferred
        return self._deferred

    def _lookup_steps(self) -> int:
        return _GROUP_STEPS + len(self._state.nodes) // _NODES_PER_STEP
