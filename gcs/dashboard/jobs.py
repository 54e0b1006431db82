"""Jobs as the page shows them: their attempts, and their output as lines of text."""

import re
import shlex
from collections.abc import Iterable
from typing import NamedTuple

from gcs.dashboard.query import Json
from gcs.listing import jobs
from gcs_protos.v1.job_pb2 import JobAttempt, JobRecord
from gcs_protos.v1.run_service_pb2 import RunLogEntry

LOG_LINES = 500
_LINE_CHARACTERS = 2000
_COMMAND_CHARACTERS = 100
_TERMINAL_CODES = re.compile(
    r"""
      \x1b \[ [0-?]* [ -/]* [@-~]                    # Colours, and moves of the cursor.
    | \x1b [\]PX^_] [^\x07\x1b]* (?: \x07 | \x1b\\ )  # A window's title, or a link's target.
    | \x1b [ -/]* [0-~]                              # Other escapes, as from `tput sgr0`.
    | [\x00-\x07\x0a-\x1f\x7f-\x9f]                  # Controls, but for backspace and tab.
    """,
    re.VERBOSE,
)


class _Line(NamedTuple):
    entry: RunLogEntry
    data: bytearray


def describe(job: JobRecord, *, brief: bool) -> Json:
    """A job. In brief, it has only the start of its command, and no attempts."""
    command = shlex.join(job.spec.command)
    return {
        "id": job.job_id,
        "name": jobs.title(job),
        "namespace": job.namespace,
        "owner": job.owner,
        "state": JobRecord.State.Name(job.state).lower(),
        "standing": jobs.standing(job),
        "command": _shortened(command, _COMMAND_CHARACTERS) if brief else command,
        "exitCode": job.exit_code if job.end_time else None,
        "restarts": (job.restarts, job.spec.max_restarts),
        "isArray": job.HasField("array"),
        "arrayId": job.array_id,
        "groupId": job.placement_group_id,
        "submitTime": job.submit_time,
        "startTime": job.start_time,
        "endTime": job.end_time,
        "ranFor": jobs.run_seconds(job),
        "attempts": [] if brief else [_attempt(attempt) for attempt in reversed(job.attempts)],
    }


def log_lines(entries: Iterable[RunLogEntry]) -> list[Json]:
    """The last lines of some output. As on a terminal, a carriage return starts its line again."""
    lines: list[_Line] = []
    unended: dict[tuple[int, int, bool], _Line] = {}
    for entry in entries:
        if not entry.HasField("output"):
            lines.append(_Line(entry, bytearray(entry.remark.encode())))
        stream = entry.attempt, entry.output.rank, entry.output.stderr
        for part in entry.output.lines.splitlines(keepends=True):
            if (line := unended.pop(stream, None)) is None:
                lines.append(line := _Line(entry, bytearray()))
            elif line.data.endswith(b"\r") and part.strip(b"\r\n"):
                line.data.clear()
            line.data.extend(part)
            if not part.endswith(b"\n"):
                unended[stream] = line
    return [
        {
            "rank": entry.output.rank if entry.HasField("output") else None,
            "time": entry.time,
            "text": _shortened(_as_displayed(data), _LINE_CHARACTERS),
        }
        for entry, data in lines[-LOG_LINES:]
    ]


def _as_displayed(line: bytearray) -> str:
    """What a terminal would leave of a line. What follows a backspace overwrites what is there."""
    shown, *later = _TERMINAL_CODES.sub("", line.decode(errors="replace")).split("\b")
    if not later:
        return shown
    cells, cursor = list(shown), len(shown)
    for text in later:
        cursor = max(0, cursor - 1)
        cells[cursor : cursor + len(text)] = text
        cursor += len(text)
    return "".join(cells)


def _attempt(attempt: JobAttempt) -> Json:
    return {
        "number": attempt.number,
        "option": attempt.option_index,
        "nodes": jobs.node_names(attempt),
        "launchTime": attempt.launch_time,
        "ranFor": jobs.attempt_seconds(attempt),
        "outcome": JobAttempt.Outcome.Name(attempt.outcome).lower() if attempt.outcome else "",
        "cause": attempt.cause,
    }


def _shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]}…"
