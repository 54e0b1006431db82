"""`gcs exec`."""

import os
import signal
import termios
import threading
import tty
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Annotated

import typer

from gcs.cli import job_words
from gcs.cli.connection import connected
from gcs_client import Client
from gcs_common.work import exits, runs, timers
from gcs_common.work.remote_command import RemoteCommand
from gcs_protos.v1.task_service_pb2 import Terminal

_READ_BYTES = 1 << 16


@connected
def exec_command(
    client: Client,
    job: job_words.OneJob,
    command: Annotated[list[str], typer.Argument(metavar="COMMAND", help="What to run, after --.")],
    rank: Annotated[int, typer.Option(min=0, help="The rank to run it beside.")] = 0,
    stdin: Annotated[bool, typer.Option("--stdin", "-i", help="Pass on standard input.")] = False,
    on_terminal: Annotated[bool, typer.Option("--tty", "-t", help="Give it a terminal.")] = False,
) -> None:
    """Run a command beside a job's rank, with its variables and in its folder.

    \b
    Examples:
      gcs exec train -- nvidia-smi
      gcs exec train --rank 1 -it -- bash
    """
    words = runs.build_spec(command).command
    found = job_words.find_job(client, job)
    token = client.api.group_token(RemoteCommand.group_of(found)).result()
    stdout, stderr = partial(_write, 1), partial(_write, 2)
    with (
        _raw_keyboard() if stdin and on_terminal and os.isatty(0) else nullcontext(),
        RemoteCommand(
            found, token, rank, words, stdout, stderr, _terminal() if on_terminal else None
        ) as remote,
    ):
        if on_terminal:
            signal.signal(
                signal.SIGWINCH,
                lambda *_: timers.call_later(0, lambda: remote.resize(_terminal()), "gcs-signals"),
            )
        if stdin:
            threading.Thread(target=_pass_input, args=[remote], daemon=True).start()
        elif not on_terminal:
            remote.write(b"", end=True)
        code = remote.wait()
    raise typer.Exit(exits.shell_code(code))


def _pass_input(remote: RemoteCommand) -> None:
    with suppress(OSError):
        while data := os.read(0, _READ_BYTES):
            remote.write(data)
    remote.write(b"", end=True)


def _write(descriptor: int, data: bytes) -> None:
    while data:
        data = data[os.write(descriptor, data) :]


def _terminal() -> Terminal:
    own = next(filter(os.isatty, (0, 1, 2)), None)
    columns, rows = (80, 24) if own is None else os.get_terminal_size(own)
    return Terminal(rows=rows, columns=columns, term=os.environ.get("TERM", ""))


@contextmanager
def _raw_keyboard() -> Iterator[None]:
    """Have every key go to the command, Ctrl-C among them."""
    before = termios.tcgetattr(0)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that this is undone.
    tty.setraw(0, termios.TCSANOW)
    try:
        yield
    finally:
        termios.tcsetattr(0, termios.TCSADRAIN, before)
