"""Turns the arguments of `placement_group` into a validated request."""

import difflib
import math
from collections.abc import Collection, Mapping, Sequence
from numbers import Integral
from typing import Any, TypeAlias, TypedDict

from gcs_common.model import labels, limits
from gcs_common.model.arguments import (
    amounts,
    flag,
    mapping,
    number,
    sequence,
    strings,
    text,
    wrong_type,
)
from gcs_common.model.errors import InvalidArgument, quote
from gcs_common.model.requirements import STRATEGIES, Strategy, parse_requirements
from gcs_protos.v1.node_pb2 import NodeSpec
from gcs_protos.v1.spec_pb2 import PlacementGroupSpec, Policy, SchedulingOption

Spec: TypeAlias = Mapping[str, Any] | PlacementGroupSpec
"""The arguments of `placement_group`, or the message that they make."""
Selectors: TypeAlias = Mapping[str, str] | Sequence[Mapping[str, str]]


class Keywords(TypedDict, total=False):
    """The keyword-only arguments of `placement_group` and `plan`."""

    bundle_label_selector: Selectors | None
    """One dict of labels for all bundles, or a list with one dict for each."""
    topology_strategy: Mapping[str, str] | None
    """A strategy for each node label, outermost level first."""
    fallback_options: Sequence[Mapping[str, Any]] | None
    """Further options, best first. Each is a dict with any of `bundles`, `strategy`,
    `bundle_label_selector`, `topology_strategy`, `name`, `metadata` and `fallback_after`. One that
    names no `bundles` or no `strategy` takes the primary's. Selectors and topology are never
    inherited."""
    option_name: str
    """A name for the primary option, for your program to read."""
    option_metadata: Mapping[str, str] | None
    """Strings that go with the primary option, for your program to read."""
    priority: int
    """Higher goes first. Default: 0."""
    preemptible: bool
    """Whether the group may be evicted, and may therefore borrow capacity. Default: False."""
    fallback_after: float
    """Seconds to hold out for the primary. A fallback may set its own. Default: 0."""
    upgrade: bool
    """Whether to move to a better option once one fits. Default: False."""
    repair_timeout: float | None
    """Seconds for which a partial loss is repaired in place. None is for ever, and with 0 any loss
    is a whole loss. Default: 60."""
    grace_period: float
    """Seconds that work has to save itself before a planned move. Default: 30."""
    time_limit: float | None
    """Seconds that the group may hold bundles, summed over its placements. Its work gets notice,
    and then it is removed. Default: no limit."""


_GROUP_KEYS = frozenset({"bundles", "strategy", "name", "lifetime", *Keywords.__annotations__})
_SHAPE_KEYS = {"bundles", "strategy", "bundle_label_selector", "topology_strategy"}
_OPTION_KEYS = frozenset({*_SHAPE_KEYS, "name", "metadata", "fallback_after"})
_RAYS_WORDS = {"fallback_strategy": "fallback_options"}


def build_spec(arguments: Mapping[str, Any], prefix: str = "") -> PlacementGroupSpec:
    """Convert and validate one group's arguments. Errors name them after `prefix`."""
    _check_keys(arguments, _GROUP_KEYS, prefix)
    lifetime = arguments.get("lifetime")
    if lifetime not in (None, "detached"):
        raise InvalidArgument(f"{prefix}lifetime: is {quote(lifetime)}, must be None or 'detached'")
    spec = PlacementGroupSpec(
        name=limits.check_name(_name(arguments, "name", prefix), f"{prefix}name"),
        detached=lifetime == "detached",
    )
    _fill_policy(spec.policy, arguments, prefix)

    def place(index: int) -> str:
        return f"{prefix}fallback_options[{index - 1}]." if index else prefix

    where = f"{prefix}fallback_options"
    fallbacks = sequence(_given(arguments, "fallback_options", ()), where)
    limits.check_count(len(fallbacks) + 1, limits.OPTIONS_PER_GROUP, "options in all", where)
    primary = spec.scheduling_strategy.add()
    bundles = arguments.get("bundles")
    _fill_option(primary, arguments, bundles, prefix, "option_")
    total = len(primary.bundles)
    for index, given in enumerate(fallbacks, 1):
        _check_keys(given, _OPTION_KEYS, place(index))
        option = spec.scheduling_strategy.add()
        _fill_option(option, given, _given(given, "bundles", bundles), place(index))
        if (delay := given.get("fallback_after")) is not None:
            option.fallback_after = number(delay, f"{place(index)}fallback_after")
        total += len(option.bundles)
        limits.check_count(total, limits.BUNDLES_PER_GROUP, "bundles or more in all", where)
    parse_requirements(spec, prefix, place)
    return spec


