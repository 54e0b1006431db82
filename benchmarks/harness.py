"""Runs measurements in alternating rounds, and turns them into rows of a table."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import TypeVar

T = TypeVar("T")


class Form(StrEnum):
    """How much to measure: enough to see that it works, for a few minutes, or in full."""

    TINY = "tiny"
    QUICK = "quick"
    FULL = "full"

    def pick(self, tiny: T, quick: T, full: T) -> T:
        """The value for this form."""
        return {Form.TINY: tiny, Form.QUICK: quick, Form.FULL: full}[self]

    @property
    def rounds(self) -> int:
        """How often each measurement is taken."""
        return self.pick(1, 3, 11)


@dataclass(frozen=True)
class Row:
    """One figure from each round, for this project and, if it has one, for its peer.

    A unit that ends in "/s" is a rate; for any other, less is better. `target` is the least ratio
    that is aimed for, or without a peer, the figure itself.
    """

    work: str
    unit: str
    ours: Sequence[float]
    peer: Sequence[float] = ()
    target: float | None = None

    @property
    def ratios(self) -> list[float]:
        """How many times better than the peer each round was."""
        pairs = zip(self.ours, self.peer, strict=False)
        return [ours / peer if self._is_rate else peer / ours for ours, peer in pairs]

    def cells(self) -> list[str]:
        """The row as text: medians, and the ratio's range."""
        ours = statistics.median(self.ours)
        if not self.peer:
            met = self.target and (ours >= self.target if self._is_rate else ours <= self.target)
            goal = f"{self.target:g} {self.unit}" if self.target else ""
            return [self.work, self._show(ours), "", "", goal + " (missed)" * (met is False)]
        ratios = self.ratios
        ratio = statistics.median(ratios)
        goal = f"{self.target:g}x" + " (missed)" * (ratio < self.target) if self.target else ""
        spread = f"{_digits(ratio)}x ({_digits(min(ratios))}-{_digits(max(ratios))})"
        return [self.work, self._show(ours), self._show(statistics.median(self.peer)), spread, goal]

    @property
    def _is_rate(self) -> bool:
        return self.unit.endswith("/s")

    def _show(self, figure: float) -> str:
        return f"{_digits(figure)} {self.unit}"


def alternate(rounds: int, *measurements: Callable[[], T]) -> list[list[T]]:
    """Warm each measurement up, then take them in turn, so that all meet the same noise."""
    for measurement in measurements:
        measurement()
    taken = [[measurement() for measurement in measurements] for _ in range(rounds)]
    return [list(figures) for figures in zip(*taken, strict=True)]


def seconds(work: Callable[[], object]) -> float:
    """How long something takes."""
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def percentile(figures: Sequence[float], percent: float) -> float:
    """The figure that this share of them does not exceed."""
    return sorted(figures)[round((len(figures) - 1) * percent / 100)]


def _digits(figure: float) -> str:
    return f"{figure:,.0f}" if figure >= 100 else f"{figure:.3g}"
