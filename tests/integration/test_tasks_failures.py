"""How tasks fail, who may run them, and what is left afterwards."""

import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
from pathlib import Path

import pytest

import gcs_client
from gcs_client import (
    GroupMoved,
    GroupRemoved,
    NodeLost,
    OutOfMemory,
    SerializationError,
    TaskError,
    TryAgain,
    WorkerCrashed,
)
from gcs_client.work import routes
from gcs_common.transport.calls import Unary
from gcs_common.transport.connection import Connection
from gcs_common.work import pickling
from gcs_common.work.agents import agent_target
from gcs_protos.v1 import task_service_pb2 as pb
from gcs_protos.v1.work_pb2 import BundleClaim, Ending, RunSpec
from tests.integration.marks import is_running
from tests.integration.working import node_of
from tests.waiting import eventually

CPU = {"CPU": 1}
ESCAPE = "(setsid sh -c 'trap \"\" TERM; echo $$ > escaped; exec sleep 600' &)"


def test_a_tasks_exception_arrives_with_its_traceback_and_is_not_retried(place, marks):
    def explode():
        raise KeyError("first" if marks.first_time("ran") else "again")

    with place([CPU]).executor(max_retries=3) as pool:
        error = pool.submit(explode).exception()
    assert type(error) is KeyError and error.args == ("first",)
    assert "in explode" in "".join(traceback.format_exception(error))


def test_exceptions_that_cannot_be_raised_as_they_are_become_task_errors(place):
    class Fussy(Exception):
        def __init__(self, a, b):
            super().__init__(f"{a} and {b}")

    class Frozen(Exception):
        def __setattr__(self, name, value):
            raise TypeError

    def fail(make):
        raise make()

    with place([CPU]).executor() as pool:
        with pytest.raises(TaskError, match="StopIteration") as raised:
            list(pool.map(lambda n: next(iter(range(n))), [1, 0, 1]))
        assert isinstance(raised.value.__cause__, StopIteration)
        for make, text in [
            (lambda: SystemExit(3), "SystemExit: 3"),
            (lambda: Fussy(1, 2), "Fussy: 1 and 2"),
            (lambda: Frozen("solid"), "Frozen: solid"),
            (lambda: OSError(threading.Lock()), "OSError: <unlocked"),
        ]:
            error = pool.submit(fail, make).exception()
            assert type(error) is TaskError and text in str(error)
            assert "in fail" in "".join(traceback.format_exception(error))


def test_what_cannot_travel_fails_only_its_own_task(place):
    class Unreadable:
        def __reduce__(self):
            return int, ("not a number",)

    too_large = pickling.PAYLOAD_BYTES + 1
    with place([CPU]).executor() as pool:
        worker = pool.submit(os.getpid).result()
        for call, text in [
            ((id, threading.Lock()), "an argument cannot be pickled"),
            ((id, Unreadable()), "an argument cannot be unpickled on the node"),
            ((len, bytes(too_large)), "an argument is too large"),
            ((lambda: threading.Lock(),), "the result cannot be pickled"),
            ((Unreadable,), "the result cannot be unpickled here"),
            ((bytes, too_large), "the result is too large"),
        ]:
            error = pool.submit(*call).exception()
            assert type(error) is SerializationError and text in str(error)
        assert pool.submit(os.getpid).result() == worker


def test_a_crashed_worker_is_retried_within_max_retries(place, marks):
    def crash_once(name):
        if marks.first_time(name):
            os.kill(os.getpid(), signal.SIGKILL)
        return "done"

    group = place([CPU])
    with group.executor() as pool:
        error = pool.submit(crash_once, "a").exception()
        assert type(error) is WorkerCrashed and error.retryable and "signal 9" in str(error)
    with group.executor(max_retries=1) as pool:
        assert pool.submit(crash_once, "b").result() == "done"
        assert "exited with code 3" in str(pool.submit(os._exit, 3).exception())


def test_try_again_frees_the_share_and_spends_no_retry(place, marks):
    def poll():
        if marks.first_time("polled") or marks.first_time("twice") or not marks.has("filled"):
            raise TryAgain("nothing yet")
        return "found"

    def never():
        raise TryAgain

    with place([CPU]).executor() as pool:
        polling, hopeless = pool.submit(poll), pool.submit(never)
        marks.wait("twice")
        pool.submit(marks.set, "filled")
        assert polling.result() == "found"
        eventually(hopeless.cancel)


