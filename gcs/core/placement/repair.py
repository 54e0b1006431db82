"""What a group's surviving bundles impose on the lost ones."""

from collections.abc import Sequence

from gcs.core.placement.cluster import Cluster
from gcs.core.placement.node import Slot
from gcs.core.placement.problem import effective_strategies
from gcs_common.model.labels import NODE_ID
from gcs_common.model.requirements import OptionSpec
from gcs_protos.v1.demand_pb2 import LabelConstraint
from gcs_protos.v1.spec_pb2 import STRICT_PACK, STRICT_SPREAD


def repair_constraints(
    cluster: Cluster, option: OptionSpec, fixed: Sequence[Slot | None]
) -> list[LabelConstraint]:
    """The nodes and topology values that the bundles missing from `fixed` must use or avoid."""
    rows = cluster.catalog.rows
    ids = {slot.node_id for slot in fixed if slot and slot.node_id in rows}
    survivors = [cluster.blank.nodes[rows[node_id]] for node_id in ids]
    labels = [*(level.label for level in option.topology), NODE_ID]
    constraints = []
    for label, strategy in zip(labels, effective_strategies(option), strict=True):
        if survivors and strategy in (STRICT_PACK, STRICT_SPREAD):
            values = sorted(ids if label == NODE_ID else {node.labels[label] for node in survivors})
            use, avoid = (values, []) if strategy == STRICT_PACK else ([], values)
            constraints.append(LabelConstraint(label=label, use=use, avoid=avoid))
    return constraints
