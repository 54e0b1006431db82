"""The flags and files that describe a group, for every command that takes one."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import MappingProxyType
from typing import Annotated, Any

import typer

from gcs.cli.options import option, parse_amounts, parse_pairs, parser_of, provide, seconds_option
from gcs.config.amounts import parse_seconds
from gcs_common.model import limits
from gcs_common.model.errors import InvalidArgument, quote
from gcs_common.model.requirements import STRATEGIES
from gcs_common.model.specs import build_spec
from gcs_protos.v1.spec_pb2 import PlacementGroupSpec

_SHAPE, _POLICY = "Group", "Policy"
_COUNTED = re.compile(r"\s*(?:(\d{1,9})\s*[x*]\s*)?(.*)", re.DOTALL)
# Not a shell's rules, since bundles and selectors may hold spaces.
_FLAG = re.compile(r"(?:^|\s)(--?[a-zA-Z][\w-]*)=?")
_LONG_FLAGS = {"-b": "--bundle", "-l": "--selector"}
_FALLBACK_FLAGS = ("--bundle", "--selector", "--strategy", "--topology")
_FALLBACK_EXAMPLE = "--fallback '2xGPU=4 -l zone=b --strategy SPREAD'"

Files = Annotated[
    list[Path] | None,
    option(_SHAPE, "A spec in YAML or JSON; - is standard input.", "--file", "-f", metavar="FILE"),
]
Name = Annotated[str | None, option(_SHAPE, "Unique among the live groups of the namespace.")]
Bundles = Annotated[
    list[str] | None,
    option(
        _SHAPE,
        "Bundles of the primary option, such as 4xGPU=2,memory=16Gi; repeatable.",
        *("--bundle", "-b"),
        metavar="[Nx]NAME=AMOUNT,...",
    ),
]
Strategy = Annotated[str | None, option(_SHAPE, f"One of {', '.join(STRATEGIES)}. Default: PACK.")]
Selectors = Annotated[
    list[str] | None,
    option(
        _SHAPE,
        "What the primary's nodes must match: v, !v, in(a,b) or !in(a,b); repeatable.",
        *("--selector", "-l"),
        metavar="LABEL=VALUE",
    ),
]
Topology = Annotated[
    list[str] | None,
    option(_SHAPE, "The primary's layout over a label; repeatable.", metavar="LABEL=STRATEGY"),
]
Fallbacks = Annotated[
    list[str] | None,
    option(
        _SHAPE,
        "A further option; repeatable, best first. Its bundles, with + between unlike ones, may be "
        f"followed by its own -l, --strategy and --topology, as in {_FALLBACK_EXAMPLE}. Bundles or "
        "a strategy that it leaves out are the primary's.",
        metavar="'BUNDLES [FLAGS]'",
    ),
]
Priority = Annotated[int | None, option(_POLICY, "Higher goes first. Default: 0.")]
Preemptible = Annotated[
    bool | None, option(_POLICY, "Let it be evicted, and borrow reserved capacity.")
]
Upgrade = Annotated[bool | None, option(_POLICY, "Move to a better option once one fits.")]
FallbackAfter = Annotated[
    float | None, seconds_option("How long to hold out for the primary. Default: 0.", _POLICY)
]
RepairTimeout = Annotated[
    float | None,
    typer.Option(
        help="How long to repair in place before the group may move, or 'never'. Default: 60s.",
        parser=parser_of(lambda text: math.inf if text == "never" else parse_seconds(text)),
        metavar="DURATION",
        rich_help_panel=_POLICY,
    ),
]
GracePeriod = Annotated[
    float | None, seconds_option("How long work has to save before a move. Default: 30s.", _POLICY)
]
TimeLimit = Annotated[
    float | None,
    seconds_option("How long it may hold bundles. Then it is removed, with notice.", _POLICY),
]


class GroupSpecs(list[PlacementGroupSpec]):
    """Groups to create."""

    job: Mapping[str, Any] = MappingProxyType({})
    """The arguments under `job` in the file of the last."""


def read_specs(
    files: Files = None,
    name: Name = None,
    bundles: Bundles = None,
    strategy: Strategy = None,
    selectors: Selectors = None,
    topology: Topology = None,
    fallback: Fallbacks = None,
    priority: Priority = None,
    preemptible: Preemptible = None,
    upgrade: Upgrade = None,
    fallback_after: FallbackAfter = None,
    repair_timeout: RepairTimeout = None,
    grace_period: GracePeriod = None,
    time_limit: TimeLimit = None,
) -> GroupSpecs:
    """The groups that the flags describe. Beside a file, flags override its name and policy."""
    flags = {
        "name": name,
        "priority": priority,
        "preemptible": preemptible,
        "upgrade": upgrade,
        "fallback_after": fallback_after,
        "repair_timeout": repair_timeout,
        "grace_period": grace_period,
        "time_limit": time_limit,
    }
    overrides = {key: value for key, value in flags.items() if value is not None}
    if files:
        if bundles or strategy or selectors or topology or fallback:
            raise InvalidArgument(
                "--file gives the options, so it cannot be used with --bundle, --strategy, "
                "--selector, --topology or --fallback"
            )
        return _from_files(files, overrides)
    if not bundles:
        raise InvalidArgument("no group is given. Use --file FILE, or for example --bundle 2xCPU=1")
    with _hinting(bool(fallback)):
        shape = _layout(strategy, selectors or (), topology or ())
    shape["bundles"] = _parse_bundles(bundles, "--bundle")
    shape["fallback_options"] = list(map(_parse_fallback, fallback or ()))
    return GroupSpecs([build_spec(shape | overrides)])


with_specs = provide("specs", read_specs)
"""Gives a command these flags in place of its `specs: list[PlacementGroupSpec]`."""


def _from_files(files: list[Path], overrides: dict[str, Any]) -> GroupSpecs:
    from gcs.config import spec  # Pydantic is slow to import, and flags do without it.

    build_spec({"bundles": [{"CPU": 1}], **overrides})  # So that no file is blamed for a flag.
    specs = GroupSpecs()
    for path in files:
        for arguments, document in spec.read_specs(path):
            specs.job = arguments.pop("job", {})
            try:
                specs.append(build_spec(arguments | overrides))
            except InvalidArgument as error:
                raise spec.locate(error, document) from None
    return specs


def _layout(
    strategy: str | None, selectors: Iterable[str], topology: Iterable[str], place: str = ""
) -> dict[str, Any]:
    return {
        "strategy": strategy,
        "bundle_label_selector": parse_pairs(selectors, f"{place}--selector"),
        "topology_strategy": parse_pairs(topology, f"{place}--topology"),
    }


def _parse_fallback(text: str) -> dict[str, Any]:
    """Read a fallback's bundles, and the flags that follow them in the same argument."""
    place = f"--fallback {quote(text)}"
    first, *words = (word.strip().strip("'\"") for word in _FLAG.split(text))
    given: dict[str, list[str]] = {flag: [] for flag in _FALLBACK_FLAGS}
    given["--bundle"] += [first] if first or not words else []
    for typed, value in zip(words[::2], words[1::2], strict=True):
        if (flag := _LONG_FLAGS.get(typed, typed)) not in given:
            raise InvalidArgument(f"{place}: takes only {', '.join(given)}, and not {typed}")
        if not value:
            raise InvalidArgument(f"{place}: {typed} needs a value")
        given[flag].append(value)
    bundles, selectors, strategies, topology = given.values()
    if len(strategies) > 1:
        raise InvalidArgument(f"{place}: --strategy is given twice")
    shape = _layout(next(iter(strategies), None), selectors, topology, f"{place}: ")
    with _hinting(not words):
        return shape | {"bundles": _parse_bundles(bundles, place) if bundles else None}


@contextmanager
def _hinting(relevant: bool) -> Iterator[None]:
    """Say where a fallback's flags go, if an error may come of putting them elsewhere."""
    try:
        yield
    except InvalidArgument as error:
        hint = f". A fallback's own flags go inside its quotes, as in {_FALLBACK_EXAMPLE}"
        raise InvalidArgument(f"{error}{hint * relevant}") from None


def _parse_bundles(flags: list[str], place: str) -> list[dict[str, float]]:
    bundles: list[dict[str, float]] = []
    # A plus sign after a digit and an e belongs to a number, as in 2e+9.
    for text in re.split(r"(?<!\d[eE])\+", "+".join(flags)):
        match = _COUNTED.fullmatch(text)
        assert match
        if not (count := int(match[1] or 1)):
            raise InvalidArgument(f"{place}: {quote(text)} asks for no bundle")
        limits.check_count(len(bundles) + count, limits.BUNDLES_PER_OPTION, "bundles", place)
        bundles += [parse_amounts(match[2].split(","), place)] * count
    return bundles
