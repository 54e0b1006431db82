"""Work that is done in slices: a generator that yields every few milliseconds."""

from collections.abc import Generator
from typing import TypeAlias, TypeVar

from gcs.core.group import Group
from gcs.core.wants import Want

Result = TypeVar("Result")
Task: TypeAlias = Generator[None, None, Result]


def while_unchanged(group: Group, want: Want | None, task: Task[Result]) -> Task[Result | None]:
    """Run a task on a group's behalf, and abandon it once the group has another want."""
    while group.want is want:
        try:
            next(task)
        except StopIteration as end:
            result: Result = end.value
            return result
        yield
    return None
