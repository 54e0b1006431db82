"""Listings that are under way together."""

from functools import partial

import pytest

from gcs.server.engine import pages
from gcs_common.model.errors import Expired, Overloaded
from gcs_protos.v1.node_service_pb2 import ListNodesRequest, ListNodesResponse


def test_a_crowd_of_listings_turns_newcomers_away_and_drops_only_the_abandoned(monkeypatch):
    listings = pages.Listings()

    def page(token="", snapshot=lambda: [b""] * 3):
        request = ListNodesRequest(page_size=1, page_token=token)
        encoded = listings.page(request, ListNodesResponse, None, snapshot, 1)
        return ListNodesResponse.FromString(encoded).next_page_token

    monkeypatch.setattr(pages.clock, "now", partial(float, 0))
    abandoned, *others = (page() for _ in range(1024))
    with pytest.raises(Overloaded):
        page(snapshot=partial(pytest.fail, "a refusal cost a snapshot"))

    monkeypatch.setattr(pages.clock, "now", partial(float, 6))
    others = [page(token) for token in others]
    assert page()
    with pytest.raises(Expired):
        page(abandoned)
    assert {page(token) for token in others} == {""}
