"""Shows the daemon's waiting groups to a Ray cluster's autoscaler, as pending native groups."""

import threading
import time
from collections.abc import Collection
from typing import NamedTuple, TypeVar

from google.protobuf.message import Message
from ray.util.placement_group import PlacementGroup

from gcs.ray.native import Native
from gcs.ray.rotation import Rotation, ShownGang
from gcs_client import Api
from gcs_common.model.demand import PresentNodes
from gcs_common.model.labels import POOL
from gcs_common.model.quantities import to_amounts
from gcs_common.model.requirements import OptionSpec, parse_option
from gcs_protos.v1 import autoscaler_service_pb2 as pb
from gcs_protos.v1 import group_service_pb2 as group_pb
from gcs_protos.v1.autoscaler_report_pb2 import AutoscalerReport
from gcs_protos.v1.explanation_pb2 import Explanation
from gcs_protos.v1.node_pb2 import Node
from gcs_protos.v1.spec_pb2 import Strategy

R = TypeVar("R", bound=Message)

CALL_TIMEOUT = 2.0
_GROUPS_READ = 1000
_GROUPS_SHOWN = 100
_REST = 2.5
"""Long enough for Ray to try a pin twice more."""


class _Placeholder(NamedTuple):
    terms: object
    group: PlacementGroup


class RayDemand:
    """Ray may grant such a group like any other, so each gives way to the pins."""

    def __init__(self, native: Native, api: Api, pool: str, patience: float) -> None:
        self._native, self._api, self._pool = native, api, pool
        self._rotation = Rotation(patience, _GROUPS_SHOWN)
        self._placeholders: dict[str, _Placeholder] = {}
        self._resting: dict[str, float] = {}
        self._lock = threading.Lock()

    def withdraw(self, group_id: str) -> None:
        """Stop showing a group. Any thread may call this."""
        with self._lock:
            if placeholder := self._placeholders.pop(group_id, None):
                self._native.remove(placeholder.group)

    def give_way(self, granted: Collection[str], stuck: bool) -> None:
        """Withdraw for a while the native groups that were granted.

        If a pin is `stuck` meanwhile, withdraw all, or the next would take what it waits for.
        """
        placeholders, now = self._placeholders.copy(), time.monotonic()
        self._resting = {id_: until for id_, until in self._resting.items() if until > now}
        in_the_way = [
            id_
            for id_, placeholder in placeholders.items()
            if placeholder.group.id.hex() in granted
        ]
        for group_id in placeholders if in_the_way and stuck else in_the_way:
            self.withdraw(group_id)
            self._resting[group_id] = now + _REST

    def refresh(self, pinned: Collection[str], node_ids: Collection[str]) -> None:
        """Hear Ray's autoscaler, show what waits now, and tell the daemon how that is going."""
        request = pb.GetPendingGangResourceRequestsRequest(page_size=_GROUPS_READ)
        gangs = self._call(request, pb.GetPendingGangResourceRequestsResponse).requests
        if not gangs and not self._rotation.shown:
            return
        now, heard = time.monotonic(), self._hear()
        # A group on Ray is never repaired, so a repair is for another pool.
        self._rotation.update((gang for gang in gangs if not gang.HasField("missing")), now)
        shown = self._rotation.shown
        for group_id, placeholder in self._placeholders.copy().items():
            if group_id not in shown or _terms(shown[group_id]) != placeholder.terms:
                self.withdraw(group_id)
        # A placeholder stays while its nodes come, so every node that is here already is old.
        present = PresentNodes((Node(node_id=id_, alive=True) for id_ in node_ids), time.time())
        for group_id, entry in shown.items():
            just_placed = group_id in pinned and not entry.gang.held
            if not (just_placed or group_id in self._placeholders or group_id in self._resting):
                self._show(group_id, entry, present, now)
        if heard:
            options = self._rotation.reports(self._explain)
            report = AutoscalerReport(name=f"ray-bridge.{self._pool}", options=options)
            self._api.report_autoscaler(report, None if shown else 0).result(CALL_TIMEOUT)

    def _hear(self) -> bool:
        """Returns whether the cluster has an autoscaler that reports."""
        state = self._native.autoscaling_state()
        refused = {gang.details.split(":")[0] for gang in state.infeasible_gang_resource_requests}
        infeasible = {
            id_ for id_, s in self._placeholders.copy().items() if s.group.id.hex() in refused
        }
        self._rotation.hear(infeasible, bool(state.pending_instances), time.monotonic())
        return state.ByteSize() > 0

    def _show(self, group_id: str, entry: ShownGang, present: PresentNodes, now: float) -> None:
        option = present.narrow(parse_option(entry.gang.options[entry.index]), entry.gang)
        try:
            group = self._create(option)
        except ValueError as error:
            entry.failures[entry.index] = now, f"Ray cannot be asked for it: {error!s:.50}"
        else:
            self._placeholders[group_id] = _Placeholder(_terms(entry), group)

    def _create(self, option: OptionSpec) -> PlacementGroup:
        terms = {term for bundle in option.bundles for term in bundle.selector}
        if not all(term.matches({POOL: self._pool}) for term in terms if term.key == POOL):
            raise ValueError("it is for another pool")
        return self._native.create(
            [to_amounts(bundle.resources) for bundle in option.bundles],
            [{t.key: t.expression for t in b.selector if t.key != POOL} for b in option.bundles],
            Strategy.Name(option.strategy),
        )

    def _explain(self, group_id: str) -> Explanation:
        request = group_pb.ExplainPlacementGroupRequest(name_or_id=group_id)
        return self._call(request, group_pb.ExplainPlacementGroupResponse).explanation

    def _call(self, request: Message, response_type: type[R]) -> R:
        return self._api.call(request, response_type).result(CALL_TIMEOUT)


def _terms(entry: ShownGang) -> object:
    """All that a group's placeholder depends on."""
    return entry.index, entry.gang.new_nodes_only, entry.gang.barred_models[:]
