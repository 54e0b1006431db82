"""Nodes as the page shows them: one by one, and all together."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property

from gcs.dashboard.query import Json
from gcs.listing.nodes import NodeState, faults, free_gpus, name_of, own_labels, state_of
from gcs_common.model import labels
from gcs_common.model.quantities import CPU, GPU
from gcs_common.model.ray_names import IMPLICIT
from gcs_common.model.text import short
from gcs_protos.v1.node_pb2 import GpuStatus, Node

_KINDS = 6
_LEVELS = 4
_MARKS = {state: chr(ord("a") + index) for index, state in enumerate(NodeState)}


def describe(node: Node) -> Json:
    """One node. Each resource is a pair of what is taken and what there is."""
    return {
        "id": node.node_id,
        "name": name_of(node),
        "state": state_of(node),
        "kind": _kind_of(node),
        "resources": {
            name: (total - node.resources_available[name] if node.alive else 0, total)
            for name, total in sorted(node.resources_total.items())
        },
        "devices": [_device(node, position) for position in range(len(node.gpus_available))],
        "labels": own_labels(node),
        "address": node.address,
        "nodeType": node.node_type,
        "instance": node.instance_id,
        "deathCause": node.death_cause,
        "reservations": node.reservation_count,
        "kept": dict(sorted(node.resources_reserved.items())),
        "outsideUse": dict(sorted(node.resources_withheld.items())),
        "faults": list(faults(node)),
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
    def states(self) -> Counter[str]:
        """How many nodes are in each state."""
        return Counter(map(state_of, self.nodes))

    @cached_property
    def resources(self) -> dict[str, list[float]]:
        """For each resource of the live nodes, what is taken and what there is."""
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
    def models(self) -> list[Json]:
        """For each model of GPU, how many there are and how many are wholly free."""
        free, total = Counter[str](), Counter[str]()
        for node in self.nodes:
            if node.alive and GPU in node.resources_total:
                model = node.labels.get(labels.ACCELERATOR_TYPE, "")
                free[model] += free_gpus(node)
                total[model] += int(node.resources_total[GPU])
        return [{"model": m, "free": free[m], "total": n} for m, n in total.most_common()]

    @cached_property
    def map(self) -> Json:
        """Every node as one character, by kind: a level of use, or a mark if it is out of use."""
        kinds = list(map(_kind_of, self.nodes))
        common = {kind for kind, _ in Counter(kinds).most_common(_KINDS)}
        members: defaultdict[str, list[Node]] = defaultdict(list)
        for kind, node in zip(kinds, self.nodes, strict=True):
            members[kind if kind in common else "Other"].append(node)
        blocks = [
            {
                "kind": kind,
                "cells": "".join(map(_cell_of, nodes)),
                "sequences": [node.sequence for node in nodes],
            }
            for kind, nodes in members.items()
        ]
        used = [state for state in self.states if state != NodeState.ALIVE]
        return {"blocks": blocks, "marks": {_MARKS[NodeState(state)]: state for state in used}}

    def mention(self, node_id: str, otherwise: str = "") -> Json:
        """Enough to name a node and link to it."""
        node = self.by_id.get(node_id)
        return {"id": node_id, "name": name_of(node) if node else otherwise or short(node_id)}


def _device(node: Node, position: int) -> Json:
    measured = node.gpus[position] if position < len(node.gpus) else GpuStatus()
    return {
        "taken": 1 - node.gpus_available[position],
        "withdrawn": position in node.withdrawn_gpus,
        "busy": measured.utilization if measured.HasField("utilization") else None,
        "memory": (measured.memory_used, measured.memory_total) if measured.memory_total else None,
    }


def _kind_of(node: Node) -> str:
    return node.labels.get(labels.ACCELERATOR_TYPE) or (GPU if GPU in node.resources_total else CPU)


def _cell_of(node: Node) -> str:
    if (state := state_of(node)) is not NodeState.ALIVE:
        return _MARKS[state]
    name = GPU if GPU in node.resources_total else CPU
    total = node.resources_total.get(name, 0)
    used = 1 - node.resources_available[name] / total if total else 0
    return str(1 + int(used * (_LEVELS - 1))) if used or not node.HasField("idle_since") else "0"
