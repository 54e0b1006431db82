"""Works out what each Ray node has for the daemon, beside the other work that runs on it."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import structlog

from gcs.ray.native import Amounts, Native, Usage
from gcs_common.model.errors import InvalidArgument
from gcs_common.model.labels import POOL
from gcs_common.model.nodes import parse_node
from gcs_common.model.quantities import GPU, MEMORY
from gcs_protos.v1.node_pb2 import NodeSpec

log = structlog.get_logger()

_NOT_FOR_BUNDLES = "object_store_memory"


class Offers:
    """The live Ray nodes, as the daemon should know them."""

    def __init__(self, native: Native, pool: str) -> None:
        self.specs: dict[str, NodeSpec] = {}
        self._native, self._pool = native, pool
        self._known: set[str] = set()
        self._last_seen: dict[str, Amounts] = {}

    def update(
        self, survey: Mapping[str, Usage], pinning: Mapping[str, Amounts]
    ) -> tuple[list[NodeSpec], list[str]]:
        """Return the nodes that are new or changed, and the ids of those that have died.

        `pinning` is what each node may have given to the bridge without saying so yet.
        """
        changed, dead = self._count_nodes() if survey.keys() != self._known else ({}, [])
        for node_id in survey.keys() & self.specs.keys():
            spec = self.specs[node_id]
            seen = self._used_by_others(spec, survey[node_id], pinning.get(node_id, {}))
            # The parts of a survey are read one after another, so one alone may show a change in
            # the bridge's own groups as another's work.
            before, self._last_seen[node_id] = self._last_seen.get(node_id, seen), seen
            external = {name: min(seen[name], before[name]) for name in seen.keys() & before.keys()}
            if external != dict(spec.resources_withheld):
                # The old message may be in use on another thread.
                revised = self.specs[node_id] = changed[node_id] = NodeSpec()
                revised.CopyFrom(spec)
                revised.resources_withheld.clear()
                revised.resources_withheld.update(external)
        return list(changed.values()), dead

    def _count_nodes(self) -> tuple[dict[str, NodeSpec], list[str]]:
        nodes, joined = self._native.nodes(), {}
        for node_id in nodes.keys() - self._known:
            try:
                joined[node_id] = self.specs[node_id] = self._describe(nodes[node_id])
            except InvalidArgument as error:
                log.warning("a Ray node cannot be offered", node=node_id, cause=str(error))
        dead = [node_id for node_id in self.specs if node_id not in nodes]
        for node_id in dead:
            del self.specs[node_id]
            self._last_seen.pop(node_id, None)
        self._known = set(nodes)
        return joined, dead

    def _describe(self, node: Mapping[str, Any]) -> NodeSpec:
        resources = {k: v for k, v in node["Resources"].items() if k != _NOT_FOR_BUNDLES}
        spec = NodeSpec(
            node_id=node["NodeID"],
            resources=resources,
            labels={**node["Labels"], POOL: self._pool},
            hostname=node["NodeManagerHostname"],
            whole_loss=True,
            outlives_agent=True,
        )
        parse_node(spec)
        return spec

    def _used_by_others(self, spec: NodeSpec, usage: Usage, pinning: Amounts) -> Amounts:
        ours = Counter(pinning)
        for native_id, amounts in usage.reserved.items():
            if self._native.owns(native_id):
                ours.update(amounts)
        used = {
            name: round(total - usage.available.get(name, 0) - ours[name], 4)
            for name, total in spec.resources.items()
        }
        if MEMORY in used:
            used[MEMORY] = round(used[MEMORY])
        if used.get(GPU, 0) > 1:
            used[GPU] = math.ceil(used[GPU])
        return {name: amount for name, amount in used.items() if amount > 0}
