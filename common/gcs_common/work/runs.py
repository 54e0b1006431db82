"""What a gang may be asked to run. Submitter, daemon and agent all validate with this."""

import os
import re
import signal
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TypeAlias, TypedDict

from gcs_common.model import arguments, limits
from gcs_common.model.arguments import text
from gcs_common.model.errors import InvalidArgument, quote
from gcs_common.model.requirements import OptionSpec
from gcs_common.work import pickling, shares
from gcs_common.work.manifest import is_inside
from gcs_protos.v1.work_pb2 import Folder, RunSpec

Path: TypeAlias = str | os.PathLike[str]
Command: TypeAlias = str | Sequence[Path]
Work: TypeAlias = Command | Callable[[], object]


class RunKeywords(TypedDict, total=False):
    """The keyword-only arguments of `run`, which `submit` takes too."""

    per: str
    """One rank for each `bundle`, the default, or each `gpu`. A fraction of a GPU counts as one."""
    max_restarts: int
    """How often to launch the gang again after a failure. Default: 0."""
    env: Mapping[str, str] | None
    """Variables that are added to the agent's environment. Yours is not passed on."""
    cwd: Path | None
    """The folder to start in. It must exist in the workdir, or else on every node, where a relative
    one starts from your own. Default: yours where a node has it, or else an empty one."""
    workdir: Path | None
    """A folder to send to the nodes, and start in."""
    notice_signal: int | str
    """The signal that asks a command to save itself. Default: SIGTERM."""
    stall_timeout: float | None
    """Seconds without output from any rank that count as a failure."""


def build_spec(
    work: Work,
    per: str = "bundle",
    max_restarts: int = 0,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    workdir: Path | None = None,
    notice_signal: int | str = "SIGTERM",
    stall_timeout: float | None = None,
) -> RunSpec:
    """Convert and validate the arguments of `run`. The caller adds the snapshot of `workdir`."""
    if (unit := text(per, "per").lower()) not in ("bundle", "gpu"):
        raise InvalidArgument(f"per: is {quote(per)}, must be 'bundle' or 'gpu'")
    if not isinstance(env, Mapping | None):
        raise InvalidArgument(f"env: is {quote(env)}, must be a dict")
    folder = current_folder() if cwd is None else Folder(path=as_path(cwd, "cwd"), required=True)
    if workdir is not None:
        inner = os.path.normpath("." if cwd is None else folder.path)
        folder = Folder(path="" if inner == "." else _check_inside(inner), required=True)
    elif folder.required:  # A node would start from its agent's folder, and find other files.
        folder.path = os.path.abspath(os.path.expanduser(folder.path))  # noqa: PTH100, PTH111
    spec = RunSpec(
        per_gpu=unit == "gpu",
        max_restarts=arguments.count(max_restarts, "max_restarts"),
        env={text(k, "env: a key"): text(v, f"env[{quote(k)}]") for k, v in (env or {}).items()},
        cwd=folder,
        notice_signal=parse_signal(notice_signal).name,
        stall_timeout=arguments.number(stall_timeout or 0, "stall_timeout"),
    )
    if callable(work):
        spec.function = bytes(pickling.dump_call(work, (), {}))
    elif isinstance(work, str):
        spec.command.extend(["/bin/sh", "-c", text(work, "command")] if work.strip() else [])
    elif isinstance(work, list | tuple):
        spec.command.extend(as_path(word, f"command[{index}]") for index, word in enumerate(work))
    else:
        raise InvalidArgument(f"command: is {quote(work)}, must be a list, a string or a function")
    check_spec(spec)
    return spec


def current_folder() -> Folder:
    """This process's working directory, for nodes that have it too."""
    with suppress(OSError, ValueError):
        return Folder(path=os.getcwd())  # noqa: PTH109
    return Folder()


def check_spec(spec: RunSpec) -> signal.Signals:
    """Validate a run, and return the signal that gives it notice."""
    if bool(spec.command and spec.command[0]) == bool(spec.function):
        raise InvalidArgument("command: needs a program or a function, and not both")
    for word in (*spec.command, *spec.env.keys(), *spec.env.values(), spec.cwd.path):
        if "\0" in word:
            raise InvalidArgument("command, env and cwd: cannot hold a NUL character")
    for name in spec.env:
        if not name or "=" in name:
            raise InvalidArgument(f"env: {quote(name)} is not the name of a variable")
    if spec.command:
        limits.check_count(spec.ByteSize(), limits.COMMAND_BYTES, "bytes", "command and env")
    limits.check_seconds(spec.stall_timeout, "stall_timeout")
    check_folder(spec.cwd)
    return parse_signal(spec.notice_signal or signal.SIGTERM)


def check_folder(folder: Folder) -> None:
    """Refuse a snapshot's id that is none, and a path that leaves the snapshot."""
    if folder.snapshot_id and not re.fullmatch("[0-9a-f]{64}", folder.snapshot_id):
        raise InvalidArgument(f"snapshot_id: {quote(folder.snapshot_id)} is not from PutSnapshot")
    if folder.snapshot_id and folder.path:
        _check_inside(folder.path)


def check_fits(spec: RunSpec, options: Sequence[OptionSpec]) -> None:
    """Refuse a run that would have no rank in any option."""
    if not any(ranks_of(spec, option) for option in options):
        raise InvalidArgument("per: is 'gpu', but no option of the group has a GPU")


def ranks_of(spec: RunSpec, option: OptionSpec) -> dict[int, int]:
    """The number of ranks in each bundle that has any, by its index."""
    counts = (shares.ranks(bundle.resources, spec.per_gpu) for bundle in option.bundles)
    return {index: count for index, count in enumerate(counts) if count}


def _check_inside(path: str) -> str:
    if not is_inside(path.encode()):
        raise InvalidArgument(
            f"cwd: is {quote(path)}; with a workdir it must be a path within that"
        )
    return path


def as_path(given: object, place: str) -> str:
    """Check that something is a path."""
    return text(os.fspath(given) if isinstance(given, os.PathLike) else given, place)


def parse_signal(given: int | str, place: str = "notice_signal") -> signal.Signals:
    """A signal, from its name or its number."""
    try:
        if isinstance(given, str) and not given.isdigit():
            return signal.Signals["SIG" + given.upper().removeprefix("SIG")]
        return signal.Signals(int(given))
    except (KeyError, TypeError, ValueError):
        raise InvalidArgument(f"{place}: {quote(given)} is not a signal") from None
