"""Builds clusters and options briefly, and checks placements without the code under test."""

from collections import Counter, defaultdict
from itertools import combinations

from gcs.core.placement import Cluster, Found, Slot, search
from gcs.core.slicing import run_to_end
from gcs_common.model.labels import NODE_ID, parse_selector
from gcs_common.model.quantities import GPU, UNIT, parse_resources
from gcs_common.model.requirements import STRATEGIES, Bundle, Level, OptionSpec
from gcs_protos.v1.spec_pb2 import PACK, SPREAD, STRICT_PACK, STRICT_SPREAD


def node(labels=None, **amounts):
    return parse_resources(amounts, "node"), labels or {}


def bundle(selector=None, **amounts):
    return Bundle(parse_resources(amounts, "bundle"), parse_selector(selector or {}, "selector"))


def cpus(*amounts):
    return [bundle(CPU=amount) for amount in amounts]


def gpus(*amounts):
    return [bundle(GPU=amount) for amount in amounts]


def option(bundles, strategy="PACK", **topology):
    levels = tuple(Level(label, STRATEGIES[name]) for label, name in topology.items())
    return OptionSpec(tuple(bundles), STRATEGIES[strategy], levels)


def cluster_of(**nodes):
    cluster = Cluster()
    for node_id, (total, labels) in nodes.items():
        cluster.add_node(node_id, total, {**labels, NODE_ID: node_id})
    return cluster


def find(cluster, wanted, **variant):
    return run_to_end(search(cluster, wanted, **variant))


def place(cluster, wanted):
    """Observe, search and take, as the scheduler does; return the slots."""
    cluster.observe(wanted)
    outcome = find(cluster, wanted)
    assert isinstance(outcome, Found), outcome
    assert cluster.take(wanted.bundles, outcome.slots)
    return outcome.slots


def where(slots):
    return [slot.node_id for slot in slots]


def within_capacity(nodes, held):
    """Whether (bundle, slot) pairs match their nodes' labels and overdraw no node or device."""
    used = Counter()
    for (resources, selector), (node_id, devices) in held:
        total, labels = nodes[node_id]
        if not all(term.matches({**labels, NODE_ID: node_id}) for term in selector):
            return False
        gpu = dict(resources).get(GPU, 0)
        if len(set(devices)) != -(-gpu // UNIT):
            return False
        limits = dict(total) | dict.fromkeys(range(dict(total).get(GPU, 0) // UNIT), UNIT)
        for what, units in [*resources, *((device, min(gpu, UNIT)) for device in devices)]:
            used[node_id, what] += units
            if used[node_id, what] > limits.get(what, 0):
                return False
    return True


def obeys(nodes, wanted, node_ids):
    """Whether bundles on these nodes keep to the strict strategies, as the manual words them."""
    levels = [*wanted.topology, Level(NODE_ID, wanted.strategy)]
    paths = [
        tuple({**nodes[node_id][1], NODE_ID: node_id}.get(label) for label, _ in levels)
        for node_id in node_ids
    ]
    if any(None in path for path in paths):
        return False
    scope = 0
    for depth, (_, strategy) in enumerate(levels, 1):
        if strategy == STRICT_SPREAD and len({path[:depth] for path in paths}) < len(paths):
            return False
        if strategy == STRICT_PACK:
            inside = defaultdict(set)
            for path in paths:
                inside[path[:scope]].add(path[:depth])
            if any(len(domains) > 1 for domains in inside.values()):
                return False
        if strategy not in (PACK, STRICT_PACK):
            assert strategy in (SPREAD, STRICT_SPREAD)
            scope = depth
    return True


def brute_force(nodes, wanted, slots, others, open_nodes):
    """Whether the empty `slots` can be filled on `open_nodes`, by trying every node and device."""
    held = [(bundle, slot) for bundle, slot in zip(wanted.bundles, slots, strict=True) if slot]
    if not within_capacity(nodes, others + held):
        return False
    if not obeys(nodes, wanted, [slot.node_id for _, slot in held]):
        return False
    if None not in slots:
        return True
    index = slots.index(None)
    width = -(-dict(wanted.bundles[index].resources).get(GPU, 0) // UNIT)
    return any(
        brute_force(
            nodes,
            wanted,
            [*slots[:index], Slot(node_id, devices), *slots[index + 1 :]],
            others,
            open_nodes,
        )
        for node_id in open_nodes
        for devices in combinations(range(dict(nodes[node_id][0]).get(GPU, 0) // UNIT), width)
    )
