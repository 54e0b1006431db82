"""Node names and health checks, with real agents."""

import asyncio
import signal
import socket

import pytest

from gcs.agent.health import run_check
from gcs_client import PlacementGroupTableData as Record
from tests.waiting import eventually

CPU = {"CPU": 1}


@pytest.fixture
def start_node(gcs_cluster, start):
    def start_node(*flags, **env):
        agent = start(gcs_cluster, "-m", "gcs", "node", "--cpus=1", "--gpus=0", *flags, **env)
        agent.node_id = agent.stdout.readline().split()[1]
        return agent

    return start_node


@pytest.fixture
def gcs(gcs_cluster, start):
    return lambda *arguments: start(gcs_cluster, "-m", "gcs", *arguments).communicate(timeout=120)[
        0
    ]


def record(client, agent):
    return next(node for node in client.nodes() if node.node_id == agent.node_id)


def test_agents_of_one_host_have_distinct_names(gcs_cluster, client, start, start_node):
    first, second = start_node(), start_node()
    host = socket.gethostname()
    assert [record(client, agent).name for agent in (first, second)] == [host, f"{host}-2"]
    twin = start(gcs_cluster, "-m", "gcs", "node", "--gpus=0", f"--name= {host} ")
    assert "another agent on this machine" in twin.communicate(timeout=120)[1]
    first.kill()
    first.wait()
    assert record(client, start_node()).name == host


def test_an_operators_drain_and_cordon_belong_to_the_name(gcs_cluster, client, start_node, gcs):
    def restart(agent):
        agent.terminate()
        agent.wait(60)
        agent = start_node("--name=gpu-7")
        node = record(client, agent)
        return agent, (node.HasField("drain_deadline"), node.cordoned)

    agent = start_node("--name=gpu-7")
    assert "gpu-7" in gcs("drain", "gpu-7") and "gpu-7" in gcs("cordon", "gpu-7")
    gcs_cluster.kill_daemon()
    gcs_cluster.start_daemon()
    agent, marks = restart(agent)
    group = client.placement_group([CPU])
    assert marks == (True, True) and group.table().state == Record.PENDING
    client.undrain_node(agent.node_id)
    agent, marks = restart(agent)
    assert marks == (False, True)
    client.uncordon_node(agent.node_id)
    assert group.wait(60)
    # It holds a group, so this time SIGTERM has it drain itself.
    agent.send_signal(signal.SIGTERM)
    eventually(lambda: record(client, agent).HasField("drain_deadline"))
    assert restart(agent)[1] == (False, False)


def test_a_node_takes_nothing_while_its_check_fails(client, start_node, gcs, tmp_path):
    check = f"cat {tmp_path}/mounted"
    agent = start_node(f"--health-check={check}", "--health-interval=0.1", LC_ALL="C")
    group = client.placement_group([CPU])
    assert group.table().state == Record.PENDING
    listing = gcs("nodes")
    assert "UNHEALTHY" in listing and "exited with code 1: cat:" in listing
    (tmp_path / "mounted").touch()
    assert group.wait(60)
    (tmp_path / "mounted").unlink()
    eventually(lambda: record(client, agent).unhealthy)
    assert group.table().state == Record.CREATED


@pytest.mark.parametrize("work", ["job", "task"])
def test_the_check_runs_after_work_has_failed(client, start_node, tmp_path, work):
    agent = start_node(f"--health-check=test ! -e {tmp_path}/sick", "--health-interval=1d")
    (tmp_path / "sick").touch()
    if work == "job":
        assert client.submit("false").result(60) == 1
    else:
        assert client.placement_group([CPU]).executor().submit(int, "x").exception(60)
    eventually(lambda: record(client, agent).unhealthy)


@pytest.mark.parametrize(
    ("command", "timeout", "failure"),
    [
        ("echo fine", 60, ""),
        (
            r"printf 'a\033[2J\n\377'; echo b >&2; exit 3",
            60,
            "it exited with code 3: a [2J \ufffd b",
        ),
        ("sleep 600", 0.1, "it took over 0.1 s"),
        ("seq 100000; false", 60, " 99999 100000"),
    ],
)
def test_what_a_check_reports(command, timeout, failure):
    reported = asyncio.run(run_check(command, timeout))
    assert reported.endswith(failure) and bool(reported) == bool(failure) and len(reported) <= 500
