"""The loop, a round at a time on a clock of the test's own, with a provider that misbehaves."""

import json
from collections import Counter
from dataclasses import replace

import pytest

from gcs.agent.link.link import Link, NoWork, enroll, new_node_id
from gcs.autoscaler.config import load
from gcs.autoscaler.controller import Autoscaler
from gcs.autoscaler.providers import Instance, OutOfStock, Provider, State
from gcs_common.transport.connection import Connection
from gcs_protos.v1.node_pb2 import NodeSpec, NodeStatus
from tests.autoscaler.test_cases import kind, on
from tests.waiting import eventually


class Cloud(Provider):
    """Its machines register, and go, only when the test says so."""

    def __init__(self, client):
        super().__init__(None, "test")
        self.machines, self.launches, self.nodes = {}, {}, {}
        self.stock, self.faults, self.before_listing = {}, [], lambda: None
        self.hidden, self.as_allocations = False, False
        connection = Connection(client.api.target)
        self.link = Link(connection, enroll(connection).result(), NoWork())

    def instances(self):
        self.before_listing()
        return [] if self.hidden else list(self.machines.values())

    def launch(self, launch, count):
        if self.faults:
            raise self.faults.pop()
        allocations = [name for size in launch.gangs for name in [self.new_id()] * size]
        assert len(allocations) == count
        for allocation in allocations:
            held = sum(m.node_type == launch.node_type for m in self.machines.values())
            if held >= self.stock.get(launch.node_type, 100):
                raise OutOfStock("none\nleft")
            instance_id = self.new_id()
            self.machines[instance_id] = Instance(instance_id, launch.node_type)
            self.launches[instance_id] = launch
            if self.as_allocations:
                self.change([instance_id], state=State.QUEUED, allocation=allocation)

    def terminate(self, instance_id):
        self.change([instance_id], state=State.STOPPING)

    def change(self, ids, **fields):
        for id_ in ids:
            self.machines[id_] = self.machines[id_]._replace(**fields)

    def sizes(self, state):
        """The type and size of each allocation in a state."""
        members = Counter(
            (m.allocation, m.node_type) for m in map(self.machines.get, self.ids(state))
        )
        return sorted((name, size) for (_, name), size in members.items())

    def kill(self, instance_id):
        self.link.retire_nodes([self.nodes.pop(instance_id)]).result()

    def ids(self, state=State.UP):
        return [machine.id for machine in self.machines.values() if machine.state is state]

    def up(self):
        return Counter(self.machines[instance_id].node_type for instance_id in self.ids())

    def boot(self, ids=None):
        for id_ in ids or set(self.ids()) - self.nodes.keys():
            launch, self.nodes[id_] = self.launches[id_], new_node_id()
            spec = NodeSpec(resources=launch.resources, labels=launch.labels, instance_id=id_)
            spec.node_id = self.nodes[id_]
            self.change([id_], state=State.UP)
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
    run = scaler(kind("a"))
    for now in range(0, 360, 20):
        run(now)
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
    cloud.kill(dead)
    scaler(kind("a", most=2))(0)
    assert cloud.up() == {"a": 2}
    assert {drained, dead} < set(cloud.ids(State.STOPPING))
    scaler(kind("a", min=1), idle_timeout=0)(0)
    assert cloud.up() == {"a": 1}
    assert not client.nodes()[0].HasField("drain_deadline"), "it is not this autoscaler's"


@pytest.mark.parametrize("seen_alive", [False, True])
def test_a_type_whose_machines_die_after_joining_is_left_for_longer_each_time(
    client, cloud, scaler, seen_alive
):
    group = client.placement_group([{"CPU": 1}])
    run = scaler(kind("cheap", price=1) | kind("dear", price=2))

    def join_and_die(now):
        run(now)
        assert cloud.up() == {"cheap": 1}
        cloud.boot()
        run(now + 1, rounds=seen_alive)
        cloud.kill(*cloud.ids())
        run(now + 2)
        cloud.finish_stopping()

    join_and_die(0)
    join_and_die(10)
    run(20)
    assert cloud.up() == {"dear": 1}
    (status,) = client.api.list_autoscalers().result()
    assert "a node died soon after joining" in status.report.node_types[0].shortage

    client.remove_placement_group(group)
    cloud.terminate(*cloud.ids())
    run(139)
    cloud.finish_stopping()
    client.placement_group([{"CPU": 1}])
    join_and_die(140)
    client.placement_group([{"CPU": 1}])
    run(300)
    assert cloud.up() == {"dear": 2}


