"""The command, with a real daemon and real agents."""

import os
import shutil
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from gcs_common.model.errors import FailedPrecondition
from tests import programs
from tests.waiting import eventually

ROOT = Path(__file__).parents[2]
SLOW_PROVIDER = """

from gcs.autoscaler.providers.local import LocalProvider

class Slow(LocalProvider):
    def launch(self, launch, count):
        super().launch(launch, count)
        list(self._agents.values())[-1].process.suspend()
"""


def kind(name, most=8, **more):
    return {name: {"resources": {"CPU": 1}, "labels": {"type": name}, "max": most, **more}}


def on(name, count=1):
    return {"bundles": [{"CPU": 1}] * count, "bundle_label_selector": {"type": name}}


def live(client):
    return [node for node in client.nodes() if node.alive]


def ever_launched(client):
    return Counter(node.node_type for node in client.nodes() if node.node_type)


def rounds_pass(client, count=3):
    """Wait until the autoscaler has reported a few more times."""
    seen = set()

    def enough():
        seen.update(s.report_time for s in client.api.list_autoscalers().result())
        return len(seen) > count

    eventually(enough)


def test_one_lost_bundle_of_eight_is_demand_for_one(gcs_cluster, client, start):
    nodes = gcs_cluster.add_nodes(8, {"CPU": 1}, {"type": "t"}, simulated=True)
    group = client.placement_group(**on("t", 8))
    assert group.wait()
    nodes[3].kill()
    (request,) = eventually(client.pending_resource_requests)
    assert len(request.missing.option.bundles) == 1
    start(node_types=kind("t"))
    eventually(lambda: not client.pending_resource_requests())
    rounds_pass(client, 1)
    assert ever_launched(client) == {"t": 1}
    assert len(live(client)) == 8


def test_three_nodes_are_kept_while_the_fourth_boots_and_through_a_crash(
    client, start, agents, tmp_path
):
    (tmp_path / "slow_provider.py").write_text(SLOW_PROVIDER)
    (info := tmp_path / "slow-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: slow\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[gcs.providers]\nslow = slow_provider:Slow\n")
    config = {"provider": {"type": "slow"}, "node_types": kind("t")}
    group = client.placement_group(**on("t", 4))
    first = start({"PYTHONPATH": str(tmp_path)}, **config)
    eventually(lambda: len(live(client)) == 3)
    pids = {agent.pid for agent in agents()}
    first.kill()
    start({"PYTHONPATH": str(tmp_path)}, **config)
    rounds_pass(client)
    assert "is launching nodes for it: 1 x t" in str(group.explain())
    assert [node.HasField("drain_deadline") for node in client.nodes()] == [False] * 3
    assert {agent.pid for agent in agents()} == pids

    for pid in pids:
        os.kill(pid, signal.SIGCONT)
    assert group.wait(60)
    client.remove_placement_group(group)
    eventually(lambda: not agents())
    assert ever_launched(client) == {"t": 4}


def test_an_option_above_the_cap_gets_no_node_and_an_infeasible_group_is_placed(client, start):
    group = client.placement_group(**on("a", 5), fallback_options=[on("b")], fallback_after=3600)
    assert group.table().infeasible
    start(node_types=kind("a", most=4) | kind("b"))
    assert group.ready().result(60).option_index == 1
    assert ever_launched(client) == {"b": 1}
    assert not group.table().infeasible
    assert not client.pending_resource_requests()


def test_a_type_that_is_out_of_stock_is_passed_over_and_tried_again(client, start, agents):
    occupant = client.placement_group(**on("a"))
    start(node_types=kind("a", provider={"stock": 1}) | kind("b"), retry_after=1)
    assert occupant.wait(60)
    group = client.placement_group(**on("a"), fallback_options=[on("b")], upgrade=True)
    assert group.ready().result(60).option_index == 1
    eventually(lambda: "a is out of stock (its stock is 1)" in str(group.explain()))

    (node,) = (node for node in live(client) if node.node_type == "a")
    client.drain_node(node.node_id)
    client.remove_placement_group(occupant)
    eventually(lambda: group.active_option_index == 0)
    eventually(lambda: [node.node_type for node in live(client)] == ["a"])
    assert ever_launched(client) == {"a": 2, "b": 1}


