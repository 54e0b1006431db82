"""Groups on a real Ray cluster. Ray is imported late, since it reads its settings on import."""

import asyncio
import logging
import os
import pickle
import re
import signal
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue

import pytest

import gcs_client
from gcs_client import FailedPrecondition, GroupRemoved, InfeasibleOnActiveOption, PermissionDenied
from gcs_client.ray import options, supervise
from gcs_common.model.labels import ACCELERATOR_TYPE, POOL
from tests.integration.test_backup import gcs, quarantined, restore_in_place
from tests.integration.test_liveness import outlast
from tests.ray.bridged import native_groups
from tests.waiting import eventually


@pytest.fixture
def probe(ray):
    """An actor class that says where it runs."""

    @ray.remote
    class Probe:
        def where(self):
            return ray.get_runtime_context().get_node_id()

        def pid(self):
            return os.getpid()

        def hang(self):
            signal.pause()

    return Probe


def test_a_program_goes_on_with_a_fallback_when_a_node_of_its_primary_dies(
    site, add, nodes, ray, probe
):
    big = [add({"size": "big"}, CPU=2) for _ in range(2)]
    small = add(CPU=3)
    group = site.client.placement_group(
        [{"CPU": 2}] * 2,
        bundle_label_selector={"size": "big"},
        fallback_options=[{"bundles": [{"CPU": 1}] * 3, "strategy": "STRICT_PACK"}],
    )
    where = ray.remote(lambda: ray.get_runtime_context().get_node_id())
    runs = SimpleQueue()

    def program(placement):
        within = [
            options(group, {"CPU": 0.5}, index, placement=placement)
            for index in range(len(placement.bundles))
        ]
        actors = [probe.options(**keywords).remote() for keywords in within]
        expected = [bundle.node_id for bundle in placement.bundles]
        assert ray.get([actor.where.remote() for actor in actors]) == expected
        assert ray.get([where.options(**keywords).remote() for keywords in within]) == expected
        runs.put(placement)
        if placement.option_index == 0:
            # This actor's own node survives, so only the removal of its group ends it.
            ray.get(actors[0].hang.remote())
        return expected

    with ThreadPoolExecutor(1) as thread:
        outcome = thread.submit(supervise, group, program)
        try:
            first = runs.get(timeout=90)
            assert {bundle.node_id for bundle in first.bundles} == {node.node_id for node in big}
            (victim,) = [node for node in big if node.node_id == first.bundles[1].node_id]
            old = first.ray()
            nodes.remove_node(victim, allow_graceful=False)
            assert outcome.result(90) == [small.node_id] * 3
            assert ray.util.placement_group_table(old)["state"] == "REMOVED"
            assert group.ray() != old and group.ray().bundle_specs == [{"CPU": 1}] * 3
        finally:
            site.client.remove_placement_group(group)


def test_other_ray_work_is_left_alone_even_if_it_arrives_during_a_placement(site, add, ray):
    first, second = add({"which": "first"}, CPU=2), add(CPU=1)
    os.kill(site.bridge.pid, signal.SIGSTOP)
    try:
        group = site.client.placement_group(
            [{"CPU": 2}], fallback_options=[{"bundles": [{"CPU": 1}]}]
        )
        assert group.active_option_index == 0
        rival = ray.util.placement_group([{"CPU": 1}], bundle_label_selector=[{"which": "first"}])
        assert rival.wait(60)
    finally:
        os.kill(site.bridge.pid, signal.SIGCONT)
    assert group.ready().result(60).option_index == 1
    eventually(lambda: dict(site.node(first.node_id).resources_withheld) == {"CPU": 1})
    assert not site.node(second.node_id).resources_withheld

    site.client.remove_placement_group(group)
    waiting = site.client.placement_group([{"CPU": 2}])
    assert (waiting.active_option_index, waiting.table().infeasible) == (None, False)
    ray.util.remove_placement_group(rival)
    assert waiting.wait(60)


