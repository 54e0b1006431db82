"""The errors that arise in the client itself, as opposed to those that servers report."""

from gcs_common.model.errors import GcsError, Unauthenticated


class GroupRemoved(GcsError):
    """The group is gone for good."""

    def __init__(self, placement_group_id: str, cause: str) -> None:
        super().__init__(placement_group_id, cause)
        self.placement_group_id = placement_group_id
        self.cause = cause

    def __str__(self) -> str:
        return f"placement group {self.placement_group_id} was removed: {self.cause}"


class Unproven(Unauthenticated):
    """The server is not of the token's cluster, so it was not told the token."""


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
