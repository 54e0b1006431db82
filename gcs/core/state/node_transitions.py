"""Every change to a node. Each saves the node, and requeues the groups that it concerns."""

from collections import Counter
from collections.abc import Mapping
from functools import partial

from gcs.core.state import transitions
from gcs.core.state.cluster import ClusterState
from gcs.core.state.events import NodeEvent
from gcs.core.state.node import NodeInfo, total_of
from gcs_common.model import nodes
from gcs_common.model.labels import NOT_ADMINS_ONLY
from gcs_protos.v1.event_pb2 import ClusterEvent
from gcs_protos.v1.node_pb2 import Node, Sickness

_BACKOFF_DOUBLINGS = 5
_FEW_FAILING = 2
"""So many failing health checks are believed even if they are most of a small cluster's."""
_FORGOTTEN_AFTER = 86400.0


def add(state: ClusterState, record: Node, *, restored: bool = False) -> NodeInfo:
    """Count a node's capacity. A restored one is unreachable until its agent returns."""
    node = state.nodes[record.node_id] = NodeInfo(record, state.clock.now, reachable=not restored)
    state.residents[node] = {}
    state.kinds[node.kind] += 1
    if not NOT_ADMINS_ONLY.matches(node.labels):
        state.admins_only.add(node)
    state.accounts.count_node(node, 1)
    if record.instance_id:
        state.instances[record.instance_id] = node
    total = tuple(node.total.items())
    state.capacity.add_node(
        node.id,
        total,
        node.labels,
        launched=bool(record.instance_id),
        withdrawn=record.withdrawn_gpus,
    )
    _update_usability(state, node)
    if record.health_failure:
        state.failing[node] = None
        if restored:
            state.trusts_checks = record.unhealthy
    if record.sickness.count:
        _track_sickness(state, node)
    if not restored:
        _emit(state, node, ClusterEvent.NODE_JOINED)
        if record.health_failure:
            _emit(state, node, ClusterEvent.NODE_UNHEALTHY, record.health_failure)
        for device, cause in sorted(record.withdrawn_gpus.items()):
            _emit(state, node, ClusterEvent.GPU_WITHDRAWN, f"GPU {device}, {cause}")
        _save(state, node)
        _judge_health(state, node)
    elif (ahead := record.drain_time - state.clock.now) > 0:
        # This daemon's clock is behind the last one's, which must not put off a deadline.
        record.drain_time = state.clock.now
        record.drain_deadline -= ahead
        _save(state, node)
    return node


def mark_dead(state: ClusterState, node: NodeInfo, cause: str) -> None:
    """Forget a node. Each of its groups takes the loss when it is reconciled."""
    node.alive = node.record.alive = False
    node.record.death_cause = cause
    _emit(state, node, ClusterEvent.NODE_DIED, cause)
    del state.nodes[node.id]
    if state.instances.get(node.record.instance_id) is node:
        del state.instances[node.record.instance_id]
    state.capacity.remove_node(node.id)
    state.accounts.count_node(node, -1)
    state.reservations.drop(node)
    state.drained.discard(node)
    state.clock.cancel(node)
    _save(state, node)
    for group in state.residents.pop(node):
        group.cache.lost_node = True
        state.enqueue(group)
    _cancel_moves(state, node)
    _stop_expecting(state, node)
    state.offer([node])
    state.failing.pop(node, None)
    state.streaks.pop(node, None)
    state.kinds[node.kind] -= 1
    state.admins_only.discard(node)
    _track_sickness(state, node)
    _judge_health(state)


def set_reachable(state: ClusterState, node: NodeInfo, reachable: bool) -> None:
    """An unreachable node keeps its bundles, and takes no new ones."""
    node.reachable = reachable
    _update_usability(state, node)
    _stop_expecting(state, node)
    if not reachable:
        _cancel_moves(state, node)


def back_off(state: ClusterState, node: NodeInfo) -> None:
    """Give a node that failed to confirm nothing for a while, and longer after each repeat."""
    if node.alive and not node.backed_off:
        delay = state.settings.node_backoff * 2 ** min(node.failures, _BACKOFF_DOUBLINGS)
        node.failures += 1
        node.backed_off = True
        _update_usability(state, node)
        state.clock.set(node, state.clock.now + delay, partial(_end_backoff, state))


