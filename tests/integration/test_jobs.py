"""Jobs: their records, restarts, arrays and dependencies, and how they are stopped."""

import asyncio
import os
import resource
import signal
import sys
from contextlib import nullcontext

import psutil
import pytest

import gcs_client
from gcs.testing import LocalCluster
from gcs_client import JobRecord
from gcs_client.pages import collect
from gcs_protos.v1.job_pb2 import JobAttempt, RankStatus
from gcs_protos.v1.run_service_pb2 import (
    ListJobsRequest,
    ListJobsResponse,
    ReadSnapshotRequest,
    ReadSnapshotResponse,
)
from gcs_protos.v1.work_pb2 import RunSpec
from tests.integration.marks import is_running
from tests.integration.working import node_of
from tests.waiting import eventually

CPU = {"CPU": 1}
HOLD = "echo $$ > $GCS_RESTART_COUNT-$RANK; until [ -e go ]; do sleep 0.02; done"


@pytest.fixture
def jobs(two_nodes, request):
    """A client of the module's cluster, with a namespace of its own."""
    with two_nodes.client(namespace=request.node.name) as client:
        yield client
        for job in client.jobs(state=["pending", "running"]):
            job.cancel(kill=True)


def outcomes(job):
    return [JobAttempt.Outcome.Name(attempt.outcome) for attempt in job.record.attempts]


def rank_states(job):
    return [RankStatus.State.Name(rank.state) for rank in job.record.attempts[-1].ranks]


def test_a_record_tells_what_ran_where_and_how_it_ended(jobs):
    script = "echo $GCS_JOB_ID $WORD; [ $RANK = 1 ] && exit 7; exec sleep 600"
    job = jobs.submit(script, [CPU] * 2, "STRICT_SPREAD", "train", env={"WORD": "hunter2"})
    assert job.result(60) == 7 and job.state() == "FAILED"
    record, names = job.record, {node.node_id: node.name for node in jobs.nodes()}
    first, second = (node.endpoint for node in record.attempts[0].nodes)
    assert f"({names[second.node_id]}) exited with code 7" in record.reason
    assert (outcomes(job), rank_states(job)) == (["FAILED"], ["STOPPED", "FAILED"])
    assert first.name == names[first.node_id] != second.name
    assert record.submit_time <= record.start_time <= record.end_time
    assert dict(record.spec.env) == {"WORD": ""} and b"hunter2" not in record.SerializeToString()
    assert job.logs(rank=1) == f"{job.id} hunter2\n"
    assert jobs.get_job("train") == jobs.get_job(job.id[:6]) == job and job.owner
    assert jobs.list_placement_groups() == []


def test_jobs_are_listed_by_state_age_and_namespace(jobs, two_nodes):
    ended = [jobs.submit(f"exit {code}") for code in (0, 1)]
    assert [job.result(60) for job in ended] == [0, 1]
    ended.sort(key=lambda job: job.record.end_time)
    waiting = [jobs.submit("true", [{"TPU": 1}]) for _ in range(3)]
    waiting[0].cancel()
    assert jobs.jobs() == [*waiting[::-1], *ended[::-1]]
    assert jobs.jobs(limit=3) == waiting[::-1] and jobs.jobs(since=0) == waiting[:0:-1]
    assert [job.record.exit_code for job in jobs.jobs(state="failed", since=3600)] == [1]
    request = ListJobsRequest(namespace=jobs.api.namespace, page_size=1)
    paged = collect(jobs.api.call, request, ListJobsResponse, lambda page: page.jobs).result()
    assert paged == [job.record for job in jobs.jobs()]
    assert two_nodes.client(namespace="other").jobs() == []


