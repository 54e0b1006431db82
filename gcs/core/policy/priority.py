"""The default policy: one queue, by priority and then by creation."""

from collections.abc import Iterable, Iterator

from gcs.core.placement import Candidate
from gcs.core.policy.interface import SchedulingPolicy
from gcs.core.state.cluster import ClusterState
from gcs.core.state.group import Group, PendingRequest, Position, RequestKind
from gcs.core.state.node import NodeInfo
from gcs.core.state.reservations import Reservation
from gcs_common.model.requirements import OptionSpec


class PriorityPolicy(SchedulingPolicy):
    """Higher priorities go first, and may evict preemptible groups of lower ones."""

    def __init__(self, state: ClusterState) -> None:
        self._state = state

    def position(self, group: Group, kind: RequestKind = RequestKind.NEW) -> Position:
        is_upgrade = kind is RequestKind.UPGRADE
        return Position("", (-group.policy.priority, is_upgrade, group.spec.sequence))

    def sort_key(self, position: Position) -> tuple[float, ...]:
        return position.order

    def admit(self, request: PendingRequest, candidate: Candidate) -> Candidate:
        if not self._state.reservations.starving:
            return candidate
        ahead = self._reserved_ahead(request, resources_of(candidate.option))
        return candidate._replace(excluded={node.id for r in ahead for node in r.nodes})

    def admits(self, request: PendingRequest, node: NodeInfo, resources: Iterable[str]) -> bool:
        return not any(node in r.nodes for r in self._reserved_ahead(request, resources))

    def may_evict(self, group: Group, victim: Group) -> bool:
        outranks = group.policy.priority > victim.policy.priority
        return outranks and victim.policy.preemptible and not victim.cache.evictor

    def may_evict_any(self, group: Group) -> bool:
        priorities = self._state.preemptible
        return bool(priorities) and group.policy.priority > min(priorities)

    def victims(self, group: Group) -> Iterator[Group]:
        """Lowest priority first, then the latest placed, which have the least work to lose.

        Each is followed by its like on the same nodes, since a large bundle needs them all gone.
        """
        state, seen = self._state, set[Group]()
        for priority in sorted(p for p in state.preemptible if p < group.policy.priority):
            visited: set[NodeInfo] = set()
            for latest in reversed(list(state.preemptible.get(priority, ()))):
                nodes = [node for node in latest.nodes if node not in visited and node.usable]
                visited.update(nodes)
                for mate in [mate for node in nodes for mate in reversed(state.residents[node])]:
                    is_next = mate not in seen and mate.policy.priority == priority
                    if is_next and self.may_evict(group, mate):
                        seen.add(mate)
                        yield mate

    def _reserved_ahead(
        self, request: PendingRequest, resources: Iterable[str]
    ) -> Iterator[Reservation]:
        for owner, reservation in self._state.reservations.starving.items():
            is_ahead = self.precedes(self.position(owner), request.position)
            if is_ahead and not reservation.closed.isdisjoint(resources):
                yield reservation


def resources_of(option: OptionSpec) -> frozenset[str]:
    """The names of all that an option asks for."""
    return frozenset(name for bundle in set(option.bundles) for name, _ in bundle.resources)
