"""Who may be displaced for a waiting group, and the fewest that must be."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeAlias

from gcs.core.group import Group, Proposal, rank_of
from gcs.core.ledger import Ledger
from gcs.core.node import Node
from gcs.core.placement import Cluster, Found
from gcs.core.placement.node import amount
from gcs.core.shapes import Shape
from gcs.core.tasks import Task
from gcs_common.model.quantities import GPU, UNIT
from gcs_common.model.requirements import Option

Leaves: TypeAlias = Callable[[Group], bool]

_WORK_PER_SLICE = 1500
_KINDS_TESTED = 16


def is_possible(ledger: Ledger, turn: float) -> bool:
    """Whether any group could be evicted for the one with this turn."""
    return bool(ledger.preemptible) and turn < rank_of(min(ledger.preemptible), 0)


def may_evict(turn: float, victim: Group) -> bool:
    """Whether a group is preemptible, of strictly lower priority, and nobody's victim yet."""
    policy = victim.policy
    return policy.preemptible and turn < rank_of(policy.priority, 0) and not victim.evictor


def room_after(cluster: Cluster, node: Node, leaves: Leaves) -> dict[str, int]:
    """No less than a bundle could get on a node once some groups had left it."""
    room = dict(cluster.free(node.id))
    for group in node.groups:
        if group.placement and leaves(group):
            for bundle, _ in group.placement.held(group.placement.shares[node]):
                for name, units in bundle.resources:
                    room[name] += units
    return room


def preemptible(ledger: Ledger, turn: int) -> Iterator[Group]:
    """The groups that may be evicted: lowest priority first, then those with least work to lose.

    Each is followed by its like on the same nodes, since a large bundle needs them gone together.
    """
    seen: set[Group] = set()
    for priority in sorted(ledger.preemptible):
        if turn >= rank_of(priority, 0):
            return
        visited: set[Node] = set()
        for group in reversed(list(ledger.preemptible.get(priority, ()))):
            nodes = [node for node in _nodes(group) if node not in visited and node.usable]
            visited.update(nodes)
            for mate in [mate for node in nodes for mate in reversed(node.groups)]:
                if mate not in seen and mate.policy.priority == priority and may_evict(turn, mate):
                    seen.add(mate)
                    yield mate


def displace(
    cluster: Cluster, group: Group, shape: Shape, candidates: Iterable[Group], is_candidate: Leaves
) -> Task[Proposal | None]:
    """Find room for a group's shape among early candidates, with no victim that could be spared."""
    effort = 0

    def spend(work: int) -> Task[None]:
        nonlocal effort
        effort += work
        if effort > _WORK_PER_SLICE:
            effort = 0
            yield

    def without(leaving: list[Group]) -> Task[Proposal | None]:
        yield from spend(3 * (len(leaving) + len(shape.option.bundles)) + 50)
        outcome = yield from shape.search(cluster, leaving)
        if not isinstance(outcome, Found):
            return None
        proposal = shape.propose(outcome)
        used = {slot.node_id for slot in proposal.slots.values()}
        in_the_way = [other for other in leaving if any(node.id in used for node in _nodes(other))]
        return proposal._replace(victims=tuple(in_the_way))

    is_of_use = _usefulness(cluster, shape.option, lambda g: g is group or is_candidate(g))
    best, leaving, tried = None, list[Group](), 0
    for candidate in candidates:
        if any(map(is_of_use, _nodes(candidate))):
            leaving.append(candidate)
        if len(leaving) > 2 * tried:
            tried = len(leaving)
            if best := (yield from without(leaving)):
                break
        yield from spend(5)
    if best is None and len(leaving) > tried:
        best = yield from without(leaving)
    return best and (yield from _spare(best, without))


def _spare(
    best: Proposal, without: Callable[[list[Group]], Task[Proposal | None]]
) -> Task[Proposal]:
    """Try to do without each victim in turn, the most valuable first."""
    needed = set()
    for spared in reversed(best.victims):
        # Sparing one that holds the same as a victim that is needed would do no better.
        if spared in best.victims and (footprint := _footprint(spared)) not in needed:
            if fewer := (yield from without([v for v in best.victims if v is not spared])):
                best = fewer
            else:
                needed.add(footprint)
    return best


def _footprint(group: Group) -> Hashable:
    """What a group holds on each node. Which GPUs they are matters only for fractions."""
    return tuple(
        (slot.node_id, bundle.resources, slot.devices if amount(bundle, GPU) < UNIT else ())
        for bundle, slot in group.held()
    )


def _usefulness(cluster: Cluster, option: Option, leaves: Leaves) -> Callable[[Node], bool]:
    """A test that a node passes if it might hold a bundle of the option after some groups left."""
    kinds = set(option.bundles)
    known: dict[Node, bool] = {}

    def is_of_use(node: Node) -> bool:
        if node not in known:
            room = room_after(cluster, node, leaves) if node.usable else {}
            known[node] = len(kinds) > _KINDS_TESTED or any(
                all(room.get(name, 0) >= units for name, units in resources)
                and all(term.matches(node.labels) for term in selector)
                for resources, selector in kinds
            )
        return known[node]

    return is_of_use


def _nodes(group: Group) -> Iterable[Node]:
    return group.placement.shares if group.placement else ()
