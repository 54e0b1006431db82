"""Free capacity in arrays, with one row for each node."""

from collections.abc import Container
from copy import copy

import numpy as np

from gcs.core.placement.arrays import Ints, Mask, remember, widened
from gcs.core.placement.catalog import Catalog
from gcs.core.placement.node import VACANT, NodeCapacity
from gcs_common.model.quantities import CPU, GPU, MEMORY, UNIT
from gcs_common.model.requirements import Bundle

_CACHED_RESOURCES = 64
_LAUNCHED_SLACK = 64 * UNIT << 10


class CapacityTable:
    """`nodes` is the truth; the arrays follow it at each `sync`.

    gpu_room: see `NodeCapacity.gpu_room`.
    parts: for each row, a column of what is free on its partly used devices, padded with zeros.
    idle_gpus: the node's number of devices if none of them is in use, else 0.
    slack: all that is free, as one number in which a GPU outweighs a thousand CPUs. A launched node
        counts as emptier than any permanent one, since it can be given back once it is idle.
    stamp: the `clock` at which the row last changed.
    """

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self.nodes: list[NodeCapacity] = []
        self.usable: Mask = np.zeros(0, np.bool_)
        self.parts = np.zeros((0, 0), np.int16)
        self.clock = 0
        self.stale: dict[int, None] = {}
        self._custom: dict[str, Ints] = {}
        self._bind(np.zeros((8, 0), np.int64))

    def _bind(self, grid: Ints) -> None:
        self._grid = grid
        self._common: dict[str, Ints] = {CPU: grid[0], MEMORY: grid[1], GPU: grid[2]}
        self.gpu_room: Ints = grid[3]
        self.idle_gpus: Ints = grid[4]
        self.slack: Ints = grid[5]
        self.stamp: Ints = grid[6]
        self._extra_slack: Ints = grid[7]

    def set_node(self, row: int, node: NodeCapacity, launched: bool) -> None:
        """Give a row to a node that has joined, or to `VACANT`."""
        if row >= len(self.nodes):
            size = self.catalog.size
            self.nodes += [VACANT] * (size - len(self.nodes))
            self.usable = widened(self.usable, size)
            self.parts = widened(self.parts, size)
            self._custom = {name: widened(column, size) for name, column in self._custom.items()}
            self._bind(widened(self._grid, size))
        for column in self._custom.values():
            column[row] = 0
        self.usable[row] = node is not VACANT
        self._extra_slack[row] = launched * _LAUNCHED_SLACK
        self.put(row, node)

    def put(self, row: int, node: NodeCapacity) -> None:
        """Record a change in what is free on a node."""
        self.nodes[row] = node
        self.stale[row] = None

    def sync(self, limit: int | None = None) -> None:
        """Bring the arrays up to date, or only `limit` of their rows."""
        for _ in range(min(limit or len(self.stale), len(self.stale))):
            self._write(self.stale.popitem()[0])

    def fork(self, resources: Container[str]) -> "CapacityTable":
        """An independent copy, in which `resources` will be looked up."""
        fork = copy(self)
        fork.nodes = self.nodes.copy()
        fork.usable = self.usable.copy()
        fork.parts = self.parts.copy()
        fork.stale = self.stale.copy()
        fork._custom = {
            name: free.copy() for name, free in self._custom.items() if name in resources
        }
        fork._bind(self._grid.copy())
        return fork

    def free(self, name: str) -> Ints:
        """What is free of a resource in each row. The caller must not change the result."""
        column = self._common.get(name)
        if column is None and (column := self._custom.get(name)) is None:
            column = np.zeros(len(self.nodes), np.int64)
            for row in self.catalog.resources.get(name, ()):
                if row < len(column):  # The catalog may have outgrown a fork.
                    column[row] = self.nodes[row].free.get(name, 0)
            remember(self._custom, name, column, _CACHED_RESOURCES)
        return column

    def room(self, name: str) -> Ints:
        """The most of a resource that one bundle could get in each row."""
        return self.gpu_room if name == GPU else self.free(name)

    def fitting(self, bundle: Bundle, allowed: Mask) -> Ints:
        """The allowed rows that could take the bundle."""
        for term in bundle.selector:
            allowed = allowed & self.catalog.matching(term)[: len(self.nodes)]
        for name, units in bundle.resources:
            allowed = allowed & (self.room(name) >= units)
        return allowed.nonzero()[0]

    def copies(self, bundle: Bundle, rows: Ints, most: int) -> Ints:
        """How many of the bundle each of these rows could take, counting no further than `most`."""
        copies: Ints | int = most
        for name, units in bundle.resources:
            room = self.room(name)[rows]
            if name == GPU and units < UNIT:
                held = room // UNIT * (UNIT // units) + (self.parts.take(rows, 1) // units).sum(0)
            else:
                held = room // units
            copies = np.minimum(held, copies)
        return np.asarray(copies)

    def _write(self, row: int) -> None:
        node = self.nodes[row]
        free, devices, common = node.free, node.devices, self._common
        cpu = common[CPU][row] = free.get(CPU, 0)
        memory = common[MEMORY][row] = free.get(MEMORY, 0)
        gpu = common[GPU][row] = free.get(GPU, 0)
        room = self.gpu_room[row] = node.gpu_room()
        self.idle_gpus[row] = len(devices) if gpu == len(devices) * UNIT else 0
        self.slack[row] = (gpu << 10) + cpu + (memory >> 20) + self._extra_slack.item(row)
        self.stamp[row] = self.clock = self.clock + 1
        if self._custom:
            for name in self._custom.keys() & free.keys():
                self._custom[name][row] = free[name]
        if len(self.parts):
            self.parts[:, row] = 0
        if gpu != room or room % UNIT:
            parts = [left for left in devices if 0 < left < UNIT]
            if len(parts) > len(self.parts):
                self.parts = np.pad(self.parts, ((0, len(parts) - len(self.parts)), (0, 0)))
            self.parts[: len(parts), row] = parts
