import shutil
import subprocess
from types import SimpleNamespace

import pytest

from gcs.testing import LocalCluster
from gcs_common.transport.target import Target
from gcs_protos.v1.autoscaler_service_pb2_grpc import AutoscalerServiceStub
from gcs_protos.v1.group_service_pb2_grpc import PlacementGroupServiceStub
from gcs_protos.v1.node_service_pb2_grpc import NodeServiceStub
from tests.integration.lan import ISOLATED
from tests.integration.working import (  # noqa: F401
    background,
    marks,
    node_relay,
    place,
    start,
    two_nodes,
)


@pytest.fixture
def client(gcs_cluster):
    return gcs_cluster.client()


@pytest.fixture(scope="module")
def shared_cluster():
    """One daemon for a module whose tests change nothing, or nothing that another reads."""
    with LocalCluster() as cluster:
        yield cluster


@pytest.fixture(scope="session")
def namespaces():
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        pytest.skip("needs util-linux and iproute2")
    if subprocess.run([*ISOLATED, "ip", "link", "add", "type", "veth"]).returncode:
        pytest.skip("this user may not make network namespaces")


@pytest.fixture
def stubs():
    """Makes plain gRPC stubs for a cluster, whose calls take `metadata=stubs.auth`."""
    channels = []

    def connect(cluster):
        target = Target.discover(cluster.address, cluster.token)
        channels.append(channel := target.open(target.addresses[0]))
        return SimpleNamespace(
            channel=channel,
            auth=(("authorization", f"Bearer {cluster.token}"),),
            groups=PlacementGroupServiceStub(channel),
            nodes=NodeServiceStub(channel),
            autoscaler=AutoscalerServiceStub(channel),
        )

    yield connect
    for channel in channels:
        channel.close()
