"""The one table of capacity that is free, but spoken for."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto

from gcs.core.placement import Cluster, Slot
from gcs.core.state.group import Group, Move
from gcs.core.state.node import NodeInfo
from gcs.core.state.placement import Held, unzip
from gcs_common.model import limits
from gcs_common.model.quantities import GPU, UNIT, parse_resources
from gcs_common.model.requirements import Bundle


class Purpose(Enum):
    """What capacity is kept for."""

    MOVE = auto()
    """A group's next placement."""
    STARVATION = auto()
    """A waiting group that later ones keep overtaking."""
    EXTERNAL = auto()
    """Work that the scheduler did not place."""


@dataclass(eq=False)
class Reservation:
    """Capacity on some nodes that is kept for a group, or for a node's external usage."""

    owner: Group | NodeInfo
    purpose: Purpose
    nodes: Collection[NodeInfo]
    taken: Held = field(default_factory=list)
    """What it has taken from the cluster, so that no search finds it."""
    closed: frozenset[str] = frozenset()
    """The resources of its nodes that groups behind its owner get none of."""


class Reservations:
    """At most one reservation for each owner."""

    def __init__(self, capacity: Cluster) -> None:
        self._capacity = capacity
        self._by_owner: dict[Group | NodeInfo, Reservation] = {}
        self._by_node: dict[NodeInfo, dict[Reservation, None]] = {}
        self.starving: dict[Group, Reservation] = {}
        """Those that are kept for waiting groups."""

    def of(self, owner: Group | NodeInfo) -> Reservation | None:
        """An owner's reservation."""
        return self._by_owner.get(owner)

    def owners_on(self, node: NodeInfo, purpose: Purpose) -> list[Group]:
        """The groups that have reserved some of a node for a purpose."""
        owners = (r.owner for r in self._by_node.get(node, ()) if r.purpose is purpose)
        return [owner for owner in owners if isinstance(owner, Group)]

    def add(self, reservation: Reservation) -> bool:
        """Take a reservation's capacity, if it is free. Its owner must have no other."""
        if not self._capacity.take(*unzip(reservation.taken), even_unusable=True):
            return False
        owner = reservation.owner
        self._by_owner[owner] = reservation
        for node in reservation.nodes:
            self._by_node.setdefault(node, {})[reservation] = None
        if reservation.purpose is Purpose.STARVATION and isinstance(owner, Group):
            self.starving[owner] = reservation
        return True

    def drop(self, owner: Group | NodeInfo) -> Collection[NodeInfo]:
        """End an owner's reservation, if it has one, and return the nodes that it was on."""
        if (reservation := self._by_owner.pop(owner, None)) is None:
            return ()
        self._give_back(reservation)
        for node in reservation.nodes:
            del self._by_node[node][reservation]
            if not self._by_node[node]:
                del self._by_node[node]
        if isinstance(owner, Group):
            self.starving.pop(owner, None)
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
            self.add(Reservation(node, Purpose.EXTERNAL, [node], list(self._external(node))))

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
    amounts: defaultdict[Slot, Counter[str]] = defaultdict(Counter)
    for held, sign in ((needed, 1), (leaving, -1)):
        for bundle, slot in held:
            for name, units in bundle.resources:
                if name != GPU:
                    amounts[Slot(slot.node_id)][name] += sign * units
                for device in slot.devices if name == GPU else ():
                    amounts[Slot(slot.node_id, (device,))][GPU] += sign * min(units, UNIT)
    shorts = ((+net, slot) for slot, net in amounts.items())
    return [(Bundle(tuple(sorted(short.items()))), slot) for short, slot in shorts if short]
