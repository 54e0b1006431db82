"""Daemons that share a PostgreSQL database, and daemons whose store fails."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import grpc
import pytest

import gcs_client
from gcs.server.engine.state import REVISIONS_PER_TERM, DaemonState
from gcs.server.settings import Settings
from gcs.store import SqliteStore
from gcs.testing import LocalCluster
from gcs_client import FailedPrecondition, Unauthenticated, Unavailable
from gcs_protos.v1 import group_service_pb2 as pb
from gcs_protos.v1 import node_service_pb2 as node_pb
from gcs_protos.v1.node_pb2 import Node
from tests.chaos.faults import frozen, full_disk
from tests.chaos.trial import undisturbed_task
from tests.postgres import query
from tests.waiting import eventually

ONE_CPU = {"scheduling_strategy": [{"bundles": [{"resources": {"CPU": 1}}]}]}


@pytest.fixture
def pair(database):
    with LocalCluster(store=database, daemons=2) as cluster:
        yield cluster


def logs(cluster):
    return "".join(daemon.log.read_text() for daemon in cluster.daemons)


def test_a_standby_takes_over_with_every_group_token_and_task(pair, postgres):
    first, second = pair.daemons
    assert (first.serves(), second.serves()) == (True, False)
    pair.add_node({"CPU": 1})
    # The standby stored a token of its own, and has never heard of the user's.
    user = pair.client(token=pair.client(token=second.token).create_token("user", "user"))
    placed, waiting = user.placement_groups([{"bundles": [{"CPU": 1}]}] * 2)
    with undisturbed_task(pair, placed):
        before = placed.table()
        first.kill()
        assert placed.table() == before
    user.remove_placement_group(placed)
    assert waiting.wait()

    token = first.token
    first.start()
    assert (first.token, pair.leader()) == (token, second)
    second.stop()
    assert [group.id for group in pair.client().list_placement_groups()] == [waiting.id]
    assert postgres.password not in logs(pair)


def test_a_frozen_leader_is_replaced_and_answers_nothing_when_it_wakes(pair, stubs):
    former, successor = pair.daemons
    plain = stubs(former)
    listing = pb.ListPlacementGroupsRequest()
    plain.groups.ListPlacementGroups(listing, metadata=plain.auth)
    with frozen(former.pid):
        eventually(successor.serves)
        with gcs_client.connect(successor.address, token=pair.token) as client:
            newer = client.placement_group([{"CPU": 1}], lifetime="detached")
        create = pb.CreatePlacementGroupsRequest(groups=[ONE_CPU])
        late = [
            plain.groups.ListPlacementGroups.future(listing, metadata=plain.auth),
            plain.groups.CreatePlacementGroups.future(create, metadata=plain.auth),
        ]
    assert [call.code() for call in late] == [grpc.StatusCode.UNAVAILABLE] * 2
    assert [group.id for group in pair.client().list_placement_groups()] == [newer.id]
    eventually(lambda: "standing by" in former.log.read_text())


def test_a_token_that_one_leader_revoked_does_not_work_on_the_next(pair):
    first, second = pair.daemons
    token = pair.client().create_token("gone", "user")
    second.stop()
    second.start()
    pair.client().revoke_token("gone")
    first.kill()
    eventually(second.serves)
    with pytest.raises(Unauthenticated):
        pair.client(token=token)


def test_an_agent_that_has_seen_a_later_term_is_told_nothing(gcs_cluster, stubs):
    plain = stubs(gcs_cluster)
    agent = plain.nodes.EnrollAgent(node_pb.EnrollAgentRequest(), metadata=plain.auth)
    attach = node_pb.AttachAgentRequest(
        agent_id=agent.agent_id, cluster_id=agent.cluster_id, term=2
    )
    with pytest.raises(grpc.RpcError, match="has seen term 2"):
        next(plain.nodes.AttachAgent(attach, metadata=plain.auth))


def test_a_daemon_does_not_serve_a_database_that_was_emptied_under_it(pair, database):
    """It would tell every node to end its work."""
    query(database, "TRUNCATE gcs_records")
    pair.kill_daemon()
    eventually(lambda: "emptied or restored" in pair.daemons[1].log.read_text())
    assert not pair.daemons[1].serves()


def test_a_daemon_with_a_full_disk_says_why_and_recovers(gcs_cluster, client, stubs, caplog):
    plain = stubs(gcs_cluster)
    kept = client.placement_group([{"CPU": 1}])
    with ThreadPoolExecutor() as pool, full_disk(gcs_cluster.daemon_pid):
        patient = pool.submit(client.placement_group, [{"CPU": 2}])
        eventually(lambda: "cannot write to" in caplog.text)
        with pytest.raises(grpc.RpcError, match=r"cannot serve: cannot write to .*gcs\.db"):
            create = pb.CreatePlacementGroupsRequest(groups=[ONE_CPU])
            plain.groups.CreatePlacementGroups(create, metadata=plain.auth)
        with pytest.raises(Unavailable, match="cannot write to"):
            gcs_cluster.client(timeout=2)
        assert not patient.done()
    assert [group.id for group in client.list_placement_groups()] == [kept.id, patient.result().id]


@pytest.mark.parametrize(
    "damage", ["INSERT INTO placement_groups VALUES (1, x'ffffff')", "DELETE FROM cluster"]
)
def test_a_database_with_a_spoiled_record_is_refused_and_left_untouched(gcs_cluster, damage):
    gcs_cluster.daemons[0].stop()
    path = gcs_cluster.data_dir / "gcs.db"
    with closing(sqlite3.connect(path)) as db, db:
        db.execute(damage)
    before = path.read_bytes()
    with pytest.raises(FailedPrecondition, match="error: the database is damaged"):
        gcs_cluster.start_daemon()
    assert path.read_bytes() == before


def test_a_term_that_runs_out_of_revisions_does_not_share_them_with_the_next(tmp_path):
    with closing(SqliteStore(tmp_path / "db")) as store:
        state = DaemonState(store, Settings(), now=0)
        state.revision += REVISIONS_PER_TERM - 1
        for sequence in range(2):
            state.scheduler.add_node(Node(node_id=f"n{sequence}", sequence=sequence, alive=True))
            state.commit(state.scheduler.step(), now=0)
        assert DaemonState(store, Settings(), now=0).revision > state.revision
