"""Quota files: each team's whole quota, in YAML or JSON."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field

from gcs.config.model import Amounts, FieldError, Model, Seconds
from gcs.config.reader import document
from gcs_common.model.errors import InvalidArgument, cause_of
from gcs_common.model.quotas import parse_quota
from gcs_protos.v1.quota_pb2 import Quota


def _catch_slips(given: object) -> object:
    for key, value in given.items() if isinstance(given, Mapping) else ():
        if isinstance(value, Mapping):
            raise FieldError("must be an amount; a model is one key, as in `GPU:H100: 16`", key)
        if value == "" and key.rpartition(":")[2][:1].isdigit():
            raise FieldError("has no amount; write `GPU: 1200`, with a space and no comma", key)
    return given


_Keyed = Annotated[Amounts, BeforeValidator(_catch_slips)]


class QuotaEntry(Model):
    """See `gcs.v1.Quota`."""

    guarantee: _Keyed = Field(default_factory=dict)
    limit: _Keyed = Field(default_factory=dict)
    owner_limit: _Keyed = Field(default_factory=dict)
    weight: float | None = None
    max_priority: int | None = Field(None, ge=-(2**31), lt=2**31)
    max_time_limit: Seconds | None = None


class QuotaFile(Model):
    """Quotas by namespace."""

    quotas: dict[str, QuotaEntry]

    @classmethod
    def advice(cls, key: str, known: list[str]) -> str:
        return "teams go under `quotas`"


def read_quotas(path: Path) -> list[Quota]:
    """The quotas in a file, each validated as the daemon would."""
    source, quotas = document(path), []
    for namespace, entry in source.validate(QuotaFile).quotas.items():
        try:
            quotas.append(parse_quota(Quota(namespace=namespace, **dict(entry))).to_proto())
        except InvalidArgument as error:
            field = str(error).partition(": ")[0]
            raise source.error(("quotas", namespace, field), cause_of(error)) from None
    return quotas
