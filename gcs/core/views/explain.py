"""Says where a group stands, and says no more than its searches have established."""

import math
from collections.abc import Collection, Sequence
from itertools import islice

from gcs.core.placement import Candidate, NoFit
from gcs.core.policy.interface import SchedulingPolicy
from gcs.core.policy.preemption import preempt
from gcs.core.policy.readiness import Forecast
from gcs.core.queue.queue import SchedulingQueue
from gcs.core.queue.requests import allowed_at, overdue_at
from gcs.core.queue.tracker import may_reserve
from gcs.core.slicing import SEARCH_STEPS, SLICE, UNFINISHED, Budget, Sliced
from gcs.core.state.candidates import could_use, whole_options
from gcs.core.state.cluster import ClusterState
from gcs.core.state.group import Group, Leaver, PendingRequest, Proposal, RequestKind
from gcs.core.state.node import NodeInfo
from gcs.core.state.spec import Phase
from gcs.core.views.latest_start import latest_start
from gcs.core.views.quota import quota_reasons
from gcs.core.views.verdicts import diagnosis_steps, judge
from gcs_protos.v1.explanation_pb2 import Explanation, OptionExplanation
from gcs_protos.v1.group_pb2 import Notice, PlacementGroupTableData

# An explanation is a read, and may not hold up scheduling: past these, searches are undecided.
_VERDICT_SLICES = 16
_EVICTION_SLICES = 32
_FORECAST_SLICES = 16
_FORECAST_GROUPS = 4_000
"""With more placed groups than this, who is in the way is known only from a reservation."""
_NAMED = 5
_AHEAD_SCANNED = 1000

