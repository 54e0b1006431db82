"""Writes the daemon's nodes and waiting groups as Ray's messages."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator

from gcs.ray.rotation import ShownGang
from gcs_common.model.demand import PresentNodes
from gcs_common.model.labels import SelectorTerm
from gcs_common.model.nodes import is_faulty
from gcs_common.model.quantities import to_amounts
from gcs_common.model.requirements import Bundle, parse_option, total_resources
from gcs_protos.ray import autoscaler_pb2 as pb
from gcs_protos.v1.autoscaler_service_pb2 import PollClusterResponse
from gcs_protos.v1.node_pb2 import Node
from gcs_protos.v1.spec_pb2 import STRICT_PACK, STRICT_SPREAD, Strategy


def ray_id(own_id: str) -> bytes:
    """The id of a node or cluster in the 28 bytes that Ray insists on."""
    return hashlib.sha224(own_id.encode()).digest()


def node_states(view: PollClusterResponse) -> Iterator[pb.NodeState]:
    """The nodes, but for those that a bridge offers: their own cluster looks after them."""
    # Ray would terminate a machine for a dead node, although its agent had rejoined.
    running = {node.instance_id for node in view.nodes if node.alive}
    for node in view.nodes:
        if node.outlives_agent or not (node.alive or {node.instance_id} - running - {""}):
            continue
        status = _status(node)
        idle = view.time - node.idle_since if status == pb.NodeState.IDLE else 0
        yield pb.NodeState(
            node_id=ray_id(node.node_id),
            instance_id=node.instance_id,
            ray_node_type_name=node.node_type,
            # Ray has no cordon, and its autoscaler takes a drain to be final.
            available_resources={}
            if node.cordoned or is_faulty(node)
            else node.resources_available,
            total_resources=node.resources_total,
            status=status,
            idle_duration_ms=int(idle * 1000),
            node_ip_address=node.hostname,
            labels=node.labels,
        )


def _status(node: Node) -> pb.NodeState.Status.ValueType:
    idle, drained = node.HasField("idle_since"), node.HasField("drain_deadline")
    # A drained Ray node ends itself once it is empty, and the autoscaler waits for that.
    if not node.alive or (idle and drained and node.instance_id):
        return pb.NodeState.DEAD
    if drained:
        return pb.NodeState.DRAINING
    return pb.NodeState.IDLE if idle and not node.reservation_count else pb.NodeState.RUNNING


def gang_request(entry: ShownGang, present: PresentNodes) -> pb.GangResourceRequest:
    """A waiting group, with the option that is shown ahead of the other allowed ones."""
    gang = entry.gang
    indexes = [entry.index, *(index for index in gang.allowed_options if index != entry.index)]
    selectors = [
        pb.BundleSelector(resource_requests=_requests(entry, index, present)) for index in indexes
    ]
    strategy = Strategy.Name(gang.options[entry.index].strategy)
    state = "RESCHEDULING" if gang.HasField("missing") else "PENDING"
    return pb.GangResourceRequest(
        requests=selectors[0].resource_requests,
        details=f"{gang.placement_group_id}:{strategy}|{state}",
        bundle_selectors=selectors,
    )


def _requests(entry: ShownGang, index: int, present: PresentNodes) -> list[pb.ResourceRequest]:
    gang, given = entry.gang, entry.gang.options[index]
    imposed = []
    if gang.HasField("missing") and index == gang.active_option_index:
        given = gang.missing.option
        for constraint in gang.missing.constraints:
            values = frozenset(constraint.use or constraint.avoid)
            imposed.append(SelectorTerm(constraint.label, values, negated=not constraint.use))
    option = present.narrow(parse_option(given), gang)
    # Ray's own affinity would keep bundles together only if their selectors were the same.
    bundles = [_merged(option.bundles)] if option.strategy == STRICT_PACK else option.bundles
    apart = []
    if option.strategy == STRICT_SPREAD:
        label = pb.AntiAffinityConstraint(label_name=f"_PG_{gang.placement_group_id}")
        apart.append(pb.PlacementConstraint(anti_affinity=label))
    distinct = {
        bundle: pb.ResourceRequest(
            resources_bundle=to_amounts(bundle.resources),
            placement_constraints=apart,
            label_selectors=_selectors([*bundle.selector, *imposed]),
        )
        for bundle in set(bundles)
    }
    return [distinct[bundle] for bundle in bundles]


def _merged(bundles: Iterable[Bundle]) -> Bundle:
    counts = Counter(bundles)
    terms = dict.fromkeys(term for bundle in counts for term in bundle.selector)
    return Bundle(tuple(sorted(total_resources(counts).items())), tuple(terms))


def _selectors(terms: list[SelectorTerm]) -> list[pb.LabelSelector]:
    kind = pb.LabelSelectorConstraint
    constraints = [
        kind(
            label_key=term.key,
            operator=kind.NOT_IN if term.negated else kind.IN,
            label_values=sorted(term.values),
        )
        for term in terms
    ]
    return [pb.LabelSelector(label_constraints=constraints)] if terms else []
