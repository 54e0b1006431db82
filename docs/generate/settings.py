"""The daemon's settings, from the fields of `Settings`."""

from collections.abc import Iterator
from dataclasses import fields

from docs.generate.markdown import prose, table
from gcs.core import SchedulerSettings
from gcs.server.settings import Settings

_SIZES = {"Gi": 1 << 30, "Mi": 1 << 20}
_DURATIONS = {"d": 86400, "h": 3600, "m": 60, "s": 1}


def page() -> Iterator[str]:
    yield "# Settings"
    yield (
        "These are the settings of `gcs server` and `gcs up`. [Operations](operations.md#settings)"
        " says\nhow to give one as a flag, as a variable or in a file."
    )
    scheduling = {field.name for field in fields(SchedulerSettings)}
    for title, wanted in (("The daemon", False), ("Scheduling", True)):
        yield f"## {title}"
        rows = (
            (f"`{field.name}`", _as_typed(field.default), prose(field.metadata["help"]))
            for field in fields(Settings)
            if (field.name in scheduling) == wanted
        )
        yield table(("Setting", "Default", "Meaning"), rows)


def _as_typed(default: object) -> str:
    """A default as it would be written in a file. A whole number is a size, as for the flags."""
    if default is None:
        return "Not set"
    if not isinstance(default, int | float) or isinstance(default, bool):
        return f"`{str(default).lower()}`"
    for suffix, unit in (_SIZES if isinstance(default, int) else _DURATIONS).items():
        if default % unit == 0 and default:
            return f"`{default / unit:g}{suffix}`"
    return f"`{default * 1000:g}ms`" if isinstance(default, float) and default else f"`{default:g}`"
