"""`map` of a function that is large enough to be sent to each node once, and `chunksize`."""

import asyncio
import os
import signal
import threading
import tracemalloc
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

from gcs_client import NodeLost, SerializationError, WorkerCrashed
from gcs_client.work import functions
from gcs_common.model.errors import AlreadyExists, InvalidArgument, NotFound, Overloaded
from gcs_common.transport.connection import Connection
from gcs_common.work import pickling
from gcs_common.work.agents import agent_target
from gcs_protos.v1 import task_service_pb2 as pb
from tests.integration.working import node_of
from tests.waiting import eventually

CPU = {"CPU": 1}
LARGE = os.urandom(3 * pickling.PART_BYTES + 5)


@pytest.fixture
def sendings(monkeypatch):
    """The size of each function that has been sent to a node."""
    sizes, send = [], functions.NodeFunctions.send

    def noting(self, function, connection):
        sizes.append(function.image.size)
        send(self, function, connection)

    monkeypatch.setattr(functions.NodeFunctions, "send", noting)
    return sizes


def functions_in(process):
    """How many kept functions a process has open. A mapping keeps its file open too."""
    count = 0
    for link in Path(f"/proc/{process.pid}/fd").iterdir():
        with suppress(OSError):
            count += link.stat().st_nlink == 0 and link.stat().st_size >= len(LARGE)
    return count


def test_a_large_function_is_pickled_once_and_sent_to_each_node_once(place, sendings, marks):
    pickled = []

    class Table:
        def __reduce__(self):
            pickled.append(True)
            return bytes, (LARGE,)

    def look_up(at, offset, table=Table()):  # noqa: B008
        if at < 2:
            marks.hold(at, until=1 - at)
        return table[at + offset]

    with place([CPU] * 2, "STRICT_SPREAD").executor() as pool:
        assert bytes(pool.map(look_up, range(300), [7] * 999)) == LARGE[7:307]
    assert (len(pickled), len(sendings)) == (1, 2)


def test_a_function_goes_to_no_more_nodes_than_its_tasks_need(place, sendings):
    with place([CPU] * 2, "STRICT_SPREAD").executor() as pool:
        assert list(pool.map(lambda at: LARGE[at], [5])) == [LARGE[5]]
        assert list(pool.map(lambda at: LARGE[at], [])) == []
    assert len(sendings) == 1


def test_the_submitter_holds_one_copy_of_the_function(place):
    weights = np.arange(1 << 20)
    with place([{"CPU": 2}]).executor() as pool:
        tracemalloc.start()
        try:
            assert list(pool.map(lambda at: weights[at], range(100))) == list(range(100))
            assert tracemalloc.get_traced_memory()[1] < 4 * weights.nbytes
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize("kept", [True, False])
def test_each_task_has_its_own_copy_of_the_function_as_it_was(place, monkeypatch, kept):
    if not kept:  # The node refuses it, as one does that has no room or is of an older release.
        monkeypatch.setattr(functions, "KeepFunctionRequest", lambda **_: pb.KeepFunctionRequest())
    seen, rows, fixed = [], np.zeros((300, 100)), np.arange(20_000)
    columns = np.asfortranarray(np.arange(30_000.0).reshape(300, 100))
    fixed.flags.writeable = False

    def change(item):
        seen.append(item)
        rows[:] += 1
        return seen, rows.sum(), columns[1, 2], fixed[item], fixed.flags.writeable

    with place([CPU]).executor() as pool:
        results = pool.map(change, range(5))
        rows[:] = 9
        assert list(results) == [([n], rows.size, 102, n, False) for n in range(5)]


@pytest.mark.parametrize("mebibytes", [20, 40])
def test_a_functions_data_counts_once_towards_its_bundles_memory(place, mebibytes):
    data, array = bytes(mebibytes << 20), np.ones(20_000)

    def shared_bytes(_):
        status = Path("/proc/self/status").read_text()
        return int(status.partition("RssShmem:")[2].split()[0]) << 10, len(data), array.sum()

    with place([CPU]).executor() as pool:
        for shared, *sizes in pool.map(shared_bytes, range(2)):
            assert shared < len(data) / 2 and sizes == [len(data), array.size]


def test_neither_agent_nor_worker_holds_a_function_once_its_map_is_over(place, marks):
    array = np.frombuffer(LARGE, np.uint8)
    with place([CPU]).executor() as pool:
        worker = psutil.Process(pool.submit(os.getpid).result())
        holders = (worker, worker.parent().parent().parent())
        results = pool.map(lambda name: (marks.hold(name), array)[0], "ab")
        marks.wait("a")
        assert all(map(functions_in, holders))
        marks.set("go")
        assert list(results) == ["a", "b"]
        eventually(lambda: not any(map(functions_in, holders)))


@pytest.mark.parametrize("chunksize", [1, 2])
def test_leaving_a_map_cancels_the_rest(place, marks, chunksize):
    def work(item):
        return item < chunksize or (marks.hold(item), LARGE)[0]

    with place([CPU]).executor() as pool:
        results = pool.map(work, range(50), chunksize=chunksize)
        assert next(results) is True
        marks.wait(chunksize)
        results.close()
        marks.set("go")
    assert not any(map(marks.has, range(2 * chunksize, 50)))


def test_a_map_that_is_cancelled_while_its_function_travels_holds_up_nothing(place):
    data = bytes(100 << 20)
    with place([CPU]).executor() as pool:
        with pytest.raises(TimeoutError):
            next(pool.map(lambda at: data[at], range(5), timeout=0))
        assert list(pool.map(lambda at: LARGE[at], range(5))) == list(LARGE[:5])


