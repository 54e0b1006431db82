"""Chooses the instances to give back. None is in the plan, or is known to be in use or reserved."""

from collections import Counter
from collections.abc import Collection, Iterator

from gcs.autoscaler.config import AnyConfig
from gcs.autoscaler.fleet import Census
from gcs.autoscaler.providers import Instance, State

Allocation = list[Instance]


def surplus(
    config: AnyConfig, census: Census, needed: Collection[str], stranded: set[str], time: float
) -> list[Allocation]:
    """What is queued or idle in vain. `time` is on the daemon's clock."""
    allocations, counts = census.allocations(), census.counts()
    queued = [members for members in allocations if all(i.id in census.queued for i in members)]
    chosen = list(_unwanted_requests(config, queued, needed, counts))

    idle = {id_: 0.0 for id_ in stranded & census.booting.keys() if id_ not in needed}
    for id_, (_, node) in census.running.items():
        if node.HasField("idle_since") and not (node.reservation_count or node.node_id in needed):
            idle[id_] = time - node.idle_since

    def least_useful_first(members: Allocation) -> tuple[bool, bool, float]:
        nodes = [census.running[i.id][1] for i in members if i.id in census.running]
        is_open = not any(node.cordoned for node in nodes)
        return members[0].id in census.running, is_open, -min(idle[i.id] for i in members)

    unused = [members for members in allocations if all(i.id in idle for i in members)]
    for members in sorted(unused, key=least_useful_first):
        name = members[0].node_type
        least, most = bounds(config, name)
        due = all(idle[i.id] >= config.idle_timeout or i.id in stranded for i in members)
        if counts[name] - len(members) >= least and (due or counts[name] > most):
            counts[name] -= len(members)
            chosen.append(members)
    return chosen


def bounds(config: AnyConfig, node_type: str) -> tuple[int, int]:
    """The fewest and most instances of a type, which may have been removed from the config."""
    kind = config.node_types.get(node_type)
    return (kind.min, kind.max) if kind else (0, 0)


def _unwanted_requests(
    config: AnyConfig, queued: list[Allocation], needed: Collection[str], counts: Counter[str]
) -> Iterator[Allocation]:
    """Nodes of one type are alike, so only their number counts. Large and new requests go first.

    One that is less than half needed goes too, and a smaller one takes its place.
    """
    spare = Counter(i.node_type for members in queued for i in members if i.id not in needed)
    queued = sorted(queued, key=lambda m: (len(m), m[0].state is State.QUEUED))[::-1]
    for share in (1.0, 0.51):
        for members in queued.copy():
            name, size = members[0].node_type, len(members)
            if min(spare[name], counts[name] - bounds(config, name)[0]) >= size * share:
                spare[name] -= size
                counts[name] -= size
                queued.remove(members)
                yield members
