"""Every invalid request is refused by name, through Python and plain gRPC, and changes nothing."""

import math
import pickle
import re

import grpc
import pytest

from gcs_client import GcsError, InvalidArgument, Node
from gcs_protos.v1 import group_service_pb2 as pb
from gcs_protos.v1.spec_pb2 import PlacementGroupSpec

GOOD = {"CPU": 1}

# A bundle's resources and selector, and the cause for which they are refused.
BAD_BUNDLES = [
    ({"CPU": -1}, {}, "CPU is -1, must be positive"),
    ({"cpu": math.nan}, {}, "CPU is nan, must be finite"),
    ({"CPU": math.inf}, {}, "CPU is inf, must be finite"),
    ({"CPU": 0.00001}, {}, "CPU is 1e-05, which rounds to zero"),
    ({"memory": 0.4}, {}, "memory is 0.4, which rounds to zero"),
    ({"memory": 1e18}, {}, "memory is 1e+18, the limit is"),
    ({"GPU": 1.5}, {}, "GPU is 1.5, but an amount above 1 must be whole"),
    ({}, {}, "asks for no resources"),
    ({"CPU": 0}, {}, "asks for no resources"),
    ({"CPU": 1, "cpu": 1}, {}, "CPU is given twice"),
    ({"": 1}, {}, "is empty"),
    ({"x" * 257: 1}, {}, "has 257 bytes, the limit is 256"),
    ({"a\nb": 1}, {}, "not printable"),
    ({f"r{n}": 1 for n in range(65)}, {}, "has 65 resources, the limit is 64"),
    (GOOD, {f"k{n}": "v" for n in range(65)}, "has 65 terms, the limit is 64"),
    (GOOD, {"zone": "in(a,b"}, "is none of v, !v, in(a,b), !in(a,b)"),
    (GOOD, {"zone": "!!a"}, "is none of"),
    (GOOD, {"zone": "in()"}, "the value '' must be"),
    (GOOD, {"zone": "in(a,,b)"}, "the value '' must be"),
    (GOOD, {"zone": ""}, "the value '' must be"),
    (GOOD, {"zone": "x" * 100_000}, "the limit is 256"),
    (GOOD, {"": "a"}, "the label key '' must be"),
    (GOOD, {"two words": "a"}, "the label key 'two words' must be"),
]


def option(*resources, **fields):
    return {"bundles": [{"resources": amounts} for amounts in resources], **fields}


def spec(*options, **fields):
    return {"scheduling_strategy": options or [option(GOOD)], **fields}


@pytest.fixture(scope="module")
def client(shared_cluster):
    client = shared_cluster.client()
    yield client
    assert client.api.list_groups(all_namespaces=True).result() == []


@pytest.fixture
def refusal(shared_cluster, client, stubs):
    """Sends a good group and then a bad one over plain gRPC, and returns the status message."""
    plain = stubs(shared_cluster)

    def send(bad, **fields):
        request = pb.CreatePlacementGroupsRequest(groups=[spec(), bad], **fields)
        with pytest.raises(grpc.RpcError) as caught:
            plain.groups.CreatePlacementGroups(request, metadata=plain.auth)
        assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
        assert client.list_placement_groups() == []
        return caught.value.details()

    return send


@pytest.mark.parametrize(
    ("resources", "selector", "cause"), BAD_BUNDLES, ids=[case[2] for case in BAD_BUNDLES]
)
def test_a_bad_bundle_in_the_third_option(client, refusal, resources, selector, cause):
    third = {"bundles": [resources], "bundle_label_selector": [selector]}
    with pytest.raises(InvalidArgument, match=re.escape(cause)) as caught:
        client.placement_group([GOOD], fallback_options=[{}, third])
    field = "bundle_label_selector" if selector else "bundles"
    assert str(caught.value).startswith(f"fallback_options[1].{field}[0]")

    third = {"bundles": [{"resources": resources, "label_selector": selector}]}
    message = refusal(spec(option(GOOD), {}, third))
    assert message.startswith("groups[1].scheduling_strategy[2].bundles[0]") and cause in message


