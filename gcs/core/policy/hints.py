"""Checks a placement hint: the placement that an autoscaler bought its nodes for.

A search sees all of the new nodes, and may give one group the room that was bought for another.
"""

from collections.abc import Sequence

from gcs.core.placement import Candidate, Cluster, Found, Slot
from gcs.core.placement.layout import is_laid_out
from gcs.core.placement.node import amount
from gcs.core.state.cluster import ClusterState
from gcs.core.state.group import Group
from gcs.core.state.placement import Held, unzip
from gcs_common.model.quantities import GPU, UNIT
from gcs_common.model.requirements import Bundle
from gcs_protos.v1.autoscaler_report_pb2 import IntendedBundle


def hinted(state: ClusterState, group: Group, candidate: Candidate) -> Found | None:
    """What was planned for a candidate, if the group can have exactly that now."""
    for reported in group.cache.provisioning.options:
        ours = reported.hint and reported.option_index == candidate.option_index
        if ours and (found := _check(state, candidate, reported.hint)):
            return found
    return None


def _check(
    state: ClusterState, candidate: Candidate, entries: Sequence[IntendedBundle]
) -> Found | None:
    option = candidate.option
    slots = list(candidate.fixed) or [None] * len(option.bundles)
    wanted = [index for index, slot in enumerate(slots) if slot is None]
    if len(wanted) != len(entries):
        return None
    reserved = {footprint.node_id for footprint in candidate.reserved}
    for index, entry in zip(wanted, entries, strict=True):
        node = state.nodes.get(entry.node_id) or state.instances.get(entry.instance_id)
        if node is None or node.id in reserved or node.id in candidate.excluded:
            return None
        gpus = len(state.capacity.free_devices(node.id))
        needed = -(-amount(option.bundles[index], GPU) // UNIT)
        if len(entry.devices) != needed or any(device >= gpus for device in entry.devices):
            return None
        slots[index] = Slot(node.id, tuple(entry.devices))
    filled = tuple(slot for slot in slots if slot and slot.node_id in state.nodes)
    if len(filled) < len(slots) or not is_laid_out(state.capacity, option, filled):
        return None
    new = [(option.bundles[index], filled[index]) for index in wanted]
    return Found(filled) if _has_room(state.capacity, new, candidate.own) else None


def _has_room(cluster: Cluster, new: Held, own: Sequence[tuple[Bundle, Slot]]) -> bool:
    """Ask `take`, and leave the cluster as it was."""
    held = unzip([pair for pair in own if pair[1].node_id in cluster])
    cluster.release(*held)
    if fits := cluster.take(*unzip(new)):
        cluster.release(*unzip(new))
    cluster.take(*held, even_unusable=True)
    return fits