def test_any_failure_is_restarted_until_no_restart_is_left(jobs):
    job = jobs.submit(
        '[ "$RANK$GCS_RESTART_COUNT" != 10 ] || kill -ABRT $$', [CPU] * 2, max_restarts=5
    )
    assert job.result(60) == 0 and outcomes(job) == ["FAILED", "SUCCEEDED"]
    job = jobs.submit("echo $GCS_RESTART_COUNT; exit 3", max_restarts=2)
    assert job.result(60) == 3 and job.logs() == "0\n1\n2\n" and job.logs(attempt=1) == "1\n"
    assert "no restart is left" in job.record.reason


def test_silence_from_every_rank_is_a_failure(jobs):
    job = jobs.submit("[ $GCS_RESTART_COUNT = 1 ] || sleep 600", stall_timeout=1.5, max_restarts=1)
    assert job.result(60) == 0 and "no rank wrote" in job.record.attempts[0].cause
    talk = "[ $RANK = 0 ] && exit; for n in $(seq 80); do echo; sleep 0.05; done"
    assert jobs.submit(talk, [CPU] * 2, stall_timeout=3).result(60) == 0


def test_a_cancelled_job_has_notice_and_its_grace_period_unless_it_is_killed(jobs, marks):
    script = f"trap 'echo $$ > saving; until [ -e saved ]; do sleep 0.02; done; exit' USR1; {HOLD}"
    keywords = {"cwd": marks.folder, "grace_period": 3600, "notice_signal": "USR1"}
    job = jobs.submit(script, max_restarts=3, **keywords)
    marks.wait("0-0")
    job.cancel()
    pid = marks.wait("saving")
    assert job.state() == "RUNNING" and is_running(pid)
    job.cancel(kill=True)
    assert job.result(60) == 1 and job.state() == "CANCELLED" and not is_running(pid)
    assert outcomes(job) == ["CANCELLED"] and "cancelled it" in job.record.reason


def test_a_job_that_outstays_its_cancellation_is_killed_and_python_sees_the_notice(jobs, marks):
    code = """if True:
        import gcs_client, pathlib, signal, time
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        pathlib.Path("ready").write_text("1")
        print(gcs_client.context().notice.wait())
        time.sleep(600)
    """
    job = jobs.submit([sys.executable, "-c", code], cwd=marks.folder, grace_period=2)
    marks.wait("ready")
    job.cancel()
    assert job.result(60) == 1 and job.logs() == "True\n"
    assert job.record.attempts[0].ranks[0].exit_code == -signal.SIGKILL


def test_a_time_limit_gives_notice_and_fails_the_job(jobs):
    job = jobs.submit(
        "trap 'echo saved; exit' TERM; sleep 600 & wait", time_limit=3600, grace_period=3597
    )
    assert job.result(60) == 1 and job.state() == "FAILED"
    assert "time limit" in job.record.reason and job.logs() == "saved\n"
    assert job.record.attempts[0].cause == "the gang gave way to a notice of its time limit"


def test_a_job_after_another_asks_for_nothing_until_that_has_succeeded(jobs, marks):
    first = jobs.submit(HOLD, name="first", cwd=marks.folder)
    second = jobs.submit("exit 4", name="second", after="first")
    third = jobs.submit("true", after=[first, second])
    fourth = jobs.submit("true", array=2, after=third)
    assert [group.name for group in jobs.list_placement_groups()] == ["first"]
    assert second.record.reason == "waiting for first to succeed"
    marks.set("go")
    assert [job.result(60) for job in (first, second, third, fourth)] == [0, 4, 1, 1]
    assert (third.state(), fourth.state()) == ("CANCELLED",) * 2 and "second" in third.record.reason
    assert jobs.submit("true", after="first").result(60) == 0
    assert jobs.submit("true", after="second").record.state == JobRecord.CANCELLED
    assert third.rerun().record.state == JobRecord.CANCELLED
    mended = jobs.submit(
        "until [ -e mended ]; do sleep 0.02; done", name="second", cwd=marks.folder
    )
    again = third.rerun()
    assert again.record.after == [mended.id]
    marks.set("mended")
    assert again.result(60) == 0


