"""Connects a command to the daemon, and finds the groups and nodes that its arguments name."""

import shlex
import sys
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Annotated, Any

import typer

import gcs_client
from gcs.cli import options, text
from gcs.cli.output import LiveLine
from gcs_client import Api, Client, Node, PlacementGroupTableData
from gcs_common.model.errors import FailedPrecondition, GcsError, InvalidArgument, NotFound, quote
from gcs_common.model.requirements import DEFAULT_NAMESPACE
from gcs_common.model.text import normal

Record = PlacementGroupTableData

_CONNECT_SECONDS = 5.0
_OUTAGE_POLL_SECONDS = 2.0
_COMPLETION_SECONDS = 1.0
_SHORTEST_PREFIX = 4


def connect(
    address: options.Address = None,
    token: options.Token = None,
    namespace: options.Namespace = DEFAULT_NAMESPACE,
) -> Client:
    """Connect to the daemon, and say what is wrong while that takes long."""
    client = Client(address, token=token, namespace=namespace)
    with LiveLine() as line:
        waiting = f"waiting for the daemon at {client.api.target.addresses[0]}"
        client.api.open(_CONNECT_SECONDS, lambda: line.show(waiting))
    if line.visible:
        threading.Thread(target=_report_outages, args=[client.api], daemon=True).start()
    return client


def _report_outages(api: Api) -> None:
    """Calls are repeated while the daemon is away, which would otherwise look like a hang."""
    reported = False
    while True:
        time.sleep(_OUTAGE_POLL_SECONDS)
        if (outage := api.outage) and not reported:
            print(f"gcs: {text.plain(str(outage))}; trying again", file=sys.stderr)
        reported = outage is not None


connected = options.provide("client", connect)
"""Gives a command the connection's options in place of its `client: Client`."""


def find_group(client: Client, typed: str) -> Record:
    """The group with a name, an id or the start of an id. It may have been removed lately."""
    try:
        group = client.api.get_group(typed, abbreviated=True).result()
    except NotFound as error:
        _refuse_job_without_group(client, typed)
        raise NotFound(f"{error}. `gcs list -A` shows all groups") from None
    if group.state == Record.REMOVED and group.name == normal(typed):
        _refuse_job_without_group(client, typed)
    return group


def _refuse_job_without_group(client: Client, typed: str) -> None:
    """Whoever names a live job does not mean the group of an earlier one."""
    try:
        job = client.api.get_job(typed).result()
    except GcsError:
        return
    if job.end_time or job.placement_group_id:
        return
    what = (
        "an array, whose members each have a group"
        if job.array.submitted
        else f"a job that has no group yet: it is {job.reason}"
    )
    word = shlex.quote(typed)
    raise FailedPrecondition(
        f"{quote(typed)} is {what}. `gcs jobs {word}` shows it, and `gcs cancel {word}` ends it"
    )


def find_node(nodes: list[Node], typed: str) -> Node:
    """The node with an id, a name, a host name or the start of an id. A live one comes first."""
    found = (
        [node for node in nodes if node.node_id == typed]
        or [node for node in nodes if typed and node.alive and node.name == normal(typed)]
        or [node for node in nodes if typed and normal(typed) in (node.name, node.hostname)]
        or [n for n in nodes if len(typed) >= _SHORTEST_PREFIX and n.node_id.startswith(typed)]
    )
    if not found:
        raise NotFound(f"no node is called {quote(typed)}. `gcs nodes` shows them")
    found = [node for node in found if node.alive] or found[-1:]
    if len(found) > 1:
        ids = text.some([node.node_id for node in found])
        raise InvalidArgument(f"{quote(typed)} could be {len(found):,} nodes; give an id: {ids}")
    return found[0]


def complete(ctx: typer.Context, names: Callable[[Client], Iterable[str]]) -> list[str]:
    """Offer a shell some names. It puts them on the command line unquoted, so only plain ones."""
    address, token, namespace = map(ctx.params.get, ("address", "token", "namespace"))
    with suppress(GcsError):
        client = gcs_client.connect(
            address, token=token, namespace=namespace or "", timeout=_COMPLETION_SECONDS
        )
        return sorted({name for name in names(client) if name and shlex.quote(name) == name})
    return []


def _complete_groups(ctx: typer.Context) -> list[str]:
    def names(client: Client) -> Iterable[str]:
        records = client.api.list_groups().result()
        return (record.name or text.short(record.placement_group_id) for record in records)

    return complete(ctx, names)


def _complete_nodes(ctx: typer.Context) -> list[str]:
    def names(client: Client) -> Iterable[str]:
        nodes = [node for node in client.nodes() if node.alive]
        return (
            word
            for node in nodes
            for word in (node.name or node.hostname, text.short(node.node_id))
        )

    return complete(ctx, names)


def group_argument(metavar: str = "GROUP") -> Any:
    """An argument that `find_group` resolves."""
    meaning = "A name, an id, or the start of an id."
    return typer.Argument(metavar=metavar, help=meaning, autocompletion=_complete_groups)


def node_argument(metavar: str = "NODE") -> Any:
    """An argument that `find_node` resolves."""
    meaning = "A name, an id, or the start of an id."
    return typer.Argument(metavar=metavar, help=meaning, autocompletion=_complete_nodes)


Group = Annotated[str, group_argument()]
Groups = Annotated[list[str], group_argument("GROUP...")]
