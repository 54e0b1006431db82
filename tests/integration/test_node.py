"""`gcs node` as a process: what it offers, and how it ends."""

import asyncio
import os
import signal
import socket
import sys
import time
from datetime import UTC, datetime
from pathlib import Path

import pytest

import gcs_client
from gcs.agent.host import machine
from gcs.agent.notice import NoticeCommand, parse_deadline
from gcs_common.transport.target import Target
from tests.integration.marks import is_running
from tests.waiting import eventually

CPU = {"CPU": 1}


@pytest.fixture
def start_node(gcs_cluster, start):
    def start_node(*flags, **env):
        agent = start(gcs_cluster, "-m", "gcs", "node", *flags, **env)
        agent.node_id = agent.stdout.readline().split()[1]
        return agent

    return start_node


@pytest.fixture
def train(marks):
    """Work that waits for notice in its first launch, and says where its second runs."""

    def train():
        context = gcs_client.context()
        if not context.restart_count:
            marks.set("running")
            context.notice.wait()
        return context.node_id

    return train


def test_a_node_offers_what_it_detects_and_what_it_is_given(start_node, client):
    flags = ["--memory=1.5Gi", "--gpus=0", "--resource=disk=2", "--label=zone=a", "--node-type=t"]
    agent = start_node(*flags)
    (node,) = client.nodes()
    given = {"memory": 3 << 29, "disk": 2}
    assert node.resources_total == {"CPU": machine.cpus(), "node:127.0.0.1": 1, **given}
    assert (node.node_id, node.labels["zone"], node.node_type) == (agent.node_id, "a", "t")
    assert node.address.startswith("127.0.0.1:")


def test_rays_implicit_resources_choose_a_node(start_node, client):
    first = start_node("--gpus=0", "--label=ray.io/accelerator-type=L4")
    second = start_node("--gpus=0", "--listen=127.0.0.2")
    asked = {"node:127.0.0.2": second, "node:127.0.0.1": first, "accelerator_type:L4": first}
    for name, agent in asked.items():
        group = client.placement_group([{"CPU": 0.1, name: 0.001}])
        assert group.ready().result(60).bundles[0].node_id == agent.node_id


@pytest.mark.parametrize("chosen", ["", "/chosen:"])
def test_work_finds_the_agents_python_before_the_systems(start_node, client, chosen):
    start_node("--no-detect", "--cpus=1", PATH=f"{chosen}/usr/bin:/bin")
    assert client.submit(["python", "-c", "import gcs_client"]).result(60) == 0
    with client.placement_group([CPU]).executor() as pool:
        path = pool.submit(os.getenv, "PATH").result(60)
    assert path == f"{chosen}{Path(sys.executable).parent}:/usr/bin:/bin"


def test_work_goes_straight_to_a_private_address_despite_https_proxy(
    gcs_cluster, start_node, start
):
    # On Linux this address leads to the machine itself, and yet is not loopback.
    start_node("--no-detect", "--cpus=1", "--advertise=0.0.0.0")
    code = "import gcs_client; group = gcs_client.connect().placement_group([{'CPU': 1}]); "
    code += "print(group.executor().submit(abs, -7).result(60))"
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        program = start(gcs_cluster, "-c", code, https_proxy=url, no_proxy="", no_grpc_proxy="")
        assert program.communicate(timeout=120)[0] == "7\n"


@pytest.mark.parametrize(
    ("host", "grpc_proxy", "direct"),
    [
        *[(host, "", True) for host in ("10.1.2.3", "100.64.0.1", "[fd00::1]", "n1", "n.internal")],
        *[(host, "", False) for host in ("8.8.8.8", "gcs.example.com")],
        ("10.1.2.3", "http://proxy:3128", False),
    ],
)
def test_which_addresses_are_reached_without_a_proxy(monkeypatch, host, grpc_proxy, direct):
    monkeypatch.setenv("grpc_proxy", grpc_proxy)
    target = Target.discover(host, "token")
    _, options = target.channel_settings(target.addresses[0])
    assert (("grpc.enable_http_proxy", 0) in options) == direct