def test_a_members_name_never_means_another_job(jobs):
    assert jobs.submit("true", name="u", array=2).result(60) == 0
    array = jobs.submit("true", [{"TPU": 1}], name="u", array="0-1%1")
    assert array.state() == "PENDING" and jobs.get_job("u_0").record.array_id == array.id
    with pytest.raises(gcs_client.FailedPrecondition, match="has not been made yet"):
        jobs.submit("true", after="u_1")
    with pytest.raises(gcs_client.AlreadyExists, match="'u_1'"):
        jobs.submit("true", name="u_1")
    array.cancel(), array.result(60)
    with pytest.raises(gcs_client.FailedPrecondition, match="was never made"):
        jobs.get_job("u_1")
    assert jobs.submit("true", [{"TPU": 1}], name="u_1") == jobs.get_job("u_1")
    with pytest.raises(gcs_client.AlreadyExists, match="'u_1'"):
        jobs.submit("true", name="u", array=2)


def test_an_array_keeps_to_its_limit_and_each_member_has_its_own_group(jobs, marks):
    script = (
        "echo $$ > $GCS_ARRAY_INDEX; until [ -e go ]; do sleep 0.02; done; "
        "exit $((GCS_ARRAY_INDEX == 7))"
    )
    array = jobs.submit(
        script,
        [{"TPU": 1}],
        name="sweep",
        fallback_options=[{"bundles": [CPU]}],
        array="1,3-9:2%2",
        cwd=marks.folder,
    )
    marks.wait(1), marks.wait(3)
    eventually(lambda: array.state() == "RUNNING")
    assert [group.name for group in jobs.list_placement_groups()] == ["sweep_1", "sweep_3"]
    marks.set("go")
    assert array.result(60) == 1 and jobs.jobs() == [array]
    assert (array.record.array.succeeded, array.record.array.failed) == (4, 1)
    (failed,) = jobs.api.list_jobs(array_id=array.id, states="failed").result()
    assert (failed.name, failed.attempts[0].option_index) == ("sweep_7", 1)
    assert jobs.get_job("sweep_7").rerun().result(60) == 1


def test_cancelling_an_array_stops_its_members_and_starts_no_more(jobs, marks):
    array = jobs.submit(
        "echo $$ > $GCS_ARRAY_INDEX; exec sleep 600", array="0-999%2", cwd=marks.folder
    )
    pids = marks.wait(0), marks.wait(1)
    array.cancel()
    assert array.result(60) == 1 and not any(map(is_running, pids))
    assert (array.record.array.submitted, array.record.array.cancelled) == (2, 2)


def test_jobs_take_turns_in_a_group_and_each_has_its_own_log(jobs):
    group = jobs.placement_group([CPU], name="kept")
    first, second = (jobs.submit(["echo", word], group=group) for word in ("one", "two"))
    assert (first.result(60), second.result(60)) == (0, 0)
    assert (first.logs(), second.logs()) == ("one\n", "two\n")
    assert jobs.get_job("kept") == jobs.get_job(group.id) in (first, second)
    held = jobs.submit("sleep 600", group=group)
    with pytest.raises(gcs_client.FailedPrecondition, match="has not ended"):
        jobs.api.start_run(group.id, RunSpec(command=["true"])).result()
    jobs.remove_placement_group(group)
    assert held.result(60) == 1 and "was removed" in held.record.reason


