"""Plans, made from the real scheduler's view and tried on it."""

import itertools
import random
from dataclasses import replace
from operator import mul

import pytest

from gcs.autoscaler.planning.offer import Offer
from gcs.autoscaler.planning.planner import plan
from gcs.autoscaler.planning.purchase import cheapest
from gcs.autoscaler.report import to_options
from gcs_common.model.labels import ACCELERATOR_TYPE
from gcs_common.model.nodes import parse_node
from gcs_protos.v1.autoscaler_report_pb2 import AutoscalerReport, OptionReport
from gcs_protos.v1.autoscaler_service_pb2 import PollClusterResponse
from gcs_protos.v1.node_pb2 import NodeSpec
from tests.core.world import World, cpu, gpu, option


@pytest.fixture
def world():
    return World()


def offer(name, price=1, most=100, least=0, labels=None, booting=(), **resources):
    return Offer(name, resources, {"type": name, **(labels or {})}, price, most, least, booting)


def plan_for(world, *offers):
    nodes = map(world.scheduler.node_record, world.scheduler.node_ids)
    view = PollClusterResponse(requests=world.demand(), nodes=nodes, time=world.now)
    for part in world.scheduler.nodes.conditions():
        view.MergeFrom(part)
    return plan(view, offers)


def bought(made):
    return {offer.name: count for offer, count in made.launches.items()}


def findings(made):
    return [(f.option_index, OptionReport.Status.Name(f.status), f.detail) for f in made.findings]


def carry_out(world, made, offers, shuffle=list.reverse):
    """Launch a plan's nodes, plan and report again while they boot, and have them join together."""
    ids = {o: [f"{o.name}-{number}" for number in range(made.launches[o])] for o in offers}
    booting = [replace(o, most=o.most - len(ids[o]), booting=ids[o]) for o in offers]
    again = plan_for(world, *booting)
    assert not again.launches
    report = AutoscalerReport(name="a", options=to_options(again, booting))
    world.do(world.scheduler.reports.take, report, 60)
    machines = [(id_, kind) for kind in offers for id_ in ids[kind]]
    shuffle(machines)
    for number, (instance_id, kind) in enumerate(machines):
        spec = NodeSpec(node_id=f"launched{number}", resources=kind.resources, labels=kind.labels)
        spec.instance_id = instance_id
        node = parse_node(spec)
        node.sequence = 1000 + number
        world.scheduler.add_node(node)
    world.settle()


def test_a_gang_keeps_off_the_node_that_was_bought_for_another(world):
    """Left to itself, the first would pack onto the GPU node, and the second would not fit."""
    loose, exact = world.create(cpu(4, 4)), world.create([{"CPU": 8, "GPU": 1}])
    offers = [offer("c", CPU=4), offer("g", 30, CPU=8, GPU=1)]
    made = plan_for(world, *offers)
    assert bought(made) == {"c": 2, "g": 1}
    carry_out(world, made, offers)
    assert loose.state == exact.state == "CREATED"


def test_gangs_that_are_no_rivals_are_packed_awkward_first(world):
    world.create(cpu(1, 1))
    world.create(option(cpu(1, 1), "STRICT_SPREAD"))
    assert bought(plan_for(world, offer("t", CPU=2))) == {"t": 2}


def test_the_cheapest_purchase_may_mix_types(world):
    world.create(gpu(*[1] * 9))
    made = plan_for(world, offer("big", 20, GPU=8), offer("small", 3, GPU=1))
    assert (bought(made), made.price) == ({"big": 1, "small": 1}, 23)


@pytest.mark.parametrize(
    ("gangs", "expected"),
    [
        (2, {"small": 2}),
        (4, {"medium": 1}),
        (7, {"big": 1}),
        (8, {"big": 1}),
        (9, {"big": 1, "small": 1}),
        (21, {"big": 2, "medium": 1, "small": 1}),
    ],
)
def test_a_rounds_gangs_are_priced_together(world, gangs, expected):
    groups = [world.create(gpu(1)) for _ in range(gangs)]
    offers = [offer("small", 3, GPU=1), offer("medium", 11.5, GPU=4), offer("big", 20, GPU=8)]
    made = plan_for(world, *offers)
    assert bought(made) == expected
    carry_out(world, made, offers)
    assert {group.state for group in groups} == {"CREATED"}


