"""Teams with quotas on a real daemon: Kueue's and KAI's scenarios, and what quotas cost."""

import asyncio
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

from benchmarks.fleet import fleet
from benchmarks.groups import in_batches
from benchmarks.harness import Form, Row, alternate, seconds
from benchmarks.queueing import create_many
from gcs.testing import LocalCluster
from gcs_client import Api
from gcs_client import PlacementGroupTableData as Record
from gcs_common.model.labels import ACCELERATOR_TYPE
from gcs_common.model.specs import build_spec
from gcs_protos.v1.group_service_pb2 import (
    CreatePlacementGroupsRequest,
    CreatePlacementGroupsResponse,
)
from gcs_protos.v1.quota_pb2 import Quota

GPU_NODE = {"CPU": 64, "GPU": 8}
TEAMS_PER_POOL, GUARANTEE, LIMIT = 6, 20, 120
BATCH = 100


class Workloads(NamedTuple):
    """One of the streams that each team submits in Kueue's baseline."""

    name: str
    number: int
    interval: float
    cpus: int
    runtime: float


BY_PRIORITY = {
    50: Workloads("small", 350, 0.1, 1, 0.2),
    100: Workloads("medium", 100, 0.5, 5, 0.5),
    200: Workloads("large", 50, 1.2, 20, 1),
}


def create_in(api: Api, namespace: str, **spec: object) -> Future[CreatePlacementGroupsResponse]:
    request = CreatePlacementGroupsRequest(namespace=namespace, groups=[build_spec(spec)])
    return api.call(request, CreatePlacementGroupsResponse)


class KueueDriver:
    """Submits each workload on time and removes it when it has run. An evicted one starts over."""

    def __init__(self, api: Api, pools: dict[str, str], fraction: float) -> None:
        """`pools` has each team's pool, and `fraction` is how much of each stream is submitted."""
        self._api, self._pools = api, pools
        self.counts = {priority: round(w.number * fraction) for priority, w in BY_PRIORITY.items()}
        self.waits: defaultdict[int, list[float]] = defaultdict(list)
        """By priority, from each workload's creation to the start of the run that it finished."""
        self.evictions = 0
        self._running: dict[str, tuple[int, asyncio.TimerHandle]] = {}
        self._finished: set[str] = set()

    async def run(self) -> float:
        """The seconds from the first submission to the last removal."""
        loop, left = asyncio.get_running_loop(), len(self._pools) * sum(self.counts.values())
        began = loop.time()
        for team in self._pools:
            for priority, count in self.counts.items():
                for number in range(count):
                    due = began + number * BY_PRIORITY[priority].interval
                    loop.call_at(due, self._submit, team, priority)
        changes = self._api.watch_groups(all_namespaces=True)
        async for response in changes:
            for record in response.groups:
                left -= record.state == Record.REMOVED
                if record.placement_group_id not in self._finished:
                    self._follow(record)
            if not left:
                break
        changes.close()
        return loop.time() - began

    def _submit(self, team: str, priority: int) -> None:
        create_in(
            self._api,
            team,
            bundles=[{"CPU": BY_PRIORITY[priority].cpus}],
            bundle_label_selector={"cohort": self._pools[team]},
            priority=priority,
            preemptible=True,
            grace_period=0,
        )

    def _follow(self, record: Record) -> None:
        group_id, runs = record.placement_group_id, record.state == Record.CREATED
        if (run := self._running.get(group_id)) and not (runs and run[0] == record.epoch):
            self._running.pop(group_id)[1].cancel()
            self.evictions += 1
        if runs and group_id not in self._running:
            priority, waited = record.policy.priority, time.time() - record.create_time
            finish = partial(self._finish, group_id, priority, waited)
            timer = asyncio.get_running_loop().call_later(BY_PRIORITY[priority].runtime, finish)
            self._running[group_id] = record.epoch, timer

    def _finish(self, group_id: str, priority: int, waited: float) -> None:
        self._finished.add(group_id)
        self.waits[priority].append(waited)
        self._api.remove_groups([group_id])


