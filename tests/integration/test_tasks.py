"""Executors on real nodes: what tasks get, where they run, and how they wait."""

import asyncio
import fcntl
import hashlib
import os
import pickle
import sys
import time
from concurrent import futures

import pytest

import gcs_client
from gcs.testing import LocalCluster
from gcs_client import InfeasibleOnActiveOption
from gcs_common.work import timers
from tests.dashboard.test_metrics import scrape
from tests.waiting import eventually

CPU, TWO_NODES = {"CPU": 1}, "STRICT_SPREAD"


def test_an_executor_is_a_standard_one(place):
    offset = 10
    with place([{"CPU": 2}] * 2, TWO_NODES).executor() as pool:
        assert isinstance(pool, futures.Executor)
        assert pool.submit(lambda a, fn: a + fn + offset, 1, fn=2).result() == 13
        assert list(pool.map(pow, range(500), [2] * 500)) == [n * n for n in range(500)]
        submitted = [pool.submit(abs, -n) for n in range(20)]
        assert {future.result() for future in futures.as_completed(submitted)} == set(range(20))
        last = pool.submit(os.getpid)
    assert last.done() and last.result() != os.getpid()
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(int)


def test_an_executor_serves_asyncio(two_nodes):
    async def double(n):
        await asyncio.sleep(0)
        return 2 * n

    async def main():
        async with await gcs_client.aio.connect(two_nodes.address, token=two_nodes.token) as client:
            group = await client.placement_group([CPU])
            async with group.executor() as pool:
                run = asyncio.get_running_loop().run_in_executor
                assert await asyncio.gather(run(pool, abs, -1), run(pool, double, 2)) == [1, 4]
                with pytest.raises(gcs_client.TaskError, match="StopIteration"):
                    await run(pool, next, iter(()))

    asyncio.run(main())


def test_workers_are_warm_and_never_shared_between_groups(place):
    first, second = place([CPU], "STRICT_PACK"), place([CPU], "STRICT_PACK")
    pids = []
    for group in (first, first, second):
        with group.executor() as pool:
            pids.append(pool.submit(os.getpid).result())
    assert pids[0] == pids[1] != pids[2]


def test_a_task_knows_where_it_runs_and_is_not_told_the_nodes_token(place):
    fallback = {"bundles": [CPU, {"CPU": 3}], "name": "small", "metadata": {"batch": "8"}}
    group = place([{"CPU": 99}], name="seen", fallback_options=[fallback])
    with group.executor({"CPU": 3}, bundle_index=1) as pool:
        context, env = pool.submit(lambda: (gcs_client.context(), dict(os.environ))).result()
    bundle = group.placement().bundles[1]
    assert (context.group_id, context.group_name) == (group.id, "seen")
    assert (context.option_index, context.option_name) == (1, "small")
    assert context.option_metadata == {"batch": "8"}
    assert (context.bundle_index, context.epoch, context.node_id) == (
        1,
        bundle.epoch,
        bundle.node_id,
    )
    assert (env["OMP_NUM_THREADS"], env["CUDA_VISIBLE_DEVICES"]) == ("3", "")
    assert "GCS_TOKEN" not in env and group._view.secret not in str(env)
    with pytest.raises(gcs_client.FailedPrecondition, match="only inside work"):
        gcs_client.context()


@pytest.mark.parametrize(("share", "expected"), [(1, 1), (0.5, 2), (0.4, 2)])
def test_tasks_see_only_their_own_devices(place, marks, share, expected):
    group = place([{"GPU": 2}])

    def look(n):
        marks.hold(n)
        return os.environ["CUDA_VISIBLE_DEVICES"]

    with group.executor({"GPU": share}) as pool:
        seen = [pool.submit(look, n) for n in range(2 * expected)]
        extra = pool.submit(int)
        for n in range(2 * expected):
            marks.wait(n)
        assert extra.cancel()
        marks.set("go")
    devices = list(map(str, group.placement().bundles[0].devices))
    assert sorted(future.result() for future in seen) == sorted(devices * expected)


def test_by_default_a_task_takes_the_whole_of_a_bundle_without_a_cpu(place):
    with place([{"GPU": 2, "CPU": 0.5}]).executor() as pool:
        assert len(pool.submit(gcs_client.context).result().devices) == 2


@pytest.mark.parametrize("strategy", ["STRICT_PACK", TWO_NODES])
def test_the_small_task_takes_the_small_bundle_and_both_run_at_once(place, marks, strategy):
    group = place([{"CPU": 4}, CPU], strategy)

    def meet(name, other):
        marks.hold(name, until=other)
        return gcs_client.context().bundle_index

    with group.executor(CPU) as small, group.executor({"CPU": 4}) as large:
        first, second = small.submit(meet, "a", "b"), large.submit(meet, "b", "a")
        assert (first.result(), second.result()) == (1, 0)


