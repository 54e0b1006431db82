"""What quota means for a waiting group, for an autoscaler, and for each team as a whole."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from gcs.core.placement import Candidate, Found
from gcs.core.policy.allowance import Allowance, Bound, Shortage
from gcs.core.policy.backfill import outlasted
from gcs.core.policy.interface import SchedulingPolicy
from gcs.core.slicing import SLICE, Budget
from gcs.core.state.accounts import Account, Tally
from gcs.core.state.booking import least_charge
from gcs.core.state.candidates import candidates_of, replaced_for
from gcs.core.state.cluster import ClusterState
from gcs.core.state.group import Group, PendingRequest, RequestKind
from gcs_common.model.quantities import GPU, to_amount
from gcs_common.model.quotas import MODEL_PREFIX, is_model
from gcs_protos.v1.quota_pb2 import TeamStatus


def quota_reasons(
    state: ClusterState, policy: SchedulingPolicy, request: PendingRequest, candidate: Candidate
) -> list[str]:
    """If quota denies a candidate or keeps it from where it fits: why, and what would help."""
    if not state.accounts.with_quota:
        return []

    def fits(form: Candidate) -> bool:
        return isinstance(Budget(SLICE).run(form.search(state.capacity)), Found)

    group, kept = request.group, outlasted(state, policy, request.as_borrower(), 0)
    allowance = Allowance(state, group, replaced_for(group, candidate), kept=kept)
    narrowed = allowance.narrow(candidate)
    if not allowance.shortages or any(map(fits, policy.admit(request, candidate))):
        return []
    if narrowed and (fits(narrowed) or not fits(candidate)):
        return []
    reasons = [_describe(allowance, group, shortage) for shortage in allowance.shortages]
    if not group.policy.preemptible:
        twin = Group(group.spec, group.status)
        twin.cache, twin.policy = group.cache, group.policy._replace(preemptible=True)
        if any(map(fits, policy.admit(request._replace(group=twin), candidate))):
            reasons.append("it would run now if it were preemptible")
    return reasons


def _describe(allowance: Allowance, group: Group, shortage: Shortage) -> str:
    bound, key, needed, room = shortage
    quota, used = allowance.account.quota, allowance.used(bound).get(key, 0)
    needs = f"it needs {_amount(key, needed)} {key}"
    if bound is Bound.OTHERS_GUARANTEES:
        taken = f"only {_amount(key, room)} can be had: the rest is" if room > 0 else "all of it is"
        return f"{needs}, and {taken} in use or guaranteed to other teams"
    whose, limit = f"the team {quota.namespace}", quota.limit
    if bound is Bound.OWNER_LIMIT:
        whose, limit = f"its owner, {group.spec.owner or 'unknown'},", quota.owner_limit
    most = _amount(key, limit[key])
    if needed > limit[key]:
        return f"{needs}, and {whose} has a limit of {most}, which only an admin can raise"
    kept = ", with some reserved for an earlier group" * (limit[key] - used > room)
    return f"{needs}, and {whose} has {_amount(key, used)} of its limit of {most} in use{kept}"


def _amount(key: str, units: float) -> str:
    return f"{to_amount(key, int(units)):,.15g}"


class Purchasable(NamedTuple):
    """The fields of `GangResourceRequest` that quota decides."""

    allowed: frozenset[int]
    new_nodes_only: bool
    barred_models: tuple[str, ...]


class Purchases:
    """Goes through the queue in order, and says what nodes could be of use to each request."""

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._asked: defaultdict[tuple[str, str], Tally] = defaultdict(Counter)
        """What the earlier requests of a team, and of an owner in it, would hold."""
        self._settled: dict[object, Purchasable] = {}
        """The answers that no later request can change."""

    def of(self, request: PendingRequest) -> Purchasable:
        """What quota would let a request run on, beside those that were given before it."""
        group = request.group
        like = (group.spec.namespace, group.spec.owner, group.spec.requirements, request.allowed)
        key = group if group.cache.booking.committed else like
        if known := self._settled.get(key):
            return known
        account = self._state.accounts.teams[group.spec.namespace]
        charges, barred, is_open = dict[int, Tally](), set[str](), False
        for candidate in candidates_of(self._state, request):
            allowance = Allowance(self._state, group, replaced_for(group, candidate))
            charge = Counter(dict(least_charge(candidate)))
            rooms = self._rooms(allowance, group)
            if any(units > rooms.get(name, units) for name, units in charge.items()):
                continue
            open_rooms = allowance.rooms(Bound.OTHERS_GUARANTEES)
            short = [name for name, units in charge.items() if units > open_rooms.get(name, units)]
            if all(self._can_grow(account, name, charge[name]) for name in short):
                charges.setdefault(candidate.option_index, charge)
                barred |= {
                    name
                    for name, room in rooms.items()
                    if is_model(name) and room < charge[GPU] and name not in charge
                }
                is_open |= not short
        models = tuple(sorted(name.removeprefix(MODEL_PREFIX) for name in barred))
        result = Purchasable(frozenset(charges), bool(charges) and not is_open, models)
        if charges and (account.quota.limit or account.quota.owner_limit):
            for who in ("", f"/{group.spec.owner}"):
                self._asked[account.namespace, who] += next(iter(charges.values()))
        else:
            self._settled[key] = result
        return result

    def _rooms(self, allowance: Allowance, group: Group) -> dict[str, int]:
        rooms: dict[str, int] = {}
        for bound, who in ((Bound.LIMIT, ""), (Bound.OWNER_LIMIT, f"/{group.spec.owner}")):
            asked = self._asked[group.spec.namespace, who]
            for name, room in allowance.rooms(bound).items():
                rooms[name] = min(
                    rooms.get(name, room), max(allowance.credit.get(name, 0), room - asked[name])
                )
        return rooms

    def _can_grow(self, account: Account, key: str, units: int) -> bool:
        """New nodes first make up the guarantees that have shrunk, and then are open to all."""
        accounts, guarantee = self._state.accounts, account.quota.guarantee
        is_guaranteed = account.firm[key] + units <= guarantee.get(key, 0) or (
            key == GPU
            and account.firm[key] + units <= sum(n for k, n in guarantee.items() if is_model(k))
        )
        return is_guaranteed or accounts.guaranteed[key] <= accounts.capacity[key]


def team_statuses(state: ClusterState, requests: Iterable[PendingRequest]) -> list[TeamStatus]:
    """Each team that has a quota or a group, by name."""
    accounts, waiting = state.accounts, defaultdict[str, Tally](Counter)
    alike = Counter(
        (r.group.spec.namespace, r.group.options[0]) for r in requests if r.kind is RequestKind.NEW
    )
    for (namespace, option), count in alike.items():
        waiting[namespace].update(
            {key: units * count for key, units in least_charge(Candidate(0, option))}
        )
    if accounts.is_outdated and not accounts.with_quota:
        accounts.share_out(state.clock.now)
    return [
        TeamStatus(
            namespace=namespace,
            quota=account.quota.to_proto() if account in accounts.with_quota else None,
            effective_guarantee=_amounts(account.guarantee),
            held=_amounts(account.held()),
            waiting=_amounts(waiting[namespace]),
            recent_share=accounts.share(account, state.clock.now)[0] * account.quota.weight,
        )
        for namespace, account in sorted(accounts.teams.items())
        if account.groups or account in accounts.with_quota
    ]


def _amounts(units: Mapping[str, int]) -> dict[str, float]:
    return {key: to_amount(key, count) for key, count in units.items()}