def test_jobs_that_wait_their_turn_keep_their_order_through_the_loss_of_daemon_and_node(
    gcs_cluster, client, marks
):
    node = gcs_cluster.add_node(CPU)
    group = client.placement_group([CPU], name="shared", repair_timeout=0)
    first = client.submit(HOLD, group=group, cwd=marks.folder)
    gate = client.submit("true", [{"TPU": 1}])
    gated = client.submit("true", group=group, after=gate)
    later = [client.submit(f"echo {n} >> order", group=group, cwd=marks.folder) for n in range(6)]
    assert {job.record.reason for job in later} == {"waiting for the earlier jobs of its group"}
    with pytest.raises(ValueError, match="has 8 jobs that have not ended"):
        client.get_job("shared")
    later.pop(0).cancel()
    marks.wait("0-0")
    gcs_cluster.kill_daemon()
    gcs_cluster.start_daemon()
    gcs_cluster.add_node(CPU)
    node.kill()
    assert [job.result(60) for job in (first, *later)] == [1, 0, 0, 0, 0, 0]
    assert (marks.folder / "order").read_text().split() == ["1", "2", "3", "4", "5"]
    assert gated.state() == "PENDING"
    gcs_cluster.add_node({"TPU": 1})
    assert gated.result(60) == 0


def test_a_log_keeps_its_writers_apart_and_has_no_other_rank_or_attempt(jobs):
    job = jobs.submit("printf a$RANK", [CPU] * 2, after=None)
    assert job.result(60) == 0 and sorted(job.logs().split()) == ["a0", "a1"]
    with pytest.raises(ValueError, match="rank: is 2, and the job's last is 1"):
        job.logs(rank=2)
    with pytest.raises(ValueError, match="attempt: is 1, and the job's last is 0"):
        job.logs(attempt=1)


def test_pwd_is_the_folder_in_which_a_rank_starts(jobs, tmp_path):
    job = jobs.submit(["printenv", "PWD", "OLDPWD"], cwd=tmp_path)
    assert (job.result(60), job.logs()) == (1, f"{tmp_path}\n")


def test_an_array_lists_its_members(jobs):
    array = jobs.submit("exit $((GCS_ARRAY_INDEX % 2))", name="odd", array=4)
    assert array.result(60) == 1 and len(array.members()) == 4
    assert [job.name for job in array.members(state="failed")] == ["odd_1", "odd_3"]


def test_a_refused_job_changes_nothing(jobs):
    jobs.submit("true", [{"TPU": 1}], name="taken")
    jobs.placement_group([CPU], name="group")
    for error, cause, keywords in [
        (gcs_client.AlreadyExists, "taken", {"name": "taken", "array": 2}),
        (gcs_client.AlreadyExists, "group", {"name": "group", "after": "taken"}),
        (gcs_client.NotFound, "nothing", {"after": ["taken", "nothing"]}),
        (gcs_client.FailedPrecondition, "gcs exec", {"group": jobs.get_job("taken").id}),
        (gcs_client.NotFound, "no live group", {"group": "0" * 24}),
        (ValueError, "no option of the group has a GPU", {"per": "gpu"}),
        (ValueError, "100,001 indexes", {"array": 100_001}),
        (ValueError, "not an index or a range", {"array": "5-1"}),
        (ValueError, "write 0-4 for so many jobs", {"array": "5"}),
        (ValueError, "limit after %", {"array": "1-5%0"}),
        (ValueError, "bytes of members", {"array": 100_000, "env": {"A": "a" * 2000}}),
        (ValueError, "command and env", {"env": {"A": "a" * (1 << 20)}}),
        (ValueError, "'' is not a folder", {"workdir": ""}),
        (ValueError, "stall_timeout", {"stall_timeout": -1}),
        (ValueError, "did you mean 'priority'", {"prority": 1}),
        (ValueError, "no other argument", {"group": "0" * 24, "priority": 1}),
    ]:
        with pytest.raises(error, match=cause):
            jobs.submit("true", **keywords)
    assert (len(jobs.jobs()), len(jobs.list_placement_groups())) == (1, 2)


