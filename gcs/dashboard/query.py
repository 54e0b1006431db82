"""What a screen asks for, and the cutting of lists into pages."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias, TypeVar

from gcs_common.model.errors import InvalidArgument, quote

Json: TypeAlias = dict[str, Any]
T = TypeVar("T")

PAGE = 25
_DEEPEST_PAGE = 200
"""Of a list that the daemon has, since each page is fetched with all before it."""


class Query:
    """The query of a URL. What it lacks is an empty string."""

    def __init__(self, given: Mapping[str, str]) -> None:
        self._given = given
        self.page = self.whole("page", least=1) or 1

    def __getitem__(self, name: str) -> str:
        return self._given.get(name, "")

    def whole(self, name: str, least: int = 0) -> int | None:
        """A whole number, if one is given."""
        if not (text := self[name]):
            return None
        if not (text.isdecimal() and len(text) < 10 and int(text) >= least):
            raise InvalidArgument(f"{name}: {quote(text)} is not a whole number from {least}")
        return int(text)

    def time(self, name: str) -> float | None:
        """Unix seconds, if they are given."""
        if not (text := self[name]):
            return None
        with suppress(ValueError):
            if math.isfinite(seconds := float(text)):
                return max(seconds, 0)
        raise InvalidArgument(f"{name}: is not a time")

    @property
    def reach(self) -> int:
        """How many to fetch of a list of unknown length, in order to know if a page follows."""
        return min(self.page, _DEEPEST_PAGE) * PAGE + 1

    def cut(self, items: Sequence[T]) -> tuple[Sequence[T], Json]:
        """The page that is asked for, or else the last, and where it lies among all."""
        pages = max(1, -(-len(items) // PAGE))
        page = min(self.page, pages)
        start = (page - 1) * PAGE
        place = {"page": page, "pages": pages, "start": start, "total": len(items)}
        return items[start : start + PAGE], place

    def cut_start(self, items: Sequence[T]) -> tuple[Sequence[T], Json]:
        """As `cut`, of a list that was fetched as far as `reach`. Its total may be unknown."""
        shown, place = self.cut(items[: self.reach - 1])
        if len(items) >= self.reach:
            place |= {"total": None, "pages": min(place["page"] + 1, _DEEPEST_PAGE)}
        return shown, place
