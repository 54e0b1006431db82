"""The log of events: what it tells, to whom, and for how long."""

import asyncio
import math
from contextlib import closing

import pytest

from gcs.server.recovery.restore import restore
from gcs.store import SqliteStore, Table
from gcs.testing import LocalCluster
from gcs_client import ClusterEvent, InvalidArgument, PermissionDenied, aio
from gcs_protos.v1.event_service_pb2 import ListEventsRequest, ListEventsResponse
from gcs_protos.v1.history_pb2 import GroupEvent
from tests.cli.conftest import alone as alone
from tests.dashboard.scenes import named_nodes
from tests.waiting import eventually


def told(client, **filters):
    events = reversed(client.events(**filters))
    return [f"{ClusterEvent.Kind.Name(e.kind)} {e.name}".strip() for e in events]


@pytest.fixture(scope="module")
def night():
    """A cluster in which a little of everything has happened."""
    with LocalCluster() as cluster:
        admin = cluster.client()
        olga = cluster.client(token=admin.create_token("olga", "admin"), namespace="nlp")
        cluster.ann = admin.create_token("ann", "user", namespace="nlp")
        ann = cluster.client(token=cluster.ann)
        cluster.gpu = gpu = cluster.add_node({"GPU": 1}, simulated=True)
        low = ann.placement_group([{"GPU": 1}], name="low", preemptible=True)
        assert low.wait()
        assert olga.placement_group([{"GPU": 1}], name="high", priority=1).wait()
        olga.remove_placement_group(low)
        olga.cordon_node(gpu.id)
        olga.uncordon_node(gpu.id)
        gpu.kill()
        olga.set_quota("vision", limit={"GPU": 4})
        admin.placement_group([{"CPU": 1}], name="other").pause()
        job = ann.submit(["true"], name="job")
        olga.get_job(job.id).cancel()
        job.result()
        yield cluster


def test_it_tells_what_happened_in_order_and_in_the_words_of_a_history(night):
    client = night.client(namespace="nlp")
    assert told(client) == [
        *("NODE_JOINED", "CREATED low", "PLACED low", "CREATED high", "EVICTED low", "PLACED high"),
        *("REMOVED low", "NODE_CORDONED", "NODE_UNCORDONED", "NODE_DIED", "LOST high"),
        *("QUOTA_CHANGED", "CREATED other", "PAUSED other"),
        *("CREATED job", "JOB_CANCELLED job", "REMOVED job"),
    ]
    history = client.get_placement_group("high").history()
    logged = client.events(group="high")[::-1]
    assert [(e.time, e.description) for e in logged] == [(e.time, e.description) for e in history]
    (quota,) = client.events(kind="quota_changed")
    assert quota.description == "had its quota set by the admin token 'olga': limit GPU=4; weight 1"


def test_it_has_a_kind_for_each_of_a_history():
    assert set(GroupEvent.Kind.keys()) <= set(ClusterEvent.Kind.keys())


def test_each_filter_keeps_its_events(night):
    client = night.client()
    assert told(client, kind="evicted,node-died") == ["EVICTED low", "NODE_DIED"]
    low = ["CREATED low", "PLACED low", "EVICTED low", "REMOVED low"]
    (removal,) = client.events(group="low", limit=1)
    for typed in ("low", "lo*", "nlp/low", "nlp/l*", removal.placement_group_id[:8]):
        assert told(client, group=typed) == low
    assert told(client, group="lo") == told(client, group=removal.placement_group_id[:3]) == []
    assert told(client, group="vision/low") == told(client, group="nlp/") == []
    on_node = told(client, node=night.gpu.id[:8], kind=["placed", "evicted", "lost", "created"])
    assert on_node == ["PLACED low", "EVICTED low", "PLACED high", "LOST high"]
    assert told(client, node="simulated") == told(client, node=night.gpu.id)
    assert told(client, person="olga") == [
        *("CREATED high", "PLACED high", "REMOVED low", "NODE_CORDONED", "NODE_UNCORDONED"),
        *("LOST high", "QUOTA_CHANGED", "JOB_CANCELLED job"),
    ]
    assert told(client, namespace="default") == ["CREATED other", "PAUSED other"]
    assert told(client, group="low", since=removal.time) == low[3:]
    assert told(client, group="low", until=removal.time) == low[:3]


