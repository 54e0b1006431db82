"""A large cluster: what its size costs, and what a heavy request costs everyone else."""

import gc
import random
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import psutil

import gcs_client
from benchmarks.fleet import fleet, helper_process
from benchmarks.groups import in_batches
from benchmarks.harness import Form, Row, alternate, percentile, seconds
from benchmarks.queueing import create_many
from gcs.testing import LocalCluster
from gcs_common.model.specs import build_spec

NODE = {"CPU": 64, "GPU": 8, "memory": 512 << 30}
GROUPS_PER_NODE = 10
BATCH = 100
PROBE_INTERVAL = 0.01


def populate(client: gcs_client.Client, count: int, seed: int = 0) -> None:
    """Groups of mixed shapes, which take about half of the cluster."""
    choose = random.Random(seed + count).choice
    bundles = (
        {
            "CPU": choose([1, 2, 4]),
            "GPU": choose([0, 0, 0.5, 1]),
            "memory": choose([4, 8, 16]) << 30,
        }
        for _ in range(count)
    )
    groups = create_many(client, [{"bundles": [b]} for b in bundles])
    assert all(group.wait(120) for group in groups)


def batch_rates(client: gcs_client.Client, form: Form) -> list[float]:
    cycle = partial(in_batches, client, ([{"CPU": 1, "GPU": 0.25}], "PACK"), BATCH)
    return alternate(form.rounds, lambda: 5 * BATCH / sum(seconds(cycle) for _ in range(5)))[0]


def bystander_latency(
    client: gcs_client.Client, disturb: Callable[[], object], percent: int = 99
) -> float:
    """A percentile, in ms, of small creations that are sent on time, come what may."""
    # A full collection of this process's handles would be taken for a stall of the daemon.
    gc.freeze()
    session, spec = client._session, build_spec({"bundles": [{"CPU": 1}]})
    latencies: list[float] = []

    def finish(due: float, creation: Future[Any]) -> None:
        latencies.append((time.perf_counter() - due) * 1000)
        session.abandon(creation)

    with ThreadPoolExecutor(1) as background:
        disturbance, creations = background.submit(disturb), []
        due = time.perf_counter()
        while not disturbance.done():
            creations.append(session.create([spec]))
            creations[-1].add_done_callback(partial(finish, due))
            due += PROBE_INTERVAL
            time.sleep(max(0, due - time.perf_counter()))
        disturbance.result()
    client.remove_placement_group(client.placement_group([{"CPU": 1}]))
    return percentile(latencies or [0], percent)


def ask(address: str, token: str, spec: dict[str, Any]) -> None:
    """Create a group, wait for it if it was placed, and remove it."""
    with gcs_client.connect(address, token=token) as client:
        group = client.placement_group(**spec)
        assert group.active_option_index is None or group.wait(120)


def create_batch(address: str, token: str, count: int) -> None:
    """Create many groups in one call. They are removed when their client closes."""
    with gcs_client.connect(address, token=token) as client:
        assert len(client.placement_groups([{"bundles": [{"CPU": 0.25}]}] * count)) == count


def heavy_requests(nodes: int) -> dict[str, dict[str, Any]]:
    rng = random.Random(nodes)
    ladder = [{"bundles": [{"GPU": 8, "CPU": 65 + n}] * 16} for n in range(126)]
    # More than the nodes of one rack can hold, though not by their sums.
    tight = [{"CPU": round(rng.uniform(22, 31), 2)} for _ in range(nodes // 8)]
    return {
        f"one group of {nodes:,} bundles": {"bundles": [{"CPU": 1}] * nodes, "strategy": "SPREAD"},
        "the same with GPU shares": {
            "bundles": [{"CPU": 1, "GPU": 0.25}] * nodes,
            "strategy": "SPREAD",
        },
        "one group of 128 options": {
            "bundles": [{"GPU": 16}],
            "fallback_options": [*ladder, {"bundles": [{"CPU": 1}] * 16}],
        },
        "a hard packing search": {"bundles": tight, "topology_strategy": {"rack": "STRICT_PACK"}},
    }


def until_repaired(client: gcs_client.Client) -> None:
    while client.api.list_demand().result():
        time.sleep(0.2)


def measure(form: Form) -> Iterator[Row]:
    sizes = form.pick([10, 40], [10, 10_000], [10, 100, 1_000, 10_000])
    with LocalCluster() as cluster, fleet(cluster) as nodes, helper_process() as other:
        client, daemon = cluster.client(), psutil.Process(cluster.daemon_pid)
        present, target = 0, None
        for size in sizes:
            nodes.add(size - present, NODE)
            populate(client, (size - present) * GROUPS_PER_NODE)
            present, rates = size, batch_rates(client, form)
            held = f"{size:,} nodes holding {size * GROUPS_PER_NODE:,} groups"
            yield Row(f"Batch rate; {held}", "groups/s", rates, target=target)
            target = target or round(statistics.median(rates) / 2)
        yield Row(f"Daemon's memory; {held}", "MB", [daemon.memory_info().rss / 1e6], target=1000)
        idle = daemon.cpu_percent(form.pick(0.2, 3, 15))
        yield Row(f"Daemon's CPU when idle; {held}", "% of a core", [idle], target=15)

        bystander = cluster.client(namespace="bystander")
        other.submit(ask, cluster.address, cluster.token, {"bundles": [{"CPU": 1}]}).result()
        for name, spec in heavy_requests(present).items():
            submit = partial(other.submit, ask, cluster.address, cluster.token, spec)
            probe = partial(bystander_latency, bystander, lambda submit=submit: submit().result())
            latencies = [probe() for _ in range(form.rounds)]
            yield Row(f"Others' 99th percentile during {name}", "ms", latencies, target=100)
        count = form.pick(1_100, 20_000, 100_000)
        submit = partial(other.submit, create_batch, cluster.address, cluster.token, count)
        longest = bystander_latency(bystander, lambda: submit().result(), percent=100)
        yield Row(f"Others' longest wait during a batch of {count:,}", "ms", [longest], target=500)
        dying = present // 10
        latency = bystander_latency(bystander, lambda: (nodes.kill(dying), until_repaired(client)))
        yield Row(f"Others' 99th percentile while {dying:,} nodes die", "ms", [latency], target=100)
        assert sum(node.alive for node in client.nodes()) == present - dying
        latency = bystander_latency(bystander, client.close)
        work = f"Others' 99th percentile while a lease of {present * GROUPS_PER_NODE:,} groups ends"
        yield Row(work, "ms", [latency], target=100)
