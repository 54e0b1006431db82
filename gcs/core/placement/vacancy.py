"""The cluster as one candidate would find it, were some of its occupants to leave."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from itertools import islice
from operator import le
from typing import Generic, TypeVar

from gcs.core.placement.candidate import Candidate
from gcs.core.placement.cluster import Cluster
from gcs.core.placement.node import RELEASE, TAKE, Domain, Footprint, NodeCapacity, Slot, merged
from gcs.core.placement.problem import effective_strategies, packed_within
from gcs.core.placement.search import Found, Undecided
from gcs.core.slicing import SEARCH_STEPS, Budget, Sliced
from gcs_common.model.requirements import Bundle
from gcs_protos.v1.spec_pb2 import STRICT_PACK, STRICT_SPREAD

Occupant = TypeVar("Occupant", bound=Hashable)
_Held = list[tuple[Bundle, Slot]]

_KINDS_COUNTED = 16


class Vacancy(Generic[Occupant]):
    """Counts how many of each bundle each domain could take, which rules most searches out."""

    def __init__(
        self,
        cluster: Cluster,
        candidate: Candidate,
        held: Callable[[Occupant], Sequence[tuple[Bundle, Slot]]],
        budget: Budget,
    ) -> None:
        self._cluster, self._candidate, self._held, self._budget = cluster, candidate, held, budget
        self.leaving: dict[Occupant, dict[str, _Held]] = {}
        """Those who leave, with what each holds on the nodes that could be of use."""
        self.undecided = False
        """Whether some search has run out of steps."""
        counts, strategies = Counter(candidate.missing()), effective_strategies(candidate.option)
        if set(strategies) == {STRICT_PACK}:
            counts = Counter([merged(counts)])
        self._kinds = list(counts)
        self._needed = dict(islice(counts.items(), _KINDS_COUNTED))
        self._most = 1 if STRICT_SPREAD in strategies else counts.total()
        self._within = packed_within(candidate.option)
        self._totals = [cluster.copies_by_domain(b, self._most, self._within) for b in self._needed]
        self._roomy = set(filter(self._is_roomy, self._totals[0] if self._totals else [()]))
        """The domains that have room for each kind of bundle, taken alone."""
        self._nodes: dict[str, NodeCapacity] = {}
        self._counted: dict[str, list[int]] = {}
        self._suitable: dict[str, bool] = {}
        self._reserved: defaultdict[str, list[Footprint]] = defaultdict(list)
        for footprint in candidate.reserved:
            self._reserved[footprint.node_id].append(footprint)
        self._change({id_: [] for id_ in self._reserved if self._is_suitable(id_)}, RELEASE)
        self._change(self._split(candidate.own), RELEASE)

    def node(self, node_id: str) -> NodeCapacity:
        """One of the nodes that `by_node` has named, without those who leave."""
        return self._nodes[node_id]

    def copies(self, node: NodeCapacity, bundle: Bundle) -> int:
        """How many of a bundle the candidate could put on a node."""
        kept = self._reserved.get(node.id)
        return min((node.less(kept) if kept else node).copies(bundle), self._most)

    def by_node(self, occupant: Occupant) -> dict[str, _Held]:
        """What an occupant holds on each node that could be of use."""
        return self._split(self._held(occupant))

    def is_of_use(self, occupant: Occupant) -> bool:
        """Whether an occupant is on a node that could hold one of the bundles if it were empty."""
        return any(self._is_suitable(slot.node_id) for _, slot in self._held(occupant))

    def leave(self, occupant: Occupant) -> None:
        """Count what an occupant holds as free."""
        self.leaving[occupant] = held = self.by_node(occupant)
        self._change(held, RELEASE)

    def stay(self, occupant: Occupant) -> None:
        """Undo `leave`."""
        self._change(self.leaving.pop(occupant), TAKE)

    def leave_only(self, occupants: Collection[Occupant]) -> Sliced[None]:
        """Have these leave, and no others."""
        wanted = set(occupants)
        changes = [(self.stay, other) for other in self.leaving if other not in wanted]
        changes += [(self.leave, other) for other in occupants if other not in self.leaving]
        for change, occupant in changes:
            change(occupant)
            if self._budget.spend(1):
                yield

    def may_fit(self) -> bool:
        """False if every domain has too little room for some kind of bundle, taken alone."""
        return bool(self._roomy)

    def lacking(self) -> dict[Bundle, int]:
        """How many of each bundle have no room. If each has room alone, all of them count."""
        kinds = zip(self._needed.items(), self._totals, strict=True)
        short = {bundle: count - totals.total() for (bundle, count), totals in kinds}
        return {bundle: count for bundle, count in short.items() if count > 0} or self._needed

    def search(self) -> Sliced[Found | None]:
        """Look for a placement."""
        may_fit = self.may_fit()
        if self._budget.spend(1 + may_fit * (SEARCH_STEPS + 2 * len(self.leaving))):
            yield
        if not may_fit:
            return None
        freed = [pair for occupant in self.leaving for pair in self._held(occupant)]
        outcome = yield from self._candidate.search(self._cluster, freed)
        self.undecided |= isinstance(outcome, Undecided)
        return outcome if isinstance(outcome, Found) else None

    def _is_roomy(self, domain: Domain) -> bool:
        return all(map(le, self._needed.values(), [totals[domain] for totals in self._totals]))

    def _is_suitable(self, node_id: str) -> bool:
        """The first look at a node fixes what it has free, so that later pauses change nothing."""
        if (suitable := self._suitable.get(node_id)) is None:
            cluster = self._cluster
            suitable = self._suitable[node_id] = cluster.is_usable(node_id) and any(
                map(cluster.node(node_id, empty=True).holds, self._kinds)
            )
            if suitable:
                node = self._nodes[node_id] = cluster.node(node_id)
                self._counted[node_id] = [min(node.copies(b), self._most) for b in self._needed]
        return suitable

    def _split(self, held: Sequence[tuple[Bundle, Slot]]) -> dict[str, _Held]:
        by_node: dict[str, _Held] = {}
        for pair in held:
            if self._is_suitable(node_id := pair[1].node_id):
                by_node.setdefault(node_id, []).append(pair)
        return by_node

    def _change(self, by_node: dict[str, _Held], sign: int) -> None:
        for node_id, held in by_node.items():
            node = self._nodes[node_id] = self._nodes[node_id].changed_by(held, sign)
            counted = self._counted[node_id]
            for at, bundle in enumerate(self._needed):
                if gained := self.copies(node, bundle) - counted[at]:
                    counted[at] += gained
                    self._totals[at][domain := node.domain(self._within)] += gained
                    (self._roomy.add if self._is_roomy(domain) else self._roomy.discard)(domain)
        self._budget.spent += 2 * len(by_node)
