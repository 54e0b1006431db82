"""A large batch exists whole after one step, and joins the queue a part at a time."""

import pytest

from gcs.core import GroupSpec, Phase
from gcs.core.slicing import run_to_end
from gcs.core.state.events import Created
from gcs_common.model.errors import AlreadyExists, InvalidArgument
from tests.core.world import Handle, cpu, requirements

SIZE = 900


def prepare(world, **policy):
    """A batch whose groups are called by their numbers, and whose last has a policy."""
    asked = [requirements(cpu(1))] * (SIZE - 1) + [requirements(cpu(1), **policy)]
    specs = [
        GroupSpec(f"b{n}", next(world.sequence), str(n), "default", "", each)
        for n, each in enumerate(asked)
    ]
    return run_to_end(world.scheduler.prepare(specs, world.now))


def phases(world):
    return [world.scheduler.phase(f"b{n}") for n in range(SIZE)]


def test_it_is_stored_in_one_step_and_goes_in_order_of_priority_and_then_of_creation(world):
    world.add_node("a", CPU=3)
    batch = prepare(world, priority=1)
    assert not any(world.step())
    world.scheduler.create_batch(batch)
    stored = world.step()
    assert stored.sync
    assert [(c.spec.id, list(c.events)) for c in stored.groups] == [
        (f"b{n}", [Created()]) for n in range(SIZE)
    ]
    world.settle()
    assert phases(world) == [Phase.CREATED] * 2 + [Phase.PENDING] * (SIZE - 3) + [Phase.CREATED]
    assert all(world.scheduler.is_answered(f"b{n}") for n in range(SIZE))


def test_another_callers_group_does_not_wait_for_all_of_it(world):
    world.add_node("a", CPU=SIZE + 1)
    world.autostep = False
    world.scheduler.create_batch(prepare(world))
    world.step(), world.step()
    other = world.create(cpu(1))
    while not world.scheduler.is_answered(other.id):
        world.step()
    assert world.scheduler.phase(other.id) is Phase.PREPARED
    assert phases(world)[-1] is Phase.PENDING


def test_a_restart_before_it_has_joined_the_queue_loses_none(world):
    world.add_node("a", CPU=SIZE)
    world.scheduler.create_batch(prepare(world))
    world.step()
    world.restart()
    assert set(phases(world)) == {Phase.CREATED}


def test_a_group_can_be_explained_paused_or_removed_before_it_joins_the_queue(world):
    world.add_node("a", CPU=2)
    world.scheduler.create_batch(prepare(world))
    assert Handle(world, "b2").explain().summary.endswith("its turn is yet to come.")
    world.scheduler.pause("b0")
    world.scheduler.remove("b1", "removed by its owner")
    stored = world.step().groups
    assert len(stored) == SIZE
    assert all(isinstance(change.events[0], Created) for change in stored)
    world.settle()
    assert phases(world)[:5] == [Phase.PAUSED, Phase.REMOVED, *[Phase.CREATED] * 2, Phase.PENDING]


def test_what_changed_while_it_was_prepared_can_still_refuse_all_of_it(world):
    batch = prepare(world, priority=5)
    rival = world.create(cpu(1), name=str(SIZE - 1))
    with pytest.raises(AlreadyExists):
        world.scheduler.create_batch(batch)
    world.remove(rival)
    world.set_quota("default", max_priority=4)
    with pytest.raises(InvalidArgument, match="max_priority"):
        world.scheduler.create_batch(batch)
    assert not list(world.scheduler.specs())


def test_it_gets_its_teams_time_limit(world):
    world.add_node("a", CPU=1)
    world.set_quota("default", max_time_limit=60)
    world.do(world.scheduler.create_batch, prepare(world))
    world.wait(61)
    assert phases(world)[:2] == [Phase.REMOVED, Phase.CREATED]


@pytest.mark.parametrize(("before", "after"), [(None, 60), (600, 60), (30, 60), (60, None)])
def test_all_of_it_gets_the_time_limit_that_holds_when_it_is_created(world, before, after):
    def specs():
        for n in range(SIZE):
            if n in (0, SIZE // 2):
                world.set_quota("default", max_time_limit=after if n else before)
            yield GroupSpec(f"b{n}", next(world.sequence), "", "default", "", requirements(cpu(1)))

    world.do(world.scheduler.create_batch, run_to_end(world.scheduler.prepare(specs(), world.now)))
    limits = [spec.requirements.policy.time_limit for spec in world.scheduler.specs()]
    assert limits == [after] * SIZE


def test_callers_that_never_stop_creating_do_not_keep_it_out_of_the_queue(world):
    world.add_node("a", CPU=1)
    world.autostep = False
    world.scheduler.create_batch(prepare(world))
    others = []
    for _ in range(30):
        others = [id_ for id_ in others if not world.scheduler.is_answered(id_)]
        others += [world.create(cpu(1)).id for _ in range(SIZE - len(others))]
        world.step()
        if world.scheduler.is_answered(f"b{SIZE - 1}"):
            break
    assert all(world.scheduler.is_answered(f"b{n}") for n in range(SIZE))
