"""Requests that ask for the same wait as one, since what fails for the first fails for all."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from gcs.core.state.cluster import ClusterState
from gcs.core.state.group import PendingRequest, RequestKind
from gcs.core.state.node import NodeInfo


@dataclass(eq=False, slots=True)
class EquivalenceClass:
    """Requests for which the same attempt would have the same result."""

    key: Hashable
    infeasible: bool
    requests: list[PendingRequest] = field(default_factory=list)
    """In queue order."""
    retries: int = 0
    """How often its search has been undecided and given more steps."""
    retry_due: bool = False


def class_key(state: ClusterState, request: PendingRequest) -> Hashable:
    """What the requests of one class have in common."""
    group = request.group
    if request.kind is not RequestKind.NEW or request.moving or request.reserving:
        return group
    if group.cache.evicted:  # It may have to spare somebody whom its like could evict.
        return group
    terms = group.policy.priority, group.policy.preemptible, group.expires_at(0)
    has_owner_limit = state.accounts.teams[group.spec.namespace].quota.owner_limit
    team = (
        request.position.queue,
        request.quota_version,
        group.spec.owner if has_owner_limit else "",
    )
    return team, terms, group.options, request.allowed


class ClassesByNode:
    """Links each class to some nodes. None stands for any node."""

    def __init__(self) -> None:
        self._nodes: dict[EquivalenceClass, tuple[NodeInfo | None, ...]] = {}
        self._classes: dict[NodeInfo | None, dict[EquivalenceClass, None]] = {}

    def __contains__(self, waiting: EquivalenceClass) -> bool:
        return waiting in self._nodes

    def on(self, node: NodeInfo | None) -> Iterable[EquivalenceClass]:
        """The classes that are linked to a node."""
        return self._classes.get(node, ())

    def link(self, waiting: EquivalenceClass, nodes: tuple[NodeInfo | None, ...]) -> None:
        """Replace a class's links."""
        for node in self._nodes.pop(waiting, ()):
            del self._classes[node][waiting]
            if not self._classes[node]:
                del self._classes[node]
        if nodes:
            self._nodes[waiting] = nodes
        for node in nodes:
            self._classes.setdefault(node, {})[waiting] = None
