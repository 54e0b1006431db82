"""Slow callers, floods and churn meet bounds, and other callers do not notice."""

import sqlite3
from contextlib import closing

import grpc
import pytest

from gcs.testing import LocalCluster
from gcs_client import Overloaded
from gcs_common.transport.calls import Unary
from gcs_common.transport.methods import path_of
from gcs_protos.v1 import group_service_pb2 as pb
from gcs_protos.v1.multiplex_service_pb2 import CallFrame
from gcs_protos.v1.node_pb2 import NodeSpec
from tests.integration.raw import Caller, group_spec
from tests.waiting import eventually

CPU = [{"CPU": 1}]
LIMIT = 1 << 20


@pytest.fixture
def tight():
    with LocalCluster(backlog_limit=LIMIT, lease_grace=0.1) as cluster:
        yield cluster


@pytest.fixture
def plain(tight):
    with Caller(tight.address, tight.token) as caller:
        yield caller


def frame(request, **fields):
    return CallFrame(method=path_of(request), request=request.SerializeToString(), **fields)


def test_a_watcher_that_does_not_read_is_cut_off_and_one_that_does_misses_nothing(tight, plain):
    bulky = group_spec(metadata={str(key): "x" * 4000 for key in range(50)})
    request = pb.WatchPlacementGroupsRequest()
    with Caller(tight.address, tight.token) as slow:
        stalled, reading = slow.stream(request), plain.stream(request)
        next(stalled), next(reading)
        # Enough to fill gRPC's own buffers first.
        for _ in range(250):
            (group,) = plain.call(pb.CreatePlacementGroupsRequest(groups=[bulky])).groups
            assert list(next(reading).groups) == [group]
        with pytest.raises(Overloaded, match="bytes unread") as refusal:
            for _ in stalled:
                pass
        assert refusal.value.retryable


def test_too_many_open_calls_are_refused_until_some_close(tight, plain):
    client = tight.client()
    waiting = pb.WaitPlacementGroupRequest(name_or_id=client.placement_group(CPU).id)
    floods = [plain.multiplexed() for _ in range(3)]
    for outgoing, stream in floods:
        outgoing.put([frame(waiting, call_id=n) for n in range(1, 1001)])
        assert next(m for m in stream if m.replies).replies[0].code == Overloaded.code
    assert client.placement_group(CPU).table().namespace == "default"
    for _, stream in floods:
        stream.cancel()
    calls = [(path_of(pb.WatchPlacementGroupsRequest), b"")] * 100
    eventually(lambda: plain.multiplex(calls) == ["OK"] * 100)


def test_too_many_streams_are_refused(plain):
    streams = []
    with pytest.raises(Overloaded, match="streams open"):
        for _ in range(200):
            streams.append(plain.stream(pb.WatchPlacementGroupsRequest()))
            next(streams[-1])
    assert len(streams) > 100


def test_a_burst_of_plain_calls_is_served_whole(gcs_cluster, stubs):
    plain, request = stubs(gcs_cluster), pb.CreatePlacementGroupsRequest(groups=[group_spec()])
    create = plain.groups.CreatePlacementGroups.future
    calls = [create(request, metadata=plain.auth) for _ in range(5000)]
    assert len({call.result(120).groups[0].placement_group_id for call in calls}) == 5000


def test_a_one_way_call_ends_with_its_stream(tight, plain):
    outgoing, stream = plain.multiplexed()
    create = pb.CreatePlacementGroupsRequest(lease_id="l", groups=[group_spec()])
    outgoing.put([frame(pb.HoldLeaseRequest(lease_id="l"), one_way=True), frame(create, call_id=1)])
    assert next(m for m in stream if m.replies).replies[0].code == grpc.StatusCode.OK.value[0]
    stream.cancel()
    eventually(lambda: not plain.call(pb.ListPlacementGroupsRequest()).groups)


def test_the_client_rides_out_a_refusal_and_its_write_takes_effect_once(tight):
    client, other = tight.client(), tight.client()
    blocker = other.placement_group([{"TPU": 1}])
    waiting = pb.WaitPlacementGroupRequest(name_or_id=blocker.id)
    waits = [client.api.call(waiting, pb.WaitPlacementGroupResponse) for _ in range(1000)]
    creation = client._session.create([group_spec("late")])
    eventually(lambda: client._session._connection._refused)
    assert not creation.done()
    other.remove_placement_group(blocker)
    assert all(wait.result(60).group.removal_cause for wait in waits)
    assert [group.id for group in other.list_placement_groups()] == [creation.result(60)[0].id]


def test_a_node_whose_offer_was_refused_as_one_call_too_many_registers_later(tight):
    client, agent = tight.client(), tight._simulator
    agent._link.attached.result(60)
    blocker = client.placement_group([{"TPU": 1}])
    waiting = pb.WaitPlacementGroupRequest(name_or_id=blocker.id)
    for _ in range(1000):
        agent._connection.start(Unary(waiting, pb.WaitPlacementGroupResponse, bool, timeout=0))
    offer = agent._link.add_nodes([NodeSpec(node_id="late", resources={"CPU": 1})])
    eventually(lambda: offer in agent._link._until_synced)
    client.remove_placement_group(blocker)
    offer.result(60)
    assert [node.node_id for node in client.nodes()] == ["late"]


def test_churn_leaves_no_group_or_node_in_the_database():
    with LocalCluster(retention=0) as cluster:
        client = cluster.client()
        for _ in range(5):
            nodes = cluster.add_nodes(10, {"CPU": 10}, simulated=True)
            client.remove_placement_groups(client.placement_groups([{"bundles": CPU}] * 200))
            for node in nodes:
                node.kill()
        with closing(sqlite3.connect(cluster.data_dir / "gcs.db")) as database:
            query = "SELECT key FROM placement_groups UNION ALL SELECT key FROM nodes"
            eventually(lambda: not database.execute(query).fetchall())
        assert client.nodes() == []
