"""Counts a search's work in steps, so that it pauses and gives up at the same points every time."""

from collections.abc import Generator
from typing import TypeAlias, TypeVar

_Result = TypeVar("_Result")

Sliced: TypeAlias = Generator[None, None, _Result]
"""Work that yields between slices and returns its result."""

SLICE = 1000
"""Steps between pauses. A step is a few microseconds."""


class OutOfSteps(Exception):
    """A search has used up its budget."""


class Budget:
    """The steps that one search has taken."""

    __slots__ = ("_budget", "_pause_at", "_spent")

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._spent = 0
        self._pause_at = SLICE

    def spend(self, steps: int) -> bool:
        """Count some steps, and say whether it is time to pause."""
        self._spent += steps
        if self._spent < self._pause_at:
            return False
        self._pause_at = self._spent + SLICE
        return True

    def check(self) -> None:
        """Give up if the budget is spent. Methods that are exact in polynomial time never ask."""
        if self._spent > self._budget:
            raise OutOfSteps


def run_to_end(work: Sliced[_Result]) -> _Result:
    """Run a search to its end without pausing."""
    try:
        while True:
            next(work)
    except StopIteration as end:
        result: _Result = end.value
        return result
