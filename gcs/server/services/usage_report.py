"""Sums the curves of usage into the records that a caller asked for."""

import math
from collections import defaultdict

from gcs.core.slicing import Sliced, for_each
from gcs.server.engine.usage import UsageLedger
from gcs.server.engine.usage_curve import UsageCurve
from gcs_common.model import limits
from gcs_common.model.errors import InvalidArgument, quote
from gcs_common.model.quantities import GPU, to_amount
from gcs_common.model.quotas import MODEL_PREFIX, is_model
from gcs_protos.v1.quota_service_pb2 import ListUsageRequest, UsageRecord

_DIVISIONS = ("namespace", "owner", "model")
_CURVES_PER_SLICE = 100
_NOISE = 1e-6
"""The part of an owner's GPU time that rounding may leave over when its models' is taken away."""


class UsageReport:
    """`own` is the only team whose owners the caller may see, or None for all."""

    def __init__(self, request: ListUsageRequest, own: str | None) -> None:
        self._since = request.since
        self._until = request.until if request.HasField("until") else math.inf
        limits.check_period(self._since, self._until)
        if unknown := [given for given in request.by if given not in _DIVISIONS]:
            raise InvalidArgument(f"by: {quote(unknown[0])} is not one of {', '.join(_DIVISIONS)}")
        self._by, self._own = set(request.by), own
        self._namespace = limits.check_name(request.namespace, "namespace")
        self._records = defaultdict[tuple[str, str, str], UsageRecord](UsageRecord)

    def encode(self, ledger: UsageLedger, now: float) -> Sliced[list[bytes]]:
        """The records, in order."""
        self._until = min(self._until, now + ledger.clock_offset)
        owned = (curve for curve in ledger.curves if curve.owner is not None)
        curves = [curve for curve in owned if self._namespace in ("", curve.namespace)]
        yield from for_each(curves * (self._since < self._until), self._add, _CURVES_PER_SLICE)
        for key, record in self._records.items():
            record.namespace, record.owner, record.model = key
        return [self._records[key].SerializeToString() for key in sorted(self._records)]

    def _add(self, curve: UsageCurve) -> None:
        used, resolution = curve.used(self._since, self._until)
        namespace = curve.namespace if "namespace" in self._by else ""
        is_named = "owner" in self._by and self._own in (None, curve.namespace)
        owner = curve.owner if is_named and curve.owner else ""
        parts = {("", key): units for key, units in used.items() if not is_model(key)}
        if "model" in self._by and (gpus := parts.pop(("", GPU), 0)):
            models = {
                (k.removeprefix(MODEL_PREFIX), GPU): n for k, n in used.items() if is_model(k)
            }
            rest = gpus - sum(models.values())
            parts |= models | ({("", GPU): rest} if rest > gpus * _NOISE else {})
        for (model, resource), units in parts.items():
            record = self._records[namespace, owner, model]
            record.hours[resource] += units * to_amount(resource, 1) / 3600
            record.resolution = max(record.resolution, resolution)
