"""Priority and preemption."""

import random

import pytest

from gcs_common.model.requirements import parse_requirements
from tests.core.world import cpu, gpu, option
from tests.simulation.oracle import Oracle


def test_a_victim_gets_notice_and_nobody_else_gets_its_place(world):
    world.add_node("a", CPU=4)
    victim = world.create(cpu(3), preemptible=True, working=True)
    urgent = world.create(cpu(4), priority=1)
    assert (victim.state, victim.reason, urgent.state) == ("CREATED", "EVICTION", "PENDING")
    assert world.create(cpu(1), priority=1).state == "PENDING", "the free CPU is claimed"
    world.wait(29)
    assert victim.state == "CREATED"
    world.wait(1)
    assert (victim.state, victim.nodes, urgent.state) == ("RESCHEDULING", [], "CREATED")


@pytest.mark.parametrize("holder", [{"priority": -1}, {"preemptible": True}])
def test_only_preemptible_groups_of_strictly_lower_priority_are_evicted(world, holder):
    world.add_node("a", CPU=4)
    safe = world.create(cpu(4), **holder)
    world.create(cpu(4))
    assert (safe.state, safe.epoch) == ("CREATED", 1)


def test_nobody_is_evicted_until_that_places_the_newcomer(world):
    world.add_node("a", CPU=4)
    victim, firm = world.create(cpu(2), preemptible=True), world.create(cpu(1))
    urgent = world.create(cpu(4), priority=1)
    assert (victim.epoch, urgent.state) == (1, "PENDING")
    world.remove(firm)
    assert (victim.state, urgent.state) == ("RESCHEDULING", "CREATED")


def test_no_victim_could_have_been_spared(world):
    world.add_node("a", CPU=8)
    large = world.create(cpu(5), preemptible=True)
    small = [world.create(cpu(1), preemptible=True) for _ in range(3)]
    world.create(cpu(5), priority=1)
    assert large.state == "RESCHEDULING"
    assert [group.epoch for group in small] == [1, 1, 1]


def test_the_lowest_priority_goes_first(world):
    world.add_nodes("ab", CPU=4)
    low, middle = (world.create(cpu(4), preemptible=True, priority=p) for p in (0, 1))
    world.create(cpu(4), priority=2)
    assert (low.state, middle.epoch) == ("RESCHEDULING", 1)


def test_a_free_fallback_comes_before_an_eviction(world):
    world.add_node("a", GPU=1, CPU=1)
    spared = world.create(gpu(1), preemptible=True)
    assert world.create(gpu(1), cpu(1), priority=1).option == 1
    assert spared.epoch == 1


def test_a_victim_keeps_its_place_and_its_spent_patience(world):
    world.add_node("gpu", GPU=1)
    victim = world.create(gpu(1), cpu(1), preemptible=True, fallback_after=30)
    later = world.create(cpu(1))
    world.wait(30)
    world.create(gpu(1), priority=1)
    world.add_node("cpu", CPU=1)
    assert (victim.option, later.state) == (1, "PENDING")


def test_victims_leave_one_by_one_and_the_claim_keeps_what_they_free(world):
    world.add_node("a", GPU=2)
    quick = world.create(gpu(1), preemptible=True)
    slow = world.create(gpu(0.5), preemptible=True, working=True)
    urgent = world.create(gpu(2), priority=1)
    assert (quick.state, slow.state) == ("RESCHEDULING", "CREATED")
    assert urgent.planned_move.evicted_group_ids == [slow.id]
    world.restart()
    assert quick.state == "RESCHEDULING"
    world.finish_work(slow)
    assert urgent.state == "CREATED"


@pytest.mark.parametrize("relief", ["removed", "paused", "room elsewhere", "claim broken"])
def test_an_eviction_that_is_no_longer_needed_is_called_off(world, relief):
    world.add_node("a", CPU=4)
    victim = world.create(cpu(4), preemptible=True, working=True)
    world.add_node("b", CPU=4)
    urgent = world.create(option(cpu(4, 4), "STRICT_SPREAD"), priority=1)
    assert victim.reason == "EVICTION"
    {
        "removed": lambda: world.remove(urgent),
        "paused": lambda: world.pause(urgent),
        "room elsewhere": lambda: world.add_node("c", CPU=4),
        "claim broken": lambda: world.kill("b"),
    }[relief]()
    world.wait(60)
    assert (victim.state, victim.reason, victim.epoch) == ("CREATED", None, 1)


def test_a_repair_may_evict_without_stopping_its_own_work(world):
    world.add_nodes("ab", CPU=4)
    urgent = world.create(cpu(4, 4), priority=1, working=True)
    world.add_node("c", CPU=4)
    victim = world.create(cpu(4), preemptible=True)
    world.kill("b")
    assert (sorted(urgent.nodes), urgent.last_notice_id) == (["a", "c"], 0)
    assert victim.state == "RESCHEDULING"


@pytest.mark.parametrize("seed", range(12))
def test_brute_force_can_spare_no_victim(world, seed):
    pick = random.Random(seed).choice
    world.add_nodes("ab", CPU=4, GPU=2)
    asked = [gpu(0.5), gpu(0.5), gpu(1), cpu(1), cpu(1), cpu(2), cpu(1, 1)]
    groups = [world.create(pick(asked), preemptible=True, working=True) for _ in range(14)]
    urgent = world.create([{"CPU": pick([1, 2, 3]), "GPU": pick([0.6, 1])}] * 2, priority=1)
    victims = [group for group in groups if group.reason == "EVICTION"]
    oracle = Oracle([], world.nodes.values())
    (wanted,) = parse_requirements(urgent.record).options
    staying = [group.record for group in groups if group not in victims]
    assert victims and oracle.fits(wanted, staying)
    assert not any(oracle.fits(wanted, [*staying, victim.record]) for victim in victims)
