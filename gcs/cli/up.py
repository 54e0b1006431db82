"""`gcs up`."""

import asyncio

from gcs import logs
from gcs.agent import main as agent
from gcs.agent.settings import NodeSettings
from gcs.cli import node, options
from gcs.cli.server import announce, announce_dashboard, serve
from gcs.cli.settings import with_settings
from gcs.logs import LogFormat, LogLevel
from gcs.server.settings import Settings
from gcs_common.model.ray_names import HEAD_RESOURCE
from gcs_common.transport.target import Target


@with_settings
def up(
    settings: Settings,
    cpus: node.Cpus = None,
    gpus: node.Gpus = None,
    memory: node.Memory = None,
    resource: node.Resources = None,
    label: node.Labels = None,
    no_detect: node.NoDetect = False,
    log_format: options.Format = LogFormat.CONSOLE,
    log_level: options.Level = LogLevel.INFO,
) -> None:
    """Start a daemon and offer this machine to it, until Ctrl-C.

    Ctrl-C ends the work here at once. SIGTERM first gives it notice, and up to 30 s to save itself.
    """
    # Ray's autoscaler needs a head with an instance id, which is a node of its own.
    head = {} if no_detect or settings.ray_listen else {HEAD_RESOURCE: 1.0}
    offer = NodeSettings(
        resources=head | node.node_resources(cpus, gpus, memory, resource),
        labels=options.parse_pairs(label or (), "--label"),
        detect=not no_detect,
    )

    async def run() -> None:
        stop, drain = agent.heed_signals()
        async with serve(settings) as credentials:
            announce(credentials)
            announce_dashboard(settings)
            target = Target.discover(credentials.address, credentials.token)
            await agent.run(offer, target, stop, drain)

    logs.configure(log_format, log_level)
    asyncio.run(run())
