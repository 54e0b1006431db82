"""A bridged Ray cluster. Ray is imported late, since it reads its settings on import."""

from contextlib import closing

import pytest

from benchmarks.ray_cluster import add_ray_node, ray_cluster
from gcs.testing import LocalCluster
from tests.ray.bridged import LIGHT, Bridged, native_groups
from tests.waiting import eventually


@pytest.fixture(scope="module")
def nodes():
    with ray_cluster([{"slot": 2}], **LIGHT) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def ray(nodes):
    import ray

    return ray


@pytest.fixture(scope="module")
def shared(nodes):
    with (
        LocalCluster(node_timeout=3, node_backoff=0.5) as cluster,
        closing(Bridged(cluster, nodes.address)) as bridged,
    ):
        yield bridged


@pytest.fixture
def site(shared, nodes):
    """The bridged cluster with only its head. Each test must leave Ray's table clean."""
    yield shared
    shared.client.remove_placement_groups(shared.client.list_placement_groups())
    eventually(lambda: not native_groups())
    for node in list(nodes.worker_nodes):
        nodes.remove_node(node, allow_graceful=False)
    eventually(lambda: sum(node.alive for node in shared.client.nodes()) == 1)


@pytest.fixture
def add(site, nodes):
    def add(labels=None, **resources):
        node = add_ray_node(nodes, resources, labels)
        site.node(node.node_id)
        return node

    return add
