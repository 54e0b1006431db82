"""Finds a placement for one option, in slices."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias, cast

from gcs.core.placement.cluster import Cluster
from gcs.core.placement.draft import RowSlot
from gcs.core.placement.identical import lay_out
from gcs.core.placement.mixed import MixedSearch
from gcs.core.placement.node import Footprint, Slot, amount
from gcs.core.placement.problem import Problem, build_problem
from gcs.core.slicing import OutOfSteps, Sliced
from gcs_common.model.labels import POOL
from gcs_common.model.quantities import GPU
from gcs_common.model.requirements import Bundle, OptionSpec

DEFAULT_BUDGET = 400_000


@dataclass(frozen=True, slots=True)
class Found:
    """A slot for every bundle of the option, in index order, fixed ones included."""

    slots: tuple[Slot, ...]


@dataclass(frozen=True, slots=True)
class NoFit:
    """No assignment exists."""


@dataclass(frozen=True, slots=True)
class Undecided:
    """The budget ran out first."""


Outcome: TypeAlias = Found | NoFit | Undecided
Search: TypeAlias = Sliced[Outcome]


def search(
    cluster: Cluster,
    option: OptionSpec,
    *,
    fixed: Sequence[Slot | None] = (),
    freed: Iterable[tuple[Bundle, Slot]] = (),
    empty: bool = False,
    reserved: Sequence[Footprint] = (),
    excluded: Collection[str] = (),
    budget: int = DEFAULT_BUDGET,
) -> Search:
    """Look for a placement, yielding every few milliseconds of work. An ordinary one never yields.

    If the cluster changes during a pause, `take` may refuse a `Found`, and a `NoFit` says nothing
    about capacity that has appeared. A placement lies within one pool of nodes.

    fixed: for a repair, one entry for each bundle: its slot, already taken, or None if it is lost.
    freed: taken bundles to count as free.
    empty: count every node as usable and as holding nothing but `fixed`.
    reserved: what is kept for others, as far as it is free.
    excluded: the ids of nodes that get none of the bundles.
    budget: the steps, of a few microseconds, after which a hard case is `Undecided`.
    """
    fixed = tuple(fixed)
    if POOL not in cluster.catalog.labels:
        problem = yield from build_problem(cluster, option, fixed, freed, empty, reserved, budget)
        problem.exclude(cluster.catalog.rows, excluded)
        return (yield from _solve(problem))
    outcome: Outcome = NoFit()
    freed = list(freed)
    for pool in cluster.catalog.pools(slot.node_id for slot in fixed if slot):
        problem = yield from build_problem(cluster, option, fixed, freed, empty, reserved, budget)
        problem.allowed = problem.allowed & cluster.catalog.in_pool(pool)[: len(problem.allowed)]
        problem.exclude(cluster.catalog.rows, excluded)
        match (yield from _solve(problem)):
            case Found() as found:
                return found
            case Undecided():
                outcome = Undecided()
    return outcome


def _solve(problem: Problem) -> Search:
    try:
        placed = yield from (_mixed if len(problem.wanted) > 1 else _identical)(problem)
    except OutOfSteps:
        return Undecided()
    return Found(cast("tuple[Slot, ...]", tuple(problem.slots))) if placed else NoFit()


def _identical(problem: Problem) -> Sliced[bool]:
    for bundle, indexes in problem.wanted.items():
        shares = yield from lay_out(problem, bundle, len(indexes), problem.allowed)
        if shares is None:
            return False
        gpu, upcoming = amount(bundle, GPU), iter(indexes)
        chosen: dict[tuple[tuple[int, ...], int], list[tuple[int, ...]]] = {}
        for row, share in shares:
            node = problem.table.nodes[row]
            if (like := (node.devices, share)) not in chosen:
                chosen[like] = problem.packing.devices(node.devices, gpu, share)
            for devices in chosen[like]:
                problem.slots[next(upcoming)] = Slot(node.id, devices)
            if problem.budget.spend(1 + share // 8):
                problem.detach()
                yield
    return True


def _mixed(problem: Problem) -> Sliced[bool]:
    layout = yield from MixedSearch(problem).place()
    if layout is None:
        return False
    # Domains are numbered as they first appear, and each kind's indexes follow those numbers, so
    # that consecutive indexes are neighbours across kinds too.
    numbers: dict[tuple[int, int], int] = {}

    def position(slot: RowSlot) -> list[int]:
        path = [*(domains.of_row.item(slot[0]) for domains in problem.domains), slot[0]]
        return [numbers.setdefault(domain, len(numbers)) for domain in enumerate(path)]

    for bundle, indexes in problem.wanted.items():
        in_order = sorted(layout[bundle], key=position)
        for index, (row, devices) in zip(indexes, in_order, strict=True):
            problem.slots[index] = Slot(problem.table.nodes[row].id, devices)
        if problem.budget.spend(len(indexes)):
            yield
    return True
