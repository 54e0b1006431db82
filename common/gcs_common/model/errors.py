"""Every error. One with a `code` crosses the wire as that gRPC status; the rest arise locally."""

from typing import ClassVar, Self

REASON_TRAILER = "gcs-reason"
"""The gRPC trailer that carries an error's `reason`."""


class GcsError(Exception):
    """The base of every error that this project raises."""

    code: ClassVar[int] = 13  # INTERNAL
    reason: ClassVar[str] = ""
    """Tells errors of one code apart, as the field of that name in `google.rpc.ErrorInfo` does."""
    retryable: bool = False
    """Whether the same call may succeed if it is made again."""


class InvalidArgument(GcsError, ValueError):
    """A request breaks a rule. The message names the place and the cause."""

    code = 3


class NotFound(GcsError, ValueError):
    """No group or node has that name or id."""

    code = 5


class AlreadyExists(GcsError, ValueError):
    """A live group of the namespace has that name."""

    code = 6


class PermissionDenied(GcsError):
    """The token is good, but does not allow this call."""

    code = 7


class Overloaded(GcsError):
    """The server has reached one of its bounds."""

    code = 8
    retryable = True


class FailedPrecondition(GcsError):
    """The call does not apply to things as they are."""

    code = 9


class Expired(GcsError):
    """A listing or watch cannot go on from where it was, and must start again."""

    code = 10
    retryable = True


class Unimplemented(GcsError):
    """The server has no such method."""

    code = 12


class Unavailable(GcsError):
    """The server cannot be reached, or cannot serve now."""

    code = 14
    retryable = True


class Unauthenticated(GcsError):
    """The token is missing or wrong, or the server could not prove itself."""

    code = 16


class DaemonFault(Unavailable):
    """The daemon is reached, but cannot serve because of a fault of its own, or of its store."""

    reason = "DAEMON_FAULT"

    @classmethod
    def caused_by(cls, error: Exception) -> Self:
        """The error for callers, after this one has stopped the daemon."""
        return cls(f"the daemon cannot serve: {error}")


class ConnectionRefused(Unavailable):
    """The machine answers, and nothing listens on the port."""


class Unproven(Unauthenticated):
    """The server is not of the token's cluster, so it was not told the token."""


class GroupRemoved(GcsError):
    """The group is gone for good."""

    def __init__(self, placement_group_id: str, cause: str) -> None:
        super().__init__(placement_group_id, cause)
        self.placement_group_id = placement_group_id
        self.cause = cause

    def __str__(self) -> str:
        return f"placement group {self.placement_group_id} was removed: {self.cause}"


class ClientClosed(GcsError):
    """The client was closed, or belongs to the process that this one was forked from."""


class InfeasibleOnActiveOption(GcsError):
    """Some option of the group could hold this work, but the active one cannot."""


class NodeLost(GcsError):
    """The node died or could not be reached. The work may have run, in part or whole."""

    retryable = True


class GroupMoved(GcsError):
    """The work's bundle was taken away before it finished: by a move, an eviction or a pause."""

    retryable = True


class WorkerCrashed(GcsError):
    """The process ended in the middle of a task."""

    retryable = True


class TryAgain(GcsError):
    """A task raises this when there is nothing for it yet. It is run again, with backoff."""

    retryable = True


class OutOfMemory(GcsError):
    """The work was killed for its use of memory. It is never retried."""


class SerializationError(GcsError, ValueError):
    """A function, an argument or a result cannot be pickled or unpickled, or is too large."""


class TaskError(GcsError, RuntimeError):
    """Stands for a task's exception that cannot be raised as it is; that one is the `__cause__`.

    Either it cannot be unpickled here, or it would be taken for control flow, as `StopIteration`
    and `SystemExit` would.
    """


class RankFailed(GcsError):
    """A rank's process ended with an exit code other than 0, which is negative for a signal."""

    def __init__(self, message: str, rank: int, exit_code: int) -> None:
        super().__init__(message, rank, exit_code)
        self.rank = rank
        self.exit_code = exit_code

    def __str__(self) -> str:
        return str(self.args[0])


class BarrierError(GcsError):
    """A round of the barrier failed."""

    round: int | None = None
    """How many rounds had been passed. None if the barrier could not be reached."""
    arrived: tuple[int, ...] = ()
    missing: tuple[int, ...] = ()


class BarrierTimeout(BarrierError, TimeoutError):
    """Some ranks did not arrive in time."""


class BarrierBroken(BarrierError):
    """A rank has ended, and so will never arrive."""


_BY_CODE = {kind.code: kind for kind in GcsError.__subclasses__() if "code" in vars(kind)}


def from_status(code: int, details: str) -> GcsError:
    """Rebuild the error that a server reported."""
    return _BY_CODE.get(code, GcsError)(details)


def quote(text: object) -> str:
    """Show a user's value in a message: escaped, and short enough for a gRPC trailer."""
    shown = repr(text).replace("\n", " ")
    return shown if len(shown) <= 80 else f"{shown[:77]}..."


def cause_of(error: InvalidArgument) -> str:
    """An error's message without its place, for a caller that can name a better one."""
    return str(error).partition(": ")[2]
