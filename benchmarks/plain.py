"""The client's main calls, made as plain unary RPCs, as a Go program or `grpcurl` makes them."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import grpc

from gcs_common.transport.target import Target
from gcs_protos.v1 import group_service_pb2 as pb
from gcs_protos.v1.group_pb2 import PlacementGroupTableData
from gcs_protos.v1.group_service_pb2_grpc import PlacementGroupServiceStub


class PlainClient:
    def __init__(self, address: str, token: str) -> None:
        target = Target.discover(address, token)
        self.channel = target.open(target.addresses[0])
        self.groups = PlacementGroupServiceStub(self.channel)
        self.metadata = target.metadata

    def persist(self, method: Callable[..., Any], request: Any) -> Any:
        """Repeat a call for as long as the daemon has no room for it."""
        while True:
            try:
                return method(request, metadata=self.metadata)
            except grpc.RpcError as error:
                if error.code() != grpc.StatusCode.RESOURCE_EXHAUSTED:
                    raise
            time.sleep(0.1)

    def placement_group(self, bundles: list[dict[str, float]], strategy: str) -> "PlainGroup":
        option = {"bundles": [{"resources": bundle} for bundle in bundles], "strategy": strategy}
        request = pb.CreatePlacementGroupsRequest(groups=[{"scheduling_strategy": [option]}])
        response = self.groups.CreatePlacementGroups(request, metadata=self.metadata)
        return PlainGroup(self, response.groups[0].placement_group_id)

    def remove_placement_group(self, group: "PlainGroup") -> None:
        request = pb.RemovePlacementGroupsRequest(placement_group_ids=[group.id])
        self.groups.RemovePlacementGroups(request, metadata=self.metadata)


@dataclass
class PlainGroup:
    client: PlainClient
    id: str

    def wait(self, timeout: float) -> bool:
        request = pb.WaitPlacementGroupRequest(name_or_id=self.id)
        response = self.client.groups.WaitPlacementGroup(request, timeout, self.client.metadata)
        return response.group.state == PlacementGroupTableData.CREATED
