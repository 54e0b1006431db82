"""What has been asked for lately, kept as a few sums whose size does not depend on the shapes."""

from collections import defaultdict

import numpy as np

from gcs.core.placement.arrays import Floats
from gcs.core.placement.node import amount
from gcs_common.model import limits
from gcs_common.model.labels import Selector
from gcs_common.model.quantities import CPU, GPU, MEMORY, UNIT
from gcs_common.model.requirements import Bundle

HOST = (CPU, MEMORY)
"""The resources without which a free GPU is of no use."""

STEP = UNIT // 200
"""Fractions of a device are told apart to this many units."""

_SELECTORS = 32
_TRUSTED_AFTER = 64
_LOOKAHEAD_BUNDLES = 30
_SNUG_FIT_BIAS = 10


class DemandProfile:
    """Demand in units, by what matters to packing."""

    def __init__(self) -> None:
        self.gpu = 0.0
        self.beside_gpu = dict.fromkeys(HOST, 0.0)
        self.without_gpu = dict.fromkeys(HOST, 0.0)
        self._shares = np.zeros(UNIT // STEP + 1)
        """Bundles by the steps of one device that they use."""
        self._widths = np.zeros(limits.GPUS_PER_NODE + 1)
        """GPU demand by the number of whole devices asked for together."""
        self._selectors: defaultdict[Selector, float] = defaultdict(float)

    def add(self, bundle: Bundle, count: int) -> None:
        """Count some copies of a bundle."""
        gpu = amount(bundle, GPU)
        host = self.beside_gpu if gpu else self.without_gpu
        for name, units in bundle.resources:
            if name in host:
                host[name] += units * count
        if not 0 < gpu <= limits.GPUS_PER_NODE * UNIT:
            return
        self.gpu += gpu * count
        self._shares[min(gpu, UNIT) // STEP or 1] += count
        if gpu > UNIT:
            self._widths[gpu // UNIT] += gpu * count
        if bundle.selector:
            self._selectors[bundle.selector] += gpu * count
            if len(self._selectors) > 4 * _SELECTORS:
                self._selectors = defaultdict(float, self._commonest_selectors())

    def fade(self) -> None:
        """Halve the weight of everything so far."""
        self.gpu /= 2
        self._shares /= 2
        self._widths /= 2
        for sums in (self.beside_gpu, self.without_gpu):
            for name in sums:
                sums[name] /= 2
        for selector in self._selectors:
            self._selectors[selector] /= 2

    def selector_shares(self) -> list[tuple[Selector, float]]:
        """The commonest selectors, each with its share of GPU demand."""
        return [(selector, gpu / self.gpu) for selector, gpu in self._commonest_selectors()]

    def idle_worth(self) -> Floats:
        """For each size of node, the GPUs that wide bundles lose when it stops being idle."""
        return np.cumsum(self._widths / self.gpu * np.arange(len(self._widths)), dtype=np.float64)

    def device_waste(self) -> Floats:
        """For each step of free capacity on a device, the GPUs expected to stay unused for good.

        A gap is lost whole if none of the next few bundles fits it. Otherwise one of those that
        fit goes in, a snug one more likely, and the rest of the gap fares in the same way.
        """
        waste = np.zeros(len(self._shares))
        seen = self._shares.sum()
        if seen < _TRUSTED_AFTER or not self._shares[:-1].any():
            return waste
        odds = self._shares / seen
        missed = (1 - odds.cumsum()) ** _LOOKAHEAD_BUNDLES
        for gap in range(1, len(waste)):
            rest = waste[gap - 1 :: -1]
            chosen = odds[1 : gap + 1] * np.exp(-_SNUG_FIT_BIAS * rest)
            filled = chosen @ rest / (chosen.sum() or 1)
            waste[gap] = missed[gap] * gap * STEP / UNIT + (1 - missed[gap]) * filled
        return waste

    def _commonest_selectors(self) -> list[tuple[Selector, float]]:
        return sorted(self._selectors.items(), key=lambda entry: -entry[1])[:_SELECTORS]
