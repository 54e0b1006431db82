"""Pools divide the nodes into sets that never share a placement."""

from collections.abc import Sequence

from gcs.core.placement.arrays import Mask
from gcs.core.placement.catalog import Catalog
from gcs.core.placement.node import Slot
from gcs_common.model.labels import POOL, Term


def pools_for(catalog: Catalog, fixed: Sequence[Slot | None]) -> list[str | None]:
    """The pools to try, in order. None stands for the nodes without one, and goes first."""
    pooled = catalog.labels.get(POOL, {})
    for slot in fixed:
        if slot and slot.node_id in catalog.rows:
            return [pooled.get(catalog.rows[slot.node_id])]
    names: list[str | None] = [None] if len(pooled) < len(catalog.rows) else []
    return [*names, *sorted(set(pooled.values()))]


def rows_of(catalog: Catalog, pool: str | None) -> Mask:
    """The rows of a pool's nodes."""
    if pool is None:
        return ~catalog.labelled(POOL)
    return catalog.matching(Term(POOL, frozenset([pool])))
