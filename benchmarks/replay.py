"""Replays the trace through the scheduler, with and without fallbacks, in simulated time.

The real cluster was mostly idle, so nodes are drawn from it only until the trace's mean demand is
`--load` of their GPUs. Each pod arrives when it was created, waits until it is placed, and then
runs for as long as it lived. A pod that no node could hold is left out.

The trace records no fallbacks, so they are assumed. A GPU pod asks for the models that it names,
or else for the model of a GPU drawn from the nodes that could hold it. Its fallback is any model,
on which it runs `--slowdown` times as long.
"""

import argparse
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from random import Random
from typing import NamedTuple

import numpy as np

from benchmarks import trace
from benchmarks.virtual import VirtualCluster
from gcs.core import GroupChange, GroupSpec
from gcs.core.state.events import Assigned
from gcs_common.model.labels import ACCELERATOR_TYPE, parse_selector
from gcs_common.model.requirements import Requirements, parse_requirements
from gcs_protos.v1.node_pb2 import NodeSpec
from gcs_protos.v1.spec_pb2 import BundleSpec, PlacementGroupSpec, Policy, SchedulingOption

PATIENCE = {"No fallbacks": None, "Fallbacks": 0.0, "Fallbacks after 10 min": 600.0}


class Run(NamedTuple):
    """When a pod held its bundle, and on which option."""

    pod: trace.Pod
    start: float
    end: float
    option_index: int


def busy_period(pods: Sequence[trace.Pod]) -> tuple[float, float]:
    """The time that is measured. The first 1% of pods arrive months before the others."""
    first, last = np.percentile([pod.created for pod in pods], [1, 100])
    return float(first), float(last)


def mean_gpus(runs: Sequence[Run], period: tuple[float, float]) -> float:
    """The number of GPUs that are held, averaged over a period."""
    first, last = period
    seconds = (run.pod.gpus * max(min(run.end, last) - max(run.start, first), 0) for run in runs)
    return sum(seconds) / (last - first)


def shrink(nodes: Sequence[NodeSpec], gpus: float, random: Random) -> list[NodeSpec]:
    """Draw nodes until they have this many GPUs."""
    drawn = []
    for node in random.sample(nodes, len(nodes)):
        drawn.append(node)
        gpus -= node.resources["GPU"]
        if gpus <= 0:
            break
    return drawn


def with_preferences(
    pods: Sequence[trace.Pod], nodes: Sequence[NodeSpec], random: Random
) -> list[trace.Pod]:
    """The pods that some node could hold, each GPU pod with a selector for its preferred models."""
    kept = []
    for pod in pods:
        selector = parse_selector(pod.bundle.label_selector, "gpu_spec")
        hosts = [
            node
            for node in nodes
            if all(amount <= node.resources[name] for name, amount in pod.bundle.resources.items())
            and all(term.matches(node.labels) for term in selector)
        ]
        if hosts and pod.gpus and not selector:
            [host] = random.choices(hosts, [node.resources["GPU"] for node in hosts])
            model = {ACCELERATOR_TYPE: host.labels[ACCELERATOR_TYPE]}
            bundle = BundleSpec(resources=pod.bundle.resources, label_selector=model)
            kept.append(pod._replace(bundle=bundle))
        elif hosts:
            kept.append(pod)
    return kept


def requirements(pod: trace.Pod, patience: float | None) -> Requirements:
    """What a pod asks for; with a patience of None, it has no fallback."""
    options = [SchedulingOption(bundles=[pod.bundle])]
    if patience is not None and pod.gpus:
        options.append(SchedulingOption(bundles=[BundleSpec(resources=pod.bundle.resources)]))
    policy = Policy(fallback_after=patience)
    return parse_requirements(PlacementGroupSpec(scheduling_strategy=options, policy=policy))


def replay(
    nodes: Sequence[NodeSpec], pods: Sequence[trace.Pod], patience: float | None, slowdown: float
) -> list[Run]:
    """Run every pod to its end. Nodes confirm their bundles at once."""
    runs: list[Run] = []

    def on_change(change: GroupChange) -> None:
        for event in change.events:
            if isinstance(event, Assigned):
                pod, index = pods[change.spec.sequence], event.option_index
                end = cluster.now + (pod.deleted - pod.created) * (slowdown if index else 1)
                runs.append(Run(pod, cluster.now, end, index))
                cluster.at(end, partial(cluster.scheduler.remove, change.spec.id, "finished"))

    cluster, pods = VirtualCluster(nodes, on_change), sorted(pods, key=lambda pod: pod.created)
    for number, pod in enumerate(pods):
        spec = GroupSpec(str(number), number, "", "default", "", requirements(pod, patience))
        cluster.at(pod.created, partial(cluster.scheduler.create, [spec]))
    cluster.run_until(lambda: len(runs) == len(pods))
    return runs


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.replay", description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the trace's CSV files")
    parser.add_argument("--list", default="default", help="the pod list; default: %(default)s")
    parser.add_argument("--pods", type=int, help="replay only so many; default: all")
    parser.add_argument("--seeds", type=int, default=5, help="default: %(default)s")
    parser.add_argument("--load", type=float, default=0.7, help="default: %(default)s")
    parser.add_argument("--slowdown", type=float, default=1.25, help="default: %(default)s")
    arguments = parser.parse_args(argv)
    if arguments.list not in (present := trace.list_names(arguments.folder)):
        parser.error(f"the pod lists in {arguments.folder} are: {', '.join(present) or 'none'}")
    if min(arguments.seeds, arguments.load, arguments.slowdown) <= 0:
        parser.error("--seeds, --load and --slowdown must be positive")
    pods = trace.read_pods(arguments.folder, arguments.list)[: arguments.pods]
    if len({pod.created for pod in pods}) < 2:
        parser.error("the pods need different creation times")

    period = busy_period(pods)
    demand = mean_gpus([Run(pod, pod.created, pod.deleted, 0) for pod in pods], period)
    every_node = trace.read_nodes(arguments.folder)
    trials = []
    for random in map(Random, range(arguments.seeds)):
        nodes = shrink(every_node, demand / arguments.load, random)
        trials.append((nodes, with_preferences(pods, nodes, random)))
    capacities = [sum(node.resources["GPU"] for node in nodes) for nodes, _ in trials]
    print(
        f"Mean demand is {demand:.1f} GPUs, on {np.mean(capacities):.1f} GPUs; "
        f"{np.mean([len(kept) for _, kept in trials]):,.0f} of {len(pods):,} pods are replayed.\n"
    )
    print("| Requests | Mean wait | Median | 95th percentile | On a fallback | GPUs in use |")
    print("|---|---|---|---|---|---|")
    for title, patience in PATIENCE.items():
        results = [replay(nodes, kept, patience, arguments.slowdown) for nodes, kept in trials]
        runs = [run for result in results for run in result]
        waits = [(run.start - run.pod.created) / 60 for run in runs]
        minutes = [np.mean(waits), *np.percentile(waits, [50, 95])]
        use = [mean_gpus(result, period) / n for result, n in zip(results, capacities, strict=True)]
        shares = [np.mean([run.option_index > 0 for run in runs]), np.mean(use)]
        cells = [title, *(f"{m:,.1f} min" for m in minutes), *(f"{s:.1%}" for s in shares)]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
