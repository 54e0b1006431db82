"""How long a gang waits behind a steady backlog of 1-GPU jobs, in virtual time.

Job lengths are exponential, so n running jobs take 1 + 1/2 + ... + 1/n mean lengths to drain. A
wait is given as a multiple of that time for the gang's own GPUs, in the mean over some seeds.
"""

import argparse
import itertools
import math
import statistics
from collections.abc import Sequence
from functools import partial
from random import Random

from benchmarks.jobs import NODE_GPUS, TraceJob
from benchmarks.virtual import VirtualCluster
from gcs.core import GroupChange, GroupSpec
from gcs.core.state.events import Assigned
from gcs_protos.v1.node_pb2 import NodeSpec

BACKLOG = 8
"""How many small jobs are waiting at any time."""


def wait_of(nodes: int, gang_nodes: int, mean: float, priority: int, seed: int) -> float:
    """The seconds that a gang waits, from when it arrives at a full cluster."""
    random, sequences, started = Random(seed), itertools.count(), list[float]()

    def submit(name: str = "", gpus: int = 1, priority: int = 0) -> None:
        asked = TraceJob(arrival=0, duration=0, gpus=gpus, priority=priority).requirements()
        sequence = next(sequences)
        cluster.scheduler.create([GroupSpec(str(sequence), sequence, name, "", "", asked)])

    def finish(group_id: str) -> None:
        cluster.scheduler.remove(group_id, "")

    def on_change(change: GroupChange) -> None:
        if not any(isinstance(event, Assigned) for event in change.events):
            return
        if change.spec.name:
            started.append(cluster.now)
            return
        cluster.at(cluster.now + random.expovariate(1 / mean), partial(finish, change.spec.id))
        cluster.at(cluster.now, submit)

    specs = (NodeSpec(node_id=f"n{n}", resources={"GPU": NODE_GPUS}) for n in range(nodes))
    cluster = VirtualCluster(specs, on_change)
    for _ in range(BACKLOG):
        cluster.at(0, submit)
    cluster.at(arrival := mean, partial(submit, "gang", gang_nodes * NODE_GPUS, priority))
    cluster.run_until(lambda: bool(started) or cluster.now > 1000 * mean)
    return started[0] - arrival if started else math.inf


def drain_time(gang_nodes: int, mean: float) -> float:
    """How long the jobs on so many full nodes are expected to take to end."""
    return mean * sum(1 / jobs for jobs in range(1, gang_nodes * NODE_GPUS + 1))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.starvation", description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="+", default=[4, 16, 100])
    parser.add_argument("--means", type=float, nargs="+", default=[600, 3600], help="seconds")
    parser.add_argument("--seeds", type=int, default=20, help="default: %(default)s")
    arguments = parser.parse_args(argv)
    print("| Nodes | Gang's nodes | Mean job | Drain time | Higher priority | Equal priority |")
    print("|---|---|---|---|---|---|")
    for nodes, mean in itertools.product(arguments.nodes, arguments.means):
        for gang in sorted({1, max(1, nodes // 2)}):
            drain, cells = drain_time(gang, mean), []
            # A large gang's wait varies less, and takes far longer to simulate.
            seeds = range(max(1, arguments.seeds * 8 // max(gang, 8)))
            for priority in (100, 0):
                waits = [wait_of(nodes, gang, mean, priority, seed) for seed in seeds]
                cells.append(f"{statistics.fmean(waits) / drain:.2f}")
            minutes = f"{mean / 60:.0f} min | {drain / 60:.0f} min"
            print(f"| {nodes} | {gang} | {minutes} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
