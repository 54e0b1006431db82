"""What stays the same while a node lives: its row, its labels and the names of its resources."""

from collections.abc import Iterable, Mapping
from heapq import heappop, heappush
from typing import NamedTuple

import numpy as np

from gcs.core.placement.arrays import Ints, Mask, remember
from gcs.core.placement.node import NodeCapacity
from gcs_common.model.labels import POOL, SelectorTerm

_CACHED_LABELS = 64
_CACHED_TERMS = 512
_CACHED_PATHS = 32


class Domains(NamedTuple):
    """The nodes divided by a path of labels, such as zone and then rack."""

    of_row: Ints
    parent: Ints
    """For each domain, the domain of the level above that it lies in."""


class _Codes(NamedTuple):
    """One label as a column of numbers. A row without the label has 0."""

    of_value: dict[str, int]
    of_row: Ints

    def enter(self, row: int, value: str) -> None:
        self.of_row[row] = self.of_value.setdefault(value, len(self.of_value) + 1)


class Catalog:
    """Gives each node a row, and answers questions about labels for all rows at once.

    Columns are made only for the labels that are asked about, so a label or resource that is
    peculiar to one node costs one entry and not one array.
    """

    def __init__(self) -> None:
        self.rows: dict[str, int] = {}
        self.size = 0
        """The length of every array. It never shrinks."""
        self.version = 0
        """Grows when a node joins or leaves, or gains or loses a GPU."""
        self.resources: dict[str, set[int]] = {}
        """The rows that have each resource."""
        self.labels: dict[str, dict[int, str]] = {}
        """For each label, the rows that have it and their values."""
        self._vacant: list[int] = []
        self._codes: dict[str, _Codes] = {}
        self._masks: dict[SelectorTerm, Mask] = {}
        self._domains: dict[tuple[str, ...], Domains] = {}

    def add(self, node_id: str, resources: Iterable[str], labels: Mapping[str, str]) -> int:
        """Enter a node, and return its row."""
        if not self._vacant:
            self._vacant = list(range(self.size, self.size + self.size // 8 + 8))
            self.size += len(self._vacant)
            self._codes.clear()
        row = self.rows[node_id] = heappop(self._vacant)
        for name in resources:
            self.resources.setdefault(name, set()).add(row)
        for key, value in labels.items():
            self.labels.setdefault(key, {})[row] = value
            if codes := self._codes.get(key):
                codes.enter(row, value)
                if len(codes.of_value) > 2 * self.size:  # Mostly the values of nodes long gone.
                    del self._codes[key]
        self._changed()
        return row

    def remove(self, node: NodeCapacity) -> None:
        """Forget a node, and let a later one have its row."""
        row = self.rows.pop(node.id)
        heappush(self._vacant, row)
        for name in node.free:
            self.resources[name].remove(row)
            if not self.resources[name]:
                del self.resources[name]
        for key in node.labels:
            del self.labels[key][row]
            if not self.labels[key]:
                del self.labels[key]
            if codes := self._codes.get(key):
                codes.of_row[row] = 0
        self._changed()

    def labelled(self, key: str) -> Mask:
        """The rows that have a label."""
        return self._coded(key).of_row > 0

    def matching(self, term: SelectorTerm) -> Mask:
        """The rows that satisfy a term. The caller must not change the result."""
        if (mask := self._masks.get(term)) is not None:
            return mask
        codes = self._coded(term.key)
        wanted = np.zeros(len(codes.of_value) + 1, np.bool_)
        wanted[[codes.of_value[value] for value in term.values if value in codes.of_value]] = True
        return remember(self._masks, term, wanted[codes.of_row] != term.negated, _CACHED_TERMS)

    def pools(self, kept: Iterable[str]) -> list[str | None]:
        """The pools to try, in order, for a placement that keeps these nodes. It lies within one.

        None stands for the nodes without a pool, and goes first.
        """
        pooled = self.labels.get(POOL, {})
        for node_id in kept:
            if node_id in self.rows:
                return [pooled.get(self.rows[node_id])]
        names: list[str | None] = [None] if len(pooled) < len(self.rows) else []
        return [*names, *sorted(set(pooled.values()))]

    def in_pool(self, pool: str | None) -> Mask:
        """The rows of a pool's nodes."""
        if pool is None:
            return ~self.labelled(POOL)
        return self.matching(SelectorTerm(POOL, frozenset([pool])))

    def domains(self, path: tuple[str, ...]) -> Domains:
        """Divide the rows by the last label of a path. Rack 1 of zone a is not rack 1 of zone b."""
        if (known := self._domains.get(path)) is not None:
            return known
        codes = self._coded(path[-1])
        base = len(codes.of_value) + 1
        outer = self.domains(path[:-1]).of_row if path[:-1] else 0
        pairs, of_row = np.unique(outer * base + codes.of_row, return_inverse=True)
        return remember(self._domains, path, Domains(of_row, pairs // base), _CACHED_PATHS)

    def _coded(self, key: str) -> _Codes:
        if (codes := self._codes.get(key)) is not None:
            return codes
        codes = _Codes({}, np.zeros(self.size, np.int64))
        for row, value in self.labels.get(key, {}).items():
            codes.enter(row, value)
        return remember(self._codes, key, codes, _CACHED_LABELS)

    def _changed(self) -> None:
        self.version += 1
        self._masks.clear()
        self._domains.clear()
