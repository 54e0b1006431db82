"""A full cluster on which urgent gangs wait that no eviction can place, and plans that evict."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any

import psutil

import gcs_client
from benchmarks.fleet import fleet, helper_process
from benchmarks.harness import Form, Row
from benchmarks.queueing import create_many
from benchmarks.scale import bystander_latency
from gcs.core import SchedulerSettings
from gcs.testing import LocalCluster
from gcs_common.model.specs import build_spec

NODE = {"CPU": 64, "GPU": 8}
NODES_PER_RACK = 20
JOB = {"CPU": 4, "GPU": 2}
JOBS_PER_NODE = 4
GANG_NODES = 18
STRIDE = 37
"""Jobs that are replaced one after another are on different nodes."""

WHOLE_NODE = {"CPU": 32, "GPU": 8}
ONE_RACK: dict[str, Any] = {"topology_strategy": {"rack": "STRICT_PACK"}}
PLANS: dict[str, tuple[int, dict[str, Any]]] = {
    "plans of 4 nodes that would evict": (500, {"bundles": [WHOLE_NODE] * 4, "priority": 5}),
    "plans of a rack that eviction cannot place": (
        500,
        {"bundles": [WHOLE_NODE] * GANG_NODES, "priority": 5, **ONE_RACK},
    ),
    "elastic plans of 1 to 64 nodes": (100, gcs_client.elastic(WHOLE_NODE, 1, 64)),
}


class FullCluster:
    """Jobs hold every GPU. With `preemptible`, nine in ten are, which leaves no rack clear."""

    def __init__(self, cluster: LocalCluster, nodes: int, preemptible: bool) -> None:
        self.cluster, self._client = cluster, cluster.client()
        self._daemon = psutil.Process(cluster.daemon_pid)
        self._specs = [
            {"bundles": [JOB], "preemptible": preemptible and number % 10 > 0}
            for number in range(nodes * JOBS_PER_NODE)
        ]
        self._jobs = create_many(self._client, self._specs)
        assert all(job.wait(120) for job in self._jobs)
        self._gangs: list[Any] = []
        # Some firm jobs stay in each rack. Or else a reserved one would drain, and take its gang.
        self._turns = (turn for turn in count(0, STRIDE) if turn % 20)

    def queue_gangs(self, total: int, settle: float) -> None:
        """No two ask for the same, so each waits by itself. The first few come to reserve racks."""
        bundles = ({"CPU": 32 + n / 100, "GPU": 8} for n in range(len(self._gangs), total))
        specs = [{"bundles": [b] * GANG_NODES, "priority": 10, **ONE_RACK} for b in bundles]
        self._gangs += create_many(self._client, specs)
        time.sleep(settle)

    def replace_for(self, seconds: float) -> float:
        """Remove jobs and create them again. Returns the daemon's CPU for each, in ms."""
        before, end, jobs = sum(self._daemon.cpu_times()[:2]), time.monotonic() + seconds, 0
        while time.monotonic() < end:
            jobs += 1
            at = next(self._turns) % len(self._jobs)
            self._client.remove_placement_group(self._jobs[at])
            self._jobs[at] = self._client.placement_group(**self._specs[at])
        assert all(gang.active_option_index is None for gang in self._gangs)
        return (sum(self._daemon.cpu_times()[:2]) - before) * 1000 / jobs


@contextmanager
def full_cluster(nodes: int, *, preemptible: bool) -> Iterator[FullCluster]:
    with LocalCluster() as cluster, fleet(cluster) as machines:
        for rack in range(nodes // NODES_PER_RACK):
            machines.add(NODES_PER_RACK, NODE, {"rack": f"r{rack}"})
        yield FullCluster(cluster, nodes, preemptible)


def plan_at_once(address: str, token: str, spec: dict[str, Any], times: int) -> None:
    with gcs_client.connect(address, token=token) as client:
        built = build_spec(spec)
        for answer in [client.api.plan(built) for _ in range(times)]:
            assert answer.result().summary


def during_plans(full: FullCluster, nodes: int, form: Form) -> Iterator[Row]:
    cluster = full.cluster
    with helper_process() as other:
        ask = partial(other.submit, plan_at_once, cluster.address, cluster.token)
        ask({"bundles": [JOB]}, 1).result()
        for name, (times, spec) in PLANS.items():
            times = form.pick(2, times, times)
            latency = bystander_latency(
                cluster.client(namespace="bystander"), lambda s=spec, n=times: ask(s, n).result()
            )
            work = f"Others' 99th percentile during {times} concurrent {name}; {nodes:,} nodes"
            yield Row(work, "ms", [latency], target=100)


def measure(form: Form) -> Iterator[Row]:
    # A window must span several of the daemon's looks at who is due a reservation.
    queues, window = form.pick([2], [50, 500], [50, 500]), form.pick(0.1, 10, 30)
    settle = form.pick(0, 2, 2) * SchedulerSettings().starvation_after
    for nodes in form.pick([40], [1_000], [1_000, 5_000]):
        targets: dict[int, float] = {}
        for preemptible in (False, True):
            with full_cluster(nodes, preemptible=preemptible) as full:
                if preemptible:
                    yield from during_plans(full, nodes, form)
                bystander = full.cluster.client(namespace="bystander")
                for gangs in queues:
                    full.queue_gangs(gangs, settle)
                    share = f"{90 * preemptible}% preemptible"
                    case = f"{gangs} gangs wait; {nodes:,} nodes, {share}"
                    cost = full.replace_for(window)
                    work = f"Daemon's CPU to replace a job while {case}"
                    yield Row(work, "ms", [cost], target=targets.get(gangs))
                    targets[gangs] = round(3 * cost, 1)
                    latency = bystander_latency(bystander, partial(full.replace_for, window))
                    work = f"Others' 99th percentile as jobs are replaced while {case}"
                    yield Row(work, "ms", [latency], target=100)
