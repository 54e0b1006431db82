"""Long queues beside Ray: handing on freed capacity, and showing demand to an autoscaler."""

import statistics
from collections import deque
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import gcs_client
from benchmarks.fleet import helper_process
from benchmarks.harness import Form, Row, alternate, seconds
from benchmarks.ray_cluster import ray_cluster
from gcs.testing import LocalCluster

NODE = {"CPU": 1, "slot": 1, "memory": 1 << 30}
SLOT = {"slot": 1}
GANG = {"bundles": [{"GPU": 1}] * 2}
BATCH = 5_000


def create_many(client: gcs_client.Client, specs: list[dict[str, Any]]) -> list[Any]:
    batches = (specs[start : start + BATCH] for start in range(0, len(specs), BATCH))
    return [group for batch in batches for group in client.placement_groups(batch)]


def line_up(client: gcs_client.Client, count: int, distinct: bool = False) -> deque[Any]:
    """One group that holds the only slot, and `count` that wait for it."""
    bundles = ({**SLOT, "memory": 1 + n * distinct} for n in range(count + 1))
    queue = deque(create_many(client, [{"bundles": [bundle]} for bundle in bundles]))
    assert queue[0].wait()
    return queue


def our_handover(client: gcs_client.Client, queue: deque[Any], times: int) -> float:
    def hand_over() -> None:
        client.remove_placement_group(queue.popleft())
        assert queue[0].wait()

    return statistics.median(seconds(hand_over) * 1000 for _ in range(times))


class RayQueue:
    """Ray serves its queue in no particular order, so it must be asked who has the slot."""

    def __init__(self, count: int) -> None:
        import ray

        self._util = ray.util
        self._holder = ray.util.placement_group([SLOT])
        assert self._holder.wait(60)
        groups = [ray.util.placement_group([SLOT]) for _ in range(count)]
        self._waiting = {group.id.hex(): group for group in groups}

    def handover(self) -> float:
        """Milliseconds until the slot is in use again; the search for its holder is not timed."""
        from ray._private.state import available_resources

        def hand_over() -> None:
            self._util.remove_placement_group(self._holder)
            while not (held := self._holders(available_resources())):
                pass
            self._holder = self._waiting.pop(held[0])

        return seconds(hand_over) * 1000

    def _holders(self, resources: dict[str, float]) -> list[str]:
        ids = (name.rpartition("_")[2] for name in resources if name.startswith("slot_group_"))
        return [group_id for group_id in ids if group_id in self._waiting]


def handovers(form: Form) -> Iterator[Row]:
    usual, times = form.pick(50, 10_000, 10_000), form.pick(3, 20, 20)
    with ray_cluster([NODE]), LocalCluster() as cluster:
        cluster.add_node(NODE)
        client = cluster.client()
        mine = partial(our_handover, client, line_up(client, usual), times)
        ours, theirs = alternate(form.rounds, mine, RayQueue(usual).handover)
    yield Row(f"Capacity freed to next group ready; {usual:,} waiting", "ms", ours, theirs, 100)
    for distinct in (False, True):
        with LocalCluster() as cluster:
            cluster.add_node(NODE)
            client = cluster.client()
            queue = line_up(client, 10 * usual, distinct)
            (long,) = alternate(form.rounds, partial(our_handover, client, queue, times))
        work = f"The same; {10 * usual:,} waiting" + ", all of different shapes" * distinct
        yield Row(work, "ms", long, target=round(2 * statistics.median(ours), 2))


@cache
def _client(address: str, token: str) -> gcs_client.Client:
    return gcs_client.connect(address, token=token)


def leave_waiting(address: str, token: str, count: int) -> None:
    create_many(_client(address, token), [GANG] * count)


def our_poll(address: str, token: str, count: int) -> float:
    client, found = _client(address, token), []
    # A change between polls, so that no cached answer is timed.
    client.remove_placement_group(client.placement_group(**GANG))
    took = seconds(lambda: found.append(len(client.pending_resource_requests())))
    assert found == [count]
    return took * 1000


def their_poll(count: int) -> float:
    import ray
    from ray.autoscaler.v2.sdk import get_cluster_resource_state

    def poll() -> None:
        found.append(len(get_cluster_resource_state(peer).pending_gang_resource_requests))

    peer, found = ray._private.worker.global_worker.gcs_client, []
    took = seconds(poll)
    return took * 1000 if found == [count] else their_poll(count)


def polls(form: Form) -> Iterator[Row]:
    """As an autoscaler does, ours polls from a process that holds neither the groups nor Ray."""
    usual = form.pick(10, 1_000, 1_000)
    with (
        ray_cluster([NODE]),
        LocalCluster() as cluster,
        helper_process() as owner,
        helper_process() as poller,
    ):
        import ray

        def poll(count: int) -> float:
            return poller.submit(our_poll, cluster.address, cluster.token, count).result()

        ask = partial(owner.submit, leave_waiting, cluster.address, cluster.token)
        ask(usual).result()
        for _ in range(usual):
            ray.util.placement_group(**GANG)
        ours, theirs = alternate(2 * form.rounds, partial(poll, usual), partial(their_poll, usual))
        yield Row(f"Polling {usual:,} pending gangs", "ms", ours, theirs, 2)
        ask(99 * usual).result()
        (long,) = alternate(form.rounds, partial(poll, 100 * usual))
        target = round(100 * statistics.median(ours))
        yield Row(f"Polling {100 * usual:,} pending gangs", "ms", long, target=target)


def measure(form: Form) -> Iterator[Row]:
    yield from handovers(form)
    yield from polls(form)
