"""`gcs logs`."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Annotated

import typer

from gcs.cli import job_words
from gcs.cli.connection import connected
from gcs_client import Client
from gcs_common.work.output import UNREAD, OutputPrinter
from gcs_protos.v1.run_service_pb2 import ReadRunLogResponse


@connected
def logs(
    client: Client,
    job: job_words.OneJob,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on until the job ends, and exit as it did.")
    ] = False,
    rank: Annotated[int | None, typer.Option(min=0, help="Only what this rank wrote.")] = None,
    attempt: Annotated[int | None, typer.Option(min=0, help="Only this attempt, from 0.")] = None,
    tail: Annotated[
        int | None, typer.Option(min=0, help="Begin so many lines from the end.")
    ] = None,
    timestamps: Annotated[
        bool, typer.Option("--timestamps", "-t", help="Put the time before each line.")
    ] = False,
) -> None:
    """Show a job's output, also after it has ended."""
    found = job_words.find_job(client, job)
    if follow:
        job_words.remark_while_queued(client, found)
    pages = client.api.read_run_log(
        found.job_id, follow=follow, rank=rank, attempt=attempt, tail=tail
    )
    code = show_log(pages, timestamps=timestamps)
    raise typer.Exit(code if follow else 0)


def show_log(
    pages: Iterable[ReadRunLogResponse], *, timestamps: bool = False, attached: bool = False
) -> int:
    """Print a log, and return its job's exit code. An attached job goes on if nobody reads."""
    printer, harmless = OutputPrinter("rank", timestamps), UNREAD if attached else ()
    for page in pages:
        for entry in page.entries:
            with suppress(*harmless):
                if entry.HasField("output"):
                    entry.output.time = entry.time
                    printer.write(entry.output)
                else:
                    printer.end_lines()
                    job_words.remark(entry.remark, printer.stamp(entry.time))
    with suppress(*harmless):
        printer.end_lines()
    if page.HasField("result") and (page.result.failure or not attached):
        job_words.remark(page.result.failure or "the job has succeeded")
    return page.result.exit_code
