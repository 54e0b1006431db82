"""Leases and nodes: who is declared gone, and who is not."""

import os
import signal
import subprocess
import sys
from concurrent.futures import Future
from contextlib import closing, contextmanager

import pytest

import gcs_client
from gcs.agent.link.link import Link, enroll
from gcs.testing import LocalCluster
from gcs.testing.process import Process
from gcs_client import ClientClosed, GroupRemoved
from gcs_common.transport.connection import Connection
from gcs_common.transport.methods import path_of
from gcs_common.transport.target import Target
from gcs_protos.v1.node_pb2 import NodeSpec
from gcs_protos.v1.node_service_pb2 import ReportAgentRequest
from tests.integration.raw import Caller
from tests.integration.relay import Relay
from tests.waiting import eventually

OWNER = """
import sys, gcs_client
client = gcs_client.connect()
client.placement_group([{"CPU": 1}], name="kept", lifetime="detached")
print(client.placement_group([{"CPU": 1}]).id, flush=True)
sys.stdin.read()
"""


@contextmanager
def owner(cluster):
    """Another process, and a handle to the group that its lease holds."""
    command, pipe = [sys.executable, "-c", OWNER], subprocess.PIPE
    with subprocess.Popen(
        command, env=os.environ | cluster.env, stdin=pipe, stdout=pipe
    ) as process:
        try:
            group_id = process.stdout.readline().decode().strip()
            yield process, cluster.client().get_placement_group(group_id)
        finally:
            process.kill()


def outlast(cluster, seconds):
    """Wait until this long has passed on the daemon's own clock."""
    client = cluster.client(namespace="clock")
    marker = client.placement_group([{"nothing": 1}])
    eventually(
        lambda: any(
            request.placement_group_id == marker.id and request.waiting_seconds > seconds
            for request in client.pending_resource_requests()
        )
    )
    client.close()


def names(cluster):
    return [group.name for group in cluster.client().list_placement_groups()]


class Recorder:
    """A holder that answers as it is told to, and remembers what it holds."""

    def __init__(self, answer=lambda: None):
        self.answer, self.held, self.offered = answer, set(), 0

    def hold(self, holding):
        if not holding.bundles:
            return self.held.discard(holding.placement_group_id)
        self.held.add(holding.placement_group_id)
        self.offered += 1
        return self.answer()


def link(address, token, holder, resources):
    connection = Connection(Target.discover(address, token))
    made = Link(connection, enroll(connection).result(60), holder)
    made.add_nodes([NodeSpec(node_id="scripted", resources=resources)]).result(60)
    return closing(made)


def test_closing_a_client_removes_its_groups_but_not_detached_ones(gcs_cluster, client):
    group = client.placement_group([{"CPU": 1}])
    ready = group.ready()
    client.placement_group([{"CPU": 1}], name="kept", lifetime="detached")
    client.close()
    with pytest.raises(GroupRemoved, match="the client that created it was closed"):
        ready.result(60)
    with pytest.raises(ClientClosed):
        client.placement_group([{"CPU": 1}])
    assert names(gcs_cluster) == ["kept"]


def test_a_large_lease_ends_in_slices_and_its_waiting_groups_are_never_placed(gcs_cluster, client):
    gcs_cluster.add_node({"CPU": 700}, simulated=True)
    placed = client.placement_groups([{"bundles": [{"CPU": 1}]}] * 700)
    waiting = client.placement_groups([{"bundles": [{"CPU": 1}]}] * 700)
    assert all(group.wait() for group in placed)
    client.close()
    assert names(gcs_cluster) == []
    reader = gcs_cluster.client()
    tables = [reader.get_placement_group(group.id).table() for group in waiting]
    assert {table.epoch for table in tables} == {0}
    assert len({table.revision for table in tables}) == 2


def test_a_program_that_exits_without_closing_ends_its_lease(gcs_cluster):
    with owner(gcs_cluster) as (process, group):
        process.stdin.close()
        with pytest.raises(GroupRemoved, match="was closed"):
            group.wait(60)


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_the_lease_of_a_dead_or_long_silent_client_expires(fate):
    with LocalCluster(lease_grace=0.2, lease_silence=1) as cluster, owner(cluster) as (p, group):
        p.send_signal(fate)
        with pytest.raises(GroupRemoved, match="its lease expired"):
            group.wait(60)
        assert names(cluster) == ["kept"]


def test_a_client_frozen_in_a_debugger_keeps_its_groups_even_across_a_restart():
    with LocalCluster(lease_grace=0.1, node_timeout=1) as cluster, owner(cluster) as (process, _):
        process.send_signal(signal.SIGSTOP)
        outlast(cluster, 0.5)
        cluster.kill_daemon()
        cluster.start_daemon()
        outlast(cluster, 0.5)
        assert names(cluster) == ["kept", ""]


