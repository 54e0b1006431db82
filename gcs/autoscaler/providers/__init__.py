"""The interface behind which machines are launched, listed and terminated.

A package adds a provider with an entry point in the group `gcs.providers`.
"""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from importlib.metadata import EntryPoint, entry_points
from typing import Any, ClassVar, NamedTuple

from gcs.config.model import Model
from gcs_common.model.errors import GcsError, InvalidArgument, quote

DEFAULT = "local"
_GROUP = "gcs.providers"
_BUILT_IN = {
    "local": "gcs.autoscaler.providers.local:LocalProvider",
    "kubernetes": "gcs.autoscaler.providers.kubernetes:KubernetesProvider",
    "slurm": "gcs.autoscaler.providers.slurm.provider:SlurmProvider",
}


class OutOfStock(GcsError):
    """No more machines of a type can be had for now. Any other error is tried once more first."""


class State(Enum):
    """How a machine is doing, as far as its provider can tell."""

    UP = auto()
    """Running, or on its way."""
    QUEUED = auto()
    """Its order waits in a queue. It is not booting yet, and goes once no gang needs it."""
    DELAYED = auto()
    """As `QUEUED`, but for so long that its gang should try its next option meanwhile."""
    STOPPING = auto()
    FAILED = auto()
    """It will run no agent, and has to be terminated."""
    OUT_OF_STOCK = auto()
    """As `FAILED`, because the order was accepted and could not be filled."""


class Instance(NamedTuple):
    """One machine."""

    id: str
    node_type: str
    state: State = State.UP
    detail: str = ""
    """Why it failed, or what it is waiting for."""
    allocation: str = ""
    """Machines of one allocation can only go together, so none is terminated while one is used."""


@dataclass(frozen=True)
class Launch:
    """All that is needed to start nodes of one type."""

    node_type: str
    resources: Mapping[str, float]
    labels: Mapping[str, str]
    options: Any
    """The type's `provider` section, as the provider's `type_options`."""
    address: str
    token: str = field(repr=False)
    """A node token, for `GCS_TOKEN`. Keep it out of command lines and of anything listed."""
    gangs: Sequence[int] = ()
    """How the count divides among gangs, for a provider that can grant machines all or none."""

    def arguments(self, instance_id: str) -> list[str]:
        """What follows `gcs` on the machine's command line."""
        return [
            *("node", "--no-detect", f"--address={self.address}"),
            *(f"--instance-id={instance_id}", f"--node-type={self.node_type}"),
            *(f"--resource={name}={amount!r}" for name, amount in self.resources.items()),
            *(f"--label={key}={value}" for key, value in self.labels.items()),
        ]


class Options(Model):
    """The `provider` section of the config. A provider's subclass adds its own keys."""

    type: str = DEFAULT


class Provider(ABC):
    """Called from one thread. What it knows must outlive the autoscaler's process."""

    options: ClassVar[type[Options]] = Options
    type_options: ClassVar[type[Model]] = Model
    """The `provider` section of each node type."""

    def __init__(self, options: Any, owner: str) -> None:
        """`owner`, a DNS label, names this autoscaler of this cluster. Tag machines with it."""
        self.owner = owner

    def new_id(self) -> str:
        """A name for a machine, for a provider that chooses its own."""
        return f"{self.owner}-{secrets.token_hex(5)}"

    @abstractmethod
    def instances(self) -> list[Instance]:
        """All of the owner's machines that are not gone. New ones may show a little late."""

    @abstractmethod
    def launch(self, launch: Launch, count: int) -> None:
        """Order machines, without waiting for them. It may raise after ordering some."""

    @abstractmethod
    def terminate(self, instance_id: str) -> None:
        """Have a machine go, without waiting. One that is gone or going is no error."""


def find(name: str) -> type[Provider]:
    """The provider that a config names."""
    known = {point.name: point for point in entry_points(group=_GROUP)}
    known |= {key: EntryPoint(key, value, _GROUP) for key, value in _BUILT_IN.items()}
    if name not in known:
        raise InvalidArgument(f"{quote(name)} is no provider; {Model.advice(name, sorted(known))}")
    try:
        provider: type[Provider] = known[name].load()
    except ImportError as error:
        hint = f". Install gcs-placement's {name!r} extra" if name in _BUILT_IN else ""
        raise InvalidArgument(f"cannot load {name}: {error}{hint}") from None
    return provider
