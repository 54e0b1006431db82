"""Chooses an option for each gang, the nodes to launch for it, and where its bundles will go."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from gcs.autoscaler.planning.bulk import Bulk, Spending
from gcs.autoscaler.planning.estimator import Estimator, Obstacle, made_up_ids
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

    orders: dict[Offer, list[int]] = field(default_factory=dict)
    """For each type, how many to launch for each gang that needs some."""
    options: dict[str, int] = field(default_factory=dict)
    """The option of each gang that will be placed, by the group's id."""
    findings: list[Finding] = field(default_factory=list)
    """In queue order."""
    needed: set[str] = field(default_factory=set)
    """The ids of the nodes, and of the booting instances, that those gangs will use."""
    spending: Spending = field(default_factory=Spending)

    @property
    def launches(self) -> Counter[Offer]:
        """How many of each type to launch."""
        return Counter({offer: sum(counts) for offer, counts in self.orders.items()})

    @property
    def cost(self) -> int:
        """Orders plans as `Offer.cost` does nodes."""
        return sum(offer.cost * count for offer, count in self.launches.items())

    @property
    def price(self) -> float:
        """What the launches add to the hourly bill."""
        return sum(offer.price * count for offer, count in self.launches.items())


def plan(view: PollClusterResponse, offers: Sequence[Offer]) -> Plan:
    """Give each gang, in queue order, the first of its candidates that can be completed."""
    gangs = read_gangs(view)
    snapshot = ClusterSnapshot(view if gangs else PollClusterResponse())
    for gang in gangs:
        snapshot.cluster.observe(gang.candidates[0].option)

    # A delayed request keeps its place in the provider's queue while gangs look elsewhere. Its type
    # is launched only for demand that would remain if the request were granted.
    terms, awaited = {offer: offer for offer in offers}, set[str]()
    for offer in offers:
        if offer.delayed:
            granted = replace(offer, booting=[*offer.booting, *offer.delayed])
            others = [
                replace(o, most=o.least) if o.delayed else o for o in offers if o is not offer
            ]
            patient = _cheapest(gangs, snapshot, [granted, *others])
            terms[offer] = replace(offer, most=patient.launches[granted])
            awaited |= patient.needed.intersection(granted.booting)
    made = _cheapest(gangs, snapshot, list(terms.values()))
    made.needed |= awaited
    return made


def _cheapest(gangs: list[PendingGang], snapshot: ClusterSnapshot, offers: Sequence[Offer]) -> Plan:
    """Buy for one gang at a time, and then see whether larger nodes give the same for less."""

    def is_stable(made: Plan) -> bool:
        """Whether the next round, with these nodes booting, will want no more."""
        again = _plan(gangs, snapshot, [_booting(o, made.launches[o]) for o in offers])
        return again.options == made.options and not again.orders

    best, kept = _plan(gangs, snapshot, offers), list[Bulk]()
    if len(best.options) < 2 or not best.orders:
        return best
    for offer in sorted(offers, key=lambda offer: -offer.cost):
        earlier, last = kept, None
        for bulk in best.spending.alternatives(offer):
            made = _plan(gangs, snapshot, offers, [*earlier, bulk])
            if last and made.cost > last.cost:
                break
            if made.options == best.options:
                last = made
                if made.cost < best.cost and is_stable(made):
                    best, kept = made, [*earlier, bulk]
    return best


def _booting(offer: Offer, count: int) -> Offer:
    booting = [*offer.booting, *made_up_ids(f"{offer.name} booting", count)]
    return replace(offer, most=offer.most - count, least=0, booting=booting)


def _plan(
    gangs: list[PendingGang],
    snapshot: ClusterSnapshot,
    offers: Sequence[Offer],
    bulk: Sequence[Bulk] = (),
) -> Plan:
    # The daemon will not wait for a launch if a later candidate fits what is here or booting.
    without_launch: dict[str, int] = {}
    if any(len(gang.candidates) > 1 for gang in gangs):
        without_launch = _Pass(snapshot, offers, {}).place_without_launching(gangs)

    # Queue order matters only if gangs compete. Otherwise packing the hardest first saves nodes.
    if not any(gang.held for gang in gangs):
        made = _Pass(snapshot, offers, without_launch, bulk).buy(
            sorted(gangs, key=_packing_order), unless_blocked=True
        )
        if made is not None:
            queued = {gang.id: position for position, gang in enumerate(gangs)}
            made.findings.sort(key=lambda finding: queued[finding.group_id])
            return made
    made = _Pass(snapshot, offers, without_launch, bulk).buy(gangs, unless_blocked=False)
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
        self,
        snapshot: ClusterSnapshot,
        offers: Sequence[Offer],
        without_launch: Mapping[str, int],
        bulk: Sequence[Bulk] = (),
    ) -> None:
        """Nothing is launched for candidates that precede a gang's entry in `without_launch`."""
        snapshot.reset()
        self._snapshot, self._without_launch = snapshot, without_launch
        self._estimator = Estimator(snapshot, offers, bulk)
        self._obstacles: dict[Candidate, Obstacle] = {}

    def place_without_launching(self, gangs: list[PendingGang]) -> dict[str, int]:
        """For each gang that needs no launch, the position of the candidate that it will take."""
        positions = {}
        for gang in gangs:
            for position, candidate in enumerate(gang.candidates):
                if self._place(gang, candidate, launch=False):
                    positions[gang.id] = position
                    break
            else:
                self._snapshot.keep(gang.reserved)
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
                waits = outcome.fits_later or candidate.fixed or gang.new_nodes_only
                status = OptionReport.BLOCKED if waits else OptionReport.UNOBTAINABLE
                made.findings.append(
                    Finding(gang.id, candidate.option_index, status, outcome.cause)
                )
            else:
                # Its reservation ends only when it is placed, so later gangs cannot count on that.
                self._snapshot.keep(gang.reserved)
        made.orders = dict(self._estimator.orders)
        made.spending.reasons = self._estimator.reasons
        made.spending.nodes = self._snapshot.coming.copy()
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
            made.spending.placements.append((candidate, slots))
