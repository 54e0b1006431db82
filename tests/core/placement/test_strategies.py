"""The four strategies, selectors and devices, one situation at a time."""

from collections import Counter

import pytest

from gcs.core.placement import Found, NoFit, Slot, Undecided, search
from gcs_common.model.labels import NODE_ID
from tests.core.placement.helpers import (
    bundle,
    cluster_of,
    cpus,
    find,
    gpus,
    node,
    option,
    place,
    where,
    within_capacity,
)


def sized(*amounts):
    """Nodes a, b, c... with these numbers of CPUs."""
    return {name: node(CPU=amount) for name, amount in zip("abcdefgh", amounts, strict=False)}


@pytest.mark.parametrize(
    ("nodes", "wanted"),
    [
        (sized(4, 3), option(cpus(3, 2, 2))),
        (sized(7, 7), option(cpus(3, 3, 2, 2, 2, 2))),
        (sized(6, 6), option(cpus(3, 3, 2, 2, 2), "SPREAD")),
        (
            {"a": node(CPU=4, GPU=1), "b": node(CPU=2, GPU=1)},
            option([bundle(CPU=1, GPU=1), bundle(CPU=4)]),
        ),
        (
            {"a": node({"zone": "a"}, CPU=4), "b": node({"zone": "b"}, CPU=3)},
            option([bundle(CPU=3), bundle({"zone": "a"}, CPU=2)], "STRICT_SPREAD"),
        ),
    ],
)
def test_a_group_that_a_greedy_pass_would_miss_is_placed(nodes, wanted):
    slots = place(cluster_of(**nodes), wanted)
    assert within_capacity(nodes, zip(wanted.bundles, slots, strict=True))


def test_fractions_do_not_span_devices():
    assert find(cluster_of(a=node(GPU=2)), option(gpus(0.6, 0.6, 0.6))) == NoFit()


def test_halves_share_a_device_and_leave_the_other_whole():
    first, second, whole = place(cluster_of(a=node(GPU=2)), option(gpus(0.5, 0.5, 1)))
    assert first.devices == second.devices != whole.devices


def test_a_whole_gpu_needs_an_untouched_device():
    cluster = cluster_of(a=node(GPU=2))
    assert cluster.take(gpus(0.1, 0.1), [Slot("a", (0,)), Slot("a", (1,))])
    assert find(cluster, option(gpus(1))) == NoFit()
    assert isinstance(find(cluster, option(gpus(0.9, 0.9))), Found)


