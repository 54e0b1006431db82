"""Gives groups their turns, a bounded slice at a time.

The core has no clock, so work is counted in estimated microseconds. The same events therefore
always give the same steps.
"""

from collections import deque

from gcs.core.eviction import may_evict
from gcs.core.group import Group, Proposal, Reason
from gcs.core.ledger import Ledger
from gcs.core.lifecycle import Lifecycle
from gcs.core.moves import Moves
from gcs.core.patrol import Patrol
from gcs.core.placement import DEFAULT_BUDGET, Undecided
from gcs.core.queue import Line, Queue
from gcs.core.starvation import Holds
from gcs.core.tasks import Task, while_unchanged
from gcs.core.trial import Trials
from gcs.core.wants import Kind, Want
from gcs.core.withheld import set_aside
from gcs_protos.v1.group_pb2 import Notice

_STEP = 20_000
_SLICE = 3_000
_TURN = 50
_BUNDLE = 10
_REVIEW = 8
_LOSS = 60
_NODES_PER_MICROSECOND = 200

_SLICES_IN_TURN = 8
"""A turn that takes longer than this goes on in the background, and lets later ones pass."""
_BACKLOG_SHARE = 0.25
"""A step ends once this much of it has gone to older groups, so that callers are served sooner."""
_STEPS_OF_BACKLOG = 4
"""After so many such steps in a row, new groups are told that they wait."""
_RETRIES = 4
_GROUPS_PER_SLICE = 100
_OVER = object()

_REASONS: dict[Kind, Reason] = {
    Kind.REPAIR: Notice.OVERDUE_REPAIR,
    Kind.DRAIN: Notice.DRAIN,
    Kind.UPGRADE: Notice.UPGRADE,
}