def test_restarts_disturb_no_actor_and_leak_no_group(site, add, nodes, ray, probe):
    kept_node, doomed_node = add(CPU=3), add(rare=1)
    client = site.client
    kept, removed = (client.placement_group([{"CPU": 1}]) for _ in range(2))
    stricken = client.placement_group([{"rare": 1}])
    actor = probe.options(**options(kept, {"CPU": 1})).remote()
    pid, placement = ray.get(actor.pid.remote()), kept.placement()
    assert removed.wait(60) and stricken.wait(60)

    site.bridge.kill()
    client.remove_placement_group(removed)
    nodes.remove_node(doomed_node, allow_graceful=False)
    site.cluster.kill_daemon()
    site.cluster.start_daemon()
    outlast(site.cluster, 4)
    waiting = client.placement_group([{"CPU": 2}])
    assert site.node(kept_node.node_id).alive and waiting.active_option_index is None

    site.start_bridge()
    assert waiting.wait(60)
    eventually(lambda: stricken.placement() is None)
    site.cluster.kill_daemon()
    site.cluster.start_daemon()
    client.remove_placement_group(stricken)
    expected = {group.ray().id.hex() for group in (kept, waiting)}
    eventually(lambda: {record["placement_group_id"] for record in native_groups()} == expected)
    assert (ray.get(actor.pid.remote()), kept.placement()) == (pid, placement)


def test_work_that_a_backup_does_not_know_lasts_until_an_admin_releases_it(
    site, ray, probe, tmp_path
):
    known = site.client.placement_group(slots(1), lifetime="detached")
    natives = [known.ray(60)]
    gcs("backup", tmp_path / "backup", cluster=site.cluster)
    later = site.client.placement_group(slots(1), lifetime="detached")
    natives.append(later.ray(60))
    actors = [probe.options(**options(group, {"slot": 1})).remote() for group in (known, later)]
    pids = ray.get([actor.pid.remote() for actor in actors])

    site.bridge.kill()
    site.client.close()
    restore_in_place(site.cluster, tmp_path / "backup")
    site.client = site.cluster.client()
    site.start_bridge(wait=False)
    (head,) = eventually(lambda: quarantined(site.client))
    assert "no such node" in gcs("release", "--known", cluster=site.cluster)
    listed = gcs("release", cluster=site.cluster)
    assert later.id[:8] in listed and known.id[:8] not in listed
    assert ray.get([actor.pid.remote() for actor in actors]) == pids

    gcs("release", head, cluster=site.cluster)
    site.bridge.ready()
    eventually(lambda: [r["placement_group_id"] for r in native_groups()] == [natives[0].id.hex()])
    assert ray.get(actors[0].pid.remote()) == pids[0]


def cpus(*amounts):
    return [{"CPU": amount} for amount in amounts]


def with_a_gpu(*amounts):
    return [{"CPU": amount, "GPU": 1} for amount in amounts]


def slots(*amounts):
    """Bundles for the head node, which saves a test the start of another."""
    return [{"slot": amount} for amount in amounts]


@pytest.mark.parametrize(
    ("sizes", "bundles", "strategy", "selectors"),
    [
        (cpus(4, 3), cpus(3, 2, 2), "PACK", None),
        (cpus(7, 7), cpus(3, 3, 2, 2, 2, 2), "PACK", None),
        (cpus(6, 6), cpus(3, 3, 2, 2, 2), "SPREAD", None),
        (with_a_gpu(4, 2), with_a_gpu(1) + cpus(4), "PACK", None),
        (cpus(4, 3), cpus(3, 2), "STRICT_SPREAD", [{}, {"zone": "a"}]),
    ],
)
def test_tight_groups_that_ray_leaves_pending_are_placed(
    site, add, ray, sizes, bundles, strategy, selectors
):
    for zone, resources in zip("ab", sizes, strict=True):
        add({"zone": zone}, **resources)
    group = site.client.placement_group(bundles, strategy, bundle_label_selector=selectors)
    record = ray.util.placement_group_table(group.ray(60))
    assert record["state"] == "CREATED" and list(record["bundles"].values()) == bundles
    assert record["bundles_to_node_id"] == {
        bundle.bundle_index: bundle.node_id for bundle in group.placement().bundles
    }


def test_submissions_follow_the_rule_with_no_daemon(site, ray, caplog):
    group = site.client.placement_group(slots(8), fallback_options=[{"bundles": slots(1, 1)}])
    assert group.wait(60)
    site.cluster.kill_daemon()
    try:
        with pytest.raises(ValueError, match="no option of the group holds"):
            options(group, {"slot": 8}, 1)
        with caplog.at_level(logging.WARNING), pytest.raises(InfeasibleOnActiveOption):
            options(group, {"slot": 8})
        assert "the active option 1 cannot hold; option 0 would" in caplog.text
        inside = ray.remote(lambda: ray.util.get_current_placement_group())
        assert ray.get(inside.options(**options(group, {"slot": 1})).remote()) == group.ray()
    finally:
        site.cluster.start_daemon()

    async def through_asyncio():
        async with gcs_client.aio.connect(site.cluster.address, token=site.cluster.token) as client:
            return await (await client.get_placement_group(group.id)).ray()

    unpickle = ray.remote(num_cpus=0)(lambda handle: pickle.loads(handle).ray())
    assert asyncio.run(through_asyncio()) == ray.get(unpickle.remote(pickle.dumps(group)))