def test_a_shared_node_is_not_bought_for_bundles_that_must_be_apart(world):
    world.create(option(gpu(*[1] * 8), "STRICT_SPREAD"))
    for _ in range(7):
        world.create(gpu(1))
    made = plan_for(world, offer("small", 3, GPU=1), offer("big", 20, GPU=8))
    assert bought(made) == {"big": 1, "small": 7}
    assert sorted(made.orders.values()) == [[1], [7]]


def test_without_prices_no_gpu_is_bought_for_cpu_work(world):
    world.create(cpu(8, 8))
    offers = offer("gpu", 0, CPU=64, GPU=8), offer("s", 0, CPU=8), offer("m", 0, CPU=16)
    assert bought(plan_for(world, *offers, offer("l", 0, CPU=32))) == {"m": 1}


def test_free_and_booting_capacity_is_counted(world):
    kind = offer("t", CPU=4, booting=["i0"])
    world.add_node("half", CPU=4)
    world.create(cpu(2))
    world.create(cpu(*[2] * 5))
    made = plan_for(world, kind)
    assert bought(made) == {"t": 1}
    assert {"half", "i0"} < made.needed
    assert findings(made) == [(0, "LAUNCHING", "2 x t")]


def test_fractions_are_counted_by_device_and_spreading_buys_nothing_extra(world):
    world.create(option(gpu(0.6, 0.6, 0.6), "SPREAD"))
    assert bought(plan_for(world, offer("t", GPU=2))) == {"t": 2}


def test_mixed_bundles_and_topology_get_what_fits_and_not_what_adds_up(world):
    world.create(option(cpu(3, 3, 2, 2), topology={"zone": "STRICT_PACK"}))
    made = plan_for(
        world,
        offer("a", 1, 1, labels={"zone": "a"}, CPU=5),
        offer("b", 2, labels={"zone": "b"}, CPU=5),
        offer("nowhere", 0.1, CPU=64),
    )
    assert bought(made) == {"b": 2}


def test_rank_decides_who_gets_the_last_nodes_and_the_other_keeps_its_patience(world):
    late = world.create(option(gpu(8), on={"type": "h"}), cpu(1), fallback_after=60)
    urgent = world.create(gpu(8), priority=1)
    made = plan_for(world, offer("h", most=1, GPU=8), offer("c", CPU=1))
    assert (bought(made), made.options) == ({"h": 1}, {urgent.id: 0})
    assert made.findings[1][:3] == (late.id, 0, OptionReport.BLOCKED)


def test_nodes_on_their_way_for_a_fallback_are_not_doubled_by_the_primary(world):
    world.create(gpu(8), cpu(1))
    made = plan_for(world, offer("h", GPU=8), offer("c", CPU=1, booting=["i0"]))
    assert not made.launches
    assert findings(made) == [
        (0, "UNOBTAINABLE", "option 1 will have its nodes first"),
        (1, "LAUNCHING", "1 x c"),
    ]


def test_a_repair_keeps_to_its_zone_until_it_may_move(world):
    world.add_nodes("xyz", {"zone": "a"}, CPU=1)
    group = world.create(option(cpu(1, 1, 1), topology={"zone": "STRICT_PACK"}))
    world.kill("z")
    a, b = offer("a", 9, labels={"zone": "a"}, CPU=1), offer("b", labels={"zone": "b"}, CPU=1)
    assert findings(plan_for(world, a, b)) == [(0, "REPLACING", "1 x a")]
    assert not plan_for(world, b).launches
    world.wait(60)
    made = plan_for(world, b)
    assert bought(made) == {"b": 3}
    carry_out(world, made, [b])
    assert group.state == "CREATED"


