"""Says why an option does not fit, from the same arrays and counts that the search uses."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from gcs.core.placement.arrays import Mask
from gcs.core.placement.cluster import Cluster
from gcs.core.placement.identical import measure
from gcs.core.placement.node import Footprint, Slot, merged
from gcs.core.placement.problem import Problem, build_problem
from gcs.core.placement.suggestions import suggest
from gcs.core.slicing import run_to_end
from gcs_common.model.labels import ADMINS_ONLY, NOT_ADMINS_ONLY, POOL
from gcs_common.model.quantities import CPU, GPU, MEMORY, UNIT, to_amount
from gcs_common.model.requirements import Bundle, OptionSpec, total_resources
from gcs_protos.v1.spec_pb2 import STRICT_PACK, STRICT_SPREAD

_EXAMINED = 32
"""The most distinct bundles, resources or terms that are looked at."""


class Diagnosis(NamedTuple):
    """The fields of the same names in `gcs.v1.OptionExplanation`."""

    rejected_nodes: dict[str, int]
    """The nodes that cannot take the bundle that is hardest to place, each by its first cause."""
    nearest_miss: str
    suggestions: list[str]


def diagnose(
    cluster: Cluster,
    option: OptionSpec,
    *,
    fixed: Sequence[Slot | None] = (),
    freed: Iterable[tuple[Bundle, Slot]] = (),
    empty: bool = False,
    reserved: Sequence[Footprint] = (),
) -> Diagnosis:
    """Explain a `NoFit` that `search` gave for the same arguments."""
    problem = run_to_end(build_problem(cluster, option, fixed, freed, empty, reserved, budget=0))
    if not len(cluster) or not problem.wanted:
        return Diagnosis({}, "the cluster has no nodes" if problem.wanted else "", [])
    counts = dict(islice(problem.counts().items(), _EXAMINED))
    rooms = {b: measure(problem, b, count, problem.allowed).total for b, count in counts.items()}
    hardest = min(counts, key=lambda bundle: rooms[bundle] / counts[bundle])
    diagnoser = _Diagnoser(cluster, option, problem, empty)
    rejected, miss = diagnoser.filter_nodes(hardest)
    if not miss and problem.leading(STRICT_PACK) == len(problem.strategies):
        resources, terms = merged(problem.counts())
        rejected, miss = diagnoser.filter_nodes(Bundle(resources[:_EXAMINED], terms[:_EXAMINED]))
    if not miss and rooms[hardest] < counts[hardest]:
        miss = diagnoser.too_few(hardest, counts[hardest], rooms[hardest])
    miss = miss or diagnoser.too_little_in_all() or diagnoser.clash()
    return Diagnosis(rejected, miss, suggest(cluster.catalog, list(counts), option.topology))


class _Diagnoser:
    def __init__(self, cluster: Cluster, option: OptionSpec, problem: Problem, empty: bool) -> None:
        self._cluster = cluster
        self._problem = problem
        self._table = problem.table
        self._free = "" if empty else " free"
        self._labels = [level.label for level in option.topology]
        self._places = [*(f"{label!r} value" for label in self._labels), "node"]
        self._strict_depth = problem.leading(STRICT_PACK)

    def filter_nodes(self, bundle: Bundle) -> tuple[dict[str, int], str]:
        """Count the rejected nodes by cause; if none is left, also say what came nearest."""
        rejected: dict[str, Mask] = {}
        left = self._cluster.blank.usable
        for cause, passed, miss in self._conditions(bundle):
            rejected[cause] = left & ~passed
            if not (left := left & passed).any():
                return _counted(rejected), miss
        suitable = left
        for name, units in bundle.resources:
            passed = self._table.room(name) >= units
            small = self._cluster.blank.free(name) < units
            rejected[f"too little {name}"] = left & small
            rejected[f"{name} in use"] = left & ~small & ~passed
            left = left & passed
        return _counted(rejected), "" if left.any() else self._nearest(bundle, suitable)

    def _conditions(self, bundle: Bundle) -> Iterator[tuple[str, Mask, str]]:
        """What a node must meet besides having room: a cause, who passes, and a sentence."""
        problem = self._problem
        also = ""
        for term in (term for term in bundle.selector if term != NOT_ADMINS_ONLY):
            passed = self._cluster.catalog.matching(term)
            shown = f"{term.key}={_shortened(term.expression)}"
            yield f"does not match {shown}", passed, f"no node{also} matches {shown}"
            also = " that meets the other terms"
        for label in self._labels:
            labelled = self._cluster.catalog.labelled(label)
            yield f"has no label {label}", labelled, f"no suitable node has the label {label!r}"
        for name, _ in bundle.resources:
            some = self._cluster.blank.free(name) > 0
            suitable = " suitable" if name in self._cluster.catalog.resources else ""
            yield f"has no {name}", some, f"no{suitable} node has any {name}"
        if NOT_ADMINS_ONLY in bundle.selector:
            why = f"every suitable node is for admins only: it has the label {ADMINS_ONLY}"
            yield "for admins only", self._cluster.catalog.matching(NOT_ADMINS_ONLY), why
        other, cluster = "", self._cluster
        for cause, node_ids in (("cordoned", cluster.cordoned), ("avoided", cluster.avoided)):
            rest = np.ones_like(self._table.usable)
            rest[[cluster.catalog.rows[id_] for id_ in node_ids]] = False
            yield cause, rest | self._table.usable, f"every suitable node{other} is {cause}"
            other += f" {'or' if other else 'that is not'} {cause}" if node_ids else ""
        away = "unreachable or draining"
        yield away, self._table.usable, f"every suitable node{other} is unhealthy, {away}"
        yield "reserved", problem.allowed, "every suitable node is reserved for a waiting group"
        ruled_out = "ruled out by the surviving bundles"
        yield ruled_out, problem.compatible(problem.allowed), f"every suitable node is {ruled_out}"

    def _nearest(self, bundle: Bundle, suitable: Mask) -> str:
        rows = suitable.nonzero()[0]
        shares = np.minimum([self._table.room(name)[rows] / n for name, n in bundle.resources], 1)
        best = rows[shares.sum(0).argmax()]
        short = [(name, n) for name, n in bundle.resources if self._table.room(name)[best] < n]
        has = [(name, int(self._table.room(name)[best])) for name, _ in short]
        on_device = len(short) == 1 and short[0][0] == GPU and short[0][1] < UNIT
        return self._shortfall(short, "on one device" if on_device else "on one node", has)

    def too_few(self, bundle: Bundle, count: int, room: int) -> str:
        """Some nodes take the bundle, but not often enough."""
        strategies, each = self._problem.strategies, _listed(bundle.resources)
        where = self._scope()
        if STRICT_SPREAD in strategies:
            places = f"{count} {self._places[strategies.index(STRICT_SPREAD)]}s{where}"
            found = (
                f"the best has {room}" if where else f"there {'is' if room == 1 else 'are'} {room}"
            )
            return f"needs {places} with room for {each}; {found}"
        holder = "the best has" if where else "the nodes have"
        return f"needs {count} bundles of {each}{where}; {holder} room for {room}"

    def too_little_in_all(self) -> str:
        """The bundles need more in sum than the cluster, or the best strict domain, has."""
        problem, table = self._problem, self._table
        allowed = problem.compatible(problem.allowed)
        if len(problem.wanted) <= _EXAMINED:
            rows = np.concatenate([table.fitting(bundle, allowed) for bundle in problem.wanted])
            allowed = np.bincount(rows, minlength=len(allowed)) > 0
        of_row, _ = problem.domain_of(self._strict_depth)
        for name, total in islice(total_resources(problem.counts()).items(), _EXAMINED):
            most = int(np.bincount(of_row, table.free(name) * allowed).max())
            if most < total and self._strict_depth:
                return self._shortfall([(name, total)], self._scope().strip(), [(name, most)])
            if most < total:
                needs, has = _quantity(name, total), _quantity(name, most, bare=True)
                return f"needs {needs} in all; the nodes that fit a bundle have {has}{self._free}"
        return ""

    def clash(self) -> str:
        """Nothing is short on its own."""
        strategies = self._problem.strategies
        how = self._scope()
        if STRICT_SPREAD in strategies:
            how += f" with one to each {self._places[strategies.index(STRICT_SPREAD)]}"
        if POOL in self._cluster.catalog.labels:
            how += " in one pool"
        return f"each bundle fits alone, but no arrangement holds them all{how}"

    def _scope(self) -> str:
        depth = self._strict_depth
        if depth == len(self._places):
            return " on one node"
        return f" within one {self._places[depth - 1]}" if depth else ""

    def _shortfall(
        self, needs: list[tuple[str, int]], where: str, has: list[tuple[str, int]]
    ) -> str:
        best = _quantity(*has[0], bare=True) if len(has) == 1 else _listed(has)
        return f"needs {_listed(needs)} {where}; the best has {best}{self._free}"


def _counted(rejected: dict[str, Mask]) -> dict[str, int]:
    return {cause: int(rows.sum()) for cause, rows in rejected.items() if rows.any()}


def _shortened(text: str) -> str:
    return text if len(text) <= 80 else f"{text[:77]}..."


def _listed(resources: Iterable[tuple[str, int]]) -> str:
    *others, last = (_quantity(name, units) for name, units in resources)
    return f"{', '.join(others)} and {last}" if others else last


def _quantity(name: str, units: int, bare: bool = False) -> str:
    """An amount in words; `bare` leaves out the name of the resource."""
    if name == MEMORY:
        power = min(max(units.bit_length() - 1, 0) // 10, 4)
        size = f"{units / 1024**power:.6g} {('bytes', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
        return size if bare else f"{size} of memory"
    number = f"{to_amount(name, units):.15g}"
    return number if bare else f"{number} {name}{'s' * (name in (CPU, GPU) and units != UNIT)}"
