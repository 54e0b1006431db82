"""The asyncio client, and the requests that its concurrent calls share."""

import asyncio
import gc
import logging

import pytest

import gcs_client
from gcs_client import (
    AlreadyExists,
    ClientClosed,
    GroupRemoved,
    InvalidArgument,
    NotFound,
    PermissionDenied,
)
from gcs_common.model import limits
from tests.waiting import eventually

BIG_OR_SMALL = {"bundles": [{"CPU": 8}], "fallback_options": [{"bundles": [{"CPU": 2}] * 4}]}
ONE = [{"CPU": 1}]


@pytest.fixture
def with_client(gcs_cluster, caplog):
    """Runs a coroutine function with a client, and fails if asyncio has anything to report."""

    def run(work, token=gcs_cluster.token):
        async def main():
            async with gcs_client.aio.connect(gcs_cluster.address, token=token) as client:
                return await work(client)

        with caplog.at_level(logging.WARNING, "asyncio"):
            asyncio.run(main())
            gc.collect()
        assert not caplog.records

    return run


def outcomes(*calls):
    return asyncio.gather(*calls, return_exceptions=True)


def requests_for(method, cluster):
    return (cluster.log_dir / "daemon.log").read_text().count(f"method='{method}'")


def test_the_asyncio_api(gcs_cluster):
    big = gcs_cluster.add_node({"CPU": 8}, simulated=True)

    async def main():
        async with gcs_client.aio.connect(gcs_cluster.address, token=gcs_cluster.token) as client:
            group = await client.placement_group(**BIG_OR_SMALL, name="a")
            assert (await group.ready()).option_index == 0
            placements = group.placements()
            assert (await anext(placements)).option_index == 0
            big.kill()
            assert (await group.table()).state == gcs_client.PlacementGroupTableData.RESCHEDULING
            assert not await group.wait(0.01)
            assert len(await client.pending_resource_requests()) == 1
            gcs_cluster.add_nodes(4, {"CPU": 2}, simulated=True)
            assert (await anext(placements)).option_index == 1
            assert await client.list_placement_groups() == [await client.get_placement_group("a")]
            await client.remove_placement_group(group)
            assert [placement async for placement in placements] == []
            with pytest.raises(GroupRemoved):
                await group.wait()

    asyncio.run(main())


def test_a_cancelled_creation_leaves_no_group_behind(gcs_cluster):
    async def main():
        client = await gcs_client.aio.connect(gcs_cluster.address, token=gcs_cluster.token)
        creating = asyncio.create_task(client.placement_group([{"CPU": 1}], name="dropped"))
        asyncio.get_running_loop().call_soon(creating.cancel)
        await asyncio.wait([creating])
        marker = await client.placement_group([{"CPU": 1}])
        eventually(lambda: gcs_cluster.client().list_placement_groups() == [marker])
        await client.close()

    asyncio.run(main())


def test_concurrent_calls_share_requests_and_each_gets_its_own_groups(gcs_cluster, with_client):
    shapes = [[{"CPU": index + 1}] for index in range(120)]

    async def work(client):
        *groups, leased, detached = await asyncio.gather(
            *map(client.placement_group, [*shapes, ONE]),
            client.placement_group([{"GPU": 1}], lifetime="detached"),
        )
        assert [group.bundle_specs for group in groups] == shapes
        assert await client.list_placement_groups() == [*groups, leased, detached]
        await asyncio.gather(*map(client.remove_placement_group, groups))
        assert await client.list_placement_groups() == [leased, detached]

    with_client(work)
    (kept,) = gcs_cluster.client().list_placement_groups()
    assert kept.bundle_specs == [{"GPU": 1}]
    assert requests_for("CreatePlacementGroups", gcs_cluster) == 3
    assert requests_for("RemovePlacementGroups", gcs_cluster) == 3


def test_a_refusal_reaches_only_the_call_at_fault(with_client):
    async def work(client):
        first, again, batch, last = await outcomes(
            client.placement_group(ONE, name="a"),
            client.placement_group(ONE, name="a"),
            client.placement_groups([{"bundles": ONE, "name": name} for name in "ba"]),
            client.placement_group(ONE),
        )
        assert (type(again), type(batch)) == (AlreadyExists, AlreadyExists)
        assert await client.list_placement_groups() == [first, last]

        removed, bad = await outcomes(*map(client.remove_placement_group, [first, "no id"]))
        assert (removed, type(bad)) == (None, InvalidArgument)
        assert str(bad).startswith("placement_group_ids[0]: 'no id' is not")
        assert await client.list_placement_groups() == [last]

    with_client(work)


def test_another_namespaces_group_does_not_spoil_a_users_removal(client, with_client):
    foreign = client.placement_group(ONE)

    async def work(user):
        own = await user.placement_group(ONE)
        refused, removed = await outcomes(*map(user.remove_placement_group, [foreign, own]))
        assert (type(refused), removed) == (PermissionDenied, None)
        assert await user.list_placement_groups() == []

    with_client(work, client.create_token("ada", "user", namespace="lab"))
    assert client.list_placement_groups() == [foreign]


