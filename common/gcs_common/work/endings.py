"""Says what a node's answer means to the submitter, and shows what the work wrote."""

import signal
import sys
from contextlib import suppress

from gcs_common.model.errors import FailedPrecondition, GroupMoved, OutOfMemory, WorkerCrashed
from gcs_common.work import pickling
from gcs_protos.v1.work_pb2 import Ending, Output


def error_of(ending: Ending, origin: str) -> Exception:
    """The error for any ending but a returned value. `origin` names the task or rank."""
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


def write(output: Output, label: str) -> None:
    """Write lines to this process's own stream, each after a label such as `[rank 3]`."""
    prefix = f"[{label} {output.rank}] ".encode()
    lines = b"".join(prefix + line for line in output.lines.splitlines(keepends=True))
    stream = sys.stderr if output.stderr else sys.stdout
    encoding = stream.encoding or "utf-8"
    text = lines.decode(errors="replace").encode(encoding, "replace").decode(encoding)
    stream.write(text if text.endswith(("\n", "\r")) else f"{text}\n")
    stream.flush()


def show(output: Output, label: str) -> None:
    """As `write`, for work that goes on even if nobody reads its output."""
    with suppress(OSError, ValueError, AttributeError):
        write(output, label)
