"""What a Ray node is said to have, given what Ray reports."""

from types import SimpleNamespace

import pytest

from benchmarks.ray_cluster import ray_environment
from gcs_common.model.nodes import parse_node

TOTAL = {"CPU": 8, "GPU": 4, "memory": 2**41}


@pytest.fixture
def withheld():
    """Takes one survey of one node, and returns what is withheld of it afterwards."""
    with ray_environment():
        from gcs.ray.native import Usage
        from gcs.ray.offers import Offers

    node = {"NodeID": "a", "Resources": TOTAL, "Labels": {}, "NodeManagerHostname": "host"}
    offers = Offers(SimpleNamespace(nodes=lambda: {"a": node}, owns="ours".__eq__), "ray")

    def survey(used, reserved=(), pinning=()):
        available = {name: total - used.get(name, 0) for name, total in TOTAL.items()}
        offers.update({"a": Usage(available, None, dict(reserved))}, {"a": dict(pinning)})
        return dict(parse_node(offers.specs["a"]).resources_withheld)

    return survey


def test_only_the_work_of_others_is_withheld(withheld):
    reserved = {"ours": {"CPU": 2}, "theirs": {"CPU": 1}}
    assert withheld({"CPU": 7}, reserved, pinning={"CPU": 3}) == {"CPU": 2}


def test_use_must_show_twice_and_its_end_only_once(withheld):
    surveys = [{}, {"CPU": 1}, {"CPU": 3}, {"CPU": 3}, {}]
    assert [withheld(used).get("CPU", 0) for used in surveys] == [0, 0, 1, 3, 0]


def test_amounts_that_the_daemon_would_refuse_are_rounded(withheld):
    assert withheld({"GPU": 1.5, "memory": 0.25}) == {"GPU": 2}
