"""Every public operation, as each interface spells it, in an order that undoes its own effects."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from google.protobuf.message import Message

from gcs_common.model.specs import build_spec
from gcs_protos.v1 import autoscaler_service_pb2 as demand_pb
from gcs_protos.v1 import group_service_pb2 as pb
from gcs_protos.v1 import node_service_pb2 as node_pb
from gcs_protos.v1 import token_service_pb2 as token_pb


@dataclass
class Subject:
    """What one call is about. `id` and `handle` are filled in once the group exists."""

    name: str
    cpus: float
    spare_node: str
    id: str = ""
    handle: Any = None

    @property
    def spec(self) -> dict[str, Any]:
        return {
            "bundles": [{"CPU": self.cpus}] * 2,
            "fallback_options": [{"bundles": [{"CPU": self.cpus}]}],
            "name": self.name,
            "lifetime": "detached",
        }

    @property
    def flags(self) -> str:
        return f"--name {self.name} --bundle 2xCPU={self.cpus} --fallback CPU={self.cpus}"


class Operation(NamedTuple):
    """`python` serves both the sync and the asyncio client. `lists` means work grows with size."""

    request: Callable[[Subject], Message]
    python: Callable[[Any, Subject], Any]
    command: str
    lists: bool = False


OPERATIONS = {
    "plan": Operation(
        lambda s: pb.PlanRequest(group=build_spec(s.spec)),
        lambda client, s: client.plan(**s.spec),
        "plan {0.flags}",
    ),
    "create": Operation(
        lambda s: pb.CreatePlacementGroupsRequest(groups=[build_spec(s.spec)]),
        lambda client, s: client.placement_group(**s.spec),
        "create {0.flags}",
    ),
    "wait": Operation(
        lambda s: pb.WaitPlacementGroupRequest(name_or_id=s.id),
        lambda _, s: s.handle.wait(),
        "wait {0.name}",
    ),
    "get": Operation(
        lambda s: pb.GetPlacementGroupRequest(name_or_id=s.name),
        lambda client, s: client.get_placement_group(s.name),
        "describe {0.name}",
    ),
    "history": Operation(
        lambda s: pb.GetPlacementGroupRequest(name_or_id=s.id),
        lambda _, s: s.handle.history(),
        "history {0.name}",
    ),
    "explain": Operation(
        lambda s: pb.ExplainPlacementGroupRequest(name_or_id=s.id),
        lambda _, s: s.handle.explain(),
        "explain {0.name}",
    ),
    "pause": Operation(
        lambda s: pb.PausePlacementGroupRequest(placement_group_id=s.id),
        lambda _, s: s.handle.pause(),
        "pause {0.name}",
    ),
    "resume": Operation(
        lambda s: pb.ResumePlacementGroupRequest(placement_group_id=s.id),
        lambda _, s: s.handle.resume(),
        "resume {0.name}",
    ),
    "remove": Operation(
        lambda s: pb.RemovePlacementGroupsRequest(placement_group_ids=[s.id]),
        lambda client, s: client.remove_placement_group(s.id),
        "remove {0.name}",
    ),
    "list groups": Operation(
        lambda _: pb.ListPlacementGroupsRequest(),
        lambda client, _: client.list_placement_groups(),
        "list",
        lists=True,
    ),
    "list nodes": Operation(
        lambda _: node_pb.ListNodesRequest(), lambda client, _: client.nodes(), "nodes", lists=True
    ),
    "list demand": Operation(
        lambda _: demand_pb.GetPendingGangResourceRequestsRequest(),
        lambda client, _: client.pending_resource_requests(),
        "demand",
        lists=True,
    ),
    "drain": Operation(
        lambda s: node_pb.DrainNodeRequest(node_id=s.spare_node),
        lambda client, s: client.drain_node(s.spare_node),
        "drain {0.spare_node}",
    ),
    "undrain": Operation(
        lambda s: node_pb.UndrainNodeRequest(node_id=s.spare_node),
        lambda client, s: client.undrain_node(s.spare_node),
        "undrain {0.spare_node}",
    ),
    "create token": Operation(
        lambda s: token_pb.CreateTokenRequest(name=s.name, role="READ_ONLY"),
        lambda client, s: client.create_token(s.name, "read-only"),
        "token create {0.name} --role read-only",
    ),
    "list tokens": Operation(
        lambda _: token_pb.ListTokensRequest(), lambda client, _: client.list_tokens(), "token list"
    ),
    "revoke token": Operation(
        lambda s: token_pb.RevokeTokenRequest(name=s.name),
        lambda client, s: client.revoke_token(s.name),
        "token revoke {0.name}",
    ),
}
