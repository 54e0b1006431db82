"""The rules that client and daemon share, on input that is valid."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gcs_client import InvalidArgument, elastic
from gcs_client.submission import Needs
from gcs_common.model import limits
from gcs_common.model.labels import parse_selector
from gcs_common.model.quantities import parse_resources, to_amounts
from gcs_common.model.requirements import Level, parse_requirements
from gcs_common.model.specs import build_spec
from gcs_common.transport.trust import Address
from gcs_protos.v1 import spec_pb2
from gcs_protos.v1.group_pb2 import PlacementGroupTableData


def parse(bundles=({"CPU": 1},), **arguments):
    return parse_requirements(build_spec({"bundles": bundles, **arguments}))


def test_amounts_become_exact_under_their_canonical_names():
    given = {"cpu": 0.1 + 0.2, "Gpu": 0.5, "MEMORY": 2e9, "TPU": 0, "slot": 1}
    expected = (("CPU", 3000), ("GPU", 5000), ("memory", 2_000_000_000), ("slot", 10_000))
    assert parse_resources(given, "") == expected


@settings(derandomize=True)
@given(st.sampled_from(["CPU", "memory"]), st.integers(1, limits.UNITS))
def test_units_survive_the_wire(name, units):
    assert parse_resources(to_amounts(((name, units),)), "") == ((name, units),)


@pytest.mark.parametrize(
    ("expression", "matching"),
    [
        ("a", {"a"}),
        ("!a", {"b", "c", None}),
        ("in(a,b)", {"a", "b"}),
        (" in( a, b ) ", {"a", "b"}),
        ("!in(a,b)", {"c", None}),
    ],
)
def test_selectors(expression, matching):
    (term,) = parse_selector({"zone": expression}, "")
    nodes = {zone: {"zone": zone} if zone else {} for zone in ("a", "b", "c", None)}
    assert {zone for zone, labels in nodes.items() if term.matches(labels)} == matching
    assert parse_selector({"zone": term.expression}, "") == (term,)


def test_a_fallback_inherits_strategy_and_bundles_but_not_selectors_or_topology():
    primary, bare, own = parse(
        strategy="strict_spread",
        bundle_label_selector={"zone": "a"},
        topology_strategy={"rack": "STRICT_PACK"},
        fallback_options=[{}, {"strategy": "PACK", "bundle_label_selector": {"zone": "b"}}],
    ).options
    assert primary.topology == (Level("rack", spec_pb2.STRICT_PACK),)
    assert (bare.strategy, bare.topology) == (spec_pb2.STRICT_SPREAD, ())
    assert bare.bundles == ((primary.bundles[0].resources, ()),)
    assert (own.strategy, own.bundles[0].selector[0].values) == (spec_pb2.PACK, {"b"})


def test_the_node_level_of_a_topology_is_the_strategy_as_in_ray():
    (option,) = parse(topology_strategy={"ray.io/node-id": "SPREAD"}).options
    assert (option.strategy, option.topology) == (spec_pb2.SPREAD, ())


def test_requirements_come_back_from_their_stored_form_unchanged():
    asked = parse(
        fallback_options=[{"name": "b", "metadata": {"k": "v"}, "fallback_after": 0}],
        repair_timeout=None,
        grace_period=0,
    )
    stored = parse_requirements(PlacementGroupTableData.FromString(asked.encoded))
    assert stored.encoded == asked.encoded
    assert (stored.policy.repair_timeout, stored.policy.grace_period) == (math.inf, 0)
    assert (stored.options[1].fallback_after, parse().policy.repair_timeout) == (0, 60)


def test_a_tasks_index_and_size_must_hold_in_the_same_option():
    options = parse([{"CPU": 8}], fallback_options=[{"bundles": [{"CPU": 2}] * 4}]).options
    for any_bundle in (None, -1):
        assert Needs.parse({"CPU": 8}, any_bundle).fitting_options(options) == [0]
    assert Needs.parse({"CPU": 2}, 3).fitting_options(options) == [1]
    for resources, index, cause in [
        ({"CPU": 8}, 3, "no option of the group holds"),
        ({"GPU": 1}, None, "no option of the group holds"),
        ({"CPU": 1}, 4, "no option has over 4 bundles"),
        ({"CPU": 1}, -2, "must be an index"),
    ]:
        with pytest.raises(ValueError, match=cause):
            Needs.parse(resources, index).fitting_options(options)


def test_every_size_of_an_elastic_group_has_its_selector():
    options = parse(**elastic({"GPU": 1}, 2, 4, bundle_label_selector={"zone": "a"})).options
    assert [len(option.bundles) for option in options] == [4, 3, 2]
    assert all(bundle.selector for option in options for bundle in option.bundles)
    with pytest.raises(InvalidArgument, match="above the maximum"):
        elastic({"GPU": 1}, 5, 4)


def test_addresses():
    assert Address.parse("[::1]:80") == ("::1", 80, False)
    assert str(Address.parse("head.internal")) == "head.internal:7420"
    for bad in ("", "a:b", "a:70000", "unix:/tmp/socket", "http://example.org:1"):
        with pytest.raises(InvalidArgument):
            Address.parse(bad)


def test_a_group_at_the_limit_of_variety_comes_back_from_its_stored_form(monkeypatch):
    monkeypatch.setattr(limits, "VARIETY", 3)
    arguments = {"bundle_label_selector": {"rack": "in(r7,r8)"}}
    spec = build_spec({"bundles": [{"CPU": 1}] * 50, **arguments})
    spec.scheduling_strategy.add()
    required = parse_requirements(spec)
    stored = PlacementGroupTableData.FromString(required.encoded)
    assert parse_requirements(stored).options == required.options
    with pytest.raises(InvalidArgument, match=r"^bundles: has 4 or more resources and"):
        parse([{"CPU": 1, "GPU": 1}], **arguments)
