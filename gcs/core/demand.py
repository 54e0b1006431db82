"""What the waiting groups need, in the form that autoscalers read."""

from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from weakref import WeakKeyDictionary

from gcs.core.group import Group, Placement
from gcs.core.ledger import Ledger
from gcs.core.placement import repair_constraints
from gcs.core.wants import Fixed, Kind, drained_nodes
from gcs_common.model.requirements import Requirements
from gcs_protos.v1.demand_pb2 import GangResourceRequest, MissingBundles


class Demand:
    """Encodes requests from parts, so that a poll repeats only what has changed since the last."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._options: WeakKeyDictionary[Requirements, bytes] = WeakKeyDictionary()

    def encode(self, groups: Iterable[Group], now: float) -> list[bytes]:
        """A serialized `GangResourceRequest` for each group."""
        requests = []
        for group in groups:
            request, options, since = group.demand = group.demand or self._encode_lasting(group)
            requests.append(request + _encode_status(now - since, group.infeasible) + options)
        return requests

    def _encode_lasting(self, group: Group) -> tuple[bytes, bytes, float]:
        want, placement, requirements = group.want, group.placement, group.requirements
        assert want
        request = GangResourceRequest(placement_group_id=group.id, name=group.name)
        allowed, since = want.allowed, group.waiting_since
        if placement:
            request.active_option_index = placement.option_index
            for index, slot in enumerate(placement.slots):
                if slot:
                    request.held.add(bundle_index=index, node_id=slot.node_id, devices=slot.devices)
        if placement and want.fixed:
            request.kind, request.may_move = GangResourceRequest.REPAIR, bool(want.allowed)
            allowed = tuple(sorted({placement.option_index, *allowed}))
            request.missing.CopyFrom(self._missing(placement, want.fixed))
        if placement and want.kind is Kind.UPGRADE:
            request.kind, since = GangResourceRequest.UPGRADE, placement.time
        elif want.kind is Kind.DRAIN:
            drained = drained_nodes(self._ledger, group)
            since = min((node.record.drain_time for node in drained), default=since)
        if (options := self._options.get(requirements)) is None:
            listed = GangResourceRequest(options=[o.to_proto() for o in requirements.options])
            options = self._options[requirements] = listed.SerializeToString()
        usual = _encode_usual(group.policy.priority, allowed, group.namespace, want.claimed)
        return usual + request.SerializeToString(), options, since

    def _missing(self, placement: Placement, fixed: Fixed) -> MissingBundles:
        cluster, option = self._ledger.cluster, placement.option
        kept = [slot if slot and slot.node_id in cluster else None for slot in fixed]
        indexes = [index for index, slot in enumerate(kept) if slot is None]
        return MissingBundles(
            option=replace(option, bundles=tuple(option.bundles[i] for i in indexes)).to_proto(),
            bundle_indexes=indexes,
            constraints=repair_constraints(cluster, option, kept),
        )


@lru_cache(maxsize=256)
def _encode_usual(priority: int, allowed: tuple[int, ...], namespace: str, claimed: bool) -> bytes:
    """What many groups have in common. A later part may override the kind."""
    return GangResourceRequest(
        kind=GangResourceRequest.NEW,
        priority=priority,
        allowed_options=allowed,
        namespace=namespace,
        claimed=claimed,
    ).SerializeToString()


@lru_cache(maxsize=16)
def _encode_status(waited: float, infeasible: bool) -> bytes:
    status = GangResourceRequest(waiting_seconds=max(waited, 0), infeasible=infeasible)
    return status.SerializeToString()
