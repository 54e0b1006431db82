"""Times every operation through every interface at two sizes, and flags what outgrows its work.

Each cell is the time of a round of calls divided by their number. The clients are threads, tasks or
commands of one process, each with a connection of its own.
"""

import argparse
import asyncio
import itertools
import os
import random
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from google.protobuf import message_factory

import gcs_client
from benchmarks.contention import Teams
from benchmarks.fleet import fleet
from benchmarks.harness import Form, seconds
from benchmarks.operations import OPERATIONS, Subject
from benchmarks.plain import PlainClient
from benchmarks.queueing import create_many
from benchmarks.scale import GROUPS_PER_NODE, NODE, populate
from gcs.testing import LocalCluster
from gcs_common.transport.methods import path_of
from tests.postgres import run_postgres

GROWTH = 10
TOLERANCE = 2
BATCH = 20

Shares = Sequence[Sequence[Subject]]
"""The subjects of each client."""
Timings = Iterator[tuple[str, float]]
"""Each operation, and the milliseconds of one call."""


def for_each_client(call: Callable[[Any, Subject], object], clients: list[Any], shares: Shares):
    def work(client: Any, share: Sequence[Subject]) -> None:
        for subject in share:
            call(client, subject)

    with ThreadPoolExecutor(len(clients)) as threads:
        list(threads.map(work, clients, shares))


def in_order(
    cluster: LocalCluster,
    shares: Shares,
    run: Callable[[str, Shares], object],
    adopt=lambda fetch: None,
) -> Timings:
    """Time a round of each operation. `adopt` has each subject's own client fetch its handle."""
    for name, operation in OPERATIONS.items():
        taken = [share[:1] for share in shares] if operation.lists else shares
        yield name, seconds(partial(run, name, taken)) * 1000 / sum(map(len, taken))
        if operation.fetch:
            with cluster.client() as client:
                for subject in itertools.chain(*shares):
                    subject.id = operation.fetch(client, subject).id
            adopt(operation.fetch)


def through_grpc(cluster: LocalCluster, shares: Shares, cleanup: ExitStack) -> Timings:
    def call(name: str, client: PlainClient, subject: Subject) -> None:
        request = OPERATIONS[name].request(subject)
        path = path_of(request)
        answer = request.DESCRIPTOR.file.message_types_by_name[f"{path.rpartition('/')[2]}Response"]
        parse = message_factory.GetMessageClass(answer).FromString
        send = client.channel.unary_unary(path, type(request).SerializeToString, parse)
        while token := getattr(client.persist(send, request), "next_page_token", ""):
            request.page_token = token

    clients = [PlainClient(cluster.address, cluster.token) for _ in shares]
    for client in clients:
        cleanup.enter_context(client.channel)
        call("list tokens", client, shares[0][0])
    return in_order(
        cluster, shares, lambda name, taken: for_each_client(partial(call, name), clients, taken)
    )


def through_sync(cluster: LocalCluster, shares: Shares, cleanup: ExitStack) -> Timings:
    def keep(fetch: Callable[..., Any], client: gcs_client.Client, subject: Subject) -> None:
        subject.handle = fetch(client, subject)

    clients = [cleanup.enter_context(cluster.client()) for _ in shares]
    return in_order(
        cluster,
        shares,
        lambda name, taken: for_each_client(OPERATIONS[name].python, clients, taken),
        lambda fetch: for_each_client(partial(keep, fetch), clients, shares),
    )


def through_asyncio(cluster: LocalCluster, shares: Shares, cleanup: ExitStack) -> Timings:
    async def keep(fetch: Callable[..., Any], client: Any, subject: Subject) -> None:
        subject.handle = await fetch(client, subject)

    async def together(call: Callable[[Any, Subject], Any], taken: Shares) -> None:
        async def work(client: Any, share: Sequence[Subject]) -> None:
            for subject in share:
                await call(client, subject)

        await asyncio.gather(*map(work, clients, taken))

    runner = cleanup.enter_context(asyncio.Runner())
    clients = [gcs_client.aio.connect(cluster.address, token=cluster.token) for _ in shares]
    for client in clients:
        runner.run(client.__aenter__())
        cleanup.callback(runner.run, client.close())
    return in_order(
        cluster,
        shares,
        lambda name, taken: runner.run(together(OPERATIONS[name].python, taken)),
        lambda fetch: runner.run(together(partial(keep, fetch), shares)),
    )


