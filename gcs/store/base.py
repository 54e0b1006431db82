"""What the daemon needs of a store."""

from collections.abc import Mapping
from enum import StrEnum
from typing import Protocol, TypeAlias

from gcs.store.ended_jobs import JobQuery
from gcs_common.model.errors import FailedPrecondition, Unavailable

FORMAT_VERSION = 2


class Table(StrEnum):
    """Each table maps whole numbers to encoded messages of one type."""

    CLUSTER = "cluster"  # one ClusterIdentity
    EVENTS = "events"  # StoredEvents; see `EventLog`
    GROUPS = "placement_groups"  # PlacementGroupTableData, by sequence
    NODES = "nodes"  # Node, by sequence
    NODE_NAMES = "node_names"  # Node, by sequence; see `NodeNames`
    OUTCOMES = "outcomes"  # Outcome, by sequence
    QUOTAS = "quotas"  # Quota, by sequence
    JOBS = "jobs"  # StoredJob, in the order in which they were submitted
    ENDED_JOBS = "ended_jobs"  # StoredJob; see `ended_jobs.py`
    TOKENS = "tokens"  # StoredToken, by a random key
    USAGE = "usage"  # UsagePoint, by its second and its owner's number


Changes: TypeAlias = Mapping[str, Mapping[int, bytes | None]]
"""Records to write, by table; None deletes."""


class StoreError(Unavailable):
    """The store failed. A commit that raised this may or may not have taken effect."""


class Standby(StoreError):
    """Another daemon leads, and this one may not write."""


class Store(Protocol):
    """A database that any number of daemons read, and that their one leader commits to."""

    def __str__(self) -> str:
        """Where it is, without any password."""

    def claim(self) -> None:
        """Become the leader, or raise `Standby`.

        On return, no earlier leader writes or answers, and the records have the present format.
        """

    def check(self) -> None:
        """Raise `StoreError` unless this is still the leader. It seldom waits."""

    def resign(self) -> None:
        """Let another daemon lead."""

    def begin_term(self, at_least: int = 0) -> int:
        """Durably start a new period of writing, and return its number, which never repeats."""

    def read(self, table: Table) -> list[tuple[int, bytes]]:
        """All records of a table, in the order of their keys."""

    def key_range(self, table: Table) -> range:
        """From the least key of a table to its greatest; `range(0)` if it has none."""

    def read_range(self, table: Table, keys: range) -> list[tuple[int, bytes]]:
        """The records of a table whose keys are in a range, in the order of those."""

    def find_jobs(self, query: JobQuery) -> list[tuple[int, bytes]]:
        """Some records of `Table.ENDED_JOBS`."""

    def commit(self, changes: Changes, *, sync: bool = True) -> None:
        """Apply all changes or none. Without `sync`, a power cut may undo the commit."""

    def insert(self, table: Table, key: int, record: bytes) -> None:
        """Durably add a record, unless its key is taken. A standby may do this too."""

    def close(self) -> None:
        """Release the database."""


def check_format(version: int, source: object) -> None:
    """Refuse a database or backup that a later release wrote."""
    if version > FORMAT_VERSION:
        raise FailedPrecondition(
            f"{source} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade gcs-placement"
        )
