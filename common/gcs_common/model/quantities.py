"""Amounts of resources: doubles in natural units on the wire, exact integers inside."""

import math
from collections.abc import Mapping

from gcs_common.model import limits
from gcs_common.model.errors import InvalidArgument

CPU = "CPU"
GPU = "GPU"
MEMORY = "memory"

UNIT = 10_000
"""The units in one CPU, one GPU, or one of anything else but memory, which is counted in bytes."""

Resources = tuple[tuple[str, int], ...]
"""Positive amounts in units, sorted by name."""

_NOISE = 1e-6
"""The part of a unit by which arithmetic such as `1 - 0.9` may fall short of what was meant."""
_WELL_KNOWN = {name.lower(): name for name in (CPU, GPU, MEMORY)}


def canonical_name(name: str) -> str:
    """Spell `CPU`, `GPU` and `memory` one way, whatever their letter case."""
    return _WELL_KNOWN.get(name.lower(), name)


def to_amount(name: str, units: int) -> float:
    """Convert units of a resource to its natural unit."""
    return units / _scale(name)


def to_units(name: str, amount: float) -> int:
    """The reverse of `to_amount`, for a valid amount. It rounds down, so n shares of 1/n fit."""
    # Ray truncates the product, and so takes 0.0003 for 0.0002. Dividing back is exact.
    nearest = round(amount * (scale := _scale(name)))
    return nearest if (nearest - _NOISE) / scale <= amount else nearest - 1


def to_amounts(resources: Resources) -> dict[str, float]:
    """Convert resources to their wire form."""
    return {name: to_amount(name, units) for name, units in resources}


def parse_resources(
    amounts: Mapping[str, float], place: str, limit: int = limits.RESOURCES_PER_BUNDLE
) -> Resources:
    """Validate amounts and convert them to units, dropping zeros."""
    limits.check_count(len(amounts), limit, "resources", place)
    parsed: dict[str, int] = {}
    for given, amount in amounts.items():
        name = canonical_name(limits.check_name(given, f"{place}: a resource name"))
        if not name or name != name.strip():
            raise InvalidArgument(f"{place}: the resource name {name!r} is empty or padded")
        if name in parsed:
            raise InvalidArgument(f"{place}: {name} is given twice")
        parsed[name] = _parse_amount(name, amount, place) if amount != 0 else 0
    return tuple(sorted(entry for entry in parsed.items() if entry[1]))


def _scale(name: str) -> int:
    return 1 if name == MEMORY else UNIT


def _parse_amount(name: str, amount: float, place: str) -> int:
    def refuse(cause: str) -> InvalidArgument:
        return InvalidArgument(f"{place}: {name} is {amount:.15g}, {cause}")

    if not math.isfinite(amount):
        raise refuse("must be finite")
    if amount < 0:
        raise refuse("must be positive")
    if amount > to_amount(name, limits.UNITS):
        raise refuse(f"the limit is {limits.UNITS // _scale(name):,}")
    units = to_units(name, amount)
    if units == 0:
        raise refuse(f"which rounds to zero; the smallest amount is {to_amount(name, 1):g}")
    if name == GPU and units > UNIT and units % UNIT:
        raise refuse("but an amount above 1 must be whole")
    return units
