"""Restarts on other nodes, and the nodes that are avoided for what fails on them."""

import random

import pytest

from gcs_protos.v1.history_pb2 import GroupEvent
from tests.core.world import World, cpu, gpu, option

MODEL = "ray.io/accelerator-type"


def avoided(world):
    return {id_ for id_, node in world.nodes.items() if node.avoided}


def marked(world):
    return {id_ for id_, node in world.nodes.items() if node.HasField("sickness")}


def create_on(world, node_id, *options, **policy):
    others = [id_ for id_ in world.nodes if id_ != node_id]
    for id_ in others:
        world.cordon(id_)
    group = world.create(*options or [gpu(1)], **policy)
    for id_ in others:
        world.uncordon(id_)
    assert group.nodes == [node_id]
    return group


def convict(world, node_id):
    world.fail(group := create_on(world, node_id))
    world.succeed(group)


def run_jobs(world, count, at_once, fails, restarts=3, ticks=5, fails_after=1, tick=1):
    """Drive jobs to their ends. Returns how many succeeded, and the node of each failure."""
    live, succeeded, failures = {}, 0, []
    while count or live:
        while count and (at_once or not live):
            live[world.create(gpu(1), repair_timeout=0)], count = [0, 0], count - 1
        for group, progress in list(live.items()):
            if group.state != "CREATED" or group.restart_by:
                continue
            progress[1] += 1
            if (is_bad := fails(group.nodes[0], progress[0])) and progress[1] >= fails_after:
                failures.append(group.nodes[0])
                live[group] = [progress[0] + 1, 0]
                (world.fail if progress[0] < restarts else world.fail_for_good)(group)
            elif not is_bad and progress[1] >= ticks:
                world.succeed(group)
                succeeded += 1
            if group.state == "REMOVED":
                del live[group]
        world.wait(tick)
    return succeeded, failures


@pytest.mark.parametrize("at_once", [False, True])
@pytest.mark.parametrize("gpus", [1, 2])
@pytest.mark.parametrize(("fails_after", "tick"), [(1, 1), (5, 1), (1, 500)])
def test_one_sick_node_among_four_costs_twenty_jobs_few_attempts(
    world, at_once, gpus, fails_after, tick
):
    world.add_nodes("abcd", GPU=gpus)
    succeeded, failures = run_jobs(
        world, 20, at_once, lambda node, _: node == "a", 1, 5, fails_after, tick
    )
    assert succeeded == 20 and 1 <= len(failures) <= 3 and marked(world) == {"a"}


@pytest.mark.parametrize("at_once", [False, True])
@pytest.mark.parametrize("nodes", ["a", "ab", "abcd"])
def test_a_script_that_fails_everywhere_marks_no_node_and_is_not_kept_waiting(
    world, nodes, at_once
):
    world.add_nodes(nodes, GPU=2)
    began = world.now
    succeeded, failures = run_jobs(world, 8, at_once, lambda *_: True)
    assert (succeeded, len(failures)) == (0, 32) and not marked(world)
    assert world.now - began <= (25 if at_once else 40)


@pytest.mark.parametrize("at_once", [False, True])
@pytest.mark.parametrize("gpus", [1, 2])
def test_a_sick_node_does_not_swallow_the_jobs_that_have_no_restarts(world, at_once, gpus):
    world.add_nodes("abcd", GPU=gpus)
    succeeded, failures = run_jobs(world, 20, at_once, lambda node, _: node == "a", restarts=0)
    assert succeeded >= 16 and failures and marked(world) <= {"a"}


@pytest.mark.parametrize("at_once", [False, True])
@pytest.mark.parametrize("gpus", [1, 4])
def test_a_bad_script_without_restarts_leaves_no_mark(world, at_once, gpus):
    world.add_nodes("abcdef", GPU=gpus)
    for node_id in "def":
        create_on(world, node_id, gpu(gpus))
    world.wait(61)
    _, failures = run_jobs(world, 20, at_once, lambda *_: True, restarts=0)
    assert len(failures) == 20 and not marked(world)


def test_a_streak_in_a_long_sweep_closes_its_node_briefly_and_a_success_ends_it(world):
    world.add_nodes("ab", GPU=1)
    create_on(world, "b", array_id="sweep")
    world.wait(3600)
    for _ in range(2):
        world.fail_for_good(world.create(gpu(1), array_id="sweep"))
    for seconds in (60, 240, 960, 960):
        assert not avoided(world)
        world.fail_for_good(world.create(gpu(1), array_id="sweep"))
        world.wait(seconds - 1)
        assert avoided(world) == {"a"}
        world.wait(1)
    world.succeed(world.create(gpu(1), owner="bob"))
    assert not marked(world)


