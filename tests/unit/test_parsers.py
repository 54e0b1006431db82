"""The parsers either return something that is valid, or raise `InvalidArgument`."""

import json
import math
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gcs.config.spec import read_specs
from gcs_client import InvalidArgument
from gcs_common.model import limits
from gcs_common.model.labels import parse_selector
from gcs_common.model.quantities import parse_resources, to_amounts
from gcs_common.model.requirements import parse_requirements
from gcs_common.model.specs import Keywords, build_spec
from gcs_common.transport.trust import Address, Token
from gcs_protos.v1.group_pb2 import PlacementGroupTableData

seeded = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)


def made_of(*pieces):
    return st.lists(st.sampled_from(pieces) | st.characters(), max_size=8).map("".join)


expressions = made_of("!", "in", "IN", "(", ")", ",", " ", "a", "b-1", "\n") | st.from_regex(
    r"!? ?in ?\([ab ,]{0,6}\)", fullmatch=True
)
keys = st.sampled_from(["zone", "ray.io/node-id"]) | made_of("a", "/", ".", "-", "x" * 255)
names = st.sampled_from(["CPU", "cpu", "GPU", "memory", "x"]) | made_of("CPU", " ", "x" * 255)
amounts = st.floats() | st.sampled_from([1, 0.5, 0, 4.9e-5, 2.0**46, 2.0**46 + 1])
anything = st.recursive(
    st.none() | st.booleans() | st.integers() | amounts | names | st.just(10**400),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=3),
    max_leaves=6,
)
python_only = st.sampled_from([b"x", "\ud800", {1: 2}, {"\ud800": 1}, object(), 1j])
VALID = {
    "bundles": [{"CPU": 1, "GPU": 0.5}, {"memory": 100}],
    "strategy": "SPREAD",
    "name": "n",
    "lifetime": "detached",
    "bundle_label_selector": [{"zone": "in(a,b)"}, {}],
    "topology_strategy": {"rack": "PACK"},
    "fallback_options": [{"bundles": [{"CPU": 2}], "metadata": {"k": "v"}, "fallback_after": 1}],
    "option_name": "first",
    "option_metadata": {"k": "v"},
    **dict.fromkeys(("priority", "fallback_after", "repair_timeout", "grace_period"), 1),
    "time_limit": 60,
    **dict.fromkeys(("preemptible", "upgrade"), True),
}
VALID_FILE = VALID | {
    "bundles": [{"resources": {"CPU": "500m", "memory": "1Gi"}, "count": 2}] * 2,
    "fallback_options": [{"bundles": [{"resources": {"CPU": 2}}], "fallback_after": "5m"}],
}


@st.composite
def spoiled(draw, valid, values):
    """A copy with one key or value, at any depth, replaced."""
    if not isinstance(valid, dict | list) or not valid:
        return draw(values)
    copy = valid.copy()
    place = draw(st.sampled_from(list(copy) if isinstance(copy, dict) else range(len(copy))))
    how = draw(st.sampled_from(["inside", "inside", "value", "key"]))
    if how == "key" and isinstance(copy, dict):
        copy[draw(names)] = copy.pop(place)
    else:
        copy[place] = draw(spoiled(copy[place], values) if how == "inside" else values)
    return copy


@settings(seeded, max_examples=300)
@given(keys, expressions)
def test_a_selector_is_refused_or_means_the_same_when_written_back(key, expression):
    try:
        (term,) = parse_selector({key: expression}, "here")
    except InvalidArgument as error:
        assert str(error).startswith("here")
        assert str(error).isprintable()
    else:
        assert parse_selector({key: term.expression}, "here") == (term,)


