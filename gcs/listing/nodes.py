"""The state of a node, what is wrong with it, who has it, and which nodes a search finds."""

import re
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple

from gcs.listing.search import has_all, words_of
from gcs_common.model import labels
from gcs_common.model.quantities import GPU
from gcs_common.model.text import count, duration, short
from gcs_protos.v1.group_pb2 import PlacementGroupTableData as Record
from gcs_protos.v1.node_pb2 import Node

HIDDEN = "Groups of other namespaces have a part of this node. This token may not see them."

_ROUNDING = 1e-6
_TERM = re.compile(r"(?<!\S)([^\s=]+)=(\S*\([^()]*\)|\S*)")
"""A selector among the words of a search. Only between its parentheses may it have spaces."""


class NodeState(StrEnum):
    """Whether a node is in use, held back, on its way out, or dead."""

    ALIVE = "alive"
    CORDONED = "cordoned"
    UNHEALTHY = "unhealthy"
    AVOIDED = "avoided"
    DRAINING = "draining"
    DRAINED = "drained"
    QUARANTINED = "quarantined"
    UNREACHABLE = "unreachable"
    DEAD = "dead"


class Hold(StrEnum):
    """How a group has a part of a node."""

    HELD = "held"
    CLAIMED = "claimed for a move"
    RESERVED = "reserved"


class Tenant(NamedTuple):
    """A bundle that is on a node, or is to be."""

    group: Record
    hold: Hold
    bundle_index: int
    resources: Mapping[str, float]
    devices: Sequence[int]


def name_of(node: Node) -> str:
    """What people call a node."""
    return node.name or node.hostname or short(node.node_id)


def state_of(node: Node) -> NodeState:
    """The one state that says most about a node."""
    if node.quarantined:
        return NodeState.QUARANTINED
    if not node.alive:
        return NodeState.DEAD
    if node.HasField("drain_deadline"):
        return NodeState.DRAINED if node.HasField("idle_since") else NodeState.DRAINING
    if node.unreachable:
        return NodeState.UNREACHABLE
    if node.unhealthy:
        return NodeState.UNHEALTHY
    if node.cordoned:
        return NodeState.CORDONED
    return NodeState.AVOIDED if node.avoided else NodeState.ALIVE


def faults(node: Node) -> Iterator[str]:
    """What is wrong with a node, as clauses."""
    if node.unreachable and not node.quarantined:
        yield "its agent is out of reach; its groups stay until it returns or is declared dead"
    if node.health_failure:
        ignored = "" if node.unhealthy else " (ignored, since most nodes' do)"
        yield f"the health check fails{ignored}: {node.health_failure}"
    if (sickness := node.sickness).count:
        left, times = sickness.until - time.time(), count(sickness.count, "time")
        if node.avoided:
            yield f"avoided for another {duration(max(round(left), 1))}: {sickness.cause}"
        elif left > 0:
            yield f"used last, since too few nodes are like it to avoid it: {sickness.cause}"
        else:
            yield f"used last, since it was avoided {times} lately: {sickness.cause}"
    for position in sorted(node.withdrawn_gpus):
        yield f"GPU {position} is withdrawn: {node.withdrawn_gpus[position]}"


def own_labels(node: Node) -> dict[str, str]:
    """A node's labels, in order and less the one that repeats its id."""
    return {key: node.labels[key] for key in sorted(node.labels) if key != labels.NODE_ID}


def free_gpus(node: Node) -> int:
    """How many whole GPUs of a node are in use by nobody, and kept for nobody."""
    if not node.gpus_available or state_of(node) is not NodeState.ALIVE:
        return 0
    unreserved = node.resources_available.get(GPU, 0) - node.resources_reserved.get(GPU, 0)
    return min(int(unreserved + _ROUNDING), sum(free == 1 for free in node.gpus_available))


def search(
    nodes: Iterable[Node], typed: str = "", selector: labels.Selector = (), free: int = 0
) -> list[Node]:
    """The nodes that match a selector, have so many whole GPUs free, and have all that is typed.

    Whatever is typed as `label=value` is a selector too. Other words may be parts of a name.
    """
    for key, expression in _TERM.findall(typed):
        selector += labels.parse_selector({key: expression}, "search")
    words = words_of(_TERM.sub("", typed))
    return [
        node
        for node in nodes
        if all(term.matches(node.labels) for term in selector)
        and (not free or free_gpus(node) >= free)
        and (not words or _has_all(words, node))
    ]


def in_states(nodes: Iterable[Node], states: Collection[str]) -> list[Node]:
    """The nodes in any of some states, or with none given those that live."""
    return [node for node in nodes if (state_of(node) in states if states else node.alive)]


def tenants(records: Iterable[Record], node_id: str) -> Iterator[Tenant]:
    """The bundles that some groups hold, have claimed or have reserved on a node."""
    for record in records:
        options = record.scheduling_strategy
        for index, bundle in enumerate(record.bundles):
            if bundle.node_id == node_id:
                resources = options[record.active_option_index].bundles[index].resources
                yield Tenant(record, Hold.HELD, index, resources, record.grants[index].devices)
        for hold, plan in (Hold.CLAIMED, record.planned_move), (Hold.RESERVED, record.reservation):
            for planned in plan.bundles:
                if planned.node_id == node_id:
                    resources = options[plan.option_index].bundles[planned.bundle_index].resources
                    devices = planned.devices if hold is Hold.CLAIMED else ()
                    yield Tenant(record, hold, planned.bundle_index, resources, devices)


def has_others(node: Node, known: Sequence[Tenant]) -> bool:
    """Whether more of a node is taken or waited for than some tenants account for."""
    taken = Counter[str](node.resources_withheld)
    for tenant in known:
        taken.update(tenant.resources if tenant.hold is not Hold.RESERVED else {})
    waiting = {tenant.group.placement_group_id for tenant in known if tenant.hold is Hold.RESERVED}
    return node.alive and (
        node.reservation_count > len(waiting)
        or any(
            total - node.resources_available[name] > taken[name] + _ROUNDING
            for name, total in node.resources_total.items()
        )
    )


def _has_all(words: Sequence[str], node: Node) -> bool:
    """What a list of nodes does not show has to be given whole."""
    whole = {each.casefold() for each in (node.hostname, node.node_type, node.instance_id)}
    shown = " ".join([name_of(node), *own_labels(node).values()]).casefold()
    return has_all([word for word in words if word not in whole], shown, node.node_id)
