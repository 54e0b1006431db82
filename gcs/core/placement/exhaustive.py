"""Decides whether a few kinds of bundle fit on some nodes, by dynamic programming.

A *selection* says how many bundles of each kind are meant, as one number with a digit for each
kind. The selections that the nodes so far can hold between them are the bits of one integer, so
adding a bundle to all of them at once is a mask and a shift. Sixteen unlike bundles make 65,536
selections. The devices of a node are filled in the same way as the nodes of the cluster.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from math import prod
from typing import NamedTuple

from gcs.core.placement.draft import Layout
from gcs.core.placement.node import NodeCapacity, amount
from gcs.core.slicing import Budget, Sliced
from gcs_common.model.quantities import GPU, UNIT
from gcs_common.model.requirements import Bundle, total_resources

MOST_SELECTIONS = 1 << 18

# Amounts of several resources lie side by side in one integer, so that one subtraction takes a
# bundle from a node. Each field has a guard bit on top, which an overdraft clears.
_FIELD = 48


def selections(counts: Mapping[Bundle, int]) -> int:
    """The size of the problem, or some number above `MOST_SELECTIONS`."""
    if len(counts) >= MOST_SELECTIONS.bit_length():
        return MOST_SELECTIONS + 1
    return prod(count + 1 for count in counts.values())


class _Load(NamedTuple):
    """A selection that one node or device holds: the last load of `size - 1`, and one of `kind`."""

    size: int
    kind: int
    selection: int


class _Stage(NamedTuple):
    """A node or device, with the selections that those before it hold."""

    place: int
    loads: list[_Load]
    before: int


class _NodeClass(NamedTuple):
    """All that matters about a node: nodes that agree in this are interchangeable."""

    free: int
    devices: tuple[int, ...]
    kinds: tuple[int, ...]


class Solver:
    """Places one set of bundles. What it learns of some nodes carries over to others like them."""

    def __init__(self, counts: Mapping[Bundle, int], budget: Budget) -> None:
        self._budget = budget
        self._bundles = list(counts)
        self._counts = list(counts.values())
        self._gpus = [amount(bundle, GPU) for bundle in counts]
        self._fractions = [kind for kind, gpu in enumerate(self._gpus) if 0 < gpu < UNIT]
        self._size = selections(counts)
        self._strides = [prod(n + 1 for n in self._counts[:kind]) for kind in range(len(counts))]
        self._incomplete = [self._lacking(kind) for kind in range(len(counts))]
        self._totals = total_resources(counts)
        self._needs = [self._side_by_side(dict(bundle.resources)) for bundle in counts]
        self._guards = self._side_by_side(dict.fromkeys(self._totals, 1 << _FIELD - 1))
        self._device_loads: dict[int, list[_Load]] = {}
        self._node_loads: dict[_NodeClass, list[_Load]] = {}
        self._too_small: set[tuple[_NodeClass, ...]] = set()

    def solve(self, nodes: Mapping[int, NodeCapacity]) -> Sliced[Layout | None]:
        """Place everything on the shortest prefix of `nodes`, by row, that can hold it."""
        states = {}
        for row, node in nodes.items():
            states[row] = self._classify(node)
            yield from self._spend(len(self._bundles))
        if (together := tuple(sorted(states.values()))) in self._too_small:
            return None
        everything = self._size - 1
        reached, stages, useless = 1, [], set()
        for row, state in states.items():
            if state in useless:
                continue
            if state not in self._node_loads:
                self._node_loads[state] = yield from self._list_loads(nodes[row], state)
            stages.append(_Stage(row, self._node_loads[state], reached))
            reached = yield from self._extend(reached, self._node_loads[state])
            if reached == stages[-1].before:  # Nor will another node like it ever add anything.
                useless.add(state)
                stages.pop()
            if reached >> everything:
                layout: Layout = []
                for place, selection in (yield from self._trace(stages, everything)):
                    layout += yield from self._assign_devices(place, nodes[place], selection)
                return layout
        self._too_small.add(together)
        return None

    def _classify(self, node: NodeCapacity) -> _NodeClass:
        free = {name: min(node.free.get(name, 0), total) for name, total in self._totals.items()}
        kinds = tuple(kind for kind, bundle in enumerate(self._bundles) if node.holds(bundle))
        devices = tuple(sorted(node.devices)) if GPU in free else ()
        return _NodeClass(self._side_by_side(free), devices, kinds)

    def _list_loads(self, node: NodeCapacity, state: _NodeClass) -> Sliced[list[_Load]]:
        _, reached = yield from self._fill_devices(node)
        whole = node.devices.count(UNIT)

        # A load carries what is free, the whole devices it uses, and its selection of fractions.
        def add(carried: tuple[int, ...], kind: int) -> tuple[int, ...] | None:
            free, used, fractions = carried
            free -= self._needs[kind]
            if free & self._guards != self._guards:
                return None
            if gpu := self._gpus[kind]:
                used += gpu // UNIT
                fractions += self._strides[kind] if gpu < UNIT else 0
                if used > whole or not reached[-1 - used] >> fractions & 1:
                    return None
            return free, used, fractions

        return (yield from self._loads(state.kinds, (state.free | self._guards, 0, 0), add))

    def _fill_devices(self, node: NodeCapacity) -> Sliced[tuple[list[_Stage], list[int]]]:
        """The selections of fractions that fit on the first 0, 1, 2... devices, whole ones last."""

        def add(state: tuple[int, ...], kind: int) -> tuple[int, ...] | None:
            left = state[0] - self._gpus[kind]
            return (left,) if left >= 0 else None

        stages, reached = [], [1]
        useless = None
        all_fractions = sum(self._counts[kind] * self._strides[kind] for kind in self._fractions)
        for free, device in sorted((free, device) for device, free in enumerate(node.devices)):
            before = after = reached[-1]
            if free != useless and not before >> all_fractions:
                if free not in self._device_loads:
                    self._device_loads[free] = yield from self._loads(self._fractions, (free,), add)
                after = yield from self._extend(before, self._device_loads[free])
            if after == before:
                useless = free
            else:
                stages.append(_Stage(device, self._device_loads[free], before))
            reached.append(after)
        return stages, reached

    def _assign_devices(self, row: int, node: NodeCapacity, selection: int) -> Sliced[Layout]:
        """Choose the devices for a selection that the node holds."""
        digits = list(self._digits(selection))
        layout: Layout = []
        whole = [device for device, free in enumerate(node.devices) if free == UNIT]
        if fractions := sum(digits[kind] * self._strides[kind] for kind in self._fractions):
            stages, _ = yield from self._fill_devices(node)
            for device, share in (yield from self._trace(stages, fractions)):
                whole = [other for other in whole if other != device]
                for bundle, count in zip(self._bundles, self._digits(share), strict=True):
                    layout += [(bundle, (row, (device,)))] * count
        for kind, (bundle, count) in enumerate(zip(self._bundles, digits, strict=True)):
            width = self._gpus[kind] // UNIT
            for _ in range(0 if kind in self._fractions else count):
                layout.append((bundle, (row, tuple(whole[:width]))))
                del whole[:width]
        return layout

    def _loads(
        self,
        kinds: Sequence[int],
        start: tuple[int, ...],
        add: Callable[[tuple[int, ...], int], tuple[int, ...] | None],
    ) -> Sliced[list[_Load]]:
        """List, depth first, every selection of `kinds` that `add` accepts bundle by bundle."""
        loads = []
        stack = [(_Load(0, 0, 0), start, kinds)]
        while stack:
            load, state, open_kinds = stack.pop()
            loads.append(load)
            fitting: list[int] = []
            for kind in open_kinds:
                stride, count = self._strides[kind], self._counts[kind]
                if load.selection // stride % (count + 1) < count and (after := add(state, kind)):
                    fitting = [*fitting, kind]
                    stack.append(
                        (_Load(load.size + 1, kind, load.selection + stride), after, fitting)
                    )
            if len(loads) % 64 == 0:
                yield from self._spend(64)
        return loads[1:]

    def _extend(self, reached: int, loads: list[_Load]) -> Sliced[int]:
        """The selections that are within reach with one more node or device."""
        with_load = {0: reached}
        steps = 1 + (self._size >> 17)
        for done, (size, kind, _) in enumerate(loads, 1):
            more = (with_load[size - 1] & self._incomplete[kind]) << self._strides[kind]
            with_load[size] = more
            reached |= more
            if done % 16 == 0:
                yield from self._spend(16 * steps)
        yield from self._spend(len(loads) % 16 * steps)
        return reached

    def _trace(self, stages: list[_Stage], selection: int) -> Sliced[list[tuple[int, int]]]:
        """Split a selection that was reached into the share of each place, using early ones."""
        shares = []
        for place, loads, before in reversed(stages):
            if before >> selection & 1:
                continue
            bits = before.to_bytes(self._size // 8 + 1, "little")
            most = list(self._digits(selection))
            for _, _, share in loads:
                rest = selection - share
                if (
                    rest >= 0
                    and bits[rest >> 3] >> (rest & 7) & 1
                    and all(map(int.__le__, self._digits(share), most))
                ):
                    shares.append((place, share))
                    selection = rest
                    break
            if self._budget.spend(4 + len(loads) // 16):
                yield
        return shares[::-1]

    def _digits(self, selection: int) -> Iterator[int]:
        for count in self._counts:
            selection, digit = divmod(selection, count + 1)
            yield digit

    def _lacking(self, kind: int) -> int:
        """The selections that have room for one more of a kind."""
        stride, count = self._strides[kind], self._counts[kind]
        bits, period = (1 << stride * count) - 1, stride * (count + 1)
        while period < self._size:
            bits |= bits << period
            period *= 2
        return bits

    def _side_by_side(self, amounts: Mapping[str, int]) -> int:
        return sum(amounts.get(name, 0) << _FIELD * at for at, name in enumerate(self._totals))

    def _spend(self, steps: int) -> Sliced[None]:
        self._budget.check()
        if self._budget.spend(steps):
            yield
