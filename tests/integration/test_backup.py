"""`gcs backup`, `gcs restore` and `gcs release`."""

import os
import re
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import grpc
import psutil
import pytest

from gcs.agent.link.link import enroll
from gcs.server.auth.returning import TOKEN_NAME
from gcs.server.engine.state import REVISIONS_PER_TERM
from gcs.store import SqliteStore, Table
from gcs.store.backup_file import read_backup, write_backup
from gcs.testing import LocalCluster
from gcs_client import FailedPrecondition, PlacementGroupTableData, Unauthenticated
from gcs_common.transport.connection import Connection
from gcs_common.transport.target import Target
from gcs_protos.v1 import group_service_pb2 as pb
from gcs_protos.v1 import node_service_pb2 as node_pb
from gcs_protos.v1.work_pb2 import RunSpec
from tests.chaos.trial import undisturbed_task
from tests.waiting import eventually


def gcs(*arguments, cluster=None, fails=False, **variables):
    """The command's output, or if it is to fail, its error."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("GCS_")}
    command = [sys.executable, "-m", "gcs", *arguments]
    env |= (cluster.env if cluster else {}) | variables
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert bool(done.returncode) == fails and "Traceback" not in done.stderr, done.stderr
    return done.stderr if fails else done.stdout


def words(text):
    return set(re.findall(r"\w+", text))


def quarantined(client):
    return {node.node_id for node in client.nodes() if node.quarantined}


def restore_in_place(cluster, file):
    """Lose the data folder, and bring the daemon back from a backup."""
    cluster.kill_daemon()
    shutil.rmtree(cluster.data_dir)
    gcs("restore", file, "--data-dir", cluster.data_dir)
    cluster.start_daemon()
    cluster.token = cluster.daemons[0].token


def test_a_backup_under_load_is_one_moment_after_all_earlier_writes(gcs_cluster, client, tmp_path):
    """Each batch replaces the one before, so any other mixture of batches is inconsistent."""
    idle = client.placement_groups([{"bundles": [{"CPU": 1}] * 100}] * 2000)
    gcs_cluster.kill_daemon()
    gcs_cluster.start_daemon()
    batches, stop = [[], []], threading.Event()

    def churn():
        while not stop.is_set():
            batches.append([g.id for g in client.placement_groups([{"bundles": [{"a": 1}]}] * 3)])
            client.remove_placement_groups(batches[-2])

    with ThreadPoolExecutor() as pool:
        writer = pool.submit(churn)
        try:
            acknowledged = eventually(lambda: len(batches) > 5 and len(batches))
            gcs("backup", tmp_path / "backup", cluster=gcs_cluster)
        finally:
            stop.set()
    writer.result()

    rows = [row for row in read_backup(tmp_path / "backup").records if row.table == Table.GROUPS]
    groups = [PlacementGroupTableData.FromString(row.record) for row in rows]
    live = [group.placement_group_id for group in groups if group.state != group.REMOVED]
    assert live[: len(idle)] == [group.id for group in idle]
    since = batches[acknowledged - 1 :]
    assert live[len(idle) :] in [*since, *map(list.__add__, since, since[1:])]
    assert (tmp_path / "backup").stat().st_mode & 0o777 == 0o600


def test_a_backup_moves_between_stores_and_overwrites_none(gcs_cluster, client, database, tmp_path):
    first, second, folder = tmp_path / "first", tmp_path / "second", tmp_path / "again"
    group = client.placement_group([{"CPU": 1}], name="kept", lifetime="detached")
    gcs("backup", first, cluster=gcs_cluster)
    assert "never overwrites" in gcs("backup", first, cluster=gcs_cluster, fails=True)
    running = gcs_cluster.data_dir
    assert "another daemon" in gcs("restore", first, "--data-dir", running, fails=True)

    said = gcs("restore", first, "--store", database)
    assert database.rpartition("@")[2] in said and "@" not in said
    with LocalCluster(store=database) as moved:
        assert "never overwrites" in gcs("restore", first, "--store", database, fails=True)
        gcs("backup", second, cluster=moved)
    assert "not both" in gcs(
        "restore", second, "--data-dir", folder, "--store", database, fails=True
    )
    gcs("restore", second, "--data-dir", folder, GCS_STORE=database)
    before = (folder / "gcs.db").read_bytes()
    assert "never overwrites" in gcs("restore", first, "--data-dir", folder, fails=True)
    assert (folder / "gcs.db").read_bytes() == before
    with LocalCluster(folder) as back:
        assert back.client().get_placement_group("kept").id == group.id
    with closing(SqliteStore(folder / "gcs.db")) as store:
        store.commit({Table.CLUSTER: {0: None}})
    assert "never overwrites" in gcs("restore", first, "--data-dir", folder, fails=True)


def test_after_a_restore_no_number_repeats_and_no_token_works(gcs_cluster, stubs, tmp_path):
    gcs_cluster.add_node({"CPU": 1}, simulated=True)
    client = gcs_cluster.client()
    assert client.placement_group([{"CPU": 1}], name="moves", lifetime="detached").wait()
    user = client.create_token("user", "user")
    gcs("backup", tmp_path / "backup", cluster=gcs_cluster)
    gcs_cluster.kill_daemon()
    gcs_cluster.start_daemon()

    for _ in range(2):
        group = gcs_cluster.client().get_placement_group("moves")
        group.pause()
        eventually(lambda group=group: group.table().state == PlacementGroupTableData.PAUSED)
        lost, admin = group.table(), gcs_cluster.token
        restore_in_place(gcs_cluster, tmp_path / "backup")

        group = gcs_cluster.client().get_placement_group("moves")
        restored = group.table()
        assert restored.state == restored.CREATED
        assert restored.epoch > lost.epoch and restored.revision > lost.revision
        for token in (admin, user):
            with pytest.raises(Unauthenticated):
                gcs_cluster.client(token=token)
        plain = stubs(gcs_cluster)
        watch = pb.WatchPlacementGroupsRequest(after_revision=lost.revision)
        with pytest.raises(grpc.RpcError) as caught:
            next(plain.groups.WatchPlacementGroups(watch, metadata=plain.auth))
        assert caught.value.code() == grpc.StatusCode.ABORTED


def test_nodes_keep_work_that_the_backup_does_not_know_until_they_are_released(tmp_path):
    with LocalCluster(tmp_path / "data") as cluster:
        steady = cluster.add_node({"CPU": 1, "steady": 1})
        busy, client = cluster.add_node({"CPU": 1, "busy": 1}), cluster.client()
        known = client.placement_group([{"CPU": 1, "steady": 0.5}], lifetime="detached")
        with undisturbed_task(cluster, known):
            gcs("backup", tmp_path / "backup", cluster=cluster)
            late = cluster.add_node({"late": 1}, simulated=True)
            unknown = client.placement_group([{"CPU": 1, "busy": 0.5}], lifetime="detached")
            gang = client.placement_group([{"busy": 0.1}], lifetime="detached")
            started = tmp_path / "started"
            running = ThreadPoolExecutor().submit(
                gang.run, ["sh", "-c", 'echo $$ > "$0"; exec sleep 600', str(started)]
            )
            pid = int(eventually(lambda: started.exists() and started.read_text()))
            with undisturbed_task(cluster, unknown):
                restore_in_place(cluster, tmp_path / "backup")
                groups = cluster.client().placement_groups(
                    [{"bundles": [{name: 0.25}]} for name in ("steady", "busy", "late")]
                )
                admin = cluster.client()
                eventually(lambda: quarantined(admin) == {steady.id, busy.id, late.id})
                assert "3 quarantined" in gcs("status", cluster=cluster)
                assert gcs("release", "--known", cluster=cluster) == f"released {steady.id}\n"
                # Both a release and a quarantine outlast a restart.
                cluster.kill_daemon()
                cluster.start_daemon()
                assert groups[0].wait() and admin.placement_group([{"steady": 0.0001}]).wait()
                eventually(lambda: quarantined(admin) == {busy.id, late.id})
                listed = words(gcs("release", cluster=cluster))
                assert {busy.id, unknown.id, gang.id, late.id} <= listed
                assert [group.placement() for group in groups[1:]] == [None, None]
            assert psutil.pid_exists(pid) and not running.done()

            assert "no node in quarantine" in gcs("release", steady.id, cluster=cluster, fails=True)
            gcs("release", busy.id[:8], cluster=cluster)
            assert groups[1].wait() and not psutil.pid_exists(pid)
            assert isinstance(running.exception(60), Unauthenticated)
            assert gcs("release", "--all", cluster=cluster) == f"released {late.id}\n"
            assert groups[2].wait()


def test_a_quarantine_lists_the_work_that_a_release_would_end_now(gcs_cluster, client, tmp_path):
    node = gcs_cluster.add_node({"CPU": 1}, simulated=True)
    group = client.placement_group([{"CPU": 1}], lifetime="detached")
    assert group.wait()
    gcs("backup", tmp_path / "backup", cluster=gcs_cluster)
    restore_in_place(gcs_cluster, tmp_path / "backup")
    admin = gcs_cluster.client()
    eventually(lambda: quarantined(admin) == {node.id})
    admin.remove_placement_group(group.id)
    assert group.id in words(gcs("release", cluster=gcs_cluster))


def test_a_detached_run_goes_on_through_a_restore(gcs_cluster, client, tmp_path):
    gcs_cluster.add_node({"CPU": 1})
    group = client.placement_group([{"CPU": 1}], lifetime="detached")
    script = 'echo start >> "$0/starts"; until [ -e "$0/gate" ]; do sleep 0.05; done; echo end'
    spec = RunSpec(command=["sh", "-c", script, str(tmp_path)])
    client.api.start_run(group.id, spec, remove_group=False).result()
    eventually((tmp_path / "starts").exists)
    gcs("backup", tmp_path / "backup", cluster=gcs_cluster)
    restore_in_place(gcs_cluster, tmp_path / "backup")
    (tmp_path / "gate").touch()
    assert "end" in gcs("logs", "--follow", group.id, cluster=gcs_cluster)
    assert (tmp_path / "starts").read_text() == "start\n"


def test_an_agents_own_secret_is_good_only_for_itself_after_a_restore(gcs_cluster, stubs, tmp_path):
    def new_agent():
        with closing(Connection(Target.discover(gcs_cluster.address, gcs_cluster.token))) as line:
            return enroll(line).result()

    def renew(secret, agent_id):
        request = node_pb.EnrollAgentRequest(agent_id=agent_id)
        call = stubs(gcs_cluster).nodes.EnrollAgent.future
        return call(request, metadata=[("authorization", f"Bearer {secret}")]).code().name

    gcs("backup", tmp_path / "backup", cluster=gcs_cluster)
    earlier = new_agent()
    secret, own_id = earlier.return_secret, earlier.agent_id
    assert renew(secret, own_id) == "UNAUTHENTICATED"
    restore_in_place(gcs_cluster, tmp_path / "backup")
    later = new_agent()
    assert renew(secret, own_id) == "OK"
    assert renew(secret, later.agent_id) == renew(secret, "") == "PERMISSION_DENIED"
    for wrong in (later.return_secret, secret.replace(own_id, later.agent_id), "agent:"):
        assert renew(wrong, later.agent_id) == "UNAUTHENTICATED"
    gcs_cluster.client().revoke_token(TOKEN_NAME)
    assert renew(secret, own_id) == "UNAUTHENTICATED"
    gcs_cluster.client().create_token(TOKEN_NAME, "admin")
    assert renew(secret, own_id) == "UNAUTHENTICATED"


@pytest.mark.parametrize("revoked", ["before the backup", "after the backup"])
def test_a_restore_gives_no_work_to_an_agent_whose_token_was_revoked(
    gcs_cluster, stubs, tmp_path, revoked
):
    admin = gcs_cluster.client()
    token = admin.create_token("stolen", "node")
    with closing(Connection(Target.discover(gcs_cluster.address, token))) as line:
        agent = enroll(line).result()

    def attach(secret, **claims):
        request = node_pb.AttachAgentRequest(
            agent_id=agent.agent_id, cluster_id=agent.cluster_id, **claims
        )
        auth = [("authorization", f"Bearer {secret}")]
        return stubs(gcs_cluster).nodes.AttachAgent(request, metadata=auth), auth

    own, extra = ({"node_id": name, "resources": {"CPU": 1}} for name in ("own", "extra"))
    if revoked == "after the backup":
        stream, _ = attach(token, nodes=[own])
        assert next(stream).synced
        gcs("backup", tmp_path / "backup", cluster=gcs_cluster)
    admin.revoke_token("stolen")
    if revoked == "before the backup":
        gcs("backup", tmp_path / "backup", cluster=gcs_cluster)
    restore_in_place(gcs_cluster, tmp_path / "backup")

    admin = gcs_cluster.client()
    group = admin.placement_group([{"CPU": 1}])
    term = group.table().revision // REVISIONS_PER_TERM
    stream, auth = attach(agent.return_secret, nodes=[own], term=term)
    eventually(lambda: quarantined(admin) == {"own"})
    report = node_pb.ReportAgentRequest(agent_id=agent.agent_id, added_nodes=[extra])
    with pytest.raises(grpc.RpcError, match="in quarantine"):
        stubs(gcs_cluster).nodes.ReportAgent(report, metadata=auth)
    with pytest.raises(grpc.RpcError, match="in quarantine"):
        next(stream)
    assert group.table().state == PlacementGroupTableData.PENDING


def test_a_file_that_is_not_a_whole_backup_is_refused(shared_cluster, tmp_path):
    file = tmp_path / "backup"
    gcs("backup", file, cluster=shared_cluster)
    whole, newer = file.read_bytes(), read_backup(file)
    newer.format_version = 99
    with pytest.raises(FailedPrecondition, match="exists"):
        write_backup(file, newer)
    assert file.read_bytes() == whole
    file.unlink()
    write_backup(file, newer)
    spoiled = bytearray(whole)
    spoiled[len(whole) // 2] ^= 1
    for content, cause in (
        (file.read_bytes(), "format version 99"),
        (spoiled, "damaged"),
        (whole[:-1], "cut short"),
        (whole[: whole.index(b"\n") + 1], "cut short"),
        (b"", "not written by"),
    ):
        file.write_bytes(content)
        with pytest.raises(FailedPrecondition, match=cause):
            read_backup(file)
    assert "not written by" in gcs("restore", file, "--data-dir", tmp_path / "new", fails=True)
    assert not (tmp_path / "new").exists()
