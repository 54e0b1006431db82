"""Works out the nodes that a candidate lacks, by adding them to a snapshot of the cluster."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from operator import mul
from typing import NamedTuple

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
    used: int = 0

    @property
    def cost(self) -> int:
        """Any number of committed nodes is cheaper than one more launch."""
        return self.offer.cost << (0 if self.committed else COST_BITS)

    def next_ids(self, count: int) -> Sequence[str]:
        if self.committed:
            return self.committed[self.used : self.used + count]
        return _unlaunched(self.offer, self.offer.least + self.used, count)


def _unlaunched(offer: Offer, first: int, count: int) -> list[str]:
    return [f"\0{offer.name} {number}" for number in range(first, first + count)]


def is_unlaunched(node_id: str) -> bool:
    """Whether an id is made up, for a node that is yet to be launched."""
    return node_id.startswith("\0")


def _nodes(stocks: list[_Stock], counts: Sequence[int]) -> dict[str, Offer]:
    pairs = zip(stocks, counts, strict=True)
    return {node_id: stock.offer for stock, count in pairs for node_id in stock.next_ids(count)}


class Estimator:
    """Chooses booting nodes as it would new ones, so that a plan made again is the same."""

    def __init__(self, snapshot: ClusterSnapshot, offers: Sequence[Offer]) -> None:
        self._snapshot = snapshot
        self._launchable = [_Stock(offer, (), offer.most - offer.least) for offer in offers]
        self._stocks = self._launchable.copy()
        for offer in offers:
            if committed := [*offer.booting, *_unlaunched(offer, 0, offer.least)]:
                self._stocks.append(_Stock(offer, committed, len(committed)))

    def launches(self) -> Counter[Offer]:
        """How many of each type to launch."""
        return +Counter({each.offer: each.offer.least + each.used for each in self._launchable})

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
        for stock, count in zip(stocks, counts, strict=True):
            stock.left, stock.used = stock.left - count, stock.used + count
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
        return [stock for stock in self._stocks if _suits(stock.offer, candidate.option, bundles)]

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


def _suits(offer: Offer, option: OptionSpec, bundles: set[Bundle]) -> bool:
    labelled = all(level.label in offer.labels for level in option.topology)
    return labelled and any(offer.copies(bundle, 1) for bundle in bundles)


def _cause(suitable: list[Offer]) -> str:
    if not suitable:
        return "no node type holds its bundles"
    shortages = [offer.shortage for offer in suitable if offer.shortage]
    names = ", ".join(offer.name for offer in suitable)
    return "; ".join(shortages) or f"it does not fit the most that may be launched of {names}"