def build_specs(specs: Sequence[Spec]) -> list[PlacementGroupSpec]:
    """Convert and validate a batch."""
    return [
        spec if isinstance(spec, PlacementGroupSpec) else build_spec(spec, f"specs[{i}].")
        for i, spec in enumerate(sequence(specs, "specs"))
    ]


def build_nodes(nodes: object, place: str) -> list[NodeSpec]:
    """Convert a list of dicts, each with a node's `resources` and `labels`."""
    specs = []
    for index, node in enumerate(sequence(nodes, place)):
        prefix = f"{place}[{index}]."
        _check_keys(node, ("resources", "labels"), prefix)
        resources = amounts(node.get("resources"), f"{prefix}resources")
        labels = strings(_given(node, "labels", {}), f"{prefix}labels")
        specs.append(NodeSpec(resources=resources, labels=labels))
    return specs


def _fill_option(
    option: SchedulingOption, given: Mapping[str, Any], bundles: object, place: str, stem: str = ""
) -> None:
    bundles = sequence(bundles, f"{place}bundles")
    if not bundles:
        raise InvalidArgument(f"{place}bundles: needs at least one bundle")
    limits.check_count(len(bundles), limits.BUNDLES_PER_OPTION, "bundles", f"{place}bundles")
    selectors = _selectors(given.get("bundle_label_selector"), len(bundles), place)
    for index, (bundle, selector) in enumerate(zip(bundles, selectors, strict=True)):
        if index and bundle is bundles[index - 1] and selector is selectors[index - 1]:
            option.bundles.append(option.bundles[-1])
        else:
            resources = amounts(bundle, f"{place}bundles[{index}]")
            option.bundles.add(resources=resources, label_selector=selector)
    if (strategy := given.get("strategy")) is not None:
        option.strategy = _strategy(strategy, f"{place}strategy")
    if (topology := given.get("topology_strategy")) is not None:
        _fill_topology(option, topology, f"{place}topology_strategy")
    option.name = _name(given, f"{stem}name", place)
    if (metadata := given.get(f"{stem}metadata")) is not None:
        option.metadata.update(strings(metadata, f"{place}{stem}metadata"))


def _fill_topology(option: SchedulingOption, given: object, place: str) -> None:
    for label, name in strings(given, place).items():
        strategy = _strategy(name, f"{place}[{labels.check_key(label, place)!r}]")
        if label != labels.NODE_ID:
            option.topology.add(label=label, strategy=strategy)
        elif option.strategy:
            raise InvalidArgument(f"{place}: {label!r} means the same as `strategy`; give one")
        else:
            option.strategy = strategy


def _fill_policy(policy: Policy, given: Mapping[str, Any], prefix: str) -> None:
    if (priority := given.get("priority")) is not None:
        if not isinstance(priority, Integral) or not -(2**31) <= int(priority) < 2**31:
            raise wrong_type(priority, "a 32-bit integer", f"{prefix}priority")
        policy.priority = int(priority)
    for key in ("preemptible", "upgrade"):
        if (value := given.get(key)) is not None:
            setattr(policy, key, flag(value, prefix + key))
    for key in ("fallback_after", "repair_timeout", "grace_period", "time_limit"):
        if (seconds := given.get(key)) is not None:
            setattr(policy, key, number(seconds, prefix + key))
    if given.get("repair_timeout", 0) is None:
        policy.repair_timeout = math.inf


def _selectors(given: object, count: int, prefix: str) -> Sequence[Mapping[str, str] | None]:
    def check(selector: object, place: str) -> Mapping[str, str]:
        checked = strings(selector, place)
        labels.parse_selector(checked, place)
        return checked

    if given is None:
        return [None] * count
    place = f"{prefix}bundle_label_selector"
    if isinstance(given, Mapping):
        return [check(given, place)] * count
    listed = sequence(given, place)
    if len(listed) != count:
        raise InvalidArgument(f"{place}: has {len(listed)} entries for {count} bundles")
    return [check(selector, f"{place}[{index}]") for index, selector in enumerate(listed)]


def _strategy(given: object, place: str) -> Strategy:
    if (name := text(given, place).upper()) not in STRATEGIES:
        raise wrong_type(given, f"one of {', '.join(STRATEGIES)}", place)
    return STRATEGIES[name]


def _check_keys(given: object, known: Collection[str], prefix: str) -> None:
    for key in mapping(given, prefix.rstrip(".")):
        if key not in known:
            close = difflib.get_close_matches(_RAYS_WORDS.get(key, str(key)), known, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"use {', '.join(sorted(known))}"
            raise InvalidArgument(f"{prefix}{key}: is not a known argument; {hint}")


def _given(arguments: Mapping[str, Any], key: str, default: object) -> object:
    value = arguments.get(key)
    return default if value is None else value


def _name(arguments: Mapping[str, Any], key: str, prefix: str) -> str:
    return text(_given(arguments, key, ""), prefix + key)
