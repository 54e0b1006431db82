"""Nodes that go on while their agent is away, and agents that return under the same id."""

from contextlib import ExitStack, closing

import pytest

from gcs.agent.link.link import Link, enroll
from gcs.listing.nodes import state_of
from gcs.testing import LocalCluster
from gcs_client import AlreadyExists
from gcs_common.transport.connection import Connection
from gcs_common.transport.target import Target
from gcs_protos.v1.node_pb2 import NodeSpec
from tests.integration.test_liveness import outlast


class Holder:
    def hold(self, holding):
        pass


@pytest.fixture
def cluster():
    with LocalCluster(node_timeout=1) as cluster:
        yield cluster


@pytest.fixture
def start_agent(cluster):
    """Starts another process of one agent, with some nodes."""
    target = Target.discover(cluster.address, cluster.token)
    with closing(Connection(target)) as connection:
        identity = enroll(connection).result(60)

    def start(*node_ids, **fields):
        nodes = [
            NodeSpec(node_id=node_id, resources={"CPU": 2}, outlives_agent=True, **fields)
            for node_id in node_ids
        ]
        link = Link(Connection(target), identity, Holder(), nodes=nodes)
        return links.enter_context(closing(link))

    with ExitStack() as links:
        yield start


def test_a_node_takes_nothing_and_loses_nothing_while_its_agent_is_away(cluster, start_agent):
    client, first = cluster.client(), start_agent("a")
    held = client.placement_group([{"CPU": 1}])
    placement = held.ready().result(60)
    first.close()
    outlast(cluster, 2)
    waiting = client.placement_group([{"CPU": 1}])
    assert (held.placement(), waiting.active_option_index) == (placement, None)
    assert state_of(client.nodes()[0]) == "unreachable"

    start_agent("a")
    assert waiting.wait(60) and held.placement() == placement
    assert state_of(client.nodes()[0]) == "alive"


def test_one_process_at_a_time_stands_for_an_agent(cluster, start_agent):
    start_agent("a").attached.result(60)
    assert isinstance(start_agent("b").displaced.result(60), AlreadyExists)
    assert [(node.node_id, node.alive) for node in cluster.client().nodes()] == [("a", True)]


def test_a_retired_node_returns_under_its_own_id(cluster, start_agent):
    link = start_agent("a")
    link.attached.result(60)
    spec = link.specs["a"]
    link.retire_nodes(["a"]).result(60)
    link.add_nodes([spec]).result(60)
    cluster.kill_daemon()
    cluster.start_daemon()
    assert [(node.node_id, node.alive) for node in cluster.client().nodes()] == [("a", True)]


def test_withheld_capacity_follows_the_agents_word(cluster, start_agent):
    client, link = cluster.client(), start_agent("a", resources_withheld={"CPU": 1.5})
    link.attached.result(60)
    cluster.kill_daemon()
    cluster.start_daemon()
    assert client.placement_group([{"CPU": 0.5}]).wait(60)
    group = client.placement_group([{"CPU": 1}])
    assert group.active_option_index is None
    link.add_nodes([NodeSpec(node_id="a", resources={"CPU": 2}, outlives_agent=True)])
    assert group.wait(60)
