"""The autoscaler's file: a provider, and the kinds of node that it may launch."""

import re
from pathlib import Path
from typing import Annotated, Any, Generic, Self, TypeVar

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, model_validator

from gcs.autoscaler import providers
from gcs.config import reader
from gcs.config.model import Amounts, FieldError, Model, Seconds, Text, Verbatim, blaming
from gcs_common.model import labels, limits
from gcs_common.model.errors import InvalidArgument, quote
from gcs_common.model.nodes import parse_node
from gcs_common.transport.trust import Address
from gcs_protos.v1.node_pb2 import NodeSpec

Options = TypeVar("Options", bound=providers.Options)
TypeOptions = TypeVar("TypeOptions", bound=Model)

# Both names end up in the names and labels of Kubernetes' objects.
_NAME = re.compile(r"[a-z0-9](?:[a-z0-9-]{0,28}[a-z0-9])?")
_TYPE_NAME_BYTES = 63


def _check_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise ValueError(f"is {quote(name)}, must be at most 30 small letters, digits and '-'")
    return name


def _check_addresses(text: str) -> str:
    with blaming():
        return ",".join(str(Address.parse(part, "")) for part in text.split(","))


def _or_empty(given: object) -> object:
    return {} if given is None else given


_Count = Annotated[int, Field(ge=0, le=limits.NODES)]
_Empty = Field(default=None, validate_default=True)


class NodeType(Model, Generic[TypeOptions]):
    """One kind of machine."""

    resources: Amounts
    """Exactly what each node offers."""
    labels: dict[str, Text] = Field(default_factory=dict)
    min: _Count = 0
    """The fewest to keep, even when idle."""
    max: _Count
    price: Annotated[float, Field(ge=0, le=1e9, allow_inf_nan=False)] | None = None
    """Of one machine for one hour, in any one currency."""
    provider: Annotated[TypeOptions, BeforeValidator(_or_empty)] = _Empty
    """What the provider needs to know about this kind."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name, amount in self.resources.items():
            _check_node(NodeSpec(resources={name: amount}), "resources", name)
            if "=" in name:
                raise FieldError("a resource's name may not hold '='", "resources", name)
        for key, value in self.labels.items():
            _check_node(NodeSpec(labels={key: value}), "labels", key)
        _check_node(NodeSpec(resources=self.resources), "resources")
        _check_node(NodeSpec(labels=self.labels), "labels")
        if not any(self.resources.values()):
            raise FieldError("offers nothing", "resources")
        if self.min > self.max:
            raise FieldError(f"is {self.min}, which is above max ({self.max})", "min")
        return self


def _check_node(spec: NodeSpec, *keys: str) -> None:
    spec.node_id = "new"
    with blaming(*keys):
        parse_node(spec)


class Config(Model, Generic[Options, TypeOptions]):
    """The whole file. Its parameters are the models of the provider that it names."""

    name: Annotated[str, AfterValidator(_check_name)] = "default"
    """Tells this autoscaler's machines from those of others that serve the same cluster."""
    provider: Annotated[Options, BeforeValidator(_or_empty)] = _Empty
    node_address: Annotated[str, AfterValidator(_check_addresses)] | None = None
    """Where nodes reach the daemon, if not where the autoscaler does."""
    idle_timeout: Seconds = 300
    """How long a node may hold nothing before it is given back."""
    consolidate_below: Annotated[float, Field(ge=0, le=1)] = 0.1
    """A node that uses less than this share for `idle_timeout` loses its movable groups."""
    boot_timeout: Annotated[Seconds, Field(gt=0)] = 600
    """How long a machine may take to register."""
    retry_after: Annotated[Seconds, Field(gt=0)] = 120
    """How long a type that could not be had is left alone."""
    node_types: dict[str, NodeType[TypeOptions]]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not 0 < len(self.node_types) <= limits.NODE_TYPES:
            raise FieldError(f"must hold from 1 to {limits.NODE_TYPES:,} types", "node_types")
        priced = any(kind.price is not None for kind in self.node_types.values())
        for name, kind in self.node_types.items():
            with blaming("node_types", name):
                limits.check_count(len(name.encode()), _TYPE_NAME_BYTES, "bytes", "name")
                labels.check_value(name, "name")
            if priced and kind.price is None:
                raise FieldError("has no price, while other types have one", "node_types", name)
        return self


AnyConfig = Config[Any, Any]


class _ProviderSection(Model):
    """Only as much of the file as says which provider's models read the rest."""

    model_config = ConfigDict(extra="ignore")
    provider: Verbatim = Field(default_factory=dict)


def load(path: Path) -> AnyConfig:
    """Read a config, or raise `InvalidArgument` with the file, line and cause."""
    document = reader.document(path)
    name = document.validate(_ProviderSection).provider.get("type")
    try:
        provider = providers.find(providers.DEFAULT if name is None else str(name))
    except InvalidArgument as error:
        raise document.error(("provider", "type"), str(error)) from None
    model: Any = Config
    config: AnyConfig = document.validate(model[provider.options, provider.type_options])
    return config
