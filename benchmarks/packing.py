"""Repeats the experiment of "Beware of Fragmentation" with best fit and with the default policy.

A pod list is shuffled, and grown by sampling or cut until it asks for 130% of the cluster's GPUs.
The pods are offered one at a time; none leaves, and one that does not fit is dropped. The figure
is the share of GPU capacity that is allocated at the end.
"""

import argparse
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from random import Random

import numpy as np

from benchmarks import trace
from gcs.core.placement import Cluster, Found, Slot, search
from gcs.core.slicing import run_to_end
from gcs_common.model.labels import Selector
from gcs_common.model.nodes import parse_node
from gcs_common.model.quantities import CPU, GPU, MEMORY, UNIT, parse_resources
from gcs_common.model.requirements import OptionSpec, parse_option
from gcs_protos.v1.node_pb2 import Node
from gcs_protos.v1.spec_pb2 import SchedulingOption

DEMAND = 1.3
PUBLISHED = {"default": (93.1, 95.4), "gpushare100": (85.0, 86.9), "multigpu50": (95.7, 97.2)}
"""The paper's figures for best fit and for its own policy, FGD."""


class Default:
    """What the scheduler does with a new group. It learns of each pod only as it arrives."""

    def __init__(self, cluster: Cluster, nodes: Sequence[Node]) -> None:
        self._cluster = cluster

    def offer(self, option: OptionSpec) -> None:
        self._cluster.observe(option)
        if isinstance(outcome := run_to_end(search(self._cluster, option)), Found):
            _take(self._cluster, option, outcome.slots[0])


class BestFit:
    """The paper's baseline: the node with the least CPU and GPU left, and its fullest device."""

    def __init__(self, cluster: Cluster, nodes: Sequence[Node]) -> None:
        self._cluster = cluster
        self._nodes = nodes
        self._room = {name: np.zeros(len(nodes)) for name in (CPU, MEMORY, GPU)}
        self._gpu_free = np.zeros(len(nodes))
        self._matching: dict[Selector, np.ndarray] = {}
        for row in range(len(nodes)):
            self._read(row)
        self._weights = 1 / self._room[CPU].max(), 1 / self._gpu_free.max()

    def offer(self, option: OptionSpec) -> None:
        resources, selector = option.bundles[0]
        if selector not in self._matching:
            matches = [all(term.matches(node.labels) for term in selector) for node in self._nodes]
            self._matching[selector] = np.array(matches)
        fits = self._matching[selector]
        for name, units in resources:
            fits = fits & (self._room[name] >= units)
        if not fits.any():
            return
        left = self._room[CPU] * self._weights[0] + self._gpu_free * self._weights[1]
        row = int(np.where(fits, left, np.inf).argmin())
        node_id, gpu = self._nodes[row].node_id, dict(resources).get(GPU, 0)
        free = self._cluster.free_devices(node_id)
        able = sorted((units, at) for at, units in enumerate(free) if units >= min(gpu, UNIT))
        devices = tuple(at for _, at in able[: -(-gpu // UNIT)])
        _take(self._cluster, option, Slot(node_id, devices))
        self._read(row)

    def _read(self, row: int) -> None:
        node_id = self._nodes[row].node_id
        room = self._cluster.node(node_id).room()
        for name, column in self._room.items():
            column[row] = room.get(name, 0)
        self._gpu_free[row] = sum(self._cluster.free_devices(node_id))


def _take(cluster: Cluster, option: OptionSpec, slot: Slot) -> None:
    if not cluster.take(option.bundles, [slot]):
        raise RuntimeError(f"{option} does not fit {slot}")


def arrivals(pods: Sequence[trace.Pod], capacity: float, seed: int) -> list[OptionSpec]:
    """The pods that are offered, in order."""
    random = Random(seed)
    offered = random.sample(pods, len(pods))
    demand = sum(pod.gpus for pod in offered)
    if not demand:
        raise ValueError("no pod of the list asks for a GPU")
    while demand < DEMAND * capacity:
        offered.append(random.choice(pods))
        demand += offered[-1].gpus
    while demand > DEMAND * capacity:
        demand -= offered.pop().gpus
    return [parse_option(SchedulingOption(bundles=[pod.bundle])) for pod in offered]


def allocated(
    policy: Callable[[Cluster, Sequence[Node]], Default | BestFit],
    nodes: Sequence[Node],
    offered: Sequence[OptionSpec],
) -> float:
    """The percentage of GPU capacity that a policy allocates."""
    cluster = Cluster()
    for node in nodes:
        cluster.add_node(node.node_id, parse_resources(node.resources_total, "node"), node.labels)
    placer = policy(cluster, nodes)
    for option in offered:
        placer.offer(option)
    devices = [free for node in nodes for free in cluster.free_devices(node.node_id)]
    return 100 * (1 - sum(devices) / (len(devices) * UNIT))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.packing", description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the trace's CSV files")
    parser.add_argument("--lists", nargs="+", help="default: every pod list in the folder")
    parser.add_argument("--seeds", type=int, default=10, help="default: %(default)s")
    arguments = parser.parse_args(argv)
    present = trace.list_names(arguments.folder)
    if not present or not set(arguments.lists or ()) <= set(present):
        parser.error(f"the pod lists in {arguments.folder} are: {', '.join(present) or 'none'}")
    if arguments.seeds < 1:
        parser.error("--seeds must be at least 1")

    nodes = [parse_node(spec) for spec in trace.read_nodes(arguments.folder)]
    capacity = sum(node.resources_total[GPU] for node in nodes)
    print("| Pod list | Best fit | Default policy | Best fit, published | FGD, published |")
    print("|---|---|---|---|---|")
    for name in arguments.lists or present:
        pods = trace.read_pods(arguments.folder, name)
        runs = [arrivals(pods, capacity, seed) for seed in range(arguments.seeds)]
        cells = [name]
        for policy in (BestFit, Default):
            shares = [allocated(policy, nodes, offered) for offered in runs]
            cells.append(f"{statistics.mean(shares):.2f} ({min(shares):.2f}-{max(shares):.2f})")
        print(f"| {' | '.join([*cells, *map(str, PUBLISHED.get(name, ('', '')))])} |", flush=True)


if __name__ == "__main__":
    main()
