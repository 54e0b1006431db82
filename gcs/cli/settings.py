"""The daemon's settings as options. A flag overrides a variable, which overrides the file."""

import dataclasses
import functools
import typing
from inspect import Parameter, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gcs.cli import options
from gcs.config.amounts import parse_bytes
from gcs.logs import LogFormat, LogLevel
from gcs.server.settings import Settings
from gcs_common.model.errors import InvalidArgument

if TYPE_CHECKING:
    from gcs.config.reader import Document

_SECTION = "Daemon"
_TYPES = typing.get_type_hints(Settings)
_LOG_TYPES = {"log_format": LogFormat, "log_level": LogLevel}

Config = Annotated[
    Path | None,
    options.option(
        _SECTION,
        "A YAML or JSON file with any of these settings, such as `node_timeout: 30s`.",
        envvar="GCS_CONFIG",
        metavar="FILE",
    ),
]


def with_settings(command: options.Command) -> options.Command:
    """Give a command an option for each of the daemon's settings, in place of its `settings`."""
    own = [p for p in signature(command).parameters.values() if p.name != "settings"]
    added = [
        Parameter("ctx", Parameter.KEYWORD_ONLY, annotation=typer.Context),
        Parameter("config", Parameter.KEYWORD_ONLY, default=None, annotation=Config),
        *map(_flag, dataclasses.fields(Settings)),
    ]

    @functools.wraps(command)
    def configured(ctx: typer.Context, config: Path | None, **arguments: Any) -> None:
        document, in_file = _read(config) if config else (None, {})
        from_file = {name: value for name, value in in_file.items() if _is_unset(ctx, name)}
        arguments |= from_file
        try:
            settings = Settings(**{name: arguments.pop(name) for name in _TYPES})
            command(settings, **arguments)
        except InvalidArgument as error:
            name, _, cause = str(error).partition(": ")
            if document and name in from_file:
                raise document.error([name], cause) from None
            raise

    return options.with_parameters(configured, [*own, *added])


def _flag(setting: dataclasses.Field[Any]) -> Parameter:
    kind, meaning = _TYPES[setting.name], setting.metadata["help"]
    envvar = f"GCS_{setting.name.upper()}"
    if kind is float:
        flag = options.seconds_option(meaning, _SECTION, envvar=envvar)
    elif kind is int:
        parser = options.parser_of(parse_bytes)
        flag = options.option(_SECTION, meaning, envvar=envvar, parser=parser, metavar="SIZE")
    else:
        flag = options.option(_SECTION, meaning, envvar=envvar)
    annotation = Annotated[kind, flag]  # type: ignore[valid-type]
    return Parameter(
        setting.name, Parameter.KEYWORD_ONLY, default=setting.default, annotation=annotation
    )


def _is_unset(ctx: typer.Context, name: str) -> bool:
    source = ctx.get_parameter_source(name)
    return source is not None and source.name == "DEFAULT"


def _read(path: Path) -> tuple["Document", dict[str, Any]]:
    """The settings that a file gives. Its relative paths start from its own folder."""
    # Pydantic is slow to import, and a daemon with no file does without it.
    from pydantic import BeforeValidator, create_model

    from gcs.config import reader
    from gcs.config.model import Model, Seconds

    any_case = BeforeValidator(lambda given: str(given).lower())
    written = {
        float: Seconds,
        int: Annotated[int, BeforeValidator(parse_bytes)],
        LogFormat: Annotated[LogFormat, any_case],
        LogLevel: Annotated[LogLevel, any_case],
    }
    fields: dict[str, Any] = {
        name: (written.get(kind, kind), None) for name, kind in (_TYPES | _LOG_TYPES).items()
    }
    document = reader.document(path)
    parsed = document.validate(create_model("Settings", __base__=Model, **fields))
    given = {name: getattr(parsed, name) for name in parsed.model_fields_set}
    for name, value in given.items():
        if isinstance(value, Path):
            given[name] = path.parent / value.expanduser()
    return document, given
