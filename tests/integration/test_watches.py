"""A watch resumes with no gap and in order, or says that it cannot."""

import random

import pytest

from gcs.testing import LocalCluster
from gcs_common.model.errors import Expired
from gcs_protos.v1 import group_service_pb2 as pb
from gcs_protos.v1.group_pb2 import PlacementGroupTableData
from tests.integration.raw import Caller

CPU = [{"CPU": 1}]


@pytest.fixture
def plain(shared_cluster):
    with Caller(shared_cluster.address, shared_cluster.token) as caller:
        yield caller


def watch(caller, **fields):
    return caller.stream(pb.WatchPlacementGroupsRequest(**fields))


def revision_now(caller):
    return caller.call(pb.ListPlacementGroupsRequest()).revision


def until(stream, name):
    """The records on a stream, up to that of the group with this name."""
    records = []
    while not any(record.name == name for record in records):
        records += next(stream).groups
    return records


def test_a_watch_that_keeps_breaking_sees_exactly_what_a_steady_one_does(shared_cluster, plain):
    shared_cluster.add_node({"CPU": 3}, simulated=True)
    mine, other = (shared_cluster.client(namespace=name) for name in ("mine", "other"))
    steady = watch(plain, namespace="mine")
    revision = next(steady).revision
    chance, live, seen = random.Random(1), [], []
    for round_ in range(15):
        for _ in range(chance.randrange(6)):
            live.append(chance.choice((mine, mine, other)).placement_group(CPU))
            if chance.random() < 0.8:
                mine.remove_placement_group(live.pop(chance.randrange(len(live))))
        mine.placement_group([{"TPU": 1}], name=f"mark {round_}")
        for message in watch(plain, namespace="mine", after_revision=revision):
            seen += message.groups
            revision = message.revision
            if any(record.name == f"mark {round_}" for record in message.groups):
                break
    assert seen == until(steady, "mark 14")
    assert [r.revision for r in seen] == sorted(r.revision for r in seen)
    assert {r.namespace for r in seen} == {"mine"}
    assert {PlacementGroupTableData.CREATED, PlacementGroupTableData.REMOVED} < {
        r.state for r in seen
    }


def test_a_watch_goes_on_from_a_listing(shared_cluster, plain):
    client = shared_cluster.client(namespace="listed")
    client.placement_group([{"TPU": 1}], name="before")
    revision = revision_now(plain)
    client.placement_group([{"TPU": 1}], name="between")
    stream = watch(plain, namespace="listed", after_revision=revision)
    assert [record.name for record in next(stream).groups] == ["between"]
    client.placement_group([{"TPU": 1}], name="after")
    assert [record.name for record in until(stream, "after")] == ["after"]


def test_resuming_on_a_group_that_was_removed_meanwhile_reports_it_and_ends(shared_cluster, plain):
    client = shared_cluster.client()
    group = client.placement_group([{"TPU": 1}])
    revision = revision_now(plain)
    client.remove_placement_group(group)
    messages = watch(plain, placement_group_id=group.id, after_revision=revision)
    assert [r.state for m in messages for r in m.groups] == [PlacementGroupTableData.REMOVED]


def test_a_revision_that_is_too_old_or_of_another_term_must_list_again():
    with LocalCluster(watch_window=4000) as cluster:
        client = cluster.client()
        with Caller(cluster.address, cluster.token) as plain:
            old = revision_now(plain)
            for _ in range(20):
                recent = revision_now(plain)
                last = client.placement_group(CPU)
            assert next(watch(plain, after_revision=recent)).groups[0] == last.table()
            for revision in (old, recent + 1000):
                with pytest.raises(Expired, match="list again"):
                    next(watch(plain, after_revision=revision))
        cluster.kill_daemon(), cluster.start_daemon()
        with Caller(cluster.address, cluster.token) as plain:
            with pytest.raises(Expired, match="list again"):
                next(watch(plain, after_revision=recent))
            assert len(next(watch(plain)).groups) == 20
