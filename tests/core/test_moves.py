"""Moving back, drain and pause, and how their requests overlap."""

from itertools import permutations

import pytest

from gcs_common.model.errors import FailedPrecondition, NotFound
from tests.core.world import at, cpu, gpu, option


def on_fallback(world, **policy):
    world.add_node("cpu", CPU=4)
    return world.create(gpu(1), cpu(4), **policy)


def test_a_group_stays_on_its_fallback_unless_it_asks_to_move_back(world):
    group = on_fallback(world)
    world.add_node("gpu", GPU=1)
    world.wait(600)
    assert group.option == 1


def test_an_upgrade_claims_gives_notice_and_leaves_nothing_behind(world):
    group = on_fallback(world, upgrade=True, working=True)
    world.add_node("gpu", GPU=1)
    assert (group.option, group.reason, group.planned_move.option_index) == (1, "UPGRADE", 0)
    assert world.create(gpu(1), priority=5).state == "PENDING"
    world.finish_work(group)
    assert (group.state, group.option, group.reason) == ("CREATED", 0, None)
    assert world.free("cpu") == {"CPU": 4}


def test_a_claim_survives_a_restart_and_the_work_gets_its_full_grace(world):
    group = on_fallback(world, upgrade=True, working=True)
    world.add_node("gpu", GPU=1)
    rival = world.create(gpu(1))
    world.restart(downtime=300)
    world.wait(29)
    assert (group.option, group.notice.notice_id) == (1, 1)
    world.wait(1)
    assert (group.option, rival.state) == (0, "PENDING")


@pytest.mark.parametrize("removed", [False, True])
def test_the_members_of_an_array_upgrade_one_at_a_time(world, removed):
    world.add_node("cpu", CPU=4)
    policy = {"upgrade": True, "working": True, "array_id": "servers"}
    members = [world.create(gpu(1), cpu(1), **policy) for _ in range(3)]
    world.add_node("gpu", GPU=3)
    world.restart()
    while members:
        (moving,) = [member for member in members if member.reason == "UPGRADE"]
        members.remove(moving)
        for member in members:
            assert "another member" in world.scheduler.explain(member.id, world.now).summary
        world.remove(moving) if removed else world.finish_work(moving)
        world.wait(world.settings.upgrade_cooldown - 1)
        assert not any(member.reason for member in members)
        world.wait(1)


def test_an_upgrade_may_reuse_its_own_bundles(world):
    world.add_node("a", CPU=4)
    neighbour = world.create(cpu(1))
    group = world.create(cpu(4), cpu(3), upgrade=True)
    world.remove(neighbour)
    assert (group.state, group.option) == ("CREATED", 0)


@pytest.mark.parametrize(("priority", "upgrades"), [(1, False), (0, False), (-1, True)])
def test_an_upgrade_yields_to_waiting_groups_of_equal_or_higher_priority(world, priority, upgrades):
    group = on_fallback(world, upgrade=True)
    world.create(gpu(1), priority=priority)
    world.add_node("gpu", GPU=1)
    assert (group.option == 0) == upgrades


def test_an_upgrade_evicts_nobody(world):
    world.add_node("gpu", GPU=1)
    weak = world.create(gpu(1), preemptible=True)
    group = on_fallback(world, upgrade=True, priority=9)
    world.wait(600)
    assert (group.option, weak.epoch) == (1, 1)


def test_a_broken_claim_cancels_the_move_and_the_work_goes_on(world):
    group = on_fallback(world, upgrade=True, working=True)
    world.add_node("gpu", GPU=1)
    world.kill("gpu")
    world.wait(60)
    assert (group.state, group.option, group.epoch, group.reason) == ("CREATED", 1, 1, None)


def test_a_node_that_comes_and_goes_does_not_make_a_group_flap(world):
    group = on_fallback(world, upgrade=True)
    for number in range(30):
        world.add_node(f"gpu{number}", GPU=1)
        world.wait(1)
        world.kill(f"gpu{number}")
        world.wait(1)
    assert group.last_notice_id == 4
    world.add_node("steady", GPU=1)
    world.wait(40)
    assert group.option == 0


def test_a_drain_moves_only_the_bundles_on_that_node(world):
    world.add_nodes("ab", CPU=4)
    group = world.create(cpu(4, 4), working=True)
    staying, leaving = group.nodes
    world.add_node("c", CPU=4)
    world.drain(leaving)
    assert group.reason == "DRAIN"
    world.finish_work(group)
    assert (group.state, group.nodes, group.reason) == ("CREATED", [staying, "c"], None)
    assert group.grants[0].epoch == 1
    assert world.create(cpu(1)).state == "PENDING"


def test_a_drain_may_move_a_group_to_another_option(world):
    world.add_nodes("ab", CPU=4)
    group = world.create(cpu(4, 4), cpu(2, 2))
    world.drain("b")
    assert (group.option, group.nodes) == (1, ["a", "a"])


def test_with_nowhere_to_go_work_runs_until_the_deadline_is_near(world):
    world.add_node("a", CPU=4)
    group = world.create(cpu(4), working=True)
    world.drain("a", 100)
    world.wait(69)
    world.restart()
    assert group.reason is None
    world.wait(1)
    assert (group.reason, group.notice.deadline) == ("DRAIN", world.now + 30)
    world.wait(30)
    assert (group.state, group.nodes) == ("RESCHEDULING", [])
    world.undrain("a")
    assert group.state == "CREATED"