def test_an_upgrade_counts_its_own_bundles_as_free(world):
    world.add_node("own", CPU=4)
    group = world.create(cpu(4, 4), cpu(4), upgrade=True)
    made = plan_for(world, kind := offer("t", CPU=4))
    assert (bought(made), "own" in made.needed) == ({"t": 1}, True)
    carry_out(world, made, [kind])
    assert group.option == 0


def test_a_drained_node_is_replaced_and_an_evictor_gets_nothing(world):
    world.add_nodes("ab", CPU=1)
    world.add_node("g", GPU=1)
    world.create(gpu(1), preemptible=True, working=True)
    world.create(gpu(1), priority=1)
    world.create(cpu(1, 1))
    world.drain("a")
    assert bought(plan_for(world, offer("c", CPU=1), offer("g", GPU=1))) == {"c": 1}


def test_a_node_that_refuses_is_replaced_but_one_that_is_cut_off_is_waited_for(world):
    world.add_node("refusing", CPU=1)
    world.add_node("cut-off", GPU=1)
    world.refusing.add("refusing")
    world.set_reachable("cut-off", False)
    world.create(cpu(1))
    world.create(gpu(1))
    assert bought(plan_for(world, offer("c", CPU=1), offer("g", GPU=1))) == {"c": 1}


def test_the_minimum_is_launched_and_used_first(world):
    kind = offer("t", least=2, CPU=1)
    assert bought(plan_for(world, kind)) == {"t": 2}
    world.create(cpu(1))
    assert bought(plan_for(world, kind, offer("cheap", 0.1, CPU=1))) == {"t": 2}


def test_purchases_are_close_to_the_cheapest_and_have_nothing_to_spare():
    rng, excess = random.Random(0), []
    for _ in range(300):
        sizes = [rng.choice([1, 2, 4, 8]) for _ in range(3)]
        costs = tuple(size * rng.randint(8, 12) for size in sizes)
        most, wanted = tuple(rng.randint(0, 5) for _ in sizes), rng.randint(1, 30)

        def suffices(counts, sizes=sizes, wanted=wanted):
            return sum(map(mul, sizes, counts)) >= wanted

        found = cheapest(costs, most, suffices)
        enough = list(filter(suffices, itertools.product(*(range(n + 1) for n in most))))
        assert found in (enough or [None])
        if found:
            assert not any(c != found and all(map(int.__le__, c, found)) for c in enough)
            least = min(sum(map(mul, costs, counts)) for counts in enough)
            excess.append(sum(map(mul, costs, found)) / least)
    assert max(excess) < 1.1
    assert excess.count(1) > 0.97 * len(excess)


def random_option(rng, types):
    def bundle():
        return {"CPU": rng.choice([1, 2, 3, 8]), "GPU": rng.choice([0, 0, 0.3, 0.5, 1, 2, 4])}

    count = rng.randint(1, 5)
    return option(
        [bundle()] * count if rng.random() < 0.6 else [bundle() for _ in range(count)],
        rng.choice(["PACK", "PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"]),
        on={"type": rng.choice(["", "!"]) + rng.choice(types).name} if rng.random() < 0.3 else None,
        topology={"zone": rng.choice(["STRICT_PACK", "PACK"])} if rng.random() < 0.2 else None,
    )


@pytest.mark.parametrize("seed", range(60))
def test_a_plans_nodes_joining_together_place_the_gangs_that_it_was_made_for(world, seed):
    rng = random.Random(seed)
    types = [
        offer(
            f"t{number}",
            price=rng.randint(1, 30),
            most=rng.choice([1, 3, 8, 50]),
            labels={"zone": rng.choice("ab")},
            CPU=rng.choice([4, 8, 16, 32]),
            GPU=rng.choice([0, 1, 4, 8]),
        )
        for number in range(rng.randint(1, 4))
    ]
    for number, kind in enumerate(rng.choices(types, k=rng.randint(0, 4))):
        world.add_node(f"n{number}", kind.labels, **kind.resources)
    groups = {}
    for _ in range(rng.randint(1, 8)):
        options = [random_option(rng, types) for _ in range(rng.randint(1, 3))]
        group = world.create(*options, priority=rng.randint(0, 1), upgrade=rng.random() < 0.1)
        groups[group.id] = group
    if world.nodes and rng.random() < 0.3:
        world.kill(rng.choice(list(world.nodes)))
        world.wait(1)

    made = plan_for(world, *types)
    carry_out(world, made, types, rng.shuffle)

    assert all(made.launches[kind] <= kind.most for kind in types)
    placed = {id_: (groups[id_].state, groups[id_].option) for id_ in made.options}
    assert placed == {id_: ("CREATED", index) for id_, index in made.options.items()}


