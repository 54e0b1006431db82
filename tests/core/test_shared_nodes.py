"""Nodes that belong to another system as well: pools, whole loss and withheld capacity."""

import pytest

from gcs_common.model.labels import POOL
from tests.core.world import cpu, gpu, option


@pytest.mark.parametrize("bundles", [cpu(2, 2), cpu(2, 1)])
@pytest.mark.parametrize("other", [None, {POOL: "y"}])
def test_a_group_lies_within_one_pool(world, bundles, other):
    world.add_node("x1", {POOL: "x"}, CPU=2)
    world.add_node("other", other, CPU=2)
    group = world.create(bundles)
    assert group.infeasible
    assert group.explain().options[0].nearest_miss.endswith("in one pool")

    world.add_node("x2", {POOL: "x"}, CPU=2)
    assert sorted(group.nodes) == ["x1", "x2"]


def test_a_better_option_in_a_pool_beats_a_fallback_outside_it(world):
    world.add_node("plain", CPU=1)
    world.add_node("pooled", {POOL: "x"}, CPU=2)
    assert world.create(cpu(2), cpu(1)).nodes == ["pooled"]


def test_a_selector_chooses_the_pool(world):
    world.add_node("plain", CPU=2)
    world.add_node("pooled", {POOL: "x"}, CPU=2)
    assert world.create(cpu(1)).nodes == ["plain"]
    assert world.create(option(cpu(1), on={POOL: "x"})).nodes == ["pooled"]


def test_a_repair_stays_in_the_pool_of_its_survivors(world):
    world.add_nodes("ab", CPU=1)
    group = world.create(cpu(1, 1))
    world.add_node("pooled", {POOL: "x"}, CPU=1)
    world.kill("b")
    assert sorted(group.nodes) == ["", "a"]
    world.add_node("c", CPU=1)
    assert sorted(group.nodes) == ["a", "c"]


def test_any_loss_is_whole_loss_on_nodes_that_say_so(world):
    world.add_nodes("abc", whole_loss=True, CPU=1)
    group = world.create(cpu(1, 1, 1), cpu(1, 1))
    world.restart()
    world.kill("c")
    assert (group.state, group.option, sorted(group.nodes)) == ("CREATED", 1, ["a", "b"])
    assert {grant.epoch for grant in group.grants} == {group.epoch}


@pytest.mark.parametrize("spare", [True, False])
def test_a_drain_takes_the_whole_placement_from_such_nodes(world, spare):
    world.add_nodes("ab", whole_loss=True, CPU=1)
    group = world.create(cpu(1, 1))
    if spare:
        world.add_node("c", whole_loss=True, CPU=1)
    world.drain("b", 10)
    world.wait(11)
    assert sorted(group.nodes) == (["a", "c"] if spare else [])
    assert all(grant.epoch == group.epoch for grant in group.grants)


def test_withheld_capacity_is_waited_for(world):
    world.add_node("a", CPU=4)
    world.withhold("a", CPU=3)
    group = world.create(cpu(2))
    assert (group.state, group.infeasible, world.free("a")) == ("PENDING", False, {"CPU": 1})
    world.withhold("a", CPU=2)
    assert group.state == "CREATED"
    world.withhold("a")
    assert world.free("a") == {"CPU": 2}


def test_withholding_spares_bundles_and_takes_what_they_leave(world):
    world.add_node("a", CPU=4)
    first, second = world.create(cpu(3)), world.create(cpu(3))
    world.withhold("a", CPU=2, unheard_of=1)
    assert (first.state, world.free("a")) == ("CREATED", {"CPU": 0})
    world.remove(first)
    assert (second.state, world.free("a")) == ("PENDING", {"CPU": 2})


def test_withheld_gpus_are_devices(world):
    world.add_node("a", GPU=3)
    world.withhold("a", GPU=2)
    assert world.create(gpu(0.6, 0.6), gpu(0.6)).option == 1
    world.withhold("a", GPU=0.5)
    assert sorted(world.scheduler.node_record("a").gpus_available) == [0.4, 0.5, 1]
