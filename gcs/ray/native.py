"""Every call that the bridge makes to Ray. Those that are not public API are all here."""

import math
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import ray
from ray._private.state import state
from ray._private.worker import global_worker
from ray.core.generated import gcs_pb2
from ray.util.placement_group import PlacementGroup

from gcs_common.model.errors import Unavailable
from gcs_common.model.quantities import UNIT
from gcs_protos.ray import autoscaler_pb2

Amounts: TypeAlias = dict[str, float]

# Ray turns the resources of a bundle into further ones, for its index and for its whole group.
_RESERVED = re.compile(r"(?P<name>.+)_group_(?P<index>\d+_)?(?P<id>[0-9a-f]{36})")
_REMEMBERED_SECONDS = 30.0
_STATUS_TIMEOUT = 10
_TERM = b"term"


@dataclass
class Usage:
    """What a Ray node said last."""

    available: Amounts
    drain_deadline: float | None
    """In Unix seconds while Ray drains the node, and 0 if that has no deadline."""
    reserved: dict[str, Amounts] = field(default_factory=dict)
    """What each native group has here, by its id."""
    busy: set[str] = field(default_factory=set)
    """The native groups in which a task or actor runs here."""


class Adopted(NamedTuple):
    """A group that another driver made, and the nodes that hold it if it is detached."""

    group: PlacementGroup
    granted: bool
    node_ids: set[str]


class Native:
    """A driver of a Ray cluster, whose placement groups are in a namespace of their own."""

    def __init__(self, address: str, namespace: str) -> None:
        try:
            ray.init(address, namespace=namespace, log_to_driver=False, logging_level="ERROR")
        except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
            raise Unavailable(f"cannot join the Ray cluster at {address}: {error}") from None
        self._namespace = namespace
        # A node goes on reporting a group for a moment after it is removed.
        self._own_until: dict[str, float] = {}

    def close(self) -> None:
        """Leave. Ray removes the groups that are not detached."""
        ray.shutdown()

    def nodes(self) -> dict[str, dict[str, Any]]:
        """Ray's records of its live nodes, by id."""
        return {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}

    def survey(self) -> dict[str, Usage]:
        """The use of each live node."""
        now = time.monotonic()
        for native_id, until in self._own_until.copy().items():
            if until < now:
                del self._own_until[native_id]
        drains = {node_id: ms / 1000 for node_id, ms in state.get_draining_nodes().items()}
        available = state.available_resources_per_node()
        survey = {}
        for node_id, total in state.total_resources_per_node().items():
            usage = survey[node_id] = Usage(available.get(node_id, {}), drains.get(node_id))
            for name, amount in total.items():
                if (match := _RESERVED.fullmatch(name)) and not match["index"]:
                    usage.reserved.setdefault(match["id"], {})[match["name"]] = amount
                    if usage.available.get(name, 0) < amount:
                        usage.busy.add(match["id"])
        return survey

    def autoscaling_state(self) -> autoscaler_pb2.AutoscalingState:
        """What the cluster's autoscaler said last."""
        reply = global_worker.gcs_client.get_cluster_status(timeout_s=_STATUS_TIMEOUT)
        return autoscaler_pb2.GetClusterStatusReply.FromString(reply).autoscaling_state

    def recall_term(self) -> int:
        """The daemon's term that an earlier driver saved in the namespace, or 0."""
        return int(global_worker.gcs_client.internal_kv_get(_TERM, self._namespace.encode()) or 0)

    def save_term(self, term: int) -> None:
        """Keep a term for as long as Ray keeps the groups."""
        global_worker.gcs_client.internal_kv_put(
            _TERM, b"%d" % term, True, self._namespace.encode()
        )

    def adopt(self) -> dict[str, Adopted]:
        """The groups in the namespace, by name or else id. Their driver may still be alive."""
        table = state._connect_and_get_accessor().get_placement_group_table()
        adopted = {}
        for record in map(gcs_pb2.PlacementGroupTableData.FromString, table):
            if record.ray_namespace == self._namespace and record.state != record.REMOVED:
                group = PlacementGroup(ray.PlacementGroupID(record.placement_group_id))
                self._own_until[group.id.hex()] = math.inf
                node_ids = {b.node_id.hex() for b in record.bundles if record.name and b.node_id}
                granted = record.state == record.CREATED
                adopted[record.name or group.id.hex()] = Adopted(group, granted, node_ids)
        return adopted

    def create(
        self,
        bundles: Sequence[Mapping[str, float]],
        selectors: Sequence[Mapping[str, str]],
        strategy: str = "PACK",
        name: str = "",
    ) -> PlacementGroup:
        """Ask for a group. One with a name outlives this driver."""
        group: PlacementGroup = ray.util.placement_group(
            [{name: _exact(bundle[name]) for name in bundle} for bundle in bundles],
            strategy,
            name,
            lifetime="detached" if name else None,
            bundle_label_selector=[dict(selector) for selector in selectors],
        )
        self._own_until[group.id.hex()] = math.inf
        return group

    def remove(self, group: PlacementGroup) -> None:
        """Remove a group, which ends its tasks and actors."""
        ray.util.remove_placement_group(group)
        self._own_until[group.id.hex()] = time.monotonic() + _REMEMBERED_SECONDS

    def owns(self, native_id: str) -> bool:
        """Whether a group is, or lately was, one of this namespace's."""
        return native_id in self._own_until


def _exact(amount: float) -> float:
    """An amount that loses no unit when Ray truncates it, as 0.0003 itself would."""
    units = amount * UNIT
    return math.nextafter(amount, math.inf) if units < round(units) else amount
