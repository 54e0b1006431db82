"""Where bundles can go: nodes, capacity and geometry, with nothing of groups, time or queues.

`search` proposes a placement and changes nothing; `Cluster.take` checks and applies it:

    match run_to_end(search(cluster, option)):
        case Found(slots):
            cluster.take(option.bundles, slots)

`diagnose` says why an option does not fit, and `repair_constraints` what survivors impose.

    candidate   an option to place or repair, with the arguments of its search
    cluster     takes and releases capacity; `node`, `table` and `catalog` hold its state
    problem     the input of one search, with its view of the nodes
    identical   lays out copies of one bundle over the topology
    mixed       places unlike bundles in a `draft`: greedily, then with `matching` or `exhaustive`
    vacancy     the cluster if some occupants left; `layout` checks slots from elsewhere
    vacated     the cluster if all occupants of a kind left, kept from one search to the next
    packing     chooses among the nodes and devices that fit, by the `profile` of past demand
"""

from gcs.core.placement.candidate import Candidate
from gcs.core.placement.cluster import Cluster
from gcs.core.placement.diagnosis import Diagnosis, diagnose
from gcs.core.placement.node import Slot
from gcs.core.placement.repair import repair_constraints
from gcs.core.placement.search import (
    DEFAULT_BUDGET,
    Found,
    NoFit,
    Outcome,
    Search,
    Undecided,
    search,
)

__all__ = [
    "DEFAULT_BUDGET",
    "Candidate",
    "Cluster",
    "Diagnosis",
    "Found",
    "NoFit",
    "Outcome",
    "Search",
    "Slot",
    "Undecided",
    "diagnose",
    "repair_constraints",
    "search",
]