def test_what_cannot_travel_fails_the_map_or_its_item_with_the_cause(place):
    class Unreadable:
        def __reduce__(self):
            return int, ("not a number",)

    def holding(value):
        return lambda item: (value, LARGE, item)[2]

    with place([CPU]).executor() as pool:
        for value, text in [
            (threading.Lock(), "cannot be pickled"),
            (Unreadable(), "cannot be unpickled on the node"),
            (np.zeros(pickling.PAYLOAD_BYTES, np.uint8), "is too large"),
        ]:
            results = pool.map(holding(value), range(3))
            with pytest.raises(SerializationError, match=text):
                next(results)
        results = pool.map(holding(None), [1, threading.Lock()])
        assert next(results) == 1
        with pytest.raises(SerializationError, match="cannot be pickled"):
            next(results)


def test_a_crashed_worker_costs_only_its_task(place, marks, sendings):
    def crash_once(name, at):
        if at == 3 and marks.first_time(name):
            os.kill(os.getpid(), signal.SIGKILL)
        return LARGE[at]

    group = place([CPU])
    with group.executor(max_retries=1) as pool:
        assert bytes(pool.map(crash_once, "a" * 9, range(9))) == LARGE[:9]
    assert len(sendings) == 1
    with group.executor() as pool, pytest.raises(WorkerCrashed):
        list(pool.map(crash_once, "b" * 9, range(9)))


@pytest.mark.parametrize("retries", [0, 1])
def test_a_map_follows_its_group_when_the_node_is_lost(gcs_cluster, client, marks, retries):
    def work(at):
        if at == 3 and not marks.has("stuck"):
            marks.hold("stuck")
        return LARGE[at]

    nodes = gcs_cluster.add_nodes(2, CPU)
    group = client.placement_group([CPU])
    with group.executor(max_retries=retries) as pool:
        results = pool.map(work, range(20))
        marks.wait("stuck")
        node_of(group, nodes, 0).kill()
        if retries:
            assert bytes(results) == LARGE[:20]
        else:
            with pytest.raises(NodeLost):
                list(results)


def test_a_function_is_sent_again_after_a_broken_connection(node_relay, client, marks, sendings):
    def work(at):
        if at == 3 and not marks.has("stuck"):
            marks.hold("stuck")
        return LARGE[at]

    with client.placement_group([CPU]).executor(max_retries=1) as pool:
        results = pool.map(work, range(20))
        marks.wait("stuck")
        node_relay.cut()
        assert bytes(results) == LARGE[:20]
    assert len(sendings) == 2


def test_a_task_that_arrives_without_its_function_is_sent_again(place, monkeypatch):
    id_of, wrong = functions.NodeFunctions.id_of, ["unknown"]
    monkeypatch.setattr(
        functions.NodeFunctions, "id_of", lambda *given: wrong.pop() if wrong else id_of(*given)
    )
    with place([CPU]).executor() as pool:
        assert bytes(pool.map(lambda at: LARGE[at], range(3))) == LARGE[:3]
    assert not wrong


@pytest.mark.parametrize("data", [b"small", LARGE], ids=["small", "large"])
def test_each_chunk_is_one_task(place, data):
    seen = []

    async def note(item, letter):
        await asyncio.sleep(0)
        seen.append(item)
        return len(seen), letter, len(data)

    with place([{"CPU": 2}]).executor() as pool:
        results = list(pool.map(note, iter(range(99)), "abcdefg", chunksize=3))
        assert results == [(n % 3 + 1, letter, len(data)) for n, letter in enumerate("abcdefg")]
        assert list(pool.map(note, [], [], chunksize=3)) == []
        quotients = pool.map(lambda n: 6 // n, [3, 2, 1, 0], chunksize=2)
        assert (next(quotients), next(quotients)) == (2, 3)
        with pytest.raises(ZeroDivisionError):
            next(quotients)


@pytest.mark.parametrize("chunksize", [0, -1, 1.5, "2", None])
def test_a_chunksize_must_be_a_positive_whole_number(place, chunksize):
    with place([CPU]).executor() as pool, pytest.raises(ValueError, match=r"chunksize.*1 or more"):
        pool.map(abs, range(3), chunksize=chunksize)


def test_a_node_bounds_a_groups_functions_and_keeps_them_from_other_groups(place):
    def connect(group):
        with group.executor() as pool:
            pool.submit(int).result()
        (node,) = group.table().endpoints
        return Connection(agent_target(group._token().result(), node.agent_id, node.address))

    def keep(name, size):
        request = pb.KeepFunctionRequest(function_id=name, size=size)
        return iter(ours.stream(request, pb.KeepFunctionResponse))

    def send(connection, name, part):
        request = pb.SendPartRequest(upload_id=name, part=part)
        return connection.call(request, pb.SendPartResponse).exception(60)

    first = place([CPU])
    beside = {"ray.io/node-id": first.placement().bundles[0].node_id}
    ours, theirs = connect(first), connect(place([CPU], bundle_label_selector=[beside]))
    try:
        small, _large = keep("small", 3), keep("large", pickling.PAYLOAD_BYTES)
        for name, size, error in [
            ("small", 3, AlreadyExists),
            ("", 3, InvalidArgument),
            ("huge", pickling.PAYLOAD_BYTES + 1, InvalidArgument),
            ("more", pickling.PAYLOAD_BYTES, Overloaded),
        ]:
            with pytest.raises(error):
                next(keep(name, size))
        assert type(send(theirs, "small", b"abc")) is NotFound
        assert type(send(ours, "small", b"abcd")) is InvalidArgument
        assert send(ours, "small", b"abc") is None
        assert next(small) == pb.KeepFunctionResponse()
    finally:
        ours.close()
        theirs.close()