def test_executors_in_different_processes_never_overfill_a_bundle(
    place, two_nodes, start, tmp_path
):
    group = place([CPU])
    (tmp_path / "group").write_bytes(pickle.dumps(group))
    script = """if True:
        import os, pickle, sys
        def alone(_):
            os.mkdir(lock)
            sum(range(20_000))
            os.rmdir(lock)
        lock = sys.argv[1] + "/lock"
        with pickle.load(open(sys.argv[1] + "/group", "rb")).executor() as pool:
            print(len(list(pool.map(alone, range(300)))))
    """
    children = [start(two_nodes, "-c", script, tmp_path) for _ in range(3)]
    assert [child.communicate() for child in children] == [("300\n", "")] * 3


def test_a_task_goes_to_the_bundle_that_another_executor_frees(place, marks):
    group = place([CPU] * 2, TWO_NODES)
    with group.executor(bundle_index=0) as a, group.executor(bundle_index=1) as b:
        a.submit(marks.hold, "a"), b.submit(marks.hold, "b", until="free-b")
        marks.wait("a"), marks.wait("b")
        with group.executor() as pool:
            waiting = pool.submit(gcs_client.context)
            marks.set("free-b")
            assert waiting.result().bundle_index == 1
        marks.set("go")


def test_a_task_can_be_cancelled_until_it_starts_wherever_it_waits(place, marks):
    group = place([CPU])

    def work(name):
        return marks.hold(name) if name else None

    with group.executor() as pool, group.executor() as other:
        list(pool.map(work, [None] * 300))  # So that the next are sent ahead.
        running, behind = pool.submit(work, "running"), pool.submit(work, "behind")
        marks.wait("running")
        elsewhere = other.submit(work, "elsewhere")
        assert behind.cancel() and elsewhere.cancel()
        assert running.running() and not running.cancel()
        assert not futures.wait([behind, elsewhere], timeout=0).not_done
        rest = [pool.submit(work, "rest") for _ in range(3)]
        pool.shutdown(wait=False, cancel_futures=True)
        eventually(lambda: all(future.cancelled() for future in rest))
        marks.set("go")
    assert running.result() == "running"
    assert not any(map(marks.has, ["behind", "elsewhere", "rest"]))


def test_tasks_that_were_sent_ahead_move_on_when_the_one_before_them_is_slow(place, marks):
    def work(name):
        return name and marks.hold(name, until="7" if name == "0" else name)

    with place([CPU] * 2, TWO_NODES).executor() as pool:
        list(pool.map(work, [None] * 300))
        assert list(pool.map(work, "01234567")) == list("01234567")


def test_index_and_size_must_hold_in_the_same_option(place):
    group = place([{"CPU": 8}], fallback_options=[{"bundles": [{"CPU": 2}] * 4}])
    with pytest.raises(ValueError, match="no option of the group holds"):
        group.executor({"CPU": 8}, bundle_index=3)
    with pytest.raises(ValueError, match="max_retries"):
        group.executor(max_retries=-1)


def test_a_task_that_the_active_option_cannot_hold_fails_at_once_with_a_warning(place, caplog):
    group = place([{"CPU": 8, "big": 1}], fallback_options=[{"bundles": [{"CPU": 2}] * 4}])
    with group.executor({"CPU": 8}) as pool:
        error = pool.submit(int).exception(timeout=0)
    assert isinstance(error, InfeasibleOnActiveOption) and not error.retryable
    assert (
        "{'CPU': 8.0} in any bundle, which the active option 1 cannot hold; option 0" in caplog.text
    )


def test_tasks_wait_for_a_placement_say_so_and_are_checked_against_it(gcs_cluster, client, caplog):
    group = client.placement_group([{"CPU": 8}], fallback_options=[{"bundles": [CPU]}])
    with group.executor() as small, group.executor({"CPU": 8}) as large:
        fits, too_large = small.submit(abs, -1), large.submit(int)
        eventually(lambda: "the group is PENDING" in caplog.text)
        gcs_cluster.add_node(CPU)
        assert fits.result() == 1
        assert isinstance(too_large.exception(), InfeasibleOnActiveOption)


def test_large_arguments_and_results_arrive_whole(place):
    data = os.urandom(1 << 20) * 24
    with place([CPU]).executor() as pool:
        echo = pool.submit(lambda given: given[::-1], data).result()
    assert hashlib.sha256(echo).digest() == hashlib.sha256(data[::-1]).digest()


def test_what_a_task_prints_reaches_its_submitter(place, capsys):
    def chatter():
        print("one\ntwo", end="")
        print("trouble", file=sys.stderr)

    with place([CPU]).executor() as pool:
        pool.submit(chatter).result()
    assert capsys.readouterr() == ("[bundle 0] one\n[bundle 0] two\n", "[bundle 0] trouble\n")


def test_a_task_finds_its_programs_own_modules_and_folder(place, two_nodes, start, tmp_path):
    (tmp_path / "helper.py").write_text("import os\ndef where(): return os.getcwd()\n")
    (tmp_path / "main.py").write_text(
        "import os, gcs_client, helper\n"
        "os.chdir(os.path.dirname(__file__))\n"
        "with gcs_client.connect().placement_group([{'CPU': 1}]).executor() as pool:\n"
        "    print(pool.submit(helper.where).result())\n"
    )
    assert start(two_nodes, tmp_path / "main.py").communicate() == (f"{tmp_path}\n", "")


