"""A placement of unlike bundles while it is being tried out."""

from collections.abc import Iterable
from typing import TypeAlias

import numpy as np

from gcs.core.placement.arrays import Floats, Mask
from gcs.core.placement.identical import lay_out
from gcs.core.placement.node import RELEASE, TAKE, amount
from gcs.core.placement.problem import Problem
from gcs.core.slicing import Sliced
from gcs_common.model.quantities import GPU
from gcs_common.model.requirements import Bundle

RowSlot: TypeAlias = tuple[int, tuple[int, ...]]
"""A `Slot` that names its node by its row."""

Layout: TypeAlias = list[tuple[Bundle, RowSlot]]


class Draft:
    """Puts bundles on the problem's own copy of the table, and takes them off again."""

    def __init__(self, problem: Problem) -> None:
        problem.detach()
        if problem.load is None:
            problem.load = np.zeros(len(problem.allowed), np.int64)
        self.problem = problem
        self.slots: dict[Bundle, list[RowSlot]] = {bundle: [] for bundle in problem.wanted}
        self._load = problem.load

    def missing(self, bundle: Bundle) -> int:
        """How many copies of a bundle have no slot yet."""
        return len(self.problem.wanted[bundle]) - len(self.slots[bundle])

    def layout(self) -> Layout:
        """Every bundle that has a slot."""
        return [(bundle, slot) for bundle, slots in self.slots.items() for slot in slots]

    def apply(self, layout: Layout) -> Sliced[None]:
        """Put bundles in the given slots."""
        for bundle, slot in layout:
            self.slots[bundle].append(slot)
            yield from self._move(bundle, slot, TAKE)
        self.problem.table.sync()

    def put(self, bundle: Bundle, row: int, count: int) -> Sliced[None]:
        """Put copies of a bundle in a row that has the room, on the devices that suit it best."""
        free = self.problem.table.nodes[row].devices
        chosen = self.problem.packing.devices(free, amount(bundle, GPU), count)
        yield from self.apply([(bundle, (row, devices)) for devices in chosen])

    def fill(
        self, bundles: Iterable[Bundle], allowed: Mask, bias: Floats | None = None
    ) -> Sliced[Bundle | None]:
        """Lay out what is missing of each bundle in turn; return the first that does not fit."""
        problem = self.problem
        for bundle in bundles:
            if count := self.missing(bundle):
                shares = yield from lay_out(problem, bundle, count, allowed, bias)
                if problem.budget.spend(2 * problem.pass_steps + count // 4):
                    yield
                if shares is None:
                    return bundle
                for row, share in shares:
                    yield from self.put(bundle, row, share)
        return None

    def rebalance(self, allowed: Mask) -> Sliced[None]:
        """Let each bundle in turn move to where the strategies would rather have it."""
        for bundle, slots in self.slots.items():
            for _ in range(len(slots)):
                slot = slots.pop(0)
                yield from self._move(bundle, slot, RELEASE)
                self.problem.table.sync()
                if (yield from self.fill([bundle], allowed)):
                    yield from self.apply([(bundle, slot)])

    def clear(self) -> Sliced[None]:
        """Take every bundle off again."""
        for bundle, slots in self.slots.items():
            while slots:
                yield from self._move(bundle, slots.pop(), RELEASE)
        self.problem.table.sync()

    def _move(self, bundle: Bundle, slot: RowSlot, sign: int) -> Sliced[None]:
        row, devices = slot
        table = self.problem.table
        table.put(row, table.nodes[row].changed(bundle, devices, sign))
        self._load[row] -= sign
        if self.problem.budget.spend(2):
            table.sync()
            yield
