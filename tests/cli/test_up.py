"""How `gcs up` and `gcs node` stop."""

import signal
import sys

from tests.waiting import eventually

SAVES_ON_NOTICE = """
import pathlib, signal
if not pathlib.Path("saved").exists():
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    pathlib.Path("started").touch()
    signal.sigwait([signal.SIGTERM])
    pathlib.Path("saved").touch()
"""


def start_up(alone):
    up = alone.start("up", "--listen=127.0.0.1:0", "--no-detect", "--cpus=1")
    next(line for line in up.stdout if line.startswith("node "))
    return up


def test_sigterm_lets_a_job_save_and_go_on_after_the_next_start(alone):
    up = start_up(alone)
    alone("run", "--detach", "--name=train", "--", sys.executable, "-c", SAVES_ON_NOTICE)
    eventually((alone.folder / "started").exists)

    up.send_signal(signal.SIGTERM)

    assert up.wait() == 0
    assert (alone.folder / "saved").exists()
    start_up(alone)
    alone("wait", "--done", "train")


def test_sigterm_ends_a_node_that_is_still_waiting_for_its_daemon(gcs, gcs_cluster):
    gcs_cluster.kill_daemon()
    node = gcs.start("node", "--no-detect", "--cpus=1")
    next(line for line in node.stderr if "waiting for the daemon" in line)

    node.send_signal(signal.SIGTERM)

    assert node.wait(60) == 0
    assert "exception" not in node.stderr.read()
