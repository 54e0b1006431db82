"""The first option that fits wins, and a group gets all of it or nothing."""

import pytest

from gcs.core import GroupSpec
from gcs_common.model.errors import AlreadyExists, NotFound
from tests.core.world import cpu, gpu, option, requirements


def test_a_group_is_prepared_until_every_node_confirms(world):
    world.add_nodes("ab", CPU=4)
    world.silent.add("b")
    group = world.create(cpu(4, 4))
    assert (group.state, group.option, sorted(group.nodes)) == ("PREPARED", 0, ["a", "b"])
    assert world.decisions[-2].sync

    world.silent.clear()
    world.set_reachable("b", True)
    assert group.state == "CREATED"
    assert world.decisions[-1].groups and not world.decisions[-1].sync


def test_a_group_that_half_fits_gets_nothing(world):
    world.add_node("a", CPU=4)
    group = world.create(cpu(4, 4))
    assert (group.state, group.option, group.nodes) == ("PENDING", None, [])
    assert world.free("a") == {"CPU": 4}


def test_the_first_option_that_fits_wins_and_the_others_say_why(world):
    world.add_node("a", CPU=4)
    group = world.create(gpu(1), cpu(8), cpu(4), cpu(1))
    assert group.option == 2
    assert len(group.passed_over) == 2 and all(group.passed_over)


def test_a_fallback_uses_its_own_strategy(world):
    world.add_nodes("ab", CPU=3)
    group = world.create(option(cpu(2, 2), "STRICT_PACK"), option(cpu(1, 1), "STRICT_SPREAD"))
    assert (group.option, sorted(group.nodes)) == (1, ["a", "b"])


def test_a_fallback_without_a_strategy_takes_the_primarys(world):
    world.add_node("a", CPU=4)
    group = world.create(option(cpu(8, 8), "STRICT_SPREAD"), cpu(1, 1))
    assert group.state == "PENDING"
    world.add_node("b", CPU=4)
    assert (group.option, sorted(group.nodes)) == (1, ["a", "b"])


@pytest.mark.parametrize(
    ("nodes", "asked"),
    [
        ([{"CPU": 4}, {"CPU": 3}], option(cpu(3, 2, 2), "PACK")),
        ([{"CPU": 7}, {"CPU": 7}], option(cpu(3, 3, 2, 2, 2, 2), "PACK")),
        ([{"CPU": 6}, {"CPU": 6}], option(cpu(3, 3, 2, 2, 2), "SPREAD")),
        ([{"CPU": 4, "GPU": 1}, {"CPU": 2, "GPU": 1}], option([{"CPU": 1, "GPU": 1}, {"CPU": 4}])),
        ([{"CPU": 4}, {"CPU": 3}], option(cpu(3, 2), "STRICT_SPREAD", on=[None, {"zone": "a"}])),
        ([{"GPU": 2}], option(gpu(0.5, 0.5, 1))),
        ([{"GPU": 2}], option(gpu(0.5, 0.5, 0.5, 0.5), "STRICT_PACK")),
    ],
)
def test_a_waiting_group_is_woken_when_some_assignment_exists(world, nodes, asked):
    group = world.create(asked)
    for name, resources in zip("ab", nodes, strict=False):
        world.add_node(name, {"zone": name}, **resources)
    assert (group.state, group.infeasible) == ("CREATED", False)


def test_a_fraction_of_a_gpu_lives_on_one_device(world):
    world.add_node("a", GPU=2)
    assert world.create(gpu(0.6, 0.6, 0.6)).infeasible
    halves = world.create(gpu(0.5, 0.5, 1))
    assert halves.grants[0].devices == halves.grants[1].devices != halves.grants[2].devices


def test_packed_bundles_are_neighbours_by_index(world):
    world.add_nodes("ab", CPU=8)
    nodes = world.create(cpu(1) * 16).nodes
    assert len(set(nodes[:8])) == len(set(nodes[8:])) == 1


