"""`gcs run` and `gcs logs`."""

import signal
from contextlib import closing

import pytest

from gcs.testing import LocalCluster
from tests.integration.marks import is_running
from tests.integration.relay import Relay
from tests.integration.working import node_of
from tests.waiting import eventually

GCS = ("-m", "gcs")
TRAINING = """
    echo "launch $GCS_RESTART_COUNT of $WORLD_SIZE"
    echo $$ > $GCS_RESTART_COUNT-$RANK
    until [ -e speak ]; do sleep 0.02; done
    echo "spoke in launch $GCS_RESTART_COUNT"; echo $$ > spoke
    until [ -e go-$GCS_RESTART_COUNT ]; do sleep 0.02; done
    exit 3
"""


def finish(child):
    out, err = child.communicate()
    return child.returncode, out, err


def test_output_is_labelled_the_exit_code_passed_on_and_the_group_removed(two_nodes, start, place):
    flags = ["-b", "CPU=99", "--fallback", "2xGPU=1", "--per", "gpu", "-e", "WORD", "-e", "B=c=d"]
    script = "echo $GCS_OPTION_INDEX $WORD $B"
    code, out, _ = finish(start(two_nodes, *GCS, "run", *flags, "--", "sh", "-c", script, WORD="w"))
    assert (code, sorted(out.splitlines())) == (0, ["[rank 0] 1 w c=d", "[rank 1] 1 w c=d"])
    code, _, err = finish(start(two_nodes, *GCS, "run", "--", "sh", "-c", "kill -SEGV $$"))
    assert code == 128 + signal.SIGSEGV and "rank 0 on node" in err
    assert place.client.list_placement_groups() == []


def test_flags_after_the_program_are_its_own(two_nodes, start):
    run = start(two_nodes, *GCS, "run", "-b", "CPU=1", "echo", "-d", "--name", "x", "--", "-h")
    assert finish(run)[:2] == (0, "[rank 0] -d --name x -- -h\n")


def test_an_existing_group_is_used_and_left(two_nodes, start, place):
    group = place([{"CPU": 1}], name="kept")
    command = ("--", "sh", "-c", "echo $GCS_GROUP_ID; exit 9")
    expected = (9, f"[rank 0] {group.id}\n")
    assert finish(start(two_nodes, *GCS, "run", "-g", "kept", *command))[:2] == expected
    assert finish(start(two_nodes, *GCS, "run", "-g", "kept", "--detach", *command))[0] == 0
    assert finish(start(two_nodes, *GCS, "logs", "--follow", "kept"))[:2] == expected
    code, _, err = finish(start(two_nodes, *GCS, "run", "-g", "kept", "-b", "CPU=1", *command))
    assert code == 2 and "--group" in err
    assert group.table().state == group.table().CREATED


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_cleans_up(two_nodes, start, place, marks, number):
    script = "trap 'echo tidy; exit' TERM; sleep 600 & echo $! > child; wait"
    run = start(two_nodes, *GCS, "run", "--cwd", marks.folder, "--", "sh", "-c", script)
    child = marks.wait("child")
    run.send_signal(number)
    assert finish(run)[:2] == (128 + number, "[rank 0] tidy\n")
    assert not is_running(child) and place.client.list_placement_groups() == []


def test_a_detached_run_outlives_its_client_the_daemon_and_all_of_its_nodes(
    gcs_cluster, client, start, marks
):
    nodes = gcs_cluster.add_nodes(2, {"CPU": 1, "big": 1})
    flags = ["-d", "--name=job", "-b", "2xCPU=1,big=1", "--fallback=CPU=1", "--max-restarts=1"]
    command = ["--cwd", marks.folder, "--", "sh", "-c", TRAINING]
    assert finish(start(gcs_cluster, *GCS, "run", *flags, *command))[0] == 0
    ranks = marks.wait("0-0"), marks.wait("0-1")
    follower = start(gcs_cluster, *GCS, "logs", "--follow", "job")
    lines = [follower.stdout.readline() for _ in range(2)]

    gcs_cluster.kill_daemon()
    marks.set("speak")
    marks.wait("spoke")
    gcs_cluster.start_daemon()
    lines += [follower.stdout.readline() for _ in range(2)]
    assert all(map(is_running, ranks))

    group = client.get_placement_group("job")
    node_of(group, nodes, 0).kill()
    for node in nodes:
        node.kill()
    gcs_cluster.add_node({"CPU": 1})
    marks.wait("1-0")
    marks.set("go-1")
    lines += follower.stdout.readlines()
    assert follower.wait() == 3
    assert sorted(lines) == [
        "[rank 0] launch 0 of 2\n",
        "[rank 0] launch 1 of 1\n",
        "[rank 0] spoke in launch 0\n",
        "[rank 0] spoke in launch 1\n",
        "[rank 1] launch 0 of 2\n",
        "[rank 1] spoke in launch 0\n",
    ]
    assert group.table().removal_cause == "its job ended with exit code 3"

    gcs_cluster.kill_daemon()
    gcs_cluster.start_daemon()
    code, out, err = finish(start(gcs_cluster, *GCS, "logs", "job"))
    assert (code, out) == (0, "".join(lines)) and "exited with code 3" in err