def test_nodes_that_die_after_long_service_cost_their_type_nothing(client, cloud, scaler):
    client.placement_group([{"CPU": 1}])
    run = scaler(kind("cheap", price=1) | kind("dear", price=2))
    for now in (0, 400, 800):
        run(now)
        cloud.finish_stopping()
        assert cloud.up() == {"cheap": 1}
        cloud.boot()
        run(now + 399)
        cloud.kill(*cloud.ids())


def test_machines_are_bought_once_although_the_listing_lags(client, cloud, scaler):
    group = client.placement_group(**on("a", 2), fallback_options=[on("b")])
    run, cloud.hidden = scaler(kind("a") | kind("b")), True
    run(0)
    run(60)
    assert "is launching nodes for it: 2 x a" in str(group.explain())
    cloud.hidden = False
    run(100)
    run(300)
    assert (cloud.up(), len(cloud.launches)) == ({"a": 2}, 2)


@pytest.fixture
def lodger(gcs_cluster, client, cloud, scaler):
    """A lasting 1-CPU group, alone on a launched 8-GPU machine, and that machine's rounds."""

    def make(policy=(("upgrade", True),), **config):
        run = scaler({"g": {"resources": {"CPU": 8, "GPU": 8}, "max": 4}}, **config)
        training = client.placement_group([{"GPU": 8}])
        run(0)
        cloud.boot()
        group = client.placement_group([{"CPU": 1}], **dict(policy))
        assert group.wait()
        client.remove_placement_group(training)
        return group, run

    return make


@pytest.mark.parametrize("permanent", [{"CPU": 64}, {"CPU": 64, "GPU": 8}])
def test_a_small_group_takes_an_idle_permanent_node_and_keeps_no_machine(
    gcs_cluster, client, cloud, scaler, permanent
):
    run = scaler({"g": {"resources": {"CPU": 8, "GPU": 8}, "max": 4}}, idle_timeout=0)
    training = client.placement_group([{"CPU": 4, "GPU": 8}])
    run(0)
    cloud.boot()
    assert training.wait()
    node = gcs_cluster.add_node(permanent, simulated=True)
    assert client.placement_group([{"CPU": 1}]).ready().result(30).bundles[0].node_id == node.id
    client.remove_placement_group(training)
    run(1)
    assert not cloud.up()


@pytest.mark.parametrize("consent", ["preemptible", "upgrade"])
def test_a_movable_group_goes_to_a_permanent_node_and_its_machine_goes(
    gcs_cluster, cloud, lodger, consent
):
    group, run = lodger({consent: True})
    run(1)
    run(400)
    permanent = gcs_cluster.add_node({"CPU": 2}, simulated=True)
    assert cloud.up() == {"g": 1}
    run(500, rounds=1)
    eventually(lambda: (now := group.placement()) and now.bundles[0].node_id == permanent.id)
    run(501)
    assert not cloud.up()


@pytest.mark.parametrize("reason", ["too soon", "turned off", "uses a GPU", "cordoned"])
def test_a_movable_group_is_left_alone(gcs_cluster, client, cloud, lodger, reason):
    _, run = lodger(consolidate_below=0 if reason == "turned off" else 0.1)
    if reason == "uses a GPU":
        assert client.placement_group([{"GPU": 1}], preemptible=True).wait()
    if reason == "cordoned":
        client.cordon_node(client.nodes()[0].node_id)
    gcs_cluster.add_node({"CPU": 8, "GPU": 8}, simulated=True)
    run(1)
    run(300 if reason == "too soon" else 5000)
    assert not any(node.HasField("drain_deadline") for node in client.nodes())


def test_a_group_that_never_agreed_to_it_is_not_moved(gcs_cluster, client, lodger):
    _, run = lodger(policy={})
    gcs_cluster.add_node({"CPU": 2}, simulated=True)
    run(1)
    run(5000)
    assert not any(node.HasField("drain_deadline") for node in client.nodes())


def test_nor_is_one_that_comes_just_before_the_drain(gcs_cluster, client, lodger, monkeypatch):
    _, run = lodger()
    gcs_cluster.add_node({"CPU": 1}, simulated=True)
    late, drain = [], client.api.drain_node

    def drain_too_late(*arguments, **keywords):
        late.append(client.placement_group([{"GPU": 8}]).wait())
        return drain(*arguments, **keywords)

    monkeypatch.setattr(client.api, "drain_node", drain_too_late)
    run(1)
    run(400, rounds=1)
    assert late == [True]
    assert not any(node.HasField("drain_deadline") for node in client.nodes())


