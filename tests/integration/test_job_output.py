"""A job's output: live, complete, bounded, and never in the way."""

import os
import re
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import psutil
import pytest

from gcs.testing import LocalCluster
from tests.integration.marks import is_running
from tests.waiting import eventually

CPU = {"CPU": 1}
GCS = ("-m", "gcs")
MIB = 1 << 20
FLOOD = """
    [ $RANK = 0 ] && echo $$ > flood && exec yes $(seq -s "" 100)
    until [ -e go ]; do sleep 0.02; done; exit 7
"""


def size_of(folder, pattern):
    return sum(path.stat().st_size for path in folder.glob(pattern))


@pytest.mark.parametrize("driver", ["daemon", "client"])
def test_a_gang_is_stopped_while_nobody_reads_its_output(two_nodes, start, marks, driver):
    program = f"""if True:
        import gcs_client, sys
        group = gcs_client.connect().placement_group([{CPU}] * 2)
        try:
            group.run({FLOOD!r}, cwd=sys.argv[1])
        except gcs_client.RankFailed as failure:
            sys.exit(failure.exit_code)
    """
    command = (*GCS, "run", "-b", "2xCPU=1", "--cwd", marks.folder, "sh", "-c", FLOOD)
    run = start(two_nodes, *(command if driver == "daemon" else ("-c", program, marks.folder)))
    pid = marks.wait("flood")
    assert run.stdout.readline() == (line := f"[rank 0] {''.join(map(str, range(1, 101)))}\n")
    marks.set("go")
    eventually(lambda: not is_running(pid))
    assert set(run.stdout.readlines()[:-1]) == {line}
    assert run.wait() == 7 and "dropped" not in run.stderr.read()


def test_output_is_live_and_whole_up_to_the_moment_of_a_kill(place, marks):
    script = """
        printf 'no end'; until [ -e go ]; do sleep 0.02; done
        seq 50000; echo $$ > said; sleep 600
    """
    job = place.client.submit(script, cwd=marks.folder)
    eventually(lambda: job.logs() == "no end")
    marks.set("go")
    marks.wait("said")
    place.client.remove_placement_group(job.id)
    assert job.result(60) == 1
    assert job.logs() == "no end" + "".join(f"{n}\n" for n in range(1, 50_001))
    assert (job.logs(tail=2), job.logs(tail=0)) == ("49999\n50000\n", "")
    assert job.logs(tail=30_000).splitlines()[0] == "20001"


def test_a_reader_that_has_stopped_is_sent_nothing_more(place):
    job = place.client.submit("seq -f %01000.0f 8000")
    assert job.result(60) == 0
    feed = place.client.api.read_run_log(job.id, follow=True)
    pages = [feed.get(60)]
    assert job.logs().count("\n") == 8000  # By now, a stream would have brought the rest.
    assert feed._items.qsize() <= 1
    pages += feed
    assert sum(entry.output.lines.count(b"\n") for p in pages for entry in p.entries) == 8000


def test_old_output_goes_and_the_log_says_so_but_an_attached_reader_misses_nothing(start):
    with LocalCluster(spool_limit=32 * MIB) as cluster:
        node, client = cluster.add_node({"CPU": 2}), cluster.client()
        quiet = client.submit("echo quiet")
        assert quiet.result(60) == 0
        before = psutil.Process(node.pid).memory_info().rss
        array = client.submit("seq -f %01023.0f 20000", name="chatty", array=10)
        assert array.result(120) == 0
        remark, *lines = client.get_job("chatty_9").logs().splitlines()
        assert re.fullmatch(r"\(gcs: [\d,]+ bytes of output were dropped here.*", remark)
        assert list(map(int, lines)) == list(range(20_001 - len(lines), 20_001)) != []
        assert quiet.logs() == "quiet\n"
        assert size_of(cluster.data_dir, "spool.db") <= 33 * MIB
        assert psutil.Process(node.pid).memory_info().rss - before < 100 * MIB

        run = start(cluster, *GCS, "run", "seq", "-f", "%01023.0f", "20000")
        assert [int(line[9:]) for line in run.stdout] == list(range(1, 20_001))


def test_output_never_takes_the_room_of_a_database_on_a_small_disk(tmp_path):
    program = """if True:
        import subprocess, sys
        from gcs.testing import LocalCluster
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=80m", "none", sys.argv[1]], check=True)
        with LocalCluster(sys.argv[1]) as cluster:
            cluster.add_node({"CPU": 2})
            client = cluster.client(timeout=20)
            jobs = [client.submit("seq -f %01023.0f 60000") for _ in range(2)]
            assert [job.result(100) for job in jobs] == [0, 0]
            cluster.kill_daemon(), cluster.start_daemon()
            text = jobs[1].logs()
            assert "were dropped" in text and text.endswith("060000\\n"), text[:200]
    """
    isolated = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run([*isolated, "mount", "-t", "tmpfs", "none", tmp_path]).returncode:
        pytest.skip("no small disk can be mounted here")
    subprocess.run([*isolated, sys.executable, "-c", program, tmp_path], check=True)


