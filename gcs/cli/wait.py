"""`gcs wait`, and the waiting that other commands do with `--wait`."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress

from gcs.cli import options, output, shapes
from gcs.cli.connection import Groups, Record, connected, find_group
from gcs.cli.exits import TimedOut
from gcs_client import Client, GcsError, NotFound

_FIRST_REPORT = 0.2
_REPORT_INTERVAL = 1.0


@connected
def wait(
    client: Client, groups: Groups, timeout: options.Timeout = None, as_json: options.Json = False
) -> None:
    """Wait until each group is placed. The exit code is 124 on a timeout, 3 if one is removed."""
    records = [find_group(client, group) for group in groups]
    report(_await_state(client, records, Record.CREATED, timeout), as_json)


def report(records: Sequence[Record], as_json: bool) -> None:
    """Print where groups stand after a command."""
    if as_json:
        output.print_each(records)
    else:
        output.table((), [[shapes.headline(record)] for record in records])


def settle(
    client: Client, records: list[Record], state: int, wait: bool, timeout: float | None
) -> list[Record]:
    """The records to report after a change, which is waited for if the flags say so."""
    if wait or timeout is not None:
        return _await_state(client, records, state, timeout)
    # Nodes answer within milliseconds unless work has to stop, so spare people the state between.
    if len(records) == 1 and records[0].bundles:
        with suppress(TimedOut, NotFound):
            return _await_state(client, records, state, _FIRST_REPORT)
    return records


def _await_state(
    client: Client, records: Sequence[Record], state: int, timeout: float | None
) -> list[Record]:
    """Wait for each group in turn to reach a state, and return the records in which they did."""
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    with output.LiveLine() as line:
        return [
            record if record.state == state else _await_one(client, record, state, deadline, line)
            for record in records
        ]


def wait_until(
    done: Callable[[float], bool], why: Callable[[], str], deadline: float, line: output.LiveLine
) -> None:
    """Ask `done`, which may block for the seconds that it is given, and say why it is not."""
    span = _FIRST_REPORT
    while not done(max(0, min(span, deadline - time.monotonic()))):
        if time.monotonic() >= deadline:
            raise TimedOut(f"timed out {why()}")
        if line.visible:
            line.show(why())
        span = _REPORT_INTERVAL


def _await_one(
    client: Client, record: Record, state: int, deadline: float, line: output.LiveLine
) -> Record:
    api, title = client.api, shapes.title(record)
    watch = api.watch_groups(record.placement_group_id, reopen=True)
    wanted = (state, Record.REMOVED)

    def done(seconds: float) -> bool:
        nonlocal record
        until = time.monotonic() + seconds
        with suppress(TimeoutError):
            while record.state not in wanted:
                if news := watch.get(max(0, until - time.monotonic())):
                    record = next(iter(news.groups), record)
        return record.state in wanted

    def why() -> str:
        reason = api.outage or shapes.standing(record)
        if not api.outage:
            with suppress(GcsError, TimeoutError):
                reason = (
                    api.explain_group(record.placement_group_id).result(_REPORT_INTERVAL).summary
                )
        return f"waiting for {title}. {reason}"

    with closing(watch):
        wait_until(done, why, deadline, line)
    if record.state == Record.REMOVED:
        raise NotFound(f"{title} was removed: {record.removal_cause}")
    return record