class Dispatcher:
    """Reviews first, then timers, offers and turns in order, and then work in the background."""

    def __init__(
        self, ledger: Ledger, lifecycle: Lifecycle, moves: Moves, queue: Queue, holds: Holds
    ) -> None:
        self._ledger, self._lifecycle, self._moves = ledger, lifecycle, moves
        self._queue, self._holds = queue, holds
        self.trials = Trials(ledger, holds, queue.overdue)
        self.unanswered: deque[Group] = deque()
        """The new and resumed groups that may still lack their first answer."""
        self._budget = self._spent_on_backlog = self._steps_of_backlog = 0
        self._background: deque[Task[None]] = deque()
        self._parked: dict[Group, bool] = {}
        """The groups whose turn is in the background, and whether each has been woken since."""
        self._renewal: Task[None] | None = None
        """A search that is made again, because others took part of what it had found."""
        self._renewed_turn = 0
        self._assessing = self._put_off = False
        self._patrol = Patrol(ledger, queue, holds, self._background.append)

    def run(self) -> bool:
        """Do one step's work. Returns whether there is more."""
        self._budget, self._spent_on_backlog = _STEP, 0
        busy = self._run_foreground()
        self._answer_if_backlogged()
        if self._queue.doubted and not self._assessing:
            self._assessing = True
            self._background.append(self._assess_doubted())
        # What can wait lets the callers of this step have their replies first, but only once.
        self._put_off = self._ledger.must_sync and not self._put_off
        if not self._put_off:
            self._ledger.tell_more()
            # Until every review is done, capacity that is due to a claim may look free.
            if self._background and not self._ledger.stale:
                task = self._background.popleft()
                if self._continue(task):
                    self._background.append(task)
                busy = self._run_foreground()
        return busy or bool(self._background or self._queue.doubted or self._ledger.untold)

    def _run_foreground(self) -> bool:
        ledger, queue = self._ledger, self._queue
        while self._budget > 0 and not self._is_backlogged():
            self._budget -= _REVIEW
            if ledger.stale:
                group = ledger.stale.popleft()
                if group.stricken and group.placement:
                    cost = _LOSS + len(group.placement.slots) * _BUNDLE
                    self._budget -= cost
                    self._spent_on_backlog += cost
                self._lifecycle.review(group)
            elif ledger.clock.is_due():
                ledger.clock.fire()
            elif self._holds.held and self._holds.drop_served():
                continue
            elif ledger.freed:
                node = ledger.freed.popitem()[0]
                set_aside(ledger.cluster, node)
                queue.offer(node)
            elif queue.agenda and not self._is_barred(queue.agenda[0][0]):
                self._follow_agenda()
            elif self._renewal:
                self._spent_on_backlog += _SLICE
                if not self._continue(self._renewal):
                    self._renewal = None
            else:
                return False
        return True

    def _follow_agenda(self) -> None:
        budget, group = self._budget, self._queue.pop()
        is_backlog = group is None or group.answered
        self._budget -= _TURN + len(self._ledger.nodes) // _NODES_PER_MICROSECOND
        if group and group.want:
            self._give_turn(group, group.want)
        if is_backlog:
            self._spent_on_backlog += budget - self._budget

    def _is_barred(self, turn: float) -> bool:
        """Lower ranks wait for a renewal, or a stream of small groups would spoil every one."""
        return self._renewal is not None and turn >= self._renewed_turn

    def _is_backlogged(self) -> bool:
        return self._spent_on_backlog > _STEP * _BACKLOG_SHARE

    def _answer_if_backlogged(self) -> None:
        """Nobody may jump the queue, so behind a long backlog the true first answer is to wait.

        The first turns of other new groups are no backlog: a large batch gets real answers.
        """
        self._steps_of_backlog = self._steps_of_backlog + 1 if self._is_backlogged() else 0
        unanswered, overdue = self.unanswered, self._steps_of_backlog >= _STEPS_OF_BACKLOG
        while unanswered and (overdue or unanswered[0].answered):
            if not (group := unanswered.popleft()).answered:
                group.answered = True
                self._ledger.save(group)

    def _continue(self, task: Task[None]) -> bool:
        """Run one slice of a task. Returns whether it has more."""
        for _ in task:
            self._budget -= _SLICE
            return True
        return False

    def _give_turn(self, group: Group, want: Want) -> None:
        if group in self._parked:
            self._parked[group] = True
        elif self._queue.is_behind_its_like(group, want):
            self._answer(group, self._queue.line_up(group, want))
        else:
            turn = while_unchanged(group, want, self._take_turn(group, want))
            for _ in range(_SLICES_IN_TURN):
                if not self._continue(turn):
                    return
            self._queue.line_up(group, want)
            self._parked[group] = False
            self._background.append(self._finish_turn(group, want.turn, turn))

    def _finish_turn(self, group: Group, position: int, turn: Task[None]) -> Task[None]:
        while self._is_barred(position) or next(turn, _OVER) is not _OVER:
            yield
        woken, want = self._parked.pop(group), group.want
        # An offer that is still on its way may miss the group, which was just indexed anew.
        if want and want.ready and (woken or self._queue.is_offering(want.turn)):
            self._queue.wake(want.turn)

    def _take_turn(self, group: Group, want: Want) -> Task[None]:
        queue, budget = self._queue, DEFAULT_BUDGET
        if (line := queue.line_of.get(group)) and line.retry_due:
            line.retry_due = False
            line.retries += 1
            budget <<= line.retries
        result = yield from self.trials.propose(group, want, budget)
        if isinstance(result, Proposal):
            if self._apply(group, want, result):
                return
            if self._renewal:
                queue.wake(want.turn)
            else:
                renewal = self._renew(group, want, result, budget)
                self._renewal, self._renewed_turn = while_unchanged(group, want, renewal), want.turn
            return
        line = queue.line_up(group, want)
        if isinstance(result, Undecided):
            self._retry_later(line)
        if not line.witness:
            yield from self._assess(line)
        self._answer(group, line)

    def _renew(self, group: Group, want: Want, spoiled: Proposal, budget: int) -> Task[None]:
        proposal = yield from self.trials.renew(group, want, spoiled, budget)
        if not (proposal and self._apply(group, want, proposal)):
            self._queue.wake(want.turn)

    def _apply(self, group: Group, want: Want, proposal: Proposal) -> bool:
        """Act on a proposal, unless the cluster has changed during a pause in its search."""
        self._budget -= _BUNDLE * len(proposal.slots)
        gives_up_nothing = group.placement is None or (
            want.kind is Kind.REPAIR and group.stays_in_place(proposal)
        )
        if gives_up_nothing and not proposal.victims:
            self._moves.cancel(group)
            applied = self._ledger.assign(group, proposal)
        else:
            reason = Notice.EVICTION if gives_up_nothing else _REASONS[want.kind]
            applied = all(
                may_evict(want.turn, victim) or victim in self._queue.overdue
                for victim in proposal.victims
            ) and self._moves.plan(group, reason, proposal)
        if not applied:
            return False
        group.answered = True
        if self._queue.turns[0] < want.turn:
            self._patrol.note_overtaking()
            # A search that is under way does not know of this possible victim.
            self._parked.update({g: True for g in self._parked if may_evict(g.rank, group)})
        # If the attempt were undone before the next review, the want would look unchanged there.
        self._queue.update(group, None)
        return True

    def _answer(self, group: Group, line: Line) -> None:
        if not group.answered or group.infeasible != line.infeasible:
            group.answered, group.infeasible = True, line.infeasible
            self._ledger.save(group)

    def _retry_later(self, line: Line) -> None:
        clock = self._ledger.clock
        if line.retries < _RETRIES and line not in clock:
            delay = self._ledger.settings.search_retry * 2**line.retries
            clock.set(line, clock.now + delay, self._retry)

    def _retry(self, line: Line) -> None:
        line.retry_due = True
        self._queue.wake(line.turns[0])

    def _assess(self, line: Line) -> Task[None]:
        """Work out whether a line is infeasible."""
        options = self._queue.groups[line.turns[0]].requirements.options
        changes = self._queue.node_changes
        witness = yield from self.trials.witness(options)
        if not line.turns:
            return
        if self._queue.conclude(line, witness):
            self._background.append(self._mark(line))
            if witness:
                # It was left out of every offer while it was infeasible.
                self._queue.wake(line.turns[0])
        if changes != self._queue.node_changes and (not witness or None in witness):
            self._queue.doubted[line] = None

    def _assess_doubted(self) -> Task[None]:
        assessed = 0
        while self._queue.doubted:
            yield from self._assess(self._queue.doubted.popitem()[0])
            assessed += 1
            if assessed % _GROUPS_PER_SLICE == 0:
                yield
        self._assessing = False

    def _mark(self, line: Line) -> Task[None]:
        """Copy a line's `infeasible` to the records of its groups."""
        for number, turn in enumerate(list(line.turns), 1):
            if (group := self._queue.groups.get(turn)) and self._queue.line_of.get(group) is line:
                self._answer(group, line)
                self._budget -= _TURN // 2
            if number % _GROUPS_PER_SLICE == 0:
                yield
