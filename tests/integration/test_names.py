"""Names as people of every script type them."""

import unicodedata

import grpc
import pytest

from gcs.cli.text import plain
from gcs_client import AlreadyExists, InvalidArgument
from gcs_common.model.limits import check_name
from gcs_protos.v1.group_service_pb2 import CreatePlacementGroupsRequest

COMPOSED = "r\xe9sum\xe9"
DECOMPOSED = unicodedata.normalize("NFD", COMPOSED)

WRITTEN = {
    "a scientist": "\U0001f469\u200d\U0001f52c",
    "a rainbow flag": "\U0001f3f3\ufe0f\u200d\U0001f308",
    "the flag of Wales": "\U0001f3f4\U000e0067\U000e0062\U000e0077\U000e006c\U000e0073\U000e007f",
    "an emoji of Unicode 16": "\U0001fae9",
    "Persian": "\u0645\u06cc\u200c\u0631\u0648\u0645",
    "Malayalam": "\u0d05\u0d35\u0d28\u0d4d\u200d",
}
HIDING = ["a\x1b[2J", "\xe9\n", "\xe9\x85", "\xe9\u202e", "\xe9\u2028", "a\u200db", "a\U000e0067"]


@pytest.mark.parametrize("name", WRITTEN.values(), ids=WRITTEN)
def test_what_people_write_is_a_name_and_is_shown_as_written(name):
    assert check_name(name, "name") == plain(name) == name


@pytest.mark.parametrize("name", HIDING, ids=ascii)
def test_what_a_terminal_would_act_on_or_hide_is_not(name):
    assert plain(name).isprintable()
    with pytest.raises(InvalidArgument, match="not printable"):
        check_name(name, "name")


def test_the_length_that_counts_is_that_of_the_normal_form():
    assert check_name("e\u0301" * 128, "name") == "\xe9" * 128
    with pytest.raises(InvalidArgument, match="has 258 bytes"):
        check_name("e\u0301" * 129, "name")


def test_both_spellings_of_an_accent_are_one_name(gcs_cluster, stubs):
    gcs_cluster.add_node({DECOMPOSED: 1}, simulated=True)
    one, other = (gcs_cluster.client(namespace=name) for name in (COMPOSED, DECOMPOSED))
    group = one.placement_group([{COMPOSED: 1}], name=DECOMPOSED)
    assert group.wait() and group.name == COMPOSED
    assert other.get_placement_group(COMPOSED) == other.get_placement_group(DECOMPOSED) == group
    with pytest.raises(AlreadyExists):
        other.placement_group([{"CPU": 1}], name=COMPOSED)

    raw = stubs(gcs_cluster)
    spec = {"name": DECOMPOSED, "scheduling_strategy": [{"bundles": [{"resources": {"CPU": 1}}]}]}
    request = CreatePlacementGroupsRequest(namespace=DECOMPOSED, groups=[spec])
    with pytest.raises(grpc.RpcError) as caught:
        raw.groups.CreatePlacementGroups(request, metadata=raw.auth)
    assert caught.value.code() == grpc.StatusCode.ALREADY_EXISTS

    one.create_token(COMPOSED, "node")
    one.revoke_token(DECOMPOSED)
    assert COMPOSED not in [token.name for token in one.list_tokens()]
