"""The loop, a round at a time on a clock of the test's own, with a provider that misbehaves."""

import json
from collections import Counter

import pytest

from gcs.agent.link.link import Link, NoWork, enroll, new_node_id
from gcs.autoscaler.config import load
from gcs.autoscaler.controller import Autoscaler
from gcs.autoscaler.providers import Instance, OutOfStock, Provider, State
from gcs_common.transport.connection import Connection
from gcs_protos.v1.node_pb2 import NodeSpec
from tests.autoscaler.test_cases import kind, on


class Cloud(Provider):
    """Its machines register, and go, only when the test says so."""

    def __init__(self, client):
        super().__init__(None, "test")
        self.machines, self.launches, self.nodes = {}, {}, {}
        self.stock, self.faults, self.before_listing = {}, [], lambda: None
        connection = Connection(client.api.target)
        self.link = Link(connection, enroll(connection).result(), NoWork())

    def instances(self):
        self.before_listing()
        return list(self.machines.values())

    def launch(self, launch, count):
        if self.faults:
            raise self.faults.pop()
        for _ in range(count):
            held = sum(m.node_type == launch.node_type for m in self.machines.values())
            if held >= self.stock.get(launch.node_type, 100):
                raise OutOfStock("none\nleft")
            instance_id = self.new_id()
            self.machines[instance_id] = Instance(instance_id, launch.node_type)
            self.launches[instance_id] = launch

    def terminate(self, instance_id):
        self.machines[instance_id] = self.machines[instance_id]._replace(state=State.STOPPING)

    def ids(self, state=State.UP):
        return [machine.id for machine in self.machines.values() if machine.state is state]

    def up(self):
        return Counter(self.machines[instance_id].node_type for instance_id in self.ids())

    def boot(self, ids=None):
        for id_ in ids or set(self.ids()) - self.nodes.keys():
            launch, self.nodes[id_] = self.launches[id_], new_node_id()
            spec = NodeSpec(resources=launch.resources, labels=launch.labels, instance_id=id_)
            spec.node_id = self.nodes[id_]
            self.link.add_nodes([spec]).result()

    def finish_stopping(self):
        for instance_id in self.ids(State.STOPPING):
            del self.machines[instance_id]
            if instance_id in self.nodes:
                self.link.retire_nodes([self.nodes[instance_id]]).result()


@pytest.fixture
def cloud(client):
    cloud = Cloud(client)
    yield cloud
    cloud.link.close()


@pytest.fixture
def scaler(client, cloud, tmp_path):
    """Makes an autoscaler, and returns a function that runs some rounds at a given time."""

    def make(node_types, **config):
        (tmp_path / "config.json").write_text(json.dumps({"node_types": node_types, **config}))
        autoscaler = Autoscaler(load(tmp_path / "config.json"), client, cloud)

        def run(now, rounds=3):
            for number in range(rounds):
                autoscaler.poll()
                autoscaler.step("token", now + number / 1000)

        return run

    return make


def test_part_of_a_launch_is_given_back_before_the_next_option_is_bought(client, cloud, scaler):
    cloud.stock["a"] = 2
    group = client.placement_group(**on("a", 3), fallback_options=[on("b", 2)])
    run = scaler(kind("a") | kind("b"))
    run(0)
    assert (len(cloud.ids(State.STOPPING)), cloud.up()) == (2, {})
    assert "cannot get it: a is out of stock (none left)" in str(group.explain())
    cloud.finish_stopping()
    run(1)
    assert cloud.up() == {"b": 2}
    run(500)
    assert cloud.up() == {"b": 2}
    cloud.boot()
    assert group.ready().result(30).option_index == 1


def test_a_smaller_gang_gets_what_was_in_stock(client, cloud, scaler):
    cloud.stock["a"] = 2
    client.placement_groups([on("a", 3), on("a", 1)])
    scaler(kind("a"))(0)
    assert cloud.up() == {"a": 1}


def test_an_order_that_fails_later_takes_its_registered_nodes_with_it(client, cloud, scaler):
    client.placement_group(**on("a", 2), fallback_options=[on("b")])
    run = scaler(kind("a") | kind("b"))
    run(0)
    first, second = cloud.ids()
    cloud.boot([first])
    cloud.machines[second] = cloud.machines[second]._replace(state=State.OUT_OF_STOCK)
    run(1)
    assert client.nodes()[0].HasField("drain_deadline")
    cloud.finish_stopping()
    run(2)
    assert cloud.up() == {"b": 1}


def test_a_node_that_never_registers_is_replaced_once_and_then_its_type_is_left(
    client, cloud, scaler
):
    group = client.placement_group(**on("a"), fallback_options=[on("b")])
    run = scaler(kind("a", most=1) | kind("b"), boot_timeout=100)
    run(0)
    run(99)
    assert not cloud.ids(State.STOPPING)
    run(101)
    assert (len(cloud.ids(State.STOPPING)), cloud.up()) == (1, {}), "max counts what is leaving"
    cloud.finish_stopping()
    run(102)
    assert cloud.up() == {"a": 1}
    run(203)
    cloud.finish_stopping()
    run(204)
    assert cloud.up() == {"b": 1}
    assert "a keeps failing: a machine did not register in 100 s" in str(group.explain())


def test_machines_that_end_at_once_are_not_launched_for_ever(client, cloud, scaler):
    client.placement_group(**on("a"))
    cloud.before_listing = cloud.machines.clear
    scaler(kind("a"))(0, rounds=10)
    assert len(cloud.launches) == 2


def test_one_error_of_the_provider_costs_no_option(client, cloud, scaler):
    client.placement_group(**on("a"), fallback_options=[on("b")])
    run = scaler(kind("a") | kind("b"))
    cloud.before_listing = lambda: 1 / 0
    run(0)
    assert not cloud.launches
    cloud.before_listing, cloud.faults = lambda: None, [RuntimeError("try again")]
    run(1)
    assert cloud.up() == {"a": 1}


def test_a_node_that_is_placed_on_after_the_poll_is_not_terminated(client, cloud, scaler):
    first = client.placement_group(**on("a"))
    run = scaler(kind("a"), idle_timeout=0)
    run(0)
    cloud.boot()
    client.remove_placement_group(first)
    late = []
    cloud.before_listing = lambda: late.append(client.placement_group(**on("a")))
    run(1, rounds=1)
    assert late[0].wait()
    assert cloud.up() == {"a": 1}
    assert not client.nodes()[0].HasField("drain_deadline")


def test_a_new_run_finishes_what_the_last_left_and_keeps_to_a_new_config(
    gcs_cluster, client, cloud, scaler
):
    gcs_cluster.add_node({"CPU": 1}, simulated=True)
    scaler(kind("a", min=5) | kind("gone", min=1))(0)
    cloud.boot()
    drained, dead, *_ = cloud.ids()
    client.drain_node(cloud.nodes[drained], only_if_idle=True)
    cloud.link.retire_nodes([cloud.nodes.pop(dead)]).result()
    scaler(kind("a", most=2))(0)
    assert cloud.up() == {"a": 2}
    assert {drained, dead} < set(cloud.ids(State.STOPPING))
    scaler(kind("a", min=1), idle_timeout=0)(0)
    assert cloud.up() == {"a": 1}
    assert not client.nodes()[0].HasField("drain_deadline"), "it is not this autoscaler's"
