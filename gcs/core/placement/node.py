"""One node's free capacity, as a value."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from operator import attrgetter, le
from typing import NamedTuple, TypeAlias

from gcs_common.model.quantities import GPU, UNIT, Resources
from gcs_common.model.requirements import Bundle, total_resources

Domain: TypeAlias = tuple[str | None, ...]
"""A node's values for a path of labels."""


class Slot(NamedTuple):
    """Where one bundle is: a node, and positions in that node's list of GPUs."""

    node_id: str
    devices: tuple[int, ...] = ()


class Footprint(NamedTuple):
    """What some bundles need of one node, on whichever of its devices."""

    node_id: str
    amounts: Resources
    """All but the GPUs."""
    shares: tuple[int, ...]
    """What they need of each of some GPUs, the largest first."""


class NodeCapacity:
    """What is free on a node. It is never changed, so a search can keep it while it pauses."""

    __slots__ = ("devices", "free", "id", "labels")

    def __init__(
        self,
        node_id: str,
        labels: Mapping[str, str],
        free: dict[str, int],
        devices: tuple[int, ...],
    ) -> None:
        self.id = node_id
        self.labels = labels
        self.free = free
        self.devices = devices

    def changed(self, bundle: Bundle, devices: tuple[int, ...], sign: int) -> "NodeCapacity":
        """The node after a bundle has come (`TAKE`) or gone (`RELEASE`)."""
        free, left = self.free.copy(), self.devices
        for name, units in bundle.resources:
            free[name] = free.get(name, 0) + sign * units
            if name == GPU:
                shares = list(left)
                for device in devices:
                    shares[device] += sign * min(units, UNIT)
                left = tuple(shares)
        return NodeCapacity(self.id, self.labels, free, left)

    def changed_by(self, held: Iterable[tuple[Bundle, Slot]], sign: int) -> "NodeCapacity":
        """The node after some bundles have all come, or all gone."""
        node = self
        for bundle, slot in held:
            node = node.changed(bundle, slot.devices, sign)
        return node

    def less(self, footprints: Iterable[Footprint]) -> "NodeCapacity":
        """What is left once all that is free of some footprints is kept, on the emptiest GPUs."""
        free, devices = self.free.copy(), list(self.devices)
        for _, amounts, shares in sorted(footprints, key=attrgetter("shares"), reverse=True):
            for name, units in amounts:
                free[name] = max(0, free.get(name, 0) - units)
            if shares:
                emptiest = sorted(range(len(devices)), key=devices.__getitem__, reverse=True)
                for device, share in zip(emptiest, shares, strict=False):
                    devices[device] = max(0, devices[device] - share)
                free[GPU] = sum(devices)
        return NodeCapacity(self.id, self.labels, free, tuple(devices))

    def covers(self, footprint: Footprint) -> bool:
        """Whether all of a footprint is free."""
        _, amounts, shares = footprint
        if len(shares) > len(self.devices):
            return False
        has_devices = all(map(le, shares, sorted(self.devices, reverse=True)))
        return has_devices and all(units <= self.free.get(name, 0) for name, units in amounts)

    def as_footprint(self) -> Footprint:
        """All that is free here."""
        amounts = tuple((name, units) for name, units in self.free.items() if name != GPU)
        return Footprint(self.id, amounts, tuple(sorted(self.devices, reverse=True)))

    def copies(self, bundle: Bundle) -> int:
        """How many of a bundle could be placed here."""
        counts = []
        for name, units in bundle.resources:
            if name != GPU:
                counts.append(self.free.get(name, 0) // units)
            elif units < UNIT:
                counts.append(sum(share // units for share in self.devices))
            else:
                counts.append(self.devices.count(UNIT) * UNIT // units)
        return min(counts) if not bundle.selector or self.matches(bundle) else 0

    def room(self) -> dict[str, int]:
        """The most of each resource that one bundle could get, GPU included."""
        return {**self.free, GPU: self.gpu_room()} if self.devices else self.free

    def is_sound(self) -> bool:
        """Whether nothing is overdrawn, and the devices account for every GPU that was taken."""
        return (
            min(self.free.values()) >= 0
            and sum(self.devices) == self.free.get(GPU, 0)
            and (not self.devices or min(self.devices) >= 0)
        )

    def gpu_room(self) -> int:
        """The most GPU that one bundle could get: the whole devices, or else the largest part."""
        devices = self.devices
        return (devices.count(UNIT) * UNIT or max(devices)) if devices else 0

    def domain(self, path: tuple[str, ...]) -> Domain:
        """The domain that it lies in. With no labels, that is the whole cluster."""
        return tuple(map(self.labels.get, path))

    def matches(self, bundle: Bundle) -> bool:
        """Whether the node's labels satisfy the bundle's selector."""
        return all(term.matches(self.labels) for term in bundle.selector)

    def holds(self, bundle: Bundle) -> bool:
        """Whether the bundle could be placed here."""
        for name, units in bundle.resources:
            if units > (self.gpu_room() if name == GPU else self.free.get(name, 0)):
                return False
        return self.matches(bundle)


TAKE = -1
RELEASE = 1
VACANT = NodeCapacity("", {}, {}, ())
"""Fills the rows that no node has."""


def amount(bundle: Bundle, resource: str) -> int:
    """How much of a resource the bundle asks for."""
    for name, units in bundle.resources:
        if name == resource:
            return units
    return 0


def footprints(held: Iterable[tuple[Bundle, Slot]]) -> list[Footprint]:
    """What some bundles take of each of their nodes."""
    needs: defaultdict[str, tuple[Counter[str], Counter[int]]]
    needs = defaultdict(lambda: (Counter(), Counter()))
    for bundle, (node_id, devices) in held:
        amounts, shares = needs[node_id]
        for name, units in bundle.resources:
            if name == GPU:
                shares.update(dict.fromkeys(devices, min(units, UNIT)))
            else:
                amounts[name] += units
    return [
        Footprint(node_id, tuple(sorted(amounts.items())), tuple(sorted(shares.values())[::-1]))
        for node_id, (amounts, shares) in needs.items()
    ]


def merged(counts: Mapping[Bundle, int]) -> Bundle:
    """One bundle that a node must be able to hold in order to hold all of these."""
    totals = total_resources(counts)
    if GPU in totals:  # Fractions do not add up to devices, so only the largest of them counts.
        gpus = [(amount(bundle, GPU), count) for bundle, count in counts.items()]
        totals[GPU] = max(sum(units * n for units, n in gpus if units >= UNIT), max(gpus)[0])
    terms = dict.fromkeys(term for bundle in counts for term in bundle.selector)
    return Bundle(tuple(sorted(totals.items())), tuple(terms))


def condensed(kept: list[Footprint]) -> list[Footprint]:
    """Footprints on one node, with those that need no GPU made into one."""
    amounts: dict[str, int] = {}
    for footprint in kept:
        for name, units in () if footprint.shares else footprint.amounts:
            amounts[name] = amounts.get(name, 0) + units
    on_gpus = [footprint for footprint in kept if footprint.shares]
    return (
        [*on_gpus, Footprint(kept[0].node_id, tuple(amounts.items()), ())] if amounts else on_gpus
    )
