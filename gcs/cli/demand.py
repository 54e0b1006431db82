"""`gcs demand`."""

from collections.abc import Iterator, Sequence

import typer

from gcs.cli import options, output, shapes, text
from gcs.cli.connection import connected
from gcs.cli.output import Colored
from gcs.listing.groups import stalled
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
    reserving = any(r.HasField("reservation") or r.lapsed_reservations for r in requests)
    for request in requests:
        first: output.Row = (
            f"{request.place:,}",
            title(request, namespace),
            GangResourceRequest.Kind.Name(request.kind),
            str(request.priority),
            text.duration(int(request.waiting_seconds)),
            *([_reservation(request)] if reserving else ()),
        )
        for need in _needs(request):
            rows.append((*first, need))
            first = [""] * len(first)
    columns = ("PLACE", "GROUP", "KIND", "PRIORITY", "WAITED", *["RESERVED"] * reserving, "ANY OF")
    output.table(columns, rows, indent)


def title(request: GangResourceRequest, namespace: str) -> str:
    """A waiting group's name, after its namespace if that is another."""
    name = request.name or text.short(request.placement_group_id)
    return name if request.namespace == namespace else f"{request.namespace}/{name}"


def _reservation(request: GangResourceRequest) -> Colored:
    nodes, wrong = len(shapes.reserved_nodes(request.reservation)), stalled(request)
    facts = filter(None, (text.count(nodes, "node") if nodes else "", wrong))
    return Colored(", ".join(facts) or "-", "red" if wrong else None)


def _needs(request: GangResourceRequest) -> Iterator[str]:
    indexes: Sequence[int] = range(len(request.options))
    allowed = request.allowed_options
    if request.kind != GangResourceRequest.NEW:
        indexes = allowed
    if request.HasField("missing"):
        refused = request.active_option_index not in allowed
        yield f"lost: {shapes.option(request.missing.option)}{', over quota' * refused}"
        indexes = indexes if request.may_move else ()
    for index in indexes[:_OPTIONS_SHOWN]:
        # The primary never waits. Of a fallback, the request does not say which holds it back.
        causes = ["over quota"] * request.over_quota + ["not yet allowed"] * bool(index)
        held_back = "" if index in allowed else f", {' or '.join(causes)}"
        yield f"{index}: {shapes.option(request.options[index])}{held_back}"
    if len(indexes) > _OPTIONS_SHOWN:
        yield f"and {len(indexes) - _OPTIONS_SHOWN} more"
    if not (indexes or request.HasField("missing")):
        yield "nothing that its quota allows"
    if request.barred_models:
        yield f"not on {text.some(request.barred_models)}, where its team is at its limit"
    if request.new_nodes_only:
        yield "only on new nodes: what is free is guaranteed to other teams"
