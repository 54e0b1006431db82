"""Works out the nodes that a candidate lacks, by adding them to a snapshot of the cluster."""

from collections import Counter, defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import lru_cache
from operator import mul
from typing import NamedTuple

from gcs.autoscaler.planning.bulk import Bulk
from gcs.autoscaler.planning.offer import COST_BITS, Offer
from gcs.autoscaler.planning.purchase import Counts, cheapest
from gcs.autoscaler.planning.snapshot import ClusterSnapshot
from gcs.core.placement import Candidate, Slot
from gcs_common.model.requirements import Bundle, OptionSpec
from gcs_protos.v1.spec_pb2 import STRICT_PACK, STRICT_SPREAD


class Obstacle(NamedTuple):
    """Why a candidate cannot be completed."""

    cause: str
    fits_later: bool
    """Whether it could be, once other groups leave."""


class _Shortfall(NamedTuple):
    """How many of one bundle have no room, and how many a node of each type holds."""

    bundles: int
    copies: Counts


@dataclass
class _Stock:
    """Nodes of one type that a plan may use."""

    offer: Offer
    committed: Sequence[str]
    """Their ids if they come anyway, being booted or needed for the type's `min`; else empty."""
    left: int
    tier: int
    """Any number of nodes of a lower tier is cheaper than one of a higher."""
    only_for: Container[Bundle] | None = None
    used: int = 0

    @property
    def cost(self) -> int:
        return self.offer.cost << (self.tier * COST_BITS)

    def next_ids(self, count: int) -> Sequence[str]:
        if self.committed:
            return self.committed[self.used : self.used + count]
        return made_up_ids(f"{self.offer.name} {self.tier}", count, self.used)

    def suits(self, option: OptionSpec, bundles: set[Bundle]) -> bool:
        if self.only_for is not None and not any(map(self.only_for.__contains__, bundles)):
            return False
        labelled = all(level.label in self.offer.labels for level in option.topology)
        return labelled and any(self.offer.copies(bundle, 1) for bundle in bundles)


def made_up_ids(stem: str, count: int, first: int = 0) -> list[str]:
    """Ids for nodes whose instances have none yet."""
    return [f"\0{stem} {number}" for number in range(first, first + count)]


def is_made_up(node_id: str) -> bool:
    """Whether an id came from `made_up_ids`."""
    return node_id.startswith("\0")


def _nodes(stocks: list[_Stock], counts: Sequence[int]) -> dict[str, Offer]:
    pairs = zip(stocks, counts, strict=True)
    return {node_id: stock.offer for stock, count in pairs for node_id in stock.next_ids(count)}


