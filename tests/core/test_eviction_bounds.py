"""What spares the scheduler hopeless searches for victims changes none of its decisions."""

import random
from collections import Counter
from functools import partial

import pytest

from gcs.core import cycle, slicing
from gcs.core.placement import NoFit
from gcs.core.policy import preemption
from gcs.core.policy.readiness import Forecast
from gcs.core.slicing import UNFINISHED, Budget, run_to_end
from gcs.core.state import eviction_bounds
from gcs.core.views import explain
from gcs_common.model.nodes import parse_node
from gcs_protos.v1.node_pb2 import NodeSpec
from tests.core.invariants import no_eviction_bounds
from tests.core.world import World, gpu, option, requirements

ONE_RACK = {"rack": "STRICT_PACK"}


def counted(monkeypatch, owner, name):
    """The arguments of each call of a function."""
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(a) or function(*a, **k))
    return calls


def racks_with_one_firm_job(world, racks):
    """Each has three nodes of two jobs. Returns the firm jobs and the preemptible ones."""
    firm, preemptible = [], []
    for rack in racks:
        world.add_nodes([f"{rack}{number}" for number in range(3)], {"rack": rack}, GPU=2)
        firm.append(world.create(gpu(1)))
        preemptible += [world.create(gpu(1), preemptible=True) for _ in range(5)]
    return firm, preemptible


@pytest.mark.parametrize("waited", [0, 60])
def test_a_gang_that_eviction_cannot_place_sleeps_while_jobs_elsewhere_are_replaced(
    world, monkeypatch, waited
):
    firm, preemptible = racks_with_one_firm_job(world, "xy")
    gang = world.create(option(gpu(2, 2, 2), topology=ONE_RACK), priority=1)
    world.wait(waited)
    reserved = {bundle.node_id for bundle in gang.reservation.bundles}
    assert bool(reserved) == bool(waited)
    attempts = counted(monkeypatch, cycle.Cycle, "_attempt")
    for job in [job for job in preemptible if reserved.isdisjoint(job.nodes)]:
        world.remove(job)
        assert world.create(gpu(1), preemptible=True).state == "CREATED"
    assert gang.id not in [request.group.id for _, request in attempts]
    world.remove(firm[1])
    assert sorted(gang.nodes) == ["y0", "y1", "y2"]


