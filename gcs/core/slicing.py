"""Long work is done in slices, so that it holds up no caller.

The core has no clock, so work is counted in steps of a few microseconds. The same events therefore
always give the same slices.
"""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterable
from enum import Enum
from typing import Final, TypeAlias, TypeVar

_T = TypeVar("_T")

Sliced: TypeAlias = Generator[None, None, _T]
"""Work that yields between slices and returns its result."""

SLICE = 1000
"""The steps in a slice."""
SEARCH_STEPS = 30
"""What even the easiest search costs."""


class Unfinished(Enum):
    """Stands for the result of work that has more slices to go."""

    UNFINISHED = "unfinished"


UNFINISHED: Final = Unfinished.UNFINISHED


class OutOfSteps(Exception):
    """A search has used up its budget."""


class Budget:
    """Counts the steps that some work takes, towards its next pause and towards its limit."""

    __slots__ = ("_limit", "_pause_at", "spent")

    def __init__(self, limit: float = math.inf) -> None:
        self._limit = limit
        self._pause_at = SLICE
        self.spent = 0

    @property
    def exhausted(self) -> bool:
        """Whether the limit has been passed."""
        return self.spent > self._limit

    def spend(self, steps: int) -> bool:
        """Count some steps, and say whether it is time to pause."""
        self.spent += steps
        if self.spent < self._pause_at:
            return False
        self._pause_at = self.spent + SLICE
        return True

    def check(self) -> None:
        """Give up if the budget is spent. Methods that are exact in polynomial time never ask."""
        if self.exhausted:
            raise OutOfSteps

    def run(self, work: Sliced[_T], slices: float = math.inf) -> _T | Unfinished:
        """Run and pay for a slice of some work, and more while the budget and `slices` last."""
        try:
            while True:
                next(work)
                self.spent += SLICE
                slices -= 1
                if slices <= 0 or self.exhausted:
                    return UNFINISHED
        except StopIteration as end:
            result: _T = end.value
            return result

    def run_sliced(self, work: Sliced[_T]) -> Sliced[_T | Unfinished]:
        """Like `run`, but pause wherever the work does."""
        while (result := self.run(work, slices=1)) is UNFINISHED:
            yield
            if self.exhausted:
                break
        return result


class Runner(deque[Sliced[None]]):
    """Unfinished tasks, which take turns."""

    def run_slice(self) -> None:
        """Run one slice of the next task, if there is one."""
        if self:
            task = self.popleft()
            if Budget().run(task, slices=1) is UNFINISHED:
                self.append(task)


def run_to_end(work: Sliced[_T]) -> _T:
    """Run some work without pausing."""
    result = Budget().run(work)
    assert result is not UNFINISHED
    return result


def run_while(condition: Callable[[], bool], work: Sliced[_T]) -> Sliced[_T | None]:
    """Run some work, and abandon it at the first pause after which a condition no longer holds."""
    budget = Budget()
    while condition():
        if (result := budget.run(work, slices=1)) is not UNFINISHED:
            return result
        yield
    return None


def for_each(items: Iterable[_T], action: Callable[[_T], object], per_slice: int) -> Sliced[None]:
    """Act on each item, with a pause after each full batch."""
    for number, item in enumerate(items, 1):
        action(item)
        if number % per_slice == 0:
            yield