def test_a_node_that_joins_with_a_bad_gpu_has_it_logged(gcs_cluster):
    with named_nodes(gcs_cluster) as add:
        add("worn", {"GPU": 2}, status={"gpus": [{}, {"fault": "it fell off the bus"}]})
        (event,) = gcs_cluster.client().events(node="worn", kind="gpu-withdrawn")
    assert event.description == "had a GPU withdrawn: GPU 1, it fell off the bus"


def test_a_user_sees_only_its_namespace(night):
    admin, ann = night.client(), night.client(token=night.ann)
    assert ann.events() == admin.events(namespace="nlp") != admin.events()
    assert ann.events(group="other") == []
    with pytest.raises(PermissionDenied):
        ann.events(namespace="vision")


def test_asyncio_and_the_command_give_the_same(night, alone):
    async def read():
        async with aio.connect(night.address, token=night.token) as client:
            return await client.events(person="ann", limit=2)

    assert asyncio.run(read()) == night.client().events(person="ann")[:2]
    arguments = "events", "--since=1h", "--kind=evicted,node-died", "--kind=quota-changed"
    lines = alone(*arguments, env=night.env).splitlines()
    assert [line.split()[2:5] for line in lines[1:]] == [
        ["evicted", "nlp/low", "simulated"],
        ["node-died", "simulated", "-"],
        ["quota-changed", "vision", "-"],
    ]
    assert lines[1].endswith("gave up option 0: evicted by high")


@pytest.mark.parametrize(
    ("filters", "cause"),
    [
        ({"kind": "gone"}, "kind: is 'gone', must be one of created, placed"),
        ({"since": math.nan}, "since: is nan"),
        ({"since": 2, "until": 1}, "since: is later than until"),
        ({"node": "x" * 1000}, "node: "),
        ({"group": 7}, "group: "),
        ({"owner": "ann"}, "owner: is not a filter"),
    ],
)
def test_a_bad_filter_is_named(night, filters, cause):
    with pytest.raises(InvalidArgument, match=cause):
        night.client().events(**filters)


def test_pages_of_any_size_give_each_event_once(client):
    batch = [{"name": f"g{index}", "bundles": [{"CPU": 1 + index % 2}]} for index in range(7)]
    client.remove_placement_groups(client.placement_groups(batch))
    whole = client.events()
    assert len(whole) == 14
    for size in (1, 3):
        request, paged = ListEventsRequest(page_size=size), []
        while not paged or request.page_token:
            page = client.api.call(request, ListEventsResponse).result()
            paged += page.events
            request.page_token = page.next_page_token
        assert paged == whole
    with pytest.raises(InvalidArgument, match="page_token"):
        client.api.call(ListEventsRequest(page_token="1-"), ListEventsResponse).result()


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_it_is_bounded_and_outlives_records_a_crash_and_a_restore(kind, request, tmp_path):
    store = request.getfixturevalue("database") if kind == "postgres" else None
    limit, names = 1 << 20, []
    with LocalCluster(store=store, event_log_limit=limit, retention=0) as cluster:
        client = cluster.client()
        for batch in range(12):
            names += (new := [f"{batch}-{index}".ljust(200, ".") for index in range(300)])
            specs = [{"name": name, "bundles": [{"CPU": 1}]} for name in new]
            client.remove_placement_groups(client.placement_groups(specs))

        def stored_size():
            backup = client.api.take_backup().result()
            return sum(len(row.record) for row in backup.records if row.table == Table.EVENTS)

        eventually(lambda: stored_size() <= limit)
        assert stored_size() > 0.9 * limit
        client.placement_group([{"CPU": 1}], name="last", lifetime="detached")
        cluster.kill_daemon()
        cluster.start_daemon()
        client.remove_placement_group(client.get_placement_group("last"))
        kept = [event.name for event in reversed(client.events(kind="removed"))]
        assert 2000 < len(kept) < len(names) and kept == [*names, "last"][-len(kept) :]
        assert told(client, group="last") == ["CREATED last", "REMOVED last"]
        assert told(client, group=kept[0], kind="removed") == [f"REMOVED {kept[0]}"]
        events, backup = client.events(), client.api.take_backup().result()
    with closing(SqliteStore(tmp_path / "gcs.db")) as empty:
        restore(backup, empty)
    with LocalCluster(tmp_path) as restored:
        assert restored.client().events() == events
