"""Options that several commands share, and how their values are read."""

import functools
import inspect
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import datetime
from typing import Annotated, Any

import typer

from gcs.config.amounts import parse_amount, parse_seconds
from gcs.logs import LogFormat, LogLevel
from gcs_common.model.errors import InvalidArgument, quote

Command = Callable[..., None]


def option(section: str | None, help: str, *names: str, **keywords: Any) -> Any:
    """An option that `--help` lists under a heading."""
    return typer.Option(*names, help=help, rich_help_panel=section, **keywords)


def seconds_option(help: str, section: str | None = None, **keywords: Any) -> Any:
    """An option that takes a duration, such as `30`, `90s` or `5m`."""
    return option(section, help, parser=parser_of(parse_seconds), metavar="DURATION", **keywords)


def moment_option(help: str) -> Any:
    """An option that takes a duration ago, or a date and time, and gives Unix seconds."""
    return option(None, help, parser=parser_of(_parse_moment), metavar="TIME")


def provide(name: str, provider: Callable[..., object]) -> Callable[[Command], Command]:
    """Give a command a provider's options in place of the parameter that takes its result."""

    def decorate(command: Command) -> Command:
        own = [p for p in inspect.signature(command).parameters.values() if p.name != name]
        theirs = list(inspect.signature(provider).parameters.values())

        @functools.wraps(command)
        def provided(**arguments: Any) -> None:
            result = provider(**{p.name: arguments.pop(p.name) for p in theirs})
            command(**arguments, **{name: result})

        return with_parameters(provided, [*own, *theirs])

    return decorate


def with_parameters(function: Command, parameters: list[inspect.Parameter]) -> Command:
    """Have Typer see these parameters in a function that takes any keywords."""
    keywords = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    function.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    function.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return function


def parser_of(parse: Callable[[str], float]) -> Callable[[object], float]:
    """Make a parser's errors those of the option. Typer passes the default through it too."""

    def parser(given: object) -> float:
        try:
            return parse(str(given))
        except InvalidArgument as error:
            raise typer.BadParameter(f"it {error}") from None

    return parser


def parse_amounts(pairs: Iterable[str], place: str) -> dict[str, float]:
    """Read `NAME=AMOUNT` pairs. An amount may have a suffix, as in Kubernetes."""
    return {name: _amount(name, text, place) for name, text in parse_pairs(pairs, place).items()}


def parse_pairs(pairs: Iterable[str], place: str) -> dict[str, str]:
    """Read `KEY=VALUE` pairs."""
    parsed = {}
    for pair in pairs:
        key, equals, value = (part.strip() for part in pair.partition("="))
        if not (key and equals):
            raise InvalidArgument(f"{place}: {quote(pair)} is not of the form KEY=VALUE")
        if key in parsed:
            raise InvalidArgument(f"{place}: {key} is given twice")
        parsed[key] = value
    return parsed


def _parse_moment(text: str) -> float:
    """A bare number is refused, since it could be seconds, a Unix time, a year or a date."""
    with suppress(ValueError, OverflowError):
        if "-" in text:
            return max(datetime.fromisoformat(text.strip()).timestamp(), 0)
        if text.rstrip()[-1:].isalpha():
            return max(time.time() - parse_seconds(text), 0)
    raise InvalidArgument(
        f"is {quote(text)}, must be a duration ago such as 12h or 7d, or a time such as "
        "2027-01-31 or 2027-01-31T09:30"
    )


def _amount(name: str, text: str, place: str) -> float:
    try:
        return parse_amount(name, text)
    except InvalidArgument as error:
        raise InvalidArgument(f"{place}: {name} {error}") from None


_CONNECTION = "Connection"

Address = Annotated[
    str | None,
    option(_CONNECTION, "The daemon's host:port. Default: GCS_ADDRESS, then the local daemon."),
]
Token = Annotated[
    str | None,
    option(_CONNECTION, "Default: GCS_TOKEN, which other users cannot see, then the local one."),
]
Namespace = Annotated[
    str, option(_CONNECTION, "The scope of names.", "--namespace", "-n", envvar="GCS_NAMESPACE")
]
Format = Annotated[
    LogFormat, option(None, "How to write the log.", envvar="GCS_LOG_FORMAT", case_sensitive=False)
]
Level = Annotated[
    LogLevel, option(None, "The least to log.", envvar="GCS_LOG_LEVEL", case_sensitive=False)
]
AllNamespaces = Annotated[
    bool, typer.Option("--all-namespaces", "-A", help="Cover every namespace.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
Timeout = Annotated[float | None, seconds_option("How long to wait. Default: for ever.")]