def test_tasks_get_devices_from_the_agents_own_list(start_node, client):
    start_node("--no-detect", "--gpus=2", CUDA_VISIBLE_DEVICES="6, 4,9")
    with client.placement_group([{"GPU": 2}]).executor() as pool:
        assert pool.submit(os.getenv, "CUDA_VISIBLE_DEVICES").result() == "6,4"


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--cpus=-1", "CPU is -1"),
        ("--memory=lots", "memory"),
        ("--resource=GPU=0.5", "whole devices"),
        ("--label=zone", "KEY=VALUE"),
        ("--listen=a b", "listen"),
    ],
)
def test_a_bad_flag_is_refused_by_name(two_nodes, start, flag, cause):
    agent = start(two_nodes, "-m", "gcs", "node", flag)
    out, err = agent.communicate()
    assert (agent.returncode, out) == (2, "") and cause in err and "Traceback" not in err


def test_sigterm_moves_groups_away_with_notice_then_ends_the_node(
    gcs_cluster, start_node, client, marks, train, background
):
    agent = start_node("--no-detect", "--cpus=1", "--drain-deadline=3600")
    run = background(client.placement_group([CPU]).run, train)
    marks.wait("running")
    spare = gcs_cluster.add_node(CPU)
    agent.terminate()
    assert run.result() == [spare.id] and agent.wait() == 0
    assert [node.alive for node in client.nodes()] == [False, True]


@pytest.mark.parametrize("first", [signal.SIGTERM, None])
def test_ctrl_c_or_a_second_signal_ends_the_node_at_once(start_node, client, marks, first):
    agent = start_node("--no-detect", "--cpus=1", "--drain-deadline=3600")
    task = client.placement_group([CPU]).executor().submit(marks.hold, "task")
    worker = marks.wait("task")
    if first:
        agent.send_signal(first)
        eventually(lambda: client.nodes()[0].HasField("drain_deadline"))
    agent.send_signal(first or signal.SIGINT)
    assert agent.wait() == 0 and not is_running(worker)
    assert type(task.exception()) is gcs_client.NodeLost and not client.nodes()[0].alive


def test_a_node_that_holds_nothing_ends_on_sigterm_even_without_a_daemon(gcs_cluster, start_node):
    agent = start_node("--no-detect", "--cpus=1", "--drain-deadline=3600")
    gcs_cluster.kill_daemon()
    agent.terminate()
    assert agent.wait() == 0 and "Traceback" not in agent.stderr.read()


def test_work_inherits_the_agents_variables_but_none_of_its_secrets(start_node, client):
    start_node("--no-detect", "--cpus=1", GCS_NODE_TOKEN="a", GCS_STORE="b", KEPT="c")
    (env,) = client.placement_group([CPU]).run(lambda: dict(os.environ))
    assert env.keys() & {"GCS_TOKEN", "GCS_NODE_TOKEN", "GCS_STORE", "KEPT"} == {"KEPT"}


def drain_seconds(client):
    """How long the first node's drain is, once it has one."""
    node = eventually(lambda: (first := client.nodes()[0]).HasField("drain_deadline") and first)
    return round(node.drain_deadline - node.drain_time)


def test_a_notice_drains_the_node_with_the_deadline_that_it_prints(
    gcs_cluster, start_node, client, marks, train, background, tmp_path
):
    os.mkfifo(cloud := tmp_path / "cloud")
    command = f'test -z "$GCS_TOKEN" && echo waiting && cat {cloud}'
    agent = start_node("--no-detect", "--cpus=1", f"--notice-command={command}")
    run = background(client.placement_group([CPU]).run, train)
    marks.wait("running")
    spare = gcs_cluster.add_node(CPU)
    cloud.write_text("2h\n")
    assert run.result() == [spare.id]
    assert drain_seconds(client) == 7200 and agent.poll() is None
    agent.terminate()
    assert agent.wait() == 0


