"""What every owner in every team has used, stored with each change and thinned as it ages."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable

from gcs.core import OwnerHolding
from gcs.core.slicing import Budget, Sliced
from gcs.server.engine.usage_curve import Rows, UsageCurve, first_point

_DAY = 86400
_TIERS = ((35 * _DAY, _DAY), (_DAY, 3600), (3600, 300))
"""Past each age, one point is kept for each stretch of so many seconds."""
_CURVE_BITS = 28
"""A point's key is its second and then its curve's number, so that one commit's are together."""


class UsageLedger:
    """Its own clock is the daemon's, but is put forward if that is behind the last point."""

    def __init__(
        self,
        rows: Iterable[tuple[int, bytes]],
        put: Callable[[int, bytes | None], object],
        now: float,
    ) -> None:
        stored = defaultdict[int, tuple[list[int], list[bytes]]](lambda: ([], []))
        for key, point in rows:
            seconds, points = stored[key & ((1 << _CURVE_BITS) - 1)]
            seconds.append(key >> _CURVE_BITS)
            points.append(point)
        self.curves = [UsageCurve(*stored[number]) for number in range(len(stored))]
        self._numbers = {(c.namespace, c.owner): number for number, c in enumerate(self.curves)}
        self.clock_offset = max([0, *(curve.last_change - now for curve in self.curves)])
        self._put = put
        self._thinned = [0] * len(_TIERS)

    def record(self, holdings: Iterable[OwnerHolding], now: float) -> None:
        """Have the next commit store what some owners hold from now on."""
        for namespace, owner, held in holdings:
            if (number := self._numbers.get((namespace, owner))) is None:
                if not held:
                    continue
                number = self._numbers[namespace, owner] = len(self.curves)
                origin = first_point(namespace, owner)
                self.curves.append(UsageCurve([0], [origin]))
                self._put(number, origin)
            self._store(number, self.curves[number].hold(held, now + self.clock_offset))

    def recent_use(self, now: float) -> dict[str, dict[str, float]]:
        """Each team's recent use beyond its guarantee. What has faded to nothing is left out."""
        teams = defaultdict[str, Counter[str]](Counter)
        for curve in self.curves:
            if max((recent := curve.recent(now + self.clock_offset)).values(), default=0) >= 1:
                team = teams[curve.namespace]
                (team.subtract if curve.owner is None else team.update)(recent)
        return {namespace: dict(+used) for namespace, used in teams.items()}

    def thin(self, now: float) -> Sliced[None]:
        """Have the next commits merge the points that have come of age."""
        before = self._thinned
        self._thinned = [int(now + self.clock_offset - age) // wide * wide for age, wide in _TIERS]
        budget, coarser = Budget(), 0
        for done, end, (_, width) in zip(before, self._thinned, _TIERS, strict=True):
            start, coarser = max(done, coarser), end
            for number in range(len(self.curves)) if start < end else ():
                steps = 1 + len((curve := self.curves[number]).points) // 20
                self._store(number, curve.thin(start, end, width))
                if budget.spend(steps):
                    yield

    def _store(self, number: int, rows: Rows) -> None:
        for second, point in rows:
            self._put(second << _CURVE_BITS | number, point)
