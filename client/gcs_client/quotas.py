"""Turns the arguments of `set_quota` and `usage` into requests."""

import logging
from collections.abc import Mapping, Sequence
from datetime import date, datetime, time
from numbers import Integral
from typing import Any, TypeAlias, TypedDict

from gcs_common.model.arguments import amounts, mapping, number, sequence, text, wrong_type
from gcs_common.model.errors import InvalidArgument
from gcs_common.model.quotas import AMOUNT_FIELDS
from gcs_protos.v1.quota_pb2 import Quota
from gcs_protos.v1.quota_service_pb2 import (
    ListUsageRequest,
    UpdateQuotaRequest,
    UpdateQuotaResponse,
)

log = logging.getLogger("gcs_client")

Moment: TypeAlias = date | float | None
"""A datetime, the local start of a date, or Unix seconds."""


class QuotaChanges(TypedDict, total=False):
    """The keywords of `set_quota`. None drops a field, or one key of it."""

    guarantee: Mapping[str, float | None] | None
    """What the team can always get, by resource or by GPU model, as in `GPU:H100`."""
    limit: Mapping[str, float | None] | None
    """The most that the team may hold."""
    owner_limit: Mapping[str, float | None] | None
    """The most that any one owner in the team may hold."""
    weight: float | None
    """Its share of what is not guaranteed or not used."""
    max_priority: int | None
    """A higher priority is refused."""
    max_time_limit: float | None
    """A longer time limit is refused, and a group that has none gets this one."""


def update_request(namespace: str, changes: Mapping[str, Any]) -> UpdateQuotaRequest:
    """Check the types of some `QuotaChanges`. The daemon checks their values."""
    fields: dict[str, Any] = {"namespace": text(namespace, "namespace")}
    unset = []
    for field, value in changes.items():
        if field not in QuotaChanges.__annotations__:
            known = ", ".join(QuotaChanges.__annotations__)
            raise InvalidArgument(f"{field}: is not part of a quota; use {known}")
        if value is None:
            unset.append(field)
        elif field in AMOUNT_FIELDS:
            given = mapping(value, field)
            unset += [f"{field}.{text(k, field)}" for k in given if given[k] is None]
            fields[field] = amounts({k: v for k, v in given.items() if v is not None}, field)
        elif field != "max_priority":
            fields[field] = number(value, field)
        elif isinstance(value, Integral) and -(2**31) <= int(value) < 2**31:
            fields[field] = int(value)
        else:
            raise wrong_type(value, "a whole number of 32 bits", field)
    return UpdateQuotaRequest(quota=Quota(**fields), unset=unset)


def warn(response: UpdateQuotaResponse) -> Quota:
    """Log the daemon's warnings, and return the quota."""
    for warning in response.warnings:
        log.warning("%s", warning)
    return response.quota


def usage_request(
    since: Moment, until: Moment, by: str | Sequence[str], namespace: str | None
) -> ListUsageRequest:
    """Check the types of the arguments of `usage`."""
    names = by.split(",") if isinstance(by, str) else sequence(by, "by")
    return ListUsageRequest(
        since=unix_time(since, "since") or 0,
        until=unix_time(until, "until"),
        by=[text(name, "by").strip() for name in names],
        namespace="" if namespace is None else text(namespace, "namespace"),
    )


def unix_time(moment: Moment, place: str) -> float | None:
    """A moment as Unix seconds."""
    if isinstance(moment, date):
        whole = moment if isinstance(moment, datetime) else datetime.combine(moment, time())
        return whole.timestamp()
    return None if moment is None else number(moment, place)
