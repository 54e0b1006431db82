"""Chooses among the nodes and devices that fit, so as to strand as little GPU capacity as it can.

The cost of a node is the GPU capacity that placing the bundle there is expected to strand:

- in a gap on a device that later bundles are unlikely to fill;
- behind a shortage of CPU or memory;
- by breaking into an idle node, which a bundle of several GPUs could have had;
- by using a kind of node that other bundles' selectors insist on.

Among equals, and until a GPU has been asked for, permanent nodes win, and then the fullest.
"""

from collections import Counter

import numpy as np

from gcs.core.placement.arrays import Floats, Ints, remember
from gcs.core.placement.node import amount
from gcs.core.placement.profile import HOST, STEP, DemandProfile
from gcs.core.placement.table import CapacityTable
from gcs_common.model.labels import Selector
from gcs_common.model.quantities import GPU, UNIT
from gcs_common.model.requirements import Bundle, OptionSpec

# The weights of the parts of a cost, against a gap on a device at 1.
_SHORTAGE = 0.3
_IDLE_NODE = 0.03
_CONTENTION = 0.1
_TIGHTEST_DEVICE = 0.002
_FULLEST_NODE = 3e-4 / (UNIT << 10)

_MOST_CONTENTION = 10.0
_REFIT_EVERY = 4096
_CACHED_AMOUNTS = 256
_CACHED_FROM_ROWS = 128

_FREE = np.linspace(0, 1, UNIT + 1)
# Concave, so that the same share lowers it most on the device that has least left.
_LOOSENESS = _TIGHTEST_DEVICE * _FREE * (1 - _FREE)
# Follows a table of waste, where a negative index, from a share that does not fit, lands.
_OVERDRAWN = np.full(UNIT, 2.0)


