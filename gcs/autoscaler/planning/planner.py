"""Chooses an option for each gang, the nodes to launch for it, and where its bundles will go."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gcs.autoscaler.planning.estimator import Estimator, Obstacle
from gcs.autoscaler.planning.gangs import PendingGang, read_gangs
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
    """In queue order."""
    needed: set[str] = field(default_factory=set)
    """The ids of the nodes, and of the booting instances, that those gangs will use."""

    @property
    def price(self) -> float:
        """What the launches add to the hourly bill."""
        return sum(offer.price * count for offer, count in self.launches.items())


def plan(view: PollClusterResponse, offers: Sequence[Offer]) -> Plan:
    """Give each gang, in queue order, the first of its candidates that can be completed."""
    gangs = read_gangs(view.requests)
    snapshot = ClusterSnapshot(view if gangs else PollClusterResponse())
    for gang in gangs:
        snapshot.cluster.observe(gang.candidates[0].option)

    # The daemon will not wait for a launch if a later candidate fits what is here or booting.
    without_launch: dict[str, int] = {}
    if any(len(gang.candidates) > 1 for gang in gangs):
        without_launch = _Pass(snapshot, offers, {}).place_without_launching(gangs)

    # Queue order matters only if gangs compete. Otherwise packing the hardest first saves nodes.
    if not any(gang.held for gang in gangs):
        made = _Pass(snapshot, offers, without_launch).buy(
            sorted(gangs, key=_packing_order), unless_blocked=True
        )
        if made is not None:
            queued = {gang.id: position for position, gang in enumerate(gangs)}
            made.findings.sort(key=lambda finding: queued[finding.group_id])
            return made
    made = _Pass(snapshot, offers, without_launch).buy(gangs, unless_blocked=False)
    assert made is not None
    return made


def _packing_order(gang: PendingGang) -> tuple[bool, bool, int, int, int]:
    """Sorts the gangs that are hardest to fit first."""
    option = gang.candidates[0].option
    amounts = dict(option.bundles[0].resources)
    gpu, cpu = amounts.get(GPU, 0), amounts.get(CPU, 0)
    return not gpu, option.strategy != STRICT_SPREAD, -gpu, -cpu, -len(option.bundles)


class _Pass:
    """One pass over the gangs, on the cluster as it is."""

    def __init__(
        self, snapshot: ClusterSnapshot, offers: Sequence[Offer], without_launch: Mapping[str, int]
    ) -> None:
        """Nothing is launched for candidates that precede a gang's entry in `without_launch`."""
        snapshot.reset()
        self._snapshot, self._without_launch = snapshot, without_launch
        self._estimator = Estimator(snapshot, offers)
        self._obstacles: dict[Candidate, Obstacle] = {}

    def place_without_launching(self, gangs: list[PendingGang]) -> dict[str, int]:
        """For each gang that needs no launch, the position of the candidate that it will take."""
        positions = {}
        for gang in gangs:
            for position, candidate in enumerate(gang.candidates):
                if self._place(gang, candidate, launch=False):
                    positions[gang.id] = position
                    break
        return positions

    def buy(self, gangs: list[PendingGang], *, unless_blocked: bool) -> Plan | None:
        """Make a plan; with `unless_blocked`, only if no gang is in the way of another."""
        made = Plan()
        for gang in gangs:
            for position, candidate in enumerate(gang.candidates):
                outcome = self._attempt(gang, position, candidate)
                if not isinstance(outcome, Obstacle):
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

    def _attempt(
        self, gang: PendingGang, position: int, candidate: Candidate
    ) -> Sequence[Slot] | Obstacle:
        if not gang.held and (known := self._obstacles.get(candidate)):
            return known
        first = self._without_launch.get(gang.id, 0)
        if slots := self._place(gang, candidate, launch=position >= first):
            return slots
        if position < first and self._estimator.could_complete(candidate):
            sooner = gang.candidates[first].option_index
            return Obstacle(f"option {sooner} will have its nodes first", fits_later=False)
        obstacle = self._estimator.explain(candidate)
        if not gang.held:
            self._obstacles[candidate] = obstacle
        return obstacle

    def _place(
        self, gang: PendingGang, candidate: Candidate, launch: bool
    ) -> Sequence[Slot] | None:
        snapshot, moves = self._snapshot, gang.held and not candidate.fixed
        if moves:
            snapshot.release(gang.held)
        slots = snapshot.find(candidate) or self._estimator.complete(candidate, launch=launch)
        if slots:
            snapshot.take(candidate.missing(), slots)
        if moves and slots:
            self._obstacles.clear()
        elif moves:
            snapshot.undo()
        return slots

    def _record(
        self, made: Plan, gang: PendingGang, candidate: Candidate, slots: Sequence[Slot]
    ) -> None:
        made.options[gang.id] = candidate.option_index
        used, coming = {slot.node_id for slot in slots}, self._snapshot.coming
        made.needed |= used
        if awaited := Counter(coming[node_id].name for node_id in used if node_id in coming):
            status = OptionReport.REPLACING if candidate.fixed else OptionReport.LAUNCHING
            detail = ", ".join(f"{count} x {name}" for name, count in sorted(awaited.items()))
            made.findings.append(Finding(gang.id, candidate.option_index, status, detail, slots))