def through_batches(cluster: LocalCluster, shares: Shares, cleanup: ExitStack) -> Timings:
    def create(client: gcs_client.Client, subject: Subject) -> None:
        subject.handle = client.placement_groups([{**subject.spec, "name": ""}] * BATCH)

    def remove(client: gcs_client.Client, subject: Subject) -> None:
        client.remove_placement_groups(subject.handle)

    clients = [cleanup.enter_context(cluster.client()) for _ in shares]
    for name, call in ((f"create {BATCH}", create), (f"remove {BATCH}", remove)):
        taken = seconds(partial(for_each_client, call, clients, shares))
        yield name, taken * 1000 / sum(map(len, shares))


def through_commands(cluster: LocalCluster, shares: Shares, cleanup: ExitStack) -> Timings:
    def call(name: str, env: dict[str, str], subject: Subject) -> None:
        command = [sys.executable, "-m", "gcs", *OPERATIONS[name].command.format(subject).split()]
        done = subprocess.run(command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
        assert done.returncode == 0, done.stderr.decode()

    envs = [os.environ | cluster.env] * len(shares)
    return in_order(
        cluster,
        [share[:1] for share in shares],
        lambda name, taken: for_each_client(partial(call, name), envs, taken),
    )


INTERFACES = {
    "gRPC": through_grpc,
    "sync": through_sync,
    "asyncio": through_asyncio,
    "batch": through_batches,
    "CLI": through_commands,
}


@contextmanager
def stores() -> Iterator[dict[str, Callable[[], dict[str, str]]]]:
    with run_postgres() as server:
        yield {"SQLite": dict, "PostgreSQL": lambda: {"store": server.new_database()}}


def at_size(
    nodes: int, settings: dict[str, str], cells: Sequence[tuple[str, int]], calls: int, seed: int
) -> dict[tuple[str, int, str], float]:
    """The time of each operation, by interface and number of clients."""
    rng, timings = random.Random(seed), {}
    with LocalCluster(**settings) as cluster, fleet(cluster) as simulated:
        simulated.add(nodes, NODE)
        owner = cluster.client()
        populate(owner, nodes * GROUPS_PER_NODE, seed)
        create_many(owner, [{"bundles": [{"GPU": rng.randint(9, 99)}]} for _ in range(nodes)])
        Teams(cluster, nodes, rng)
        spare = cluster.add_node({"spare": 1}, simulated=True).id
        for interface, clients in cells:
            shares = [
                [
                    Subject(f"g{rng.getrandbits(64):x}", rng.randint(1, 20) / 100, spare)
                    for _ in range(max(calls // clients, 1))
                ]
                for _ in range(clients)
            ]
            with ExitStack() as cleanup:
                for name, taken in INTERFACES[interface](cluster, shares, cleanup):
                    timings[interface, clients, name] = taken
    return timings


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("--form", type=Form, choices=list(Form), default=Form.QUICK)
    parser.add_argument("--seed", type=int, default=random.getrandbits(32))
    arguments = parser.parse_args()
    form: Form = arguments.form
    usual, calls, many = form.pick((2, 2, 2), (100, 128, 64), (1000, 256, 64))
    cells = [*itertools.product(list(INTERFACES)[:-1], (1, many))]
    cells += form.pick([], [("CLI", 1)], [("CLI", 1), ("CLI", many)])
    print(f"Seed {arguments.seed}; milliseconds a call.\n")
    print(f"| Store | Interface | Clients | Operation | {usual:,} nodes | {usual * GROWTH:,} | |")
    print("|---|---|---|---|---|---|---|")
    with stores() as kinds:
        for store, settings in kinds.items():
            small, large = (
                at_size(nodes, settings(), cells, calls, arguments.seed)
                for nodes in (usual, usual * GROWTH)
            )
            for key, before in small.items():
                work = GROWTH if key[2] in OPERATIONS and OPERATIONS[key[2]].lists else 1
                flag = "outgrows its work" * (large[key] > TOLERANCE * work * before)
                row = (store, *map(str, key), f"{before:.2f}", f"{large[key]:.2f}", flag)
                print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