def test_a_programs_own_modules_come_first_and_are_never_stale(place, two_nodes, start, tmp_path):
    group = place([CPU])
    (tmp_path / "main.py").write_text(
        "import gcs_client, pytest\n"
        f"with gcs_client.connect().get_placement_group({group.id!r}).executor() as pool:\n"
        "    print(pool.submit(pytest.version).result())\n"
    )
    for version in (1, 22):
        (tmp_path / "pytest.py").write_text(f"def version(): return {version}\n")
        assert start(two_nodes, tmp_path / "main.py").communicate() == (f"{version}\n", "")


def test_a_forked_child_exits_as_it_would_from_a_script(place):
    def fork(end):
        if not (child := os.fork()):
            return end()
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    with place([CPU]).executor() as pool:
        assert list(pool.map(fork, [int, lambda: sys.exit(3), lambda: 1 / 0])) == [0, 3, 1]


def test_all_that_a_large_pipe_holds_arrives_before_the_result(place, capsys):
    def burst():
        fcntl.fcntl(1, fcntl.F_SETPIPE_SZ, 1 << 20)
        os.write(1, b"line\n" * 200_000)

    with place([CPU]).executor() as pool:
        for _ in range(10):
            pool.submit(burst).result()
            assert capsys.readouterr().out.count("[bundle 0] line\n") == 200_000


def test_a_task_can_submit_to_its_own_group(place):
    def outer(group):
        with group.executor(bundle_index=1) as pool:
            return pool.submit(lambda: gcs_client.context().bundle_index).result()

    group = place([CPU] * 2, TWO_NODES)
    with group.executor(bundle_index=0) as pool:
        assert pool.submit(outer, group).result() == 1


def test_work_goes_on_without_the_daemon(gcs_cluster, client, start, tmp_path):
    gcs_cluster.add_node(CPU)
    group = client.placement_group([CPU])
    assert group.wait()
    gcs_cluster.kill_daemon()
    group.validate_submission(CPU)
    with group.executor() as pool:
        assert list(pool.map(abs, [-1, -2])) == [1, 2]
    assert group.run(time.time)[0] > 0
    script = "import pickle, sys; group = pickle.loads(bytes.fromhex(sys.argv[1]))\n"
    script += "print(group.executor().submit(abs, -3).result())"
    assert start(gcs_cluster, "-c", script, pickle.dumps(group).hex()).communicate()[0] == "3\n"


def test_ten_thousand_submissions_cause_no_call_to_the_daemon():
    def calls():
        counts = scrape(cluster).items()
        # The node's heartbeats go on whatever is submitted.
        return sum(n for key, n in counts if "gcs_rpcs_total" in key and "ReportAgent" not in key)

    with LocalCluster(metrics_listen="127.0.0.1:0") as cluster:
        cluster.add_node({"CPU": 2})
        group = cluster.client().placement_group([{"CPU": 2}])
        before = calls()
        with group.executor() as pool:
            assert sum(pool.map(abs, range(10_000))) == 49_995_000
        assert calls() == before
        group.table()
        assert calls() == before + 1


def test_a_stream_of_small_tasks_does_not_starve_a_larger_one(place, marks):
    def relay(n):
        """Ends only once the next has begun, or the bundle has been held for a while."""
        marks.set(n)
        deadline = time.monotonic() + 0.5
        while not marks.has(n + 1) and time.monotonic() < deadline:
            time.sleep(0.01)
        time.sleep(0.05)

    group = place([{"CPU": 2}])
    with group.executor() as small, group.executor({"CPU": 2}) as large:
        for n in range(200):
            small.submit(relay, n)
        marks.wait(2)
        assert not large.submit(marks.has, 199).result()
        small.shutdown(cancel_futures=True)


def test_a_submitter_that_is_slow_to_take_its_turns_is_not_starved(place, marks, monkeypatch):
    def step(n):
        marks.set(n)
        time.sleep(0.05)

    group = place([CPU])
    with group.executor() as near, group.executor() as far:
        far.submit(int).result()
        (route,) = far._dispatcher._routing.routes.values()
        turn = route._queue_changed
        monkeypatch.setattr(
            route, "_queue_changed", lambda *a: timers.call_later(0.3, lambda: turn(*a))
        )
        for n in range(400):
            near.submit(step, n)
        marks.wait(0)
        assert not far.submit(marks.has, 399).result()
        near.shutdown(cancel_futures=True)


def test_a_hold_for_a_large_task_lapses_when_small_ones_wait_for_each_other(place, marks):
    group = place([{"CPU": 2}])
    with group.executor() as small, group.executor({"CPU": 2}) as large:
        first = small.submit(marks.hold, "first", until="passed")
        marks.wait("first")
        waiting = large.submit(int)
        eventually(lambda: not waiting.running())
        small.submit(marks.hold, "passed", until="last")
        first.result()
        small.submit(marks.set, "last")
        assert waiting.result() == 0
