"""`gcs nodes`."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated

import typer

from gcs.cli import demand, options, output, shapes, text
from gcs.cli.connection import connected, find_node, node_argument
from gcs.cli.groups import on_node, print_groups
from gcs.cli.output import Colored
from gcs.listing import nodes as listing
from gcs.listing.nodes import Hold, NodeState
from gcs_client import Client, GangResourceRequest, Node, PermissionDenied
from gcs_common.model import labels
from gcs_common.model.quantities import CPU, GPU, MEMORY
from gcs_common.model.ray_names import IMPLICIT

_COLUMNS = (CPU, GPU, MEMORY)
_GROUPS_NAMED = 2
_COLORS = {
    NodeState.ALIVE: "green",
    NodeState.UNHEALTHY: "red",
    NodeState.AVOIDED: "red",
    NodeState.UNREACHABLE: "red",
    NodeState.DEAD: "red",
}


@connected
def nodes(
    client: Client,
    node: Annotated[str | None, node_argument("[NODE]")] = None,
    selector: Annotated[
        list[str] | None,
        options.option(
            None,
            "Only nodes that match: v, !v, in(a,b) or !in(a,b); repeatable.",
            *("--selector", "-l"),
            metavar="LABEL=VALUE",
        ),
    ] = None,
    search: Annotated[
        str, typer.Option(help="With these words in its name or labels.", metavar="WORDS")
    ] = "",
    states: Annotated[
        list[NodeState] | None,
        typer.Option("--state", help="In this state; repeatable.", case_sensitive=False),
    ] = None,
    free_gpus: Annotated[int, typer.Option(min=0, help="With so many whole GPUs free.")] = 0,
    dead: Annotated[bool, typer.Option("--all", "-a", help="Also those that died lately.")] = False,
    as_json: options.Json = False,
) -> None:
    """List nodes, or show one with its devices and groups. Amounts are used/total."""
    terms = labels.parse_selector(options.parse_pairs(selector or (), "--selector"), "--selector")
    if node is not None:
        _describe(client, find_node(client.nodes(), node), as_json)
        return
    found = listing.search(client.nodes(), search, terms, free_gpus)
    listed = listing.in_states(found, states or (list(NodeState) if dead else ()))
    if as_json:
        output.print_json(listed)
    elif listed:
        print_nodes(listed, _fetch_reserved_for(client, listed))
    elif terms or search or states or free_gpus:
        typer.echo("No node matches.", err=True)
    else:
        typer.echo("No nodes found. `gcs node` adds this machine.", err=True)


def reserved_for(requests: Sequence[GangResourceRequest], namespace: str) -> dict[str, list[str]]:
    """By node id, the names of the waiting groups that have a reservation there."""
    names = defaultdict(list)
    for request in requests:
        for node_id in shapes.reserved_nodes(request.reservation):
            names[node_id].append(demand.title(request, namespace))
    return names


def print_nodes(listed: Sequence[Node], waiting: Mapping[str, list[str]], indent: int = 0) -> None:
    """Print a table of nodes. `waiting` comes from `reserved_for`."""
    offered = [name for name in _COLUMNS if any(name in n.resources_total for n in listed)]
    reserving = any(node.reservation_count for node in listed)
    columns = ("ID", "NAME", "STATE", *map(str.upper, offered), *["RESERVED"] * reserving)
    rows: list[output.Row] = []
    for node in listed:
        others = sorted(name for name in node.resources_total if name not in _COLUMNS)
        others = [name for name in others if not name.startswith(IMPLICIT)]
        rest = [f"{name}={_use(node, name)}" for name in others] + [_own_labels(node)]
        uses = [_use(node, name) for name in offered]
        uses += [_reserved(node, waiting) or "-"] * reserving
        name = node.name or node.hostname or "-"
        rows.append([text.short(node.node_id), name, state(node), *uses, " ".join(rest)])
    output.table((*columns, "OTHER RESOURCES AND LABELS"), rows, indent)
    for node in listed:
        for fault in listing.faults(node) if node.alive else ():
            output.say(f"{node.name or text.short(node.node_id)}: {fault}", indent)


def state(node: Node) -> Colored:
    """A node's state, as a cell."""
    known = listing.state_of(node)
    return Colored(known.name, _COLORS.get(known, "yellow"))


