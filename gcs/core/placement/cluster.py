"""The nodes, and the one place where their capacity is taken and given back."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from gcs.core.placement.arrays import fold
from gcs.core.placement.catalog import Catalog
from gcs.core.placement.node import RELEASE, TAKE, VACANT, Domain, NodeCapacity, Slot
from gcs.core.placement.packing import Packing
from gcs.core.placement.table import CapacityTable
from gcs_common.model.quantities import GPU, UNIT, Resources
from gcs_common.model.requirements import Bundle, OptionSpec

Supply: TypeAlias = tuple[int, dict[str, int]]
"""How many nodes could hold a bundle, and how much they have between them."""


class Cluster:
    """Every live node. All amounts are in the units of `gcs_common.model.quantities`.

    The attributes are for this package alone.
    """

    def __init__(self) -> None:
        self.catalog = Catalog()
        self.table = CapacityTable(self.catalog)
        self.blank = CapacityTable(self.catalog)
        """The same nodes, all usable and holding nothing. It is always in sync."""
        self.packing = Packing(self.table, self.blank)
        self.cordoned: set[str] = set()
        self.avoided: set[str] = set()
        """The unusable nodes that a diagnosis is to call by these words."""

    def __contains__(self, node_id: str) -> bool:
        return node_id in self.catalog.rows

    def __len__(self) -> int:
        return len(self.catalog.rows)

    def add_node(
        self,
        node_id: str,
        total: Resources,
        labels: Mapping[str, str],
        *,
        launched: bool = False,
        withdrawn: Collection[int] = (),
    ) -> None:
        """Add an empty, usable node. One that an autoscaler `launched` is used last.

        `withdrawn` are the positions of further GPUs, which `total` leaves out.
        """
        if node_id in self:
            raise ValueError(f"the cluster already has the node {node_id!r}")
        free = dict(total)
        devices = (UNIT,) * (free.get(GPU, 0) // UNIT)
        if withdrawn:
            count = free.setdefault(GPU, 0) // UNIT + len(withdrawn)
            devices = tuple(0 if position in withdrawn else UNIT for position in range(count))
        node = NodeCapacity(node_id, dict(labels), free, devices)
        self._set_node(self.catalog.add(node_id, free, node.labels), node, launched)

    def assume_free(self, node_id: str, free: Resources, devices: tuple[int, ...]) -> None:
        """Set what is free on a node, for a copy of a cluster that does not know its bundles."""
        node = self.node(node_id)
        left = dict.fromkeys(node.free, 0) | dict(free)
        self.table.put(
            self.catalog.rows[node_id], NodeCapacity(node_id, node.labels, left, devices)
        )

    def remove_node(self, node_id: str) -> None:
        """Forget a node and whatever it held."""
        row = self.catalog.rows[node_id]
        self.cordoned.discard(node_id)
        self.avoided.discard(node_id)
        self.catalog.remove(self.blank.nodes[row])
        self._set_node(row, VACANT)

    def set_withdrawn(self, node_id: str, device: int, withdrawn: bool) -> None:
        """Take a GPU that holds nothing out of its node, or put it back."""
        row, whole = self.catalog.rows[node_id], Bundle(((GPU, UNIT),))
        for table in (self.table, self.blank):
            table.put(
                row, table.nodes[row].changed(whole, (device,), TAKE if withdrawn else RELEASE)
            )
        self.blank.sync()
        self.catalog.version += 1

    def set_usable(
        self, node_id: str, usable: bool, *, cordoned: bool = False, avoided: bool = False
    ) -> None:
        """An unusable node keeps its bundles and takes no new ones."""
        self.table.usable[self.catalog.rows[node_id]] = usable
        (self.cordoned.add if cordoned else self.cordoned.discard)(node_id)
        (self.avoided.add if avoided else self.avoided.discard)(node_id)

    def free(self, node_id: str) -> Resources:
        """What is free of each of the node's resources, zeros included."""
        return tuple(self.node(node_id).free.items())

    def node(self, node_id: str, *, empty: bool = False) -> NodeCapacity:
        """What is free on a node: the same object until something is taken or given back."""
        return (self.blank if empty else self.table).nodes[self.catalog.rows[node_id]]

    def is_usable(self, node_id: str) -> bool:
        """Whether a node is in the cluster, and takes new bundles."""
        return node_id in self and bool(self.table.usable[self.catalog.rows[node_id]])

    def free_devices(self, node_id: str) -> tuple[int, ...]:
        """What is free of each of the node's GPUs."""
        return self.node(node_id).devices

    def supply(
        self, bundle: Bundle, within: tuple[str, ...] = (), *, empty: bool = False
    ) -> Supply:
        """How many usable nodes could take the bundle, and what they have free of its resources.

        With a path of labels `within`, each figure is the most that one of its domains has.
        With `empty`, every node counts as usable and as holding nothing.
        """
        table = self.blank if empty else self.table
        table.sync()
        rows = table.fitting(bundle, table.usable)
        free = {name: table.free(name)[rows] for name, _ in bundle.resources}
        if not (within and len(rows)):
            return len(rows), {name: int(units.sum()) for name, units in free.items()}
        of_row, parent = self.catalog.domains(within)
        domains, size = of_row[rows], len(parent)
        most = {name: int(fold(np.add, units, domains, size).max()) for name, units in free.items()}
        return int(np.bincount(domains).max()), most

    def copies(self, bundle: Bundle, most: int) -> int:
        """How many of the bundle the usable nodes could take, with at most `most` on each."""
        return self.copies_by_domain(bundle, most, ()).total()

    def copies_by_domain(
        self, bundle: Bundle, most: int, within: tuple[str, ...]
    ) -> Counter[Domain]:
        """The same, for each domain of a path of labels."""
        table = self.table
        table.sync()
        rows = table.fitting(bundle, table.usable)
        copies = table.copies(bundle, rows, most)
        if not within:
            return Counter({(): int(copies.sum())})
        domains = self.catalog.domains(within).of_row[rows]
        _, firsts, numbers = np.unique(domains, return_index=True, return_inverse=True)
        named = [table.nodes[row].domain(within) for row in rows[firsts].tolist()]
        sums = fold(np.add, copies, numbers, len(named)).tolist()
        return Counter(dict(zip(named, sums, strict=True)))

    def take(
        self, bundles: Sequence[Bundle], slots: Sequence[Slot], *, even_unusable: bool = False
    ) -> bool:
        """Reserve every bundle in its slot; or, if one does not fit there, none, and say False.

        `even_unusable` is for placements that were granted earlier, as after a restart.
        """
        rows, table = self.catalog.rows, self.table
        after: dict[int, NodeCapacity] = {}
        for bundle, (node_id, devices) in zip(bundles, slots, strict=True):
            row = rows.get(node_id)
            if row is None or not (even_unusable or table.usable[row]):
                return False
            node = after.get(row) or table.nodes[row]
            if bundle.selector and not node.matches(bundle):
                return False
            after[row] = node.changed(bundle, devices, TAKE)
        if not all(map(NodeCapacity.is_sound, after.values())):
            return False
        for row, node in after.items():
            table.put(row, node)
        return True

    def release(self, bundles: Sequence[Bundle], slots: Sequence[Slot | None]) -> None:
        """Undo `take`. Empty slots, and those on nodes that are gone, are skipped."""
        rows, table = self.catalog.rows, self.table
        for bundle, slot in zip(bundles, slots, strict=True):
            if slot and (row := rows.get(slot.node_id)) is not None:
                table.put(row, table.nodes[row].changed(bundle, slot.devices, RELEASE))

    def observe(self, option: OptionSpec) -> None:
        """Tell the packing policy what was asked for; call it once for each new group."""
        self.packing.observe(option)

    def _set_node(self, row: int, node: NodeCapacity, launched: bool = False) -> None:
        self.table.set_node(row, node, launched)
        self.blank.set_node(row, node, launched)
        self.blank.sync()