def test_asyncio_has_jobs_too(two_nodes, marks):
    async def main():
        async with gcs_client.aio.connect(two_nodes.address, token=two_nodes.token) as client:
            job = await client.submit(f"echo hello; {HOLD}", cwd=marks.folder)
            await asyncio.to_thread(marks.wait, "0-0")
            with pytest.raises(TimeoutError):
                await job.result(0.01)
            await asyncio.wrap_future(client.api.wait_job(job.id, until_started=True))
            assert (await job.exec("cat; echo $RANK", input=b"rank ")).stdout == b"rank 0\n"
            marks.set("go")
            assert (await job.result(), await job.logs()) == (0, "hello\n")
            assert await client.jobs(limit=1) == [job]

    asyncio.run(main())


def test_a_job_whose_end_was_lost_with_its_node_never_runs_again(gcs_cluster, client, marks):
    first, second = gcs_cluster.add_nodes(2, {"CPU": 2})
    alone = client.submit(f"echo >> starts; {HOLD}", cwd=marks.folder)
    pid = marks.wait("0-0")
    doomed = node_of(client.get_placement_group(alone.id), (first, second), 0)
    script = (
        "echo $$ > pair-$RANK; until [ -e go ]; do sleep 0.02; done; echo alive; "
        "echo $$ > said-$RANK; exec sleep 600"
    )
    pair = client.submit(script, [CPU] * 2, "STRICT_SPREAD", cwd=marks.folder)
    pids = marks.wait("pair-0"), marks.wait("pair-1")

    gcs_cluster.kill_daemon()
    marks.set("go")
    marks.wait("said-0"), marks.wait("said-1")
    eventually(lambda: not is_running(pid))
    doomed.kill()
    gcs_cluster.daemons[0]._settings["node_timeout"] = 3
    gcs_cluster.start_daemon()
    gcs_cluster.add_node({"CPU": 2})

    for job in (alone, pair):
        assert (
            job.result(60) == 1 and outcomes(job) == ["UNKNOWN"] and "unknown" in job.record.reason
        )
    assert "cannot connect" not in alone.record.reason
    assert (marks.folder / "starts").read_text() == "\n"
    assert sorted(rank_states(pair)) == ["STOPPED", "UNKNOWN"] and pair.logs() == "alive\n"
    assert not any(map(is_running, pids))


def test_a_jobs_own_group_moves_at_once_after_a_loss(gcs_cluster, client, marks):
    nodes = gcs_cluster.add_nodes(2, CPU)
    fallback = [{"bundles": [CPU]}]
    job = client.submit(
        HOLD, [CPU] * 2, fallback_options=fallback, max_restarts=1, cwd=marks.folder
    )
    marks.wait("0-0"), marks.wait("0-1")
    assert client.get_placement_group(job.id).table().policy.repair_timeout == 0
    nodes[0].kill()
    marks.wait("1-0")
    marks.set("go")
    assert job.result(60) == 0 and [a.option_index for a in job.record.attempts] == [0, 1]
    patient = client.submit("true", [CPU] * 2, repair_timeout=60)
    assert client.get_placement_group(patient.id).table().policy.repair_timeout == 60


def test_an_error_of_the_agents_own_fails_the_job(gcs_cluster, client, start):
    broken = "import gcs.cli, gcs.agent.execution.ranks as r; del r.Rank.start; gcs.cli.main()"
    start(gcs_cluster, "-c", broken, "node", "--no-detect", "--cpus=1").stdout.readline()
    job = client.submit("true", max_restarts=1)
    assert job.result(60) == 1 and outcomes(job) == ["FAILED"] * 2
    assert "could not be started: AttributeError" in job.record.reason


def test_jobs_cost_the_daemon_no_thread_or_descriptor(gcs_cluster, client):
    gcs_cluster.add_node({"CPU": 40})
    assert client.submit("true").result(60) == 0
    daemon = psutil.Process(gcs_cluster.daemon_pid)
    threads, limit = daemon.num_threads(), daemon.num_fds() + 16
    daemon.rlimit(resource.RLIMIT_NOFILE, (limit, limit))
    array = client.submit("echo; exec sleep 600", array=300)
    eventually(
        lambda: len(client.api.list_jobs(array_id=array.id, states="running").result()) == 40
    )
    assert daemon.num_threads() < threads + 16 and gcs_cluster.client(timeout=10).jobs(limit=1) == [
        array
    ]