@pytest.mark.parametrize(
    ("bad", "expected"),
    [
        ({}, "scheduling_strategy: needs at least one option"),
        (spec({}), "scheduling_strategy[0].bundles: needs at least one bundle"),
        (spec(option(GOOD, strategy=9)), "scheduling_strategy[0].strategy: is 9"),
        (spec(*[option(GOOD)] * 129), "scheduling_strategy: has 129 options"),
        (spec(option(*[GOOD] * 10_001)), "scheduling_strategy[0].bundles: has 10,001 bundles"),
        (spec(option(*[GOOD] * 10_000), *[{}] * 10), "scheduling_strategy: has 110,000 bundles"),
        (spec(option(GOOD, topology=[{"label": "a"}])), "scheduling_strategy[0].topology[0].str"),
        (spec(name="é" * 129), "name: has 258 bytes"),
        (spec(policy={"repair_timeout": -1}), "policy.repair_timeout: is -1"),
        (spec(policy={"grace_period": math.nan}), "policy.grace_period: is nan"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_group_over_grpc(refusal, bad, expected):
    assert refusal(bad).startswith(f"groups[1].{expected}")


def unlike_bundles(count, values, tag=""):
    """A group with `count * (1 + values)` resources and selector values."""
    terms = (",".join(f"{tag}{i}-{j}" for j in range(values)) for i in range(count))
    bundles = [{"resources": GOOD, "label_selector": {"rack": f"in({term})"}} for term in terms]
    return spec({"bundles": bundles})


def test_too_many_unlike_bundles_in_a_group_or_in_a_batch(client, refusal):
    expected = "or more resources and selector values in unlike bundles, the limit is 100,000"
    too_varied = unlike_bundles(101, 999)
    assert refusal(too_varied) == f"groups[1].scheduling_strategy: has 101,000 {expected}"
    halves = [PlacementGroupSpec(**unlike_bundles(51, 999, tag)) for tag in "ab"]
    with pytest.raises(InvalidArgument, match=f"^groups: has 102,000 {expected}"):
        client._session.create(halves).result()
    repeated = client._session.create(halves[:1] * 2).result()
    client.remove_placement_groups([view.id for view in repeated])


def test_bad_fields_of_the_request_itself(refusal):
    for field in ("namespace", "request_id", "lease_id"):
        assert refusal(spec(), **{field: "x" * 257}).startswith(f"{field}: has 257 bytes")
    assert "the limit is 16,777,216" in refusal(spec(name="x" * (17 << 20)))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"bundles": []}, "bundles: needs at least one bundle"),
        ({"bundles": GOOD}, "bundles: is {'CPU': 1}, must be a list"),
        ({"bundles": [{"CPU": "1"}]}, "bundles[0]: CPU: is '1', must be a number"),
        ({"bundles": [{"CPU": 10**400}]}, "bundles[0]: CPU: is too large"),
        ({"bundles": [GOOD] * 10_001}, "bundles: has 10,001 bundles"),
        ({"strategy": "TIGHT"}, "strategy: is 'TIGHT', must be one of PACK, SPREAD"),
        ({"lifetime": "forever"}, "lifetime: is 'forever'"),
        ({"name": "\ud800"}, "name: '\\ud800' is not valid Unicode"),
        ({"priority": 2**31}, "priority: is 2147483648, must be a 32-bit integer"),
        ({"repair_timeout": -1}, "repair_timeout: is -1"),
        ({"prioirty": 1}, "prioirty: is not a known argument; did you mean 'priority'?"),
        (
            {"fallback_strategy": []},
            "fallback_strategy: is not a known argument; did you mean 'fallback_options'?",
        ),
        ({"fallback_options": [{}] * 128}, "fallback_options: has 129 options in all"),
        ({"fallback_options": [{"bundles": []}]}, "fallback_options[0].bundles: needs at least"),
        ({"fallback_options": [{"bundle": []}]}, "fallback_options[0].bundle: is not a known"),
        (
            {"fallback_options": [{}, {"bundle_label_selector": [{}, {}]}]},
            "fallback_options[1].bundle_label_selector: has 2 entries for 1 bundles",
        ),
        (
            {"strategy": "PACK", "topology_strategy": {"ray.io/node-id": "PACK"}},
            "topology_strategy: 'ray.io/node-id' means the same as `strategy`",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_in_python(client, arguments, expected):
    arguments = {"bundles": [GOOD], **arguments}
    with pytest.raises(ValueError, match=f"^{re.escape(expected)}") as caught:
        client.placement_group(**arguments)
    assert isinstance(caught.value, GcsError) and not caught.value.retryable
    with pytest.raises(InvalidArgument, match=f"^{re.escape(f'specs[1].{expected}')}"):
        client.placement_groups([{"bundles": [GOOD]}, arguments])


@pytest.mark.parametrize(
    ("mistake", "expected"),
    [
        (lambda c: c.remove_placement_groups("0" * 24), "groups: is '0+', must be a list"),
        (lambda c: c.remove_placement_groups(None), "groups: is None, must be a list"),
        (lambda c: c.drain_node("a", "30s"), "deadline_seconds: is '30s', must be a number"),
        (lambda c: c.drain_node("a", only_if_idle="no"), "only_if_idle: is 'no', must be True"),
        (lambda c: c.drain_node(Node(node_id="a", alive=True)), "node_id: is .+, must be a string"),
        (pickle.dumps, "a client cannot be pickled"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_of_other_calls(client, mistake, expected):
    with pytest.raises(ValueError, match=f"^{expected}") as caught:
        mistake(client)
    assert isinstance(caught.value, GcsError)


def test_an_oversized_batch_and_a_name_in_place_of_an_id_are_refused(client):
    large = {"bundles": [GOOD], "option_metadata": {str(key): "x" * 4000 for key in range(60)}}
    with pytest.raises(InvalidArgument, match="the limit is 16,777,216"):
        client.placement_groups([large] * 80)
    with pytest.raises(InvalidArgument, match="'train' is not the id of a placement group"):
        client.remove_placement_group("train")
