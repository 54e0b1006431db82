"""What a node may offer. Agent and daemon both validate with this."""

from collections.abc import Sequence

from gcs_common.model import labels, limits
from gcs_common.model.errors import InvalidArgument
from gcs_common.model.quantities import GPU, UNIT, parse_resources, to_amounts
from gcs_protos.v1.node_pb2 import Node, NodeSpec, NodeStatus


def parse_node(spec: NodeSpec, prefix: str = "") -> Node:
    """Validate an offer, and return the record of a live node with canonical resources."""
    place = f"{prefix}resources"
    resources = parse_resources(spec.resources, place, limits.RESOURCES_PER_NODE)
    gpus, fraction = divmod(dict(resources).get(GPU, 0), UNIT)
    if fraction:
        raise InvalidArgument(f"{place}: GPU is {fraction / UNIT:g}, but a node has whole devices")
    limits.check_count(gpus, limits.GPUS_PER_NODE, "GPUs", place)
    place = f"{prefix}resources_withheld"
    external = parse_resources(spec.resources_withheld, place, limits.RESOURCES_PER_NODE)
    labels.check_labels(spec.labels, f"{prefix}labels")
    node_id = labels.check_value(spec.node_id, f"{prefix}node_id")
    if spec.labels.get(labels.NODE_ID, node_id) != node_id:
        raise InvalidArgument(f"{prefix}labels: {labels.NODE_ID!r} is always the node's own id")
    node = Node(
        node_id=node_id,
        alive=True,
        labels={**spec.labels, labels.NODE_ID: node_id},
        resources_total=to_amounts(resources),
        hostname=limits.check_name(spec.hostname, f"{prefix}hostname"),
        instance_id=limits.check_name(spec.instance_id, f"{prefix}instance_id"),
        node_type=limits.check_name(spec.node_type, f"{prefix}node_type"),
        resources_withheld=to_amounts(external),
        whole_loss=spec.whole_loss,
        outlives_agent=spec.outlives_agent,
        fenced=spec.fenced,
        name=limits.check_name(spec.name, f"{prefix}name"),
        health_failure=check_status(spec.status, f"{prefix}status").health_failure,
        gpus=spec.status.gpus,
    )
    check_gpu_count(node, spec.status, f"{prefix}status")
    for position, gpu in enumerate(node.gpus):
        if gpu.fault:
            set_withdrawn(node, position, gpu.fault)
    return node


def check_status(status: NodeStatus, place: str) -> NodeStatus:
    """Validate what an agent says of its node."""
    size = len(status.health_failure)
    limits.check_count(size, limits.CAUSE_CHARACTERS, "characters", f"{place}.health_failure")
    for position, gpu in enumerate(status.gpus):
        where = f"{place}.gpus[{position}]"
        limits.check_name(gpu.uuid, f"{where}.uuid")
        limits.check_count(len(gpu.fault), limits.CAUSE_CHARACTERS, "characters", f"{where}.fault")
        if not 0 <= gpu.utilization <= 1:
            raise InvalidArgument(f"{where}.utilization: must be from 0 to 1")
    return status


def check_gpu_count(node: Node, status: NodeStatus, place: str) -> None:
    """Refuse a status that tells of other GPUs than its node has."""
    if (told := len(status.gpus)) not in (0, count := gpu_count(node)):
        raise InvalidArgument(f"{place}.gpus: has {told} entries, and the node has {count} GPUs")


def gpu_count(node: Node) -> int:
    """The length of a node's list of GPUs, which includes those that are withdrawn."""
    return int(node.resources_total.get(GPU, 0)) + len(node.withdrawn_gpus)


def set_withdrawn(node: Node, position: int, cause: str) -> None:
    """Record why one of a node's GPUs is out of use, or with no cause that it is in use."""
    count = gpu_count(node)
    node.withdrawn_gpus[position] = cause
    if not cause:
        del node.withdrawn_gpus[position]
    node.resources_total[GPU] = count - len(node.withdrawn_gpus)
    if not node.resources_total[GPU]:
        del node.resources_total[GPU]


def is_faulty(node: Node) -> bool:
    """Whether work is kept off a node because it would fail there."""
    return node.unhealthy or node.avoided


def is_closed(node: Node) -> bool:
    """Whether a node is to take no new bundles, even when it can be reached."""
    return node.cordoned or is_faulty(node) or node.HasField("drain_deadline")


def parse_hypothetical(specs: Sequence[NodeSpec]) -> list[Node]:
    """Validate the nodes that a plan supposes, and name those that have no id."""
    place, nodes = "hypothetical_nodes", []
    limits.check_count(len(specs), limits.HYPOTHETICAL_NODES, "nodes", place)
    for index, spec in enumerate(specs):
        named = NodeSpec(node_id=f"hypothetical-{index}")
        named.MergeFrom(spec)
        nodes.append(parse_node(named, f"{place}[{index}]."))
    return nodes
