"""What a group asks for, validated and made exact. Client and daemon both parse with this."""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, TypeAlias
from weakref import WeakValueDictionary

from gcs_common.model import labels, limits
from gcs_common.model.errors import InvalidArgument
from gcs_common.model.labels import NOT_ADMINS_ONLY, Selector
from gcs_common.model.quantities import Resources, parse_resources, to_amounts
from gcs_protos.v1 import spec_pb2
from gcs_protos.v1.group_pb2 import PlacementGroupTableData

DEFAULT_NAMESPACE = "default"
DEFAULT_REPAIR_TIMEOUT = 60.0
DEFAULT_GRACE_PERIOD = 30.0

Strategy: TypeAlias = spec_pb2.Strategy.ValueType
STRATEGIES = {name: value for name, value in spec_pb2.Strategy.items() if value}


class Bundle(NamedTuple):
    """Resources that must sit together on a node that matches the selector."""

    resources: Resources
    selector: Selector = ()

    def to_proto(self) -> spec_pb2.BundleSpec:
        """The bundle in its wire form."""
        return spec_pb2.BundleSpec(
            resources=to_amounts(self.resources),
            label_selector={term.key: term.expression for term in self.selector},
        )


def total_resources(counts: Mapping[Bundle, int]) -> dict[str, int]:
    """What so many of each bundle ask for in sum, in units."""
    totals: dict[str, int] = {}
    for bundle, count in counts.items():
        for name, units in bundle.resources:
            totals[name] = totals.get(name, 0) + units * count
    return totals


class Level(NamedTuple):
    """A strategy over the values of one label."""

    label: str
    strategy: Strategy


@dataclass(frozen=True)
class OptionSpec:
    """One shape that a group can run in. Options are equal if they need the same of the nodes."""

    bundles: tuple[Bundle, ...]
    strategy: Strategy = spec_pb2.PACK
    topology: tuple[Level, ...] = ()
    name: str = field(default="", compare=False)
    metadata: tuple[tuple[str, str], ...] = field(default=(), compare=False)
    fallback_after: float | None = field(default=None, compare=False)

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.bundles, self.strategy, self.topology))

    def to_proto(self) -> spec_pb2.SchedulingOption:
        """The option in its wire form."""
        distinct = {bundle: bundle.to_proto() for bundle in set(self.bundles)}
        return spec_pb2.SchedulingOption(
            bundles=[distinct[bundle] for bundle in self.bundles],
            strategy=self.strategy,
            topology=[spec_pb2.TopologyLevel(label=k, strategy=s) for k, s in self.topology],
            name=self.name,
            metadata=dict(self.metadata),
            fallback_after=self.fallback_after,
        )


class Policy(NamedTuple):
    """How a group competes, waits and moves; see `gcs.v1.Policy`."""

    priority: int = 0
    preemptible: bool = False
    fallback_after: float = 0.0
    upgrade: bool = False
    repair_timeout: float = DEFAULT_REPAIR_TIMEOUT
    grace_period: float = DEFAULT_GRACE_PERIOD
    time_limit: float | None = None


def is_movable(policy: Policy | spec_pb2.Policy) -> bool:
    """Whether a group has agreed that its work may be stopped on nodes that are fit for use."""
    return policy.preemptible or policy.upgrade


@dataclass(frozen=True, eq=False)
class Requirements:
    """A group's options and policy. Groups that ask for the same share one instance."""

    options: tuple[OptionSpec, ...]
    policy: Policy = field(default_factory=Policy)
    variety: int = 0
    """What they add towards `limits.VARIETY`."""

    @cached_property
    def amounts(self) -> frozenset[tuple[str, int]]:
        """Each amount of a resource that one of its bundles asks for."""
        bundles = {bundle for option in self.options for bundle in option.bundles}
        return frozenset(amount for bundle in bundles for amount in bundle.resources)

    @cached_property
    def options_for_users(self) -> tuple[OptionSpec, ...]:
        """The options, kept off the nodes that are for admins only."""
        narrowed = {
            bundle: bundle._replace(selector=(*bundle.selector, NOT_ADMINS_ONLY))
            for bundle in {bundle for option in self.options for bundle in option.bundles}
        }
        return tuple(
            replace(option, bundles=tuple(map(narrowed.__getitem__, option.bundles)))
            for option in self.options
        )

    @cached_property
    def encoded(self) -> bytes:
        """A `PlacementGroupTableData` with only these fields, to be joined to the others."""
        return PlacementGroupTableData(
            scheduling_strategy=[option.to_proto() for option in self.options],
            policy=spec_pb2.Policy(**self.policy._asdict()),
        ).SerializeToString(deterministic=True)