class Packing:
    """The packing policy of one cluster. Its caches never change an answer."""

    def __init__(self, table: CapacityTable, blank: CapacityTable) -> None:
        self._table = table
        self._blank = blank
        self._profile = DemandProfile()
        self._gpu_options = 0
        self._next_refit = 1
        self._waste: Floats = np.concatenate((_LOOSENESS, _OVERDRAWN))
        self._idle_worth: Floats = np.zeros(0)
        self._gpu_per_host: list[float] = []
        self._selectors: list[tuple[Selector, float]] = []
        self._contention: Floats = np.zeros(0)
        self._catalog_version = -1
        self._cache: dict[int, tuple[int, Floats]] = {}

    def observe(self, option: OptionSpec) -> None:
        """Count an option's bundles, and at growing intervals fit the costs to the counts."""
        before = self._profile.gpu
        for bundle, count in Counter(option.bundles).items():
            self._profile.add(bundle, count)
        self._gpu_options += self._profile.gpu > before
        if self._gpu_options == self._next_refit:
            self._next_refit += min(self._next_refit, _REFIT_EVERY)
            self._refit()
            if self._gpu_options >= _REFIT_EVERY:
                self._profile.fade()

    def costs(self, bundle: Bundle, rows: Ints) -> Floats:
        """The cost of each of these rows for the bundle, in GPUs, as a new array."""
        table = self._table
        if not self._gpu_options or len(rows) == 1:
            return table.slack[rows] * _FULLEST_NODE
        table.sync()
        if self._catalog_version != table.catalog.version:
            self._weigh_selectors()
        gpu = amount(bundle, GPU)
        step = gpu - gpu % STEP or gpu
        cost = self._base(rows, step) if len(rows) < _CACHED_FROM_ROWS else self._bases(step)[rows]
        cost += self._shortage(rows, gpu, [amount(bundle, name) for name in HOST])
        return cost

    def devices(self, free: tuple[int, ...], gpu: int, count: int) -> list[tuple[int, ...]]:
        """The devices for each of `count` bundles that need `gpu`, on a node that has the room."""
        if not gpu:
            return [()] * count
        if gpu >= UNIT:
            whole = tuple([device for device, left in enumerate(free) if left == UNIT])
            width = gpu // UNIT
            return [whole[start : start + width] for start in range(0, count * width, width)]
        waste = self._waste.item
        chosen: list[tuple[int, ...]] = []
        able = ((left, device) for device, left in enumerate(free) if left >= gpu)
        for _, device in sorted((waste(left - gpu) - waste(left), at) for left, at in able):
            chosen += [(device,)] * min(free[device] // gpu, count - len(chosen))
        return chosen

    def _refit(self) -> None:
        profile, blank = self._profile, self._blank
        waste = profile.device_waste().repeat(STEP)[: UNIT + 1] + _LOOSENESS
        self._waste = np.concatenate((waste, _OVERDRAWN))
        self._idle_worth = _IDLE_NODE * profile.idle_worth()
        self._selectors = profile.selector_shares()
        self._gpu_per_host = []
        for name in HOST:
            # Bundles without a GPU compete only as far as there are no other nodes for them.
            total = blank.free(name)
            exposed = float(total[blank.free(GPU) > 0].sum() / max(total.sum(), 1))
            demand = profile.beside_gpu[name] + exposed * profile.without_gpu[name]
            self._gpu_per_host.append(profile.gpu / demand if profile.beside_gpu[name] else 0)
        self._cache.clear()
        self._catalog_version = -1

    def _weigh_selectors(self) -> None:
        """Price each node by the demand that is tied to it, over the nodes that share the load."""
        catalog = self._table.catalog
        if self._selectors or len(self._contention) != catalog.size:
            self._cache.clear()
        self._catalog_version = catalog.version
        gpus = self._blank.free(GPU)
        contention = np.zeros(catalog.size)
        for selector, share in self._selectors:
            matching = np.logical_and.reduce([catalog.matching(term) for term in selector])
            contention += matching * (share * gpus.sum() / max(gpus @ matching, 1))
        self._contention = _CONTENTION / UNIT * np.minimum(contention, _MOST_CONTENTION)

    def _bases(self, gpu: int) -> Floats:
        """`_base` of every row, worked out only where rows have changed since it was last asked."""
        if known := self._cache.pop(gpu, None):
            clock, bases = known
            changed = (self._table.stamp > clock).nonzero()[0]
            bases[changed] = self._base(changed, gpu)
        else:
            bases = self._base(np.arange(len(self._table.nodes)), gpu)
        return remember(self._cache, gpu, (self._table.clock, bases), _CACHED_AMOUNTS)[1]

    def _base(self, rows: Ints, gpu: int) -> Floats:
        """The parts of a cost that do not depend on the bundle's CPU and memory."""
        table = self._table
        cost = table.slack[rows] * _FULLEST_NODE - self._shortage(rows, 0, [0] * len(HOST))
        if gpu:
            cost += self._idle_worth[table.idle_gpus[rows]]
            if self._selectors:
                cost += self._contention[rows] * gpu
        if 0 < gpu < UNIT:
            whole = np.minimum(table.gpu_room[rows], UNIT)
            gaps = np.concatenate((whole[None], table.parts.take(rows, 1)))
            cost += (self._waste[gaps - gpu] - self._waste[gaps]).min(0)
        return cost

    def _shortage(self, rows: Ints, gpu: int, host: list[int]) -> Floats:
        """The cost of the GPU that CPU and memory could not serve once these amounts are taken.

        It is quadratic, since bundles that need little of those make up for a small shortage.
        A row that fits only because `freed` bundles count as free gets a cost of no meaning.
        """

        def after(name: str, units: int) -> Floats:  # Single precision is twice as fast.
            return self._table.free(name).take(rows).astype(np.float32) - float(units)

        served = left = abs(after(GPU, gpu)) + 1.0
        for name, units, rate in zip(HOST, host, self._gpu_per_host, strict=True):
            if rate:
                served = np.minimum(served, abs(after(name, units)) * rate)
        short = left - served
        cost: Floats = short * short / left * (_SHORTAGE / UNIT)
        return cost