def _gpu_rows(node: Node) -> Iterator[output.Row]:
    for position, (gpu, free) in enumerate(zip(node.gpus, node.gpus_available, strict=False)):
        held = "withdrawn" if position in node.withdrawn_gpus else text.amount(GPU, 1 - free)
        busy = f"{gpu.utilization:.0%}" if gpu.HasField("utilization") else "-"
        memory = "/".join(text.amount(MEMORY, n) for n in (gpu.memory_used, gpu.memory_total))
        yield [str(position), held, busy, memory if gpu.memory_total else "-", gpu.uuid or "-"]


def _fetch_reserved_for(client: Client, listed: Sequence[Node]) -> dict[str, list[str]]:
    if not any(node.reservation_count for node in listed):
        return {}
    return reserved_for(client.pending_resource_requests(), client.api.namespace)


def _reserved(node: Node, waiting: Mapping[str, list[str]]) -> str:
    """What is kept free so far, and for whom. A token may not see all of those groups."""
    if not node.reservation_count:
        return ""
    names = waiting.get(node.node_id, [])[:_GROUPS_NAMED]
    if (others := node.reservation_count - len(names)) > 0:
        names.append(text.count(others, "other group" if names else "group"))
    return f"{text.amounts(node.resources_reserved)} for {', '.join(names)}".lstrip()


def _use(node: Node, name: str) -> str:
    if not (total := node.resources_total.get(name)):
        return "-"
    used = total - node.resources_available.get(name, 0) if node.alive else 0
    return f"{text.amount(name, used)}/{text.amount(name, total)}"


def _own_labels(node: Node) -> str:
    return text.pairs(listing.own_labels(node))


def _is_confined(client: Client) -> bool:
    """Only a user's token, which sees one namespace, may list nodes and not autoscalers."""
    return isinstance(client.api.list_autoscalers().exception(), PermissionDenied)


def _describe(client: Client, node: Node, as_json: bool) -> None:
    if as_json:
        output.print_json(node)
        return
    drain = ""
    if node.alive and node.HasField("drain_deadline"):
        left = text.duration(int(node.drain_deadline - time.time()))
        drain = f"by {node.drained_by} at {text.moment(node.drain_time)}; groups have {left} left"
    devices = (f"{i}: {text.amount(GPU, 1 - free)}" for i, free in enumerate(node.gpus_available))
    records = client.api.list_groups(all_namespaces=True).result()
    tenants = list(listing.tenants(records, node.node_id))
    claimants = (shapes.title(t.group) for t in tenants if t.hold is Hold.CLAIMED)
    is_hidden = listing.has_others(node, tenants) and _is_confined(client)
    facts: dict[str, output.Cell] = {
        "ID": node.node_id,
        "Name": node.name,
        "Host": node.hostname,
        "State": state(node),
        "Died": node.death_cause,
        "Faults": "; ".join(listing.faults(node)),
        "Cordoned": f"by {node.cordoned_by}" if node.cordoned else "",
        "Drained": drain,
        "Idle for": text.age(node.idle_since) if node.HasField("idle_since") else "",
        "Address": node.address,
        "Node type": node.node_type,
        "Instance": node.instance_id,
        "Labels": _own_labels(node),
        "In use": " ".join(f"{name}={_use(node, name)}" for name in sorted(node.resources_total)),
        "Reserved": _reserved(node, _fetch_reserved_for(client, [node])),
        "Claimed by": text.some(list(dict.fromkeys(claimants))),
        "Hidden": listing.HIDDEN * is_hidden,
        "Each GPU": "" if node.gpus else ", ".join(devices),
    }
    output.table((), [fact for fact in facts.items() if fact[1]])
    if rows := list(_gpu_rows(node)):
        print()
        output.table(("GPU", "HELD", "BUSY", "MEMORY", "UUID"), rows)
    if groups := on_node(records, node.node_id):
        print()
        output.heading("Groups")
        print_groups(groups, namespaces=True, indent=2)