def test_one_owners_streak_does_not_move_the_work_of_another(world):
    world.add_nodes("ab", GPU=4)
    create_on(world, "a", owner="bob")
    for _ in range(2):
        world.fail_for_good(world.create(gpu(1), owner="ann"))
    assert [world.create(gpu(1), owner=owner).nodes for owner in ("bob", "ann")] == [["a"], ["b"]]


def test_a_script_that_fails_only_at_first_closes_a_quarter_at_most(world):
    world.add_nodes("abcdefgh", GPU=1)
    for node_id in "abcdef":
        convict(world, node_id)
    assert avoided(world) == {"a", "b"} and marked(world) == set("abcdef")
    for node_id in "cde":
        world.set_health(node_id, "no disk")
    assert avoided(world) == {"a"}
    world.kill(*"bcdefgh")
    assert not avoided(world)


def test_the_only_node_of_a_model_is_not_avoided_for_what_others_can_do(world):
    world.add_node("small", {MODEL: "L4"}, GPU=1)
    world.add_nodes("ab", {MODEL: "H100"}, GPU=1)
    convict(world, "small")
    assert not marked(world)


def test_a_node_is_avoided_for_longer_each_time_and_is_then_used_last(world):
    world.add_nodes("ab", GPU=1)
    for seconds in (60, 240, 960):
        convict(world, "a")
        world.restart()
        whole = world.create(gpu(1, 1))
        told = whole.explain()
        assert "The node a is avoided for another" in told.summary and "on b." in told.summary
        assert told.options[0].rejected_nodes == {"avoided": 1}
        world.wait(seconds - 1)
        assert whole.state == "PENDING"
        world.wait(1)
        assert whole.state == "CREATED"
        world.remove(whole)
    assert (first := world.create(gpu(1))).nodes == ["b"]
    world.succeed(world.create(gpu(1)))
    assert world.nodes["a"].sickness.count == 2 and first.state == "CREATED"
    world.wait(86400)
    assert not marked(world)


def test_an_operator_clears_the_record_and_what_would_renew_it(world):
    world.add_nodes("abcd", GPU=2)
    groups = [create_on(world, "a"), create_on(world, "a")]
    for group in groups:
        world.fail(group)
    assert "2 jobs in a row" in world.nodes["a"].sickness.cause and avoided(world) == {"a"}
    world.do(world.scheduler.enable_node, "a")
    world.succeed(groups[0])
    assert not marked(world) and not avoided(world)


@pytest.mark.parametrize(("other", "left"), [(gpu(1), set()), (cpu(1), {"a"})])
def test_like_work_that_succeeds_on_a_node_clears_it(world, other, left):
    world.add_nodes("ab", GPU=2, CPU=1)
    neighbour, group = create_on(world, "a", other), create_on(world, "a")
    world.fail(group)
    world.succeed(neighbour)
    world.succeed(group)
    assert marked(world) == left


def test_on_a_full_cluster_a_job_keeps_its_place_and_evicts_nobody(world):
    world.add_nodes("ab", GPU=1)
    group, other = world.create(gpu(1), priority=1), world.create(gpu(1), preemptible=True)
    waiting, epoch = world.create(gpu(1)), group.epoch
    world.wait(600)
    for patience in (30, 60):
        world.fail(group)
        world.restart()
        assert "waits up to" in group.explain().summary and len(world.demand()) == 1
        world.wait(patience - 1)
        assert group.restart_by
        world.wait(1)
        assert (group.restart_by, group.epoch, other.state) == (0, epoch, "CREATED")
    world.fail(group)
    world.remove(other)
    assert (group.nodes, waiting.nodes, group.restart_by) == (["b"], ["a"], 0)
    (event,) = [event for event in group.history if event.kind == GroupEvent.RELEASED]
    assert event.cause == "its job had failed on node a"


def test_a_job_that_fails_early_lets_the_next_try_its_node(world):
    world.add_nodes("ab", GPU=1)
    group, other = world.create(gpu(1)), world.create(gpu(1))
    world.fail(group)
    world.wait(31)
    assert group.nodes == ["a"], "nobody else wanted it"
    first, second = world.create(gpu(1)), world.create(gpu(1))
    world.fail(group)
    world.wait(61)
    assert (group.state, first.nodes) == ("RESCHEDULING", ["a"])
    world.remove(other)
    assert (group.nodes, second.state) == (["b"], "PENDING")


