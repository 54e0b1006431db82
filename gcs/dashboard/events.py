"""The cluster's events as the page shows them."""

from typing import Literal, TypeAlias

from gcs.dashboard.query import Json
from gcs_client import ClusterEvent
from gcs_common.model.text import short

Subject: TypeAlias = Literal["group", "job", "node"]

KINDS = [kind.lower().replace("_", "-") for kind, number in ClusterEvent.Kind.items() if number]
_NODES_NAMED = 2


def concerns(event: ClusterEvent, subject: Subject, id_: str) -> bool:
    """Whether an event is of the group, job or node with just this id."""
    if subject == "node":
        return any(node.node_id == id_ for node in event.nodes)
    return id_ == (event.job_id if subject == "job" else event.placement_group_id)


def describe(event: ClusterEvent) -> Json:
    """An event, with the job, group, team or node that it is about."""
    nodes = [
        {"id": n.node_id, "name": n.name or short(n.node_id)} for n in event.nodes[:_NODES_NAMED]
    ]
    if id_ := event.job_id or event.placement_group_id:
        about = "job" if event.job_id else "group"
        subject = {"id": id_, "name": event.name or short(id_), "namespace": event.namespace}
    elif event.namespace:
        about, subject = "team", {"name": event.namespace}
    else:
        about, subject = "node", nodes.pop()
    return {
        "time": event.time,
        "kind": ClusterEvent.Kind.Name(event.kind),
        "text": event.description,
        "about": about,
        "subject": subject,
        "nodes": nodes,
        "moreNodes": max(0, len(event.nodes) - _NODES_NAMED),
    }