_FITS_NOW, _UNDECIDED = OptionExplanation.FITS_NOW, OptionExplanation.UNDECIDED
_FITS_LATER, _OVER_QUOTA = OptionExplanation.FITS_LATER, OptionExplanation.OVER_QUOTA
_STOPPING = {
    Notice.UPGRADE: "to move to a better option",
    Notice.DRAIN: "because a node is being drained",
    Notice.EVICTION: "because it is being evicted",
    Notice.OVERDUE_REPAIR: "to move as a whole, since its repair is overdue",
    Notice.PAUSE: "because it is being paused",
    Notice.TIME_LIMIT: "because its time limit is ending",
    Notice.RESTART: "to start again on other nodes",
}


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
        self._budget = Budget(_VERDICT_SLICES * SLICE)
        self._told = Explanation()

    def explain(self) -> Sliced[Explanation]:
        """Explain a live group, which must not change during a pause."""
        yield from self._tell_options()
        sentences = [self._summarize(), *self._describe_move()]
        sentences += yield from self._describe_wait()
        sentences += self._describe_avoided()
        if self._group.policy.time_limit:
            left = _duration(self._group.expires_at(self._now) - self._now)
            sentences.append(f"It has {left} of its time limit left.")
        self._told.summary = " ".join(sentences)
        return self._told

    def plan(self) -> Sliced[Explanation]:
        """Explain a group that has a request, but is in neither the state nor the queue."""
        yield from self._tell_options()
        self._told.summary = " ".join((yield from self._predict()))
        return self._told

    def _tell_options(self) -> Sliced[None]:
        state, group, pauses = self._state, self._group, Budget()
        if group.cache.request:
            self._tell_place()
        for candidate in whole_options(state, group, range(len(group.options))):
            self._told.options.append((yield from self._explain_option(candidate)))
            searches = 2 * (SEARCH_STEPS + len(candidate.option.bundles))
            if pauses.spend(searches + diagnosis_steps(state)):
                yield

    def _predict(self) -> Sliced[list[str]]:
        allowed = [self._told.options[index] for index in self._request.allowed]
        fitting = next((option for option in allowed if option.verdict == _FITS_NOW), None)
        unknown = next((option for option in allowed if option.verdict == _UNDECIDED), None)
        if self._state.returning and not (fitting and fitting.option_index == 0):
            return ["It is undecided: nodes are still returning after a restart of the daemon."]
        if fitting:
            better = unknown and unknown.option_index < fitting.option_index
            unless = ", unless a longer search finds room for an earlier one" if better else ""
            return [f"It would take {self._name(fitting.option_index)} now{unless}."]
        if unknown:
            return [
                f"It is undecided: the search for {self._name(unknown.option_index)} was cut short."
            ]
        candidates = whole_options(self._state, self._group, self._request.allowed)
        search = preempt(self._state, self._policy, self._request, candidates, ())
        outcome = yield from Budget(_EVICTION_SLICES * SLICE).run_sliced(search)
        if isinstance(outcome, Proposal):
            if not (outcome.victims or outcome.overruled):  # Room was made during a pause.
                told = self._told.options[index := outcome.option_index]
                told.CopyFrom(
                    OptionExplanation(option_index=index, name=told.name, verdict=_FITS_NOW)
                )
                return [f"It would take {self._name(index)} now."]
            self._tell_in_the_way([*outcome.victims, *outcome.overruled])
            how = "by evicting" if outcome.victims else "in place of"
            whom = self._list(outcome.victims or outcome.overruled)
            return [f"It would take {self._name(outcome.option_index)} {how} {whom}."]
        if not isinstance(outcome, NoFit):
            return ["It is undecided: nothing fits now, and the search for victims was cut short."]
        if later := [option for option in self._told.options if option.verdict == _FITS_NOW]:
            first = min(later, key=lambda option: option.allowed_in)
            wait, option = _duration(first.allowed_in), self._name(first.option_index)
            return [f"It would hold out for {wait}, and then take {option} if that still fits."]
        return [
            f"It would wait: {self._why_waiting()}.",
            *(yield from self._describe_wait()),
            *self._describe_avoided(),
        ]

    def _tell_place(self) -> None:
        told, namespace = self._told, self._group.spec.namespace
        told.queued, told.ahead_count = True, self._queue.place_of(self._request)
        requests = islice(self._queue, min(told.ahead_count, _AHEAD_SCANNED))
        visible = (r.group for r in requests if r.group.spec.namespace == namespace)
        told.ahead.extend(other.spec.name or other.id for other in islice(visible, _NAMED))

    def _tell_in_the_way(self, groups: Sequence[Group]) -> None:
        self._told.in_the_way_count = len(groups)
        self._told.in_the_way.extend(self._visible(groups))

    def _explain_option(self, candidate: Candidate) -> Sliced[OptionExplanation]:
        group, status, placement = self._group, self._group.status, self._group.status.placement
        index, option = candidate.option_index, candidate.option
        told = OptionExplanation(option_index=index, name=option.name)
        told.notes.extend(group.cache.provisioning.notes(index) if group.cache.request else ())
        if placement and index == placement.option_index:
            if self._request.fixed and not group.cache.lost_node:
                yield from self._judge(told, Candidate(index, option, self._request.fixed))
            told.verdict = OptionExplanation.ACTIVE
            return told
        if not status.pause_requested:
            told.allowed_in = max(0, allowed_at(group, index) - self._now)
        if placement and index < len(placement.passed_over):
            told.passed_over = placement.passed_over[index]
        if status.move and status.move.proposal.option_index == index:
            told.verdict = OptionExplanation.FITS_LATER
            told.notes.append("Its capacity is claimed for this group.")
        else:
            yield from self._judge(told, candidate)
        return told

    def _has_held(self, option_index: int) -> bool:
        history = PlacementGroupTableData.FromString(self._group.history).history
        return any(e.kind == e.PLACED and e.option_index == option_index for e in history)

    def _judge(self, told: OptionExplanation, candidate: Candidate) -> Sliced[None]:
        forms, owners = self._policy.admit(self._request, candidate), list[Group]()
        for form in forms or [candidate]:
            judged = OptionExplanation()
            owners = yield from judge(self._state, form, judged, self._budget)
            if judged.verdict == _FITS_NOW:
                break
        if forms and forms[-1].option is not candidate.option and judged.verdict != _FITS_NOW:
            # Quota has narrowed the selectors, which says nothing of what the nodes could hold.
            judged.Clear()
            owners = yield from judge(
                self._state, forms[-1]._replace(option=candidate.option), judged, self._budget
            )
            judged.verdict = _OVER_QUOTA if judged.verdict == _FITS_NOW else judged.verdict
        if judged.suggestions and self._has_held(candidate.option_index):
            judged.ClearField("suggestions")  # Its names are no typos: its nodes have gone.
        told.MergeFrom(judged)
        if told.verdict != OptionExplanation.INFEASIBLE and not (
            forms and told.verdict == _FITS_NOW
        ):
            reasons = quota_reasons(self._state, self._policy, self._request, candidate)
            told.verdict = _OVER_QUOTA if reasons or not forms else told.verdict
            told.notes.extend(f"{reason[0].upper()}{reason[1:]}." for reason in reasons)
        if owners:
            told.notes.append(f"It would fit, but capacity is held for {self._list(owners)}.")

    def _summarize(self) -> str:
        group, status, placement = self._group, self._group.status, self._group.status.placement
        if status.phase is Phase.PAUSED:
            return "It is paused, and asks for nothing until it is resumed."
        if placement is None:
            why = "" if status.move else f": {self._why_waiting()}"
            return f"It has waited {_duration(self._now - status.waiting_since)}{why}."
        option = self._name(placement.option_index)
        if status.phase is Phase.PREPARED:
            waiting = _count(len(group.cache.unconfirmed or ()), "node")
            return f"It has been given {option}, and waits for {waiting} to confirm."
        if not placement.missing:
            return f"It holds {option}."
        lost = f"It has lost {placement.missing} of the {len(placement.slots)} bundles of {option}"
        if (left := overdue_at(group) - self._now) == math.inf:
            return f"{lost}, and waits for them to be replaced."
        when = f"in {_duration(left)}" if left > 0 else "now"
        return f"{lost}, and may move to any option {when}."

    def _why_waiting(self) -> str:
        options = self._told.options
        verdicts = {option.verdict for option in options}
        if verdicts == {OptionExplanation.INFEASIBLE}:
            return "no option fits the present nodes, even if they were empty"
        if _FITS_NOW in verdicts:
            if wait := min(option.allowed_in for option in options if option.verdict == _FITS_NOW):
                return f"it holds out for a better option for another {_duration(wait)}"
            return "an option fits, and its turn is yet to come"
        if _UNDECIDED in verdicts:
            return "the search for a placement is undecided"
        if _OVER_QUOTA in verdicts:
            rest = ", and no other fits until capacity is freed" * (_FITS_LATER in verdicts)
            return f"quota does not allow {'some options' if rest else 'it'}{rest}"
        return "no option fits until capacity is freed"

    def _describe_move(self) -> list[str]:
        group, status, sentences = self._group, self._group.status, []
        if notice := status.notice:
            left = _duration(notice.deadline - self._now)
            sentences.append(f"Its work has {left} to stop, {_STOPPING[notice.reason]}.")
        if move := status.move:
            victims, option = list(move.victims), self._name(move.proposal.option_index)
            have = "has" if len(victims) == 1 else "have"
            after = f" after {self._list(victims)} {have} left" if victims else ""
            sentences.append(f"It will take {option}{after}.")
            self._tell_in_the_way(victims)
            deadlines = [party.status.notice for party in (*victims, *[group] * bool(notice))]
            if victims and all(deadlines):
                last = max(deadline.deadline for deadline in deadlines if deadline)
                self._told.latest_start_in = max(0, last - self._now)
        elif (deadline := self._state.drain_deadline(group)) is not None:
            left = _duration(deadline - self._now)
            sentences.append(f"It has {left} to leave a drained node, and nowhere to go yet.")
        elif self._request.kind is RequestKind.RESTART:
            nodes = ", ".join(node.name for node in self._state.failed_nodes(group))
            left = _duration(status.restart_by - self._now)
            sentences.append(f"Its job failed on {nodes}, and waits up to {left} for other nodes.")
        elif self._request.kind is RequestKind.UPGRADE:
            wait, when = self._state.upgrade_time(group) - self._now, ""
            if wait == math.inf:
                when = ", but not while another member of its array is moving"
            elif wait > 0:
                when = f", but not for {_duration(wait)}"
            sentences.append(f"It will move when a better option fits{when}.")
        return sentences

    def _describe_wait(self) -> Sliced[list[str]]:
        state, group, told, sentences = self._state, self._group, self._told, []
        if not (group.cache.request and may_reserve(self._request)) or group.cache.lost_node:
            return []
        forecast = Forecast(state, self._policy, self._request)
        if reservation := state.reservations.waiting.get(group):
            told.reserved_node_ids.extend(node.id for node in reservation.nodes)
            kept_off = "later groups" if reservation.readiness.exclusive else "lower priorities"
            nodes = _count(len(reservation.nodes), "node") if reservation.nodes else "quota"
            sentences.append(f"It has a reservation on {nodes}, which keeps out {kept_off}.")
            self._tell_blockers(forecast, forecast.blockers(reservation), reservation.nodes)
        elif self._may_forecast():
            plan = yield from Budget(_FORECAST_SLICES * SLICE).run_sliced(forecast.soonest())
            if plan and plan is not UNFINISHED:
                planned = {slot.node_id for slot in plan.slots.values()}
                # A node that died during a pause voids the forecast. A supposed one is just empty.
                if all(node_id in state.capacity for node_id in planned):
                    real = [state.nodes[node_id] for node_id in planned if node_id in state.nodes]
                    self._tell_blockers(forecast, plan.leavers, real)
        if lapses := group.status.lapsed_reservations:
            sentences.append(f"It is stuck: {_count(lapses, 'reservation')} made no progress.")
        return sentences

    def _describe_avoided(self) -> list[str]:
        state, request = self._state, self._group.cache.request
        avoided = (node for node in state.sick if node.record.avoided)
        useful = (node for node in avoided if request and could_use(state, request, [node]))
        return [
            f"The node {node.name} is avoided for another "
            f"{_duration(node.record.sickness.until - self._now)}: {node.record.sickness.cause}."
            for node in islice(useful, _NAMED)
        ]

    def _may_forecast(self) -> bool:
        fits = any(self._told.options[i].verdict == _FITS_NOW for i in self._request.allowed)
        return not fits and len(self._state.placed) <= _FORECAST_GROUPS

    def _tell_blockers(
        self, forecast: Forecast, blockers: list[Leaver], nodes: Collection[NodeInfo]
    ) -> None:
        if not blockers:
            return
        state, policy, told = self._state, self._policy, self._told
        self._tell_in_the_way(groups := [blocker.group for blocker in blockers])
        told.notes.append(f"In its way {'is' if len(groups) == 1 else 'are'} {self._list(groups)}.")
        safe = [state.safe_until(g) for g in groups if policy.may_evict_eventually(self._group, g)]
        if (wait := max(safe, default=0) - self._now) > 0:
            told.notes.append(f"Its victims are safe for another {_duration(wait)} (min_runtime).")
        readiness = forecast.summarize(blockers)
        start = latest_start(
            state, policy, self._queue, self._request, nodes, readiness, len(blockers)
        )
        if start is not None:
            told.latest_start_in = max(0, start - self._now)
            within = _duration(told.latest_start_in)
            told.notes.append(f"Unless others are placed there first, it starts within {within}.")

    def _name(self, index: int) -> str:
        name = self._group.options[index].name
        return f"option {index} ({name})" if name else f"option {index}"

    def _visible(self, groups: Sequence[Group]) -> list[str]:
        """The names of the first few of some groups, but not of those in other namespaces."""
        namespace = self._group.spec.namespace
        return [g.spec.name or g.id for g in groups if g.spec.namespace == namespace][:_NAMED]

    def _list(self, groups: Sequence[Group]) -> str:
        names = self._visible(groups)
        if others := len(groups) - len(names):
            names.append(_count(others, "other group"))
        return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))


def _duration(seconds: float) -> str:
    if seconds < 600:
        return f"{max(seconds, 0):.{1 if seconds < 10 else 0}f} s"
    hours, minutes = divmod(math.ceil(seconds / 60), 60)
    return f"{hours:,} h {minutes} min" if hours else f"{minutes} min"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
