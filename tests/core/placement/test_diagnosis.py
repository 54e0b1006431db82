"""What is said of an option that does not fit."""

import pytest

from gcs.core.placement import NoFit, Slot, diagnose
from gcs_common.model.labels import ACCELERATOR_TYPE, NODE_ID, POOL
from tests.core.placement.helpers import bundle, cluster_of, cpus, find, gpus, node, option

GIB = 2**30


@pytest.fixture
def cluster():
    h100 = {ACCELERATOR_TYPE: "H100", "rack": "1"}
    cluster = cluster_of(
        busy=node(h100, CPU=8, GPU=8, memory=64 * GIB),
        small=node(h100 | {"rack": "2"}, CPU=8, GPU=4),
        drained=node(h100, CPU=8, GPU=8),
        plain=node(CPU=7),
    )
    assert cluster.take(gpus(2), [Slot("busy", (0, 1))])
    cluster.set_usable("drained", False)
    return cluster


def test_each_node_is_counted_under_its_first_cause(cluster):
    assert diagnose(cluster, option(gpus(8))).rejected_nodes == {
        "has no GPU": 1,
        "unreachable or draining": 1,
        "too little GPU": 1,
        "GPU in use": 1,
    }


@pytest.mark.parametrize(
    ("wanted", "sentence"),
    [
        (option(gpus(8)), "needs 8 GPUs on one node; the best has 6 free"),
        (option(gpus(4, 4), "STRICT_PACK"), "needs 8 GPUs on one node; the best has 6 free"),
        (
            option([bundle(CPU=9, memory=96 * GIB)]),
            "needs 9 CPUs and 96 GiB of memory on one node; "
            "the best has 8 CPUs and 64 GiB of memory free",
        ),
        (option(gpus(4) * 3), "needs 3 bundles of 4 GPUs; the nodes have room for 2"),
        (option(cpus(1) * 4, "STRICT_SPREAD"), "needs 4 nodes with room for 1 CPU; there are 3"),
        (
            option(gpus(1) * 7, rack="STRICT_PACK"),
            "needs 7 bundles of 1 GPU within one 'rack' value; the best has room for 6",
        ),
        (
            option(cpus(1) * 3, rack="STRICT_SPREAD"),
            "needs 3 'rack' values with room for 1 CPU; there are 2",
        ),
        (
            option(cpus(8, 7, 6, 5)),
            "needs 26 CPUs in all; the nodes that fit a bundle have 23 free",
        ),
        (option(cpus(6, 6, 5, 5)), "each bundle fits alone, but no arrangement holds them all"),
        (option([bundle(TPU=1)]), "no node has any TPU"),
        (option([bundle({"rack": "in(3,4)"}, CPU=1)]), "no node matches rack=in(3,4)"),
        (option(cpus(1), zone="PACK"), "no suitable node has the label 'zone'"),
        (
            option([bundle({NODE_ID: "drained"}, CPU=1)]),
            "every suitable node is unhealthy, unreachable or draining",
        ),
    ],
)
def test_the_nearest_miss_is_a_sentence(cluster, wanted, sentence):
    assert find(cluster, wanted) == NoFit()
    assert diagnose(cluster, wanted).nearest_miss == sentence


def test_pools_are_named_where_they_may_be_the_cause():
    cluster, wanted = cluster_of(a=node(CPU=1), b=node({POOL: "ray"}, CPU=1)), option(cpus(1, 1))
    assert find(cluster, wanted) == NoFit()
    assert diagnose(cluster, wanted).nearest_miss.endswith("in one pool")


def test_an_empty_cluster_says_so():
    assert diagnose(cluster_of(), option(cpus(1))).nearest_miss == "the cluster has no nodes"
    assert find(cluster_of(), option(cpus(1, 2), rack="SPREAD")) == NoFit()


def test_with_empty_nodes_nothing_is_called_free(cluster):
    diagnosis = diagnose(cluster, option(gpus(16)), empty=True)
    assert diagnosis.nearest_miss == "needs 16 GPUs on one node; the best has 8"


def test_a_fraction_is_measured_against_one_device():
    cluster = cluster_of(a=node(GPU=2))
    assert cluster.take(gpus(0.6, 0.7), [Slot("a", (0,)), Slot("a", (1,))])
    miss = diagnose(cluster, option(gpus(0.5))).nearest_miss
    assert miss == "needs 0.5 GPUs on one device; the best has 0.4 free"


def test_a_repair_counts_the_nodes_that_its_survivors_rule_out(cluster):
    wanted = option(gpus(2, 7), rack="STRICT_PACK")
    diagnosis = diagnose(cluster, wanted, fixed=[Slot("busy", (0, 1)), None])
    assert diagnosis.rejected_nodes["ruled out by the surviving bundles"] == 1


@pytest.mark.parametrize(
    ("wanted", "meant"),
    [
        (option([bundle(GPUs=1)]), "GPU"),
        (option([bundle({ACCELERATOR_TYPE: "h100"}, GPU=1)]), "H100"),
        (option([bundle({"accelerator_type": "H100"}, GPU=1)]), ACCELERATOR_TYPE),
        (option(cpus(1), racks="PACK"), "rack"),
    ],
)
def test_a_slip_gets_a_suggestion(cluster, wanted, meant):
    [suggestion] = diagnose(cluster, wanted).suggestions
    assert f"did you mean {meant!r}" in suggestion


def test_a_slip_is_found_among_many_values():
    cluster = cluster_of(**{f"worker-{n * 7919:08}": node(CPU=1) for n in range(2000)})
    [suggestion] = diagnose(cluster, option([bundle({NODE_ID: "wroker-07919000"}, CPU=1)]))[2]
    assert "did you mean 'worker-07919000'" in suggestion


def test_a_name_like_no_other_gets_none(cluster):
    assert diagnose(cluster, option([bundle(licence=1)])).suggestions == []


@pytest.mark.parametrize("name", ["GPU", "TPU", "npu"])
def test_one_kind_of_processor_is_no_slip_for_another(name):
    assert diagnose(cluster_of(a=node(CPU=4)), option([bundle(**{name: 1})])).suggestions == []