@pytest.mark.parametrize(("sibling", "seconds"), [("ann", 20460), ("bob", 60)])
def test_avoidance_without_proof_goes_on_for_a_time_if_like_jobs_run_elsewhere(
    world, sibling, seconds
):
    world.add_nodes("ab", GPU=2)
    create_on(world, "b", gpu(2), owner=sibling)
    for group in [world.create(gpu(1), owner="ann") for _ in range(2)]:
        world.fail(group)
    world.restart()
    world.wait(seconds - 1)
    assert avoided(world) == {"a"}
    world.wait(1)
    assert not avoided(world)


def test_a_job_does_not_start_again_on_a_node_that_is_unhealthy(world):
    world.add_nodes("ab", GPU=1)
    group, other = world.create(gpu(1)), world.create(gpu(1))
    world.fail(group)
    world.set_health("a", "no disk")
    world.wait(30)
    assert group.state == "RESCHEDULING" and len(world.demand()) == 1
    world.remove(other)
    assert group.nodes == ["b"]


def test_only_a_second_failure_is_reason_to_fall_back(world):
    world.add_node("a", {MODEL: "H100"}, GPU=1)
    world.add_node("b", {MODEL: "L4"}, GPU=1)
    group = world.create(*(option(gpu(1), on={MODEL: model}) for model in ("H100", "L4")))
    world.fail(group)
    assert (group.nodes, group.restart_by) == (["a"], 0)
    world.fail(group)
    assert group.nodes == ["b"]


@pytest.mark.parametrize("repair_timeout", [0, 60])
def test_a_gang_leaves_only_the_node_at_fault(world, repair_timeout):
    world.add_nodes("abcd", GPU=1)
    group = world.create(gpu(1, 1, 1), repair_timeout=repair_timeout)
    world.fail(group, "b")
    assert set(group.nodes) == set("acd")
    world.succeed(group)
    assert avoided(world) == {"b"}


@pytest.mark.parametrize("seed", range(10))
def test_the_invariants_hold_as_jobs_fail_in_any_group(seed):
    rng, world, groups = random.Random(seed), World(starvation_after=1), []
    world.add_nodes("abcd", GPU=2)
    if seed % 2:
        world.set_quota("team", guarantee={"GPU": 3})

    def create():
        world.settle()
        if sum(group.state != "REMOVED" for group in groups) >= 8:
            return
        options = [gpu(*[rng.choice([1, 2])] * rng.randint(1, 2)) for _ in range(2)]
        flags = {flag: rng.random() < 0.5 for flag in ("preemptible", "upgrade", "working")}
        flags |= {"priority": rng.randrange(3), "repair_timeout": rng.choice([0, 5])}
        groups.append(world.create(*options, namespace=rng.choice(["team", "other"]), **flags))

    def to_some_group(action):
        world.settle()
        if placed := [group for group in groups if group.nodes]:
            action(rng.choice(placed))

    def replace_node():
        world.settle()
        world.kill(node_id := rng.choice(sorted(world.nodes)))
        world.add_node(f"{node_id}x", GPU=2)

    def on_node(*actions):
        world.settle()
        rng.choice(actions)(rng.choice(sorted(world.nodes)))

    actions = [
        *[create, lambda: to_some_group(lambda g: world.fail(g, rng.choice(g.nodes) or "a"))] * 4,
        *[lambda: to_some_group(world.succeed)] * 2,
        lambda: to_some_group(rng.choice([world.pause, world.finish_work, world.remove])),
        lambda: to_some_group(world.fail_for_good),
        lambda: on_node(world.drain, *[world.undrain] * 3),
        lambda: on_node(lambda id_: world.set_health(id_, rng.choice(["", "", "bad"]))),
        lambda: setattr(world, "silent", set(rng.sample("abc", rng.randrange(2)))),
        lambda: world.wait(rng.choice([2, 40])),
        replace_node,
    ]
    for _ in range(70):
        world.autostep = rng.random() < 0.7
        rng.choice(actions)()
        assert len(avoided(world)) <= 1
    world.wait(1000)
    assert not any(group.restart_by for group in groups if group.state != "REMOVED")
