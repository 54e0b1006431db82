"""`gcs usage`."""

from collections.abc import Sequence
from typing import Annotated

import typer

from gcs.cli import options, output, text
from gcs.cli.connection import connect
from gcs_common.model.errors import InvalidArgument
from gcs_common.model.quantities import CPU, GPU, MEMORY
from gcs_protos.v1.quota_service_pb2 import UsageRecord

_USUAL = (GPU, CPU, MEMORY)


def usage(
    since: Annotated[float | None, options.moment_option("Default: the beginning.")] = None,
    until: Annotated[float | None, options.moment_option("Not included. Default: now.")] = None,
    by: Annotated[
        list[str] | None,
        typer.Option(help="Any of namespace, owner and model. Default: namespace.", metavar="A,B"),
    ] = None,
    namespace: Annotated[
        str | None, typer.Option("--namespace", "-n", help="Only this team. Default: all.")
    ] = None,
    as_json: options.Json = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV, for spreadsheets.")] = False,
    address: options.Address = None,
    token: options.Token = None,
) -> None:
    """Show the resource-hours that groups have held, whether or not they still exist.

    A time is a duration ago, such as 7d, or a date or time in the local zone, such as 2027-01-31
    or '2027-01-31 09:30'. A date means the start of that day.

    \b
    Examples:
      gcs usage --since 7d --by namespace,owner,model
      gcs usage --since 2027-01-01 --until 2027-02-01 --csv
    """
    if as_json and as_csv:
        raise InvalidArgument("--json and --csv cannot both be given")
    fields = list(
        dict.fromkeys(f.strip().lower() for f in ",".join(by or ["namespace"]).split(","))
    )
    with connect(address, token) as client:
        records = client.usage(since, until, by=fields, namespace=namespace)
    records.sort(key=lambda record: [getattr(record, field) for field in fields])
    held = {resource for record in records for resource in record.hours}
    resources = [*(r for r in _USUAL if as_csv or r in held), *sorted(held.difference(_USUAL))]
    if as_json:
        output.print_json(records)
    elif as_csv:
        titles = [f"{_unit(resource).replace(' ', '_')}_hours" for resource in resources]
        rows = (
            [*(getattr(r, f) for f in fields), *(round(_hours(r, name), 6) for name in resources)]
            for r in records
        )
        output.print_csv([*fields, *titles], rows)
    elif records:
        _print_table(records, fields, resources)
    else:
        typer.echo("Nothing was used in that period.", err=True)
    if (resolution := max((record.resolution for record in records), default=0)) > 1:
        note = f"use within {text.duration(resolution)} of an end of this period is estimated"
        typer.echo(f"Older usage is kept in less detail: {note}.", err=True)


def _print_table(records: Sequence[UsageRecord], fields: list[str], resources: list[str]) -> None:
    rows = [[getattr(record, field) or "-" for field in fields] for record in records]
    rows += [["total", *[""] * (len(fields) - 1)]] * (len(records) > 1)
    titles = [field.upper() for field in fields]
    for resource in resources:
        hours = [_hours(record, resource) for record in records]
        column = [f"{_unit(resource)}-HOURS".upper(), *map(_figure, [*hours, sum(hours)])]
        title, *cells = (cell.rjust(max(map(len, column))) for cell in column)
        titles.append(title)
        rows = [[*row, cell] for row, cell in zip(rows, cells, strict=False)]
    output.table(titles, rows)


def _unit(resource: str) -> str:
    return f"{MEMORY} GiB" if resource == MEMORY else resource


def _hours(record: UsageRecord, resource: str) -> float:
    return record.hours.get(resource, 0.0) / (2**30 if resource == MEMORY else 1)


def _figure(hours: float) -> str:
    return f"{hours:,.2f}" if hours >= 0.005 else "<0.01" if hours else "-"
