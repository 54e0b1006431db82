"""Time limits and cordons."""

import pytest

from gcs_common.model.errors import InvalidArgument
from tests.core.world import cpu, requirements


@pytest.mark.parametrize("working", [True, False])
def test_work_gets_notice_and_the_group_is_removed_when_its_time_is_up(world, working):
    world.add_node("a", CPU=1)
    holder = world.create(cpu(1))
    group = world.create(cpu(1), time_limit=100, working=working)
    world.wait(500)
    world.remove(holder)
    world.wait(69)
    assert group.reason is None
    world.wait(1)
    assert (group.reason, group.notice.deadline) == ("TIME_LIMIT", world.now + 30)
    world.wait(29)
    assert group.state == "CREATED"
    world.wait(1)
    assert (group.state, group.removal_cause) == ("REMOVED", "it reached its time limit of 100 s")


def test_a_limit_within_the_grace_period_leaves_half_of_it_without_notice(world):
    world.add_node("a", CPU=1)
    group = world.create(cpu(1), time_limit=20)
    world.wait(9)
    assert group.reason is None
    world.wait(1)
    assert group.reason == "TIME_LIMIT"


@pytest.mark.parametrize("interruption", ["pause", "eviction", "loss"])
def test_the_limit_is_summed_over_placements(world, interruption):
    world.add_node("a", CPU=1)
    group = world.create(cpu(1), time_limit=100, preemptible=True)
    world.wait(40)
    if interruption == "pause":
        world.pause(group)
    elif interruption == "eviction":
        world.create(cpu(1), priority=1)
    else:
        world.kill("a")
    world.restart(downtime=1000)
    world.add_node("b", CPU=1)
    world.resume(group)
    world.wait(59)
    assert group.state == "CREATED"
    world.wait(1)
    assert group.state == "REMOVED"


def test_the_clock_runs_through_a_repair_and_a_restart(world):
    world.add_nodes("abc", CPU=1)
    group = world.create(cpu(1, 1), time_limit=100, working=True)
    world.wait(30)
    world.kill(group.nodes[0])
    world.wait(50)
    world.restart(downtime=10)
    assert group.notice.deadline == world.now + 10
    world.wait(10)
    assert group.state == "REMOVED"


def test_an_assignment_that_is_never_confirmed_costs_no_time(world):
    world.add_node("a", CPU=1)
    world.silent.add("a")
    group = world.create(cpu(1), time_limit=15)
    world.wait(100)
    assert group.state != "REMOVED" and group.held_seconds == 0


@pytest.mark.parametrize("limit", [0, -1, float("nan"), float("inf")])
def test_a_limit_is_a_positive_duration(limit):
    with pytest.raises(InvalidArgument, match="time_limit"):
        requirements(cpu(1), time_limit=limit)


def test_a_cordoned_node_takes_nothing_new_and_keeps_what_it_has(world):
    world.add_node("a", CPU=4)
    running = world.create(cpu(1), preemptible=True, working=True)
    world.cordon("a")
    world.restart()
    waiting = world.create(cpu(4), cpu(1), priority=1)
    world.wait(86400)
    assert (running.epoch, running.reason) == (1, None)
    assert (waiting.state, waiting.infeasible) == ("PENDING", False)
    assert waiting.explain().options[1].nearest_miss == "every suitable node is cordoned"
    world.uncordon("a")
    assert waiting.option == 1


def test_a_cordon_calls_off_an_eviction_that_would_put_new_bundles_there(world):
    world.add_node("a", CPU=1)
    victim = world.create(cpu(1), preemptible=True, working=True)
    world.create(cpu(1), priority=1)
    world.cordon("a")
    assert (victim.state, victim.reason) == ("CREATED", None)


def test_a_cordon_outlasts_a_drain(world):
    world.add_node("a", CPU=1)
    world.cordon("a")
    world.drain("a")
    world.undrain("a")
    assert world.create(cpu(1)).state == "PENDING"
