"""What each team is guaranteed, holds and borrows."""

from collections.abc import Iterable, Set
from typing import NamedTuple

from gcs_common.model.quantities import GPU
from gcs_common.model.quotas import is_model
from gcs_common.model.text import duration
from gcs_protos.v1.quota_pb2 import TeamStatus


class Allotment(NamedTuple):
    """Where a team stands with one resource or model of GPU. What does not apply is None."""

    key: str
    promised: float | None
    guarantee: float | None
    """What the live nodes leave of the promise."""
    limit: float | None
    owner_limit: float | None
    held: float | None
    borrowed: float | None
    waiting: float | None


def allotments(team: TeamStatus, resources: Set[str]) -> list[Allotment]:
    """One for each key of a team. `resources` are those that are `guaranteed` to some team."""
    terms = team.quota
    effective = {key: team.effective_guarantee.get(key, 0) for key in terms.guarantee}
    quota = terms.guarantee, effective, terms.limit, terms.owner_limit
    columns = (*quota, team.held, borrowed(team, resources), team.waiting)
    return [Allotment(key, *(column.get(key) for column in columns)) for key in keys_of(team)]


def policy(team: TeamStatus) -> str:
    """The terms of a team's quota that concern no one resource, unless they are the defaults."""
    if not team.HasField("quota"):
        return "no quota"
    terms = team.quota
    facts = [
        f"weight {terms.weight:g}" * (terms.weight != 1),
        f"max priority {terms.max_priority}" * terms.HasField("max_priority"),
        f"max time limit {duration(terms.max_time_limit)}" * terms.HasField("max_time_limit"),
    ]
    return ", ".join(filter(None, facts))


def keys_of(team: TeamStatus) -> list[str]:
    """The resources and GPU models that a team has a quota of, holds or waits for."""
    terms = team.quota
    return sorted({*terms.guarantee, *terms.limit, *terms.owner_limit, *team.held, *team.waiting})


def guaranteed(teams: Iterable[TeamStatus]) -> set[str]:
    """The resources of which some team has a guarantee. Of others, nothing is borrowed."""
    return {GPU if is_model(key) else key for team in teams for key in team.quota.guarantee}


def borrowed(team: TeamStatus, resources: Set[str]) -> dict[str, float]:
    """What a team holds beyond its guarantee, of some resources and of the models of GPU.

    A model is left out where a guarantee of any GPU could be counted towards it or towards another.
    """
    guarantee, held = team.effective_guarantee, team.held
    beyond = {key: max(0, amount - guarantee.get(key, 0)) for key, amount in held.items()}
    models = {key: beyond.pop(key) for key in held if is_model(key)}
    if GPU in held and GPU in resources:
        uncovered = held[GPU] - sum(held[key] - amount for key, amount in models.items())
        of_any = guarantee.get(GPU, 0) - sum(n for key, n in guarantee.items() if is_model(key))
        beyond[GPU] = total = max(0, uncovered - of_any)
        for key, amount in models.items():
            if not (of_any and total and 0 < amount < uncovered):
                beyond[key] = min(amount, total)
    return {k: round(n, 4) for k, n in beyond.items() if k in resources or is_model(k)}
