"""Every public operation, as each interface spells it, in an order that undoes its own effects."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from google.protobuf.message import Message

from gcs_common.model.specs import build_spec
from gcs_protos.v1 import autoscaler_service_pb2 as demand_pb
from gcs_protos.v1 import event_service_pb2 as event_pb
from gcs_protos.v1 import group_service_pb2 as pb
from gcs_protos.v1 import node_service_pb2 as node_pb
from gcs_protos.v1 import quota_service_pb2 as quota_pb
from gcs_protos.v1 import run_service_pb2 as job_pb
from gcs_protos.v1 import token_service_pb2 as token_pb

GANG: dict[str, Any] = {
    "bundles": [{"GPU": 8}] * 4,
    "fallback_options": [{"bundles": [{"GPU": 4}] * 4}],
    "time_limit": 3600,
}
"""It has to wait, or with a priority to evict."""
GANG_FLAGS = "--bundle 4xGPU=8 --fallback 4xGPU=4 --time-limit 1h"


@dataclass
class Subject:
    """What one call is about. `id` and `handle` are filled in once its group or job exists."""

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
    """`python` serves both the sync and the asyncio client. `lists` means work grows with size.

    `fetch` gets a handle to what the operation has made, for those that follow.
    """

    request: Callable[[Subject], Message]
    python: Callable[[Any, Subject], Any]
    command: str
    lists: bool = False
    fetch: Callable[[Any, Subject], Any] | None = None


def get_group(client: Any, subject: Subject) -> Any:
    return client.get_placement_group(subject.name)


def get_job(client: Any, subject: Subject) -> Any:
    return client.get_job(subject.name)


EXPLAIN = Operation(
    lambda s: pb.ExplainPlacementGroupRequest(name_or_id=s.id),
    lambda _, s: s.handle.explain(),
    "explain {0.name}",
)
REMOVE = Operation(
    lambda s: pb.RemovePlacementGroupsRequest(placement_group_ids=[s.id]),
    lambda client, s: client.remove_placement_group(s.id),
    "remove {0.name}",
)
CANCEL = Operation(
    lambda s: job_pb.CancelJobRequest(job_id=s.id), lambda _, s: s.handle.cancel(), "cancel {0.id}"
)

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
        fetch=get_group,
    ),
    "wait": Operation(
        lambda s: pb.WaitPlacementGroupRequest(name_or_id=s.id),
        lambda _, s: s.handle.wait(),
        "wait {0.name}",
    ),
    "get": Operation(
        lambda s: pb.GetPlacementGroupRequest(name_or_id=s.name), get_group, "describe {0.name}"
    ),
    "history": Operation(
        lambda s: pb.GetPlacementGroupRequest(name_or_id=s.id),
        lambda _, s: s.handle.history(),
        "history {0.name}",
    ),
    "explain": EXPLAIN,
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
    "remove": REMOVE,
    "plan a wait": Operation(
        lambda _: pb.PlanRequest(group=build_spec(GANG)),
        lambda client, _: client.plan(**GANG),
        f"plan {GANG_FLAGS}",
    ),
    "plan an eviction": Operation(
        lambda _: pb.PlanRequest(group=build_spec(GANG | {"priority": 9})),
        lambda client, _: client.plan(**GANG, priority=9),
        f"plan {GANG_FLAGS} --priority 9",
    ),
    "create a gang that waits": Operation(
        lambda s: pb.CreatePlacementGroupsRequest(groups=[build_spec(s.spec | GANG)]),
        lambda client, s: client.placement_group(**s.spec | GANG),
        f"create --name {{0.name}} {GANG_FLAGS}",
        fetch=get_group,
    ),
    "explain a wait": EXPLAIN,
    "remove a gang that waits": REMOVE,
    "submit a job": Operation(
        lambda s: job_pb.SubmitJobRequest(
            name=s.name, spec={"command": ["true"]}, group=build_spec(GANG)
        ),
        lambda client, s: client.submit(["true"], name=s.name, **GANG),
        f"run --detach --name {{0.name}} {GANG_FLAGS} -- true",
        fetch=get_job,
    ),
    "get a job": Operation(
        lambda s: job_pb.GetJobRequest(name_or_id=s.name), get_job, "jobs {0.name}"
    ),
    "list jobs": Operation(
        lambda _: job_pb.ListJobsRequest(states=["PENDING"]),
        lambda client, _: client.jobs(state="PENDING"),
        "jobs --state pending",
    ),
    "cancel a job": CANCEL,
    "rerun a job": Operation(
        lambda s: job_pb.RerunJobRequest(name_or_id=s.id),
        lambda _, s: s.handle.rerun(),
        "rerun {0.id}",
        fetch=get_job,
    ),
    "cancel a rerun": CANCEL,
    "set a quota": Operation(
        lambda s: quota_pb.UpdateQuotaRequest(quota={"namespace": s.name, "guarantee": {"GPU": 1}}),
        lambda client, s: client.set_quota(s.name, guarantee={"GPU": 1}),
        "quota set {0.name} --guarantee GPU=1",
    ),
    "list quotas": Operation(
        lambda _: quota_pb.ListTeamsRequest(), lambda client, _: client.quotas(), "quota list"
    ),
    "remove a quota": Operation(
        lambda s: quota_pb.SetQuotasRequest(remove=[s.name]),
        lambda client, s: client.remove_quota(s.name),
        "quota remove {0.name}",
    ),
    "usage": Operation(
        lambda _: quota_pb.ListUsageRequest(by=["namespace", "model"]),
        lambda client, _: client.usage(by=["namespace", "model"]),
        "usage --by namespace,model",
    ),
    "events of a group": Operation(
        lambda s: event_pb.ListEventsRequest(group=s.name),
        lambda client, s: client.events(group=s.name),
        "events --group {0.name}",
        lists=True,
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
    "cordon": Operation(
        lambda s: node_pb.CordonNodeRequest(node_id=s.spare_node),
        lambda client, s: client.cordon_node(s.spare_node),
        "cordon {0.spare_node}",
    ),
    "uncordon": Operation(
        lambda s: node_pb.UncordonNodeRequest(node_id=s.spare_node),
        lambda client, s: client.uncordon_node(s.spare_node),
        "uncordon {0.spare_node}",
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
