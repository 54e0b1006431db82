"""Turns what quota says of a waiting group into selectors, which any autoscaler understands."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from gcs_common.model.labels import ACCELERATOR_TYPE, NODE_ID, SelectorTerm
from gcs_common.model.quantities import GPU
from gcs_common.model.requirements import Bundle, OptionSpec
from gcs_protos.v1.demand_pb2 import GangResourceRequest
from gcs_protos.v1.node_pb2 import Node


class PresentNodes:
    """The nodes that a group with `new_nodes_only` must keep off."""

    def __init__(self, nodes: Iterable[Node], now: float) -> None:
        self._nodes, self._now = nodes, now
        self._first: dict[int, frozenset[str]] = {}

    def narrow(
        self, option: OptionSpec, gang: GangResourceRequest, missing: Sequence[int] = ()
    ) -> OptionSpec:
        """An option whose bundles, or just the `missing` ones, go only where quota would let them.

        Nodes join one by one, so those that have come since the group began to wait may hold all
        but its largest bundle. Otherwise each would be bought again until the last had come.
        """
        if not (gang.barred_models or gang.new_nodes_only):
            return option
        bundles, indexes = list(option.bundles), missing or range(len(option.bundles))
        old = present = frozenset[str]()
        if gang.new_nodes_only:
            began = self._now - gang.waiting_seconds
            old = self._oldest(bisect_right(self._by_age, began, key=lambda entry: entry[0]))
            present = self._oldest(len(self._by_age))
        largest = max(indexes, key=lambda index: _size(dict(bundles[index].resources)))
        barred = frozenset(gang.barred_models)
        narrowed = {b: _avoid(_avoid_models(b, barred), NODE_ID, old) for b in set(bundles)}
        for index in indexes:
            bundles[index] = narrowed[bundles[index]]
        bundles[largest] = _avoid(bundles[largest], NODE_ID, present)
        return replace(option, bundles=tuple(bundles))

    @cached_property
    def _by_age(self) -> list[tuple[float, str]]:
        """A node that has just come is idle, and one that is in use counts as the oldest."""
        return sorted((node.idle_since, node.node_id) for node in self._nodes if node.alive)

    def _oldest(self, count: int) -> frozenset[str]:
        if count not in self._first:
            self._first[count] = frozenset(node_id for _, node_id in self._by_age[:count])
        return self._first[count]


def _size(resources: Mapping[str, int]) -> tuple[int, int]:
    return resources.get(GPU, 0), sum(resources.values())


def _avoid_models(bundle: Bundle, barred: frozenset[str]) -> Bundle:
    """An option that names its one model is allowed only if the team can afford that."""
    terms = [term for term in bundle.selector if term.key == ACCELERATOR_TYPE]
    if GPU not in dict(bundle.resources) or any(
        len(t.values) == 1 and not t.negated for t in terms
    ):
        return bundle
    return _avoid(bundle, ACCELERATOR_TYPE, barred)


def _avoid(bundle: Bundle, key: str, values: frozenset[str]) -> Bundle:
    """Ray takes only one term for each label."""
    if not values:
        return bundle
    terms = {term.key: term for term in bundle.selector}
    if (term := terms.get(key)) is None:
        terms[key] = SelectorTerm(key, values, negated=True)
    else:
        kept = term.values | values if term.negated else term.values - values
        terms[key] = term._replace(values=kept)
    return Bundle(bundle.resources, tuple(terms[key] for key in sorted(terms)))
