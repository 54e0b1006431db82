"""`gcs demand`."""

from collections.abc import Iterator, Sequence

import typer

from gcs.cli import options, output, shapes, text
from gcs.cli.connection import connected
from gcs_client import Client, GangResourceRequest

_OPTIONS_SHOWN = 4


@connected
def demand(client: Client, as_json: options.Json = False) -> None:
    """List what is waiting in every namespace, in the order of the queue, as autoscalers see it."""
    requests = client.pending_resource_requests()
    if as_json:
        output.print_json(requests)
    elif requests:
        print_demand(requests, client.api.namespace)
    else:
        typer.echo("Nothing is waiting.", err=True)


def print_demand(requests: Sequence[GangResourceRequest], namespace: str, indent: int = 0) -> None:
    """Print a table of demand, with a line for each thing that would satisfy a group."""
    rows = []
    for request in requests:
        name = request.name or text.short(request.placement_group_id)
        first = (
            name if request.namespace == namespace else f"{request.namespace}/{name}",
            GangResourceRequest.Kind.Name(request.kind),
            str(request.priority),
            text.duration(int(request.waiting_seconds)),
        )
        for need in _needs(request):
            rows.append((*first, need))
            first = ("", "", "", "")
    output.table(("GROUP", "KIND", "PRIORITY", "WAITED", "ANY OF"), rows, indent)


def _needs(request: GangResourceRequest) -> Iterator[str]:
    indexes: Sequence[int] = range(len(request.options))
    if request.kind != GangResourceRequest.NEW:
        indexes = request.allowed_options
    if request.HasField("missing"):
        yield f"lost: {shapes.option(request.missing.option)}"
        indexes = indexes if request.may_move else ()
    for index in indexes[:_OPTIONS_SHOWN]:
        later = "" if index in request.allowed_options else ", not yet allowed"
        yield f"{index}: {shapes.option(request.options[index])}{later}"
    if len(indexes) > _OPTIONS_SHOWN:
        yield f"and {len(indexes) - _OPTIONS_SHOWN} more"
