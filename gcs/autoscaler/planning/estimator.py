"""Buys, in a snapshot, the nodes that one candidate of one gang lacks."""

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
from gcs_common.model.requirements import Bundle, Option
from gcs_protos.v1.spec_pb2 import STRICT_PACK, STRICT_SPREAD


class Miss(NamedTuple):
    """Why a candidate cannot be completed."""

    cause: str
    fits_later: bool
    """Whether it could be, once other groups leave."""


class _Lack(NamedTuple):
    """How many of one bundle have no room, and how many a node of each type holds."""

    bundles: int
    copies: Counts


@dataclass
class _Lot:
    """Nodes of one type, all paid for already or all yet to be."""

    offer: Offer
    paid: Sequence[str]
    left: int
    used: int = 0

    @property
    def cost(self) -> int:
        """Any number of nodes that are paid for is cheaper than one that is not."""
        return self.offer.cost << (0 if self.paid else COST_BITS)

    def next_ids(self, count: int) -> Sequence[str]:
        if self.paid:
            return self.paid[self.used : self.used + count]
        return _unlaunched(self.offer, self.offer.least + self.used, count)


def _unlaunched(offer: Offer, first: int, count: int) -> list[str]:
    return [f"\0{offer.name} {number}" for number in range(first, first + count)]


def is_unlaunched(node_id: str) -> bool:
    """Whether an id is made up, for a node that is yet to be launched."""
    return node_id.startswith("\0")


def _nodes(lots: list[_Lot], counts: Sequence[int]) -> dict[str, Offer]:
    pairs = zip(lots, counts, strict=True)
    return {node_id: lot.offer for lot, count in pairs for node_id in lot.next_ids(count)}


class Estimator:
    """Hands out booting nodes as if they were for sale, so that a plan made again is the same."""

    def __init__(self, snapshot: ClusterSnapshot, offers: Sequence[Offer]) -> None:
        self._snapshot = snapshot
        self._for_sale = [_Lot(offer, (), offer.most - offer.least) for offer in offers]
        self._lots = self._for_sale.copy()
        for offer in offers:
            if paid := [*offer.booting, *_unlaunched(offer, 0, offer.least)]:
                self._lots.append(_Lot(offer, paid, len(paid)))

    def launches(self) -> Counter[Offer]:
        """How many of each type to launch."""
        return +Counter({lot.offer: lot.offer.least + lot.used for lot in self._for_sale})

    def complete(self, candidate: Candidate, *, launch: bool) -> Sequence[Slot] | None:
        """Find slots with the cheapest further nodes; without `launch`, those paid for only."""
        wanted = Counter(candidate.missing())
        lots = [lot for lot in self._suitable(candidate) if lot.left and (launch or lot.paid)]
        if not lots:
            return None
        costs = tuple(lot.cost for lot in lots)
        most = tuple(min(lot.left, wanted.total()) for lot in lots)
        lacks = tuple(
            self._lack(candidate, bundle, count, lots) for bundle, count in wanted.items()
        )
        kept = len(self._snapshot.coming)

        def find(counts: Counts) -> Sequence[Slot] | None:
            self._snapshot.expect(kept, _nodes(lots, counts))
            return self._snapshot.find(candidate)

        # Arithmetic is quick, and is exact for identical bundles. Only if its answer does not fit
        # is each candidate put to the search.
        counts = _cheapest_by_arithmetic(costs, most, lacks)
        slots = counts and find(counts)
        if counts and not slots:
            counts = cheapest(costs, most, lambda c: _covers(lacks, c) and bool(find(c)))
            slots = counts and find(counts)
        if not (counts and slots):
            self._snapshot.expect(kept, {})
            return None
        for lot, count in zip(lots, counts, strict=True):
            lot.left, lot.used = lot.left - count, lot.used + count
        return slots

    def could_complete(self, candidate: Candidate, *, empty: bool = False) -> bool:
        """Whether all that is left to buy would do; with `empty`, once other groups leave."""
        lots, kept, size = (
            self._suitable(candidate),
            len(self._snapshot.coming),
            len(candidate.missing()),
        )
        self._snapshot.expect(kept, _nodes(lots, [min(lot.left, size) for lot in lots]))
        slots = self._snapshot.find(candidate, empty=empty)
        self._snapshot.expect(kept, {})
        return slots is not None

    def explain(self, candidate: Candidate) -> Miss:
        """Say why `complete` finds nothing."""
        offers = list(dict.fromkeys(lot.offer for lot in self._suitable(candidate)))
        return Miss(_cause(offers), self.could_complete(candidate, empty=True))

    def _suitable(self, candidate: Candidate) -> list[_Lot]:
        bundles = set(candidate.missing())
        return [lot for lot in self._lots if _suits(lot.offer, candidate.option, bundles)]

    def _lack(self, candidate: Candidate, bundle: Bundle, count: int, lots: list[_Lot]) -> _Lack:
        strategy = candidate.option.strategy
        most = 1 if strategy == STRICT_SPREAD else count
        together = strategy == STRICT_PACK and not candidate.option.topology
        copies = (lot.offer.copies(bundle, most) for lot in lots)
        if together and not candidate.fixed:
            return _Lack(count, tuple(count * (held == count) for held in copies))
        room = self._snapshot.cluster.copies(bundle, most)
        return _Lack(max(count - room, 0), tuple(copies))


@lru_cache(maxsize=4096)
def _cheapest_by_arithmetic(costs: Counts, most: Counts, lacks: tuple[_Lack, ...]) -> Counts | None:
    return cheapest(costs, most, lambda counts: _covers(lacks, counts))


def _covers(lacks: tuple[_Lack, ...], counts: Counts) -> bool:
    """True of any purchase that fits, and of some that do not."""
    return all(sum(map(mul, lack.copies, counts)) >= lack.bundles for lack in lacks)


def _suits(offer: Offer, option: Option, bundles: set[Bundle]) -> bool:
    labelled = all(level.label in offer.labels for level in option.topology)
    return labelled and any(offer.copies(bundle, 1) for bundle in bundles)


def _cause(suitable: list[Offer]) -> str:
    if not suitable:
        return "no node type holds its bundles"
    shortages = [offer.shortage for offer in suitable if offer.shortage]
    names = ", ".join(offer.name for offer in suitable)
    return "; ".join(shortages) or f"it does not fit the most that may be launched of {names}"
