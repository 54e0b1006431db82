"""`gcs server`."""

import asyncio
import signal
import sys
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path

from gcs import logs
from gcs.cli import options
from gcs.cli.settings import with_settings
from gcs.dashboard import launcher
from gcs.dashboard.passes import FOLDER, Passes
from gcs.logs import LogFormat, LogLevel
from gcs.server import daemon
from gcs.server.auth.credentials import PublishedCredentials
from gcs.server.settings import Settings
from gcs_common.transport import local
from gcs_common.transport.trust import Address


def stop_on_signal() -> asyncio.Event:
    """An event that Ctrl-C or SIGTERM sets."""
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


def announce(credentials: PublishedCredentials) -> None:
    """Tell whoever started the daemon that it serves, and where."""
    print(f"daemon is ready at {credentials.address}", flush=True)
    if (join := credentials.join_file) is None:
        return
    # Anything but a terminal is likely to be a log, which must hold no secret.
    if sys.stdout.isatty():
        print(f"\n{join.read_text()}", flush=True)
    else:
        print(f"the commands with which nodes and clients join are in {join}", flush=True)


def announce_dashboard(settings: Settings) -> None:
    """Print a link to the dashboard, if the daemon offers one."""
    with suppress(OSError):
        print(f"dashboard: {Passes(_data_dir(settings) / FOLDER).link()}", flush=True)


def _data_dir(settings: Settings) -> Path:
    return (settings.data_dir or local.default_data_dir()).expanduser().resolve()


@asynccontextmanager
async def serve(settings: Settings) -> AsyncIterator[PublishedCredentials]:
    """Run a daemon for the length of a block, with its dashboard and any port for Ray's tools."""
    address = Address.parse(settings.dashboard_listen) if settings.dashboard else None
    async with (
        daemon.serve(settings) as credentials,
        launcher.on_demand(address, _data_dir(settings)),
    ):
        with ExitStack() as ports:
            if settings.ray_listen:
                from gcs.ray import port

                ports.enter_context(port.serve(settings, credentials))
            yield credentials


@with_settings
def server(
    settings: Settings,
    log_format: options.Format = LogFormat.CONSOLE,
    log_level: options.Level = LogLevel.INFO,
) -> None:
    """Start the daemon. Stopping it ends no work: nodes keep their bundles until it is back."""

    async def run() -> None:
        stop = stop_on_signal()
        async with serve(settings) as credentials:
            announce(credentials)
            if sys.stdout.isatty():
                announce_dashboard(settings)
            await stop.wait()

    logs.configure(log_format, log_level)
    asyncio.run(run())