@pytest.mark.parametrize("warm", [False, True])
def test_only_the_task_that_overruns_the_bundles_memory_is_killed(place, marks, warm):
    def fill(name, mebibytes):
        marks.set(f"{name}-again" if marks.has(name) else name)
        held = b"x" * (mebibytes << 20)
        marks.hold(f"{name}-full")
        return len(held) >> 20

    group = place([{"CPU": 2, "memory": 300 << 20}])
    entitled = group.executor({"CPU": 1, "memory": 250 << 20})
    with entitled, group.executor(max_retries=2) as pool:
        if warm:
            pool.submit(int).result()
        larger = entitled.submit(fill, "entitled", 180)
        marks.wait("entitled-full")
        error = pool.submit(fill, "greedy", 150).exception()
        marks.set("go")
    assert type(error) is OutOfMemory and not error.retryable and "300 MiB" in str(error)
    assert larger.result() == 180 and not marks.has("greedy-again")


def test_the_memory_of_a_tasks_children_counts_but_shared_pages_only_once(place, marks):
    def fork():
        held = b"x" * (100 << 20)
        for _ in range(3):
            if not os.fork():
                marks.wait("go")
                os._exit(0)
        marks.hold("forked")
        return len(held)

    group = place([{"CPU": 2, "memory": 250 << 20}])
    greedy = [sys.executable, "-c", "import signal; x = b'x' * (400 << 20); signal.pause()"]
    with group.executor() as pool:
        sharing = pool.submit(fork)
        marks.wait("forked")
        assert type(pool.submit(subprocess.run, greedy).exception()) is OutOfMemory
        marks.set("go")
        assert sharing.result() == 100 << 20


def test_a_bundles_whole_process_tree_ends_before_its_device_is_used_again(place, marks):
    def litter():
        subprocess.run(ESCAPE, shell=True, cwd=marks.folder)
        marks.hold("worker")

    everything = [{"GPU": 4}] * 2
    group = place(everything)
    task = group.executor({"GPU": 1}, max_retries=5).submit(litter)
    pids = marks.wait("worker"), marks.wait("escaped")
    waiting = place.client.placement_group(everything)
    place.client.remove_placement_group(group)
    assert waiting.wait() and not any(map(is_running, pids))
    assert type(task.exception()) is GroupRemoved


def test_a_tasks_children_end_even_if_its_shim_is_killed(place, marks):
    def litter():
        subprocess.Popen("echo $$ > child; exec sleep 600", shell=True, cwd=marks.folder)
        marks.wait("child")
        os.kill(os.getppid(), signal.SIGKILL)
        marks.wait("never")

    with place([CPU]).executor() as pool:
        assert type(pool.submit(litter).exception()) is WorkerCrashed
    assert not is_running(marks.wait("child"))


@pytest.mark.parametrize("waits_inside", [True, False])
def test_ctrl_c_ends_the_tasks_of_a_with_block(place, marks, background, waits_inside):
    def interrupt():
        marks.wait("running")
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with pytest.raises(KeyboardInterrupt), place([CPU]).executor() as pool:
        tasks = [pool.submit(marks.hold, name) for name in ("running", "waiting")]
        background(interrupt)
        if waits_inside:
            tasks[0].result()
    assert "interrupted" in str(tasks[0].exception(timeout=0)) and tasks[1].done()
    eventually(lambda: not is_running(marks.wait("running")))


def test_workers_die_with_their_agent_and_tasks_are_retried_elsewhere(gcs_cluster, client, marks):
    def work(name):
        if marks.first_time(f"{name}-ran"):
            subprocess.run(ESCAPE, shell=True, cwd=marks.folder)
            marks.hold(name)
        return gcs_client.context().option_index

    first = gcs_cluster.add_node({"CPU": 2, "first": 1})
    gcs_cluster.add_node(CPU)
    group = client.placement_group([{"CPU": 2, "first": 1}], fallback_options=[{"bundles": [CPU]}])
    with group.executor() as once, group.executor(max_retries=1) as twice:
        lost, retried = once.submit(work, "a"), twice.submit(work, "b")
        pids = [marks.wait(name) for name in ("a", "b", "escaped")]
        queued = once.submit(lambda: gcs_client.context().option_index)
        eventually(lambda: not queued.running())
        first.kill()
        assert type(lost.exception()) is NodeLost and lost.exception().retryable
        assert (retried.result(), queued.result()) == (1, 1)
    eventually(lambda: not any(map(is_running, pids)))


@pytest.mark.parametrize("how", ["cut", "strand"])
def test_a_task_whose_connection_broke_has_ended_before_it_is_retried(
    node_relay, client, marks, how
):
    def work():
        if not marks.has("first"):
            marks.hold("first")
        return is_running(marks.wait("first"))

    with client.placement_group([{"CPU": 2}]).executor(max_retries=1) as pool:
        task = pool.submit(work)
        marks.wait("first")
        getattr(node_relay, how)()
        assert task.result() is False
        assert list(pool.map(abs, range(100))) == list(range(100))