def set_external_usage(state: ClusterState, node: NodeInfo, amounts: Mapping[str, float]) -> None:
    """Replace what other work uses of a node. Agents repeat this, so it is not stored."""
    if dict(node.record.resources_withheld) != dict(amounts):
        node.record.resources_withheld.clear()
        node.record.resources_withheld.update(amounts)
        state.offer([node])


def set_health(state: ClusterState, node: NodeInfo, failure: str) -> None:
    """Take the result of a node's health check. Its groups stay in any case."""
    if failure != node.record.health_failure:
        if not (failure and node.record.health_failure):  # Its output may differ each time.
            kind = ClusterEvent.NODE_UNHEALTHY if failure else ClusterEvent.NODE_HEALTHY
            _emit(state, node, kind, failure)
        node.record.health_failure = failure
        state.failing.pop(node, None)
        if failure:
            state.failing[node] = None
        _save(state, node)
        _judge_health(state, node)


def set_sickness(state: ClusterState, node: NodeInfo, sickness: Sickness) -> None:
    """Replace what has been learned of a node. Its groups stay in any case."""
    node.record.ClearField("sickness")
    if sickness.count:
        node.record.sickness.CopyFrom(sickness)
    elif node.record.avoided:
        _set_avoided(state, node, False)
    _track_sickness(state, node)
    _save(state, node)
    _judge_sickness(state)


def call_off_plans(state: ClusterState, node: NodeInfo) -> None:
    """End every reservation on a node. Each is made again if it still can be."""
    _cancel_moves(state, node)
    for group in state.reservations.groups_on(node):
        transitions.drop_reservation(state, group)
    state.reservations.drop(node)


def set_withdrawn(
    state: ClusterState, node: NodeInfo, device: int, cause: str, by: str = ""
) -> None:
    """Take a GPU that holds nothing out of use, or with no cause put a withdrawn one back."""
    state.accounts.count_node(node, -1)
    nodes.set_withdrawn(node.record, device, cause)
    kind = ClusterEvent.GPU_WITHDRAWN if cause else ClusterEvent.GPU_ENABLED
    _emit(state, node, kind, f"GPU {device}" + (cause and f", {cause}"), by)
    node.total = total_of(node.record)
    state.accounts.count_node(node, 1)
    state.capacity.set_withdrawn(node.id, device, bool(cause))
    state.usability_changes += 1
    state.offer([node])
    _save(state, node)


def drain(state: ClusterState, node: NodeInfo, deadline: float, by: str) -> None:
    """Stop new placements on a node. A second drain can only bring the deadline closer."""
    if node.drained:
        deadline = min(deadline, node.record.drain_deadline)
    else:
        node.record.drain_time, node.record.drained_by = state.clock.now, by
        _emit(state, node, ClusterEvent.NODE_DRAINED, by=by)
    node.record.drain_deadline = deadline
    _cancel_moves(state, node)
    _drain_changed(state, node)


def undrain(state: ClusterState, node: NodeInfo, by: str) -> None:
    """Take a node back into use. Its groups stay, unless they have left already."""
    if node.drained:
        _emit(state, node, ClusterEvent.NODE_UNDRAINED, by=by)
    for field in ("drain_deadline", "drain_time", "drained_by"):
        node.record.ClearField(field)
    _drain_changed(state, node)


def cordon(state: ClusterState, node: NodeInfo, by: str) -> None:
    """Stop new placements on a node, and leave those that it has."""
    node.record.cordoned, node.record.cordoned_by = True, by
    _emit(state, node, ClusterEvent.NODE_CORDONED, by=by)
    _cancel_moves_to(state, node)
    _update_usability(state, node)
    _save(state, node)


def uncordon(state: ClusterState, node: NodeInfo, by: str) -> None:
    """Undo `cordon`."""
    node.record.cordoned, node.record.cordoned_by = False, ""
    _emit(state, node, ClusterEvent.NODE_UNCORDONED, by=by)
    _update_usability(state, node)
    _save(state, node)


def expect_return(state: ClusterState) -> None:
    """Give the restored nodes a moment, from now, to attach again."""
    deadline = state.clock.now + state.settings.reattach_window
    state.clock.set(state, deadline, _stop_expecting_any)


def _stop_expecting(state: ClusterState, node: NodeInfo) -> None:
    if node in state.returning:
        state.returning.remove(node)
        if not state.returning:
            _stop_expecting_any(state)