def test_the_supervisor_raises_what_no_loss_explains(site, ray):
    group = site.client.placement_group(slots(1))
    divide = ray.remote(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        supervise(group, lambda _: ray.get(divide.options(**options(group, {"slot": 1})).remote()))

    def remove(_):
        site.client.remove_placement_group(group)
        raise RuntimeError

    with pytest.raises(GroupRemoved):
        supervise(group, remove)


def test_a_pause_waits_for_the_actors_and_a_resume_gives_a_new_group(site, ray, probe):
    group = site.client.placement_group(slots(1), grace_period=3600)
    actor, old = probe.options(**options(group, {"slot": 1})).remote(), group.ray()
    pid = ray.get(actor.pid.remote())
    group.pause()
    outlast(site.cluster, 2)
    assert ray.get(actor.pid.remote()) == pid
    ray.kill(actor)
    eventually(lambda: group.table().state == gcs_client.PlacementGroupTableData.PAUSED)
    group.resume()
    assert group.ray(60) != old


@pytest.mark.parametrize("n", [6, 26])  # Ray takes 0.0384, our 1/26, for 0.0383.
def test_a_bundle_of_one_in_n_holds_a_task_that_asks_ray_for_the_same(site, ray, n):
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    native = site.client.placement_group([{"slot": 1 / n}] * 2 * n).ray(60)
    task = ray.remote(lambda: n).options(
        num_cpus=0,
        resources={"slot": 1 / n},
        scheduling_strategy=PlacementGroupSchedulingStrategy(native, 0),
    )
    assert ray.get(task.remote(), timeout=30) == n
    assert b"gcs" not in pickle.dumps(native), "Ray's workers need not have this package"


def test_a_group_leaves_a_node_that_ray_drains(site, add, nodes, ray):
    from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION

    spot = add(CPU=1)
    group = site.client.placement_group(cpus(1), fallback_options=[{"bundles": slots(1)}])
    placements = group.placements()
    assert next(placements).option_index == 0
    deadline = int(time.time() + 3600) * 1000
    gcs = ray._raylet.GcsClient(nodes.address)
    assert gcs.drain_node(spot.node_id, DRAIN_NODE_REASON_PREEMPTION, "test", deadline)[0]
    assert next(placements).option_index == 1
    assert "drained" in str(group.table().history)


def test_waiting_groups_take_turns_although_their_demand_is_native_too(site):
    groups = [site.client.placement_group(slots(2)) for _ in range(4)]
    eventually(lambda: len(native_groups("PENDING")) == 3)
    for group in groups:
        assert group.ready().result(60).epoch == 1
        site.client.remove_placement_group(group)


def test_a_group_on_ordinary_nodes_has_no_native_group(site):
    plain = site.cluster.add_node({"slot": 1}, simulated=True)
    try:
        assert site.client.placement_group(slots(2, 1)).table().infeasible
        with pytest.raises(FailedPrecondition, match="is not on Ray's nodes"):
            site.client.placement_group(slots(0.5)).ray(60)
        on_ray = site.client.placement_group(slots(0.5), bundle_label_selector={POOL: "ray"})
        assert on_ray.ray(60).bundle_specs == slots(0.5)
        with pytest.raises(TimeoutError):
            site.client.placement_group(slots(9)).ray(0)
    finally:
        plain.kill()


def test_a_second_bridge_and_a_weak_token_are_refused(site):
    def run(*arguments):
        command = [sys.executable, "-m", "gcs", *arguments]
        return subprocess.run(command, env=site.env, capture_output=True, text=True).stderr

    site.client.placement_group(slots(9))
    (demand,) = eventually(lambda: native_groups("PENDING"))
    assert "another bridge stands for the pool 'ray'" in run(*site.arguments)
    assert [r["placement_group_id"] for r in native_groups()] == [demand["placement_group_id"]]
    assert "another bridge stands for the pool 'ray'" in run("ray", "forget")
    token = site.client.create_token("weak", "node")
    assert "--role bridge" in run(*site.arguments, f"--token={token}")


def test_a_bridges_token_is_no_good_for_groups_or_ordinary_nodes(site):
    token = site.client.create_token("only-a-bridge", "bridge")
    plain = site.cluster.add_node({"slot": 1}, simulated=True)
    try:
        with gcs_client.connect(site.cluster.address, token=token) as client:
            with pytest.raises(PermissionDenied, match="only for agents that it enrolled"):
                client.drain_node(plain.id)
            with pytest.raises(PermissionDenied):
                client.placement_group(slots(1), lifetime="detached")
    finally:
        plain.kill()


def test_the_manuals_before_and_after_run_as_written(site, add, nodes, ray, monkeypatch):
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    @ray.remote
    class Engine:
        def __init__(self, tensor_parallel_size):
            self.size = tensor_parallel_size

        def run(self):
            return self.size

    page = Path("docs/guides/coming-from-ray.md").read_text()
    before, after, supervised = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    names = {"ray": ray, "gcs_client": gcs_client, "Engine": Engine}
    names["PlacementGroupSchedulingStrategy"] = PlacementGroupSchedulingStrategy
    for name, value in site.cluster.env.items():
        monkeypatch.setenv(name, value)

    large = add(GPU=8)
    exec(before, names)
    assert ray.get(names["engine"].run.remote()) == 8
    ray.util.remove_placement_group(names["pg"])
    nodes.remove_node(large, allow_graceful=False)
    eventually(lambda: not site.node(large.node_id).alive)

    add(GPU=4)
    exec(after + supervised, names)
    with names["client"]:
        assert ray.get(names["engine"].run.remote()) == names["result"] == 4


def test_the_engine_example_restarts_on_a_fallback(site, add, nodes):
    fast = add({ACCELERATOR_TYPE: "H100"}, CPU=1, GPU=4)
    add({ACCELERATOR_TYPE: "A100"}, CPU=1, GPU=2)
    with subprocess.Popen(
        [sys.executable, "examples/ray_engine.py", "--requests=1000000"],
        env=site.env | {"RAY_ADDRESS": nodes.address},
        stdout=subprocess.PIPE,
        text=True,
    ) as example:
        try:
            starts = (line.strip() for line in example.stdout if line.startswith("serving"))
            assert next(starts) == "serving on h100 with tensor parallel size 4, GPUs 0 1 2 3"
            nodes.remove_node(fast, allow_graceful=False)
            assert next(starts) == "serving on a100 with tensor parallel size 2, GPUs 0 1"
        finally:
            example.send_signal(signal.SIGINT)


def test_a_pool_that_is_gone_can_be_forgotten(site):
    site.bridge.stop()
    subprocess.run([sys.executable, "-m", "gcs", "ray", "forget"], env=site.env, check=True)
    assert not any(node.alive for node in site.client.nodes())
    site.start_bridge()
    assert Counter(node.alive for node in site.client.nodes())[True] == 1


def test_quotas_count_rays_gpu_models_and_reclaim_its_nodes(site, add, ray, probe):
    nodes = {m: add({ACCELERATOR_TYPE: m}, GPU=1, CPU=1) for m in ("H100", "A100")}
    on_h100 = {
        "bundles": [{"GPU": 1, "CPU": 1}],
        "bundle_label_selector": {ACCELERATOR_TYPE: "H100"},
    }
    site.client.set_quota("owed", guarantee={"GPU:H100": 1})
    try:
        borrower = site.client.placement_group(
            **on_h100,
            fallback_options=[{"bundles": [{"GPU": 1}]}],
            preemptible=True,
            grace_period=0,
        )
        placements = borrower.placements()
        assert next(placements).option_index == 0
        evicted = probe.options(**options(borrower, {"CPU": 1})).remote()
        assert ray.get(evicted.where.remote()) == nodes["H100"].node_id
        with site.cluster.client(namespace="owed") as owed:
            group = owed.placement_group(**on_h100)
            assert group.wait(60)
            actor = probe.options(**options(group, {"CPU": 1})).remote()
            assert ray.get(actor.where.remote()) == nodes["H100"].node_id
            assert next(placements).bundles[0].node_id == nodes["A100"].node_id
            with pytest.raises(ray.exceptions.RayActorError):
                ray.get(evicted.hang.remote())
        assert [used.model for used in site.client.usage(by="model", namespace="owed")] == [
            "",
            "H100",
        ]
    finally:
        site.client.remove_quota("owed")