def test_a_task_that_may_still_run_out_of_reach_is_not_retried(
    node_relay, client, marks, monkeypatch
):
    monkeypatch.setattr(routes, "UNREACHABLE_SECONDS", 0)
    with client.placement_group([{"CPU": 2}]).executor(max_retries=1) as pool:
        task = pool.submit(marks.hold, "running")
        marks.wait("running")
        node_relay.admitting = False
        node_relay.strand()
        error = task.exception()
    assert type(error) is NodeLost and not error.retryable and "still be running" in str(error)


def test_a_dead_nodes_task_is_retried_without_the_daemon(gcs_cluster, client, marks):
    def work():
        if not marks.has("first"):
            marks.hold("first")
        return gcs_client.context().bundle_index

    nodes = gcs_cluster.add_nodes(2, {"CPU": 2})
    group = client.placement_group([CPU, {"CPU": 2}], "STRICT_SPREAD")
    tightest = node_of(group, nodes, 0)
    gcs_cluster.kill_daemon()
    with group.executor(max_retries=1) as pool:
        task = pool.submit(work)
        marks.wait("first")
        tightest.kill()
        assert task.result() == 1


def test_a_repair_fails_no_task_of_the_surviving_bundles(gcs_cluster, client, marks):
    nodes = gcs_cluster.add_nodes(2, CPU)
    group = client.placement_group([CPU] * 2)
    doomed = node_of(group, nodes, 1)
    with group.executor(bundle_index=0) as kept, group.executor(bundle_index=1) as repaired:
        tasks = [kept.submit(marks.hold, n) for n in range(3)]
        worker = marks.wait(0)
        doomed.kill()
        eventually(lambda: group.placement() is None)
        waiting = repaired.submit(gcs_client.context)
        spare = gcs_cluster.add_node(CPU)
        assert waiting.result().node_id == spare.id
        marks.set("go")
        assert [task.result() for task in tasks] == [0, 1, 2] and marks.wait(2) == worker


def test_a_task_that_outstays_its_notice_is_moved(place, marks):
    group = place([CPU], grace_period=0)
    with group.executor() as pool:
        task = pool.submit(marks.hold, "running")
        marks.wait("running")
        group.pause()
        assert type(task.exception()) is GroupMoved and task.exception().retryable


def test_tasks_end_when_their_submitter_dies(place, two_nodes, start, marks):
    group = place([CPU])
    script = "import pickle, sys; group, marks = pickle.loads(bytes.fromhex(sys.argv[1]))\n"
    script += "group.executor().submit(marks.hold, 'orphan').result()"
    root = str(Path(__file__).parents[2])
    submitter = start(two_nodes, "-c", script, pickle.dumps((group, marks)).hex(), PYTHONPATH=root)
    worker = marks.wait("orphan")
    submitter.kill()
    with group.executor() as pool:
        assert pool.submit(abs, -1).result() == 1
    assert not is_running(worker)


def test_a_stale_epoch_or_another_groups_secret_unpickles_nothing(place, marks):
    class Trap:
        def __reduce__(self):
            return marks.set, ("unpickled",)

    group = place([CPU], "STRICT_PACK")
    (bundle,) = group.placement().bundles
    here = {"ray.io/node-id": bundle.node_id}
    neighbour = place([CPU], bundle_label_selector=here)
    trap = bytes(pickling.dump_call(id, (Trap(),), {}))

    def call(handle, request, response_type):
        connection = Connection(
            agent_target(handle._token().result(), bundle.agent_id, bundle.address)
        )
        try:
            connection.start(unary := Unary(request, response_type, lambda got: got, 0))
            return unary.future.result()
        finally:
            connection.close()

    stale = [BundleClaim(bundle_index=0, epoch=bundle.epoch + 1)]
    for request, response_type in [
        (pb.OpenQueueRequest(queue_id="q", bundles=stale), pb.OpenQueueResponse),
        (pb.LaunchRanksRequest(spec=RunSpec(function=trap), bundles=stale), pb.LaunchRanksResponse),
    ]:
        with pytest.raises(gcs_client.FailedPrecondition, match="epochs"):
            call(group, request, response_type)
    with group.executor() as pool:
        pool.submit(int).result()
        (route,) = pool._dispatcher._routing.routes.values()
        task = pb.RunTaskRequest(queue_id=route._queue_id, call=trap)
        assert call(neighbour, task, pb.RunTaskResponse).ending.kind == Ending.DECLINED
        assert not marks.has("unpickled")
        assert call(group, task, pb.RunTaskResponse).ending.kind != Ending.DECLINED
        marks.wait("unpickled")


def test_simulated_nodes_refuse_work_clearly(gcs_cluster, client):
    gcs_cluster.add_node(CPU, simulated=True)
    group = client.placement_group([CPU])
    with group.executor() as pool:
        assert "simulated" in str(pool.submit(int).exception())
    with pytest.raises(gcs_client.FailedPrecondition, match="simulated"):
        group.run(["true"])
