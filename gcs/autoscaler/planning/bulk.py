"""Finds node types that are too dear for any one gang, and cheaper when several share them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gcs.autoscaler.planning.offer import Offer
from gcs.core.placement import Candidate, Slot
from gcs_common.model import limits
from gcs_common.model.requirements import Bundle

_TRIES = 4


class Bulk(NamedTuple):
    """Nodes that a plan fills before it compares prices."""

    offer: Offer
    nodes: int
    bundles: frozenset[Bundle]
    """Those for which one may be launched. Others only fill the gaps."""


@dataclass
class Spending:
    """What a plan's new nodes are for."""

    reasons: set[tuple[Bundle, Offer]] = field(default_factory=set)
    """Each type that is launched, with each bundle that it is launched for."""
    nodes: dict[str, Offer] = field(default_factory=dict)
    placements: list[tuple[Candidate, Sequence[Slot]]] = field(default_factory=list)

    def alternatives(self, offer: Offer) -> Iterator[Bulk]:
        """Numbers of one type that are worth a try, from the most that could be filled down."""
        overpaid = {
            (bundle, kind)
            for bundle, kind in self.reasons
            if offer.cost * _copies(kind, bundle) < kind.cost * _copies(offer, bundle)
        }
        if not overpaid:
            return
        bundles = frozenset(bundle for bundle, _ in overpaid)
        moving = overpaid | {(bundle, offer) for bundle in bundles}
        filled = math.fsum(
            1 / _copies(offer, bundle)
            for candidate, slots in self.placements
            for bundle, slot in zip(candidate.missing(), slots, strict=True)
            if (bundle, self.nodes.get(slot.node_id)) in moving
        )
        most = min(math.ceil(round(filled, 6)), offer.most - offer.least)
        for nodes in range(most, max(most - _TRIES, 0), -1):
            yield Bulk(offer, nodes, bundles)


def _copies(offer: Offer, bundle: Bundle) -> int:
    return offer.copies(bundle, limits.BUNDLES_PER_GROUP)