def kueue(form: Form) -> Iterator[Row]:
    """Kueue has no nodes, so each of its cohorts is one node that has all the cohort's CPUs."""
    cohorts, fraction = form.pick((1, 0.02), (5, 1), (5, 1))
    pools = {f"team-{n}": f"c{n // TEAMS_PER_POOL}" for n in range(cohorts * TEAMS_PER_POOL)}
    with LocalCluster() as cluster, fleet(cluster) as nodes:
        for pool in dict.fromkeys(pools.values()):
            nodes.add(1, {"CPU": TEAMS_PER_POOL * GUARANTEE}, {"cohort": pool})
        api, terms = (
            cluster.client().api,
            {"guarantee": {"CPU": GUARANTEE}, "limit": {"CPU": LIMIT}},
        )
        api.set_quotas(Quota(namespace=team, **terms) for team in pools).result()
        driver = KueueDriver(api, pools, fraction)
        took = asyncio.run(driver.run())
    work = f"Kueue's scenario of {sum(map(len, driver.waits.values())):,} workloads"
    yield Row(work, "s", [took], target=80)
    for priority, workloads in BY_PRIORITY.items():
        yield Row(
            f"{work}; mean wait, {workloads.name}", "s", [statistics.mean(driver.waits[priority])]
        )
    useful = sum(
        count * BY_PRIORITY[p].cpus * BY_PRIORITY[p].runtime for p, count in driver.counts.items()
    )
    yield Row(f"{work}; capacity that did useful work", "%", [100 * useful / GUARANTEE / took])
    yield Row(f"{work}; runs that were cut short", "evictions", [driver.evictions])


def reclaim(form: Form) -> Iterator[Row]:
    size = form.pick(5, 500, 500)
    jobs = [{"bundles": [{"GPU": 1, "CPU": 1}], "preemptible": True}] * size * GPU_NODE["GPU"]
    with LocalCluster() as cluster, fleet(cluster) as nodes:
        nodes.add(size, GPU_NODE)
        borrower, owed = (cluster.client(namespace=team) for team in ("borrower", "owed"))
        owed.set_quota("owed", guarantee={"GPU": len(jobs)})

        def from_request_to_placed() -> float:
            borrowed = create_many(borrower, jobs)
            assert all(group.wait(120) for group in borrowed)
            began = time.perf_counter()
            groups = create_many(owed, jobs)
            assert all(group.wait(600) for group in groups)
            took = time.perf_counter() - began
            borrower.remove_placement_groups(borrowed)
            owed.remove_placement_groups(groups)
            return took

        times = [from_request_to_placed() for _ in range(min(form.rounds, 5))]
    yield Row(f"KAI's reclaim of {len(jobs):,} jobs on {size:,} nodes", "s", times, target=5)


def many_teams(form: Form) -> Iterator[Row]:
    """Every team holds a group, and a few of them create batches, with their quotas and without."""
    teams = [f"team-{number}" for number in range(form.pick(20, 1000, 1000))]
    terms = {"guarantee": {"GPU:H100": 2, "CPU": 16}, "limit": {"GPU": 64}}
    quotas = [Quota(namespace=team, **terms) for team in teams]
    with LocalCluster() as cluster, fleet(cluster) as nodes:
        nodes.add(len(teams) // 2, GPU_NODE, {ACCELERATOR_TYPE: "H100"})
        clients = [cluster.client(namespace=team) for team in teams[: form.pick(1, 10, 10)]]
        api = clients[0].api
        for creation in [create_in(api, team, bundles=[{"GPU": 1}]) for team in teams]:
            creation.result()

        def rate() -> float:
            shape = [{"CPU": 1, "GPU": 0.25}], "PACK"
            took = sum(seconds(partial(in_batches, client, shape, BATCH)) for client in clients)
            return len(clients) * BATCH / took

        def rate_with_quotas() -> float:
            api.set_quotas(quotas).result()
            measured = rate()
            api.set_quotas(remove=teams).result()
            return measured

        ours, without = alternate(form.rounds, rate_with_quotas, rate)
    work = f"Batch rate with {len(teams):,} teams that have quotas, beside that with none"
    yield Row(work, "groups/s", ours, without, 0.7)


def measure(form: Form) -> Iterator[Row]:
    for scenario in (many_teams, reclaim, kueue):
        yield from scenario(form)