Place: TypeAlias = Callable[[int], str]
"""Says where the option with a given index stands in the caller's input, ending in a dot."""

_in_use: WeakValueDictionary[tuple[bytes, ...], Requirements] = WeakValueDictionary()
# Programs ask for the same few shapes again and again, often after the last such group has gone.
_recent: deque[Requirements] = deque(maxlen=256)
_RECENT_BYTES = 16 << 10


def parse_requirements(
    source: spec_pb2.PlacementGroupSpec | PlacementGroupTableData,
    prefix: str = "",
    place: Place | None = None,
) -> Requirements:
    """Validate a request, or a stored record, and fill in what is inherited or left out.

    Errors name fields as the schema does, after `prefix`, unless `place` names the options.
    """
    given = source.scheduling_strategy
    if not given:
        raise InvalidArgument(f"{prefix}scheduling_strategy: needs at least one option")
    where = f"{prefix}{'fallback_options' if place else 'scheduling_strategy'}"
    limits.check_count(len(given), limits.OPTIONS_PER_GROUP, "options in all", where)
    key = tuple(part.SerializeToString(deterministic=True) for part in (source.policy, *given))
    if (known := _in_use.get(key)) is not None:
        return known
    heirs = sum(not option.bundles for option in given)
    filled_in = sum(map(len, key)) + heirs * len(key[1])
    limits.check_count(filled_in, limits.FILLED_IN_BYTES, "bytes once filled in", where)
    reader = _OptionReader(given, where, place or (lambda index: f"{where}[{index}]."))
    variety = 0
    # A record is exempt, since the bundles that its fallbacks inherited may have added to it.
    if isinstance(source, spec_pb2.PlacementGroupSpec):
        variety = reader.variety(f"{prefix}bundles" if place else where)
    options = reader.options()
    policy = _parse_policy(source.policy, prefix if place else f"{prefix}policy.")
    parsed = _in_use[key] = Requirements(options, policy, variety)
    if sum(map(len, key)) <= _RECENT_BYTES:
        _recent.append(parsed)
    return parsed


def parse_option(given: spec_pb2.SchedulingOption, place: str = "") -> OptionSpec:
    """Validate an option that stands alone."""
    return _OptionReader([given], place, lambda _: place).options()[0]


def option_name(record: PlacementGroupTableData, index: int) -> str:
    """An option's number and name, as in `option 1 (small)`."""
    return option_title(index, record.scheduling_strategy[index].name)


def option_title(index: int, name: str) -> str:
    """As `option_name`, without a record."""
    return f"option {index} ({name})" if name else f"option {index}"


def parse_namespace(namespace: str) -> str:
    """Validate a namespace; an empty one is the default."""
    return limits.check_name(namespace, "namespace") or DEFAULT_NAMESPACE


def check_variety(variety: int, place: str) -> None:
    """Refuse more unlike bundles than can be read without holding up the daemon."""
    what = "or more resources and selector values in unlike bundles"
    limits.check_count(variety, limits.VARIETY, what, place)