class Estimator:
    """Chooses booting nodes as it would new ones, so that a plan made again is the same."""

    def __init__(
        self, snapshot: ClusterSnapshot, offers: Sequence[Offer], bulk: Sequence[Bulk] = ()
    ) -> None:
        """Nodes that come anyway are used first, then each `bulk` in turn, then the cheapest."""
        self._snapshot = snapshot
        self.orders = defaultdict(list, {o: [1] * o.least for o in offers if o.least})
        """For each type, how many to launch for each gang, and singly for the type's `min`."""
        self.reasons: set[tuple[Bundle, Offer]] = set()
        """See `Spending`."""
        self._stocks: list[_Stock] = []
        for offer in offers:
            left = offer.most - offer.least - sum(b.nodes for b in bulk if b.offer is offer)
            self._stocks.append(_Stock(offer, (), left, len(bulk) + 1))
        for tier, (offer, count, bundles) in enumerate(bulk, 1):
            self._stocks.append(_Stock(offer, (), count, tier, bundles))
        for offer in offers:
            if committed := [*offer.booting, *made_up_ids(f"{offer.name} min", offer.least)]:
                self._stocks.append(_Stock(offer, committed, len(committed), 0))

    def complete(self, candidate: Candidate, *, launch: bool) -> Sequence[Slot] | None:
        """Find slots with the cheapest further nodes; without `launch`, committed ones only."""
        wanted = Counter(candidate.missing())
        stocks = [s for s in self._suitable(candidate) if s.left and (launch or s.committed)]
        if not stocks:
            return None
        costs = tuple(stock.cost for stock in stocks)
        most = tuple(min(stock.left, wanted.total()) for stock in stocks)
        shortfalls = tuple(
            self._shortfall(candidate, bundle, count, stocks) for bundle, count in wanted.items()
        )
        kept = len(self._snapshot.coming)

        def find(counts: Counts) -> Sequence[Slot] | None:
            self._snapshot.expect(kept, _nodes(stocks, counts))
            return self._snapshot.find(candidate)

        # Arithmetic is quick, and is exact for identical bundles. Only if its answer does not fit
        # is each purchase put to the search.
        counts = _cheapest_by_arithmetic(costs, most, shortfalls)
        slots = counts and find(counts)
        if counts and not slots:
            counts = cheapest(costs, most, lambda c: _covers(shortfalls, c) and bool(find(c)))
            slots = counts and find(counts)
        if not (counts and slots):
            self._snapshot.expect(kept, {})
            return None
        launches: dict[Offer, int] = {}
        for stock, count in zip(stocks, counts, strict=True):
            stock.left, stock.used = stock.left - count, stock.used + count
            if count and not stock.committed:
                launches[stock.offer] = launches.get(stock.offer, 0) + count
        for offer, count in launches.items():
            self.orders[offer].append(count)
            self.reasons.update((bundle, offer) for bundle in wanted if offer.copies(bundle, 1))
        return slots

    def could_complete(self, candidate: Candidate, *, empty: bool = False) -> bool:
        """Whether all the nodes still to be had would do; with `empty`, once other groups leave."""
        stocks, size = self._suitable(candidate), len(candidate.missing())
        kept = len(self._snapshot.coming)
        self._snapshot.expect(kept, _nodes(stocks, [min(stock.left, size) for stock in stocks]))
        slots = self._snapshot.find(candidate, empty=empty)
        self._snapshot.expect(kept, {})
        return slots is not None

    def explain(self, candidate: Candidate) -> Obstacle:
        """Say why `complete` finds nothing."""
        offers = list(dict.fromkeys(stock.offer for stock in self._suitable(candidate)))
        return Obstacle(_cause(offers), self.could_complete(candidate, empty=True))

    def _suitable(self, candidate: Candidate) -> list[_Stock]:
        bundles = set(candidate.missing())
        return [stock for stock in self._stocks if stock.suits(candidate.option, bundles)]

    def _shortfall(
        self, candidate: Candidate, bundle: Bundle, count: int, stocks: list[_Stock]
    ) -> _Shortfall:
        strategy = candidate.option.strategy
        most = 1 if strategy == STRICT_SPREAD else count
        together = strategy == STRICT_PACK and not candidate.option.topology
        copies = (stock.offer.copies(bundle, most) for stock in stocks)
        if together and not candidate.fixed:
            return _Shortfall(count, tuple(count * (held == count) for held in copies))
        room = self._snapshot.cluster.copies(bundle, most)
        return _Shortfall(max(count - room, 0), tuple(copies))


@lru_cache(maxsize=4096)
def _cheapest_by_arithmetic(
    costs: Counts, most: Counts, shortfalls: tuple[_Shortfall, ...]
) -> Counts | None:
    return cheapest(costs, most, lambda counts: _covers(shortfalls, counts))


def _covers(shortfalls: tuple[_Shortfall, ...], counts: Counts) -> bool:
    """True of any purchase that fits, and of some that do not."""
    return all(sum(map(mul, short.copies, counts)) >= short.bundles for short in shortfalls)


def _cause(suitable: list[Offer]) -> str:
    if not suitable:
        return "no node type holds its bundles"
    shortages = [offer.shortage for offer in suitable if offer.shortage]
    names = ", ".join(offer.name for offer in suitable)
    return "; ".join(shortages) or f"it does not fit the most that may be launched of {names}"