@pytest.mark.parametrize("gcs_cluster", [{"starvation_after": 0}], indirect=True)
def test_a_small_group_is_not_sent_to_reserved_capacity(gcs_cluster, client, lodger):
    _, run = lodger()
    gcs_cluster.add_node({"CPU": 2}, {"type": "own"}, simulated=True)
    client.placement_groups([on("own"), on("own", 2)])
    eventually(lambda: client.nodes()[1].reservation_count)
    run(1)
    run(400, rounds=1)
    assert not client.nodes()[0].HasField("drain_deadline")


def test_a_move_is_called_off_if_another_takes_the_room(gcs_cluster, client, cloud, lodger):
    group, run = lodger()
    gcs_cluster.add_node({"CPU": 1}, {"type": "own"}, simulated=True)
    before = group.placement()
    run(1)
    cloud.before_listing = lambda: client.placement_group(**on("own")).wait()
    run(400, rounds=1)
    assert client.nodes()[0].HasField("drain_deadline")
    cloud.before_listing = lambda: None
    run(401)
    assert not client.nodes()[0].HasField("drain_deadline")
    assert (group.placement(), len(cloud.launches)) == (before, 1)


def test_each_gang_has_a_request_which_goes_when_the_gang_does(client, cloud, scaler):
    cloud.as_allocations = True
    large, small = client.placement_groups([on("a", 4), on("a", 1)])
    run = scaler(kind("a"))
    run(0)
    run(10_000)
    assert cloud.sizes(State.QUEUED) == [("a", 1), ("a", 4)], "queued is not booting"
    client.remove_placement_group(large)
    run(10_001)
    assert cloud.sizes(State.QUEUED) == [("a", 1)]
    client.remove_placement_group(small)
    run(10_002)
    assert (cloud.ids(State.QUEUED), len(cloud.launches)) == ([], 5)


def test_a_large_request_is_not_kept_for_a_small_gang(client, cloud, scaler):
    cloud.as_allocations = True
    large, run = client.placement_group(**on("a", 4)), scaler(kind("a"))
    run(0)
    client.remove_placement_group(large)
    client.placement_group(**on("a", 1))
    run(1)
    assert cloud.sizes(State.QUEUED) == [("a", 1)]


def test_a_delayed_request_keeps_its_place_until_another_option_is_granted(client, cloud, scaler):
    cloud.as_allocations = True
    options = {**on("a", 2), "fallback_options": [on("b"), on("c")], "fallback_after": 3600}
    group, run = client.placement_group(**options), scaler(kind("a") | kind("b") | kind("c"))
    for now, waiting in enumerate([("a", 2), ("b", 1), ("c", 1)]):
        run(now * 1000, rounds=4)
        assert cloud.sizes(State.QUEUED) == [waiting]
        cloud.change(cloud.ids(State.QUEUED), state=State.DELAYED, detail="long queue")
    run(5000)
    assert cloud.sizes(State.DELAYED) == [("a", 2), ("b", 1), ("c", 1)]
    assert "a is out of stock (long queue)" in str(group.explain())

    cloud.boot([id_ for id_, machine in cloud.machines.items() if machine.node_type == "b"])
    assert group.ready().result(30).option_index == 1
    run(5001)
    assert (cloud.ids(State.DELAYED), cloud.up(), len(cloud.launches)) == ([], {"b": 1}, 4)


def test_a_delayed_request_keeps_no_other_gang_from_making_its_own(client, cloud, scaler):
    cloud.as_allocations = True
    client.placement_group(**on("a", 4))
    run = scaler(kind("a"))
    run(0)
    cloud.change(cloud.ids(State.QUEUED), state=State.DELAYED)
    client.placement_group(**on("a", 1))
    run(1000, rounds=5)
    assert (cloud.sizes(State.DELAYED), cloud.sizes(State.QUEUED)) == ([("a", 4)], [("a", 1)])


def test_an_allocation_goes_only_when_none_of_its_nodes_is_used(client, cloud, scaler):
    cloud.as_allocations = True
    gang, run = client.placement_group(**on("a", 3)), scaler(kind("a"), idle_timeout=0)
    run(0)
    cloud.boot(ids := cloud.ids(State.QUEUED))
    client.remove_placement_group(gang)
    cloud.kill(ids[0])
    late = []
    cloud.before_listing = lambda: late or late.append(client.placement_group(**on("a")))
    run(1)
    assert cloud.up() == {"a": 3}
    assert not any(node.HasField("drain_deadline") for node in client.nodes())
    client.remove_placement_group(late[0])
    run(2)
    assert not cloud.up()