class _OptionReader:
    """Reads a group's options. Each bundle is parsed once, however often they repeat it."""

    def __init__(
        self, given: Sequence[spec_pb2.SchedulingOption], where: str, place: Place
    ) -> None:
        counts = [len(option.bundles) or len(given[0].bundles) for option in given]
        if not counts[0]:
            raise InvalidArgument(f"{place(0)}bundles: needs at least one bundle")
        for i, count in enumerate(counts):
            limits.check_count(count, limits.BUNDLES_PER_OPTION, "bundles", f"{place(i)}bundles")
        limits.check_count(sum(counts), limits.BUNDLES_PER_GROUP, "bundles in all", where)
        if given[0].fallback_after:
            raise InvalidArgument(f"{place(0)}fallback_after: the primary option cannot be delayed")
        self._given, self._place = given, place
        self._keys: list[list[bytes]] = []
        self._unlike: dict[bytes, spec_pb2.BundleSpec] = {}
        self._parsed: dict[bytes, Bundle] = {}
        for option in given:
            self._keys.append(keys := [])
            for bundle in option.bundles:
                keys.append(key := bundle.SerializeToString(deterministic=True))
                self._unlike[key] = bundle

    def variety(self, where: str) -> int:
        """Count what `options` would have to parse, and refuse too much."""
        count = 0
        for bundle in self._unlike.values():
            count += len(bundle.resources)
            if selector := bundle.label_selector:
                count += sum(selector[key].count(",") + 1 for key in selector)
            check_variety(count, where)
        return count

    def options(self) -> tuple[OptionSpec, ...]:
        """Validate the options, and fill in what fallbacks inherit."""
        primary = self._option(0, OptionSpec(()))
        return (primary, *(self._option(i, primary) for i in range(1, len(self._given))))

    def _option(self, index: int, primary: OptionSpec) -> OptionSpec:
        given, place = self._given[index], self._place(index)
        strategy = given.strategy and _check_strategy(given.strategy, f"{place}strategy")
        delay = None
        if given.HasField("fallback_after"):
            delay = limits.check_seconds(given.fallback_after, f"{place}fallback_after")
        return OptionSpec(
            bundles=self._bundles(self._keys[index], f"{place}bundles")
            or tuple(Bundle(bundle.resources) for bundle in primary.bundles),
            strategy=strategy or primary.strategy,
            topology=_parse_topology(given.topology, f"{place}topology"),
            name=limits.check_name(given.name, f"{place}name"),
            metadata=_parse_metadata(given, f"{place}metadata"),
            fallback_after=delay,
        )

    def _bundles(self, keys: list[bytes], place: str) -> tuple[Bundle, ...]:
        for index, key in enumerate(keys):
            if key not in self._parsed:
                self._parsed[key] = _parse_bundle(self._unlike[key], f"{place}[{index}]")
        return tuple(map(self._parsed.__getitem__, keys))


def _parse_bundle(given: spec_pb2.BundleSpec, place: str) -> Bundle:
    resources = parse_resources(given.resources, place)
    if not resources:
        raise InvalidArgument(f"{place}: asks for no resources")
    return Bundle(resources, labels.parse_selector(given.label_selector, f"{place}.label_selector"))


def _check_strategy(strategy: Strategy, place: str) -> Strategy:
    if strategy not in STRATEGIES.values():
        raise InvalidArgument(f"{place}: is {strategy}, must be one of {', '.join(STRATEGIES)}")
    return strategy


def _parse_topology(given: Sequence[spec_pb2.TopologyLevel], place: str) -> tuple[Level, ...]:
    limits.check_count(len(given), limits.TOPOLOGY_LEVELS, "levels", place)
    levels: dict[str, Level] = {}
    for index, level in enumerate(given):
        where = f"{place}[{index}]"
        label = labels.check_key(level.label, where)
        if label in levels:
            raise InvalidArgument(f"{where}: the label {label!r} is given twice")
        if label == labels.NODE_ID:
            raise InvalidArgument(f"{where}: the option's strategy sets the level of {label!r}")
        levels[label] = Level(label, _check_strategy(level.strategy, f"{where}.strategy"))
    return tuple(levels.values())


def _parse_metadata(given: spec_pb2.SchedulingOption, place: str) -> tuple[tuple[str, str], ...]:
    limits.check_count(len(given.metadata), limits.METADATA_ENTRIES, "entries", place)
    for key, value in given.metadata.items():
        where = f"{place}[{limits.check_name(key, f'{place}: a key')!r}]"
        limits.check_count(len(value.encode()), limits.METADATA_VALUE_BYTES, "bytes", where)
    return tuple(sorted(given.metadata.items()))


def _parse_policy(given: spec_pb2.Policy, prefix: str) -> Policy:
    policy = Policy(**{known.name: value for known, value in given.ListFields()})
    limits.check_seconds(policy.fallback_after, f"{prefix}fallback_after")
    limits.check_seconds(policy.grace_period, f"{prefix}grace_period")
    if policy.repair_timeout != math.inf:
        limits.check_seconds(policy.repair_timeout, f"{prefix}repair_timeout")
    if policy.time_limit is not None:
        if policy.time_limit == 0:
            raise InvalidArgument(f"{prefix}time_limit: must be above 0; leave it out for no limit")
        limits.check_seconds(policy.time_limit, f"{prefix}time_limit")
    return policy