def test_a_drains_deadline_cuts_the_grace_period_short(world):
    world.add_node("a", CPU=4)
    group = world.create(cpu(4), working=True)
    world.add_node("b", CPU=4)
    world.drain("a", 5)
    world.drain("a", 500)
    world.wait(5)
    assert group.nodes == ["b"]


def test_an_undrain_calls_off_the_move(world):
    world.add_node("a", CPU=4)
    group = world.create(cpu(4), working=True)
    world.add_node("b", CPU=4)
    world.drain("a")
    world.undrain("a")
    world.wait(600)
    assert (group.nodes, group.epoch, group.reason) == (["a"], 1, None)
    assert world.free("b") == {"CPU": 4}


def test_a_drain_if_idle_refuses_a_node_that_holds_or_is_promised_a_bundle(world):
    on_fallback(world, upgrade=True, working=True)
    world.add_node("gpu", GPU=1)
    world.add_node("idle", disk=1)
    for node in ("cpu", "gpu"):
        with pytest.raises(FailedPrecondition):
            world.drain(node, only_if_idle=True)
    with pytest.raises(NotFound):
        world.drain("unknown")
    world.drain("idle", only_if_idle=True)
    assert [n for n, node in world.nodes.items() if node.HasField("drain_deadline")] == ["idle"]


def test_a_pause_frees_the_bundles_and_a_resume_considers_every_option(world):
    group = on_fallback(world, working=True)
    world.pause(group)
    assert (group.state, group.reason) == ("CREATED", "PAUSE")
    world.finish_work(group)
    world.add_node("gpu", GPU=1)
    world.restart()
    assert (group.state, group.nodes, world.demand()) == ("PAUSED", [], [])
    assert world.free("cpu") == {"CPU": 4}
    world.resume(group)
    assert (group.state, group.option) == ("CREATED", 0)


def test_a_pause_waits_for_every_node(world):
    world.add_nodes("ab", CPU=4)
    group = world.create(cpu(4, 4))
    world.silent.add("b")
    world.pause(group)
    world.wait(29)
    assert group.state == "CREATED"
    world.wait(1)
    assert group.state == "PAUSED"


def test_a_waiting_group_pauses_at_once(world):
    group = world.create(cpu(1))
    world.pause(group)
    assert (group.state, group.infeasible) == ("PAUSED", False)
    world.resume(group)
    assert (group.state, group.infeasible) == ("PENDING", True)


def test_a_resume_during_the_notice_withdraws_it(world):
    group = on_fallback(world, working=True)
    world.pause(group)
    world.resume(group)
    world.wait(60)
    assert (group.state, group.epoch, group.reason) == ("CREATED", 1, None)


def test_a_loss_during_a_pause_ends_as_paused(world):
    group = on_fallback(world, working=True)
    world.add_node("spare", CPU=4)
    world.pause(group)
    world.kill("cpu")
    assert group.state == "PAUSED"


PRECEDENCE = ["REMOVAL", "PAUSE", "EVICTION", "DRAIN", "OVERDUE_REPAIR", "UPGRADE"]


@pytest.mark.parametrize(("first", "second"), list(permutations(PRECEDENCE, 2)))
def test_overlapping_requests_resolve_by_one_table(world, first, second):
    world.add_nodes("ab", {"pool": "old"}, CPU=4)
    old = option(cpu(4, 4), on={"pool": "old"})
    group = world.create(
        gpu(1),
        old,
        option(cpu(1), on={"pool": "spare"}),
        upgrade=True,
        preemptible=True,
        repair_timeout=1,
        working=True,
    )
    world.add_node("spare", {"pool": "spare"}, CPU=1)
    requests = {
        "REMOVAL": lambda: world.remove(group),
        "PAUSE": lambda: group.state == "REMOVED" or world.pause(group),
        "EVICTION": lambda: world.create(at("a", cpu(4)), priority=1),
        "DRAIN": lambda: world.drain("a", 25),
        "OVERDUE_REPAIR": lambda: world.kill("b"),
        "UPGRADE": lambda: world.add_node("gpu", GPU=1),
    }
    for request in (first, second):
        requests[request]()
        world.wait(2)

    winner = min(first, second, key=PRECEDENCE.index)
    if {first, second} == {"DRAIN", "EVICTION"}:
        winner = "DRAIN"  # Nobody is evicted for a node that takes no bundles.
    if (first, second) == ("UPGRADE", "OVERDUE_REPAIR"):
        winner = "UPGRADE"  # It has a whole new placement already, and needs no repair.
    if winner != "REMOVAL":
        assert (group.reason, group.notice.notice_id) == (winner, 1)
    world.finish_work(group)
    assert group.state == {"REMOVAL": "REMOVED", "PAUSE": "PAUSED"}.get(winner, "CREATED")
    assert not {"a", "b"} & set(group.nodes) and group.reason is None


def test_with_no_repair_time_a_drain_takes_the_whole_placement(world):
    world.add_nodes("ab", CPU=1)
    group = world.create(cpu(1, 1), repair_timeout=0)
    world.drain("a", 10)
    world.wait(10)
    assert (group.state, group.nodes, world.free("b")) == ("RESCHEDULING", [], {"CPU": 1})


def test_a_drained_node_may_die_while_its_group_waits_for_a_victim(world):
    world.add_node("big", GPU=1)
    victim = world.create(gpu(1), preemptible=True, working=True)
    world.add_nodes("ab", CPU=4)
    group = world.create(cpu(4, 4), gpu(1), priority=1)
    world.drain("b")
    assert victim.reason == "EVICTION"
    world.kill("b")
    world.finish_work(victim)
    assert (group.state, group.nodes) == ("CREATED", ["big"])
