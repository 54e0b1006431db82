"""A caller, and the groups, leases and agents that are its own."""

import hashlib
import secrets
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property

from gcs_common.model.errors import InvalidArgument, PermissionDenied
from gcs_common.model.ray_names import BRIDGE_PREFIX
from gcs_common.model.requirements import DEFAULT_NAMESPACE, parse_namespace
from gcs_protos.v1.token_service_pb2 import TokenInfo


class Role(IntEnum):
    """The role of a token, or `GROUP` for the holder of one group's secret."""

    ADMIN = TokenInfo.ADMIN
    NODE = TokenInfo.NODE
    AUTOSCALER = TokenInfo.AUTOSCALER
    USER = TokenInfo.USER
    READ_ONLY = TokenInfo.READ_ONLY
    BRIDGE = TokenInfo.BRIDGE
    GROUP = -1

    @property
    def label(self) -> str:
        """As `gcs token create --role` takes it."""
        return self.name.lower().replace("_", "-")


@dataclass(eq=False)
class Principal:
    """All calls that carry the same token share one of these."""

    name: str
    role: Role
    token_id: str = ""
    namespace: str | None = None
    """The only namespace that it may see, if there is one."""
    group_id: str | None = None
    """The only group that it may see, if there is one."""
    seed: bytes = field(default=b"", repr=False)
    """Known only once the token has been presented. See `tokens.secret_of`."""
    revoked: bool = False

    def __str__(self) -> str:
        if self.role is Role.GROUP:
            return "a group's secret"
        return f"the {self.role.label} token {self.name!r}"

    @property
    def may_run_work(self) -> bool:
        """Whether it is told the secrets of the groups that it may see."""
        return self.role in (Role.ADMIN, Role.USER, Role.GROUP)

    @property
    def is_user(self) -> bool:
        """Whether its work must be kept off the nodes that could read an admin token."""
        return self.role is Role.USER

    def resolve_namespace(self, given: str) -> str:
        """The namespace that a request means. A user's default is its own."""
        namespace = parse_namespace(given)
        if self.namespace is not None and namespace != DEFAULT_NAMESPACE:
            self.check_namespace(namespace)
        return self.namespace or namespace

    def resolve_scope(self, given: str, all_namespaces: bool) -> str | None:
        """The namespace that a listing or watch covers, or None for all."""
        return self.namespace if all_namespaces else self.resolve_namespace(given)

    def check_namespace(self, namespace: str) -> None:
        """Refuse another's namespace."""
        if self.namespace not in (None, namespace):
            raise PermissionDenied(f"{self} is good for the namespace {self.namespace!r} alone")

    def check_group(self, group_id: str) -> None:
        """Refuse a group, or a set of groups (an empty id), that a group's secret is not for."""
        if self.group_id not in (None, group_id):
            raise PermissionDenied("a group's secret is good for that group alone")

    def resolve_lease(self, given: str) -> str:
        """The id under which a lease is kept. A user's starts with its namespace."""
        if self.namespace is None or not given:
            return given
        own = given.removeprefix(f"{self.namespace}/")
        if "/" in own:
            raise InvalidArgument("lease_id: a user's may not hold '/'")
        return f"{self.namespace}/{own}"

    def new_agent_id(self) -> str:
        """An id that shows who enrolled the agent, so that nothing has to be stored."""
        return secrets.token_hex(8) + self._agent_suffix

    def check_agent(self, agent_id: str) -> None:
        """Refuse a node or bridge token an agent that another enrolled."""
        if self.role is Role.BRIDGE and agent_id.startswith(BRIDGE_PREFIX):
            return
        if self.role in (Role.NODE, Role.BRIDGE) and not agent_id.endswith(self._agent_suffix):
            raise PermissionDenied(f"{self} may act only for agents that it enrolled")

    @cached_property
    def _agent_suffix(self) -> str:
        # By name, so that a token which replaces a revoked one can take over its agents.
        return hashlib.blake2b(self.name.encode(), digest_size=8).hexdigest()


def is_called(principal: str, name: str) -> bool:
    """Whether a principal, as `str` writes it, is the token of some name."""
    return principal.partition(" token ")[2] == repr(name)
