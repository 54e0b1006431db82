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
from gcs_common.model.ray_names import substituted_name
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
        self._substituted: dict[str, str] = {}
        """For each group of another driver's, the name that it asks to stand in for, if any."""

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
        return self._status().autoscaling_state

    def substitutes(self, survey: Mapping[str, Usage], pending: bool) -> dict[PlacementGroup, str]:
        """Others' groups that ask to hold a placement, each with the name of the native group.

        Those that Ray has yet to grant cost a further call, and are found only with `pending`.
        """
        ids = {native_id for usage in survey.values() for native_id in usage.reserved}
        if pending:
            gangs = self._status().cluster_resource_state.pending_gang_resource_requests
            ids.update(gang.details.split(":")[0] for gang in gangs)
        known = self._substituted
        self._substituted = {
            id_: known[id_] if id_ in known else self._substituted_name(self._record(id_))
            for id_ in ids
            if not self.owns(id_)
        }
        return {_handle(id_): name for id_, name in self._substituted.items() if name}

    def is_removed(self, group: PlacementGroup) -> bool:
        """Whether a group has gone for good."""
        record = self._record(group.id.hex())
        return bool(record.state == record.REMOVED)

    def take_over(self, group: PlacementGroup) -> None:
        """Count another driver's group as one of this namespace's."""
        self._own_until[group.id.hex()] = math.inf

    def recall_term(self) -> int:
        """The daemon's term that an earlier driver saved in the namespace, or 0."""
        return int(global_worker.gcs_client.internal_kv_get(_TERM, self._namespace.encode()) or 0)

    def save_term(self, term: int) -> None:
        """Keep a term for as long as Ray keeps the groups."""
        global_worker.gcs_client.internal_kv_put(
            _TERM, b"%d" % term, True, self._namespace.encode()
        )

    def adopt(self) -> dict[str, Adopted]:
        """The groups in the namespace or their substitutes, by name or else id.

        Their driver may still be alive.
        """
        table = state._connect_and_get_accessor().get_placement_group_table()
        records = [gcs_pb2.PlacementGroupTableData.FromString(encoded) for encoded in table]
        adopted: dict[str, Adopted] = {}
        for record in sorted(records, key=lambda record: record.ray_namespace != self._namespace):
            ours = record.ray_namespace == self._namespace
            name = record.name if ours else self._substituted_name(record)
            if record.state != record.REMOVED and (ours or (name and name not in adopted)):
                self.take_over(group := _handle(record.placement_group_id.hex()))
                node_ids = {b.node_id.hex() for b in record.bundles if name and b.node_id}
                granted = record.state == record.CREATED
                adopted[name or group.id.hex()] = Adopted(group, granted, node_ids)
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
        self.take_over(group)
        return group

    def remove(self, group: PlacementGroup) -> None:
        """Remove a group, which ends its tasks and actors."""
        ray.util.remove_placement_group(group)
        self._own_until[group.id.hex()] = time.monotonic() + _REMEMBERED_SECONDS

    def owns(self, native_id: str) -> bool:
        """Whether a group is, or lately was, one of this namespace's."""
        return native_id in self._own_until

    def _status(self) -> autoscaler_pb2.GetClusterStatusReply:
        reply = global_worker.gcs_client.get_cluster_status(timeout_s=_STATUS_TIMEOUT)
        return autoscaler_pb2.GetClusterStatusReply.FromString(reply)

    def _record(self, native_id: str) -> Any:
        encoded = state._connect_and_get_accessor().get_placement_group_info(_handle(native_id).id)
        if encoded is None:
            return gcs_pb2.PlacementGroupTableData(state=gcs_pb2.PlacementGroupTableData.REMOVED)
        return gcs_pb2.PlacementGroupTableData.FromString(encoded)

    def _substituted_name(self, record: Any) -> str:
        if record.state == record.REMOVED or not record.bundles:
            return ""
        return substituted_name(record.bundles[0].label_selector, self._namespace)


def _handle(native_id: str) -> PlacementGroup:
    return PlacementGroup(ray.PlacementGroupID.from_hex(native_id))


def _exact(amount: float) -> float:
    """An amount that loses no unit when Ray truncates it, as 0.0003 itself would."""
    units = amount * UNIT
    return math.nextafter(amount, math.inf) if units < round(units) else amount