def test_a_damaged_spool_costs_old_output_and_nothing_else(gcs_cluster, client):
    gcs_cluster.add_node(CPU)
    old = client.submit("echo old")
    assert old.result(60) == 0
    gcs_cluster.daemons[0].stop()
    (gcs_cluster.data_dir / "spool.db").write_bytes(b"not a database" * 1000)
    gcs_cluster.start_daemon()
    new = client.submit("echo new")
    assert new.result(60) == 0 and new.logs() == "new\n" and "output is missing" in old.logs()


def test_after_a_failover_gaps_are_stated_and_the_former_leader_applies_retention(
    database, tmp_path
):
    (tmp_path / "file").write_text("content\n")
    with LocalCluster(store=database, daemons=2) as cluster:
        cluster.add_node(CPU)
        client, former = cluster.client(), cluster.daemons[0]
        ended = client.submit("cat file; seq -f %01023.0f 4000", workdir=tmp_path, name="ended")
        assert ended.result(60) == 0
        (tmp_path / "file").write_text("changed\n")
        waiting = client.submit("cat file", [{"late": 1}], workdir=tmp_path, max_restarts=50)
        former.stop()

        assert re.fullmatch(r"\(gcs: output is missing here: .* which led then\)\n", ended.logs())
        assert client.jobs(state="succeeded") == [client.get_job("ended")] == [ended]
        with pytest.raises(ValueError, match="snapshot of the workdir is missing"):
            ended.rerun()
        cluster.add_node({"late": 1})
        assert waiting.result(60) == 1 and "workdir is missing" in waiting.record.reason
        assert waiting.record.restarts == 0

        assert size_of(former.data_dir, "spool.db") > 3 * MIB
        former._settings["run_retention"] = 1
        former.start()
        eventually(lambda: not former.serves() and pages_kept(former.data_dir) == 0)


def pages_kept(data_dir):
    with closing(sqlite3.connect(data_dir / "spool.db")) as db:
        return db.execute("SELECT count(*) FROM pages").fetchone()[0]


def test_a_tail_counts_a_progress_bar_as_one_line(place):
    job = place.client.submit(r"printf 'a\nb\n'; for n in 1 2 3; do printf '\r%s' $n; done")
    assert job.result(60) == 0
    assert [job.logs(tail=n) for n in (1, 2, 9)] == [f"{s}\r1\r2\r3" for s in ("", "b\n", "a\nb\n")]


def test_ranks_write_on_while_the_daemon_is_frozen(gcs_cluster, client, marks, start):
    agent = (
        "import gcs.cli, gcs.agent.execution.launches as launches; "
        "launches.SILENCE_SECONDS = 0.1; gcs.cli.main()"
    )
    start(gcs_cluster, "-c", agent, "node", "--no-detect", "--cpus=1").stdout.readline()
    script = (
        "echo $$ > ready; until [ -e go ]; do sleep 0.02; done; "
        "seq -f %01023.0f 8000; echo $$ > said"
    )
    job = client.submit(script, cwd=marks.folder)
    marks.wait("ready")
    os.kill(gcs_cluster.daemon_pid, signal.SIGSTOP)
    try:
        marks.set("go")
        marks.wait("said")
    finally:
        os.kill(gcs_cluster.daemon_pid, signal.SIGCONT)
    assert job.result(60) == 0 and len(job.logs()) == 8000 * 1024


def test_a_daemon_that_waits_for_a_reader_keeps_saying_that_it_is_there(gcs_cluster, start):
    agent = """if True:
        import gcs.cli
        from gcs.agent.execution.output import OutputBuffer
        acknowledge, seen = OutputBuffer.acknowledge, set()
        def spy(buffer, cursor):
            if cursor in seen:
                print("repeated", flush=True)
            seen.add(cursor)
            acknowledge(buffer, cursor)
        OutputBuffer.acknowledge = spy
        gcs.cli.main()
    """
    node = start(gcs_cluster, "-c", agent, "node", "--no-detect", "--cpus=1")
    node.stdout.readline()
    start(gcs_cluster, *GCS, "run", "yes", "x" * 1000)
    assert node.stdout.readline() == "repeated\n"
