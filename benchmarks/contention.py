"""A full cluster whose teams have quotas and a long backlog, so that many groups reserve nodes."""

import random
import time
from collections.abc import Iterator
from typing import Any

import psutil

import gcs_client
from benchmarks.fleet import fleet
from benchmarks.harness import Form, Row
from benchmarks.queueing import create_many
from benchmarks.scale import GROUPS_PER_NODE, NODE, bystander_latency, populate
from gcs.testing import LocalCluster
from gcs_protos.v1.quota_pb2 import Quota

TEAMS = 20
SHAPES = [(1, 1)] * 8 + [(1, 2)] * 3 + [(1, 4), (1, 8), (1, 8), (2, 8), (4, 8)]
"""The bundles of a team's group, and the GPUs of each."""
SECONDS_BETWEEN_ENDS = 1.0


class Teams:
    """Together they ask for as many GPUs as there are, though about half are taken already."""

    def __init__(self, cluster: LocalCluster, nodes: int, rng: random.Random) -> None:
        self._rng, share = rng, nodes * NODE["GPU"] // TEAMS
        names = [f"team-{number}" for number in range(TEAMS)]
        terms = {"guarantee": {"GPU": share // 4 + 1}, "limit": {"GPU": 4 * share + 8}}
        cluster.client().api.set_quotas([Quota(namespace=name, **terms) for name in names]).result()
        self._groups: dict[gcs_client.Client, list[Any]] = {}
        for client in (cluster.client(namespace=name) for name in names):
            specs, asked = [], 0
            while asked < share:
                specs.append(spec := self._draw())
                asked += sum(bundle["GPU"] for bundle in spec["bundles"])
            self._groups[client] = create_many(client, specs)

    def replace_one(self) -> None:
        """A running group ends, and its team asks for another."""
        client, groups = self._rng.choice(list(self._groups.items()))
        ending = self._rng.choice(
            [g for g in groups if g.active_option_index is not None] or groups
        )
        groups.remove(ending)
        client.remove_placement_group(ending)
        groups.append(client.placement_group(**self._draw()))

    def _draw(self) -> dict[str, Any]:
        count, gpus = self._rng.choice(SHAPES)
        bundle = {"GPU": gpus, "CPU": gpus}
        return {
            "bundles": [bundle] * count,
            "fallback_options": [{"bundles": [bundle]}] * (count > 1),
            "priority": self._rng.randrange(3),
            "preemptible": self._rng.random() < 0.7,
            "time_limit": self._rng.choice([None, 4 * 3600, 24 * 3600]),
        }


def measure(form: Form) -> Iterator[Row]:
    nodes, settle, ends = form.pick((20, 0, 1), (1_000, 10, 30), (1_000, 30, 120))
    with LocalCluster() as cluster, fleet(cluster) as machines:
        machines.add(nodes, NODE)
        populate(cluster.client(), nodes * GROUPS_PER_NODE)
        teams, daemon = Teams(cluster, nodes, random.Random(0)), psutil.Process(cluster.daemon_pid)
        time.sleep(settle)

        def churn() -> None:
            for _ in range(ends):
                due = time.monotonic() + SECONDS_BETWEEN_ENDS
                teams.replace_one()
                time.sleep(max(0, due - time.monotonic()))

        case = f"a group ends each second; {TEAMS} teams with a backlog, {nodes:,} nodes"
        daemon.cpu_percent()
        churn()
        yield Row(f"Daemon's CPU while {case}", "% of a core", [daemon.cpu_percent()])
        latency = bystander_latency(cluster.client(namespace="bystander"), churn)
        yield Row(f"Others' 99th percentile while {case}", "ms", [latency], target=100)
