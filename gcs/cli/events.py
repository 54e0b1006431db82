"""`gcs events`."""

from typing import Annotated

import typer

from gcs.cli import options, output, text
from gcs.cli.connection import connect
from gcs_client import ClusterEvent

_ROWS = 100
_NAMING = "A name, 'the-start-of-names*', or the start of an id."


def events(
    since: Annotated[float | None, options.moment_option("Default: the oldest kept.")] = None,
    until: Annotated[float | None, options.moment_option("Not included. Default: now.")] = None,
    kind: Annotated[
        list[str] | None,
        typer.Option(help="Such as evicted, removed, job-failed or node-died.", metavar="A,B"),
    ] = None,
    group: Annotated[str | None, typer.Option(help=f"Of a group or job. {_NAMING}")] = None,
    node: Annotated[str | None, typer.Option(help=f"Of or on a node. {_NAMING}")] = None,
    person: Annotated[
        str | None, typer.Option(help="Asked for, or owned, by the token of this name.")
    ] = None,
    namespace: Annotated[
        str | None, typer.Option("--namespace", "-n", help="Only this team. Default: all.")
    ] = None,
    limit: Annotated[
        int | None, typer.Option(min=0, help=f"The most to list; 0 is all. Default: {_ROWS}.")
    ] = None,
    as_json: options.Json = False,
    address: options.Address = None,
    token: options.Token = None,
) -> None:
    """Show what has happened to groups, jobs, nodes and quotas, the latest last.

    A time is a duration ago, such as 12h, or a date or time in the local zone.

    \b
    Examples:
      gcs events --since 12h --kind evicted,removed
      gcs events --node gpu-07
    """
    most = _ROWS if limit is None else limit
    with connect(address, token) as client:
        found = client.events(
            since=since,
            until=until,
            kind=",".join(kind or ()),
            namespace=namespace,
            group=group,
            node=node,
            person=person,
            limit=most + 1 if most else None,
        )
    if most and len(found) > most:
        del found[most:]
        typer.echo(f"These are the latest {most:,}. --limit 0 lists all.", err=True)
    if as_json:
        output.print_json(found[::-1])
    elif found:
        output.table(("TIME", "KIND", "SUBJECT", "NODES", "EVENT"), map(_row, reversed(found)))
    else:
        typer.echo("No events found.", err=True)


def _row(event: ClusterEvent) -> output.Row:
    nodes = [node.name or text.short(node.node_id) for node in event.nodes]
    name = event.name or text.short(event.job_id or event.placement_group_id)
    subject = "/".join(filter(None, (event.namespace, name))) or nodes.pop()
    kind = ClusterEvent.Kind.Name(event.kind).lower().replace("_", "-")
    return text.moment(event.time), kind, subject, text.some(nodes, 1) or "-", event.description
