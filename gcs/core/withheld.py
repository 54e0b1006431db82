"""Keeps bundles off the capacity that work unknown to the scheduler is using."""

from gcs.core.group import Held
from gcs.core.node import Node
from gcs.core.placement import Cluster, Slot
from gcs_common.model import limits
from gcs_common.model.quantities import GPU, parse_resources
from gcs_common.model.requirements import Bundle


def set_aside(cluster: Cluster, node: Node) -> None:
    """Take what is withheld of a node from the cluster, as far as it is free.

    Bundles and claims come first, so this is repeated whenever the node may have more room.
    """
    if not (node.alive and (node.set_aside or node.record.resources_withheld)):
        return
    cluster.release([bundle for bundle, _ in node.set_aside], [slot for _, slot in node.set_aside])
    free, aside = dict(cluster.free(node.id)), Held()
    withheld = parse_resources(node.record.resources_withheld, "", limits.RESOURCES_PER_NODE)
    for name, units in withheld:
        rooms = [(free.get(name, 0), Slot(node.id))]
        if name == GPU:
            devices = enumerate(cluster.free_devices(node.id))
            rooms = [(room, Slot(node.id, (device,))) for device, room in devices]
        for room, slot in sorted(rooms, reverse=True):
            if part := min(room, units):
                aside.append((Bundle(((name, part),)), slot))
                units -= part
    cluster.take([bundle for bundle, _ in aside], [slot for _, slot in aside], even_unusable=True)
    node.set_aside = aside
