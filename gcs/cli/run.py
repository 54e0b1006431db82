"""`gcs run`."""

import inspect
import os
from functools import partial
from typing import Annotated, Any, NamedTuple, cast

import typer

from gcs.cli import options
from gcs.cli.attached import run_attached
from gcs.cli.connection import connected, find_group
from gcs.cli.job_words import announce
from gcs.cli.spec_options import read_specs
from gcs_client import Client
from gcs_common.model.errors import InvalidArgument
from gcs_common.work import runs
from gcs_common.work.arrays import parse_array
from gcs_protos.v1.run_service_pb2 import SubmitJobRequest
from gcs_protos.v1.spec_pb2 import PlacementGroupSpec

_option = partial(options.option, "Job")


class _Described(NamedTuple):
    """What the group's flags and files say."""

    name: str
    group: PlacementGroupSpec | None
    job: dict[str, Any]


def _read_request(**flags: Any) -> _Described:
    if all(value in (None, [], ()) for key, value in flags.items() if key != "name"):
        return _Described(flags["name"] or "", None, {})
    if not flags["files"]:
        flags["bundles"] = flags["bundles"] or ["CPU=1"]
    if len(specs := read_specs(**flags)) > 1:
        raise InvalidArgument(f"--file: describes {len(specs)} groups, and a run takes one")
    return _Described(specs[0].name, specs[0], dict(specs.job))


_flags = list(inspect.signature(read_specs).parameters.values())
options.with_parameters(cast(options.Command, _read_request), _flags)


@options.provide("described", _read_request)
@connected
def run(
    client: Client,
    described: _Described,
    command: Annotated[
        list[str] | None, typer.Argument(metavar="COMMAND", help="What to run, after --.")
    ] = None,
    detach: Annotated[
        bool, _option("Return at once, and leave it running.", "--detach", "-d")
    ] = False,
    group: Annotated[
        str | None, _option("Run in an existing group, which stays afterwards.", "--group", "-g")
    ] = None,
    per: Annotated[
        str | None, _option("What gets one process. Default: bundle.", metavar="bundle|gpu")
    ] = None,
    max_restarts: Annotated[
        int | None, _option("How often to launch again after a failure. Default: 0.")
    ] = None,
    stall_timeout: Annotated[
        float | None,
        options.seconds_option("Count so long without any output as a failure.", "Job"),
    ] = None,
    env: Annotated[
        list[str] | None,
        _option(
            "A variable; without a value, this shell's. Repeatable.",
            *("--env", "-e"),
            metavar="NAME[=VALUE]",
        ),
    ] = None,
    workdir: Annotated[
        str | None,
        _option("Send this folder, less what git ignores, and start in it.", metavar="FOLDER"),
    ] = None,
    cwd: Annotated[
        str | None,
        _option(
            "The folder on the nodes, or in the workdir. Default: this one, where they have it.",
            metavar="FOLDER",
        ),
    ] = None,
    notice_signal: Annotated[
        str | None, _option("The signal that asks it to save. Default: SIGTERM.", metavar="SIGNAL")
    ] = None,
    after: Annotated[
        list[str] | None, _option("Wait for this job to succeed; repeatable.", metavar="JOB")
    ] = None,
    array: Annotated[
        str | None,
        _option("One job for each index, as in 0-199%16: 16 at a time.", metavar="INDEXES"),
    ] = None,
    as_json: Annotated[bool, _option("With --detach, print the job as JSON.", "--json")] = False,
) -> None:
    """Run a command as a gang, with the variables that torchrun sets, and pass on its exit code.

    It gets a group of its own, by default one CPU, which is removed when the command ends.
    Ctrl-C gives it notice and the grace period, and a second one kills it.

    \b
    Examples:
      gcs run --bundle 2xGPU=8 --fallback GPU=8 --per gpu --workdir . -- python train.py
      gcs run --detach --name train -f train.yaml --max-restarts 5 -- python train.py
      gcs run --detach --name sweep --after train --array 0-199%16 -b GPU=1 -- python trial.py
    """
    flags = {
        "command": command or None,
        "per": per,
        "max_restarts": max_restarts,
        "stall_timeout": stall_timeout,
        "env": described.job.get("env", {}) | _variables(env or []),
        "workdir": workdir,
        "cwd": cwd,
        "notice_signal": notice_signal,
        "after": after or None,
        "array": array,
    }
    job = described.job | {key: value for key, value in flags.items() if value is not None}
    if "command" not in job:
        raise InvalidArgument("no command is given. Put one after --, or under `job` in the file")
    request = SubmitJobRequest(name=described.name, after=job.pop("after", ()))
    if "array" in job:
        parse_array(job["array"])
        request.array = job.pop("array")
    request.spec.CopyFrom(runs.build_spec(job.pop("command"), **job))
    if group is None:
        request.group.CopyFrom(described.group or read_specs(bundles=["CPU=1"])[0])
    elif described.group is None:
        request.placement_group_id = find_group(client, group).placement_group_id
    else:
        raise InvalidArgument("--group names an existing group, so no other flag may describe one")
    if as_json and not detach:
        raise InvalidArgument("--json: needs --detach, since the output is otherwise the job's own")
    with client:
        if not detach:
            raise typer.Exit(run_attached(client, request, job.get("workdir")))
        announce(
            client, client.api.submit_job(request, workdir=job.get("workdir")).result(), as_json
        )


def _variables(given: list[str]) -> dict[str, str]:
    variables = {}
    for name, has_value, value in (entry.partition("=") for entry in given):
        if not has_value and name not in os.environ:
            raise InvalidArgument(f"--env: {name!r} has no value here; use --env {name}=VALUE")
        variables[name] = value if has_value else os.environ[name]
    return variables
