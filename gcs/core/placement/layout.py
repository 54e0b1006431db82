"""Checks slots that did not come from a search against an option's topology."""

from collections import defaultdict
from collections.abc import Iterable

from gcs.core.placement.cluster import Cluster
from gcs.core.placement.node import Slot
from gcs.core.placement.problem import effective_strategies
from gcs_common.model.labels import NODE_ID, POOL
from gcs_common.model.requirements import OptionSpec
from gcs_protos.v1.spec_pb2 import STRICT_PACK, STRICT_SPREAD


def is_laid_out(cluster: Cluster, option: OptionSpec, slots: Iterable[Slot]) -> bool:
    """Whether bundles in these slots keep to one pool and to the strict strategies."""
    levels = [POOL, *(level.label for level in option.topology), NODE_ID]
    labels = [{**cluster.node(node_id).labels, NODE_ID: node_id} for node_id, _ in slots]
    if any(label not in node for label in levels[1:] for node in labels):
        return False
    paths = [tuple(map(node.get, levels)) for node in labels]
    for depth, strategy in enumerate([STRICT_PACK, *effective_strategies(option)]):
        children = defaultdict(list)
        for path in paths:
            children[path[:depth]].append(path[depth])
        for values in children.values():
            allowed = {STRICT_PACK: 1, STRICT_SPREAD: len(values)}.get(strategy)
            if allowed and len(set(values)) != allowed:
                return False
    return True
