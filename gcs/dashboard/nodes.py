"""Nodes as the page shows them: one by one, and all together."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any, TypeAlias

from gcs_common.model import labels
from gcs_common.model.nodes import is_faulty
from gcs_common.model.quantities import CPU, GPU
from gcs_common.model.ray_names import IMPLICIT
from gcs_protos.v1.node_pb2 import Node

Json: TypeAlias = dict[str, Any]

_KINDS = 6
_LEVELS = 4
_MARKS = {"dead": "x", "draining": "d", "unhealthy": "u", "cordoned": "c", "idle": "0"}


def name_of(node: Node) -> str:
    """What people call a node."""
    return node.name or node.hostname or node.node_id[:8]


def standing_of(node: Node) -> str:
    """One of busy, idle, cordoned, unhealthy, draining and dead."""
    if not node.alive:
        return "dead"
    if node.HasField("drain_deadline"):
        return "draining"
    if is_faulty(node):
        return "unhealthy"
    if node.cordoned:
        return "cordoned"
    return "idle" if node.HasField("idle_since") else "busy"


def describe(node: Node) -> Json:
    """One node. Each resource is a pair of what is in use and what there is."""
    return {
        "id": node.node_id,
        "name": name_of(node),
        "standing": standing_of(node),
        "kind": _kind_of(node),
        "resources": {
            name: (total - node.resources_available[name] if node.alive else 0, total)
            for name, total in sorted(node.resources_total.items())
        },
        "devices": [1 - free for free in node.gpus_available],
        "labels": {k: v for k, v in sorted(node.labels.items()) if k != labels.NODE_ID},
        "address": node.address,
        "nodeType": node.node_type,
        "instance": node.instance_id,
        "deathCause": node.death_cause,
        "reservations": node.reservation_count,
        "kept": dict(sorted(node.resources_reserved.items())),
        "healthFailure": node.health_failure,
        "avoidedBecause": node.sickness.cause if node.avoided else "",
        "withdrawn": {str(i): node.withdrawn_gpus[i] for i in sorted(node.withdrawn_gpus)},
        "cordonedBy": node.cordoned_by,
        "drainedBy": node.drained_by,
        "drainDeadline": node.drain_deadline,
        "idleSince": node.idle_since,
    }


class Fleet:
    """The nodes of one listing. Each sum is worked out once, when a screen first needs it."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.nodes = nodes

    @cached_property
    def by_id(self) -> dict[str, Node]:
        """Each node by its id."""
        return {node.node_id: node for node in self.nodes}

    @cached_property
    def standings(self) -> Counter[str]:
        """How many nodes have each standing."""
        return Counter(map(standing_of, self.nodes))

    @cached_property
    def resources(self) -> dict[str, list[float]]:
        """For each resource of the live nodes, what is in use and what there is."""
        sums: defaultdict[str, list[float]] = defaultdict(lambda: [0, 0])
        for node in self.nodes:
            if node.alive:
                offered, available = node.resources_total, node.resources_available
                for name in offered:
                    total, pair = offered[name], sums[name]
                    pair[0] += total - available[name]
                    pair[1] += total
        return {name: pair for name, pair in sums.items() if not name.startswith(IMPLICIT)}

    @cached_property
    def map(self) -> list[Json]:
        """Every node as one character, by kind: a level of use, or a mark if it is out of use."""
        kinds = list(map(_kind_of, self.nodes))
        common = {kind for kind, _ in Counter(kinds).most_common(_KINDS)}
        members: defaultdict[str, list[Node]] = defaultdict(list)
        for kind, node in zip(kinds, self.nodes, strict=True):
            members[kind if kind in common else "Other"].append(node)
        return [
            {
                "kind": kind,
                "cells": "".join(map(_cell_of, nodes)),
                "sequences": [node.sequence for node in nodes],
            }
            for kind, nodes in members.items()
        ]

    def search(self, words: Sequence[str], standing: str) -> list[Node]:
        """The nodes that have a standing, if one is given, and all of the words."""
        found = list(self.nodes)
        if words:
            texts = zip(found, self._texts, strict=True)
            found = [node for node, text in texts if all(word in text for word in words)]
        return [node for node in found if standing_of(node) == standing] if standing else found

    @cached_property
    def _texts(self) -> list[str]:
        return [
            " ".join(
                [
                    node.node_id,
                    node.name,
                    node.hostname,
                    node.node_type,
                    node.instance_id,
                    _kind_of(node),
                ]
                + [f"{key}={value}" for key, value in node.labels.items()]
            ).casefold()
            for node in self.nodes
        ]


def _kind_of(node: Node) -> str:
    return node.labels.get(labels.ACCELERATOR_TYPE) or (GPU if GPU in node.resources_total else CPU)


def _cell_of(node: Node) -> str:
    if mark := _MARKS.get(standing_of(node)):
        return mark
    name = GPU if GPU in node.resources_total else CPU
    total = node.resources_total.get(name, 0)
    used = 1 - node.resources_available[name] / total if total else 0
    return str(1 + int(used * (_LEVELS - 1)))
