"""Says where a group stands, with the same searches that would place it."""

from itertools import islice

from gcs.core.placement import (
    Candidate,
    Diagnosis,
    Found,
    NoFit,
    Outcome,
    Search,
    Undecided,
    diagnose,
)
from gcs.core.policy.interface import SchedulingPolicy
from gcs.core.policy.preemption import preempt
from gcs.core.policy.priority import resources_of
from gcs.core.queue.queue import SchedulingQueue
from gcs.core.queue.requests import allowed_at, overdue_at
from gcs.core.slicing import SEARCH_STEPS, SLICE, UNFINISHED, Budget, Sliced
from gcs.core.state.candidates import whole_options
from gcs.core.state.cluster import ClusterState
from gcs.core.state.group import Group, PendingRequest, Proposal, RequestKind
from gcs.core.state.spec import Phase
from gcs_protos.v1.explanation_pb2 import Explanation, OptionExplanation
from gcs_protos.v1.group_pb2 import Notice

_STEPS = 8_000
_SLICES = 16
"""An explanation is a read, and may not hold up scheduling: past this, searches are undecided."""
_DIAGNOSED_NODES_PER_STEP = 40
_NAMED = 5
_AHEAD_SCANNED = 1000

_STOPPING = {
    Notice.UPGRADE: "to move to a better option",
    Notice.DRAIN: "because a node is being drained",
    Notice.EVICTION: "because it is being evicted",
    Notice.OVERDUE_REPAIR: "to move as a whole, since its repair is overdue",
    Notice.PAUSE: "because it is being paused",
}