def test_an_unhealthy_node_is_replaced(client, cloud, scaler):
    run = scaler(kind("a", min=1))
    run(0)
    cloud.boot()
    (sick,) = cloud.ids()
    group = client.placement_group(**on("a"))
    assert group.wait()
    cloud.link.report_status(NodeStatus(health_failure="no disk")).result()
    run(10)
    run(100)
    assert not client.nodes()[0].HasField("drain_deadline"), "the fault may pass"
    run(200)
    cloud.boot()
    eventually(lambda: client.nodes()[0].HasField("idle_since"))
    run(201)
    assert cloud.ids(State.STOPPING) == [sick] and cloud.up() == {"a": 1} and group.wait()


def test_an_avoided_node_is_replaced_only_once_its_groups_have_ended(
    client, cloud, scaler, monkeypatch
):
    run = scaler(kind("a", min=1))
    run(0)
    cloud.boot()
    (sick,) = cloud.ids()
    group = client.placement_group(**on("a"))
    assert group.wait()
    poll = client.api.poll_cluster

    def poll_and_avoid(*arguments):
        for node in (answer := poll(*arguments)).result().nodes:
            node.avoided = node.instance_id == sick
        return answer

    monkeypatch.setattr(client.api, "poll_cluster", poll_and_avoid)
    run(10)
    run(200)
    assert not client.nodes()[0].HasField("drain_deadline")
    client.remove_placement_group(group)
    eventually(lambda: client.nodes()[0].HasField("idle_since"))
    run(201)
    assert cloud.ids(State.STOPPING) == [sick]


def test_a_type_whose_nodes_are_for_admins_only_is_not_bought_for_users(
    gcs_cluster, client, cloud, scaler
):
    run = scaler(kind("a", max=3))
    user = gcs_cluster.client(token=client.create_token("ann", "user", namespace="nlp"))
    group = user.placement_group(**on("a"))
    run(0)
    for id_, launch in cloud.launches.items():
        labels = {**launch.labels, "gcs-placement/admins-only": "true"}
        cloud.launches[id_] = replace(launch, labels=labels)
    cloud.boot()
    run(1)
    assert group.table().infeasible and len(cloud.launches) == 1
    assert "no node type holds" in str(group.explain().options[0].notes)


def test_a_cordoned_node_is_the_first_idle_one_to_go(client, cloud, scaler):
    scaler(kind("a", min=3))(0)
    cloud.boot()
    *_, newest = client.nodes()
    client.cordon_node(newest.node_id)
    scaler(kind("a", min=2))(0)
    assert cloud.up() == {"a": 3}, "it gets its idle_timeout"
    scaler(kind("a", min=2), idle_timeout=0)(0)
    assert cloud.ids(State.STOPPING) == [newest.instance_id]


@pytest.mark.parametrize("gcs_cluster", [{"starvation_after": 0}], indirect=True)
def test_an_idle_node_that_is_reserved_is_left_alone(client, cloud, scaler, monkeypatch):
    scaler(kind("a", min=2))(0)
    cloud.boot()
    assert client.placement_group(**on("a")).wait()
    gang = client.placement_group(**on("a", 2))
    eventually(lambda: all(node.reservation_count for node in client.nodes()))
    drained, drain = [], client.api.drain_node
    monkeypatch.setattr(client.api, "drain_node", lambda i, **k: drained.append(i) or drain(i, **k))
    run = scaler(kind("a", most=2), idle_timeout=0)
    run(0)
    assert not drained
    client.remove_placement_group(gang)
    run(1)
    assert (len(drained), cloud.up()) == (1, {"a": 1})


@pytest.fixture
def allocated(client, cloud, scaler):
    """A gang is on an allocation of two nodes. Gives the function that runs rounds."""
    cloud.as_allocations = True
    gang, run = client.placement_group(**on("a", 2)), scaler(kind("a"))
    run(0)
    cloud.boot(cloud.ids(State.QUEUED))
    assert gang.wait()
    run(1000)
    return run


@pytest.mark.parametrize("state", [State.UP, State.STOPPING])
@pytest.mark.parametrize("drains", [True, False])
def test_an_allocation_that_goes_node_by_node_is_replaced_by_one_request(
    client, cloud, allocated, state, drains
):
    cloud.change(ids := cloud.ids(), state=state)
    for instance_id in ids:
        if drains:
            client.drain_node(cloud.nodes[instance_id], 3600)
        else:
            cloud.kill(instance_id)
        allocated(1001, rounds=1)
    assert cloud.sizes(State.QUEUED) == [("a", 2)]


def test_a_node_that_its_allocation_does_not_follow_is_replaced_alone(cloud, allocated):
    cloud.kill(cloud.ids()[0])
    allocated(1001)
    allocated(1010)
    assert cloud.sizes(State.QUEUED) == [("a", 1)]
