"""The commands that look at jobs and into them."""

import fcntl
import json
import os
import pty
import re
import struct
import subprocess
import sys
import termios

import pytest

from tests.integration.marks import is_running
from tests.waiting import eventually

GCS = (sys.executable, "-m", "gcs")


@pytest.fixture
def gcs(two_nodes, request, tmp_path):
    """Runs a command in a namespace of the test's own, and returns what it printed."""
    env = os.environ | two_nodes.env | {"GCS_NAMESPACE": request.node.name}

    def gcs(*words, code=0, **keywords):
        done = subprocess.run(
            [*GCS, *words], env=env, cwd=tmp_path, capture_output=True, **keywords
        )
        assert done.returncode == code, done.stderr
        return done.stdout.decode(errors="surrogateescape") + done.stderr.decode()

    gcs.env, gcs.client = env, two_nodes.client(namespace=request.node.name)
    return gcs


def test_a_job_is_submitted_waited_for_listed_described_and_run_again(gcs):
    script = "echo one $RANK; echo two $RANK; exit $((RANK * 5))"
    flags = ["--name=train", "-b", "2xCPU=1", "-e", "KEY=hunter2"]
    assert gcs("run", "-d", *flags, "sh", "-c", script).startswith("started train (")
    assert "train: FAILED, rank 1 on node" in gcs("wait", "--done", "train", code=5)
    assert "FAILED" in gcs("wait", "train", code=3)
    row = gcs("jobs", "--since=1d", "--state=failed").splitlines()[1].split()
    assert (row[1], row[3]) == ("train", "FAILED") and "No jobs" in gcs("jobs", "--state=running")
    described = gcs("jobs", "train") + gcs("jobs", "--json")
    assert "KEY" in described and "hunter2" not in described
    assert re.search(r"^1 +\S+ +\w{8} +FAILED: exited with code 5$", described, re.MULTILINE)
    tail = gcs("logs", "train", "--rank=1", "--tail=1", "--timestamps").splitlines()[0]
    assert re.fullmatch(r"[\d-]{10} [\d:.]{12} \[rank 1\] two 1", tail)
    again = json.loads(gcs("rerun", "train", "--json"))
    gcs("logs", "-f", again["job_id"], code=5)
    assert gcs("jobs", "-q").split()[1] == again["job_id"]


def test_a_job_that_cannot_start_is_queued_with_the_reason_until_it_is_cancelled(gcs):
    said = gcs("run", "-d", "--name=far", "-l", "zone=mars", "true")
    assert said.startswith("queued far (") and "zone" in said.splitlines()[0]
    assert "waiting for far to succeed" in gcs("run", "-d", "--name=next", "--after=far", "true")
    assert "waiting for far" in gcs("wait", "next", "--timeout=0.1", code=124)
    assert gcs("cancel", "far") == "cancelled far\n"
    gcs("wait", "--done", "next", code=1)
    assert "no job" in gcs("cancel", "nothing", code=3)


def test_a_command_for_groups_says_why_a_job_has_none_and_takes_no_earlier_ones(gcs):
    gcs("run", "--name=eval", "true")
    gcs("run", "-d", "--name=sweep", "--array=0-1", "-l", "zone=mars", "true")
    gcs("run", "-d", "--name=eval", "--after=sweep", "true")
    assert "no group yet: it is waiting for sweep to succeed" in gcs("explain", "eval", code=4)
    assert "`gcs cancel eval` ends it" in gcs("remove", "--missing-ok", "eval", code=4)
    assert "'sweep' is an array" in gcs("pause", "sweep", code=4)
    assert "zone=mars" in gcs("explain", "sweep_1")
    gcs("cancel", "--wait", "eval", "sweep")


