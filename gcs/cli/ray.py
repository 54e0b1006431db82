"""`gcs ray`: the commands that put groups on a Ray cluster."""

import importlib.util
import signal
from contextlib import closing, suppress
from typing import Annotated

import typer

from gcs import logs
from gcs.cli import options
from gcs.logs import LogFormat, LogLevel
from gcs_common.model import limits
from gcs_common.model.errors import FailedPrecondition

ray = typer.Typer(help="Place groups on a Ray cluster.", no_args_is_help=True, add_completion=False)

Pool = Annotated[
    str, typer.Option(help="Names this Ray cluster, as the label gcs-placement/pool of its nodes.")
]


@ray.command()
def bridge(
    ray_address: Annotated[
        str,
        typer.Option(
            envvar="RAY_ADDRESS", help="Ray's host:port. Run the bridge on its head node."
        ),
    ] = "auto",
    pool: Pool = "ray",
    patience: Annotated[
        float,
        typer.Option(help="Seconds for which Ray's autoscaler may do nothing about an option."),
    ] = 120.0,
    address: options.Address = None,
    token: options.Token = None,
    log_format: options.Format = LogFormat.CONSOLE,
    log_level: options.Level = LogLevel.INFO,
) -> None:
    """Offer a Ray cluster's nodes to the daemon, and hold its groups as native Ray groups.

    Stopping the bridge ends no work: the nodes keep their groups and take no new ones.
    """
    if importlib.util.find_spec("ray") is None:
        raise FailedPrecondition("the bridge needs Ray. Install gcs-placement's 'ray' extra")
    from gcs.ray.bridge import Bridge
    from gcs_common.transport.target import Target

    logs.configure(log_format, log_level)
    patience = limits.check_seconds(patience, "--patience")
    with closing(Bridge(Target.discover(address, token), ray_address, pool, patience)) as running:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.default_int_handler)
        print(f"bridge is ready with {running.node_count} nodes", flush=True)
        with suppress(KeyboardInterrupt):
            running.run()


@ray.command()
def forget(
    pool: Pool = "ray", address: options.Address = None, token: options.Token = None
) -> None:
    """Declare dead the nodes of a Ray cluster that is gone, so that its groups move elsewhere."""
    from gcs.ray import identity
    from gcs_common.transport.target import Target

    identity.forget(Target.discover(address, token), pool)
    print(f"the pool {pool} has no nodes")
