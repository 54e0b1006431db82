"""Finds a group from what a person types: its name, even once removed, or the start of its id."""

from gcs.server.auth.principal import Principal
from gcs.server.engine.state import DaemonState
from gcs_common.model import limits
from gcs_common.model.errors import InvalidArgument, NotFound, quote
from gcs_protos.v1.group_pb2 import PlacementGroupTableData
from gcs_protos.v1.group_service_pb2 import GetPlacementGroupRequest

_SHORTEST_PREFIX = 4


def expand(state: DaemonState, caller: Principal, request: GetPlacementGroupRequest) -> str:
    """The id that is meant. It tells the caller nothing of groups that it may not see."""
    typed = limits.check_name(request.name_or_id, "name_or_id")
    namespace, scope = caller.resolve_namespace(request.namespace), caller.namespace
    if state.record(typed) or caller.group_id is not None:
        return typed
    if group := state.scheduler.named(namespace, typed):
        return group.id
    # Decoding every removed record would hold up the daemon, and few of them hold these bytes.
    needle = typed.encode()
    removed = [kept.record for kept in state.removed if needle in kept.record] if typed else []
    prefixed = []
    for record in map(PlacementGroupTableData.FromString, reversed(removed)):
        if (record.namespace, record.name) == (namespace, typed):
            return record.placement_group_id
        if record.placement_group_id.startswith(typed) and scope in (None, record.namespace):
            prefixed.append(record.placement_group_id)
    for group in state.scheduler.specs():
        if group.id.startswith(typed) and scope in (None, group.namespace):
            prefixed.append(group.id)
    if len(typed) < _SHORTEST_PREFIX or not prefixed:
        raise NotFound(f"no group in the namespace {namespace!r} is called {quote(typed)}")
    if len(prefixed) > 1:
        raise InvalidArgument(f"{quote(typed)} begins {len(prefixed)} ids; give more of it")
    return prefixed[0]
