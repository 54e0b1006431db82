"""`gcs list`."""

from collections.abc import Sequence
from enum import StrEnum
from fnmatch import fnmatchcase
from typing import Annotated

import typer

from gcs.cli import options, output, shapes, text
from gcs.cli.connection import Record, connected, find_node
from gcs.listing import groups as listing
from gcs_client import Client
from gcs_common.model.text import normal

_FILTERS = "Filters"


class LiveState(StrEnum):
    """The states of a live group."""

    PENDING = "pending"
    PREPARED = "prepared"
    CREATED = "created"
    RESCHEDULING = "rescheduling"
    PAUSED = "paused"


@connected
def list_groups(
    client: Client,
    all_namespaces: options.AllNamespaces = False,
    state: Annotated[
        list[LiveState] | None,
        options.option(_FILTERS, "In this state; repeatable.", case_sensitive=False),
    ] = None,
    standing: Annotated[
        list[listing.Standing] | None,
        options.option(_FILTERS, "That fares so; repeatable.", case_sensitive=False),
    ] = None,
    search: Annotated[
        str, options.option(_FILTERS, "With these words in its namespace/name.", metavar="WORDS")
    ] = "",
    name: Annotated[
        str | None, options.option(_FILTERS, "With a name such as 'train-*'.", metavar="PATTERN")
    ] = None,
    owner: Annotated[
        str | None, options.option(_FILTERS, "Made with the token of this name.")
    ] = None,
    node: Annotated[str | None, options.option(_FILTERS, "With a bundle on this node.")] = None,
    on_fallback: Annotated[
        bool, options.option(_FILTERS, "On any option but the primary.", "--on-fallback")
    ] = False,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Print only ids.")] = False,
    as_json: options.Json = False,
) -> None:
    """List live groups, oldest first."""
    records = client.api.list_groups(all_namespaces=all_namespaces).result()
    if state:
        states = {Record.State.Value(wanted.name) for wanted in state}
        records = [record for record in records if record.state in states]
    if standing:
        records = [record for record in records if listing.standing_of(record) in standing]
    if search:
        found = {group.id for group in listing.search(map(listing.summarize, records), search)}
        records = [record for record in records if record.placement_group_id in found]
    if name is not None:
        name = normal(name)
        records = [r for r in records if r.name == name or fnmatchcase(r.name, name)]
    if owner is not None:
        records = [record for record in records if record.owner == normal(owner)]
    if node is not None:
        records = on_node(records, find_node(client.nodes(), node).node_id)
    if on_fallback:
        records = [record for record in records if record.active_option_index]
    if as_json:
        output.print_json(records)
    elif quiet:
        output.table((), ([record.placement_group_id] for record in records))
    elif records:
        print_groups(records, all_namespaces)
    else:
        scope = "" if all_namespaces else f" in the namespace {client.api.namespace!r}"
        typer.echo(f"No groups found{scope}.", err=True)


def on_node(records: Sequence[Record], node_id: str) -> list[Record]:
    """The groups that have a bundle on a node."""
    return [r for r in records if any(endpoint.node_id == node_id for endpoint in r.endpoints)]


def print_groups(records: Sequence[Record], namespaces: bool, indent: int = 0) -> None:
    """Print a table of groups."""
    columns = ("NAMESPACE", "ID", "NAME", "OWNER", "STATE", "AGE", "PLACEMENT")
    rows = (
        (
            record.namespace,
            text.short(record.placement_group_id),
            record.name or "-",
            record.owner or "-",
            shapes.state(record),
            text.age(record.create_time),
            shapes.standing(record),
        )
        for record in records
    )
    first = 0 if namespaces else 1
    output.table(columns[first:], (row[first:] for row in rows), indent)
