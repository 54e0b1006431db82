"""Decides who a caller is, and which methods it may call."""

import hmac
from collections.abc import Set
from typing import TypeAlias

from gcs import rpc
from gcs.server.auth import returning
from gcs.server.auth.identity import GROUP_PREFIX, Identity
from gcs.server.auth.principal import Principal, Role
from gcs_common.model.errors import PermissionDenied, Unauthenticated

Call: TypeAlias = rpc.Call[Principal]

_ADMIN = frozenset({Role.ADMIN})
_BRIDGES = frozenset({Role.BRIDGE})
_NODES = _ADMIN | _BRIDGES | {Role.NODE}
_AUTOSCALERS = _ADMIN | {Role.AUTOSCALER}
_USERS = _ADMIN | {Role.USER}
_READERS = _USERS | {Role.AUTOSCALER, Role.READ_ONLY}
_GROUP = frozenset({Role.GROUP})

# Who may call what. A method that is not here is refused to everyone. Handlers narrow this further,
# through the `Principal`, to the caller's own namespace, group or agents.
_METHODS: dict[str, dict[str, Set[Role]]] = {
    "gcs.v1.PlacementGroupService": {
        "CreatePlacementGroups": _USERS,
        "GetPlacementGroup": _READERS | _GROUP,
        "ListPlacementGroups": _READERS,
        "RemovePlacementGroups": _USERS,
        "WaitPlacementGroup": _READERS | _GROUP,
        "WatchPlacementGroups": _READERS | _GROUP,
        "HoldLease": _USERS,
        "EndLease": _USERS,
        "PausePlacementGroup": _USERS,
        "ResumePlacementGroup": _USERS,
        "ExplainPlacementGroup": _READERS | _GROUP | _BRIDGES,
        "Plan": _READERS,
    },
    "gcs.v1.NodeService": {
        "EnrollAgent": _NODES,
        "AttachAgent": _NODES,
        "ReportAgent": _NODES,
        "ListNodes": _READERS,
        "DrainNode": _NODES | _AUTOSCALERS,
        "UndrainNode": _NODES | _AUTOSCALERS,
        "CordonNode": _NODES | _AUTOSCALERS,
        "UncordonNode": _NODES | _AUTOSCALERS,
        "EnableGpu": _ADMIN,
        "EnableNode": _ADMIN,
    },
    "gcs.v1.AutoscalerService": {
        "GetPendingGangResourceRequests": _READERS | _BRIDGES,
        "PollCluster": _AUTOSCALERS | {Role.READ_ONLY},
        "ReportAutoscaler": _AUTOSCALERS | _BRIDGES,
        "ListAutoscalers": _AUTOSCALERS | {Role.READ_ONLY},
    },
    "gcs.v1.RunService": {
        "SubmitJob": _USERS,
        "RerunJob": _USERS,
        "GetJob": _USERS | _GROUP | {Role.READ_ONLY},
        "ListJobs": _USERS | {Role.READ_ONLY},
        "WaitJob": _USERS | _GROUP | {Role.READ_ONLY},
        "CancelJob": _USERS,
        "SignalJob": _USERS,
        "StartRun": _USERS,
        "ReadRunLog": _USERS | _GROUP,
        "PutSnapshot": _USERS | _GROUP,
        "PutChunks": _USERS | _GROUP,
        "ReadSnapshot": _USERS | _GROUP,
    },
    "gcs.v1.BackupService": {
        "TakeBackup": _ADMIN,
        "ListQuarantinedNodes": _ADMIN,
        "ReleaseNodes": _ADMIN,
    },
    "gcs.v1.QuotaService": {
        "SetQuotas": _ADMIN,
        "UpdateQuota": _ADMIN,
        "ListTeams": _READERS,
        "ListUsage": _READERS,
    },
    "gcs.v1.EventService": {
        "ListEvents": _USERS | {Role.READ_ONLY},
    },
    "gcs.v1.TokenService": {
        "CreateToken": _ADMIN,
        "ListTokens": _ADMIN,
        "RevokeToken": _ADMIN,
    },
}

ROLES = {
    f"/{service}/{method}": roles
    for service, methods in _METHODS.items()
    for method, roles in methods.items()
}
"""The roles that may call each method, by its gRPC path."""


def authenticate(identity: Identity, secret: str) -> Principal:
    """Recognise the secret of a token, or of a group."""
    if secret.startswith(GROUP_PREFIX):
        group_id = secret.split(":")[1]
        if hmac.compare_digest(secret.encode(), identity.group_secret(group_id).encode()):
            return Principal(f"{GROUP_PREFIX}{group_id}", Role.GROUP, group_id=group_id)
    elif secret.startswith(returning.RETURN_PREFIX):
        if agent := returning.recognise(identity, secret):
            return agent
    elif principal := identity.tokens.recognise(secret):
        return principal
    raise Unauthenticated("the token is not valid for this cluster")


def authorize(principal: Principal, path: str) -> None:
    """Refuse a method that the caller may never use."""
    if principal.revoked:
        raise Unauthenticated("the token was revoked")
    if principal.role not in (roles := ROLES.get(path, frozenset())):
        names = " or ".join(role.label for role in sorted(roles - _GROUP))
        remedy = f", which takes a token with the role {names}" if names else ""
        raise PermissionDenied(f"{principal} may not call {path.rpartition('/')[2]}{remedy}")
