"""A team's quota, validated and made exact. Client and daemon both parse with this."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from gcs_common.model import labels, limits
from gcs_common.model.errors import InvalidArgument, quote
from gcs_common.model.quantities import GPU, canonical_name, to_amount, to_units
from gcs_common.model.text import some
from gcs_protos.v1.quota_pb2 import Quota

MODEL_PREFIX = f"{GPU}:"
AMOUNT_FIELDS = ("guarantee", "limit", "owner_limit")
_WEIGHTS = (1e-6, 1e6)
_UNITS = limits.UNITS * limits.NODES


class TeamQuota(NamedTuple):
    """See `gcs.v1.Quota`. Amounts are in units, and the guarantee of "GPU" includes its models'."""

    namespace: str
    guarantee: Mapping[str, int] = {}
    limit: Mapping[str, int] = {}
    owner_limit: Mapping[str, int] = {}
    weight: float = 1.0
    max_priority: int | None = None
    max_time_limit: float | None = None

    def to_proto(self) -> Quota:
        """The quota in its wire form."""
        fields = self._asdict()
        for name in AMOUNT_FIELDS:
            fields[name] = {key: to_amount(key, units) for key, units in fields[name].items()}
        return Quota(**fields)


def is_model(key: str) -> bool:
    """Whether a key of a quota names a GPU model."""
    return key.startswith(MODEL_PREFIX)


def parse_team(namespace: str, place: str) -> str:
    """Validate the namespace of a quota. An empty one is more likely a slip than the default."""
    if not namespace:
        raise InvalidArgument(f"{place}: is empty")
    return limits.check_name(namespace, place)


def parse_quota(given: Quota, prefix: str = "") -> TeamQuota:
    """Validate a quota. Errors name its fields after `prefix`."""
    guarantee, limit, owner_limit = (
        _parse_amounts(getattr(given, name), f"{prefix}{name}") for name in AMOUNT_FIELDS
    )
    by_model = sum(units for key, units in guarantee.items() if is_model(key))
    if by_model > guarantee.get(GPU, by_model):
        raise InvalidArgument(
            f"{prefix}guarantee: its models add up to {to_amount(GPU, by_model):g}, which is above "
            f"its {GPU} of {to_amount(GPU, guarantee[GPU]):g}. {GPU} counts every model"
        )
    for key, units in ({GPU: by_model} | guarantee).items():
        if units > limit.get(key, units):
            raise InvalidArgument(
                f"{prefix}guarantee: {key} is {to_amount(key, units):g}, which is above its limit "
                f"of {to_amount(key, limit[key]):g}"
            )
    weight = given.weight if given.HasField("weight") else 1.0
    if not _WEIGHTS[0] <= weight <= _WEIGHTS[1]:
        raise InvalidArgument(f"{prefix}weight: is {weight:g}, must be from 0.000001 to 1,000,000")
    max_time_limit = given.max_time_limit if given.HasField("max_time_limit") else None
    if max_time_limit is not None and not limits.check_seconds(
        max_time_limit, f"{prefix}max_time_limit"
    ):
        raise InvalidArgument(f"{prefix}max_time_limit: must be above 0; leave it out for none")
    return TeamQuota(
        parse_team(given.namespace, f"{prefix}namespace"),
        {key: units for key, units in guarantee.items() if units},
        limit,
        owner_limit,
        weight,
        given.max_priority if given.HasField("max_priority") else None,
        max_time_limit,
    )


def updated(present: TeamQuota, changes: Quota, unset: Iterable[str]) -> TeamQuota:
    """A quota after the changes of a `gcs.v1.UpdateQuotaRequest`."""
    quota, rest = present.to_proto(), Quota()
    for path in unset:
        field, dot, key = path.partition(".")
        if field not in (AMOUNT_FIELDS if dot else TeamQuota._fields[1:]):
            raise InvalidArgument(
                f"unset: {quote(path)} is not a field of a quota, or a key of one"
            )
        if dot:
            getattr(quota, field).pop(_parse_key(key, field), None)
        else:
            quota.ClearField(field)  # type: ignore[arg-type]
    rest.CopyFrom(changes)
    for field in AMOUNT_FIELDS:
        for key, units in _parse_amounts(getattr(changes, field), field).items():
            getattr(quota, field)[key] = to_amount(key, units)
        getattr(rest, field).clear()
    quota.MergeFrom(rest)
    return parse_quota(quota)


def _parse_key(given: str, place: str) -> str:
    key = canonical_name(limits.check_name(given, f"{place}: a key").strip())
    name, colon, model = key.partition(":")
    if colon and canonical_name(name.strip()) == GPU:
        if not model.strip():
            raise InvalidArgument(f"{place}: {quote(given)} names no model; {GPU} counts them all")
        return MODEL_PREFIX + labels.check_value(model.strip(), f"{place}: {given}")
    if not key:
        raise InvalidArgument(f"{place}: a key is empty")
    return key


def _parse_amounts(amounts: Mapping[str, float], place: str) -> dict[str, int]:
    limits.check_count(len(amounts), limits.RESOURCES_PER_BUNDLE, "keys", place)
    parsed: dict[str, int] = {}
    for given, amount in amounts.items():
        if (key := _parse_key(given, place)) in parsed:
            raise InvalidArgument(f"{place}: {key} is given twice")
        if not (math.isfinite(amount) and 0 <= amount <= to_amount(key, _UNITS)):
            raise InvalidArgument(f"{place}: {key} is {amount:g}, must be 0 or more, and finite")
        parsed[key] = to_units(key, amount)
    return dict(sorted(parsed.items()))


def describe_quota(quota: TeamQuota) -> str:
    """As in `guarantee GPU=8; weight 1`."""
    terms = []
    for field, value in quota.to_proto().ListFields():
        if field.name in AMOUNT_FIELDS:
            terms.append(f"{field.name} {some([f'{k}={value[k]:.15g}' for k in sorted(value)], 8)}")
        elif field.name != "namespace":
            terms.append(f"{field.name} {value:.15g}")
    return "; ".join(terms)