def test_a_detached_run_goes_on_under_a_standby_which_also_restarts_it(database, start, marks):
    with LocalCluster(store=database, daemons=2) as cluster:
        node = cluster.add_node({"CPU": 1})
        flags = ["-d", "--name=job", "--max-restarts=1", "--cwd", marks.folder]
        assert finish(start(cluster, *GCS, "run", *flags, "--", "sh", "-c", TRAINING))[0] == 0
        rank, group = marks.wait("0-0"), cluster.client().get_placement_group("job")
        follower = start(cluster, *GCS, "logs", "--follow", "job")
        assert follower.stdout.readline() == "[rank 0] launch 0 of 1\n"

        cluster.kill_daemon()
        marks.set("speak")
        assert "[rank 0] spoke in launch 0\n" in follower.stdout
        assert is_running(rank) and marks.wait("0-0") == rank

        node.kill()
        cluster.add_node({"CPU": 1})
        marks.set("go-1")
        assert follower.stdout.read() == "[rank 0] launch 1 of 1\n[rank 0] spoke in launch 1\n"
        assert follower.wait() == 3
        assert group.table().removal_cause == "its job ended with exit code 3"


def test_a_detached_run_that_saves_across_a_daemons_restart_spends_no_restart(
    gcs_cluster, client, start, marks
):
    script = """
        [ $GCS_RESTART_COUNT = 1 ] && exit 7
        trap 'echo $$ > saving; until [ -e saved ]; do sleep 0.02; done; echo saved; exit' TERM
        echo $$ > running; sleep 600 & wait
    """
    gcs_cluster.add_node({"CPU": 1})
    group = client.placement_group([{"CPU": 1}], lifetime="detached", grace_period=3600)
    flags = ["-d", "-g", group.id, "--cwd", marks.folder]
    assert finish(start(gcs_cluster, *GCS, "run", *flags, "--", "sh", "-c", script))[0] == 0
    marks.wait("running")
    group.pause()
    marks.wait("saving")
    gcs_cluster.kill_daemon()
    gcs_cluster.start_daemon()
    marks.set("saved")
    eventually(lambda: group.table().state == group.table().PAUSED)
    group.resume()
    assert finish(start(gcs_cluster, *GCS, "logs", "-f", group.id))[0] == 7


def test_removing_its_group_ends_a_detached_run_whose_log_is_private(
    two_nodes, start, place, marks
):
    command = ["--cwd", marks.folder, "--", "sh", "-c", "echo $$ > rank; exec sleep 600"]
    assert finish(start(two_nodes, *GCS, "run", "-d", "--name=doomed", *command))[0] == 0
    pid, group = marks.wait("rank"), place.client.get_placement_group("doomed")
    stranger = place.client.create_token("stranger", "user", namespace="elsewhere")
    for arguments in (("logs", group.id), ("run", "-d", "-g", group.id, "true")):
        assert finish(start(two_nodes, *GCS, *arguments, GCS_TOKEN=stranger))[0] == 6
    place.client.remove_placement_group(group)
    code, _, err = finish(start(two_nodes, *GCS, "logs", "-f", "doomed"))
    assert code == 1 and "was removed" in err
    eventually(lambda: not is_running(pid))


def test_signals_reach_the_ranks_and_only_a_second_one_cuts_their_saving_short(
    two_nodes, start, marks
):
    script = """
        trap 'echo $$ > poked' USR1
        trap 'echo $$ > saving; until [ -e saved ]; do sleep 0.02; done; exit' USR2
        echo $$ > rank; echo ready; while :; do sleep 0.02; done
    """
    flags = ["--cwd", marks.folder, "--grace-period=1h", "--notice-signal=USR2"]
    run = start(two_nodes, *GCS, "run", *flags, "--", "sh", "-c", script)
    assert run.stdout.readline() == "[rank 0] ready\n"
    run.send_signal(signal.SIGUSR1)
    marks.wait("poked")
    run.send_signal(signal.SIGTERM)
    pid = marks.wait("saving")
    assert is_running(pid) and run.poll() is None
    run.send_signal(signal.SIGINT)
    assert finish(run)[0] == 128 + signal.SIGTERM and not is_running(pid)


def test_an_attached_job_lasts_as_long_as_its_clients_lease(start, marks):
    script = (
        "trap 'echo $$ > noticed; exit' TERM; echo $$ > rank; echo a; until [ -e go ]; "
        "do sleep 0.02; done; echo b; sleep 600 & wait"
    )
    with LocalCluster(lease_grace=4) as cluster, closing(Relay(cluster.address)) as relay:
        cluster.add_node({"CPU": 1})
        command = ["--cwd", marks.folder, "--name=job", "--", "sh", "-c", script]
        run = start(cluster, *GCS, "run", *command, GCS_ADDRESS=relay.address)
        assert run.stdout.readline() == "[rank 0] a\n"
        relay.cut()
        marks.set("go")
        assert run.stdout.readline() == "[rank 0] b\n" and not marks.has("noticed")
        run.kill()
        job = cluster.client().get_job("job")
        assert job.result(60) == 1 and "lease expired" in job.record.reason
        assert not is_running(marks.wait("noticed"))


def test_the_ranks_of_a_program_last_for_lease_grace_without_it(start, marks):
    program = (
        "import gcs_client, sys; "
        "gcs_client.connect().get_placement_group('kept').run('echo $$ > rank; "
        "exec sleep 600', cwd=sys.argv[1])"
    )
    with LocalCluster(lease_grace=0.2) as cluster:
        cluster.add_node({"CPU": 1})
        group = cluster.client().placement_group([{"CPU": 1}], name="kept")
        run = start(cluster, "-c", program, marks.folder)
        pid = marks.wait("rank")
        run.kill()
        assert group.run(["true"]) == [0] and not is_running(pid)
