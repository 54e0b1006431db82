"""The Python API's own behaviour: batches, threads, pickling and fork."""

import copy
import logging
import os
import pickle
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor

import pytest

import gcs_client
from gcs_client import AlreadyExists, PermissionDenied, handle
from gcs_common.transport.trust import Token
from tests.waiting import eventually

BIG_OR_SMALL = {"bundles": [{"CPU": 8}], "fallback_options": [{"bundles": [{"CPU": 2}] * 4}]}


def run_python(code, cluster=None, stdin=b""):
    env = os.environ | (cluster.env if cluster else {})
    done = subprocess.run([sys.executable, "-c", code], input=stdin, env=env, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode().strip()


def test_a_batch_commits_whole_or_not_at_all(client):
    def specs(*names):
        return [{"bundles": [{"CPU": 1}], "name": name} for name in names]

    (taken,) = client.placement_groups(specs("taken"))
    for clash in (specs("a", "taken"), specs("b", "b")):
        with pytest.raises(AlreadyExists):
            client.placement_groups(clash)
    assert client.list_placement_groups() == [taken]
    assert client.placement_groups([]) == []
    client.remove_placement_groups([taken])
    assert client.placement_groups(specs("taken")) != [taken]


def test_many_threads_share_one_client(gcs_cluster, client):
    gcs_cluster.add_node({"CPU": 3}, simulated=True)

    def cycle(_):
        group = client.placement_group([{"CPU": 1}])
        assert group.wait(60)
        client.remove_placement_group(group)
        return group.id

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(cycle, range(200)))) == 200
    assert client.nodes()[0].resources_available == {"CPU": 3}


def test_a_close_leaves_no_group_of_threads_that_are_still_creating(gcs_cluster, client):
    closing, made = gcs_cluster.client(), []

    def create():
        while True:
            made.append(closing.placement_group([{"CPU": 1}]))

    with ThreadPoolExecutor(4) as pool:
        creators = [pool.submit(create) for _ in range(4)]
        eventually(lambda: len(made) > 20)
        closing.close()
    assert all(isinstance(creator.exception(), gcs_client.ClientClosed) for creator in creators)
    assert client.list_placement_groups() == []


def test_a_callback_of_ready_may_call_the_client(gcs_cluster, client):
    group, seen = client.placement_group([{"CPU": 1}]), Future()
    group.ready().add_done_callback(lambda _: seen.set_result(client.nodes()))
    node = gcs_cluster.add_node({"CPU": 1}, simulated=True)
    assert seen.result(60)[0].node_id == node.id


def test_a_callback_that_exits_does_not_stop_later_ones(gcs_cluster, client):
    ready, heard = client.placement_group([{"CPU": 1}]).ready(), Future()
    ready.add_done_callback(sys.exit)
    ready.add_done_callback(heard.set_result)
    gcs_cluster.add_node({"CPU": 1}, simulated=True)
    assert heard.result(30) is ready


def test_snapshots_are_immutable_and_can_be_pickled(gcs_cluster, client):
    gcs_cluster.add_node({"CPU": 8}, simulated=True)
    placement = client.placement_group(**BIG_OR_SMALL).ready().result(60)
    with pytest.raises(TypeError):
        placement.option.bundles[0].resources["CPU"] = 1
    assert pickle.loads(pickle.dumps(placement)) == copy.deepcopy(placement) == placement


def test_a_wait_that_lasts_logs_why(client, caplog, monkeypatch):
    monkeypatch.setattr(handle, "_FIRST_REPORT", 0.01)
    group = client.placement_group([{"CPU": 1}], name="patient")
    with caplog.at_level(logging.WARNING):
        assert not group.wait(0.05)
        eventually(lambda: "fits no present set of nodes" in caplog.text)
    assert "patient" in caplog.text


def test_a_pickled_handle_validates_in_another_process_without_any_connection(gcs_cluster, client):
    pickled = pickle.dumps(client.placement_group(**BIG_OR_SMALL))
    code = """
import pickle, sys, threading
group = pickle.load(sys.stdin.buffer)
group.validate_submission({"CPU": 8})
group.validate_submission({"cpu": 2}, bundle_index=3)
try:
    group.validate_submission({"CPU": 8}, bundle_index=3)
except ValueError as error:
    print(threading.active_count(), error)
"""
    assert run_python(code, stdin=pickled).startswith("1 resources: no option of the group holds")


def test_a_pickled_handle_follows_its_group_and_holds_no_token_or_lease(gcs_cluster, client):
    big = gcs_cluster.add_node({"CPU": 8}, simulated=True)
    group = client.placement_group(**BIG_OR_SMALL)
    assert group.wait()
    pickled = pickle.dumps(client.list_placement_groups()[0])
    assert Token.parse(gcs_cluster.token).secret.encode() not in pickled
    assert group.table().lease_id.encode() not in pickled
    gcs_cluster.add_nodes(4, {"CPU": 2}, simulated=True)
    big.kill()
    eventually(lambda: group.active_option_index == 1 and group.placement())

    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer).ready().result().option_index)"
    assert run_python(code, stdin=pickled) == "1"
    one, two = pickle.loads(pickled), pickle.loads(pickled)
    assert one.placement() is two.placement() and one.active_option_index == 1
    with pytest.raises(PermissionDenied):
        one.pause()
    client.remove_placement_group(group)
    eventually(lambda: two.placement() is None)
    assert one.table().state == gcs_client.PlacementGroupTableData.REMOVED


def test_a_programs_exit_handler_can_use_its_client_which_is_closed_afterwards(gcs_cluster, client):
    code = """
import atexit, gcs_client
atexit.register(lambda: print(client.remove_placement_group(detached)))
client = gcs_client.connect()
detached = client.placement_group([{"CPU": 1}], lifetime="detached")
client.placement_group([{"CPU": 1}])
"""
    assert run_python(code, gcs_cluster) == "None"
    assert client.list_placement_groups() == []


def test_a_forked_child_gets_a_clear_error_and_leaves_the_lease_alone(gcs_cluster):
    code = """
import os, sys, gcs_client
client = gcs_client.connect()
group = client.placement_group([{"CPU": 1}])
if os.fork() == 0:
    for use in (client.nodes, group.wait):
        try:
            use()
        except gcs_client.ClientClosed as error:
            print("fork" in str(error), flush=True)
    client.close()
    sys.exit()
print(os.wait()[1], client.list_placement_groups() == [group])
"""
    assert run_python(code, gcs_cluster).split() == ["True", "True", "0", "True"]


def test_a_program_with_an_open_executor_can_fork_workers(gcs_cluster):
    gcs_cluster.add_node({"CPU": 1})
    code = """
import multiprocessing, os, grpc, gcs_client
from concurrent.futures import ProcessPoolExecutor
with gcs_client.connect().placement_group([{"CPU": 1}]).executor() as pool:
    for n in range(60):
        task = pool.submit(abs, -n)
        with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as children:
            assert children.submit(abs, -n).result(60) == task.result(60) == n
            refusal = children.submit(gcs_client.connect).exception(60)
print("'spawn'" in str(refusal), "GRPC_ENABLE_FORK_SUPPORT" in os.environ)
"""
    assert run_python(code, gcs_cluster).split() == ["True", "False"]


def test_a_plain_connect_reaches_the_fixtures_cluster(gcs_cluster):
    node = gcs_cluster.add_node({"CPU": 1}, simulated=True)
    with gcs_client.connect() as client:
        assert [record.node_id for record in client.nodes()] == [node.id]
