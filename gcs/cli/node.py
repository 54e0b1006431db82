"""`gcs node`, and the options that describe a node to any command that starts one."""

import asyncio
from collections.abc import Iterable
from functools import partial
from typing import Annotated

from gcs import logs
from gcs.agent.settings import NodeSettings
from gcs.cli import options
from gcs.cli.options import parse_amounts, parse_pairs
from gcs.logs import LogFormat, LogLevel
from gcs_common.model.quantities import CPU, GPU, MEMORY

_PANEL = "Node"
_option = partial(options.option, _PANEL)


Cpus = Annotated[float | None, _option("CPUs to offer. Default: all that this process may use.")]
Gpus = Annotated[int | None, _option("GPUs to offer. Default: all that no other agent offers.")]
Memory = Annotated[
    str | None, _option("Memory to offer, such as 16Gi or 500M. Default: all.", metavar="BYTES")
]
Resources = Annotated[
    list[str] | None, _option("A further resource; repeatable.", metavar="NAME=AMOUNT")
]
Labels = Annotated[list[str] | None, _option("A label; repeatable.", metavar="KEY=VALUE")]
NoDetect = Annotated[
    bool, _option("Offer exactly what is given. GPUs then need no devices.", "--no-detect")
]
Listen = Annotated[
    str | None,
    _option(
        "Where to take tasks. Default: a free port on the interface that reaches the daemon.",
        metavar="HOST[:PORT]",
    ),
]
Advertise = Annotated[
    str | None, _option("Where clients reach --listen, if that differs.", metavar="HOST[:PORT]")
]
InstanceId = Annotated[
    str,
    _option(
        "The provider's id of this machine, for an autoscaler.",
        envvar=["GCS_INSTANCE_ID", "RAY_CLOUD_INSTANCE_ID"],
    ),
]
NodeType = Annotated[
    str,
    _option(
        "The autoscaler's name for this kind of machine.",
        envvar=["GCS_NODE_TYPE", "RAY_NODE_TYPE_NAME"],
    ),
]
DrainDeadline = Annotated[
    float, options.seconds_option("How long groups have to leave after SIGTERM.", _PANEL)
]
Notice = Annotated[
    str | None,
    _option(
        "A shell command that succeeds when this machine is about to go, and prints the time left. "
        "The node is then drained.",
        metavar="COMMAND",
        envvar="GCS_NOTICE_COMMAND",
    ),
]
Name = Annotated[
    str, _option("A drain or cordon passes to the next node of this name. Default: the host's.")
]
HealthCheck = Annotated[
    str | None,
    _option(
        "A shell command. While it fails, the node takes no new work.",
        metavar="COMMAND",
        envvar="GCS_HEALTH_CHECK",
    ),
]
HealthInterval = Annotated[float, options.seconds_option("How often to run it.", _PANEL)]


def node(
    address: options.Address = None,
    token: options.Token = None,
    name: Name = "",
    cpus: Cpus = None,
    gpus: Gpus = None,
    memory: Memory = None,
    resource: Resources = None,
    label: Labels = None,
    no_detect: NoDetect = False,
    listen: Listen = None,
    advertise: Advertise = None,
    instance_id: InstanceId = "",
    node_type: NodeType = "",
    drain_deadline: DrainDeadline = NodeSettings.drain_deadline,
    notice_command: Notice = None,
    health_check: HealthCheck = None,
    health_interval: HealthInterval = NodeSettings.health_interval,
    log_format: options.Format = LogFormat.CONSOLE,
    log_level: options.Level = LogLevel.INFO,
) -> None:
    """Offer this machine to the daemon, and run the work that is sent to its bundles.

    SIGTERM moves its groups away with notice, then ends it. Ctrl-C ends it at once.
    """
    from gcs.agent.main import run_until_signalled
    from gcs_common.transport.target import Target

    settings = NodeSettings(
        resources=node_resources(cpus, gpus, memory, resource),
        labels=parse_pairs(label or (), "--label"),
        detect=not no_detect,
        listen=listen,
        advertise=advertise,
        instance_id=instance_id,
        node_type=node_type,
        drain_deadline=drain_deadline,
        notice_command=notice_command,
        name=name,
        health_check=health_check,
        health_interval=health_interval,
    )
    logs.configure(log_format, log_level)
    asyncio.run(run_until_signalled(settings, Target.discover(address, token)))


def node_resources(
    cpus: float | None, gpus: int | None, memory: str | None, others: Iterable[str] | None
) -> dict[str, float]:
    """The resources that `--cpus`, `--gpus`, `--memory` and `--resource` give."""
    known = {CPU: cpus, GPU: gpus, MEMORY: memory}
    pairs = [f"{name}={amount}" for name, amount in known.items() if amount is not None]
    return parse_amounts([*pairs, *(others or ())], "resources")
