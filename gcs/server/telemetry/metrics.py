"""Measures the daemon for Prometheus. Only what cannot be counted at a scrape is counted sooner."""

import asyncio
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import accumulate
from time import perf_counter
from typing import Any

import grpc
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from gcs.core import Phase
from gcs.core.slicing import UNFINISHED, Budget
from gcs.core.state.events import Confirmed
from gcs.core.views.statistics import Statistics
from gcs.rpc import Call, Router
from gcs.server.engine import clock
from gcs.server.engine.loop import Loop, Observer
from gcs.server.engine.state import Commit
from gcs_common.model.errors import Unavailable
from gcs_common.model.quantities import CPU, GPU, MEMORY, UNIT, to_amounts
from gcs_common.model.quotas import is_model
from gcs_protos.v1.quota_pb2 import TeamStatus

_LATENCIES = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1, 2.5, 10)
_WAITS = (0.001, 0.005, 0.025, 0.1, 0.5, 1, 5, 15, 60, 300, 900, 3600, 14400, 86400)
_OPTIONS = [*map(str, range(8)), "8+"]
_CODES = {status.value[0]: status.name for status in grpc.StatusCode}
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
        self._placements = dict.fromkeys(_OPTIONS, 0)
        self._repairs = 0
        self._waits, self._commits = _Histogram(_WAITS), _Histogram()
        self._latencies: defaultdict[str, _Histogram] = defaultdict(_Histogram)
        self._calls: defaultdict[tuple[str, int], int] = defaultdict(int)
        router.on_call = self._time_call

    def follow(self, loop: Loop) -> None:
        """Measure a term that has just begun."""
        self._loop = loop
        loop.observers.append(self)
        loop.stopped.add_done_callback(self._forget_term)

    def committed(self, commit: Commit) -> None:
        if commit.seconds:
            self._commits.observe(commit.seconds)
        for event in [event for change in commit.groups for event in change.events]:
            if isinstance(event, Confirmed) and event.whole:
                self._placements[_option_label(event.option_index)] += 1
                self._waits.observe(event.waited)
            elif isinstance(event, Confirmed):
                self._repairs += 1

    async def collect(self) -> list[Metric]:
        """Every metric. A large cluster is counted in slices, between which the daemon serves."""
        if self._loop is None:
            raise Unavailable("this daemon is not serving now")
        state = self._loop.state
        counting = state.scheduler.statistics(clock.now())
        while (statistics := Budget().run(counting, slices=1)) is UNFINISHED:
            await asyncio.sleep(_PAUSE)
        teams = state.scheduler.teams() if state.quotas else []
        families = [*_gauges(statistics), *_team_gauges(teams), *self._counted()]
        return families + await asyncio.to_thread(_gpu_gauges, statistics)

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


def _gauges(counts: Statistics) -> list[Metric]:
    phases = {phase.name: counts.phases[phase] for phase in Phase if phase is not Phase.REMOVED}
    placed = dict.fromkeys(_OPTIONS, 0)
    for index, count in counts.active_options.items():
        placed[_option_label(index)] += count
    offered, free = (to_amounts(tuple(units.items())) for units in (counts.total, counts.free))
    stranded = {cause: units / UNIT for cause, units in counts.stranded_gpus.items()}
    gauge = GaugeMetricFamily
    withdrawn = gauge("gcs_gpu_withdrawn", "A GPU out of use.", labels=["node", "gpu", "cause"])
    # Two live nodes may have one name, and Prometheus refuses a series that comes twice.
    for node, position, cause in dict.fromkeys(counts.withdrawn_gpus):
        withdrawn.add_metric([node, str(position), cause], 1)
    return [
        _family(gauge, "groups", "Live groups.", "state", phases),
        _family(gauge, "placed_groups", "Groups that hold bundles.", "option", placed),
        _family(gauge, "queue_depth", "Groups that want bundles.", "kind", counts.requests),
        gauge("gcs_infeasible_groups", "Groups that no nodes could hold.", counts.infeasible),
        gauge("gcs_longest_wait_seconds", "Of a group that is not whole.", counts.longest_wait),
        _family(gauge, "nodes", "Live nodes.", "state", counts.nodes),
        _family(gauge, "resources_capacity", "What nodes offer.", "resource", offered),
        _family(gauge, "resources_available", "What is free.", "resource", free),
        _family(gauge, "stranded_gpus", "Free, but hard to use.", "cause", stranded),
        _family(gauge, "held_gpus", "GPUs with bundles, as measured.", "use", counts.held_gpus),
        _family(gauge, "node_sickness", "Times avoided lately.", "node", counts.sick_nodes),
        withdrawn,
    ]


def _gpu_gauges(counts: Statistics) -> list[Metric]:
    busy, used, size = (
        GaugeMetricFamily(f"gcs_gpu_{name}", meaning, labels=["node", "gpu"])
        for name, meaning in (
            ("utilization_ratio", "The share of the last moment in which a GPU ran a kernel."),
            ("memory_used_bytes", "What is in use of a GPU's memory."),
            ("memory_bytes", "A GPU's memory."),
        )
    )
    for (node, position), gpu in counts.measured_gpus.items():
        labels = [node, str(position)]
        if gpu.HasField("utilization"):
            busy.add_metric(labels, gpu.utilization)
        if gpu.memory_total:
            used.add_metric(labels, gpu.memory_used)
            size.add_metric(labels, gpu.memory_total)
    return [busy, used, size]


def _team_gauges(teams: Iterable[TeamStatus]) -> list[Metric]:
    """Only for teams with a quota, and for keys that an admin or a node has named."""
    guarantee, limit, held, waiting = (
        GaugeMetricFamily(f"gcs_team_{name}", meaning, labels=["namespace", "resource"])
        for name, meaning in (
            ("guarantee", "What a team is guaranteed of the present nodes."),
            ("limit", "The most that a team may hold."),
            ("held", "What a team's groups hold."),
            ("waiting", "What the first options of a team's waiting groups ask for."),
        )
    )
    for team in (team for team in teams if team.HasField("quota")):
        quota, models = team.quota, filter(is_model, team.held)
        for key in sorted({CPU, GPU, MEMORY, *quota.guarantee, *quota.limit, *models}):
            labels = [team.namespace, key]
            guarantee.add_metric(labels, team.effective_guarantee.get(key, 0))
            held.add_metric(labels, team.held.get(key, 0))
            waiting.add_metric(labels, team.waiting.get(key, 0))
            if key in quota.limit:
                limit.add_metric(labels, quota.limit[key])
    return [guarantee, limit, held, waiting]


def _option_label(index: int) -> str:
    return _OPTIONS[min(index, len(_OPTIONS) - 1)]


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