def passed_over(
    state: ClusterState,
    policy: SchedulingPolicy,
    request: PendingRequest,
    taken: Proposal,
    undecided: list[int],
) -> Sliced[tuple[str, ...]]:
    """Why each option before the one that was found could not be had."""
    reasons, budget = [], Budget()
    for index, candidate in enumerate(
        whole_options(state, request.group, range(taken.option_index))
    ):
        if index not in request.allowed:
            reasons.append("its fallback_after had not passed")
        elif index in undecided:
            reasons.append("the search ran out of steps")
        else:
            reasons.append(policy.admit(request, candidate).diagnose(state.capacity).nearest_miss)
        if budget.spend(SEARCH_STEPS + len(state.nodes) // _DIAGNOSED_NODES_PER_STEP):
            yield
    return tuple(reasons)


class Explainer:
    """Writes one explanation."""

    def __init__(
        self,
        state: ClusterState,
        policy: SchedulingPolicy,
        queue: SchedulingQueue,
        group: Group,
        now: float,
    ) -> None:
        self._state, self._policy, self._queue = state, policy, queue
        self._group, self._now = group, now
        asking_anew = PendingRequest(group, RequestKind.NEW, policy.position(group), ())
        self._request = group.cache.request or asking_anew
        self._budget = Budget(_SLICES * SLICE)

    def explain(self) -> Explanation:
        """Explain a live group."""
        explanation = self._explain_options()
        explanation.summary = self._summarize(explanation) + self._describe_move()
        return explanation

    def plan(self) -> Explanation:
        """Explain a group that has a request, but is in neither the state nor the queue."""
        explanation = self._explain_options()
        fitting = [o for o in explanation.options if o.verdict == OptionExplanation.FITS_NOW]
        if fitting:
            first = min(fitting, key=lambda option: option.allowed_in)
            when = f"in {_seconds(first.allowed_in)}" if first.allowed_in else "now"
            explanation.summary = f"It would take {self._name(first.option_index)} {when}."
        else:
            explanation.summary = f"It would wait: {_why_waiting(explanation)}."
        if evicting := self._would_evict(bool(fitting and not first.allowed_in)):
            explanation.summary = evicting
        return explanation

    def _would_evict(self, fits: bool) -> str:
        if fits:
            return ""
        candidates = whole_options(self._state, self._group, self._request.allowed)
        proposal = self._budget.run(
            preempt(self._state, self._policy, self._request, candidates, ())
        )
        if not isinstance(proposal, Proposal):
            return ""
        victims = self._list(list(proposal.victims))
        return f"It would take {self._name(proposal.option_index)} by evicting {victims}."

    def _explain_options(self) -> Explanation:
        group = self._group
        candidates = whole_options(self._state, group, range(len(group.options)))
        explanation = Explanation(options=map(self._explain_option, candidates))
        if group.cache.request:
            explanation.ahead_count = self._queue.count_before(self._request.position)
            requests = islice(self._queue, min(explanation.ahead_count, _AHEAD_SCANNED))
            ahead = (request.group.spec for request in requests)
            visible = (other for other in ahead if other.namespace == group.spec.namespace)
            explanation.ahead.extend(other.name or other.id for other in islice(visible, _NAMED))
        return explanation

    def _explain_option(self, candidate: Candidate) -> OptionExplanation:
        group, placement = self._group, self._group.status.placement
        index, option = candidate.option_index, candidate.option
        told = OptionExplanation(option_index=index, name=option.name)
        told.notes.extend(group.cache.provisioning.notes(index) if group.cache.request else ())
        if placement and index == placement.option_index:
            told.verdict = OptionExplanation.ACTIVE
            if self._request.fixed and not group.cache.lost_node:
                self._judge(told, Candidate(index, option, self._request.fixed))
                told.verdict = OptionExplanation.ACTIVE
            return told
        if not group.status.pause_requested:
            told.allowed_in = max(0, allowed_at(group, index) - self._now)
        if placement and index < len(placement.passed_over):
            told.passed_over = placement.passed_over[index]
        if group.status.move and group.status.move.proposal.option_index == index:
            told.verdict = OptionExplanation.FITS_LATER
            told.notes.append("Its capacity is claimed for this group.")
        else:
            self._judge(told, candidate)
        return told

    def _judge(self, told: OptionExplanation, candidate: Candidate) -> None:
        cluster, candidate = self._state.capacity, self._policy.admit(self._request, candidate)
        outcome = self._run(candidate.search(cluster, (), _STEPS))
        if isinstance(outcome, Found):
            told.verdict = OptionExplanation.FITS_NOW
            return
        at_best = self._run(candidate._replace(excluded=()).search(cluster, (), _STEPS, empty=True))
        if isinstance(at_best, NoFit):
            told.verdict = OptionExplanation.INFEASIBLE
            _report(told, diagnose(cluster, candidate.option, fixed=candidate.fixed, empty=True))
            return
        decided = isinstance(outcome, NoFit) and isinstance(at_best, Found)
        told.verdict = OptionExplanation.FITS_LATER if decided else OptionExplanation.UNDECIDED
        if isinstance(outcome, NoFit):
            _report(told, candidate.diagnose(cluster))
        resources = resources_of(candidate.option)
        if holders := [
            owner
            for owner, reservation in self._state.reservations.starving.items()
            if self._policy.precedes(self._policy.position(owner), self._request.position)
            and not reservation.closed.isdisjoint(resources)
        ]:
            told.notes.append(f"Some nodes are held for {self._list(holders)}, which came first.")

    def _run(self, search: Search) -> Outcome:
        outcome = self._budget.run(search)
        return Undecided() if outcome is UNFINISHED else outcome

    def _summarize(self, explanation: Explanation) -> str:
        group, placement = self._group, self._group.status.placement
        if group.status.phase is Phase.PAUSED:
            return "It is paused, and asks for nothing until it is resumed."
        if placement is None:
            waited = _seconds(self._now - group.status.waiting_since)
            why = "" if group.status.move else f": {_why_waiting(explanation)}"
            return f"It has waited {waited}{why}."
        option = self._name(placement.option_index)
        if group.status.phase is Phase.PREPARED:
            waiting = _count(len(group.cache.unconfirmed or ()), "node")
            return f"It has been given {option}, and waits for {waiting} to confirm."
        if not placement.missing:
            return f"It holds {option}."
        lost = f"It has lost {placement.missing} of the {len(placement.slots)} bundles of {option}"
        left = overdue_at(group) - self._now
        if left == float("inf"):
            return f"{lost}, and waits for them to be replaced."
        return (
            f"{lost}, and may move to any option {f'in {_seconds(left)}' if left > 0 else 'now'}."
        )

    def _describe_move(self) -> str:
        group, sentences = self._group, [""]
        if notice := group.status.notice:
            left = _seconds(notice.deadline - self._now)
            sentences.append(f"Its work has {left} to stop, {_STOPPING[notice.reason]}.")
        if move := group.status.move:
            victims, option = list(move.victims), self._name(move.proposal.option_index)
            have = "has" if len(victims) == 1 else "have"
            after = f" after {self._list(victims)} {have} left" if victims else ""
            sentences.append(f"It will take {option}{after}.")
        elif (deadline := self._state.drain_deadline(group)) is not None:
            left = _seconds(deadline - self._now)
            sentences.append(f"It has {left} to leave a drained node, and nowhere to go yet.")
        elif self._request.kind is RequestKind.UPGRADE:
            wait = group.status.next_upgrade_time - self._now
            when = f", but not for {_seconds(wait)}" if wait > 0 else ""
            sentences.append(f"It will move when a better option fits{when}.")
        if reserved := self._state.reservations.starving.get(group):
            sentences.append(f"Later groups are kept off {_count(len(reserved.nodes), 'node')}.")
        return " ".join(sentences)

    def _name(self, index: int) -> str:
        name = self._group.options[index].name
        return f"option {index} ({name})" if name else f"option {index}"

    def _list(self, groups: list[Group]) -> str:
        """Name groups, but not those of other namespaces."""
        namespace = self._group.spec.namespace
        names = [g.spec.name or g.id for g in groups if g.spec.namespace == namespace][:_NAMED]
        if others := len(groups) - len(names):
            names.append(_count(others, "other group"))
        return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))


def _why_waiting(explanation: Explanation) -> str:
    verdicts = {option.verdict for option in explanation.options}
    if verdicts == {OptionExplanation.INFEASIBLE}:
        return "no option fits the present nodes, even if they were empty"
    fitting = [o for o in explanation.options if o.verdict == OptionExplanation.FITS_NOW]
    if fitting and (wait := min(option.allowed_in for option in fitting)):
        return f"it holds out for a better option for another {_seconds(wait)}"
    if fitting:
        return "an option fits, and its turn is yet to come"
    if OptionExplanation.FITS_LATER in verdicts:
        return "no option fits until capacity is freed"
    return "the search for a placement is undecided"


def _report(told: OptionExplanation, diagnosis: Diagnosis) -> None:
    told.rejected_nodes.update(diagnosis.rejected_nodes)
    told.nearest_miss = diagnosis.nearest_miss
    told.suggestions.extend(diagnosis.suggestions)


def _seconds(seconds: float) -> str:
    return f"{max(seconds, 0):,.{1 if seconds < 10 else 0}f} s"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
