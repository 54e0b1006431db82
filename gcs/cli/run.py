"""`gcs run`."""

import inspect
import logging
import os
import shlex
import signal
import sys
from functools import partial
from typing import Annotated, Any, cast

import typer

from gcs.cli import options, output
from gcs.cli.connection import connected, find_group
from gcs.cli.spec_options import read_specs
from gcs_client import Client, PlacementGroup, RankFailed
from gcs_common.model.errors import InvalidArgument
from gcs_common.work import runs
from gcs_common.work.exits import exit_code_of
from gcs_protos.v1.spec_pb2 import PlacementGroupSpec
from gcs_protos.v1.work_pb2 import RunSpec

_option = partial(options.option, "Run")


def _read_request(**flags: Any) -> PlacementGroupSpec | None:
    """The group that the flags ask for, or None if there is no such flag."""
    if all(value in (None, [], ()) for value in flags.values()):
        return None
    if not flags["files"]:
        flags["bundles"] = flags["bundles"] or ["CPU=1"]
    spec, *others = read_specs(**flags)
    if others:
        raise InvalidArgument(f"--file: describes {len(others) + 1} groups, and a run takes one")
    return spec


_flags = list(inspect.signature(read_specs).parameters.values())
options.with_parameters(cast(options.Command, _read_request), _flags)


@options.provide("request", _read_request)
@connected
def run(
    client: Client,
    request: PlacementGroupSpec | None,
    command: Annotated[list[str], typer.Argument(metavar="COMMAND", help="What to run, after --.")],
    group: Annotated[
        str | None, _option("Run in an existing group, which stays afterwards.", "--group", "-g")
    ] = None,
    per: Annotated[str, _option("What gets one process.", metavar="bundle|gpu")] = "bundle",
    max_restarts: Annotated[int, _option("How often to launch again after a loss.")] = 0,
    env: Annotated[
        list[str] | None,
        _option(
            "A variable; without a value, this shell's. Repeatable.",
            *("--env", "-e"),
            metavar="NAME[=VALUE]",
        ),
    ] = None,
    cwd: Annotated[
        str | None, _option("The folder on the nodes. Default: this one, where they have it.")
    ] = None,
    notice_signal: Annotated[str, _option("The signal before a move or pause.")] = "SIGTERM",
    detach: Annotated[
        bool, _option("Hand the run to the daemon, and return at once.", "--detach", "-d")
    ] = False,
) -> None:
    """Run a command as a gang, with the variables that torchrun sets, and pass on its exit code.

    It gets a group of its own, by default one CPU, which is removed when the command ends.

    \b
    Examples:
      gcs run --bundle 2xGPU=8 --fallback GPU=8 --per gpu --max-restarts 3 -- python train.py
      gcs run --detach --name train -f train.yaml -- python train.py
    """
    variables = _variables(env or [])
    # Checked now, so that no group is created for a run that is not valid.
    spec = runs.build_spec(command, per, max_restarts, variables, cwd, notice_signal)
    if group is not None and request is not None:
        raise InvalidArgument("--group names an existing group, so no other flag may describe one")
    _stop_as_on_ctrl_c(signal.SIGTERM, signal.SIGHUP)
    with client:
        if group is None:
            request = request or read_specs(bundles=["CPU=1"])[0]
            request.detached = detach
            (handle,) = client.placement_groups([request])
        else:
            handle = client.get_placement_group(find_group(client, group).placement_group_id)
        if detach:
            _hand_over(client, handle, spec, owned=group is None)
            return
        logging.basicConfig(format="gcs: %(message)s", level=logging.INFO)
        try:
            handle.run(
                command,
                per=per,
                max_restarts=max_restarts,
                env=variables,
                cwd=cwd,
                notice_signal=notice_signal,
            )
        except RankFailed as failure:
            print(f"gcs: {failure}", file=sys.stderr)
            raise typer.Exit(exit_code_of(failure)) from None
        except KeyboardInterrupt:
            raise typer.Exit(128 + signal.SIGINT) from None


def _hand_over(client: Client, group: PlacementGroup, spec: RunSpec, owned: bool) -> None:
    try:
        client.api.start_run(group.id, spec, remove_group=owned).result()
    except BaseException:
        if owned:
            client.remove_placement_group(group)
        raise
    name = shlex.quote(group.name or group.id)
    output.say(f"started in group {name}")
    output.say(f"`gcs logs --follow {name}` shows its output, and `gcs remove {name}` ends it")


def _variables(given: list[str]) -> dict[str, str]:
    variables = {}
    for name, has_value, value in (entry.partition("=") for entry in given):
        if not has_value and name not in os.environ:
            raise InvalidArgument(f"--env: {name!r} has no value here; use --env {name}=VALUE")
        variables[name] = value if has_value else os.environ[name]
    return variables


def _stop_as_on_ctrl_c(*numbers: signal.Signals) -> None:
    for number in numbers:
        if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
            signal.signal(number, lambda received, _: sys.exit(128 + received))
