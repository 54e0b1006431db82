"""`gcs autoscaler`."""

import signal
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from gcs import logs
from gcs.cli import options
from gcs.logs import LogFormat, LogLevel


def autoscaler(
    config: Annotated[
        Path, typer.Option(metavar="FILE", help="The provider and node types, in YAML or JSON.")
    ],
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the plan and its hourly price, and stop.")
    ] = False,
    address: options.Address = None,
    token: options.Token = None,
    log_format: options.Format = LogFormat.CONSOLE,
    log_level: options.Level = LogLevel.INFO,
) -> None:
    """Launch nodes for the best option that each waiting group can get, and give idle ones back.

    Nodes are given the token in GCS_NODE_TOKEN; run as admin, it makes one. They keep running when
    it stops, and its next run finds them again.
    """
    import gcs_client
    from gcs.autoscaler.config import load
    from gcs.autoscaler.controller import Autoscaler
    from gcs.autoscaler.node_token import node_token, revoke_earlier

    settings = load(config)
    logs.configure(log_format, log_level)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), gcs_client.connect(address, token=token) as client:
        scaler = Autoscaler(settings, client)
        if dry_run:
            print(*scaler.rehearse(), sep="\n")
            return
        # A run whose provider does not work must not end one whose provider does.
        found = len(scaler.provider.instances())
        for_nodes = node_token(client, settings.name, scaler.run_id)
        scaler.take_over()
        if not found:
            revoke_earlier(client, settings.name, scaler.run_id)
        print(f"autoscaler {settings.name} is ready, with {found} instances", flush=True)
        try:
            scaler.run(for_nodes)
        finally:
            scaler.withdraw()
            print("The autoscaler has stopped. Its nodes keep running.", flush=True)
