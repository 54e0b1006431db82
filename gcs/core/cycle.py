"""The scheduling cycle.

1. Reconcile the groups that changed, and offer freed capacity and quota to those that wait.
2. Pick the next request, in the policy's order.
3. Admit and place each of its options in turn. The first that fits wins.
4. Failing that, choose victims.
5. Commit the placement. With none, park the request, and reserve capacity if it has waited long.
"""

from gcs.core.lifecycle.commit import commit
from gcs.core.lifecycle.reconciler import Reconciler
from gcs.core.placement import Candidate, Found, NoFit, Outcome, Undecided
from gcs.core.policy.hints import hinted
from gcs.core.policy.interface import SchedulingPolicy
from gcs.core.policy.preemption import preempt
from gcs.core.queue.attempts import Attempts
from gcs.core.queue.feasibility import Feasibility
from gcs.core.queue.pacing import Pacing
from gcs.core.queue.queue import SchedulingQueue
from gcs.core.queue.reserver import Reserver
from gcs.core.slicing import SEARCH_STEPS, SLICE, Budget, Runner, Sliced
from gcs.core.state import transitions
from gcs.core.state.candidates import candidates_to_try, doubted_nodes
from gcs.core.state.cluster import ClusterState
from gcs.core.state.group import PendingRequest, Proposal
from gcs.core.views.verdicts import passed_over


