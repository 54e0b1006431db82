"""What each team holds and is guaranteed. Amounts are in units, by the keys of a quota."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import TypeAlias

from gcs.core.state.booking import Booking, Charge
from gcs.core.state.group import Group
from gcs.core.state.node import NodeInfo
from gcs.core.state.preemptibles import Preemptibles
from gcs_common.model.quantities import GPU
from gcs_common.model.quotas import TeamQuota, is_model

Tally: TypeAlias = Counter[str]

HALF_LIFE = 7 * 86400.0
_DECAY = math.log(2) / HALF_LIFE


class Account:
    """One team. What is *committed* includes what its planned moves will add."""

    def __init__(self, namespace: str, now: float) -> None:
        self.namespace = namespace
        self.quota = TeamQuota(namespace)
        self.version = 0
        """Changes with its quota."""
        self.guarantee: dict[str, int] = {}
        """On the present nodes. That of GPU includes those of its models."""
        self.groups: dict[Group, None] = {}
        self.spec_bytes = 0
        self.held_by: defaultdict[str, Tally] = defaultdict(Counter)
        """What each owner holds."""
        self.committed_by: defaultdict[str, Tally] = defaultdict(Counter)
        self.committed: Tally = Counter()
        self.firm: Tally = Counter()
        """What is committed to groups that are not preemptible."""
        self.staying: Tally = Counter()
        """What is held, less what is being evicted."""
        self.owed: dict[object, bool] = {}
        """Which requests are within its guarantee, as long as nothing here changes."""
        self.share, self.share_time = (0.0, 0.0), math.nan
        self.preemptibles = Preemptibles()
        self._unclaimed: dict[str, int] | None = None
        self._recent: dict[str, float] = {}
        self._recent_time = now

    def invalidate(self) -> None:
        """Forget what was worked out from its amounts."""
        self.owed.clear()
        self.share_time, self._unclaimed = math.nan, None

    def held(self) -> Tally:
        """What its groups hold."""
        held: Tally = Counter()
        for owned in self.held_by.values():
            _add(held, owned.items(), 1)
        return held

    def beyond_guarantee(self, used: Mapping[str, int]) -> Mapping[str, int]:
        """The part of some use that fair share divides."""
        return {key: max(0, units - self.guarantee.get(key, 0)) for key, units in used.items()}

    def within_guarantee(self) -> dict[str, int]:
        """The part of what its groups hold that is guaranteed to it."""
        held = self.held()
        return {key: min(units, held[key]) for key, units in self.guarantee.items() if held[key]}

    def recent(self, now: float) -> Mapping[str, float]:
        """Unit-seconds of use beyond its guarantee, of which those of a week ago count half."""
        if (seconds := now - self._recent_time) > 0:
            kept = math.exp(-_DECAY * seconds)
            recent = {key: used * kept for key, used in self._recent.items()}
            for key, units in self.beyond_guarantee(self.held()).items():
                recent[key] = recent.get(key, 0) + units * (1 - kept) / _DECAY
            self._recent, self._recent_time = recent, now
        return self._recent

    def remember(self, recent: Mapping[str, float]) -> None:
        """Take the recent use that was stored."""
        self._recent = dict(recent)
        self.invalidate()

    def unused(self, used: Mapping[str, int]) -> dict[str, int]:
        """What is left of its guarantee. For GPU, that is the part which is for no one model."""
        left = {key: units - used.get(key, 0) for key, units in self.guarantee.items()}
        if GPU in left:
            left[GPU] -= sum([units for key, units in left.items() if units > 0 and is_model(key)])
        return left

    def covers(self, charge: Charge, used: Mapping[str, int]) -> bool:
        """Whether a charge is within its guarantee, if all that it uses, with that, is `used`."""
        left, asked = self.unused(used), dict(charge)
        plain = [left[key] for key in asked if key in left and key != GPU and not is_model(key)]
        if min(plain, default=0) < 0:
            return False
        if GPU not in asked:
            return bool(plain)
        by_model = sum(n for key, n in charge if is_model(key) and left.get(key, -1) >= 0)
        return by_model == asked[GPU] or left.get(GPU, -1) >= 0

    def is_borrowing(self) -> bool:
        """Whether it has a guarantee, and uses more than that of something."""
        return min(self.unused(self.staying).values(), default=0) < 0

    def spoken_for(self, key: str) -> int:
        """What nobody can take from it: its guarantee, or more if that is not preemptible."""
        if self._unclaimed is None:
            self._unclaimed = _with_total(
                {k: n for k, n in self.unused(self.firm).items() if n > 0}
            )
        return self.firm.get(key, 0) + self._unclaimed.get(key, 0)


class Accounts:
    """The account of each team that has a group, a quota or recent use."""

    def __init__(self) -> None:
        self.teams: dict[str, Account] = {}
        self.with_quota: dict[Account, None] = {}
        self.capacity: Tally = Counter()
        """What the live nodes have."""
        self.preemptibles = Preemptibles()
        """Those of all teams."""
        self.guaranteed: Tally = Counter()
        """The sum of the guarantees as they were set."""
        self.open: dict[str, int] = {}
        """For each key with a guarantee, what no team has spoken for."""
        self.has_opened = False
        """Whether that has grown since those who wait for it were told."""
        self._totals: list[tuple[str, int]] = []
        self.has_generic = False
        """Whether some guarantee of GPUs is for no one model."""
        self.is_outdated = False
        """Whether nodes or quotas have changed since the guarantees were worked out."""
        self.unrecorded: dict[Account, None] = {}
        """The teams whose use of their guarantee may have changed since it was handed over."""

    def of(self, namespace: str, now: float) -> Account:
        """A team's account, which is opened if it has none."""
        if namespace not in self.teams:
            self.teams[namespace] = Account(namespace, now)
        return self.teams[namespace]

    def share(self, account: Account, now: float) -> tuple[float, float]:
        """A team's largest share of anything beyond its guarantee, by weight: of late, and now."""
        if account.share_time != now:
            recent, present = (
                max((used[key] / n for key, n in self._totals if key in used), default=0)
                for used in (account.recent(now), account.beyond_guarantee(account.committed))
            )
            weight, account.share_time = account.quota.weight, now
            account.share = recent * _DECAY / weight, present / weight
        return account.share

    def left_to(self, account: Account, *, alone: bool = False) -> dict[str, int]:
        """What the other teams have not spoken for; or with `alone`, are not guaranteed."""
        if not alone:
            return {key: units + account.spoken_for(key) for key, units in self.open.items()}
        own = account.guarantee
        return {k: max(0, self.capacity[k] - n) + own.get(k, 0) for k, n in self.guaranteed.items()}

    def count_node(self, node: NodeInfo, sign: int) -> None:
        """Add a node's capacity, or take it away."""
        _add(self.capacity, node.total.items(), sign)
        if node.model_key and GPU in node.total:
            _add(self.capacity, [(node.model_key, node.total[GPU])], sign)
        self.is_outdated = True

    def book(self, group: Group, booking: Booking, sign: int, now: float) -> None:
        """Enter what a group holds and is promised, or take that out again."""
        account, owner = self.teams[group.spec.namespace], group.spec.owner
        account.recent(now)
        _add(held := account.held_by[owner], booking.held, sign)
        if not held:
            del account.held_by[owner]
        if self.with_quota:
            self._book_against_quota(account, group, booking, sign)
        if account.guarantee:
            self.unrecorded[account] = None
        if group.policy.preemptible and booking.held and not booking.leaving:
            for preemptibles in (self.preemptibles, account.preemptibles):
                preemptibles.book(group, booking, sign)

    def rebuild(self, accounts: Iterable[Account]) -> None:
        """Count again what is kept only while there are quotas."""
        self.open, self.is_outdated = {}, True
        for account in accounts:
            for tally in (account.committed, account.committed_by, account.firm, account.staying):
                tally.clear()
            account.invalidate()
            for group in account.groups if self.with_quota else ():
                self._book_against_quota(account, group, group.cache.booking, 1)

    def set_guarantee(self, account: Account, guarantee: dict[str, int], now: float) -> None:
        """Change what a team can count on, and with that what counts as its share from now on."""
        if guarantee != account.guarantee:
            account.recent(now)
            account.guarantee, self.unrecorded[account] = guarantee, None
        account.invalidate()

    def share_out(self, now: float) -> None:
        """Work out the guarantees. Where they exceed the nodes, they shrink in proportion."""
        self.is_outdated = False
        self._totals = [(key, n) for key, n in self.capacity.items() if not is_model(key)]
        asked = {account: _by_part(account.quota.guarantee) for account in self.with_quota}
        parts = sum(map(Counter, asked.values()), Counter[str]())
        room = {key: min(units, self.capacity[key]) for key, units in parts.items()}
        for_models = sum(units for key, units in room.items() if is_model(key))
        room[GPU] = min(parts[GPU], self.capacity[GPU] - for_models)
        for account, guarantee in asked.items():
            shrunk = {key: units * room[key] // parts[key] for key, units in guarantee.items()}
            self.set_guarantee(account, _with_total(shrunk), now)
        self.guaranteed, self.has_generic = Counter(_with_total(parts)), parts[GPU] > 0
        self.open = {
            key: self.capacity[key]
            - sum(account.spoken_for(key) for account in self.teams.values())
            for key in self.guaranteed
        }

    def _book_against_quota(
        self, account: Account, group: Group, booking: Booking, sign: int
    ) -> None:
        _add(account.committed, booking.committed, sign)
        if account.quota.owner_limit:
            _add(account.committed_by[group.spec.owner], booking.committed, sign)
        if not booking.leaving:
            _add(account.staying, booking.held, sign)
        firm = () if group.policy.preemptible else booking.committed
        before = {key: account.spoken_for(key) for key, _ in firm if key in self.open}
        _add(account.firm, firm, sign)
        account.invalidate()
        for key, spoken_for in before.items():
            self.open[key] += (opened := spoken_for - account.spoken_for(key))
            self.has_opened |= opened > 0


def _add(tally: Tally, charge: Iterable[tuple[str, int]], sign: int) -> None:
    for key, units in charge:
        if total := tally.get(key, 0) + sign * units:
            tally[key] = total
        else:
            tally.pop(key, None)


def _by_part(guarantee: Mapping[str, int]) -> dict[str, int]:
    """A guarantee in which GPU is only what is for no one model."""
    parts = dict(guarantee)
    parts[GPU] = parts.get(GPU, 0) - sum(n for key, n in guarantee.items() if is_model(key))
    return {key: units for key, units in parts.items() if units > 0}


def _with_total(parts: Mapping[str, int]) -> dict[str, int]:
    """The reverse of `_by_part`."""
    gpus = [units for key, units in parts.items() if key == GPU or is_model(key)]
    return {**parts, GPU: sum(gpus)} if gpus else dict(parts)
