"""What the exit status of a task or rank, an `Ending` on the wire, means to its submitter."""

import signal

from gcs_common.model.errors import (
    FailedPrecondition,
    GcsError,
    GroupMoved,
    OutOfMemory,
    WorkerCrashed,
)
from gcs_common.work import pickling
from gcs_protos.v1.work_pb2 import Ending

_ERRORS: dict[int, type[GcsError]] = {
    Ending.OUT_OF_MEMORY: OutOfMemory,
    Ending.RELEASED: GroupMoved,
    Ending.EXITED: WorkerCrashed,
}


def error_of(ending: Ending, origin: str) -> Exception:
    """The error for any status but a returned value. `origin` names the task or rank."""
    if ending.kind == Ending.RAISED:
        return pickling.load_exception(ending.payload, origin)
    if ending.kind == Ending.EXITED:
        origin = f"the worker of {origin}"
    return _ERRORS.get(ending.kind, FailedPrecondition)(describe(ending, origin))


def describe(ending: Ending, origin: str) -> str:
    """A sentence about any status but a returned value. It unpickles nothing."""
    match ending.kind:
        case Ending.RAISED:
            return f"{origin} raised an exception"
        case Ending.OUT_OF_MEMORY:
            return f"{origin} ran out of memory: {ending.detail}"
        case Ending.RELEASED:
            return f"{origin} was ended because its bundle was taken away"
        case Ending.EXITED:
            note = ending.detail and f" ({ending.detail})"
            return f"{origin} {describe_exit(ending.exit_code)}{note}"
    return f"{origin} could not be started: {ending.detail}"


def describe_exit(exit_code: int) -> str:
    """The end of a sentence about a process."""
    if exit_code >= 0:
        return f"exited with code {exit_code}"
    known = -exit_code in signal.valid_signals()
    return f"was killed by signal {-exit_code}" + (
        f" ({signal.strsignal(-exit_code)})" if known else ""
    )


def shell_code(exit_code: int) -> int:
    """An exit code as a shell would give it."""
    return exit_code if exit_code >= 0 else 128 - exit_code
