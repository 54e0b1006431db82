"""Confirmation, refusal and silence, and the daemon's own absence."""

import pytest

from gcs.core.state import transitions
from gcs_protos.v1.node_pb2 import HoldingReport
from tests.core.world import cpu, option


def test_a_node_that_never_confirms_is_passed_over(world):
    world.add_node("mute", CPU=4)
    world.silent.add("mute")
    group = world.create(cpu(4))
    world.add_node("b", CPU=4)
    world.wait(9)
    assert (group.state, group.nodes) == ("PREPARED", ["mute"])
    world.wait(1)
    assert (group.state, group.nodes) == ("CREATED", ["b"])
    assert world.free("mute") == {"CPU": 4}


def test_a_refusal_keeps_the_groups_rank_and_backs_off_the_node(world):
    world.add_node("a", CPU=4)
    world.refusing.add("a")
    first, second = world.create(cpu(4)), world.create(cpu(4))
    assert (first.state, first.infeasible) == ("PENDING", False)
    world.wait(5)
    world.refusing.clear()
    world.wait(9)
    assert first.state == "PENDING", "the second refusal doubled the wait"
    world.wait(1)
    assert (first.state, second.state) == ("CREATED", "PENDING")


def test_a_refused_repair_undoes_that_attempt_only(world):
    world.add_nodes("ab", CPU=4)
    group = world.create(cpu(4, 4))
    survivor = group.nodes.index("a")
    world.kill("b")
    world.refusing.add("c")
    world.add_node("c", CPU=4)
    assert (group.state, sorted(group.nodes)) == ("RESCHEDULING", ["", "a"])
    assert group.grants[survivor].epoch == 1


def test_answers_about_an_earlier_attempt_are_ignored(world):
    world.add_node("a", CPU=4)
    world.silent.add("a")
    group = world.create(cpu(4))
    earlier = group.epoch
    world.wait(15)
    assert (group.state, group.epoch) == ("PREPARED", earlier + 2)
    for refusal in ("", "no"):
        late = HoldingReport(
            node_id="a", placement_group_id=group.id, epoch=earlier, refusal=refusal
        )
        world.do(world.scheduler.report, late)
        assert (group.state, group.epoch) == ("PREPARED", earlier + 2)


def test_a_stall_of_the_daemon_is_not_held_against_a_node(world):
    world.add_node("a", CPU=4)
    world.silent.add("a")
    group = world.create(cpu(4))
    world.now += 60
    world.scheduler.excuse_stall()
    world.scheduler.advance(world.now)
    world.wait(9)
    assert (group.state, group.epoch) == ("PREPARED", 1)
    world.wait(1)
    assert group.state == "PENDING"


def test_an_unreachable_node_keeps_its_bundles_and_takes_no_more(world):
    world.add_node("a", CPU=4)
    placed = world.create(cpu(2))
    world.set_reachable("a", False)
    waiting = world.create(cpu(2))
    assert (placed.state, waiting.state, waiting.infeasible) == ("CREATED", "PENDING", False)
    world.set_reachable("a", True)
    assert (placed.epoch, waiting.state) == (1, "CREATED")


def test_a_long_absence_of_the_daemon_changes_nothing(world):
    world.add_nodes("ab", CPU=4)
    placed = world.create(option(cpu(2, 2), "STRICT_SPREAD"))
    world.silent.update("ab")
    prepared, first, second = world.create(cpu(2, 2)), world.create(cpu(4)), world.create(cpu(4))
    before = placed.record, prepared.nodes
    world.silent.clear()

    world.restart(attach=False, downtime=300)
    world.wait(9)
    assert prepared.state == "PREPARED"
    for node in "ab":
        world.set_reachable(node, True)
    assert (placed.record, prepared.nodes) == before
    assert prepared.state == "CREATED"
    world.add_node("c", CPU=4)
    assert (first.state, second.state) == ("CREATED", "PENDING")


def test_after_a_restart_a_fallback_waits_for_the_primarys_node_to_return(world):
    world.add_node("big", CPU=8)
    world.add_node("small", CPU=1)
    world.restart(attach=False)
    world.set_reachable("small", True)
    group = world.create(cpu(8), cpu(1))
    world.wait(2)
    world.set_reachable("big", True)
    assert group.option == 0


def test_a_slow_start_does_not_use_up_the_time_that_nodes_have_to_return(world):
    world.add_node("big", CPU=8)
    world.add_node("small", CPU=1)
    world.restart(attach=False)
    world.now += 30
    world.scheduler.advance(world.now)
    world.scheduler.excuse_stall()
    world.set_reachable("small", True)
    group = world.create(cpu(8), cpu(1))
    world.set_reachable("big", True)
    assert group.option == 0


def test_after_a_restart_a_node_that_stays_away_is_not_waited_for_long(world):
    world.add_node("big", CPU=8)
    world.add_node("small", CPU=1)
    world.restart(attach=False)
    world.set_reachable("small", True)
    group = world.create(cpu(8), cpu(1))
    world.wait(5)
    assert group.option == 1


def test_a_restart_between_a_nodes_death_and_its_groups_loss_takes_the_loss(world):
    world.add_node("a", CPU=4)
    group = world.create(cpu(4))
    world.add_node("b", CPU=4)
    del world.nodes["a"], world.held["a"]
    world.restart()
    assert (group.state, group.nodes) == ("CREATED", ["b"])


def test_a_restart_on_a_clock_that_is_behind_prolongs_no_wait(world):
    world.add_nodes("abc", CPU=1)
    lamed, drained = world.create(cpu(1, 1)), world.create(cpu(1))
    patient = world.create(cpu(9), [{"disk": 1}], fallback_after=20)
    world.kill(lamed.nodes[0])
    world.drain(drained.nodes[0], 20)

    world.restart(downtime=-900)
    world.add_node("d", CPU=1, disk=1)
    assert lamed.state == "CREATED"
    world.wait(20)
    assert (drained.nodes, patient.option) == ([], 1)


def test_a_large_assignment_reaches_its_nodes_over_several_steps(world, monkeypatch):
    monkeypatch.setattr(transitions, "_ASSIGNMENTS_PER_SLICE", 2)
    world.add_nodes("abcde", CPU=1)
    seen = len(world.decisions)
    assert world.create(cpu(1) * 5).state == "CREATED"
    assert [len(d.assignments) for d in world.decisions[seen:] if d.assignments] == [2, 2, 1]


@pytest.mark.parametrize("then", ["whole loss", "partial loss", "removal"])
def test_a_node_that_returns_under_its_id_before_a_step_gains_nothing_from_the_past(world, then):
    world.add_nodes("ab", CPU=4)
    group = world.create(cpu(3, 3) if then == "partial loss" else cpu(3))
    lost = group.nodes[0]
    world.autostep = False
    world.kill(lost)
    world.add_node(lost, CPU=1)
    if then == "removal":
        world.remove(group)
    world.settle()
    assert world.free(lost) == {"CPU": 1}
