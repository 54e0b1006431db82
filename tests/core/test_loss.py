"""Whole loss starts again from option 0; partial loss repairs the active option."""

import math

from tests.core.world import cpu, gpu, option


def test_whole_loss_starts_again_from_the_primary(world):
    world.add_nodes("ab", CPU=2)
    group = world.create(gpu(1), cpu(2, 2))
    world.add_node("gpu", GPU=1)
    world.add_nodes("cd", CPU=2)
    assert group.option == 1
    world.kill("a", "b")
    assert (group.state, group.option, group.nodes) == ("CREATED", 0, ["gpu"])
    assert not group.passed_over


def test_nodes_that_die_a_moment_apart_are_a_whole_loss(world):
    world.add_nodes("ab", CPU=2)
    group = world.create(gpu(1), cpu(2, 2))
    world.add_node("gpu", GPU=1)
    world.add_nodes("cd", CPU=2)
    world.kill("a")
    world.wait(0.05)
    world.kill("b")
    assert (group.option, group.nodes) == (0, ["gpu"])


def test_a_repair_waits_to_learn_the_fate_of_a_survivor_that_is_cut_off(world):
    world.add_nodes("ab", CPU=2)
    group = world.create(gpu(1), cpu(2, 2))
    world.add_node("gpu", GPU=1)
    world.add_nodes("cd", CPU=2)
    world.set_reachable("b", False)
    world.kill("a")
    world.wait(10)
    world.kill("b")
    assert group.option == 0


def test_a_group_that_has_lost_everything_is_rescheduling_with_no_bundles(world):
    world.add_node("a", CPU=2)
    group = world.create(cpu(2))
    world.kill("a")
    assert (group.state, group.option, group.nodes, group.epoch) == ("RESCHEDULING", None, [], 2)
    assert group.infeasible


def test_whole_loss_rearms_patience(world):
    world.add_node("gpu", GPU=1)
    world.add_node("a", CPU=1)
    group = world.create(gpu(1), cpu(1), fallback_after=30)
    world.wait(100)
    world.kill("gpu")
    world.wait(29)
    assert group.option is None
    world.wait(1)
    assert group.option == 1


def test_partial_loss_repairs_the_active_option_and_leaves_survivors_alone(world):
    world.add_nodes("ab", CPU=2)
    group = world.create(gpu(1), cpu(2, 2))
    survivor, doomed = group.nodes
    world.add_node("gpu", GPU=1)
    seen = len(world.decisions)

    world.kill(doomed)
    assert (group.state, group.option, group.nodes) == ("RESCHEDULING", 1, [survivor, ""])
    world.wait(10)
    world.add_node("c", CPU=2)
    assert (group.state, group.option, group.nodes) == ("CREATED", 1, [survivor, "c"])
    assert [grant.epoch for grant in group.grants] == [1, 3]
    assert {h.node_id for d in world.decisions[seen:] for h in d.assignments} == {"c"}


def test_a_repair_keeps_to_the_strategy(world):
    world.add_nodes("ab", CPU=8)
    group = world.create(option(cpu(1, 1), "STRICT_SPREAD"))
    world.kill("b")
    assert (group.state, group.infeasible) == ("RESCHEDULING", True)
    world.add_node("c", CPU=1)
    assert sorted(group.nodes) == ["a", "c"]


def test_a_repair_that_cannot_succeed_sleeps(world):
    world.add_nodes("ab", CPU=2)
    group = world.create(cpu(2, 2))
    world.kill("b")
    world.wait(60)
    assert group.state == "RESCHEDULING" and "a" in group.nodes
    assert world.scheduler.wake_at is None


def test_with_no_repair_time_any_loss_is_whole(world):
    world.add_nodes("ab", CPU=2)
    group = world.create(cpu(2, 2), cpu(1), repair_timeout=0)
    world.kill("b")
    assert (group.state, group.option) == ("CREATED", 1)
    assert world.free("a") == {"CPU": 1}


def test_with_endless_repair_time_the_group_never_moves(world):
    world.add_nodes("ab", CPU=2)
    group = world.create(cpu(2, 2), cpu(1), repair_timeout=math.inf)
    world.kill("b")
    world.wait(1e6)
    assert (group.state, group.option) == ("RESCHEDULING", 0)


def test_an_overdue_repair_moves_with_notice_and_reuses_its_survivors(world):
    world.add_nodes("ab", CPU=2)
    group = world.create(cpu(2, 2), cpu(1, 1), working=True)
    world.kill("b")
    world.wait(30)
    world.restart()
    world.wait(29)
    assert group.reason is None
    world.wait(1)
    assert (group.reason, group.option) == ("OVERDUE_REPAIR", 0)
    world.finish_work(group)
    assert (group.state, group.option, group.nodes) == ("CREATED", 1, ["a", "a"])


def test_an_overdue_repair_does_not_rearm_patience(world):
    world.add_nodes("ab", CPU=2)
    group = world.create(cpu(2, 2), cpu(1), fallback_after=100)
    world.kill("b")
    world.wait(99)
    assert group.option == 0
    world.wait(1)
    assert group.option == 1


def test_a_replacement_that_arrives_during_the_notice_calls_off_the_move(world):
    world.add_nodes("ab", CPU=2)
    group = world.create(cpu(2, 2), cpu(1), working=True)
    world.kill("b")
    world.wait(61)
    world.add_node("c", CPU=2)
    assert (group.state, group.option, group.reason) == ("CREATED", 0, None)


def test_two_half_lost_groups_do_not_block_each_other_for_ever(world):
    world.add_nodes("ab", CPU=2)
    higher = world.create(cpu(2, 2))
    world.add_nodes("cd", CPU=2)
    lower = world.create(cpu(2, 2), working=True)
    world.kill("b")
    world.wait(5)
    world.kill("d")
    world.wait(59)
    assert lower.reason is None, "its own repair is not overdue yet"
    world.wait(1)
    assert (higher.reason, lower.reason) == (None, "EVICTION")
    world.finish_work(lower)
    assert (higher.state, sorted(higher.nodes)) == ("CREATED", ["a", "c"])
    assert (lower.state, lower.nodes) == ("RESCHEDULING", [])


def test_survivors_are_not_taken_unless_that_makes_the_group_whole(world):
    world.add_nodes("abc", CPU=2)
    world.create(cpu(2, 2, 2))
    world.add_nodes("de", CPU=2)
    lower = world.create(cpu(2, 2))
    world.kill("b", "c", "e")
    world.wait(600)
    assert "d" in lower.nodes


def test_a_death_before_confirmation_undoes_the_attempt(world):
    world.add_nodes("ab", CPU=2)
    world.silent.add("b")
    group = world.create(cpu(2, 2), cpu(2))
    world.kill("b")
    assert (group.state, group.option, group.nodes) == ("CREATED", 1, ["a"])