def test_a_notice_command_that_fails_is_no_notice_and_is_run_again(start_node, client, tmp_path):
    command = f"mkdir {tmp_path}/tried && {{ echo no route >&2; exit 7; }}; echo 1"
    agent = start_node("--no-detect", "--cpus=1", f"--notice-command={command}")
    assert drain_seconds(client) == 1 and agent.wait() == 0
    assert "exit code 7: no route" in agent.stderr.read()


@pytest.mark.parametrize(("trap", "seconds"), [("echo 500; exit", 500), ("echo soon; exit", 900)])
def test_after_sigterm_the_notice_command_may_give_the_deadline(
    start_node, client, marks, trap, seconds
):
    command = f"trap '{trap} 0' TERM; echo $$ > {marks.folder}/ready; tail -f /dev/null & wait"
    agent = start_node(
        "--no-detect", "--cpus=1", "--drain-deadline=900", GCS_NOTICE_COMMAND=command
    )
    assert client.placement_group([CPU]).wait()
    shell = marks.wait("ready")
    agent.terminate()
    assert drain_seconds(client) == seconds and not is_running(shell)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("120", 120),
        (" 2m\r", 120),
        ("1800000120", 120),
        ("2027-01-15T08:02:00Z", 120),
        ("2027-01-15T09:02:00+01:00", 120),
        ("2027-01-15 08:02:00", 120),
        ("2020-01-01T00:00:00Z", 0),
    ],
)
def test_a_deadline_is_a_duration_or_a_time(monkeypatch, text, seconds):
    monkeypatch.setattr(time, "time", datetime(2027, 1, 15, 8, tzinfo=UTC).timestamp)
    assert parse_deadline(text) == seconds


@pytest.mark.parametrize("text", ["1800000120000", "20270115", "1e999", "2028-01-15T08:02:00Z"])
def test_a_deadline_that_is_far_away_is_a_slip(monkeypatch, text):
    monkeypatch.setattr(time, "time", datetime(2027, 1, 15, 8, tzinfo=UTC).timestamp)
    with pytest.raises(gcs_client.InvalidArgument, match="more than 30 days away"):
        parse_deadline(text)


def test_a_blank_notice_command_is_none():
    async def has_started():
        notice = NoticeCommand(" \n", 30)
        started = len(asyncio.all_tasks()) > 1
        await notice.close()
        return started

    assert not asyncio.run(has_started())


IN_A_POD = """
import pathlib, sys
from gcs.agent.host import machine
from gcs.cli import main
machine.fatal_limit = lambda: machine.FatalLimit(pathlib.Path({!r}), 1 << 30)
main()
"""


def test_work_that_fills_a_pods_limit_ends_alone(gcs_cluster, start, client, marks, tmp_path):
    """The cgroup is a folder, whose account the greedy task keeps as the kernel would."""
    account = tmp_path / "memory.current"

    def greedy():
        hoard = b"x" * (200 << 20)
        account.symlink_to(f"/proc/{os.getpid()}/fd/{os.open(usage, os.O_RDONLY)}")
        marks.wait("never")
        return hoard

    (usage := tmp_path / "usage").write_text(str(1000 << 20))
    agent = start(gcs_cluster, "-c", IN_A_POD.format(str(tmp_path)), "node", "--cpus=2", "--gpus=0")
    modest = client.placement_group([CPU]).executor().submit(marks.hold, "modest")
    marks.wait("modest")
    error = client.placement_group([CPU]).executor().submit(greedy).exception()
    assert type(error) is gcs_client.OutOfMemory and "1,000 MiB of its 1,024 MiB" in str(error)
    marks.set("go")
    assert modest.result() == "modest" and agent.poll() is None