class Cycle:
    """Gives pending requests their attempts, one bounded round at a time."""

    def __init__(self, state: ClusterState, policy: SchedulingPolicy) -> None:
        self._state, self._policy = state, policy
        self._background, self._pacing = Runner(), Pacing(state)
        self.queue = SchedulingQueue(state, policy)
        self.feasibility = Feasibility(state, self.queue, self._background)
        self._attempts = Attempts(state, policy, self.queue, self._background)
        self._reserver = Reserver(state, policy, self.queue)
        self.reconciler = Reconciler(state, policy, self.queue, self._reserver)

    def run_round(self) -> bool:
        """Do one round's work, and say whether there is more."""
        state = self._state
        self._pacing.begin_round()
        if state.accounts.is_outdated and state.accounts.with_quota:
            state.accounts.share_out(state.clock.now)
            state.rebooked[None] = True
        self._pacing.let_batches_in()
        self._reserver.follow_shares()
        self.queue.active.reorder()
        busy = self._run()
        self._pacing.answer_if_backlogged()
        if not self._pacing.defers_background():
            state.unsent.run_slice()
            # Until every group is reconciled, capacity that is due to a move may look free.
            if self._background and not state.dirty:
                self._background.run_slice()
                busy = self._run()
        return busy or bool(self._background or state.unsent or state.arriving)

    def _run(self) -> bool:
        state, active, attempts = self._state, self.queue.active, self._attempts
        while self._pacing.has_time():
            # 1. Reconcile what changed.
            if state.dirty:
                if (group := next(iter(state.dirty))).cache.lost_node:
                    self._pacing.charge_loss(group)
                self.reconciler.reconcile(group)
            elif state.clock.is_due():
                state.clock.fire()
            elif state.freed:
                state.reservations.refresh_external(node := state.freed.popitem()[0])
                self._pacing.charge_reservations(self._reserver.node_changed(node))
                self.queue.unschedulable.offer(node)
            elif state.rebooked:
                account, made_room = state.rebooked.popitem()
                self._reserver.quota_changed(account)
                self.queue.unschedulable.gates.offer(account, made_room)
            elif active.advance_scan():
                self._pacing.charge_scan()
            # 2. Pick the next request.
            elif request := active.pop(unless=attempts.must_wait):
                backlog = request.group.cache.answered
                self._pacing.charge_attempt(attempts.run(request, self._attempt(request)), backlog)
            elif attempts.repeated:
                self._pacing.charge_backlog(SLICE)
                attempts.repeated.run_slice()
            else:
                return False
        return True

    def _attempt(self, request: PendingRequest) -> Sliced[None]:
        if self.queue.is_behind_its_like(request):
            transitions.answer(self._state, request.group, self.queue.park(request).infeasible)
            return
        is_first = request.group not in self.queue.class_of
        steps = self._attempts.search_steps(request)
        outcome = yield from self.propose(request, steps)
        if isinstance(outcome, Proposal):
            if not self._commit(request, outcome):
                self._attempts.repeat(request, self._repeat(request, outcome, steps))
            return
        waiting = self.queue.park(request)
        self._attempts.note_failed(request)
        if isinstance(outcome, Undecided):
            self._attempts.retry_later(waiting)
        yield from self.feasibility.check(waiting)
        transitions.answer(self._state, request.group, waiting.infeasible)
        yield from self._reserver.reserve(request, is_first)

    def propose(self, request: PendingRequest, steps: int) -> Sliced[Proposal | NoFit | Undecided]:
        """Find the first placement that a request can have. This changes nothing."""
        state, policy = self._state, self._policy
        candidates = candidates_to_try(state, request)
        proposal, undecided = yield from self._place(request, candidates, steps)
        # 4. Choose victims.
        if proposal is None:
            evicting = yield from preempt(state, policy, request, candidates, self.queue.overdue)
            if not isinstance(evicting, Proposal):
                return Undecided() if undecided else evicting
            proposal = evicting
        if proposal.option_index:
            reasons = yield from passed_over(
                state, policy, request, proposal.option_index, undecided
            )
            proposal = proposal._replace(passed_over=reasons)
        return proposal

    def _place(
        self, request: PendingRequest, candidates: list[Candidate], steps: int
    ) -> Sliced[tuple[Proposal | None, list[int]]]:
        """3. The first candidate that fits free capacity, and the options that were undecided."""
        state, undecided, budget = self._state, list[int](), Budget()
        doubted = doubted_nodes(state, request.group)
        for candidate in candidates:
            for admitted in self._policy.admit(request, candidate):
                outcome: Outcome | None = hinted(state, request.group, admitted)
                if doubted and not outcome:
                    wary = admitted._replace(excluded=doubted)
                    outcome = yield from wary.search(state.capacity, budget=steps)
                if not isinstance(outcome, Found):
                    outcome = yield from admitted.search(state.capacity, budget=steps)
                if isinstance(outcome, Found):
                    return Proposal(candidate.option_index, candidate.new_slots(outcome)), undecided
                if isinstance(outcome, Undecided):
                    undecided.append(candidate.option_index)
            if budget.spend(SEARCH_STEPS):
                yield
        return None, undecided

    def _commit(self, request: PendingRequest, proposal: Proposal) -> bool:
        """5. Act on a proposal, unless the cluster has changed during a pause in its search."""
        self._pacing.charge_commit(proposal)
        if not commit(self._state, self._policy, request, proposal):
            return False
        # Were this undone before it is reconciled, the request would look unchanged there.
        self.queue.update(request.group, None)
        if self.queue.has_any_before(request.position):
            self._reserver.note_overtaking()
            self._attempts.note_placed(request.group)
        return True

    def _repeat(self, request: PendingRequest, spoiled: Proposal, steps: int) -> Sliced[None]:
        """Find the like of a placement that can no longer be had: its option, at no higher cost."""
        state, like = self._state, (spoiled.option_index, request.group.stays_in_place(spoiled))
        candidates = candidates_to_try(state, request)
        alike = [other for other in candidates if (other.option_index, any(other.fixed)) == like]
        proposal, _ = yield from self._place(request, alike, steps)
        if proposal is None and spoiled.victims:
            evicting = yield from preempt(state, self._policy, request, alike, self.queue.overdue)
            proposal = evicting if isinstance(evicting, Proposal) else None
        proposal = proposal and proposal._replace(passed_over=spoiled.passed_over)
        if not (proposal and self._commit(request, proposal)):
            self.queue.active.add(request)
