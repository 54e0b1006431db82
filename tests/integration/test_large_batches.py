"""A batch that the daemon takes in slices still commits whole, and once."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from gcs_client import AlreadyExists, InvalidArgument
from gcs_protos.v1 import group_service_pb2 as pb
from tests.integration.raw import Caller, group_spec
from tests.waiting import eventually

SIZE = 5000
GROUPS = [group_spec(f"g{n}") for n in range(SIZE)]


@pytest.fixture
def plain(gcs_cluster):
    with Caller(gcs_cluster.address, gcs_cluster.token) as caller:
        yield caller


def test_the_first_listing_that_has_any_of_it_has_all_also_after_a_crash(gcs_cluster, client):
    gcs_cluster.add_node({"CPU": SIZE}, simulated=True)
    creation = client.api.create_groups(GROUPS)
    assert len(eventually(lambda: client.api.list_groups().result())) == SIZE
    gcs_cluster.kill_daemon()
    gcs_cluster.start_daemon()
    ids = [record.placement_group_id for record in creation.result(60)]
    listed = client.list_placement_groups()
    assert [group.id for group in listed] == ids
    assert listed[-1].wait(60)


def test_retries_beside_the_first_call_get_the_same_groups(plain, client):
    request = pb.CreatePlacementGroupsRequest(request_id="once", groups=[group_spec()] * SIZE)
    with ThreadPoolExecutor() as pool:
        secrets = {tuple(response.secrets) for response in pool.map(plain.call, [request] * 3)}
    assert [len(each) for each in secrets] == [SIZE]
    assert len(client.api.list_groups().result()) == SIZE


@pytest.mark.parametrize(
    ("last", "error", "cause"),
    [
        (group_spec(bundles=[]), InvalidArgument, rf"groups\[{SIZE}\]"),
        (group_spec("g0"), AlreadyExists, "'g0' is taken"),
    ],
)
def test_a_mistake_in_its_last_group_refuses_all_of_it(plain, client, last, error, cause):
    with pytest.raises(error, match=cause):
        plain.call(pb.CreatePlacementGroupsRequest(groups=[*GROUPS, last]))
    assert client.list_placement_groups() == []