def test_a_cordoned_node_takes_nothing(world):
    world.add_node("a", GPU=8)
    world.do(world.scheduler.cordon, "a")
    world.create(gpu(8))
    assert bought(plan_for(world, offer("big", GPU=8))) == {"big": 1}


@pytest.mark.parametrize("later", [gpu(2), gpu(0.5), cpu(2)])
def test_what_is_reserved_for_a_gang_is_not_free_for_later_ones_while_it_waits(world, later):
    world.add_node("a", GPU=8, CPU=4)
    world.create(gpu(1, 0.25))
    gang = world.create([{"GPU": 8, "CPU": 3}], priority=1)
    world.wait(60)
    small = world.create(later)
    assert gang.reservation.bundles and small.state == "PENDING"

    made = plan_for(world, offer("small", GPU=2, CPU=2))
    assert (bought(made), made.options) == ({"small": 1}, {small.id: 0})
    # Once the gang has a new node, its reservation ends.
    made = plan_for(world, offer("small", GPU=2, CPU=2), offer("big", GPU=8, CPU=3))
    assert (bought(made), made.options) == ({"big": 1}, {gang.id: 0, small.id: 0})


def test_a_fallback_on_reserved_capacity_does_not_stop_the_primary_being_bought(world):
    world.add_node("a", GPU=8)
    world.create(gpu(1))
    world.create(gpu(8), priority=1)
    world.wait(60)
    world.create(cpu(1), gpu(1))
    assert bought(plan_for(world, offer("plain", CPU=1))) == {"plain": 1}


def test_nothing_is_bought_beyond_a_teams_limit_or_of_a_model_that_it_may_not_have(world):
    world.set_quota("a", limit={"GPU": 16, "GPU:A100": 0})
    groups = [world.create(gpu(8), namespace="a") for _ in range(3)]
    models = {"A100": 1, "H100": 9}
    offers = [offer(m, price, labels={ACCELERATOR_TYPE: m}, GPU=8) for m, price in models.items()]
    made = plan_for(world, *offers)
    assert bought(made) == {"H100": 2}
    carry_out(world, made, offers)
    assert [group.state for group in groups] == ["CREATED", "CREATED", "PENDING"]


def test_a_repair_that_quota_rules_out_is_not_bought_for(world):
    world.add_nodes("xy", GPU=8)
    world.create(gpu(8, 8), namespace="a")
    world.kill("y")
    assert bought(plan_for(world, offer("g", GPU=8))) == {"g": 1}
    world.set_quota("a", limit={"GPU": 8})
    assert not plan_for(world, offer("g", GPU=8)).launches


def test_nodes_are_bought_once_although_those_of_another_team_are_idle(world):
    world.add_nodes("xyz", GPU=8)
    world.set_quota("a", guarantee={"GPU": 24})
    world.wait(1)
    group = world.create(gpu(8, 8, 8), namespace="b")
    assert findings(plan_for(world))[0][1] == "BLOCKED"
    assert bought(plan_for(world, offer("g", GPU=8))) == {"g": 3}
    booting = ["g0", "g1", "g2"]
    while booting:
        made = plan_for(world, offer("g", GPU=8, booting=booting))
        assert not made.launches and made.needed == {"g0", "g1", "g2"}
        world.wait(1)
        world.add_node(booting.pop(), GPU=8)
    assert group.state == "CREATED"
