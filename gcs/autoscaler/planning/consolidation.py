"""Finds nodes whose groups would all fit, in their active options, on the other nodes."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from gcs.autoscaler.planning.snapshot import ClusterSnapshot
from gcs.core.placement import Candidate
from gcs_common.model.requirements import is_movable, parse_option
from gcs_protos.v1.autoscaler_service_pb2 import PollClusterResponse
from gcs_protos.v1.group_pb2 import PlacementGroupTableData


def dispensable(
    view: PollClusterResponse,
    groups: Iterable[PlacementGroupTableData],
    candidates: Iterable[frozenset[str]],
    avoided: Collection[str],
) -> Iterator[frozenset[str]]:
    """Those of some sets of nodes that can all be emptied, with nothing going to `avoided` nodes.

    A group stays unless it has agreed to be moved. So does one that also has bundles elsewhere,
    since its whole gang would have to restart.
    """
    residents = defaultdict(list)
    for group in groups:
        for node in group.endpoints:
            residents[node.node_id].append(group)
    snapshot, receiving = ClusterSnapshot(view), set[str]()
    closed = {node_id for node_id in avoided if node_id in snapshot.cluster}
    for node_ids in candidates:
        leaving = {g.placement_group_id: g for id_ in sorted(node_ids) for g in residents[id_]}
        if receiving & node_ids or not all(_may_move(g, node_ids) for g in leaving.values()):
            continue
        targets = _move(snapshot, leaving.values(), closed | node_ids)
        if targets:
            receiving |= targets
            closed |= node_ids
            yield node_ids


def _may_move(group: PlacementGroupTableData, node_ids: frozenset[str]) -> bool:
    settled = group.state == group.CREATED and not group.HasField("notice")
    within = all(node.node_id in node_ids for node in group.endpoints)
    return is_movable(group.policy) and settled and within


def _move(
    snapshot: ClusterSnapshot, groups: Iterable[PlacementGroupTableData], excluded: set[str]
) -> set[str]:
    """Place all of the groups and return their nodes, or else place none."""
    targets: set[str] = set()
    cluster = snapshot.cluster
    closed = [cluster.node(id_, empty=True).as_footprint() for id_ in excluded if id_ in cluster]
    for placed, group in enumerate(groups):
        option = parse_option(group.scheduling_strategy[group.active_option_index])
        slots = snapshot.find(Candidate(group.active_option_index, option, reserved=closed))
        if not slots:
            for _ in range(placed):
                snapshot.undo()
            return set()
        snapshot.take(option.bundles, slots)
        targets.update(slot.node_id for slot in slots)
    return targets
