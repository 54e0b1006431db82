"""`gcs logs`."""

import sys
from contextlib import suppress
from typing import Annotated

import typer

from gcs.cli import text
from gcs.cli.connection import Group, connected, find_group
from gcs_client import Client, NotFound
from gcs_common.work.output import write_output


@connected
def logs(
    client: Client,
    group: Group,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on until the run ends, and exit as it did.")
    ] = False,
) -> None:
    """Show the output of a detached run, also after it has ended and its group is gone."""
    with suppress(NotFound):
        group = find_group(client, group).placement_group_id
    for page in client.api.read_run_log(group, follow=follow):
        for entry in page.entries:
            if entry.HasField("output"):
                write_output(entry.output, "rank")
            else:
                _remark(entry.remark)
        if page.HasField("result"):
            _remark(page.result.failure or "the run has finished")
            raise typer.Exit(page.result.exit_code if follow else 0)


def _remark(sentence: str) -> None:
    print(f"gcs: {text.plain(sentence)}", file=sys.stderr)
