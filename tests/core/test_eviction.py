"""Priority and preemption."""

import gc
import random
from itertools import combinations

import pytest

from benchmarks.virtual import VirtualCluster
from gcs.core import GroupSpec
from gcs.core.placement.vacancy import Vacancy
from gcs.core.slicing import run_to_end
from gcs.core.views import explain
from gcs_common.model.requirements import parse_requirements
from gcs_protos.v1.node_pb2 import NodeSpec
from tests.core.world import World, cpu, gpu, option, requirements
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


@pytest.mark.parametrize("seed", range(60))
def test_brute_force_finds_no_lower_victims_and_none_that_stop_less(world, seed):
    pick = random.Random(seed).choice
    for node_id in "abc":
        world.add_node(node_id, {"rack": pick("xy")}, CPU=4, GPU=pick([2, 4]))
    shapes = [
        gpu(0.5),
        gpu(1),
        gpu(1),
        gpu(2),
        gpu(3),
        gpu(1, 1),
        gpu(2, 2),
        [{"CPU": 2, "GPU": 1}],
    ]
    groups = [
        world.create(
            option(pick(shapes), pick(["PACK", "SPREAD"])),
            priority=priority,
            preemptible=pick([True] * 5 + [False]),
            working=True,
        )
        for priority in sorted((pick([0, 0, 1, 2]) for _ in range(9)), reverse=True)
    ]
    for group in [group for group in groups if not group.nodes]:
        groups.remove(group)
        world.remove(group)
    wanted = option(
        pick([gpu(2), gpu(2, 2), gpu(1, 1, 1), gpu(0.6, 0.6), [{"CPU": 3}, {"GPU": 2}]]),
        pick(["PACK", "STRICT_PACK", "STRICT_SPREAD"]),
        topology=pick([None, {"rack": "STRICT_PACK"}]),
    )
    oracle, records = Oracle([], world.nodes.values()), {g: g.record for g in groups}
    planned, urgent = world.plan(wanted, priority=3), world.create(wanted, priority=3)
    (parsed,) = parse_requirements(urgent.record).options

    def harm(victims):
        bundles = [b.resources for v in victims for b in v.scheduling_strategy[0].bundles]
        totals = (sum(bundle.get(name, 0) for bundle in bundles) for name in ("GPU", "CPU"))
        return max((victim.policy.priority for victim in victims), default=-1), *totals

    evictable = [group for group in groups if group.policy.preemptible]
    subsets = [s for size in range(len(evictable) + 1) for s in combinations(evictable, size)]
    enough = (
        subset
        for subset in sorted(subsets, key=harm)
        if oracle.fits(parsed, [records[group] for group in groups if group not in subset])
    )
    victims = [group for group in groups if group.reason == "EVICTION"]
    assert harm(victims) == harm(next(enough, ()))
    if victims:
        assert "evicting" in planned.summary and planned.in_the_way_count == len(victims)


def test_a_gang_is_spared_if_as_much_work_on_single_nodes_will_do(world):
    world.add_nodes("abcd", GPU=8)
    singles = [world.create(gpu(8), preemptible=True) for _ in range(2)]
    gang = world.create(gpu(8, 8), preemptible=True)
    world.create(gpu(8, 8), priority=1)
    assert [group.state for group in (gang, *singles)] == ["CREATED", *["RESCHEDULING"] * 2]


def test_two_low_victims_go_before_one_of_a_higher_priority(world):
    world.add_nodes("ab", GPU=8)
    middle = world.create(gpu(8), preemptible=True, priority=50)
    low = [world.create(gpu(4), preemptible=True) for _ in range(2)]
    world.create(gpu(8), priority=100)
    assert (middle.epoch, {group.state for group in low}) == (1, {"RESCHEDULING"})


def test_a_fallback_is_taken_if_its_victims_are_of_a_lower_priority(world):
    world.add_node("a", GPU=1, CPU=1)
    middle = world.create(gpu(1), preemptible=True, priority=50)
    world.create(cpu(1), preemptible=True)
    assert (world.create(gpu(1), cpu(1), priority=100).option, middle.epoch) == (1, 1)


def test_a_small_group_goes_before_a_later_gang(world):
    world.add_nodes("abcd", GPU=8)
    world.add_node("e", GPU=1)
    small, gang = (world.create(shape, preemptible=True) for shape in (gpu(1), gpu(8) * 4))
    world.create(gpu(1), priority=1)
    assert (small.state, gang.epoch) == ("RESCHEDULING", 1)


def test_of_equals_the_latest_goes(world):
    world.add_node("a", GPU=2)
    early = world.create(gpu(1), preemptible=True)
    world.wait(1)
    late = world.create(gpu(1), preemptible=True)
    world.create(gpu(1), priority=1)
    assert (early.state, late.state) == ("CREATED", "RESCHEDULING")


