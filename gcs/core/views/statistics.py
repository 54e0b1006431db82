"""Counts the groups and nodes, for metrics."""

from collections import Counter

from gcs.core.slicing import Sliced, for_each
from gcs.core.state.cluster import ClusterState
from gcs.core.state.group import Group, RequestKind
from gcs.core.state.node import NodeInfo
from gcs.core.state.spec import Phase
from gcs_common.model.quantities import CPU, GPU, MEMORY, UNIT
from gcs_protos.v1.node_pb2 import GpuStatus, Node

_PER_SLICE = 2000


class Statistics:
    """Amounts of resources are in units."""

    def __init__(self) -> None:
        self.phases = Counter[Phase]()
        self.active_options = Counter[int]()
        self.requests = {kind.name.lower(): 0 for kind in RequestKind}
        self.infeasible = 0
        self.longest_wait = 0.0
        self.nodes = dict.fromkeys(
            ("usable", "draining", "cordoned", "unhealthy", "avoided", "unreachable", "backed_off"),
            0,
        )
        self.total = dict.fromkeys((CPU, GPU, MEMORY), 0)
        self.free = dict.fromkeys(self.total, 0)
        self.withdrawn_gpus: list[tuple[str, int, str]] = []
        """The node, position and cause of each."""
        self.sick_nodes: dict[str, int] = {}
        """By name, how often each has been avoided lately."""
        self.held_gpus = {"busy": 0, "idle": 0}
        """Those that hold a bundle, and whose use is measured."""
        self.measured_gpus: dict[tuple[str, int], GpuStatus] = {}
        """By the node's name and the position."""
        self.stranded_gpus = dict.fromkeys(("fragment", "no_cpu_or_memory", "unusable_node"), 0)


def take_statistics(state: ClusterState, now: float) -> Sliced[Statistics]:
    """Count what is there at the start, each as it is when its slice comes."""
    counts = Statistics()

    def count_group(group: Group) -> None:
        status = group.status
        counts.phases[status.phase] += 1
        if status.placement:
            counts.active_options[status.placement.option_index] += 1
        if request := group.cache.request:
            counts.requests[request.kind.name.lower()] += 1
            counts.infeasible += status.infeasible
            if request.kind in (RequestKind.NEW, RequestKind.REPAIR):
                counts.longest_wait = max(counts.longest_wait, now - status.waiting_since)

    def count_node(node: NodeInfo) -> None:
        if not node.alive:
            return
        free, devices = dict(state.capacity.free(node.id)), state.capacity.free_devices(node.id)
        for name in counts.total:
            counts.total[name] += node.total.get(name, 0)
            counts.free[name] += free.get(name, 0)
        _count_gpus(counts, node.record, devices)
        if not node.usable:
            impaired = "backed_off" if node.reachable else "unreachable"
            closed = "unhealthy" if node.record.unhealthy else "avoided"
            closed = "cordoned" if node.record.cordoned else closed
            closed = "draining" if node.drained else closed
            counts.nodes[closed if node.closed else impaired] += 1
            counts.stranded_gpus["unusable_node"] += sum(devices)
            return
        counts.nodes["usable"] += 1
        whole = devices.count(UNIT) * UNIT
        counts.stranded_gpus["fragment"] += sum(devices) - whole
        if free.get(CPU, UNIT) < UNIT or free.get(MEMORY) == 0:
            counts.stranded_gpus["no_cpu_or_memory"] += whole

    yield from for_each(list(state.groups.values()), count_group, _PER_SLICE)
    yield
    counts.sick_nodes = {node.name: node.record.sickness.count for node in state.sick}
    yield from for_each(list(state.nodes.values()), count_node, _PER_SLICE)
    return counts


def _count_gpus(counts: Statistics, node: Node, free: tuple[int, ...]) -> None:
    withdrawn = node.withdrawn_gpus
    counts.withdrawn_gpus += [(node.name or node.node_id, i, withdrawn[i]) for i in withdrawn]
    for position, gpu in enumerate(node.gpus):
        counts.measured_gpus[node.name or node.node_id, position] = gpu
        if free[position] < UNIT and position not in withdrawn and gpu.HasField("utilization"):
            counts.held_gpus["busy" if gpu.utilization else "idle"] += 1
