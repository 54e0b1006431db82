"""The daemon dies and comes back."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from gcs.testing import LocalCluster
from gcs_client import FailedPrecondition, GroupRemoved, Unavailable
from gcs_protos.v1 import group_service_pb2 as pb
from tests.waiting import eventually

ONE_CPU = {"scheduling_strategy": [{"bundles": [{"resources": {"CPU": 1}}]}]}


def restart(cluster):
    cluster.kill_daemon()
    cluster.start_daemon()


def test_every_group_is_where_it_was_after_sigkill(gcs_cluster, client):
    gcs_cluster.add_node({"CPU": 2, "GPU": 2})
    placed = client.placement_group(
        [{"CPU": 8}], fallback_options=[{"bundles": [{"GPU": 0.6}] * 2}]
    )
    waiting = client.placement_group([{"GPU": 1}], name="waits")
    removed = client.placement_group([{"CPU": 1}])
    client.remove_placement_group(removed)
    assert placed.wait()
    before = [group.table() for group in (placed, waiting, removed)], client.nodes()

    restart(gcs_cluster)

    tables = [group.table() for group in (placed, waiting, removed)]
    assert tables == before[0]
    assert [n.gpus_available for n in client.nodes()] == [n.gpus_available for n in before[1]]
    client.remove_placement_group(placed)
    assert waiting.wait()


def test_calls_ride_out_restarts_and_take_effect_once(gcs_cluster, client):
    gcs_cluster.add_node({"CPU": 100_000}, simulated=True)
    created, restarts = [], []

    def create():
        while len(restarts) < 3:
            created.append(client.placement_group([{"CPU": 1}]))

    with ThreadPoolExecutor() as pool:
        writers = [pool.submit(create) for _ in range(4)]
        for _ in range(3):
            goal = len(created) + 50
            eventually(lambda goal=goal: len(created) > goal)
            restarts.append(restart(gcs_cluster))
        for writer in writers:
            writer.result()
    assert sorted(g.id for g in client.list_placement_groups()) == sorted(g.id for g in created)
    assert all(group.wait() for group in created)


def test_a_request_id_outlasts_a_restart_and_cannot_be_reused(gcs_cluster, stubs):
    def create(**fields):
        plain = stubs(gcs_cluster)
        request = pb.CreatePlacementGroupsRequest(request_id="once", groups=[ONE_CPU], **fields)
        return plain.groups.CreatePlacementGroups(request, metadata=plain.auth)

    first = create()
    restart(gcs_cluster)
    assert create() == first
    with pytest.raises(grpc.RpcError, match="request_id: 'once' named a different request"):
        create(namespace="other")


def test_the_end_of_a_lease_that_a_restart_cut_short_is_finished_by_its_retry(gcs_cluster, client):
    client.placement_groups([{"bundles": [{"CPU": 1}]}] * 20_000)
    *_, first_to_go = client.list_placement_groups()
    ending = pb.EndLeaseRequest(request_id="end", lease_id=first_to_go.table().lease_id)
    ended = client.api.call(ending, pb.EndLeaseResponse)
    with pytest.raises(GroupRemoved):
        first_to_go.wait(60)
    restart(gcs_cluster)
    ended.result(60)
    assert client.list_placement_groups() == []


def test_a_call_gives_up_with_the_cause_once_its_timeout_has_passed(gcs_cluster):
    client = gcs_cluster.client(timeout=2)
    gcs_cluster.kill_daemon()
    with pytest.raises(Unavailable, match=gcs_cluster.address) as caught:
        client.nodes()
    assert caught.value.retryable


def test_a_node_that_died_while_the_daemon_was_down_is_found_dead():
    with LocalCluster(node_timeout=3) as cluster:
        real, simulated = cluster.add_node({"a": 1}), cluster.add_node({"b": 1}, simulated=True)
        cluster.kill_daemon()
        real.kill()
        simulated.kill()
        cluster.start_daemon()
        client = cluster.client()
        eventually(lambda: [node.alive for node in client.nodes()] == [False, False])


def test_a_handle_learns_of_a_removal_that_it_was_cut_off_from(gcs_cluster, client):
    group = client.placement_group([{"CPU": 1}])
    gcs_cluster.kill_daemon()
    with LocalCluster(gcs_cluster.data_dir, retention=0) as elsewhere:
        elsewhere.client().remove_placement_group(group.id)
    gcs_cluster.start_daemon()
    with pytest.raises(GroupRemoved):
        group.wait(60)


def test_a_second_daemon_on_the_same_data_or_port_is_refused(gcs_cluster):
    with pytest.raises(FailedPrecondition, match="another daemon is using"):
        LocalCluster(gcs_cluster.data_dir)
    with pytest.raises(FailedPrecondition, match="the port is in use"):
        LocalCluster(listen=gcs_cluster.address)
    assert gcs_cluster.client().nodes() == []


def test_sigterm_stops_the_daemon_cleanly_with_a_json_log(tmp_path):
    command = [sys.executable, "-m", "gcs", "server", "--listen=127.0.0.1:0", "--no-local"]
    command += [f"--data-dir={tmp_path}", "--log-format=json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as daemon:
        assert daemon.stdout.readline().startswith(b"daemon is ready at 127.0.0.1:")
        os.kill(daemon.pid, signal.SIGTERM)
        _, log = daemon.communicate()
    assert daemon.returncode == 0
    assert json.loads(log.splitlines()[-1])["event"] == "shutting down"
    assert not (tmp_path / "gcs.db-wal").exists()
