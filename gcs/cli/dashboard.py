"""`gcs dashboard`."""

import asyncio
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from gcs.cli import options
from gcs.cli.connection import connect
from gcs.dashboard.passes import FOLDER, Passes
from gcs_common.model.errors import FailedPrecondition
from gcs_common.transport import local
from gcs_common.transport.target import Target


def dashboard(
    port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, help="Serve it from this command, on this loopback port."),
    ] = None,
    address: options.Address = None,
    token: options.Token = None,
) -> None:
    """Print a link to the dashboard. It works once, and only for reading.

    Unless the daemon is your own on this machine, this command serves the dashboard until Ctrl-C.
    """
    # This proves that the daemon lives, and so that the port in its folder is still its own.
    with connect(address, token) as client:
        target = client.api.target
    folder = local.local_data_dir()
    passes, own = Passes(folder / FOLDER), local.Credentials.read(folder)
    is_own = own is not None and Target.discover(own.address, own.token) == target
    try:
        if port is None and is_own and passes.is_open:
            print(passes.link())
            return
        with tempfile.TemporaryDirectory(prefix="gcs-") as scratch:
            asyncio.run(_serve(target, port or 0, Passes(Path(scratch) / FOLDER)))
    except OSError as error:
        raise FailedPrecondition(f"cannot offer the dashboard: {error.strerror}") from None


async def _serve(target: Target, port: int, passes: Passes) -> None:
    # These are slow to import, and printing a link needs none of them.
    from gcs.cli.server import stop_on_signal
    from gcs.dashboard import launcher, site

    stop = stop_on_signal()
    with launcher.listen(launcher.ANY_PORT._replace(port=port), passes) as listener:
        print(passes.link(), flush=True)
        typer.echo("Serving the dashboard until Ctrl-C.", err=True)
        await site.serve(listener, passes, target, stop)
