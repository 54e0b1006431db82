"""`gcs pause`, `gcs resume` and `gcs remove`."""

from collections.abc import Sequence
from typing import Annotated

import typer

from gcs.cli import options, output, shapes
from gcs.cli.connection import Groups, Record, connected, find_group
from gcs.cli.wait import report, settle
from gcs_client import Client, NotFound


@connected
def pause(
    client: Client,
    groups: Groups,
    wait: Annotated[bool, typer.Option("--wait", help="Wait until its work has stopped.")] = False,
    timeout: options.Timeout = None,
    as_json: options.Json = False,
) -> None:
    """Give a group's work notice, then free its resources. It keeps its request."""
    calls = [client.api.pause_group(group_id) for group_id in _live_ids(client, groups)]
    records = [call.result() for call in calls]
    report(settle(client, records, Record.PAUSED, wait, timeout), as_json)


@connected
def resume(
    client: Client,
    groups: Groups,
    wait: Annotated[bool, typer.Option("--wait", help="Wait until it is placed.")] = False,
    timeout: options.Timeout = None,
    as_json: options.Json = False,
) -> None:
    """Let a paused group consider all of its options again."""
    calls = [client.api.resume_group(group_id) for group_id in _live_ids(client, groups)]
    records = [call.result() for call in calls]
    report(settle(client, records, Record.CREATED, wait, timeout), as_json)


@connected
def remove(
    client: Client,
    groups: Groups,
    missing_ok: Annotated[
        bool, typer.Option("--missing-ok", help="Skip a group that is not found.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Remove groups, all or none. Their work is stopped at once, with no notice."""
    records = []
    for group in groups:
        try:
            records.append(find_group(client, group))
        except NotFound:
            if not missing_ok:
                raise
    ids = [record.placement_group_id for record in records]
    client.remove_placement_groups(ids)
    if as_json:
        output.print_json(ids)
        return
    for record in records:
        was = "already " * (record.state == Record.REMOVED)
        output.say(f"{was}removed {shapes.title(record)}")


def _live_ids(client: Client, groups: Sequence[str]) -> list[str]:
    records = [find_group(client, group) for group in groups]
    for record in records:
        if record.state == Record.REMOVED:
            raise NotFound(f"{shapes.title(record)} was removed: {record.removal_cause}")
    return [record.placement_group_id for record in records]