def crowded(nodes):
    """A scheduler whose nodes are full of 1-GPU groups. It is too large for the world's checks."""
    cluster = VirtualCluster(
        (NodeSpec(node_id=f"n{number}", resources={"GPU": 8}) for number in range(nodes)),
        lambda change: None,
    )
    asked = requirements(gpu(1), preemptible=True)
    cluster.scheduler.create([GroupSpec(f"g{n}", n, "", "d", "", asked) for n in range(8 * nodes)])
    cluster.settle()
    return cluster


def plan(cluster, *options, **policy):
    return run_to_end(cluster.scheduler.plan(requirements(*options, **policy), "d"))


def test_plan_names_the_victims_of_a_large_gang():
    told = plan(crowded(100), gpu(8) * 32, priority=10)
    assert "by evicting" in told.summary and told.in_the_way_count == 256


def test_plan_is_undecided_where_the_search_for_victims_is_cut_short(monkeypatch):
    monkeypatch.setattr(explain, "_EVICTION_SLICES", 1)
    told = plan(crowded(100), gpu(8) * 32, priority=10)
    assert told.summary.startswith("It is undecided")


def test_among_many_nodes_the_emptiest_are_cleared():
    cluster = crowded(100)
    for number in (*range(80, 87), *range(400, 406)):
        cluster.scheduler.remove(f"g{number}", "")
    assert plan(cluster, gpu(8, 8), priority=1).in_the_way_count == 3


def test_an_eviction_gives_no_more_than_max_grace_period(world):
    world.add_node("a", CPU=1)
    victim = world.create(cpu(1), preemptible=True, working=True, grace_period=1e9)
    urgent = world.create(cpu(1), priority=1)
    assert urgent.explain().latest_start_in == 600
    world.wait(599)
    assert victim.state == "CREATED"
    world.wait(1)
    assert urgent.state == "CREATED"


def test_a_higher_priority_takes_over_a_claim_and_the_notice_goes_on(world):
    world.add_node("a", CPU=4)
    victim = world.create(cpu(3), preemptible=True, working=True)
    first = world.create(cpu(4), priority=1)
    world.wait(20)
    urgent = world.create(cpu(4), priority=100)
    assert victim.notice.notice_id == 1
    world.wait(10)
    assert (urgent.state, first.state) == ("CREATED", "PENDING")


def test_a_higher_priority_takes_the_free_part_of_a_claim(world):
    world.add_node("a", CPU=4)
    victim = world.create(cpu(3), preemptible=True, working=True)
    world.create(cpu(4), priority=1)
    assert world.create(cpu(1), priority=2).state == "CREATED"
    assert victim.reason is None


def test_a_new_placement_is_safe_for_min_runtime():
    world = World(min_runtime=3)
    world.add_node("a", CPU=1)
    victim = world.create(cpu(1), preemptible=True)
    for _ in range(2):
        world.wait(2)
        urgent = world.create(cpu(1), priority=1)
        assert (victim.state, urgent.state) == ("CREATED", "PENDING")
        world.wait(1)
        assert urgent.state == "CREATED"
        world.remove(urgent)


def test_an_eviction_is_called_off_if_its_victim_is_not_overdue_on_the_next_daemons_clock(world):
    world.add_nodes("abcd", CPU=1)
    first, second = (world.create(cpu(1, 1), repair_timeout=5, working=True) for _ in range(2))
    world.kill(first.nodes[0], second.nodes[0])
    world.wait(5)
    assert second.reason == "EVICTION"
    world.restart(downtime=-900)
    assert second.reason is None


@pytest.mark.parametrize("time_limit", [None, 20])
def test_work_that_is_stopping_anyway_is_evicted_before_any_other(world, time_limit):
    world.add_nodes("ab", GPU=8)
    stopping = world.create(gpu(8), preemptible=True, working=True, time_limit=time_limit)
    world.wait(10)
    healthy = world.create(gpu(8), preemptible=True, working=True)
    if not time_limit:
        world.pause(stopping)
    urgent = world.create(gpu(8), priority=1)
    assert not healthy.record.HasField("notice")
    world.wait(30)
    assert (urgent.state, healthy.epoch) == ("CREATED", 1)


def test_a_plan_names_the_claim_that_it_would_take_over(world):
    world.add_node("a", GPU=8)
    world.create(gpu(4), preemptible=True, working=True)
    world.create(gpu(8), priority=1, name="evictor")
    assert world.plan(gpu(2), priority=2).summary == "It would take option 0 in place of evictor."


def test_explain_names_the_min_runtime_that_it_waits_for():
    world = World(min_runtime=300)
    world.add_node("a", GPU=8)
    world.create(gpu(8), preemptible=True)
    notes = world.create(gpu(8), priority=1).explain().notes
    assert "Its victims are safe for another 300 s (min_runtime)." in notes


def test_a_search_for_victims_is_freed_without_the_garbage_collector():
    cluster = crowded(20)
    gc.collect()
    gc.disable()
    try:
        assert plan(cluster, gpu(8) * 4, priority=1).in_the_way_count == 32
        assert not any(isinstance(other, Vacancy) for other in gc.get_objects())
    finally:
        gc.enable()