def test_connections_that_drop_and_return_lose_nothing(gcs_cluster, tmp_path):
    with closing(Relay(gcs_cluster.address)) as relay:
        env = gcs_cluster.env | {"GCS_ADDRESS": relay.address}
        agent = Process(["node", "--no-detect", "--cpus=2"], tmp_path / "agent.log", env)
        try:
            agent.ready()
            with gcs_client.connect(relay.address, token=gcs_cluster.token) as client:
                group = client.placement_group([{"CPU": 1}])
                placement = group.ready().result(60)
                relay.cut()
                assert client.placement_group([{"CPU": 1}]).wait()
                assert group.placement() == placement
                assert [node.alive for node in client.nodes()] == [True]
        finally:
            agent.stop()


def test_a_silent_node_is_declared_dead_and_rejoins_as_a_new_one():
    with LocalCluster(node_timeout=2) as cluster:
        node, client = cluster.add_node({"CPU": 1}), cluster.client()
        placements = client.placement_group([{"CPU": 1}]).placements()
        assert next(placements).bundles[0].node_id == node.id
        os.kill(node.pid, signal.SIGSTOP)
        eventually(lambda: "silent" in client.nodes()[0].death_cause)
        os.kill(node.pid, signal.SIGCONT)
        assert next(placements).bundles[0].node_id != node.id


@pytest.mark.parametrize("outlives_agent", [False, True])
def test_a_node_that_dies_and_returns_in_one_commit_is_listed_once(
    gcs_cluster, client, outlives_agent
):
    node = gcs_cluster.add_node({"CPU": 2}, simulated=True)
    group = client.placement_group([{"CPU": 2}])
    assert group.wait()
    agent_id = client.nodes()[0].agent_id
    again = NodeSpec(node_id=node.id, resources={"CPU": 1}, outlives_agent=outlives_agent)
    reports = [
        ReportAgentRequest(agent_id=agent_id, retired_node_ids=[node.id]),
        ReportAgentRequest(agent_id=agent_id, added_nodes=[again]),
    ]
    with Caller(gcs_cluster.address, gcs_cluster.token) as caller:
        assert (
            caller.multiplex([(path_of(r), r.SerializeToString()) for r in reports]) == ["OK"] * 2
        )
    (listed,) = [each for each in client.nodes() if each.node_id == node.id]
    assert (listed.alive, listed.resources_available["CPU"]) == (outlives_agent, outlives_agent)


def test_a_stall_of_the_daemon_kills_no_node():
    with LocalCluster(node_timeout=2) as cluster, LocalCluster() as clock:
        node = cluster.add_node({"CPU": 1})
        # The agent is frozen too, so that no heartbeat is waiting when the daemon wakes.
        for pid in (cluster.daemon_pid, node.pid):
            os.kill(pid, signal.SIGSTOP)
        outlast(clock, 2.5)
        os.kill(cluster.daemon_pid, signal.SIGCONT)
        client = cluster.client()
        group = client.placement_group([{"CPU": 1}])
        os.kill(node.pid, signal.SIGCONT)
        assert group.ready().result(60).bundles[0].node_id == node.id


def refuse():
    refusal = Future()
    refusal.set_exception(RuntimeError("the device fell off the bus"))
    return refusal


@pytest.mark.parametrize("answer", [Future, refuse], ids=["never", "refuses"])
def test_a_node_that_does_not_confirm_loses_the_group_to_another(answer):
    holder = Recorder(answer)
    with (
        LocalCluster(assignment_timeout=1) as cluster,
        link(cluster.address, cluster.token, holder, {"CPU": 1}),
    ):
        group = cluster.client().placement_group([{"CPU": 1}])
        eventually(lambda: holder.offered)
        good = cluster.add_node({"CPU": 1}, simulated=True)
        assert group.ready().result(60).bundles[0].node_id == good.id
        eventually(lambda: not holder.held)


def test_a_release_that_a_node_missed_takes_effect_when_it_reconnects(gcs_cluster, client):
    holder = Recorder()
    with link(gcs_cluster.address, gcs_cluster.token, holder, {"CPU": 2}):
        gone, kept = client.placement_groups([{"bundles": [{"CPU": 1}]}] * 2)
        assert gone.wait() and kept.wait()
        gcs_cluster.kill_daemon()
        with LocalCluster(gcs_cluster.data_dir) as elsewhere:
            elsewhere.client().remove_placement_group(gone.id)
        assert holder.held == {gone.id, kept.id}
        gcs_cluster.start_daemon()
        eventually(lambda: holder.held == {kept.id})
        assert holder.offered == 2


def test_a_node_keeps_its_bundles_from_a_daemon_on_the_wrong_data(gcs_cluster, client):
    holder = Recorder()
    with link(gcs_cluster.address, gcs_cluster.token, holder, {"CPU": 2}) as agent:
        group = client.placement_group([{"CPU": 1}])
        assert group.wait()
        gcs_cluster.kill_daemon()
        with LocalCluster(listen=gcs_cluster.address) as stranger:
            eventually(lambda: "could not prove" in str(agent._connection.last_error))
            assert stranger.client().nodes() == []
        gcs_cluster.start_daemon()
        other = gcs_cluster.client().placement_group([{"CPU": 1}])
        assert other.wait()
        assert holder.held == {group.id, other.id}
