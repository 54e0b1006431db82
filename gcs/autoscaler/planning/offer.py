"""A node type as the planner sees it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

from gcs.core.placement import Cluster
from gcs_common.model import limits
from gcs_common.model.labels import NODE_ID
from gcs_common.model.quantities import CPU, GPU, MEMORY, Resources, parse_resources
from gcs_common.model.requirements import Bundle

COST_BITS = 320
"""No sum of costs is this long."""


@dataclass(frozen=True, eq=False)
class Offer:
    """A node type, and how many more of it may be launched."""

    name: str
    resources: Mapping[str, float]
    labels: Mapping[str, str]
    price: float
    most: int
    least: int = 0
    """How many must be launched even for no gang."""
    booting: Sequence[str] = ()
    """The ids of the instances that have been launched and have yet to register."""
    shortage: str = ""
    """Why `most` is lower than the config allows, if it is."""
    delayed: Sequence[str] = ()
    """The ids of further instances, which have been queued for too long to count on."""

    @cached_property
    def units(self) -> Resources:
        """Its resources, as the core counts them."""
        return parse_resources(self.resources, "resources", limits.RESOURCES_PER_NODE)

    @cached_property
    def cost(self) -> int:
        """One number whose sums order purchases by price, then GPUs, nodes, CPUs and memory."""
        units, cost = dict(self.units), round(self.price * 1e6)
        for lesser in (units.get(GPU, 0), 1, units.get(CPU, 0), units.get(MEMORY, 0)):
            cost = (cost << 64) + lesser
        return cost

    @cached_property
    def copies(self) -> Callable[[Bundle, int], int]:
        """Says how many of a bundle one such node holds, counting up to a given number."""
        specimen = Cluster()
        self.add_to(specimen, "")
        return cache(specimen.copies)

    def add_to(self, cluster: Cluster, node_id: str) -> None:
        """Give a cluster one such node."""
        cluster.add_node(node_id, self.units, {**self.labels, NODE_ID: node_id}, launched=True)
