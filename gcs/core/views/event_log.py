"""Writes the events of nodes and groups as entries of the cluster's log."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import TypeAlias

from gcs.core.state import events
from gcs.core.state.spec import GroupSpec
from gcs.core.views import history
from gcs_common.model.history import describe_event
from gcs_common.model.requirements import Requirements, option_title
from gcs_protos.v1.event_pb2 import ClusterEvent, NodeName
from gcs_protos.v1.group_pb2 import Notice
from gcs_protos.v1.history_pb2 import GroupEvent
from gcs_protos.v1.storage_pb2 import EventRun

_NODE_ACTIONS = {
    ClusterEvent.NODE_JOINED: "joined",
    ClusterEvent.NODE_DIED: "died",
    ClusterEvent.NODE_CORDONED: "was cordoned",
    ClusterEvent.NODE_UNCORDONED: "was uncordoned",
    ClusterEvent.NODE_DRAINED: "began to drain",
    ClusterEvent.NODE_UNDRAINED: "was undrained",
    ClusterEvent.NODE_UNHEALTHY: "failed its health check",
    ClusterEvent.NODE_HEALTHY: "passed its health check again",
    ClusterEvent.NODE_AVOIDED: "began to be avoided",
    ClusterEvent.NODE_TRUSTED: "is no longer avoided",
    ClusterEvent.GPU_WITHDRAWN: "had a GPU withdrawn",
    ClusterEvent.GPU_ENABLED: "had a GPU enabled",
}

_Likeness: TypeAlias = tuple[int, type, events.Event, str, str, Requirements]
"""An event's place among those of its group, its type and itself, and what it tells of that group.

Named tuples of different types can be equal, so the type is needed.
"""


def node_run(event: events.NodeEvent) -> EventRun:
    """The entry for an event of a node."""
    words = _NODE_ACTIONS[event.kind] + (event.by and f" by {event.by}")
    words += event.detail and f": {event.detail}"
    nodes = _nodes([event.node])
    return EventRun(
        event=ClusterEvent(kind=event.kind, description=words, by=event.by, nodes=nodes)
    )


def group_runs(
    changes: Iterable[tuple[GroupSpec, object, object, Sequence[events.Event]]],
) -> list[EventRun]:
    """The entries for the events of one step. The groups of a batch share most of theirs."""
    alike = defaultdict[_Likeness, list[GroupSpec]](list)
    for group, _, _, emitted in changes:
        for place, event in enumerate(emitted):
            if (kind := type(event)) is not events.Confirmed:
                key = place, kind, event, group.namespace, group.owner, group.requirements
                alike[key].append(group)
    return [
        EventRun(
            event=_describe(*key[2:]),
            placement_group_ids=[group.id for group in alike[key]],
            names=[group.name for group in alike[key]],
        )
        for key in sorted(alike, key=lambda key: key[0])
    ]


@lru_cache(maxsize=256, typed=True)
def _describe(
    event: events.Event, namespace: str, owner: str, requirements: Requirements
) -> ClusterEvent:
    entry = ClusterEvent(namespace=namespace, owner=owner)
    if isinstance(event, events.Created):
        entry.kind, entry.description = ClusterEvent.CREATED, "created"
        return entry
    step = history.step_of(GroupSpec("", 0, "", namespace, "", requirements), event)
    option, cause = requirements.options[step.option_index], step.cause
    entry.kind = ClusterEvent.Kind.Value(GroupEvent.Kind.Name(step.kind))
    match event:
        case events.Assigned() | events.Lost() | events.Thawed():
            entry.nodes.extend(_nodes(event.nodes))
        case events.Released():
            entry.nodes.extend(_nodes(event.vacated))
            if event.reason == Notice.EVICTION:
                entry.kind = ClusterEvent.EVICTED
            elif event.reason == Notice.DRAIN:
                entry.by = event.drained_by
        case events.Removed():
            entry.nodes.extend(_nodes(event.nodes))
            entry.by, cause = event.by, event.cause
        case events.Paused() | events.Resumed():
            entry.by = event.by
    title = option_title(step.option_index, option.name)
    entry.description = describe_event(step, title, len(option.bundles), cause)
    return entry


def _nodes(nodes: Iterable[events.NodeName]) -> list[NodeName]:
    return [NodeName(node_id=node.id, name=node.name) for node in nodes]
