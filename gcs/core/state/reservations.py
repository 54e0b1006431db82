"""The one table of capacity that is free, but spoken for."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from gcs.core.placement import Cluster, Slot
from gcs.core.placement.node import Footprint
from gcs.core.state.booking import Charge
from gcs.core.state.group import Group, Move
from gcs.core.state.node import NodeInfo
from gcs.core.state.placement import Held, unzip
from gcs_common.model import limits
from gcs_common.model.quantities import GPU, UNIT, parse_resources
from gcs_common.model.requirements import Bundle

_WORTH_MOVING = 0.9
_SECONDS_WORTH_MOVING = 60.0


class Readiness(NamedTuple):
    """How soon the groups that are in a waiting group's way will have left."""

    level: tuple[float, ...] = ()
    cost: int = 0
    """The highest level and the total cost of those that it cannot evict."""
    exclusive: bool = True
    """No older work is among them, so later groups of its own priority are kept off too."""
    lends: bool = False
    """Some cannot be evicted, so preemptible groups may borrow until those have left."""
    busy_until: float = 0.0
    """The last of their time limits. What ends by then delays nothing."""
    ends_by: float = 0.0
    """When each has ended or may be evicted; infinite if one has no time limit."""
    notice: float = 0.0
    """The longest notice that those to be evicted would get."""

    @classmethod
    def of(cls, parts: Iterable["Readiness"]) -> "Readiness":
        """That of several groups or nodes together."""
        levels, costs, exclusive, lends, *times = zip(cls(), *parts, strict=True)
        return cls(max(levels), sum(costs), all(exclusive), any(lends), *map(max, times))

    @property
    def is_contested(self) -> bool:
        """Whether it waits for an earlier group, or for one that has stalled it before."""
        return bool(self.level and self.level[0])

    def is_sooner_than(self, other: "Readiness") -> bool:
        """Whether this is better by enough to move a reservation for it."""
        if self.level <= other.level and self.cost < other.cost * _WORTH_MOVING:
            return True
        kind, end = self.level[:2], self.level[2:]
        return (*kind, *(time + _SECONDS_WORTH_MOVING for time in end)) < other.level

    def admits_more_than(self, other: "Readiness") -> bool:
        """Whether some group may use the reserved capacity under this, and not under another."""
        opened = other.exclusive > self.exclusive or self.lends > other.lends
        return opened or self.busy_until > other.busy_until


@dataclass(eq=False)
class Reservation:
    """Capacity that is kept for a group's planned move, or for a node's external usage."""

    nodes: Collection[NodeInfo]
    taken: Held
    """What it has taken from the cluster, so that no search finds it."""


class WaitReservation(Reservation):
    """Capacity that is kept for a waiting group. It takes none, since some may still use it."""

    def __init__(self, group: Group, footprints: dict[NodeInfo, Footprint], charge: Charge) -> None:
        super().__init__(footprints, [])
        self.group, self.footprints = group, footprints
        self.charge = charge
        """The quota that is kept for it. One that waits for quota keeps that alone, and no node."""
        self.over_limit = False
        """Whether it waits for its own team's limit, which is no concern of other teams."""
        self.readiness = Readiness()


