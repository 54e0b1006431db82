"""One incarnation at a time: a node that may have been given up freezes its work first."""

import os
import signal
import time

import pytest

from gcs.testing import LocalCluster
from tests.integration.checkpoints import Checkpoint
from tests.integration.lan import run_isolated
from tests.integration.marks import is_running
from tests.waiting import eventually

CPU = [{"CPU": 1}]


@pytest.fixture
def checkpoint(tmp_path):
    return Checkpoint(tmp_path / "checkpoint")


def test_across_network_namespaces(namespaces, tmp_path):
    assert run_isolated("cut_machines", tmp_path).splitlines() == [
        "the daemon's absence froze nothing",
        "frozen work went on",
        "replaced work never wrote again",
    ]


def test_the_work_of_a_hung_agent_is_frozen_before_it_is_replaced(checkpoint):
    with LocalCluster(node_timeout=3) as cluster:
        hung = cluster.add_node({"CPU": 1})
        cluster.client().submit(checkpoint.command, CPU, max_restarts=1)
        (old,) = eventually(checkpoint.writers)
        cluster.add_node({"CPU": 1})
        os.kill(hung.pid, signal.SIGSTOP)
        eventually(lambda: len(checkpoint.writers()) > 1)
        os.kill(hung.pid, signal.SIGCONT)
        eventually(lambda: not is_running(old))
        assert len(checkpoint.writers()) == 2


def test_a_gang_that_is_drained_off_a_hung_node_waits_for_it(checkpoint, background):
    with LocalCluster(node_timeout=6) as cluster:
        hung, client = cluster.add_node({"CPU": 1}), cluster.client()
        group = client.placement_group(CPU)
        background(group.run, checkpoint.command, max_restarts=1)
        eventually(checkpoint.writers)
        cluster.add_node({"CPU": 1})
        os.kill(hung.pid, signal.SIGSTOP)
        client.drain_node(hung.id, deadline_seconds=0)
        eventually(checkpoint.is_frozen)
        assert len(checkpoint.writers()) == 1
        os.kill(hung.pid, signal.SIGCONT)
        eventually(lambda: len(checkpoint.writers()) == 2)


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lone_node_works_on_while_the_daemons_machine_answers(checkpoint, fate):
    with LocalCluster(node_timeout=3) as cluster:
        cluster.add_node({"CPU": 1})
        cluster.client().submit(checkpoint.command, CPU)
        eventually(checkpoint.writers)
        os.kill(cluster.daemon_pid, fate)
        # Only the daemon could thaw it.
        well_past_the_deadline = time.monotonic() + 4
        eventually(lambda: checkpoint.written_at() > well_past_the_deadline)
        cluster.kill_daemon()