@settings(seeded, max_examples=300)
@given(st.dictionaries(names, amounts, max_size=3))
def test_quantities_are_refused_or_are_positive_bounded_and_exact(given_amounts):
    try:
        resources = parse_resources(given_amounts, "here")
    except InvalidArgument as error:
        assert str(error).startswith("here")
    else:
        assert all(0 <= amount < math.inf for amount in given_amounts.values())
        assert len(resources) == sum(map(bool, given_amounts.values()))
        assert all(0 < units <= limits.UNITS for _, units in resources)
        assert parse_resources(to_amounts(resources), "here") == resources


def test_the_specs_that_get_spoiled_are_valid_and_use_every_keyword(tmp_path):
    assert VALID.keys() >= Keywords.__annotations__.keys()
    (tmp_path / "spec.json").write_text(json.dumps(VALID_FILE))
    ((arguments, _),) = read_specs(tmp_path / "spec.json")
    assert build_spec(arguments).name == build_spec(VALID).name == "n"


@settings(seeded, max_examples=300)
@given(spoiled(VALID, anything | python_only))
def test_arguments_are_refused_or_survive_being_stored(arguments):
    try:
        parsed = parse_requirements(build_spec(arguments))
    except InvalidArgument as error:
        assert ": " in str(error)
    else:
        stored = parse_requirements(PlacementGroupTableData.FromString(parsed.encoded))
        assert (stored.options, stored.policy) == (parsed.options, parsed.policy)


@settings(seeded, max_examples=300)
@given(
    spoiled(VALID_FILE, anything).map(json.dumps).map(str.encode)
    | made_of("bundles:", "- ", "\n", " ", "&a", "*a", "!!", "<<:", "[", "{", "?", "---", "1").map(
        lambda text: text.encode(errors="surrogatepass")
    )
    | st.binary(max_size=20)
)
def test_a_spec_file_is_refused_or_gives_a_valid_group(tmp_path, content):
    (path := tmp_path / "spec.yaml").write_bytes(content)
    with suppress(InvalidArgument):
        for arguments, _ in read_specs(path):
            assert build_spec(arguments).scheduling_strategy[0].bundles


@settings(seeded, max_examples=200)
@given(made_of("http://", "[", "]", ":", "::1", "a", ".", "7420", "٣", "-", "_"))
def test_an_address_or_token_is_refused_or_means_the_same_when_written_back(text):
    with suppress(InvalidArgument):
        address = Address.parse(text)
        assert Address.parse(str(address)) == address
    with suppress(InvalidArgument):
        token = Token.parse(text)
        assert Token.parse(token.reveal()) == token


# A parser that is quadratic in these would outlast the test's timeout.
@pytest.mark.parametrize("unit", ["a", "a-", " ", ",", "in(", "!", "a,", "9"])
def test_a_huge_word_is_refused_wherever_it_stands(unit, tmp_path):
    huge = unit * (100_000 // len(unit))
    for selector in ({huge: "a"}, {"a": f"{huge}?"}, {"a": f"in({huge}?)"}, {"a": f"in{huge}?"}):
        with pytest.raises(InvalidArgument):
            parse_selector(selector, "here")
    for bundle in ({huge: 1}, {huge: "x"}, {"CPU": huge}):
        with pytest.raises(InvalidArgument) as refusal:
            build_spec({"bundles": [bundle]})
        assert len(str(refusal.value)) < 1000
    amount = {"bundles": [{"resources": {"memory": f"1{huge}?"}}]}
    for spec in (amount, VALID_FILE | {"grace_period": f"1{huge}?"}, {huge: 1}):
        (path := tmp_path / "spec.json").write_text(json.dumps(spec))
        with pytest.raises(InvalidArgument):
            list(read_specs(path))


def test_a_file_that_nests_or_repeats_without_bound_is_refused(tmp_path):
    repeats = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 12)]
    for content in (
        "[" * 5000,
        "bundles: &a [*a]",
        "\n".join(["a0: &a0 x", *repeats, "bundles: *a11"]),
    ):
        (path := tmp_path / "spec.yaml").write_text(content)
        with pytest.raises(InvalidArgument):
            list(read_specs(path))
