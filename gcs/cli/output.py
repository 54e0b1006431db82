"""Tables for people and JSON for scripts on standard output, and a live line on standard error."""

import json
import os
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple

import typer
from google.protobuf.message import Message

from gcs.cli.text import plain

if TYPE_CHECKING:
    from rich.status import Status

_FORMULA = ("=", "+", "-", "@")
_GAP = 2
_NARROWEST_WRAP = 24


class Colored(NamedTuple):
    """A cell that has a colour on a terminal."""

    text: str
    color: str | None


Cell = str | Colored
Row = Sequence[Cell]


def say(text: str = "", indent: int = 0) -> None:
    """Print a line that may hold users' text."""
    print(" " * indent + plain(text), flush=True)


def heading(text: str) -> None:
    """Print the title of a section."""
    typer.echo(_style(plain(text), bold=True))


def table(columns: Sequence[str], rows: Iterable[Row], indent: int = 0) -> None:
    """Print aligned columns, under their titles if there are any. On a terminal the last wraps.

    Rich's tables take seconds for ten thousand rows, and cut ids short to fit.
    """
    cells = [[_cell(cell) for cell in row] for row in rows]
    if columns:
        cells.insert(0, [Colored(column, "bright_black") for column in columns])
    widths = [max(_width(text) for text, _ in column) for column in zip(*cells, strict=True)]
    start = indent + sum(width + _GAP for width in widths[:-1])
    room = shutil.get_terminal_size().columns - start if sys.stdout.isatty() else 0
    colored = sys.stdout.isatty()
    lines = []
    for *first, (last, last_color) in cells:
        line = " " * indent
        for (text, color), width in zip(first, widths, strict=False):
            padding = " " * (width + _GAP - _width(text))
            line += (_style(text, fg=color) if colored and color else text) + padding
        if len(last) > room >= _NARROWEST_WRAP:
            last = f"\n{' ' * start}".join(textwrap.wrap(last, room, break_on_hyphens=False))
        line += _style(last, fg=last_color) if colored and last_color else last
        lines.append(line.rstrip())
    if lines:
        print("\n".join(lines), flush=True)


def print_json(data: object, indent: int | None = 2) -> None:
    """Print data, in which messages take protobuf's JSON form with the schema's field names."""
    print(json.dumps(data, indent=indent, default=_to_dict), flush=True)


def print_csv(columns: Sequence[str], rows: Iterable[Sequence[str | float]]) -> None:
    """Print CSV. Text that a spreadsheet would run as a formula gets an apostrophe first."""
    import csv

    writer = csv.writer(sys.stdout, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    for row in (columns, *rows):
        writer.writerow(
            f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(_FORMULA) else cell
            for cell in row
        )
    sys.stdout.flush()


def print_each(results: Sequence[object]) -> None:
    """Print JSON for a command that was given one thing, or an array if it was given several."""
    print_json(results[0] if len(results) == 1 else results)


class LiveLine(AbstractContextManager["LiveLine"]):
    """Says on a terminal what a command is waiting for, and vanishes when the wait is over."""

    def __init__(self) -> None:
        self._status: Status | None = None
        self.visible = sys.stderr.isatty()

    def show(self, text: str) -> None:
        """Replace the line."""
        if not self.visible:
            return
        from rich.console import Console
        from rich.text import Text

        if self._status is None:
            self._status = Console(stderr=True).status(Text(plain(text)))
            self._status.start()
        self._status.update(Text(plain(text)))

    def __exit__(self, *exc_info: object) -> None:
        if self._status is not None:
            self._status.stop()


def _cell(cell: Cell) -> Colored:
    text, color = (cell, None) if isinstance(cell, str) else cell
    return Colored(plain(text), color)


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def _style(text: str, **style: Any) -> str:
    return text if os.environ.get("NO_COLOR") else typer.style(text, **style)


def _to_dict(message: Message) -> dict[str, Any]:
    from google.protobuf.json_format import MessageToDict

    return MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )
