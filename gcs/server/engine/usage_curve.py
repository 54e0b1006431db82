"""How much one owner in one team has used, as a function of time.

There is a point for each change in what is held, and a straight line from it to the next. Merging
some points into the last of them loses only the shape of the curve between them.
"""

import math
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, zip_longest

from gcs.core import HALF_LIFE
from gcs_common.model import limits
from gcs_common.model.quantities import CPU, GPU, MEMORY
from gcs_common.model.quotas import is_model
from gcs_common.model.ray_names import NODE_PREFIX
from gcs_protos.v1.usage_pb2 import UsagePoint

_DECAY = math.log(2) / HALF_LIFE

Rows = Iterator[tuple[int, bytes | None]]
"""Points to store, by their whole second; None deletes."""


class UsageCurve:
    """Points stay encoded, since most are never read."""

    __slots__ = ("_held", "_keys", "_last", "namespace", "owner", "points", "seconds")

    def __init__(self, seconds: Sequence[int], points: list[bytes]) -> None:
        origin = UsagePoint.FromString(points[0])
        self.namespace, self._keys = origin.namespace, origin.keys[:]
        self.owner = None if origin.within_guarantee else origin.owner
        self.seconds, self.points = array("q", seconds), points
        self._last = UsagePoint.FromString(points[-1])
        self._held = self._last.held[:]

    @property
    def last_change(self) -> float:
        """The time of the last point."""
        return self._last.time

    def hold(self, units: Mapping[str, int], now: float) -> Rows:
        """Note what is held from now on. Changes within one second share a point."""
        if added := [key for key in units if key not in self._keys and self._has_room_for(key)]:
            self._keys += added
            self.points[0] = first_point(self.namespace, self.owner, self._keys)
            yield 0, self.points[0]
        held: list[float] = [units.get(key, 0) for key in self._keys]
        if held == self._held:
            return
        last = self._last
        second = int(now := max(now, last.time))
        point = UsagePoint(
            time=now, held=held, totals=_totals(last, now), recent=_recent(last, now)
        )
        if second == self.seconds[-1]:
            point.span = now - last.time + last.span
            self.points[-1] = point.SerializeToString()
        else:
            self.seconds.append(second)
            self.points.append(point.SerializeToString())
        self._last, self._held = point, held
        yield second, self.points[-1]

    def thin(self, start: int, end: int, width: int) -> Rows:
        """Between two multiples of `width`, merge the points of each stretch of that width."""
        low, high = (bisect_left(self.seconds, second, 1) for second in (start, end))
        for _, alike in groupby(self.seconds[low:high], lambda second: second // width):
            *merged, kept = alike
            if merged:
                first, last = map(self._point, (low, low + len(merged)))
                last.span = last.time - first.time + first.span
                del self.seconds[low : low + len(merged)], self.points[low : low + len(merged)]
                self.points[low] = last.SerializeToString()
                yield from ((second, None) for second in merged)
                yield kept, self.points[low]
            low += 1

    def used(self, since: float, until: float) -> tuple[dict[str, float], float]:
        """The unit-seconds of each key, and the longest span within which an end was estimated."""
        (before, first_span), (after, last_span) = self._at(since), self._at(until)
        gained = (b - a for a, b in zip_longest(before, after, fillvalue=0.0))
        used = {key: units for key, units in zip(self._keys, gained, strict=False) if units > 0}
        return used, max(first_span, last_span)

    def recent(self, now: float) -> dict[str, float]:
        """The unit-seconds of each key, halved for each `HALF_LIFE` since."""
        return dict(zip(self._keys, _recent(self._last, now), strict=False))

    def _at(self, time: float) -> tuple[list[float], float]:
        index = bisect_right(self.seconds, time) - 1
        if (point := self._point(index)).time > time:
            point, following = self._point(index - 1), point
        elif index + 1 < len(self.points):
            following = self._point(index + 1)
        else:
            return _totals(point, time), 0
        began = following.time - following.span
        if time <= began:
            return _totals(point, time), 0
        part = (time - began) / following.span
        ends = zip_longest(_totals(point, began), following.totals, fillvalue=0.0)
        return [a + (b - a) * part for a, b in ends], following.span

    def _point(self, index: int) -> UsagePoint:
        return UsagePoint.FromString(self.points[index])

    def _has_room_for(self, key: str) -> bool:
        if key in (CPU, GPU, MEMORY) or is_model(key):
            return True
        # Ray's resources of this kind name a node, so there is no end to them.
        return len(self._keys) < limits.USAGE_KEYS and not key.startswith(NODE_PREFIX)


def first_point(namespace: str, owner: str | None, keys: Sequence[str] = ()) -> bytes:
    """The point that says whose a curve is. With no owner, it is a team's use of its guarantee."""
    point = UsagePoint(
        namespace=namespace, owner=owner or "", keys=keys, within_guarantee=owner is None
    )
    return point.SerializeToString()


def _totals(point: UsagePoint, time: float) -> list[float]:
    seconds, pairs = time - point.time, zip_longest(point.totals, point.held, fillvalue=0.0)
    return [total + units * seconds for total, units in pairs]


def _recent(point: UsagePoint, time: float) -> list[float]:
    lost = -math.expm1(_DECAY * (point.time - time))
    pairs = zip_longest(point.recent, point.held, fillvalue=0.0)
    return [used + (units / _DECAY - used) * lost for used, units in pairs]