def test_a_group_that_only_has_to_wait_is_not_infeasible(world):
    world.add_node("a", CPU=4)
    world.create(cpu(4))
    group = world.create(cpu(4), gpu(8))
    assert (group.state, group.infeasible) == ("PENDING", False)


def test_infeasible_follows_the_nodes(world):
    groups = [world.create(cpu(4)) for _ in range(3)]
    assert [group.infeasible for group in groups] == [True, True, True]
    world.add_node("a", CPU=4)
    assert [group.state for group in groups] == ["CREATED", "PENDING", "PENDING"]
    assert [group.infeasible for group in groups] == [False, False, False]
    world.set_reachable("a", False)
    world.add_node("small", CPU=1)
    assert [group.infeasible for group in groups] == [False, False, False]
    world.kill("a")
    assert [group.infeasible for group in groups] == [True, True, True]


def test_a_name_is_unique_among_the_live_groups_of_a_namespace(world):
    first = world.create(cpu(1), name="train")
    world.create(cpu(1), name="train", namespace="other")
    with pytest.raises(AlreadyExists, match="train"):
        world.create(cpu(1), name="train")
    world.remove(first)
    second = world.create(cpu(1), name="train")
    assert world.scheduler.named("default", "train").id == second.id


def test_a_batch_with_a_name_twice_creates_nothing(world):
    batch = [GroupSpec(f"g{n}", n, "twin", "default", "", requirements(cpu(1))) for n in (1, 2)]
    with pytest.raises(AlreadyExists):
        world.scheduler.create(batch)
    assert not world.step().groups
    assert world.scheduler.named("default", "twin") is None


def test_removal_frees_everything_and_may_be_repeated(world):
    world.add_node("a", CPU=4, GPU=1)
    group = world.create([{"CPU": 4, "GPU": 0.5}])
    world.remove(group)
    world.remove(group)
    assert (group.state, group.nodes, group.removal_cause) == (
        "REMOVED",
        [],
        "removed by its owner",
    )
    assert world.free("a") == {"CPU": 4, "GPU": 1}
    with pytest.raises(NotFound):
        world.pause(group)


def test_a_group_holds_out_for_its_primary(world):
    world.add_node("a", CPU=4)
    patient, lucky = (world.create(gpu(n), cpu(1), fallback_after=30) for n in (8, 1))
    world.wait(29)
    assert (patient.state, patient.infeasible) == ("PENDING", False)
    world.add_node("b", GPU=1)
    assert lucky.option == 0
    world.wait(1)
    assert patient.option == 1


def test_an_option_may_set_its_own_delay(world):
    world.add_node("a", CPU=4)
    group = world.create(gpu(1), cpu(4), option(cpu(1), fallback_after=5), fallback_after=60)
    world.wait(5)
    assert group.option == 2
    assert "fallback_after" in group.passed_over[1]


def test_patience_goes_on_through_a_restart(world):
    world.add_node("a", CPU=4)
    group = world.create(gpu(1), cpu(1), fallback_after=30)
    world.wait(20)
    world.restart()
    world.wait(9)
    assert group.state == "PENDING"
    world.wait(1)
    assert group.option == 1


@pytest.mark.parametrize("across", ["SPREAD", "STRICT_SPREAD"])
@pytest.mark.parametrize("nodes_join", [False, True])
def test_a_waiting_group_that_packs_within_each_rack_is_woken(world, across, nodes_join):
    def add_racks():
        for rack in "ab":
            world.add_node(rack, {"rack": rack}, CPU=2)

    if not nodes_join:
        add_racks()
        holder = world.create(cpu(2, 2))
    group = world.create(option(cpu(2, 2), "STRICT_PACK", topology={"rack": across}))
    add_racks() if nodes_join else world.remove(holder)
    assert sorted(group.nodes) == ["a", "b"]
