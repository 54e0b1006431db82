"""Strategies over zones and racks, and what they impose on a repair."""

from collections import Counter
from itertools import groupby

import pytest

from gcs.core.placement import NoFit, Slot, repair_constraints
from gcs_common.model.labels import NODE_ID
from tests.core.placement.helpers import bundle, cluster_of, cpus, find, node, option, place, where


def racks(*node_ids, cpus=2):
    """The node "a12" is in zone a and rack 1."""
    return cluster_of(**{n: node({"zone": n[0], "rack": n[1]}, CPU=cpus) for n in node_ids})


@pytest.fixture
def cluster():
    return racks("a11", "b11", "a21", "b21", "a12", "b12", "b22", "b23")


def count(slots, depth):
    return Counter(node_id[:depth] for node_id in where(slots))


@pytest.mark.parametrize("bundles", [cpus(2, 2, 2), cpus(2, 1.5, 1)])
def test_strict_pack_finds_the_one_rack_that_holds_all(cluster, bundles):
    slots = place(cluster, option(bundles, zone="STRICT_PACK", rack="STRICT_PACK"))
    assert count(slots, 2) == {"b2": 3}


def test_a_rack_is_told_apart_by_its_zone_only_if_the_zone_is_a_level(cluster):
    assert find(cluster, option(cpus(2) * 4, zone="PACK", rack="STRICT_PACK")) == NoFit()
    assert len(place(cluster, option(cpus(2) * 4, rack="STRICT_PACK"))) == 4


def test_the_smallest_rack_that_will_do_is_used(cluster):
    slots = place(cluster, option(cpus(2) * 2, zone="PACK", rack="PACK"))
    assert count(slots, 2) == {"a1": 2}


def test_pack_spills_into_as_few_racks_as_it_can(cluster):
    slots = place(cluster, option(cpus(2) * 5, zone="PACK", rack="PACK"))
    assert count(slots, 2) == {"b2": 3, "b1": 2}


def test_the_node_strategy_applies_inside_the_rack(cluster):
    slots = place(cluster, option(cpus(1) * 3, "STRICT_SPREAD", zone="PACK", rack="STRICT_PACK"))
    assert sorted(where(slots)) == ["b21", "b22", "b23"]


@pytest.mark.parametrize("bundles", [cpus(1) * 4, cpus(0.5, 1, 1.5, 2)])
def test_strict_spread_gives_each_bundle_a_rack(cluster, bundles):
    levels = {"zone": "PACK", "rack": "STRICT_SPREAD"}
    assert find(cluster, option([*bundles, *cpus(1)], **levels)) == NoFit()
    assert len(count(place(cluster, option(bundles, **levels)), 2)) == 4


@pytest.mark.parametrize("bundles", [cpus(2) * 4, cpus(2, 2, 1.5, 1.5)])
def test_beneath_a_spread_each_zone_has_a_rack_of_its_own(cluster, bundles):
    slots = place(cluster, option(bundles, zone="SPREAD", rack="STRICT_PACK"))
    assert count(slots, 1) == {"a": 2, "b": 2}
    assert len(count(slots, 2)) == 2


def test_consecutive_indexes_are_neighbours_at_every_level(cluster):
    slots = place(cluster, option(cpus(1) * 14, "SPREAD", zone="SPREAD", rack="SPREAD"))
    for depth in (1, 2, 3):
        runs = list(groupby(node_id[:depth] for node_id in where(slots)))
        assert len(runs) == len(count(slots, depth))


def test_a_node_without_the_label_takes_nothing():
    cluster = cluster_of(bare=node(CPU=8), racked=node({"rack": "1"}, CPU=1))
    assert find(cluster, option(cpus(2), rack="PACK")) == NoFit()


def test_selectors_apply_inside_the_rack(cluster):
    bundles = [bundle(CPU=2), bundle({NODE_ID: "a12"}, CPU=2)]
    assert where(place(cluster, option(bundles, zone="PACK", rack="STRICT_PACK"))) == ["a11", "a12"]


def test_a_repair_waits_for_its_own_rack():
    cluster, wanted = racks("a11", "a12", "a21"), option(cpus(2) * 2, rack="STRICT_PACK")
    survivor, lost = place(cluster, wanted)
    cluster.remove_node(lost.node_id)
    assert find(cluster, wanted, fixed=[survivor, None]) == NoFit()
    cluster.add_node("a13", *node({"rack": "1"}, CPU=2))
    assert find(cluster, wanted, fixed=[survivor, None]).slots == (survivor, Slot("a13"))


@pytest.mark.parametrize(
    ("wanted", "constraints"),
    [
        (option(cpus(1) * 3, zone="SPREAD"), []),
        (option(cpus(1) * 3, "STRICT_SPREAD"), [(NODE_ID, [], ["b11", "b21"])]),
        (
            option(cpus(1) * 3, zone="STRICT_PACK", rack="STRICT_SPREAD"),
            [("zone", ["b"], []), ("rack", [], ["1", "2"])],
        ),
    ],
)
def test_survivors_say_what_to_use_and_avoid(cluster, wanted, constraints):
    found = repair_constraints(cluster, wanted, [Slot("b21"), None, Slot("b11")])
    assert [(c.label, list(c.use), list(c.avoid)) for c in found] == constraints