class Reservations:
    """At most one reservation for each group, and one for each node's external usage."""

    def __init__(self, capacity: Cluster) -> None:
        self._capacity = capacity
        self._by_owner: dict[Group | NodeInfo, Reservation] = {}
        self._by_node: dict[NodeInfo, dict[Group, None]] = {}
        self.waiting: dict[Group, WaitReservation] = {}
        self.moving: dict[Group, Reservation] = {}

    def of(self, owner: Group | NodeInfo) -> Reservation | None:
        """An owner's reservation."""
        return self._by_owner.get(owner)

    def groups_on(self, node: NodeInfo) -> list[Group]:
        """The groups that have reserved some of a node, to wait or to move there."""
        return list(self._by_node.get(node, ()))

    def waiting_on(self, node: NodeInfo) -> list[WaitReservation]:
        """The reservations of the groups that wait for a node."""
        return [self.waiting[g] for g in self._by_node.get(node, ()) if g in self.waiting]

    def claimed_on(self, node: NodeInfo) -> Held:
        """What planned moves have taken of a node."""
        claims = (self.moving[g] for g in self._by_node.get(node, ()) if g in self.moving)
        return [pair for claim in claims for pair in claim.taken if pair[1].node_id == node.id]

    def add(self, owner: Group | NodeInfo, reservation: Reservation) -> bool:
        """Take a reservation's capacity, if it is free. Its owner must have no other."""
        if not self._capacity.take(*unzip(reservation.taken), even_unusable=True):
            return False
        self._by_owner[owner] = reservation
        if isinstance(owner, Group):
            for node in reservation.nodes:
                self._by_node.setdefault(node, {})[owner] = None
            if isinstance(reservation, WaitReservation):
                self.waiting[owner] = reservation
            else:
                self.moving[owner] = reservation
        return True

    def drop(self, owner: Group | NodeInfo) -> Collection[NodeInfo]:
        """End an owner's reservation, if it has one, and return the nodes that it was on."""
        if (reservation := self._by_owner.pop(owner, None)) is None:
            return ()
        self._give_back(reservation)
        if isinstance(owner, Group):
            for node in reservation.nodes:
                del self._by_node[node][owner]
                if not self._by_node[node]:
                    del self._by_node[node]
            self.waiting.pop(owner, None)
            self.moving.pop(owner, None)
        return reservation.nodes

    def refresh_move(self, group: Group, move: Move) -> bool:
        """Take what has been vacated for a move since. False if its capacity is not there."""
        reservation = self._by_owner[group]
        self._give_back(reservation)
        if not self._capacity.take(*unzip(taken := shortfall(group, move)), even_unusable=True):
            return False
        reservation.taken = taken
        return True

    def refresh_external(self, node: NodeInfo) -> None:
        """Take what other work uses of a node, as far as it is free.

        Bundles and moves come first, so this is repeated whenever the node may have more room.
        """
        if node in self._by_owner:
            self.drop(node)
        if node.alive and node.record.resources_withheld:
            self.add(node, Reservation([node], list(self._external(node))))

    def _external(self, node: NodeInfo) -> Iterator[tuple[Bundle, Slot]]:
        free = dict(self._capacity.free(node.id))
        used = parse_resources(node.record.resources_withheld, "", limits.RESOURCES_PER_NODE)
        for name, units in used:
            rooms = [(free.get(name, 0), Slot(node.id))]
            if name == GPU:
                devices = enumerate(self._capacity.free_devices(node.id))
                rooms = [(room, Slot(node.id, (device,))) for device, room in devices]
            for room, slot in sorted(rooms, reverse=True):
                if part := min(room, units):
                    yield Bundle(((name, part),)), slot
                    units -= part

    def _give_back(self, reservation: Reservation) -> None:
        self._capacity.release(*unzip(reservation.taken))
        reservation.taken = []


def shortfall(group: Group, move: Move) -> Held:
    """What a move needs of each node and device, beyond what those who will leave hold there."""
    proposal = move.proposal
    bundles = group.options[proposal.option_index].bundles
    needed = [(bundles[index], slot) for index, slot in proposal.slots.items()]
    leaving = group.held(group.replaced_by(proposal))
    for victim in move.victims:
        leaving += victim.held()
    amounts: defaultdict[tuple[str, tuple[int, ...], str], int] = defaultdict(int)
    for held, sign in ((needed, 1), (leaving, -1)):
        for bundle, slot in held:
            for name, units in bundle.resources:
                if name != GPU:
                    amounts[slot.node_id, (), name] += sign * units
                for device in slot.devices if name == GPU else ():
                    amounts[slot.node_id, (device,), GPU] += sign * min(units, UNIT)
    return [
        (Bundle(((name, units),)), Slot(node_id, devices))
        for (node_id, devices, name), units in amounts.items()
        if units > 0
    ]