def test_nodes_get_a_node_token_and_not_on_their_command_line(gcs_cluster, client, start, agents):
    own, for_nodes = client.create_token("own", "autoscaler"), client.create_token("n", "node")
    config = {"node_types": kind("t", min=1)}
    with pytest.raises(FailedPrecondition, match="set GCS_NODE_TOKEN"):
        start({"GCS_TOKEN": own}, **config)
    with pytest.raises(FailedPrecondition, match="own token"):
        start({"GCS_TOKEN": own, "GCS_NODE_TOKEN": own}, **config)
    first = start({"GCS_TOKEN": own, "GCS_NODE_TOKEN": for_nodes}, **config)
    eventually(lambda: live(client))
    (agent,) = agents()
    shown = " ".join([*agent.cmdline(), first.log.read_text()])
    assert not any(token.partition(".")[0] in shown for token in (own, for_nodes))
    assert own not in agent.environ().values()

    start(**config)
    eventually(lambda: not first.running)
    assert "has taken over" in first.log.read_text()
    assert agents() == [agent]


def test_a_stopped_autoscaler_withdraws_its_report(client, start):
    group = client.placement_group(**on("a", 2))
    scaler = start(node_types=kind("a", most=1))
    eventually(lambda: "The autoscaler" in str(group.explain()))
    scaler.stop()
    eventually(lambda: not client.api.list_autoscalers().result(), timeout=20)
    assert "The autoscaler" not in str(group.explain())


def test_a_run_whose_provider_does_not_work_takes_over_from_no_other(client, start):
    start(node_types=kind("a"))
    tokens = [token.name for token in client.list_tokens()]
    with pytest.raises(FailedPrecondition, match="squeue is not on PATH"):
        start({"PATH": "/nowhere"}, provider={"type": "slurm"}, node_types=kind("a"))
    assert [token.name for token in client.list_tokens()] == tokens
    assert client.placement_group(**on("a")).wait(60)


def test_agents_that_cannot_start_cost_their_type(client, start):
    group = client.placement_group([{"GPU": 2}], fallback_options=[on("b")])
    start({"CUDA_VISIBLE_DEVICES": "0"}, node_types=kind("a", resources={"GPU": 2}) | kind("b"))
    assert group.ready().result(60).option_index == 1


def test_the_example_goes_from_zero_nodes_to_its_fallback_and_back(tmp_path):
    done = subprocess.run(
        [sys.executable, ROOT / "examples/autoscaling.py"],
        env={**os.environ, "XDG_STATE_HOME": str(tmp_path)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == 0, done.stdout
    for line in (
        "train: option 0 gets 1 x h100\nLaunch 1 x h100: 30.00 an hour",
        "h100 is out of stock",
        "has option 1 on ['a100', 'a100']",
        "task 1 ran on GPUs 0,1,2,3",
        "0 nodes are left",
    ):
        assert line in done.stdout


def test_the_javascript_example_goes_up_and_back_to_zero(gcs_cluster, client, tmp_path):
    node_js = programs.bin_dir("nodejs")
    for name in ("package.json", "autoscaler.js"):
        shutil.copy(ROOT / "examples/autoscaler-js" / name, tmp_path)
    env = {
        **os.environ,
        "PATH": f"{node_js}:{Path(sys.executable).parent}:{os.environ['PATH']}",
        "GCS_ADDRESS": gcs_cluster.address,
        "GCS_TOKEN": client.create_token("js", "autoscaler"),
        "GCS_NODE_TOKEN": client.create_token("js-nodes", "node"),
        "IDLE_SECONDS": "0",
    }
    install = ["npm", "install", "--no-audit", "--no-fund", "--ignore-scripts", "--prefer-offline"]
    subprocess.run(install, cwd=tmp_path, env=env, check=True)
    fallback = {"bundles": [{"CPU": 1}] * 3}
    group = client.placement_group([{"GPU": 1}], fallback_options=[fallback], fallback_after=3600)
    command = ["node", "autoscaler.js", ROOT / "protos"]
    with subprocess.Popen(command, cwd=tmp_path, env=env) as example:
        try:
            assert group.ready().result(60).option_index == 1
            client.remove_placement_group(group)
            eventually(lambda: not live(client))
            assert len(client.nodes()) == 2
            assert example.poll() is None
        finally:
            example.terminate()
