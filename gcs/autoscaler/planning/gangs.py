"""The waiting groups, each with its candidates in the order in which the daemon tries them."""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from gcs.core.placement import Candidate, Slot
from gcs_common.model.demand import PresentNodes
from gcs_common.model.requirements import Bundle, OptionSpec, parse_option
from gcs_protos.v1.autoscaler_service_pb2 import PollClusterResponse
from gcs_protos.v1.demand_pb2 import GangResourceRequest
from gcs_protos.v1.group_pb2 import PlannedBundle
from gcs_protos.v1.spec_pb2 import SchedulingOption


class PendingGang(NamedTuple):
    """A group that more nodes could help."""

    id: str
    candidates: list[Candidate]
    held: list[tuple[Bundle, Slot]]
    """What it would give up for an option placed anew."""
    reserved: list[tuple[Bundle, Slot]]
    """What the daemon keeps for it, as that comes free."""
    new_nodes_only: bool


def read_gangs(view: PollClusterResponse) -> list[PendingGang]:
    """The gangs of a view, in queue order."""
    present = PresentNodes(view.nodes, view.time)
    gangs = (_read(request, present) for request in view.requests if not request.claimed)
    return [gang for gang in gangs if gang.candidates]


def _read(request: GangResourceRequest, present: PresentNodes) -> PendingGang:
    def option(index: int) -> OptionSpec:
        return _parse(request.options[index].SerializeToString(deterministic=True))

    repair = request.kind == GangResourceRequest.REPAIR
    allowed = request.allowed_options if request.may_move or not repair else ()
    candidates = [Candidate(index, present.narrow(option(index), request)) for index in allowed]
    reserved = []
    if request.HasField("reservation"):
        bundles = option(request.reservation.option_index).bundles
        reserved = [(bundles[i], slot) for i, slot in _slots(request.reservation.bundles).items()]
    held = []
    if request.held:
        active, slots = option(index := request.active_option_index), _slots(request.held)
        held = [(active.bundles[i], slot) for i, slot in slots.items()]
        if repair and index in request.allowed_options:
            lost = set(request.missing.bundle_indexes)
            fixed = tuple(None if i in lost else slots[i] for i in range(len(active.bundles)))
            candidates.insert(0, Candidate(index, present.narrow(active, request, [*lost]), fixed))
    group_id = request.placement_group_id
    return PendingGang(group_id, candidates, held, reserved, request.new_nodes_only)


def _slots(bundles: Iterable[PlannedBundle]) -> dict[int, Slot]:
    return {bundle.bundle_index: Slot(bundle.node_id, tuple(bundle.devices)) for bundle in bundles}


@lru_cache(maxsize=4096)
def _parse(encoded: bytes) -> OptionSpec:
    given = SchedulingOption.FromString(encoded)
    given.ClearField("fallback_after")
    return parse_option(given)