def test_a_spec_file_may_hold_the_job(gcs, tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/say.sh").write_text("echo $A $B $GCS_ARRAY_INDEX")
    (tmp_path / "project/job.yaml").write_text(
        "name: filed\nbundles: [{resources: {CPU: 1}}]\n"
        "job: {command: sh say.sh, workdir: ., env: {A: 007, B: no}, array: 1-2}\n"
    )
    assert "2 members: 2 succeeded" in gcs("run", "-f", "project/job.yaml", "-e", "B=flag")
    assert gcs("logs", "filed_2").startswith("[rank 0] 007 flag 2\n")
    assert "filed: SUCCEEDED" in gcs("wait", "filed")
    assert "filed_1: SUCCEEDED" in gcs("wait", "filed_1")
    assert "filed_1" in gcs("jobs", "filed") and "filed_1" in gcs("logs", "filed", code=4)
    (tmp_path / "bad.yaml").write_text("bundles: [{resources: {CPU: 1}}]\njob:\n  array: 9-1\n")
    assert "bad.yaml:3: job.array: '9-1' is not" in gcs("run", "-f", "bad.yaml", "true", code=2)
    assert "no command" in gcs("run", code=2)


@pytest.fixture
def running(gcs, tmp_path):
    (tmp_path / "file").write_text("sent\n")
    job = gcs.client.submit("sleep 600", [{"GPU": 1}] * 2, "STRICT_SPREAD", "job", workdir=tmp_path)
    gcs.client.api.wait_job(job.id, until_started=True).result(60)
    eventually(
        lambda: job.state() and all(r.state == r.RUNNING for r in job.record.attempts[0].ranks)
    )
    yield job
    job.cancel(kill=True)


def test_exec_runs_beside_a_rank_byte_for_byte(gcs, running):
    assert (
        gcs(
            "exec",
            "job",
            "--rank=1",
            "--",
            "sh",
            "-c",
            "cat file -; echo $RANK >&2; exit 9",
            code=9,
        )
        == "sent\n1\n"
    )
    data = os.urandom(3 << 20)
    assert gcs("exec", "-i", "job", "cat", input=data).encode(errors="surrogateescape") == data
    assert "cannot run" in gcs("exec", "job", "no-such-program", code=127)
    assert "the job's last is 1" in gcs("exec", "job", "--rank=2", "true", code=2)
    command = [*GCS, "exec", "job", "--", "sh", "-c", "echo $$; exec sleep 600"]
    with subprocess.Popen(command, env=gcs.env, stdout=subprocess.PIPE) as left:
        pid = int(left.stdout.readline())
        left.kill()
    eventually(lambda: not is_running(pid))
    with subprocess.Popen(
        command, env=gcs.env, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as outlived:
        pid = int(outlived.stdout.readline())
        gcs("cancel", "--wait", "job")
        assert outlived.wait() and not is_running(pid)
        assert b"was ended with the job's ranks" in outlived.stderr.read()
    assert "CANCELLED" in gcs("exec", "job", "true", code=4)


def test_exec_gives_a_real_terminal(gcs, running):
    ours, theirs = pty.openpty()
    seen = bytearray()

    def resize(rows, columns):
        fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def expect(text, typed=b""):
        os.write(ours, typed)
        while text not in seen:
            seen.extend(os.read(ours, 4096))
        del seen[: seen.index(text) + len(text)]

    resize(31, 97)
    before = termios.tcgetattr(theirs)
    command = ["setsid", "--ctty", *GCS, "exec", "-it", "job", "--", "env", "PS1=ready>", "sh"]
    with subprocess.Popen(
        command, env=gcs.env, stdin=theirs, stdout=theirs, stderr=theirs
    ) as shell:
        expect(b"ready>")
        expect(b"31 97\r\n", b"stty size < /dev/tty\r")
        resize(20, 60)
        expect(b"resized\r\n", b'until [ "$(stty size)" = "20 60" ]; do :; done; echo re""sized\r')
        expect(b"asleep\r\n", b"sh -c 'echo as\"\"leep; exec sleep 600'\r")
        expect(b"ready>", b"\x03")
        os.write(ours, b"exit 6\r")
        assert shell.wait() == 6
    assert termios.tcgetattr(theirs) == before
    os.close(ours), os.close(theirs)


def test_an_array_or_a_job_behind_another_is_queued_with_the_reason(gcs):
    said = gcs("run", "-d", "--name=never", "--array=0-1", "-b", "TPU=1", "true")
    assert said.startswith("queued never") and "TPU" in said
    gcs("cancel", "--wait", "never")
    assert "did not succeed" in gcs("run", "-d", "--after=never", "true", code=1)
    group = gcs.client.placement_group([{"TPU": 1}], name="g")
    gcs.client.submit("true", group=group)
    said = gcs("run", "-d", "-g", "g", "true")
    assert "queued g" in said and "waiting for the earlier jobs" in said
    assert "cancelled" in gcs("cancel", re.search(r"`gcs cancel (\w+)`", said)[1])
    gcs.client.remove_placement_group(group)
