"""Measures the daemon for Prometheus. Only what cannot be counted at a scrape is counted sooner."""

import asyncio
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterable, Mapping
from itertools import accumulate
from time import perf_counter
from typing import Any, TypeVar

import grpc
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from gcs.core import Scheduler
from gcs.core.wants import Kind
from gcs.rpc import Call, Router
from gcs.server.engine import clock
from gcs.server.engine.loop import Loop, Observer
from gcs.server.engine.state import Commit
from gcs_common.model.errors import Unavailable
from gcs_common.model.quantities import CPU, GPU, MEMORY, UNIT, to_amounts
from gcs_protos.v1.group_pb2 import PlacementGroupTableData as Record

T = TypeVar("T")

_LATENCIES = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1, 2.5, 10)
_WAITS = (0.001, 0.005, 0.025, 0.1, 0.5, 1, 5, 15, 60, 300, 900, 3600, 14400, 86400)
_OPTIONS = [*map(str, range(8)), "8+"]
_STATES = (Record.PENDING, Record.PREPARED, Record.CREATED, Record.RESCHEDULING, Record.PAUSED)
_RESOURCES = (CPU, GPU, MEMORY)
_CODES = {status.value[0]: status.name for status in grpc.StatusCode}
_SLICE = 2000
# A loop that never waits would keep the interpreter from the thread on which gRPC hears calls.
_PAUSE = 0.002


class _Histogram:
    """The library's takes a lock and walks its buckets, which a call here cannot afford."""

    __slots__ = ("_bounds", "_counts", "_sum")

    def __init__(self, bounds: tuple[float, ...] = _LATENCIES) -> None:
        self._bounds, self._counts, self._sum = bounds, [0] * (len(bounds) + 1), 0.0

    def observe(self, seconds: float) -> None:
        self._counts[bisect_left(self._bounds, seconds)] += 1
        self._sum += seconds

    def add_to(self, family: HistogramMetricFamily, *labels: str) -> Metric:
        bounds = [*(str(float(bound)) for bound in self._bounds), "+Inf"]
        family.add_metric(labels, [*zip(bounds, accumulate(self._counts), strict=True)], self._sum)
        return family


class Metrics(Observer):
    """Outlives terms, so that counters only grow. No label's values come from users."""

    def __init__(self, router: Router[Any]) -> None:
        self._methods = router.methods
        self._loop: Loop | None = None
        self._assigned: set[str] = set()
        """The groups whose nodes have yet to confirm."""
        self._placements = dict.fromkeys(_OPTIONS, 0)
        self._repairs = 0
        self._waits, self._commits = _Histogram(_WAITS), _Histogram()
        self._latencies: defaultdict[str, _Histogram] = defaultdict(_Histogram)
        self._calls: defaultdict[tuple[str, int], int] = defaultdict(int)
        router.on_call = self._time_call

    def follow(self, loop: Loop) -> None:
        """Measure a term that has just begun."""
        self._loop, self._assigned = loop, set()
        loop.observers.append(self)
        loop.stopped.add_done_callback(self._forget_term)

    def committed(self, commit: Commit) -> None:
        if commit.seconds:
            self._commits.observe(commit.seconds)
        for group, _, _ in commit.groups:
            if group.unconfirmed:
                self._assigned.add(group.id)
            elif group.id in self._assigned:
                self._assigned.remove(group.id)
                if not (placement := group.placement) or placement.missing:
                    continue
                if min(placement.epochs) < max(placement.epochs):
                    self._repairs += 1
                else:
                    self._placements[_option_label(placement.option_index)] += 1
                    self._waits.observe(clock.now() - group.waiting_since)

    async def collect(self) -> list[Metric]:
        """Every metric. A large cluster is counted in slices, between which the daemon serves."""
        if self._loop is None:
            raise Unavailable("this daemon is not serving now")
        scheduler = self._loop.state.scheduler
        return [*await _count_groups(scheduler), *await _count_nodes(scheduler), *self._counted()]

    def _forget_term(self, stopped: asyncio.Future[None]) -> None:
        if self._loop and self._loop.stopped is stopped:
            self._loop = None

    def _time_call(self, path: str, call: Call[Any]) -> None:
        began = perf_counter()

        def record() -> None:
            self._calls[path, call.code] += 1
            self._latencies[path].observe(perf_counter() - began)

        call.on_close(record)

    def _counted(self) -> Iterable[Metric]:
        meaning = "Whole placements that nodes confirmed."
        yield _family(CounterMetricFamily, "placements", meaning, "option", self._placements)
        meaning = "Times that some of a group's bundles were replaced."
        yield CounterMetricFamily("gcs_repairs", meaning, self._repairs)
        meaning = "From when a group began to wait until its placement was confirmed."
        yield self._waits.add_to(HistogramMetricFamily("gcs_time_to_placement_seconds", meaning))
        meaning = "How long the store took to commit."
        yield self._commits.add_to(HistogramMetricFamily("gcs_commit_duration_seconds", meaning))
        calls = CounterMetricFamily("gcs_rpcs", "Calls that ended.", labels=["method", "code"])
        for (path, code), count in self._calls.items():
            calls.add_metric([path.rpartition("/")[2], _CODES[code]], count)
        yield calls
        meaning = "From a unary call's arrival until its answer."
        latencies = HistogramMetricFamily("gcs_rpc_duration_seconds", meaning, labels=["method"])
        for path, histogram in self._latencies.items():
            if not self._methods[path].streams:
                histogram.add_to(latencies, path.rpartition("/")[2])
        yield latencies


