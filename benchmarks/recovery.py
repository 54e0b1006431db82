"""How long clients go without service after a leader's kill, and after a restart."""

from collections.abc import Callable, Iterator
from typing import Any

import gcs_client
from benchmarks.fleet import fleet, helper_process
from benchmarks.harness import Form, Row, seconds
from benchmarks.scale import GROUPS_PER_NODE, NODE, populate
from gcs.testing import LocalCluster
from tests.postgres import run_postgres

Fault = Callable[[LocalCluster, gcs_client.Client], float]


def place_one(client: gcs_client.Client) -> None:
    """Service is back when a new group is placed and confirmed, which takes a node as well."""
    assert client.placement_group([{"CPU": 1}]).wait(120)


def failover(cluster: LocalCluster, client: gcs_client.Client) -> float:
    leader = cluster.leader()
    taken = seconds(lambda: (leader.kill(), place_one(client)))
    leader.start()
    return taken


def restart(cluster: LocalCluster, client: gcs_client.Client) -> float:
    return seconds(lambda: (cluster.kill_daemon(), cluster.start_daemon(), place_one(client)))


def leave_groups(address: str, token: str, count: int) -> None:
    client = gcs_client.connect(address, token=token)
    populate(client, count)
    client._session.disconnect()


def times(fault: Fault, groups: int, form: Form, **settings: Any) -> list[float]:
    """The groups' owner has gone, and its lease lasts through the measurement."""
    with LocalCluster(lease_grace=3600, **settings) as cluster, fleet(cluster) as nodes:
        nodes.add(groups // GROUPS_PER_NODE, NODE)
        with helper_process() as owner:
            owner.submit(leave_groups, cluster.address, cluster.token, groups).result()
        client = cluster.client()
        taken = [fault(cluster, client) for _ in range(form.pick(1, 1, 11))]
        assert len(client.list_placement_groups()) == groups + len(taken)
        return taken


def measure(form: Form) -> Iterator[Row]:
    some, many = form.pick(100, 10_000, 10_000), form.pick(100, 100_000, 100_000)
    with run_postgres() as server:
        taken = times(failover, some, form, store=server.new_database(), daemons=3)
    yield Row(f"From a leader's kill to a new placement; {some:,} groups", "s", taken, target=3)
    taken = times(restart, many, form)
    yield Row(f"From a daemon's kill to a new placement; {many:,} groups", "s", taken, target=5)