def test_no_victim_is_looked_at_for_a_gang_that_all_of_its_victims_could_not_place(
    world, monkeypatch
):
    world.add_nodes("ab", GPU=2)
    for priority in (5, 0, 5, 0):
        on = {"ray.io/node-id": "ab"[len(world.records) // 2]}
        world.create(option(gpu(1), on=on), preemptible=True, priority=priority)
    searches = counted(monkeypatch, preemption, "cheapest_departures")
    assert world.plan(gpu(2), priority=5).summary.startswith("It would wait")
    assert not searches
    assert "by evicting" in world.plan(gpu(2), priority=6).summary


def test_more_priorities_than_there_are_bounds_each_evict_what_they_may(world):
    count = 2 * eviction_bounds._LIMITS
    world.add_node("a", GPU=count)
    for priority in range(count):
        world.create(gpu(1), preemptible=True, priority=priority)
    for priority in range(1, count):
        assert "by evicting" in world.plan(gpu(priority), priority=priority).summary
        assert "would wait" in world.plan(gpu(priority + 1), priority=priority).summary


def test_a_team_reclaims_from_a_higher_priority_of_another(world):
    world.add_node("a", GPU=2)
    world.set_quota("default", guarantee={"GPU": 2})
    borrower = world.create(gpu(2), namespace="other", preemptible=True, priority=9)
    assert (world.create(gpu(2)).state, borrower.state) == ("CREATED", "RESCHEDULING")


def test_a_gang_wakes_to_recall_a_loan_to_its_equal_although_one_before_it_cannot(world):
    world.pause(earlier := world.create(gpu(2, 2)))
    world.add_nodes("ab", GPU=2)
    older, gang = world.create(gpu(2)), world.create(gpu(2, 2))
    world.create(gpu(2))
    world.wait(10)
    world.remove(older)
    assert world.create(gpu(2), preemptible=True).state == "CREATED"
    world.resume(earlier)
    world.add_node("c", GPU=2)
    assert gang.state == "CREATED"


def test_an_overdue_repair_wakes_for_a_node_that_helps_only_if_a_rival_leaves():
    world = World(starvation_after=1000)
    world.add_nodes("abcdefghi", GPU=1)
    world.create(gpu(1))
    first, second = (world.create(gpu(1) * 4, repair_timeout=5) for _ in range(2))
    world.kill(*first.nodes[:3], *second.nodes[:2])
    world.wait(10)
    assert first.state == "RESCHEDULING"
    world.add_node("j", GPU=1)
    assert (first.state, second.nodes) == ("CREATED", [])


class Churn:
    """Random changes to a small, full cluster of racks."""

    def __init__(self, seed):
        self.random, self.groups, self.nodes = random.Random(seed), [], 0
        self.world = World(min_runtime=self.random.choice([0, 0, 4]))
        for _ in range(6):
            self.add_node()
        if seed % 3 == 0:
            self.world.set_quota("default", guarantee={"GPU": self.random.choice([2, 6])})

    def add_node(self):
        self.nodes += 1
        labels = {"rack": self.random.choice("xyz")} if self.random.random() < 0.9 else {}
        self.world.add_node(f"n{self.nodes}", labels, GPU=2, CPU=4)

    def options(self):
        pick = self.random.choice
        shapes = [gpu(0.5), gpu(1), gpu(1), gpu(2), gpu(2, 2), gpu(1, 1, 1), [{"CPU": 3}, *gpu(2)]]
        layouts = [("PACK", None), ("PACK", ONE_RACK), ("STRICT_SPREAD", ONE_RACK)]
        chosen = [pick(layouts) for _ in range(pick([1, 1, 2]))]
        return [option(pick(shapes), strategy, topology=levels) for strategy, levels in chosen]

    def create(self):
        pick = self.random.choice
        policy = {"priority": pick([0, 0, 1, 2, 3]), "preemptible": pick([True, True, False])}
        policy |= {"working": pick([True, False]), "repair_timeout": pick([3, 1e9])}
        namespace = pick(["default", "default", "other"])
        self.groups.append(self.world.create(*self.options(), namespace=namespace, **policy))

    def change(self):
        world, draw = self.world, self.random.random()
        if draw < 0.5 and len(self.groups) < 16:
            self.create()
        elif draw < 0.7 and self.groups:
            world.remove(self.groups.pop(self.random.randrange(len(self.groups))))
        elif draw < 0.92:
            world.wait(self.random.choice([1, 6, 20]))
        else:
            self.random.choice([world.kill, world.drain])(self.random.choice(list(world.nodes)))
            self.add_node()


@pytest.mark.parametrize("seed", range(12))
def test_each_search_for_victims_ends_as_it_would_with_no_bound(monkeypatch, seed):
    outcomes = Counter()

    def both_ways(state, *arguments):
        outcome = yield from preemption.preempt(state, *arguments)
        with no_eviction_bounds(state):
            assert outcome == run_to_end(preemption.preempt(state, *arguments))
        outcomes[isinstance(outcome, NoFit)] += 1
        return outcome

    monkeypatch.setattr(cycle, "preempt", both_ways)
    churn = Churn(seed)
    for _ in range(80):
        churn.change()
    assert outcomes[True] and outcomes[False]


@pytest.mark.parametrize("seed", range(6))
def test_a_plan_outlasts_any_change_during_its_pauses(monkeypatch, seed):
    churn, pauses = Churn(seed), 0
    for _ in range(20):
        churn.change()
    for _ in range(8):
        asked = requirements(*churn.options(), priority=churn.random.choice([0, 2, 4]))
        planning, told = churn.world.scheduler.plan(asked, "default"), UNFINISHED
        while told is UNFINISHED:
            with monkeypatch.context() as patch:
                patch.setattr(slicing, "SLICE", 30)
                told = Budget().run(planning, slices=1)
            churn.change()
            pauses += told is UNFINISHED
        assert told.summary.startswith("It ") and len(told.options) == len(asked.options)
    assert pauses


def test_a_plan_says_who_is_in_the_way_beside_a_supposed_node(world):
    world.add_node("a", GPU=1)
    world.create(gpu(1), name="holder")
    with world.scheduler.nodes.supposing([parse_node(NodeSpec(node_id="b", resources={"GPU": 1}))]):
        assert world.plan(gpu(1, 1)).in_the_way == ["holder"]


def plan_with_a_pause(world, monkeypatch, owner, name, change, *options, **policy):
    """Plan a group, and change the cluster during a pause after one of the plan's searches."""
    search = getattr(owner, name)

    def pausing(*arguments):
        found = yield from search(*arguments)
        monkeypatch.setattr(owner, name, search)
        change()
        yield
        return found

    monkeypatch.setattr(owner, name, pausing)
    return world.plan(*options, **policy)


def test_a_plan_that_finds_room_after_a_pause_says_that_the_option_fits(world, monkeypatch):
    world.add_node("a", GPU=1)
    world.create(gpu(1), preemptible=True)
    grow = partial(world.add_node, "b", GPU=1)
    told = plan_with_a_pause(world, monkeypatch, explain, "judge", grow, gpu(1), priority=1)
    (fitting,) = told.options
    assert told.summary == "It would take option 0 now."
    assert (fitting.verdict, fitting.nearest_miss) == (fitting.FITS_NOW, "")


def test_a_plan_promises_no_start_on_a_node_that_died_during_a_pause(world, monkeypatch):
    world.add_nodes("ab", GPU=1)
    world.create(gpu(1), time_limit=100)
    doomed = world.create(gpu(1), time_limit=100)
    assert world.plan(gpu(1, 1)).HasField("latest_start_in")

    def lose_one():
        world.kill(*doomed.nodes)
        world.remove(doomed)

    told = plan_with_a_pause(world, monkeypatch, Forecast, "soonest", lose_one, gpu(1, 1))
    assert not told.HasField("latest_start_in")
