"""Markdown that reads the same on the site and on a code host."""

import re
from collections.abc import Iterable, Sequence


def prose(text: str) -> str:
    """Text from the source, in which only backticks are markup."""
    parts = text.strip().split("`")
    parts[::2] = [part.replace("<", "&lt;").replace("*", r"\*") for part in parts[::2]]
    return "`".join(parts)


def link(title: str) -> str:
    """A link to the heading of this title on the same page."""
    anchor = re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
    return f"[`{title}`](#{anchor})"


def code(text: str, language: str = "text") -> str:
    return f"```{language}\n{text}\n```"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A table without its empty columns, or an empty string if there are no rows."""
    columns = [column for column in zip(header, *rows, strict=True) if any(column[1:])]
    lines = [_row(cells) for cells in zip(*columns, strict=True)]
    return "\n".join([lines[0], "|---" * len(columns) + "|", *lines[1:]]) if lines else ""


def _row(cells: Sequence[str]) -> str:
    # No way to escape a bar inside backticks works in both dialects.
    return "| " + " | ".join(" ".join(cell.replace("|", " or ").split()) for cell in cells) + " |"
