"""Tasks beside Ray's, on one real node each: in a standing group, and a new group's first."""

import os
import statistics
import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks.harness import Form, Row, alternate, seconds
from benchmarks.ray_cluster import ray_cluster
from gcs.testing import LocalCluster
from gcs_client import Client

BUNDLE = {"CPU": 2}
NODE = {"CPU": 4}
SHARE = 0.01
"""A new bundle's CPU. On a node that one group fills, Ray takes a second to place the next."""
PAUSE = 0.3
ITEMS = 200


class Engine(NamedTuple):
    submit: Callable[..., Any]
    gather: Callable[[list[Any]], list[int]]


def throughput(engine: Engine, count: int) -> float:
    def work() -> None:
        assert engine.gather([engine.submit() for _ in range(count)]) == [0] * count

    return count / seconds(work)


def round_trip(engine: Engine, count: int, *data: bytes) -> float:
    """The median milliseconds of a task, one at a time."""

    def work() -> None:
        assert engine.gather([engine.submit(*data)]) == [sum(map(len, data))]

    return statistics.median(seconds(work) for _ in range(count)) * 1000


def our_map(pool: Any, data: Any, count: int) -> None:
    assert list(pool.map(lambda at: data[at], range(count))) == list(data[:count])


def their_map(pick: Any, data: Any, count: int) -> None:
    import ray

    shared = ray.put(data)
    assert ray.get([pick.remote(shared, at) for at in range(count)]) == list(data[:count])


def peak_megabytes(work: Callable[[], object]) -> float:
    """The most that Python has allocated for some work at any moment."""
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


def our_first_results(client: Client, bundles: int) -> float:
    """Seconds from a group's request to a result from each bundle. It is then removed."""
    began = time.perf_counter()
    group = client.placement_group([{"CPU": SHARE}] * bundles)
    tasks = [group.executor(bundle_index=index).submit(lambda: 0) for index in range(bundles)]
    assert [task.result() for task in tasks] == [0] * bundles
    took = time.perf_counter() - began
    client.remove_placement_group(group)
    return took


def their_first_results(nothing: Any, bundles: int) -> float:
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    began = time.perf_counter()
    group = ray.util.placement_group([{"CPU": SHARE}] * bundles)
    places = (PlacementGroupSchedulingStrategy(group, index) for index in range(bundles))
    tasks = [nothing.options(scheduling_strategy=place).remote() for place in places]
    assert ray.get(tasks) == [0] * bundles
    took = time.perf_counter() - began
    ray.util.remove_placement_group(group)
    return took


def paced(first_results: Callable[[], float], count: int) -> float:
    """The median milliseconds, with a pause before each group."""

    def once() -> float:
        time.sleep(PAUSE)
        return first_results()

    return statistics.median(once() for _ in range(count)) * 1000


def back_to_back(first_results: Callable[[], float], count: int) -> float:
    return count / seconds(lambda: [first_results() for _ in range(count)])


def measure(form: Form) -> Iterator[Row]:
    yield from in_one_group(form)
    yield from in_new_groups(form)


def in_new_groups(form: Form) -> Iterator[Row]:
    # One node is Ray's best case. With several, its tasks often wait 0.1 s for news of the bundles.
    with ray_cluster([NODE]), LocalCluster() as cluster:
        import ray

        nothing = ray.remote(num_cpus=SHARE)(lambda: 0)
        cluster.add_node(NODE)
        client = cluster.client()
        engines = partial(our_first_results, client), partial(their_first_results, nothing)
        for pattern, name, unit, count, target in (
            (paced, f"{PAUSE} s apart", "ms", form.pick(1, 5, 11), 2),
            (back_to_back, "back to back", "groups/s", form.pick(2, 30, 50), 1),
        ):
            for bundles, size in ((1, "1 bundle"), (4, "4 bundles")):
                each = (partial(pattern, partial(engine, bundles), count) for engine in engines)
                work = f"A new group of {size} to its first results, {name}"
                yield Row(work, unit, *alternate(form.rounds, *each), target=target)


def in_one_group(form: Form) -> Iterator[Row]:
    # A local function is pickled by value, as one in a user's script is.
    def size(data: bytes = b"") -> int:
        return len(data)

    with ray_cluster([BUNDLE]), LocalCluster() as cluster:
        import ray
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        strategy = PlacementGroupSchedulingStrategy(ray.util.placement_group([BUNDLE]))
        peer = Engine(ray.remote(size).options(scheduling_strategy=strategy).remote, ray.get)
        cluster.add_node(BUNDLE)
        with cluster.client().placement_group([BUNDLE]).executor() as pool:
            ours = Engine(partial(pool.submit, size), lambda tasks: [t.result() for t in tasks])

            def both(measurement: Callable[..., float], *arguments: Any) -> list[list[float]]:
                each = (partial(measurement, engine, *arguments) for engine in (ours, peer))
                return alternate(form.rounds, *each)

            many, few = form.pick(20, 5000, 10_000), form.pick(5, 300, 1000)
            yield Row("Empty tasks in a group", "tasks/s", *both(throughput, many), target=4)
            yield Row("An empty task's round trip", "ms", *both(round_trip, few), target=2)
            for megabytes, count in ((1, few // 5), (100, form.pick(1, 3, 5))):
                data = os.urandom(megabytes * 10**6)
                figures = both(round_trip, count, data)
                yield Row(f"A task with an argument of {megabytes} MB", "ms", *figures)

            count = form.pick(10, ITEMS, ITEMS)
            pick = ray.remote(lambda data, at: data[at]).options(scheduling_strategy=strategy)
            array = np.frombuffer(os.urandom(10**7), np.uint8).copy()
            for kind, data in (("bytes", array.tobytes()), ("an array", array)):
                maps = (partial(our_map, pool, data, count), partial(their_map, pick, data, count))
                figures = alternate(form.rounds, *(partial(seconds, each) for each in maps))
                work = f"A map over {count} items, of a closure with 10 MB as {kind}"
                yield Row(work, "s", *figures, target=1)
            for items in (count, 10 * count):
                peak = peak_megabytes(partial(our_map, pool, array, items))
                yield Row(f"The client's memory for such a map over {items:,} items", "MB", [peak])