def _stop_expecting_any(state: ClusterState) -> None:
    state.clock.cancel(state)
    state.returning.clear()
    state.offer(state.nodes.values())


def _end_backoff(state: ClusterState, node: NodeInfo) -> None:
    node.backed_off = False
    _update_usability(state, node)


def _drain_changed(state: ClusterState, node: NodeInfo) -> None:
    _update_usability(state, node)
    _save(state, node)
    for group in state.residents[node]:
        state.enqueue(group)


def _cancel_moves(state: ClusterState, node: NodeInfo) -> None:
    for group in state.reservations.groups_on(node):
        transitions.cancel_move(state, group)


def _cancel_moves_to(state: ClusterState, node: NodeInfo) -> None:
    for group in state.reservations.groups_on(node):
        move = group.status.move
        if move and any(slot.node_id == node.id for slot in move.proposal.slots.values()):
            transitions.cancel_move(state, group)


def _judge_health(state: ClusterState, *changed: NodeInfo) -> None:
    """Keep work off the nodes whose checks fail, unless those are most of the cluster."""
    trusted = len(state.failing) <= max(_FEW_FAILING, len(state.nodes) // 2)
    others = state.failing if trusted != state.trusts_checks else ()
    state.trusts_checks = trusted
    for node in (*changed, *others):
        if (unhealthy := trusted and node in state.failing) != node.record.unhealthy:
            node.record.unhealthy = unhealthy
            _cancel_moves_to(state, node)
            _update_usability(state, node)
            _save(state, node)
    _judge_sickness(state)


def _judge_sickness(state: ClusterState) -> None:
    """Avoid the sickest: a quarter of a kind of node, and with the unhealthy no more than half."""
    if not state.sick:
        return
    unhealthy = Counter(node.kind for node in state.failing if node.record.unhealthy)
    avoided = Counter[str]()
    for node in sorted(state.sick, key=lambda n: (-n.record.sickness.count, not n.record.avoided)):
        alike = state.kinds[node.kind]
        room = min(max(1, alike // 4), alike // 2 - unhealthy[node.kind]) - avoided[node.kind]
        is_avoided = room > 0 and state.clock.now < node.record.sickness.until
        avoided[node.kind] += is_avoided
        if is_avoided != node.record.avoided:
            _set_avoided(state, node, is_avoided)


def _set_avoided(state: ClusterState, node: NodeInfo, avoided: bool) -> None:
    node.record.avoided = avoided
    if avoided:
        _emit(state, node, ClusterEvent.NODE_AVOIDED, node.record.sickness.cause)
    else:
        _emit(state, node, ClusterEvent.NODE_TRUSTED)
    _cancel_moves_to(state, node)
    _update_usability(state, node)
    _save(state, node)


def _track_sickness(state: ClusterState, node: NodeInfo) -> None:
    key, sickness = (node, "sickness"), node.record.sickness
    if node.alive and sickness.count:
        state.sick[node] = None
        is_due = state.clock.now < sickness.until or node.record.avoided
        when = sickness.until + (0 if is_due else _FORGOTTEN_AFTER)
        state.clock.set(key, when, lambda _: _outgrow_sickness(state, node))
    else:
        state.sick.pop(node, None)
        state.clock.cancel(key)


def _outgrow_sickness(state: ClusterState, node: NodeInfo) -> None:
    if state.clock.now >= node.record.sickness.until + _FORGOTTEN_AFTER:
        set_sickness(state, node, Sickness())
    else:
        _judge_sickness(state)
        _track_sickness(state, node)


def _update_usability(state: ClusterState, node: NodeInfo) -> None:
    state.unstored_changes += 1
    state.usability_changes += 1
    cordoned, avoided = node.record.cordoned, node.record.avoided
    state.capacity.set_usable(node.id, node.usable, cordoned=cordoned, avoided=avoided)
    (state.drained.add if node.drained else state.drained.discard)(node)
    if node.reachable or state.reservations.waiting_on(node):
        state.offer([node])


def _emit(
    state: ClusterState,
    node: NodeInfo,
    kind: ClusterEvent.Kind.ValueType,
    detail: str = "",
    by: str = "",
) -> None:
    state.changes.node_events.append(NodeEvent(node.mention, kind, detail, by))


def _save(state: ClusterState, node: NodeInfo) -> None:
    state.changes.nodes[node] = None
    state.changes.must_sync = True
