"""What the waiting groups need, in the form that autoscalers read."""

from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from weakref import WeakKeyDictionary

from gcs.core.placement import Slot, repair_constraints
from gcs.core.state.cluster import ClusterState
from gcs.core.state.group import PendingRequest, RequestKind
from gcs.core.state.placement import GroupPlacement
from gcs.core.state.records import reservation_of
from gcs.core.views.quota import Purchasable, Purchases
from gcs_common.model.requirements import Requirements
from gcs_protos.v1.demand_pb2 import GangResourceRequest, MissingBundles


class DemandView:
    """Encodes requests from parts, so that a poll repeats only what has changed since the last."""

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._options: WeakKeyDictionary[Requirements, bytes] = WeakKeyDictionary()
        self._narrowed: WeakKeyDictionary[Requirements, bytes] = WeakKeyDictionary()
        self._shows_narrowed = False
        """Users' options get their extra term only once some node has given it a meaning."""

    def encode(self, requests: Iterable[PendingRequest], now: float) -> list[bytes]:
        """A serialized `GangResourceRequest` for each."""
        encoded, purchases = [], Purchases(self._state) if self._state.accounts.with_quota else None
        if self._state.admins_only and not self._shows_narrowed:
            self._shows_narrowed = True
            for group in self._state.groups.values():
                group.cache.encoded_demand = None
        for pending in requests:
            if pending.kind is RequestKind.RESTART:
                continue  # It will have started again long before a machine could be launched.
            cache, infeasible = pending.group.cache, pending.group.status.infeasible
            cache.encoded_demand = cache.encoded_demand or self._encode_lasting(pending)
            request, options, since, allowed = cache.encoded_demand
            request += _encode_allowed(allowed, purchases and purchases.of(pending))
            encoded.append(request + _encode_status(now - since, infeasible) + options)
        return encoded

    def _encode_lasting(
        self, pending: PendingRequest
    ) -> tuple[bytes, bytes, float, tuple[int, ...]]:
        group = pending.group
        placement, requirements = group.status.placement, group.spec.requirements
        request = GangResourceRequest(placement_group_id=group.id, name=group.spec.name)
        if group.status.reservation or group.status.lapsed_reservations:
            waits = GangResourceRequest(
                reservation=reservation_of(group.status),
                lapsed_reservations=group.status.lapsed_reservations,
            )
            request.MergeFrom(waits)
        allowed, since = pending.allowed, group.status.waiting_since
        if placement:
            request.active_option_index = placement.option_index
            for index, slot in enumerate(placement.slots):
                if slot:
                    request.held.add(bundle_index=index, node_id=slot.node_id, devices=slot.devices)
        if placement and pending.fixed:
            request.kind, request.may_move = GangResourceRequest.REPAIR, bool(pending.allowed)
            allowed = tuple(sorted({placement.option_index, *allowed}))
            request.missing.CopyFrom(self._missing(placement, pending.fixed))
        if placement and pending.kind is RequestKind.UPGRADE:
            request.kind, since = GangResourceRequest.UPGRADE, placement.time
        elif pending.kind is RequestKind.DRAIN:
            drained = self._state.drained_nodes(group)
            since = min((node.record.drain_time for node in drained), default=since)
        known, shown = self._options, requirements.options
        if group.spec.by_user and self._shows_narrowed:
            known, shown = self._narrowed, group.options
        if (options := known.get(requirements)) is None:
            listed = GangResourceRequest(options=[option.to_proto() for option in shown])
            options = known[requirements] = listed.SerializeToString()
        usual = _encode_usual(group.policy.priority, group.spec.namespace, pending.moving)
        return usual + request.SerializeToString(), options, since, allowed

    def _missing(self, placement: GroupPlacement, fixed: tuple[Slot | None, ...]) -> MissingBundles:
        cluster, option = self._state.capacity, placement.option
        kept = [slot if slot and slot.node_id in cluster else None for slot in fixed]
        indexes = [index for index, slot in enumerate(kept) if slot is None]
        return MissingBundles(
            option=replace(option, bundles=tuple(option.bundles[i] for i in indexes)).to_proto(),
            bundle_indexes=indexes,
            constraints=repair_constraints(cluster, option, kept),
        )


@lru_cache(maxsize=256)
def _encode_usual(priority: int, namespace: str, claimed: bool) -> bytes:
    """What many groups have in common. A later part may override the kind."""
    return GangResourceRequest(
        kind=GangResourceRequest.NEW,
        priority=priority,
        namespace=namespace,
        claimed=claimed,
    ).SerializeToString()


@lru_cache(maxsize=256)
def _encode_allowed(allowed: tuple[int, ...], quota: Purchasable | None) -> bytes:
    request = GangResourceRequest(
        allowed_options=[i for i in allowed if not quota or i in quota.allowed]
    )
    if quota:
        request.over_quota = len(request.allowed_options) < len(allowed)
        request.new_nodes_only = quota.new_nodes_only
        request.barred_models.extend(quota.barred_models)
    return request.SerializeToString()


@lru_cache(maxsize=16)
def _encode_status(waited: float, infeasible: bool) -> bytes:
    status = GangResourceRequest(waiting_seconds=max(waited, 0), infeasible=infeasible)
    return status.SerializeToString()
