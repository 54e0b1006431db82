"""A search finds a placement exactly when one exists, on seeded random problems."""

from collections import Counter
from itertools import pairwise
from random import Random

import pytest

from gcs.core.placement import Found, NoFit, diagnose, search
from gcs_common.model.requirements import STRATEGIES
from tests.core.placement.helpers import (
    brute_force,
    bundle,
    cluster_of,
    find,
    node,
    obeys,
    option,
    place,
    where,
    within_capacity,
)

SELECTORS = [{"zone": "a"}, {"zone": "!a"}, {"rack": "in(1,2)"}, {"rack": "!in(1,3)"}]


def some_node(random):
    labels = {"zone": random.choice("ab"), "rack": random.choice("123")}
    if random.random() < 0.1:
        del labels[random.choice(list(labels))]
    return node(
        labels, CPU=random.randint(3, 8), GPU=random.randint(0, 3), disk=random.randint(0, 3)
    )


def some_bundle(random):
    return bundle(
        random.choice(SELECTORS) if random.random() < 0.25 else None,
        CPU=random.randint(1, 4),
        GPU=random.choice([0, 0, 0, 0, 0.3, 0.4, 0.5, 0.6, 0.7, 1, 2]),
        disk=random.random() < 0.2,
    )


def some_option(random, topology):
    kinds = [some_bundle(random) for _ in range(random.choice([1, 2, 3, 5]))]
    labels = random.choice([["zone"], ["rack"], ["zone", "rack"]]) if topology else []
    return option(
        random.choices(kinds, k=random.randint(1, 6)),
        random.choice(list(STRATEGIES)),
        **{label: random.choice(list(STRATEGIES)) for label in labels},
    )


def occupy(random, cluster, count):
    """Place up to `count` bundles of other groups."""
    held = []
    for _ in range(count):
        other = option([some_bundle(random)])
        if isinstance(find(cluster, other), Found):
            held.append((other.bundles[0], place(cluster, other)[0]))
    return held


def check_one(random, topology):
    nodes = {f"n{number}": some_node(random) for number in range(random.randint(2, 5))}
    cluster, wanted = cluster_of(**nodes), some_option(random, topology)
    fixed = [None] * len(wanted.bundles)
    if random.random() < 0.4 and isinstance(first := find(cluster, wanted), Found):
        fixed = [slot if random.random() < 0.5 else None for slot in first.slots]
        for survivor, slot in zip(wanted.bundles, fixed, strict=True):
            assert not slot or cluster.take([survivor], [slot])
    others = occupy(random, cluster, random.randint(0, 3))
    freed = [others.pop()] if others and random.random() < 0.3 else []
    empty = random.random() < 0.15
    unusable, excluded = ({n for n in nodes if random.random() < 0.08} for _ in range(2))
    for node_id in unusable:
        cluster.set_usable(node_id, False)
    if empty:
        others, unusable, excluded = [], set(), set()
    open_nodes = [node_id for node_id in nodes if node_id not in unusable | excluded]
    before = [(cluster.free(node_id), cluster.free_devices(node_id)) for node_id in nodes]
    reserved = [cluster.node(node_id, empty=True).as_footprint() for node_id in sorted(excluded)]
    variant = {"fixed": fixed, "freed": freed, "empty": empty, "reserved": reserved}

    outcome = find(cluster, wanted, **variant)

    assert outcome == find(cluster, wanted, **variant)
    assert before == [(cluster.free(node_id), cluster.free_devices(node_id)) for node_id in nodes]
    if isinstance(outcome, Found):
        assert within_capacity(nodes, [*others, *zip(wanted.bundles, outcome.slots, strict=True)])
        assert obeys(nodes, wanted, where(outcome.slots))
        for old, new in zip(fixed, outcome.slots, strict=True):
            assert new == old if old else new.node_id in open_nodes
    else:
        assert outcome == NoFit()
        assert not brute_force(nodes, wanted, fixed, others, open_nodes)
        diagnosis = diagnose(cluster, wanted, **variant)
        assert diagnosis.nearest_miss
        assert sum(diagnosis.rejected_nodes.values()) <= len(nodes)
    return type(outcome)


@pytest.mark.parametrize("topology", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_the_search_agrees_with_brute_force(seed, topology):
    outcomes = Counter(check_one(Random(f"{seed}/{case}"), topology) for case in range(400))
    assert min(outcomes[Found], outcomes[NoFit]) > 80


def cut(random, whole, pieces):
    marks = [0, *sorted(random.sample(range(1, whole), pieces - 1)), whole]
    return [end - start for start, end in pairwise(marks)]


@pytest.mark.parametrize("strategy", ["PACK", "SPREAD"])
@pytest.mark.parametrize("pieces", [[8, 8], [6, 5, 5], [4, 4, 4, 4], [3, 3, 3, 3, 2, 2]])
def test_sixteen_bundles_cut_from_the_nodes_are_put_together_again(pieces, strategy):
    random = Random(f"{pieces}{strategy}")
    nodes = {f"n{number}": node(CPU=1000, memory=1000) for number in range(len(pieces))}
    bundles = [
        bundle(CPU=cpu, memory=memory)
        for count in pieces
        for cpu, memory in zip(cut(random, 1000, count), cut(random, 1000, count), strict=True)
    ]
    random.shuffle(bundles)
    slots = place(cluster_of(**nodes), option(bundles, strategy))
    assert within_capacity(nodes, zip(bundles, slots, strict=True))


@pytest.mark.parametrize("pieces", [[4, 4, 4, 4], [3, 3, 3, 3, 2, 2]])
def test_sixteen_fractions_cut_from_the_devices_are_put_together_again(pieces):
    random = Random(str(pieces))
    nodes = {"a": node(GPU=len(pieces))}
    bundles = [bundle(GPU=part / 1000) for count in pieces for part in cut(random, 1000, count)]
    slots = place(cluster_of(**nodes), option(bundles, "STRICT_PACK"))
    assert within_capacity(nodes, zip(bundles, slots, strict=True))


@pytest.mark.parametrize("seed", range(4))
def test_a_search_is_safe_while_the_cluster_changes_under_it(seed, monkeypatch):
    monkeypatch.setattr("gcs.core.slicing.SLICE", 3)
    random = Random(seed)
    taken = refused = 0
    for _ in range(150):
        nodes = {f"n{number}": some_node(random) for number in range(8)}
        cluster, wanted = cluster_of(**nodes), some_option(random, topology=True)
        others, searching = [], search(cluster, wanted)
        try:
            while True:
                next(searching)
                if random.random() < 0.1 and (live := [n for n in nodes if n in cluster]):
                    cluster.remove_node(random.choice(live))
                if random.random() < 0.2 and len(nodes) < 30:
                    nodes[node_id := f"n{len(nodes)}"] = some_node(random)
                    cluster.add_node(node_id, *nodes[node_id])
                others += occupy(random, cluster, random.random() < 0.1)
        except StopIteration as end:
            outcome = end.value
        if isinstance(outcome, Found) and cluster.take(wanted.bundles, outcome.slots):
            taken += 1
            assert within_capacity(
                nodes, [*others, *zip(wanted.bundles, outcome.slots, strict=True)]
            )
            assert obeys(nodes, wanted, where(outcome.slots))
        else:
            refused += isinstance(outcome, Found)
    assert taken
    assert refused
