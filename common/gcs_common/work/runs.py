"""What a gang may be asked to run. Submitter, daemon and agent all validate with this."""

import os
import signal
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from gcs_common.model import arguments
from gcs_common.model.arguments import text
from gcs_common.model.errors import InvalidArgument, quote
from gcs_common.model.requirements import OptionSpec
from gcs_common.work import pickling, shares
from gcs_common.work.nodes import current_folder
from gcs_protos.v1.work_pb2 import Folder, RunSpec

Path: TypeAlias = str | os.PathLike[str]
Work: TypeAlias = str | Sequence[Path] | Callable[[], object]


def build_spec(
    work: Work,
    per: str,
    max_restarts: int,
    env: Mapping[str, str] | None,
    cwd: Path | None,
    notice_signal: int | str,
) -> RunSpec:
    """Convert and validate the arguments of `run`."""
    if (unit := text(per, "per").lower()) not in ("bundle", "gpu"):
        raise InvalidArgument(f"per: is {quote(per)}, must be 'bundle' or 'gpu'")
    if not isinstance(env, Mapping | None):
        raise InvalidArgument(f"env: is {quote(env)}, must be a dict")
    spec = RunSpec(
        per_gpu=unit == "gpu",
        max_restarts=arguments.count(max_restarts, "max_restarts"),
        env={text(k, "env: a key"): text(v, f"env[{quote(k)}]") for k, v in (env or {}).items()},
        cwd=current_folder() if cwd is None else Folder(path=_path(cwd, "cwd"), required=True),
        notice_signal=_signal(notice_signal).name,
    )
    if callable(work):
        spec.function = bytes(pickling.dump_call(work, (), {}))
    elif isinstance(work, str):
        spec.command.extend(["/bin/sh", "-c", text(work, "command")] if work.strip() else [])
    elif isinstance(work, list | tuple):
        spec.command.extend(_path(word, f"command[{index}]") for index, word in enumerate(work))
    else:
        raise InvalidArgument(f"command: is {quote(work)}, must be a list, a string or a function")
    check_spec(spec)
    return spec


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
    return _signal(spec.notice_signal or signal.SIGTERM)


def check_fits(spec: RunSpec, options: Sequence[OptionSpec]) -> None:
    """Refuse a run that would have no rank in any option."""
    if not any(ranks_of(spec, option) for option in options):
        raise InvalidArgument("per: is 'gpu', but no option of the group has a GPU")


def ranks_of(spec: RunSpec, option: OptionSpec) -> dict[int, int]:
    """The number of ranks in each bundle that has any, by its index."""
    counts = (shares.ranks(bundle.resources, spec.per_gpu) for bundle in option.bundles)
    return {index: count for index, count in enumerate(counts) if count}


def _path(given: object, place: str) -> str:
    return text(os.fspath(given) if isinstance(given, os.PathLike) else given, place)


def _signal(given: int | str) -> signal.Signals:
    try:
        if isinstance(given, str) and not given.isdigit():
            return signal.Signals["SIG" + given.upper().removeprefix("SIG")]
        return signal.Signals(int(given))
    except (KeyError, TypeError, ValueError):
        raise InvalidArgument(f"notice_signal: {quote(given)} is not a signal") from None
