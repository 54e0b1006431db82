"""Taking and releasing capacity, and nodes that come and go."""

import pytest

from gcs.core.placement import Found, NoFit, Slot
from gcs_common.model.labels import NODE_ID
from tests.core.placement.helpers import bundle, cluster_of, cpus, find, gpus, node, option, place


@pytest.mark.parametrize(
    ("second", "slot"),
    [
        (bundle(CPU=4), Slot("a")),
        (bundle(disk=1), Slot("a")),
        (bundle(CPU=1), Slot("gone")),
        (bundle(CPU=1), Slot("drained")),
        (bundle({"zone": "b"}, CPU=1), Slot("a")),
        (bundle(GPU=0.6), Slot("a", (0,))),
        (bundle(GPU=1), Slot("a")),
        (bundle(GPU=0.2), Slot("a", (0, 1))),
    ],
)
def test_a_proposal_with_one_bad_slot_takes_nothing(second, slot):
    cluster = cluster_of(a=node(CPU=4, GPU=2), drained=node(CPU=4))
    cluster.set_usable("drained", False)
    assert not cluster.take([bundle(CPU=1, GPU=0.5), second], [Slot("a", (0,)), slot])
    assert cluster.free("a") == (("CPU", 40_000), ("GPU", 20_000))
    assert cluster.free_devices("a") == (10_000, 10_000)


def test_an_earlier_grant_can_be_taken_on_an_unusable_node():
    cluster = cluster_of(a=node(CPU=4))
    cluster.set_usable("a", False)
    assert cluster.take(cpus(4), [Slot("a")], even_unusable=True)
    assert find(cluster, option(cpus(4))) == NoFit()
    assert find(cluster, option(cpus(4)), empty=True) == Found((Slot("a"),))


def test_release_skips_what_is_lost():
    cluster = cluster_of(a=node(CPU=1), b=node(CPU=1), c=node(CPU=1))
    first, second, _ = place(cluster, option(cpus(1, 1, 1)))
    cluster.remove_node(second.node_id)
    cluster.release(cpus(1, 1, 1), [first, second, None])
    assert cluster.supply(bundle(CPU=1)) == (1, {"CPU": 10_000})
    assert cluster.supply(bundle(CPU=1), empty=True) == (2, {"CPU": 20_000})


def test_room_is_what_one_bundle_could_get():
    cluster = cluster_of(a=node(CPU=4, GPU=2))
    assert cluster.take(gpus(0.3), [Slot("a", (0,))])
    assert cluster.node("a").room() == {"CPU": 40_000, "GPU": 10_000}
    assert cluster.take(gpus(0.6), [Slot("a", (1,))])
    assert cluster.node("a").room()["GPU"] == 7_000
    assert cluster.node("a").holds(option(gpus(1, 0.7)).bundles[1])
    assert not cluster.node("a").holds(option(gpus(1, 0.8)).bundles[1])


def test_a_new_node_inherits_nothing_from_one_that_left():
    cluster = cluster_of(old=node({"zone": "a"}, CPU=1, GPU=1, disk=1))
    asks = [bundle(disk=1), bundle(GPU=0.5), bundle({"zone": "a"}, CPU=0.5)]
    place(cluster, option([*asks[1:], bundle(disk=0.5)], zone="PACK"))
    cluster.remove_node("old")
    cluster.add_node("new", *node(CPU=1))
    assert [find(cluster, option([ask])) for ask in asks] == [NoFit()] * 3
    assert find(cluster, option(cpus(1), zone="PACK")) == NoFit()


def test_resources_and_labels_peculiar_to_each_node_outlast_the_caches():
    cluster = cluster_of()
    for number in range(1000):
        name = f"n{number}"
        cluster.add_node(name, *node({NODE_ID: name, name: "yes"}, **{name: 1, "CPU": 1}))
        if number >= 100:
            cluster.remove_node(f"n{number - 100}")
        asks = [bundle(**{name: 1}), bundle({NODE_ID: name, name: "yes"}, CPU=1)]
        assert place(cluster, option(asks)) == (Slot(name), Slot(name))
    assert all(find(cluster, option([bundle(**{f"n{n}": 1})])) == NoFit() for n in range(1000))
    assert cluster.catalog.size < 130
    assert len(cluster.catalog.resources) == 101
