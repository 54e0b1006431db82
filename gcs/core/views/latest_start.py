"""When a waiting group starts at the latest, where that follows from the cluster as it is."""

import math
from collections.abc import Collection
from itertools import islice

from gcs.core.policy.interface import SchedulingPolicy
from gcs.core.queue.queue import SchedulingQueue
from gcs.core.state.candidates import could_use
from gcs.core.state.cluster import ClusterState
from gcs.core.state.group import PendingRequest, RequestKind
from gcs.core.state.node import NodeInfo
from gcs.core.state.reservations import Readiness

_CHECKS = 20_000
"""The most pairs of a waiting group and a node that are looked at."""


def latest_start(
    state: ClusterState,
    policy: SchedulingPolicy,
    queue: SchedulingQueue,
    request: PendingRequest,
    nodes: Collection[NodeInfo],
    readiness: Readiness,
    blockers: int,
) -> float | None:
    """The time by which it has some nodes, unless a group that does not wait yet takes them."""
    if readiness.ends_by == math.inf:
        return None
    if any(not node.usable or node.record.resources_withheld for node in nodes):
        return None
    group = request.group
    # While it waits for a second group to leave, an equal may take the place of the first.
    lets_equals_in = blockers > 1 and not readiness.exclusive
    others = (other for other in queue if other.group is not group)
    for other in islice(others, _CHECKS // len(nodes)):
        is_earlier = policy.precedes(other.position, request.position)
        if not is_earlier and (not lets_equals_in or policy.outranks(group, other.group)):
            break
        if not other.group.status.infeasible and could_use(state, other, nodes):
            return None
    else:
        if next(others, None):
            return None
    has_to_stop = request.overdue or request.kind is RequestKind.DRAIN
    notices = readiness.notice + group.policy.grace_period * has_to_stop
    return max(readiness.ends_by, state.clock.now) + notices
