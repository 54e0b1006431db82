"""GPUs that are withdrawn from a live node, and put back."""

import random

import pytest

from gcs_common.model.errors import FailedPrecondition, InvalidArgument
from gcs_protos.v1.history_pb2 import GroupEvent
from tests.core.world import World, gpu


def devices(group):
    return [list(grant.devices) for grant in group.grants]


def test_only_the_bundles_on_a_bad_gpu_are_lost_and_they_are_repaired(world):
    world.add_node("a", GPU=4)
    pair, other = world.create(gpu(1, 1)), world.create(gpu(1))
    (kept, lost), epoch = devices(pair), other.epoch
    first_epoch = pair.grants[0].epoch
    world.fail_gpu("a", *lost)
    assert pair.state == "CREATED" and devices(pair) == [kept, [3]]
    assert (pair.grants[0].epoch, other.epoch) == (first_epoch, epoch)
    (event,) = [event for event in pair.history if event.kind == GroupEvent.LOST]
    assert (event.bundle_count, event.cause) == (1, f"node a lost GPU {lost[0]}: Xid 79")


def test_a_group_falls_back_and_the_node_counts_as_smaller_until_the_gpu_is_put_back(world):
    world.add_node("a", GPU=8)
    group = world.create(gpu(8), gpu(4))
    world.fail_gpu("a", 0)
    whole = world.create(gpu(8))
    world.restart()
    assert group.option == 1 and 0 not in devices(group)[0] and whole.infeasible
    assert world.nodes["a"].resources_total["GPU"] == 7
    with pytest.raises(FailedPrecondition, match="Xid 79"):
        world.enable_gpu("a", 0)
    world.fail_gpu("a", None)
    world.remove(group)
    assert whole.state == "PENDING", "a fault that has passed is no reason to trust it"
    world.enable_gpu("a", 0)
    assert whole.state == "CREATED"
    with pytest.raises(InvalidArgument, match="has 8"):
        world.enable_gpu("a", 8)


@pytest.mark.parametrize("seed", range(12))
def test_the_invariants_hold_as_gpus_fail_under_any_group(seed):
    rng, world, groups = random.Random(seed), World(starvation_after=1), []
    world.add_nodes("abc", {"ray.io/accelerator-type": "L4"}, GPU=2)
    if seed % 2:
        world.set_quota("team", guarantee={"GPU": 3})

    def create():
        options = [gpu(*[rng.choice([0.5, 1, 2])] * rng.randint(1, 3)) for _ in range(2)]
        flags = {flag: rng.random() < 0.5 for flag in ("preemptible", "upgrade", "working")}
        flags |= {"priority": rng.randrange(3), "repair_timeout": rng.choice([0, 5])}
        groups.append(world.create(*options, namespace=rng.choice(["team", "other"]), **flags))

    def enable():
        world.fail_gpu(node_id := rng.choice("abc"), None)
        world.enable_gpu(node_id, rng.randrange(2))

    def silence():
        world.silent = set(rng.sample("abc", rng.randrange(2)))

    actions = [
        *[create, enable] * 2,
        silence,
        lambda: groups and world.remove(groups.pop(rng.randrange(len(groups)))),
        lambda: world.fail_gpu(rng.choice("abc"), rng.randrange(2)),
        lambda: world.wait(rng.choice([2, 40])),
    ]
    for _ in range(60):
        world.autostep = rng.random() < 0.7
        rng.choice(actions)()
    world.settle()
