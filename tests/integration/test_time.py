"""Time limits, the bounds on eviction, cordons and reservations, on a real daemon."""

import asyncio
import signal

import pytest

import gcs_client
from gcs.testing import LocalCluster
from gcs_client import GroupRemoved
from gcs_client import PlacementGroupTableData as Record
from gcs_protos.v1.group_pb2 import Notice
from tests.integration.marks import is_running
from tests.waiting import eventually

CPU = [{"CPU": 1}]
HOUR = 3600


def placed(client, bundles=CPU, **keywords):
    group = client.placement_group(bundles, **keywords)
    assert group.wait(60)
    return group


def removal_cause(group):
    return eventually(lambda: group.table().removal_cause)


def test_work_gets_notice_of_its_time_limit_and_is_then_stopped(gcs_cluster, client, marks):
    def stubborn():
        assert gcs_client.context().notice.wait()
        marks.set("noticed")
        signal.pause()

    gcs_cluster.add_node(CPU[0])
    # On a busy machine, a short limit may be over before the work has started.
    for limit in (2, 8, 32):
        group = client.placement_group(CPU, time_limit=limit, grace_period=limit / 4)
        feed = client.api.watch_groups(group.id)
        with pytest.raises(GroupRemoved, match=f"it reached its time limit of {limit} s"):
            group.run(stubborn)
        if marks.has("noticed"):
            break
    pid = marks.wait("noticed")
    eventually(lambda: not is_running(pid))
    reasons = {r.notice.reason for news in feed for r in news.groups if r.HasField("notice")}
    assert reasons == {Notice.TIME_LIMIT}
    assert str(group.history()[-1]) == f"removed: it reached its time limit of {limit} s"
    assert client.placement_group(CPU).wait()


@pytest.mark.parametrize("failover", [False, True], ids=["restart", "failover"])
def test_time_limits_and_cordons_outlast_the_daemon(failover, request):
    settings = {"store": request.getfixturevalue("database"), "daemons": 2} if failover else {}
    with LocalCluster(**settings) as cluster:
        node, client = cluster.add_node({"CPU": 3}), cluster.client()
        long = placed(client, time_limit=HOUR)
        long.pause()
        eventually(lambda: long.table().state == Record.PAUSED)
        long.resume()
        assert long.wait()
        before = long.table()
        short = client.placement_group(CPU, time_limit=1.5)
        client.cordon_node(node.id)

        cluster.kill_daemon()
        if not failover:
            cluster.start_daemon()

        assert removal_cause(short) == "it reached its time limit of 1.5 s"
        assert long.table() == before and before.held_seconds > 0 and before.held_since > 0
        assert long.executor().submit(int, "7").result() == 7
        [record] = client.nodes()
        assert record.cordoned and "admin token" in record.cordoned_by
        late = client.placement_group(CPU)
        assert late.table().state == Record.PENDING
        assert not client.uncordon_node(node.id).cordoned
        assert late.wait()


def test_an_eviction_waits_no_longer_than_max_grace_period(marks, background):
    with LocalCluster(max_grace_period=0.2) as cluster:
        cluster.add_node(CPU[0])
        client = cluster.client()
        victim = placed(client, preemptible=True, grace_period=1e9)
        background(victim.run, "trap '' TERM; echo $$ > pid; exec sleep 600", cwd=marks.folder)
        pid = marks.wait("pid")
        placed(client, priority=1)
        assert not is_running(pid)


def test_a_new_placement_is_safe_for_min_runtime():
    with LocalCluster(min_runtime=1) as cluster:
        cluster.add_node(CPU[0], simulated=True)
        client = cluster.client()
        victim = placed(client, preemptible=True)
        placed(client, priority=1)
        _, took, gave_up = victim.history()
        assert gave_up.kind == "RELEASED" and gave_up.time >= took.time + 1


def test_an_explanation_tells_of_the_wait_and_names_no_group_of_another_namespace():
    with LocalCluster(starvation_after=0) as cluster:
        node = cluster.add_node({"CPU": 3}, simulated=True)
        admin = cluster.client(namespace="theirs")
        user = cluster.client(token=admin.create_token("ann", "user", namespace="ours"))
        hidden = [placed(admin, name="secret-job", time_limit=2 * HOUR)]
        placed(user, name="small", time_limit=HOUR)
        hidden.append(admin.placement_group([{"GPU": 1}], name="secret-gang"))
        big = user.placement_group([{"CPU": 3}], name="big")

        told = eventually(lambda: (told := big.explain()).reserved_node_ids and told)
        assert (told.place_in_queue, told.ahead) == (2, ())
        assert (told.in_the_way_count, told.in_the_way) == (2, ("small",))
        assert told.reserved_node_ids == (node.id,)
        assert HOUR < told.latest_start_in <= 2 * HOUR
        assert told.details[:3] == [
            "Place in the queue: 2, behind 1 elsewhere.",
            f"Reserved nodes: {node.id[:8]}.",
            "In its way are small and 1 other group.",
        ]
        assert "it starts within" in str(told)

        hidden.append(admin.placement_group([{"CPU": 3}], name="secret-rush", priority=1))
        eventually(lambda: hidden[-1].explain().reserved_node_ids)
        plan = user.plan(CPU)
        assert "capacity is held for 1 other group" in str(plan)
        seen = repr([told, big.explain(), plan, user.nodes(), user.pending_resource_requests()])
        assert not [g for g in hidden if g.id[:8] in seen or g.name in seen]
        assert hidden[0].explain().place_in_queue is None


def test_asyncio_and_batches_have_time_limits_and_cordons(gcs_cluster):
    node = gcs_cluster.add_node(CPU[0], simulated=True)

    async def main():
        async with gcs_client.aio.connect(gcs_cluster.address, token=gcs_cluster.token) as client:
            assert (await client.cordon_node(node.id)).cordoned
            assert (await client.plan(CPU, time_limit=1)).summary.startswith("It would wait")
            one = await client.placement_group(CPU, time_limit=0.05)
            [other] = await client.placement_groups([{"bundles": CPU, "time_limit": HOUR}])
            await client.uncordon_node(node.id)
            assert await other.wait()
            assert "time limit" in (await one.table()).removal_cause

    asyncio.run(main())


def test_shares_of_one_in_n_fit_a_device_as_bundles_and_as_tasks(place, marks):
    for n in (6, 7, 15):
        group = place([{"GPU": 1 / n}] * n * 4, "STRICT_PACK")
        place.client.remove_placement_group(group)
    with place([{"GPU": 1}]).executor({"GPU": 1 / 6}) as executor:
        tasks = [executor.submit(marks.hold, name) for name in range(6)]
        assert len({marks.wait(name) for name in range(6)}) == 6
        marks.set("go")
    assert [task.result() for task in tasks] == list(range(6))