def test_waiting_jobs_and_records_outlast_the_daemon_until_their_retention_ends(tmp_path, marks):
    with LocalCluster(tmp_path / "data") as cluster:
        client = cluster.client()
        first = client.submit(["echo", "$WORD"], name="first")
        array = client.submit(
            "echo $WORD$GCS_ARRAY_INDEX", name="a", array="0-2%1", after=first, env={"WORD": "w"}
        )
        cluster.kill_daemon(), cluster.start_daemon()
        cluster.add_node(CPU)
        assert array.result(60) == 0
        cluster.kill_daemon(), cluster.start_daemon()
        assert client.jobs() == [array, first] and client.get_job("a_2").logs() == "w2\n"
    with LocalCluster(tmp_path / "data", job_retention=0.5) as cluster:
        eventually(lambda: not cluster.client().jobs())


def test_only_those_who_may_run_work_in_its_group_reach_a_jobs_log_files_and_ranks(
    jobs, two_nodes, tmp_path
):
    (tmp_path / "file").write_text("private")
    namespace, name = jobs.api.namespace, os.urandom(4).hex()
    owner = jobs.create_token(f"{name}-0", "user", namespace=namespace)
    with gcs_client.Client(two_nodes.address, token=owner) as user:
        job, other = (user.submit("cat file; sleep 600", workdir=tmp_path) for _ in range(2))
    jobs.api.wait_job(job.id, until_started=True).result(60)
    job = jobs.get_job(job.id)
    fetch = ReadSnapshotRequest(namespace=namespace, snapshot_id=job.record.spec.cwd.snapshot_id)
    attempts = [
        lambda api: list(api.read_run_log(job.id)),
        lambda api: api.call(fetch, ReadSnapshotResponse).result(),
        lambda api: gcs_client.Job(api, job.record).exec("true"),
    ]
    tokens = {
        jobs.create_token(f"{name}-1", "user", namespace=namespace): True,
        jobs.api.group_token(job.id).result().reveal(): True,
        jobs.create_token(f"{name}-2", "user", namespace="elsewhere"): False,
        jobs.create_token(f"{name}-3", "read-only"): False,
        jobs.create_token(f"{name}-4", "node"): False,
    }
    for token, allowed in tokens.items():
        with gcs_client.Client(two_nodes.address, token=token) as caller:
            for attempt in attempts:
                with nullcontext() if allowed else pytest.raises(gcs_client.PermissionDenied):
                    attempt(caller.api)
    with gcs_client.Client(two_nodes.address, token=[*tokens][1]) as holder:
        for typed in (other.id, "no-such-job"):
            with pytest.raises(gcs_client.PermissionDenied):
                holder.get_job(typed)
        (tmp_path / "file").write_text("another's")
        fetch.snapshot_id = jobs.api.send_workdir(tmp_path, other.id).result()
        with pytest.raises(gcs_client.PermissionDenied):
            holder.api.call(fetch, ReadSnapshotResponse).result()
    with gcs_client.Client(two_nodes.address, token=[*tokens][2]) as stranger:
        assert stranger.api.list_jobs(all_namespaces=True).result() == []
        with pytest.raises(gcs_client.NotFound):
            stranger.get_job(job.id[:8])
        for write in (stranger.api.cancel_job, stranger.api.rerun_job):
            assert type(write(job.id).exception()) is gcs_client.PermissionDenied
        stolen = RunSpec(command=["true"], cwd=job.record.spec.cwd)
        own = stranger.placement_group([CPU])
        assert type(stranger.api.start_run(own.id, stolen).exception()) is gcs_client.NotFound
