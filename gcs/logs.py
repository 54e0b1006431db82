"""Sets up the log of a long-running process."""

import json
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from enum import StrEnum


class LogFormat(StrEnum):
    """Lines for people, or one JSON object a line."""

    CONSOLE = "console"
    JSON = "json"


class LogLevel(StrEnum):
    """The least important events that are logged."""

    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


_info_format: LogFormat | None = LogFormat.CONSOLE


def info_lines(event: str, lines: Iterable[Mapping[str, str]]) -> None:
    """Log many events in one write, formatted as structlog would.

    The daemon logs every write. That takes 1 to 5 microseconds a line here, and 30 in structlog.
    """
    if _info_format is None:
        return
    stamp = datetime.now(UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")
    if _info_format is LogFormat.JSON:
        common = {"event": event, "level": "info", "timestamp": stamp}
        texts = [json.dumps({**facts, **common}) for facts in lines]
    else:
        start = f"{stamp} [info     ] {event:30} "
        texts = [start + " ".join([f"{k}={v!r}" for k, v in facts.items()]) for facts in lines]
    _Writer.info("\n".join(texts))


class _Writer:
    """A log on a full disk must not stop the process, least of all while it reports that."""

    @staticmethod
    def info(text: str) -> None:
        with suppress(OSError):
            sys.stderr.write(f"{text}\n")

    debug = warning = error = exception = critical = info


def configure(log_format: LogFormat, level: LogLevel) -> None:
    """Log to standard error. Tracebacks never show variables, which may hold secrets."""
    import structlog  # Slow to import, and commands that only name the types above do not log.

    global _info_format
    _info_format = log_format if level in (LogLevel.DEBUG, LogLevel.INFO) else None
    renderers: list[structlog.typing.Processor]
    if log_format is LogFormat.JSON:
        renderers = [structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]
    else:
        renderers = [
            structlog.dev.ConsoleRenderer(
                colors=sys.stderr.isatty(),
                sort_keys=False,
                exception_formatter=structlog.dev.plain_traceback,
            )
        ]
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            *renderers,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level.value),
        logger_factory=lambda *_: _Writer(),
        cache_logger_on_first_use=True,
    )
