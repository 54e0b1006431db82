"""Immutable pictures of a group's options and placement, in the units that users write."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeVar
from weakref import WeakKeyDictionary

from gcs_client.native import native_group
from gcs_common.model import requirements
from gcs_common.model.quantities import to_amounts
from gcs_common.work.view import GroupView
from gcs_protos.v1.group_pb2 import PlacementGroupTableData
from gcs_protos.v1.spec_pb2 import Strategy

if TYPE_CHECKING:
    from ray.util.placement_group import PlacementGroup as NativeGroup

V = TypeVar("V")


class FrozenDict(dict[str, V]):
    """A dict that refuses changes. Unlike a mapping proxy it prints, pickles and dumps as one."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("a snapshot cannot be changed; copy it with dict()")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[type[Self], tuple[dict[str, V]]]:
        return type(self), (dict(self),)


@dataclass(frozen=True)
class BundleSpec:
    """What one bundle asks for."""

    resources: FrozenDict[float]
    label_selector: FrozenDict[str]


@dataclass(frozen=True)
class Option:
    """One shape that a group can run in, with inherited fields filled in."""

    bundles: tuple[BundleSpec, ...]
    strategy: str
    topology_strategy: FrozenDict[str]
    name: str
    metadata: FrozenDict[str]
    fallback_after: float | None


@dataclass(frozen=True)
class PlacedBundle:
    """One bundle and where it is. `epoch` is the group's epoch when the bundle was assigned."""

    bundle_index: int
    node_id: str
    resources: FrozenDict[float]
    devices: tuple[int, ...]
    epoch: int = field(repr=False)
    address: str = field(repr=False)
    agent_id: str = field(repr=False)


@dataclass(frozen=True)
class Placement:
    """A complete placement that every node has confirmed."""

    placement_group_id: str
    epoch: int
    option_index: int
    option: Option = field(repr=False)
    bundles: tuple[PlacedBundle, ...]

    def ray(self) -> "NativeGroup":
        """The Ray placement group that holds this placement, which a bridge made."""
        first = self.bundles[0]
        return native_group(self.placement_group_id, first.epoch, first.agent_id)


_options: WeakKeyDictionary[requirements.Requirements, tuple[Option, ...]] = WeakKeyDictionary()


class SnapshotView(GroupView):
    """A view that makes each snapshot once. A session's handles to one group share it."""

    _placement: Placement | None = None

    @cached_property
    def options(self) -> tuple[Option, ...]:
        """The group's options."""
        if (required := self.requirements) not in _options:
            _options[required] = tuple(map(_option, required.options))
        return _options[required]

    @property
    def placement(self) -> Placement | None:
        """The placement, while it is complete and confirmed."""
        with self.lock:
            if self.record.state != PlacementGroupTableData.CREATED:
                return None
            if self._placement is None or self._placement.epoch != self.record.epoch:
                self._placement = _placement(self.record, self.options)
            return self._placement


def _placement(record: PlacementGroupTableData, options: tuple[Option, ...]) -> Placement:
    option = options[record.active_option_index]
    endpoints = {node.node_id: (node.address, node.agent_id) for node in record.endpoints}
    parts = enumerate(zip(record.bundles, record.grants, option.bundles, strict=True))
    bundles = tuple(
        PlacedBundle(
            index,
            bundle.node_id,
            spec.resources,
            tuple(grant.devices),
            grant.epoch,
            *endpoints[bundle.node_id],
        )
        for index, (bundle, grant, spec) in parts
    )
    index = record.active_option_index
    return Placement(record.placement_group_id, record.epoch, index, option, bundles)


def _option(option: requirements.OptionSpec) -> Option:
    specs = {
        bundle: BundleSpec(
            FrozenDict(to_amounts(bundle.resources)),
            FrozenDict({term.key: term.expression for term in bundle.selector}),
        )
        for bundle in set(option.bundles)
    }
    return Option(
        bundles=tuple(specs[bundle] for bundle in option.bundles),
        strategy=Strategy.Name(option.strategy),
        topology_strategy=FrozenDict({key: Strategy.Name(how) for key, how in option.topology}),
        name=option.name,
        metadata=FrozenDict(option.metadata),
        fallback_after=option.fallback_after,
    )
