"""Takes nodes out of use, and back: `gcs drain`, `undrain`, `cordon`, and the like."""

import math
import time
from typing import Annotated

import typer

from gcs.cli import options, output, text
from gcs.cli.connection import connected, find_node, node_argument
from gcs.cli.wait import wait_until
from gcs_client import Client, Node, NotFound

Nodes = Annotated[list[str], node_argument("NODE...")]


@connected
def drain(
    client: Client,
    nodes: Nodes,
    deadline: Annotated[
        float | None,
        options.seconds_option("How long groups have to leave. Default: the daemon's."),
    ] = None,
    wait: Annotated[bool, typer.Option("--wait", help="Wait until its groups have left.")] = False,
    timeout: options.Timeout = None,
    as_json: options.Json = False,
) -> None:
    """Place nothing more on a node, and move its groups away, with notice, by a deadline."""
    # Sent together, so that no group moves from one of these nodes to another.
    calls = [client.api.drain_node(node, deadline) for node in _live_ids(client, nodes)]
    drained = [call.result() for call in calls]
    if wait or timeout is not None:
        _await_empty(client, drained, time.monotonic() + (math.inf if timeout is None else timeout))
    _report(drained, as_json)


@connected
def undrain(client: Client, nodes: Nodes, as_json: options.Json = False) -> None:
    """Take a drained node back into use. Groups that have not left yet stay."""
    _report([client.undrain_node(node_id) for node_id in _live_ids(client, nodes)], as_json)


@connected
def cordon(client: Client, nodes: Nodes, as_json: options.Json = False) -> None:
    """Place nothing more on a node. Its groups stay for as long as they like."""
    calls = [client.api.cordon_node(node_id) for node_id in _live_ids(client, nodes)]
    _report([call.result() for call in calls], as_json)


@connected
def uncordon(client: Client, nodes: Nodes, as_json: options.Json = False) -> None:
    """Take a cordoned node back into use. This does not undo a drain."""
    _report([client.uncordon_node(node_id) for node_id in _live_ids(client, nodes)], as_json)


@connected
def enable_gpu(
    client: Client,
    node: Annotated[str, node_argument()],
    gpu: Annotated[int, typer.Argument(help="Its number, as `gcs nodes NODE` shows it.")],
    as_json: options.Json = False,
) -> None:
    """Take a withdrawn GPU back into use, once it shows no fault."""
    record = client.enable_gpu(_live_ids(client, [node])[0], gpu)
    if as_json:
        output.print_json(record)
    else:
        output.say(f"GPU {gpu} of {_title(record)} is in use")


@connected
def enable_node(client: Client, nodes: Nodes, as_json: options.Json = False) -> None:
    """Forget the failures for which a node is avoided. This undoes no cordon or drain."""
    _report([client.enable_node(node_id) for node_id in _live_ids(client, nodes)], as_json)


def _live_ids(client: Client, typed: list[str]) -> list[str]:
    known = client.nodes()
    nodes = [find_node(known, name) for name in typed]
    for node in nodes:
        if not node.alive:
            raise NotFound(f"{_title(node)} is dead: {node.death_cause}")
    return [node.node_id for node in nodes]


def _await_empty(client: Client, nodes: list[Node], deadline: float) -> None:
    """Keep the records current until no node holds a bundle. Nodes have no watch."""

    def busy() -> list[Node]:
        return [node for node in nodes if node.alive and not node.HasField("idle_since")]

    def done(seconds: float) -> bool:
        if busy():
            time.sleep(seconds)
            latest = {node.node_id: node for node in client.nodes()}
            nodes[:] = [latest.get(n.node_id, Node(node_id=n.node_id)) for n in nodes]
        return not busy()

    with output.LiveLine() as line:
        wait_until(done, lambda: f"waiting: {_standing(busy()[0])}", deadline, line)


def _report(nodes: list[Node], as_json: bool) -> None:
    if as_json:
        output.print_each(nodes)
    else:
        output.table((), [[_standing(node)] for node in nodes])


def _standing(node: Node) -> str:
    if not node.alive:
        return f"{_title(node)} is dead"
    if not node.HasField("drain_deadline"):
        rest = "and holds nothing" if node.HasField("idle_since") else "and its groups stay"
        otherwise = "unhealthy" if node.unhealthy else "avoided" if node.avoided else "in use"
        return f"{_title(node)} is " + (f"cordoned, {rest}" if node.cordoned else otherwise)
    if node.HasField("idle_since"):
        return f"{_title(node)} is drained, and holds nothing"
    left = text.duration(round(node.drain_deadline - time.time()))
    return f"{_title(node)} is draining; its groups have {left} to leave"


def _title(node: Node) -> str:
    name = node.name or node.hostname
    return f"node {text.short(node.node_id)}" + (f" on {name}" if name else "")
