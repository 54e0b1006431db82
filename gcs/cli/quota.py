"""`gcs quota`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from pathlib import Path
from typing import Annotated, Any

import typer

from gcs.cli import options, output, text
from gcs.cli.connection import connect
from gcs.cli.output import Colored
from gcs.config.amounts import parse_seconds
from gcs.listing import teams as listing
from gcs_common.model.errors import InvalidArgument, NotFound, quote
from gcs_common.model.text import normal
from gcs_protos.v1.quota_pb2 import TeamStatus

quota = typer.Typer(
    help="Share the cluster between teams. A team is a namespace. A change takes an admin token.",
    no_args_is_help=True,
    add_completion=False,
)

_NONE = "none"
_COLUMNS = (
    "NAMESPACE",
    "RESOURCE",
    "GUARANTEE",
    "LIMIT",
    "OWNER LIMIT",
    "HELD",
    "BORROWED",
    "WAITING",
    "POLICY",
)


def _amounts_option(meaning: str) -> Any:
    return typer.Option(help=meaning, metavar="KEY=AMOUNT,...")


@quota.command("set")
def set_quota(
    namespace: Annotated[str, typer.Argument(help="The team.")],
    guarantee: Annotated[list[str] | None, _amounts_option("What it can always get.")] = None,
    limit: Annotated[list[str] | None, _amounts_option("The most that it may hold.")] = None,
    owner_limit: Annotated[list[str] | None, _amounts_option("The same, for each owner.")] = None,
    weight: Annotated[
        str | None, typer.Option(help="Its share of what is spare; 1 at first.", metavar="NUMBER")
    ] = None,
    max_priority: Annotated[
        str | None, typer.Option(help="A higher priority is refused.", metavar="NUMBER")
    ] = None,
    max_time_limit: Annotated[
        str | None,
        typer.Option(help="A longer limit is refused, and none becomes this.", metavar="DURATION"),
    ] = None,
    address: options.Address = None,
    token: options.Token = None,
) -> None:
    """Change what is given of a team's quota, and keep the rest.

    A key is a resource, or a GPU model such as GPU:H100. `none` drops a key, or all of a flag.

    \b
    Examples:
      gcs quota set nlp --guarantee GPU:H100=16,GPU:A100=8 --limit GPU=64
      gcs quota set nlp --guarantee GPU:A100=none --limit none
    """
    changes: dict[str, Any] = {}
    for field, flags in (("guarantee", guarantee), ("limit", limit), ("owner_limit", owner_limit)):
        if flags:
            changes[field] = _parse_amounts(flags, field)
    for field, given, parse, expected in (
        ("weight", weight, float, "a number"),
        ("max_priority", max_priority, int, "a whole number"),
        ("max_time_limit", max_time_limit, parse_seconds, "a duration such as 90m or 3d"),
    ):
        if given is not None:
            changes[field] = _parse_number(given, parse, field, expected)
    if not changes:
        raise InvalidArgument("nothing is given to set. Use for example --guarantee GPU=8")
    with connect(address, token) as client:
        response = client.api.update_quota(namespace, **changes).result()
        _warn(response.warnings)
        known = client.quotas()
        _print_teams([t for t in known if t.namespace == response.quota.namespace], known)


@quota.command("list")
def list_quotas(
    namespaces: Annotated[
        list[str] | None, typer.Argument(metavar="[NAMESPACE]...", help="Default: all.")
    ] = None,
    as_json: options.Json = False,
    address: options.Address = None,
    token: options.Token = None,
) -> None:
    """Show each team that has a quota or a group, with what it holds and waits for."""
    with connect(address, token) as client:
        by_name = {team.namespace: team for team in client.quotas()}
    for name in (wanted := list(map(normal, namespaces or by_name))):
        if name not in by_name:
            raise NotFound(f"the team {quote(name)} has no quota and no group")
    teams = [by_name[name] for name in wanted]
    if as_json:
        output.print_json(teams)
    elif teams:
        _print_teams(teams, by_name.values())
    else:
        typer.echo("No team has a quota or a group.", err=True)


@quota.command()
def apply(
    file: Annotated[Path, typer.Option("--file", "-f", help="YAML or JSON; - is standard input.")],
    prune: Annotated[
        bool, typer.Option("--prune", help="Remove the quotas of teams that are not in the file.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would change.")] = False,
    address: options.Address = None,
    token: options.Token = None,
) -> None:
    """Give each team in a file exactly the quota that is there, all or none."""
    from gcs.config.quotas import read_quotas  # Slow to import, and only this command reads files.

    wanted = read_quotas(file)
    with connect(address, token) as client:
        present = {t.namespace: t.quota for t in client.quotas() if t.HasField("quota")}
        others = sorted(present.keys() - {quota.namespace for quota in wanted})
        _warn(client.api.set_quotas(wanted, others if prune else (), dry_run).result().warnings)
    outcomes = {}
    for new in wanted:
        old = present.get(new.namespace)
        outcomes[new.namespace] = (
            "created" if old is None else "unchanged" if old == new else "changed"
        )
    for name, outcome in (outcomes | dict.fromkeys(others if prune else (), "removed")).items():
        output.say(f"{outcome} {name}{' (dry run)' * dry_run}")
    if others and not prune:
        _warn([f"not in the file, and kept: {text.some(others)}. --prune removes them"])


@quota.command()
def remove(
    namespaces: Annotated[list[str], typer.Argument(metavar="NAMESPACE...", help="The teams.")],
    address: options.Address = None,
    token: options.Token = None,
) -> None:
    """Leave some teams with no quota. Their groups go on."""
    with connect(address, token) as client:
        client.api.set_quotas(remove=namespaces).result()
    for name in namespaces:
        output.say(f"removed the quota of {name}")


def _is_none(given: str) -> bool:
    return given.strip().lower() == _NONE


def _flag(field: str) -> str:
    return f"--{field.replace('_', '-')}"


def _parse_amounts(flags: Sequence[str], field: str) -> Mapping[str, float | None] | None:
    if all(map(_is_none, flags)):
        return None
    pairs = options.parse_pairs(",".join(flags).split(","), _flag(field))
    kept = [f"{key}={amount}" for key, amount in pairs.items() if not _is_none(amount)]
    return dict.fromkeys(pairs) | options.parse_amounts(kept, _flag(field))


def _parse_number(
    given: str, parse: Callable[[str], float], field: str, expected: str
) -> float | None:
    try:
        return None if _is_none(given) else parse(given)
    except ValueError:
        cause = f"is {quote(given)}, must be {expected}, or {_NONE}"
        raise InvalidArgument(f"{_flag(field)}: {cause}") from None


def _warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        typer.echo(f"warning: {text.plain(warning)}", err=True)


def _print_teams(teams: Sequence[TeamStatus], known: Iterable[TeamStatus]) -> None:
    guaranteed = listing.guaranteed(known)
    rows = [row for team in teams for row in _rows(team, guaranteed)]
    unused = {"OWNER LIMIT", "BORROWED", "POLICY"} - {
        column
        for row in rows
        for column, cell in zip(_COLUMNS, row, strict=True)
        if cell not in ("", "-")
    }
    shown = [index for index, column in enumerate(_COLUMNS) if column not in unused]
    output.table([_COLUMNS[i] for i in shown], ([row[i] for i in shown] for row in rows))


def _rows(team: TeamStatus, guaranteed: Set[str]) -> Iterator[output.Row]:
    name, policy = team.namespace, listing.policy(team)
    if not (allotments := listing.allotments(team, guaranteed)):
        yield (name, *["-"] * (len(_COLUMNS) - 2), policy)
    for each in allotments:
        amounts = each.limit, each.owner_limit, each.held, each.borrowed or None, each.waiting
        cells = ["-" if amount is None else text.amount(each.key, amount) for amount in amounts]
        yield (name, each.key, _guarantee(each), *cells, policy)
        name = policy = ""


def _guarantee(allotment: listing.Allotment) -> output.Cell:
    key, given, now = allotment.key, allotment.promised, allotment.guarantee or 0
    if given is None:
        return "-"
    if now < given:
        return Colored(f"{text.amount(key, given)} ({text.amount(key, now)} now)", "yellow")
    return text.amount(key, given)
