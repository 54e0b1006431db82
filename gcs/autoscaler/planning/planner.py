"""Chooses an option for each gang, the nodes to launch for it, and where its bundles will go."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gcs.autoscaler.planning.estimator import Estimator, Miss
from gcs.autoscaler.planning.gangs import Gang, read_gangs
from gcs.autoscaler.planning.offer import Offer
from gcs.autoscaler.planning.snapshot import ClusterSnapshot
from gcs.core.placement import Candidate, Slot
from gcs_common.model.quantities import CPU, GPU
from gcs_protos.v1.autoscaler_report_pb2 import OptionReport
from gcs_protos.v1.autoscaler_service_pb2 import PollClusterResponse
from gcs_protos.v1.spec_pb2 import STRICT_SPREAD


class Finding(NamedTuple):
    """What a plan says of one option of one gang."""

    group_id: str
    option_index: int
    status: OptionReport.Status.ValueType
    detail: str
    slots: Sequence[Slot] = ()
    """Where its bundles will go. A booting node goes by its instance id."""


@dataclass
class Plan:
    """What to launch, and why."""

    launches: Counter[Offer] = field(default_factory=Counter)
    options: dict[str, int] = field(default_factory=dict)
    """The option of each gang that will be placed, by the group's id."""
    findings: list[Finding] = field(default_factory=list)
    """In rank order."""
    needed: set[str] = field(default_factory=set)
    """The ids of the nodes, and of the booting instances, that those gangs will use."""

    @property
    def price(self) -> float:
        """What the launches add to the hourly bill."""
        return sum(offer.price * count for offer, count in self.launches.items())


def plan(view: PollClusterResponse, offers: Sequence[Offer]) -> Plan:
    """Give each gang, in rank order, the first of its candidates that can be completed."""
    gangs = read_gangs(view.requests)
    snapshot = ClusterSnapshot(view if gangs else PollClusterResponse())
    for gang in gangs:
        snapshot.cluster.observe(gang.candidates[0].option)

    # What is here or booting comes before anything launched now, and the daemon will not wait.
    settled: dict[str, int] = {}
    if any(len(gang.candidates) > 1 for gang in gangs):
        settled = _Pass(snapshot, offers, {}).settle(gangs)

    # Rank matters only if gangs are rivals. Otherwise the awkward go first, and the rest fill gaps.
    if not any(gang.held for gang in gangs):
        made = _Pass(snapshot, offers, settled).buy(sorted(gangs, key=_ease), unless_blocked=True)
        if made is not None:
            rank = {gang.id: position for position, gang in enumerate(gangs)}
            made.findings.sort(key=lambda finding: rank[finding.group_id])
            return made
    made = _Pass(snapshot, offers, settled).buy(gangs, unless_blocked=False)
    assert made is not None
    return made


def _ease(gang: Gang) -> tuple[bool, bool, int, int, int]:
    option = gang.candidates[0].option
    amounts = dict(option.bundles[0].resources)
    gpu, cpu = amounts.get(GPU, 0), amounts.get(CPU, 0)
    return not gpu, option.strategy != STRICT_SPREAD, -gpu, -cpu, -len(option.bundles)


class _Pass:
    """One pass over the gangs, on the cluster as it is."""

    def __init__(
        self, snapshot: ClusterSnapshot, offers: Sequence[Offer], settled: Mapping[str, int]
    ) -> None:
        """`settled` is what `settle` found. Nothing is launched for a gang's earlier candidates."""
        snapshot.reset()
        self._snapshot, self._settled = snapshot, settled
        self._estimator = Estimator(snapshot, offers)
        self._misses: dict[Candidate, Miss] = {}

    def settle(self, gangs: list[Gang]) -> dict[str, int]:
        """For each gang that needs no launch, the position of the candidate that it will take."""
        positions = {}
        for gang in gangs:
            for position, candidate in enumerate(gang.candidates):
                if self._place(gang, candidate, launch=False):
                    positions[gang.id] = position
                    break
        return positions

    def buy(self, gangs: list[Gang], *, unless_blocked: bool) -> Plan | None:
        """Make a plan; with `unless_blocked`, only if no gang is in the way of another."""
        made = Plan()
        for gang in gangs:
            for position, candidate in enumerate(gang.candidates):
                outcome = self._attempt(gang, position, candidate)
                if not isinstance(outcome, Miss):
                    self._record(made, gang, candidate, outcome)
                    break
                if outcome.fits_later and unless_blocked:
                    return None
                waits = outcome.fits_later or candidate.fixed
                status = OptionReport.BLOCKED if waits else OptionReport.UNOBTAINABLE
                made.findings.append(
                    Finding(gang.id, candidate.option_index, status, outcome.cause)
                )
        made.launches = self._estimator.launches()
        return made

    def _attempt(self, gang: Gang, position: int, candidate: Candidate) -> Sequence[Slot] | Miss:
        if not gang.held and (known := self._misses.get(candidate)):
            return known
        settled = self._settled.get(gang.id, 0)
        if slots := self._place(gang, candidate, launch=position >= settled):
            return slots
        if position < settled and self._estimator.could_complete(candidate):
            sooner = gang.candidates[settled].option_index
            return Miss(f"option {sooner} will have its nodes first", fits_later=False)
        miss = self._estimator.explain(candidate)
        if not gang.held:
            self._misses[candidate] = miss
        return miss

    def _place(self, gang: Gang, candidate: Candidate, launch: bool) -> Sequence[Slot] | None:
        snapshot, moves = self._snapshot, gang.held and not candidate.fixed
        if moves:
            snapshot.release(gang.held)
        slots = snapshot.find(candidate) or self._estimator.complete(candidate, launch=launch)
        if slots:
            snapshot.take(candidate.missing(), slots)
        if moves and slots:
            self._misses.clear()
        elif moves:
            snapshot.undo()
        return slots

    def _record(self, made: Plan, gang: Gang, candidate: Candidate, slots: Sequence[Slot]) -> None:
        made.options[gang.id] = candidate.option_index
        used, coming = {slot.node_id for slot in slots}, self._snapshot.coming
        made.needed |= used
        if awaited := Counter(coming[node_id].name for node_id in used if node_id in coming):
            status = OptionReport.REPLACING if candidate.fixed else OptionReport.LAUNCHING
            detail = ", ".join(f"{count} x {name}" for name, count in sorted(awaited.items()))
            made.findings.append(Finding(gang.id, candidate.option_index, status, detail, slots))