def test_amounts_are_exact():
    cluster = cluster_of(a=node(CPU=1, memory=2**46))
    place(cluster, option([bundle(CPU=0.1, memory=(2**46 - 4) // 10)] * 10))
    assert cluster.free("a") == (("CPU", 0), ("memory", 4))
    assert find(cluster, option([bundle(memory=5)])) == NoFit()


def test_consecutive_indexes_share_a_node():
    slots = place(cluster_of(a=node(GPU=8), b=node(GPU=8)), option(gpus(1) * 16))
    assert where(slots) == ["a"] * 8 + ["b"] * 8
    assert [slot.devices for slot in slots[:8]] == [(device,) for device in range(8)]


def test_a_head_is_next_to_the_first_workers():
    cluster = cluster_of(a=node(CPU=4, GPU=2), b=node(CPU=8, GPU=2))
    workers = [bundle(CPU=2, GPU=1)] * 4
    assert where(place(cluster, option([bundle(CPU=4), *workers]))) == list("bbbaa")


@pytest.mark.parametrize(
    ("nodes", "bundles", "used"),
    [
        (sized(2, 8, 4), cpus(1) * 4, "c"),
        (sized(2, 8, 4, 3), cpus(1) * 11, "bd"),
        (sized(1, 2, 3, 6), cpus(1, 2, 3), "d"),
        (sized(4, 3, 2, 1, 6, 6), cpus(4, 3, 2, 1), "ef"),
        (sized(7, 7, 7, 7), cpus(3, 3, 2, 2, 2, 2), "ab"),
    ],
)
def test_pack_uses_as_few_nodes_as_it_can(nodes, bundles, used):
    assert set(where(place(cluster_of(**nodes), option(bundles)))) == set(used)


@pytest.mark.parametrize(
    ("nodes", "bundles", "counts"),
    [
        (sized(8, 8, 8), cpus(1) * 2, [1, 1]),
        (sized(8, 8, 8), cpus(1) * 7, [2, 2, 3]),
        (sized(1, 8, 8), cpus(1) * 7, [1, 3, 3]),
        (sized(9, 2, 1), cpus(1, 2, 3), [1, 1, 1]),
        (sized(9, 9), cpus(1, 1, 2, 2, 3, 3), [3, 3]),
    ],
)
def test_spread_uses_as_many_nodes_as_it_can_and_evenly(nodes, bundles, counts):
    slots = place(cluster_of(**nodes), option(bundles, "SPREAD"))
    assert sorted(Counter(where(slots)).values()) == counts


def test_strict_strategies_do_not_bend():
    cluster = cluster_of(**sized(2, 2))
    assert find(cluster, option(cpus(1) * 3, "STRICT_PACK")) == NoFit()
    assert find(cluster, option(cpus(1) * 3, "STRICT_SPREAD")) == NoFit()


def test_strict_spread_is_exact_for_many_unlike_bundles():
    count = 60
    cluster = cluster_of(**{f"n{i}": node(CPU=1) for i in range(count + 1)})
    chain = [bundle({NODE_ID: f"in(n{i},n{i + 1})"}, CPU=1) for i in range(count)]
    cluster.set_usable(f"n{count}", False)
    outcome = find(cluster, option(chain[::-1], "STRICT_SPREAD"), budget=0)
    assert where(outcome.slots) == [f"n{i}" for i in reversed(range(count))]
    cluster.set_usable("n7", False)
    assert find(cluster, option(chain, "STRICT_SPREAD"), budget=0) == NoFit()


@pytest.mark.parametrize(
    ("expression", "matching"),
    [("x", "a"), ("!x", "bc"), ("in(x,y)", "ab"), ("!in(x,y)", "c"), ("z", "")],
)
def test_only_negative_selectors_match_a_node_without_the_label(expression, matching):
    cluster = cluster_of(a=node({"k": "x"}, CPU=1), b=node({"k": "y"}, CPU=1), c=node(CPU=1))
    wanted, placed = option([bundle({"k": expression}, CPU=1)]), []
    while isinstance(find(cluster, wanted), Found):
        placed += where(place(cluster, wanted))
    assert placed == list(matching)


@pytest.mark.parametrize(("strategy", "repaired"), [("PACK", "c"), ("STRICT_SPREAD", "a")])
def test_a_repair_heeds_the_survivors(strategy, repaired):
    cluster, survivor = cluster_of(**sized(4, 5, 8)), Slot("c")
    assert cluster.take(cpus(1), [survivor])
    outcome = find(cluster, option(cpus(1, 1), strategy), fixed=[None, survivor])
    assert outcome == Found((Slot(repaired), survivor))


def test_past_its_budget_a_search_is_undecided():
    cluster, odd = cluster_of(**sized(101, 101)), option(cpus(*range(2, 26, 2), 46))
    assert find(cluster, odd, budget=100) == Undecided()
    assert find(cluster, odd) == NoFit()


def test_a_group_too_large_to_exhaust_is_undecided_and_never_infeasible():
    cluster = cluster_of(**{f"n{i}": node(CPU=100) for i in range(29)})
    assert find(cluster, option(cpus(*range(51, 81)))) == Undecided()


def test_many_bundles_of_a_few_kinds_are_settled():
    cluster = cluster_of(**{f"n{i}": node(CPU=7) for i in range(50)})
    place(cluster, option(cpus(3) * 50 + cpus(2) * 100))


def test_thousands_of_like_nodes_are_ruled_out_within_the_budget():
    cluster = cluster_of(**{f"n{i}": node(GPU=8) for i in range(3000)})
    assert find(cluster, option(gpus(0.6, 0.7) * 5, "STRICT_PACK")) == NoFit()


@pytest.mark.parametrize("head", [[], cpus(2)])
def test_ten_thousand_bundles_are_placed_in_slices(head):
    cluster = cluster_of(**{f"n{i}": node(CPU=4, GPU=1) for i in range(10_000)})
    wanted = option(head + gpus(1) * (10_000 - len(head)), "STRICT_SPREAD")
    assert len(list(search(cluster, wanted))) > 5
    assert len(set(where(place(cluster, wanted)))) == 10_000