async def _count_groups(scheduler: Scheduler) -> list[Metric]:
    states: Counter[int] = Counter()
    queue, placed, infeasible = dict.fromkeys(Kind, 0), dict.fromkeys(_OPTIONS, 0), 0
    longest_wait, now = 0.0, clock.now()
    async for groups in _slices(scheduler.groups.values()):
        states.update(group.state for group in groups)
        for group in groups:
            if group.placement:
                placed[_option_label(group.placement.option_index)] += 1
            if want := group.want:
                queue[want.kind] += 1
                infeasible += group.infeasible
                if want.kind in (Kind.NEW, Kind.REPAIR):
                    longest_wait = max(longest_wait, now - group.waiting_since)
    by_state = {Record.State.Name(state): states[state] for state in _STATES}
    by_kind = {kind.name.lower(): count for kind, count in queue.items()}
    return [
        _family(GaugeMetricFamily, "groups", "Live groups.", "state", by_state),
        _family(GaugeMetricFamily, "placed_groups", "Groups that hold bundles.", "option", placed),
        _family(GaugeMetricFamily, "queue_depth", "Groups that want bundles.", "kind", by_kind),
        GaugeMetricFamily("gcs_infeasible_groups", "Groups that no nodes could hold.", infeasible),
        GaugeMetricFamily(
            "gcs_longest_wait_seconds", "Of a group that is not whole.", longest_wait
        ),
    ]


async def _count_nodes(scheduler: Scheduler) -> list[Metric]:
    states = dict.fromkeys(("usable", "draining", "unreachable", "backed_off"), 0)
    stranded = dict.fromkeys(("fragment", "no_cpu_or_memory", "unusable_node"), 0)
    total, free = dict.fromkeys(_RESOURCES, 0), dict.fromkeys(_RESOURCES, 0)
    async for node_ids in _slices(scheduler.node_ids):
        for node, left, devices in scheduler.survey.capacity(node_ids):
            for name in _RESOURCES:
                total[name] += node.total.get(name, 0)
                free[name] += left.get(name, 0)
            if not node.usable:
                impaired = "backed_off" if node.reachable else "unreachable"
                states["draining" if node.drained else impaired] += 1
                stranded["unusable_node"] += sum(devices)
                continue
            states["usable"] += 1
            whole = devices.count(UNIT) * UNIT
            stranded["fragment"] += sum(devices) - whole
            if left.get(CPU, UNIT) < UNIT or left.get(MEMORY) == 0:
                stranded["no_cpu_or_memory"] += whole
    offered, available = to_amounts(tuple(total.items())), to_amounts(tuple(free.items()))
    gpus = {cause: units / UNIT for cause, units in stranded.items()}
    return [
        _family(GaugeMetricFamily, "nodes", "Live nodes.", "state", states),
        _family(GaugeMetricFamily, "resources_capacity", "What nodes offer.", "resource", offered),
        _family(GaugeMetricFamily, "resources_available", "What is free.", "resource", available),
        _family(GaugeMetricFamily, "stranded_gpus", "Free, but hard to use.", "cause", gpus),
    ]


def _option_label(index: int) -> str:
    return _OPTIONS[min(index, len(_OPTIONS) - 1)]


async def _slices(items: Iterable[T]) -> AsyncIterator[list[T]]:
    listed = list(items)
    for start in range(0, len(listed), _SLICE):
        yield listed[start : start + _SLICE]
        await asyncio.sleep(_PAUSE)


def _family(
    kind: type[GaugeMetricFamily | CounterMetricFamily],
    name: str,
    meaning: str,
    label: str,
    values: Mapping[str, float],
) -> Metric:
    family = kind(f"gcs_{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