def test_calls_that_are_too_large_only_together_all_succeed(with_client):
    metadata = {f"k{n}": "v" * limits.METADATA_VALUE_BYTES for n in range(limits.METADATA_ENTRIES)}
    heavy = {"option_metadata": metadata, "fallback_options": [{"metadata": metadata}] * 15}

    async def work(client):
        groups = await asyncio.gather(*(client.placement_group(ONE, **heavy) for _ in range(5)))
        assert len(set(groups)) == 5

    with_client(work)


def test_calls_of_different_kinds_keep_their_order(with_client):
    async def work(client):
        old = await client.placement_group(ONE, name="a")
        other, _, new = await asyncio.gather(
            client.placement_group(ONE),
            client.remove_placement_group(old),
            client.placement_group(ONE, name="a"),
        )
        assert await client.list_placement_groups() == [other, new]
        _, pause = await outcomes(client.remove_placement_group(new), new.pause())
        assert isinstance(pause, NotFound)
        last, _ = await asyncio.gather(client.placement_group(ONE), client.close())
        with pytest.raises(GroupRemoved, match="was closed"):
            await last.wait()

    with_client(work)


def test_cancelling_one_of_several_creations_removes_only_its_group(client, with_client):
    async def work(own):
        tasks = [asyncio.create_task(own.placement_group(ONE)) for _ in range(3)]
        asyncio.get_running_loop().call_soon(tasks[1].cancel)
        first, cancelled, last = await outcomes(*tasks)
        assert isinstance(cancelled, asyncio.CancelledError)
        eventually(lambda: client.list_placement_groups() == [first, last])

    with_client(work)


def test_a_creation_that_outlives_its_loop_is_undone_quietly(gcs_cluster, client, caplog):
    waiting = gcs_client.aio.connect(gcs_cluster.address, token=gcs_cluster.token)
    waiting.api.open()
    gcs_cluster.kill_daemon()
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(waiting.placement_group(ONE), 0.05))
    gcs_cluster.start_daemon()
    marker = asyncio.run(waiting.placement_group(ONE))
    eventually(lambda: client.list_placement_groups() == [marker])
    asyncio.run(waiting.close())
    assert not caplog.records


def test_a_connection_that_is_given_up_leaves_no_thread_waiting(gcs_cluster):
    gcs_cluster.kill_daemon()
    client = gcs_client.aio.connect(gcs_cluster.address, token=gcs_cluster.token)
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(client, 0.05))
    assert not client._session._connection.opened.done()
    with pytest.raises(ClientClosed):
        client.api.open()


def test_every_call_learns_that_the_client_is_closed(with_client):
    async def work(client):
        await client.close()
        failures = await outcomes(*(client.placement_group(ONE) for _ in range(3)))
        assert list(map(type, failures)) == [ClientClosed] * 3

    with_client(work)


def test_a_wait_for_a_native_group_has_a_timeout(with_client):
    async def work(client):
        group = await client.placement_group([{"TPU": 1}])
        with pytest.raises(TimeoutError, match="not placed within"):
            await group.ray(0.01)

    with_client(work)


def test_work_in_a_listed_group_does_not_block_the_loop_while_the_daemon_is_away(
    gcs_cluster, client
):
    gcs_cluster.add_node({"CPU": 2})
    assert all(client.placement_group(ONE).wait() for _ in range(2))

    async def main():
        async with gcs_client.aio.connect(gcs_cluster.address, token=gcs_cluster.token) as own:
            for_tasks, for_run = await own.list_placement_groups()
            gcs_cluster.kill_daemon()
            pool = for_tasks.executor()
            task = asyncio.wrap_future(pool.submit(abs, -1))
            run = asyncio.create_task(for_run.run(lambda: 2))
            await asyncio.to_thread(eventually, lambda: own.api.outage)
            await asyncio.to_thread(gcs_cluster.start_daemon)
            async with pool:
                assert (await task, await run) == (1, [2])

    asyncio.run(main())


def test_a_token_that_may_only_read_is_refused_work_in_a_listed_group(gcs_cluster, client):
    client.placement_group(ONE)
    token = client.create_token("reader", "read-only")
    with pytest.raises(gcs_client.PermissionDenied, match="may not run work"):
        gcs_cluster.client(token=token).list_placement_groups()[0].executor()

    async def main():
        async with gcs_client.aio.connect(gcs_cluster.address, token=token) as reader:
            (group,) = await reader.list_placement_groups()
            pool = group.executor()
            failures = await outcomes(
                asyncio.wrap_future(pool.submit(abs, -1)), pool.__aenter__(), group.run("true")
            )
            assert list(map(type, failures)) == [gcs_client.PermissionDenied] * 3

    asyncio.run(main())
