"""What the exit status of a task or rank, an `Ending` on the wire, means to its submitter."""

import signal

from gcs_common.model.errors import (
    FailedPrecondition,
    GroupMoved,
    OutOfMemory,
    RankFailed,
    WorkerCrashed,
)
from gcs_common.work import pickling
from gcs_protos.v1.work_pb2 import Ending


def error_of(ending: Ending, origin: str) -> Exception:
    """The error for any status but a returned value. `origin` names the task or rank."""
    match ending.kind:
        case Ending.RAISED:
            return pickling.load_exception(ending.payload, origin)
        case Ending.OUT_OF_MEMORY:
            return OutOfMemory(f"{origin} ran out of memory: {ending.detail}")
        case Ending.RELEASED:
            return GroupMoved(f"{origin} was ended because its bundle was taken away")
        case Ending.EXITED:
            return WorkerCrashed(f"the worker of {origin} {describe_exit(ending.exit_code)}")
    return FailedPrecondition(f"{origin} could not be started: {ending.detail}")


def describe_exit(exit_code: int) -> str:
    """The end of a sentence about a process."""
    if exit_code >= 0:
        return f"exited with code {exit_code}"
    return f"was killed by signal {-exit_code} ({signal.strsignal(-exit_code)})"


def succeeded(ending: Ending) -> bool:
    """Whether a rank's function returned, or its command exited with 0."""
    return ending.kind == Ending.RETURNED or (ending.kind == Ending.EXITED and not ending.exit_code)


def exit_code_of(error: Exception | None) -> int:
    """The exit code that stands for the end of a run, as a shell would give it."""
    if isinstance(error, RankFailed):
        return error.exit_code if error.exit_code >= 0 else 128 - error.exit_code
    return int(error is not None)
