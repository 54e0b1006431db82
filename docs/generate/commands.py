"""Every command and flag, from the objects that parse them."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from dataclasses import fields
from typing import Any

import typer

from docs.generate.markdown import code, link, prose, table
from gcs.cli import SECTIONS, app
from gcs.server.settings import Settings

# Flags under these headings of `--help` are listed once, for all the commands that have them.
_SHARED = {"Connection": "Connection flags", "Group": "Group flags", "Policy": "Policy flags"}
_SETTINGS = {field.name for field in fields(Settings)}

Row = tuple[str, str]


def page() -> Iterator[str]:
    yield "# Commands"
    yield (
        "This page has what `gcs COMMAND --help` prints. [The command line](cli.md) explains"
        " spec files,\noutput and exit codes."
    )
    root: Any = typer.main.get_command(app)
    context = typer.Context(root)
    shared: dict[str, list[Row]] = {}
    for heading, commands in SECTIONS.items():
        yield f"## {heading}"
        yield table(
            ("Command", "Purpose"),
            ((link(f"gcs {name}"), line) for name, (_, line) in commands.items()),
        )
        for name in commands:
            yield from _command(f"gcs {name}", root.resolve_command(context, [name])[1], shared)
    yield "## Flags of several commands"
    for title, rows in shared.items():
        yield f"### {title}"
        yield table(("Flag", "Meaning"), rows)


def _command(title: str, command: Any, shared: dict[str, list[Row]]) -> Iterator[str]:
    yield f"### {title}"
    for paragraph in inspect.cleandoc(command.help or "").split("\n\n"):
        if paragraph.startswith("\b"):  # Typer's mark of lines that must not be wrapped.
            yield code(textwrap.dedent(paragraph.removeprefix("\b\n").removeprefix("Examples:\n")))
        else:
            yield prose(paragraph)
    context = typer.Context(command)
    has_settings = {parameter.name for parameter in command.params} >= _SETTINGS
    panels: dict[str, list[Row]] = {}
    for parameter in command.params:
        if not (has_settings and parameter.name in _SETTINGS) and not parameter.hidden:
            panels.setdefault(parameter.rich_help_panel or "", []).append(_row(parameter, context))
    own, others = [], []
    for panel, rows in panels.items():
        common = shared.setdefault(_SHARED[panel], rows) if panel in _SHARED else []
        if common and set(common) <= set(rows):
            others.append(f"the [{_SHARED[panel].lower()}](#{panel.lower()}-flags)")
            rows = [row for row in rows if row not in common]
        own += rows
    if has_settings:
        others.append("a flag for each [setting](settings.md)")
    yield table(("Argument or flag", "Meaning"), own)
    if others:
        yield f"It {'also ' * bool(own)}takes {', and '.join(others)}."
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from _command(f"{title} {name}", subcommand, shared)


def _row(parameter: Any, context: typer.Context) -> Row:
    # Releases of Typer keep a flag's choices in different places, and all show them as `a|b`.
    listed = re.search(r"[\w-]+(\|[\w-]+)+", (parameter.get_help_record(context) or [""])[0])
    choices = listed[0].split("|") if listed else []
    value = (not choices and parameter.metavar) or parameter.name.upper()
    if parameter.param_type_name == "argument":
        usage, has_default = f"`{value}`", False
    else:
        names = sorted(parameter.opts, key=len) + parameter.secondary_opts
        names[-1] += "" if parameter.is_flag else f" {value}"
        usage = ", ".join(f"`{name}`" for name in names)
        has_default = parameter.show_default and parameter.default not in (None, False, "", ())
    variables = [parameter.envvar] if isinstance(parameter.envvar, str) else parameter.envvar or []
    sentences = [
        prose(parameter.help or ""),
        "One of " + ", ".join(f"`{choice}`" for choice in choices) + "." if choices else "",
        f"Default: `{parameter.default}`." if has_default else "",
        "Required." * parameter.required,
        "Variable: " + " or ".join(f"`{name}`" for name in variables) + "." if variables else "",
    ]
    return usage, " ".join(sentences)
