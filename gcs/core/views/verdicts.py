"""Judges one option of a group, with the same searches that would place it."""

from gcs.core.placement import Candidate, Diagnosis, Found, NoFit, Search, Undecided, diagnose
from gcs.core.policy.interface import SchedulingPolicy
from gcs.core.slicing import SEARCH_STEPS, UNFINISHED, Budget, Sliced
from gcs.core.state.candidates import whole_options
from gcs.core.state.cluster import ClusterState
from gcs.core.state.group import Group, PendingRequest
from gcs.core.views.quota import quota_reasons
from gcs_protos.v1.explanation_pb2 import OptionExplanation

_STEPS = 8_000
_DIAGNOSED_NODES_PER_STEP = 40


def judge(
    state: ClusterState, candidate: Candidate, told: OptionExplanation, budget: Budget
) -> Sliced[list[Group]]:
    """Fill in the verdict on an admitted candidate. Returns whose reservations keep it out."""
    capacity = state.capacity

    def search(candidate: Candidate, empty: bool = False) -> Search:
        outcome = yield from budget.run_sliced(
            candidate.search(capacity, budget=_STEPS, empty=empty)
        )
        return Undecided() if outcome is UNFINISHED else outcome

    if isinstance(outcome := (yield from search(candidate)), Found):
        told.verdict = OptionExplanation.FITS_NOW
        return []
    if isinstance(at_best := (yield from search(candidate, empty=True)), NoFit):
        told.verdict = OptionExplanation.INFEASIBLE
        _report(told, diagnose(capacity, candidate.option, fixed=candidate.fixed, empty=True))
        return []
    decided = isinstance(outcome, NoFit) and isinstance(at_best, Found)
    told.verdict = OptionExplanation.FITS_LATER if decided else OptionExplanation.UNDECIDED
    if isinstance(outcome, NoFit):
        _report(told, candidate.diagnose(capacity))
    if not candidate.reserved:
        return []
    if not isinstance(found := (yield from search(candidate._replace(reserved=()))), Found):
        return []
    used, reserved = {slot.node_id for slot in found.slots}, set(candidate.reserved)
    return [
        group
        for group, reservation in state.reservations.waiting.items()
        if any(
            kept in reserved and kept.node_id in used for kept in reservation.footprints.values()
        )
    ]


def passed_over(
    state: ClusterState,
    policy: SchedulingPolicy,
    request: PendingRequest,
    taken: int,
    undecided: list[int],
) -> Sliced[tuple[str, ...]]:
    """Why each option before the one that is taken could not be had."""
    reasons, budget = [], Budget()
    for candidate in whole_options(state, request.group, range(taken)):
        if candidate.option_index not in request.allowed:
            reasons.append("its fallback_after had not passed")
        elif candidate.option_index in undecided:
            reasons.append("the search ran out of steps")
        elif quota := quota_reasons(state, policy, request, candidate):
            reasons.append(quota[0])
        else:
            widest = policy.admit(request, candidate)[-1:] or [candidate]
            reasons.append(widest[0].diagnose(state.capacity).nearest_miss)
        if budget.spend(diagnosis_steps(state)):
            yield
    return tuple(reasons)


def diagnosis_steps(state: ClusterState) -> int:
    """What it costs to say why one option does not fit."""
    return SEARCH_STEPS + len(state.nodes) // _DIAGNOSED_NODES_PER_STEP


def _report(told: OptionExplanation, diagnosis: Diagnosis) -> None:
    told.rejected_nodes.update(diagnosis.rejected_nodes)
    told.nearest_miss = diagnosis.nearest_miss
    told.suggestions.extend(diagnosis.suggestions)
