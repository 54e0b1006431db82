"""The life of a group beside Ray: create, wait and remove, on four real nodes each."""

import asyncio
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import gcs_client
from benchmarks.floor import Stream, bare_cluster
from benchmarks.harness import Form, Row, alternate, percentile, seconds
from benchmarks.plain import PlainClient
from benchmarks.ray_cluster import ray_cluster
from gcs.testing import LocalCluster

NODES = 4
NODE = {"CPU": 1, "slot": 1000}
SHAPES = {
    "1 bundle": ([{"slot": 1}], "PACK"),
    "4 bundles on 4 nodes": ([{"slot": 1}] * NODES, "STRICT_SPREAD"),
}
SINGLE_TARGETS = dict(zip(SHAPES, (1.5, 2.5), strict=True))
GAPS = {"back to back": 0, "5 ms apart": 0.005}

Shape = tuple[list[dict[str, int]], str]


def one_call_each(api: Any, shape: Shape, count: int) -> None:
    """`api` is a client, or `ray.util`, which has the same names."""
    groups = [api.placement_group(*shape) for _ in range(count)]
    assert all(group.wait(60) for group in groups)
    for group in groups:
        api.remove_placement_group(group)


def in_batches(client: gcs_client.Client, shape: Shape, count: int) -> None:
    groups = client.placement_groups([{"bundles": shape[0], "strategy": shape[1]}] * count)
    assert all(group.wait(60) for group in groups)
    client.remove_placement_groups(groups)


async def concurrently(client: gcs_client.aio.Client, shape: Shape, count: int) -> None:
    groups = await asyncio.gather(*(client.placement_group(*shape) for _ in range(count)))
    assert all(await asyncio.gather(*(group.wait(60) for group in groups)))
    await asyncio.gather(*map(client.remove_placement_group, groups))


def times_to_ready(api: Any, shape: Shape, count: int, gap: float = 0) -> list[float]:
    """Milliseconds from asking for a group to knowing that it is placed, one group at a time."""
    groups = []

    def create() -> None:
        groups.append(api.placement_group(*shape))
        assert groups[-1].wait(60)

    times = []
    for _ in range(count):
        times.append(seconds(create) * 1000)
        api.remove_placement_group(groups.pop())
        if gap:
            time.sleep(gap)
    return times


def bare_cycle(bare: Stream, count: int) -> None:
    """A creation and a removal for each group. What nodes are told is left out."""
    for _ in range(2 * count):
        bare.call()


def bare_times_to_ready(bare: Stream, shape: Shape, count: int, gap: float) -> list[float]:
    times = []
    for _ in range(count):
        times.append(seconds(partial(bare.call, nodes=len(shape[0]))) * 1000)
        bare.call()
        if gap:
            time.sleep(gap)
    return times


def latency_rows(work: str, samples: Sequence[Sequence[list[float]]]) -> Iterator[Row]:
    """`samples` has each round's times: ours, Ray's and the floor's."""
    for label, of, target in (
        ("median", statistics.median, 1.3),
        ("99th percentile", partial(percentile, percent=99), 1),
    ):
        ours, peer, floor = ([of(times) for times in rounds] for rounds in samples)
        yield Row(f"{work}; {label}", "ms", ours, peer, target)
        yield Row(f"{work}; floor of the {label}", "ms", floor, peer)


def measure(form: Form) -> Iterator[Row]:
    count, cycles = form.pick(5, 100, 100), form.pick(1, 2, 5)

    def rate(cycle: Callable[[], object]) -> Callable[[], float]:
        return lambda: count * cycles / sum(seconds(cycle) for _ in range(cycles))

    with (
        ray_cluster([NODE] * NODES),
        LocalCluster() as cluster,
        bare_cluster(NODES) as bare,
        asyncio.Runner() as runner,
    ):
        import ray.util

        cluster.add_nodes(NODES, NODE)
        client, plain = cluster.client(), PlainClient(cluster.address, cluster.token)
        waiting = gcs_client.aio.connect(cluster.address, token=cluster.token)
        for name, shape in SHAPES.items():
            theirs, single, batch, concurrent, raw, floor = alternate(
                form.rounds,
                rate(partial(one_call_each, ray.util, shape, count)),
                rate(partial(one_call_each, client, shape, count)),
                rate(partial(in_batches, client, shape, count)),
                rate(lambda shape=shape: runner.run(concurrently(waiting, shape, count))),
                rate(partial(one_call_each, plain, shape, count)),
                rate(partial(bare_cycle, bare, count)),
            )
            work = f"Create, wait, remove; {name}"
            yield Row(f"{work}; one call each", "groups/s", single, theirs, SINGLE_TARGETS[name])
            yield Row(f"{work}; batch", "groups/s", batch, theirs, 10)
            yield Row(f"{work}; asyncio", "groups/s", concurrent, theirs, 10)
            yield Row(f"{work}; plain gRPC", "groups/s", raw, theirs)
            yield Row(f"{work}; floor of one call each", "groups/s", floor, theirs)

            for pattern, gap in GAPS.items():
                samples = alternate(
                    form.rounds,
                    partial(times_to_ready, client, shape, count * cycles, gap),
                    partial(times_to_ready, ray.util, shape, count * cycles, gap),
                    partial(bare_times_to_ready, bare, shape, count * cycles, gap),
                )
                yield from latency_rows(f"Create to ready; {name}; {pattern}", samples)
        runner.run(waiting.close())
