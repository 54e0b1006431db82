"""Sets and removes quotas, and holds new groups to them."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import lru_cache

from gcs.core.state import transitions
from gcs.core.state.accounts import Account
from gcs.core.state.cluster import ClusterState
from gcs_common.model import limits
from gcs_common.model.errors import FailedPrecondition, InvalidArgument, quote
from gcs_common.model.quotas import TeamQuota
from gcs_common.model.requirements import Requirements


def set_quotas(state: ClusterState, quotas: Iterable[TeamQuota], removed: Iterable[str]) -> None:
    """Change some quotas. Whatever runs goes on, even above a lower limit."""
    accounts, now, had_any = state.accounts, state.clock.now, bool(state.accounts.with_quota)
    changed: list[Account] = []
    for namespace in removed:
        changed.append(account := accounts.of(namespace, now))
        account.quota = TeamQuota(namespace)
        accounts.set_guarantee(account, {}, now)
        accounts.with_quota.pop(account, None)
    for quota in quotas:
        changed.append(account := accounts.of(quota.namespace, now))
        account.quota, accounts.with_quota[account] = quota, None
    if had_any != bool(accounts.with_quota):
        changed = list(accounts.teams.values())
    accounts.rebuild(changed)
    accounts.share_out(now)
    state.rebooked[None] = True
    state.unstored_changes += 1
    for account in changed:
        account.version += 1
        for group in account.groups:
            # A planned move was allowed under the old quota, and is planned again if it still is.
            if group.status.move and _is_over_limit(account, group.spec.owner):
                transitions.cancel_move(state, group)
            if group.cache.request:
                transitions.drop_reservation(state, group)
                state.enqueue(group)


def check_new_groups(state: ClusterState, asked: Mapping[tuple[str, Requirements], int]) -> None:
    """Refuse what teams may not have. `asked` counts groups by namespace and requirements."""
    counts: dict[str, int] = {}
    sizes: dict[str, int] = {}
    for (namespace, requirements), count in asked.items():
        if state.accounts.with_quota:
            check_policy(state, namespace, requirements)
        counts[namespace] = counts.get(namespace, 0) + count
        sizes[namespace] = sizes.get(namespace, 0) + count * len(requirements.encoded)
    for namespace, count in counts.items():
        account = state.accounts.teams.get(namespace) or Account(namespace, 0)
        for total, most, what in (
            (len(account.groups) + count, limits.GROUPS_PER_NAMESPACE, "live groups"),
            (
                account.spec_bytes + sizes[namespace],
                limits.SPEC_BYTES_PER_NAMESPACE,
                "bytes of options",
            ),
        ):
            if total > most:
                raise FailedPrecondition(
                    f"the namespace {quote(namespace)} would have {total:,} {what}, and the limit "
                    f"is {most:,}. Remove some groups first"
                )


def check_policy(state: ClusterState, namespace: str, asked: Requirements) -> None:
    """Refuse a priority or a time limit that a team's quota does not allow."""
    if (account := state.accounts.teams.get(namespace)) is None:
        return
    quota, policy = account.quota, asked.policy
    for field, given, most, unit in (
        ("priority", policy.priority, quota.max_priority, ""),
        ("time_limit", policy.time_limit, quota.max_time_limit, " s"),
    ):
        if given is not None and most is not None and given > most:
            raise InvalidArgument(
                f"{field}: is {given:,.10g}{unit}, and the quota of {quote(namespace)} allows at "
                f"most {most:,.10g}{unit} (max_{field})"
            )


def max_time_limit(state: ClusterState, namespace: str) -> float | None:
    """The longest time limit that a team's quota allows, if it sets one."""
    account = state.accounts.teams.get(namespace)
    return account.quota.max_time_limit if account else None


def with_time_limit(state: ClusterState, namespace: str, asked: Requirements) -> Requirements:
    """A group that sets no time limit gets the longest that its team's quota allows."""
    if asked.policy.time_limit is None and (longest := max_time_limit(state, namespace)):
        return _with_time_limit(asked, longest)
    return asked


@lru_cache(maxsize=16)
def _with_time_limit(asked: Requirements, seconds: float) -> Requirements:
    return replace(asked, policy=asked.policy._replace(time_limit=seconds))


def _is_over_limit(account: Account, owner: str) -> bool:
    quota = account.quota
    pairs = ((quota.limit, account.committed), (quota.owner_limit, account.committed_by[owner]))
    return any(used[key] > most for limit, used in pairs for key, most in limit.items())
