"""Replays a list of jobs through the scheduler, in virtual time, on nodes of 8 GPUs.

A job takes whole nodes, and one smaller bundle for any remainder. One that is evicted keeps its
progress, and runs 60 s longer. The time that it lost is its end, less its arrival and its duration.
"""

import argparse
import csv
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import BaseModel, Field, ValidationError

from benchmarks.virtual import VirtualCluster
from gcs.core import GroupChange, GroupSpec, Phase
from gcs.core.state.events import Assigned, Released
from gcs_common.model.quotas import parse_quota
from gcs_common.model.requirements import Requirements, parse_requirements
from gcs_protos.v1.node_pb2 import NodeSpec
from gcs_protos.v1.quota_pb2 import Quota
from gcs_protos.v1.spec_pb2 import PlacementGroupSpec

NODE_GPUS = 8
RESTART_SECONDS = 60

_Seconds = Annotated[float, Field(ge=0, le=1e9)]


class TraceJob(BaseModel, str_strip_whitespace=True):
    """One row of the input."""

    arrival: Annotated[float, Field(ge=0, allow_inf_nan=False)]
    duration: _Seconds
    gpus: Annotated[int, Field(gt=0)]
    namespace: str = "default"
    priority: Annotated[int, Field(ge=-(2**31), lt=2**31)] = 0
    preemptible: bool = False
    time_limit: _Seconds = 0
    """0 is none."""

    def requirements(self) -> Requirements:
        whole, rest = divmod(self.gpus, NODE_GPUS)
        sizes = [NODE_GPUS] * whole + [rest] * bool(rest)
        spec = PlacementGroupSpec(
            scheduling_strategy=[{"bundles": [{"resources": {"GPU": size}} for size in sizes]}],
            policy={
                "priority": self.priority,
                "preemptible": self.preemptible,
                "time_limit": self.time_limit or None,
            },
        )
        return parse_requirements(spec)


class Guarantee(BaseModel):
    """One row of the file of guarantees."""

    namespace: str
    gpus: Annotated[float, Field(ge=0, le=1e9)]


Row = TypeVar("Row", TraceJob, Guarantee)


@dataclass
class Outcome:
    """What became of a job."""

    job: TraceJob
    left: float
    """The seconds that it has yet to run, as of when it was last placed."""
    start: float = math.nan
    end: float = math.nan
    placed: float = math.nan
    evictions: int = 0
    timed_out: bool = False

    @property
    def lost(self) -> float:
        """For a job that its time limit ended, only the part that it ran counts as its duration."""
        return self.end - self.job.arrival - (self.job.duration - self.left * self.timed_out)


def replay(
    jobs: Sequence[TraceJob], nodes: int, guarantees: Mapping[str, float] = {}
) -> list[Outcome]:
    """Run every job to its end."""
    outcomes = [Outcome(job, job.duration) for job in jobs]
    unfinished = set(range(len(jobs)))

    def finish(number: int, evictions: int) -> None:
        if outcomes[number].evictions == evictions:
            cluster.scheduler.remove(str(number), "")

    def on_change(change: GroupChange) -> None:
        outcome, now = outcomes[number := int(change.spec.id)], cluster.now
        for event in change.events:
            if isinstance(event, Assigned):
                outcome.placed = now
                outcome.start = now if math.isnan(outcome.start) else outcome.start
                cluster.at(now + outcome.left, partial(finish, number, outcome.evictions))
            elif isinstance(event, Released):
                outcome.left += RESTART_SECONDS - (now - outcome.placed)
                outcome.evictions += 1
        if change.phase is Phase.REMOVED:
            outcome.end, outcome.left = now, outcome.left - (now - outcome.placed)
            outcome.timed_out = outcome.left > 1e-3
            unfinished.discard(number)

    specs = (NodeSpec(node_id=f"n{n}", resources={"GPU": NODE_GPUS}) for n in range(nodes))
    cluster = VirtualCluster(specs, on_change)
    quotas = [Quota(namespace=team, guarantee={"GPU": gpus}) for team, gpus in guarantees.items()]
    cluster.scheduler.set_quotas(map(parse_quota, quotas))
    for sequence, number in enumerate(sorted(unfinished, key=lambda n: jobs[n].arrival)):
        job = jobs[number]
        spec = GroupSpec(str(number), sequence, "", job.namespace, "", job.requirements())
        cluster.at(job.arrival, partial(cluster.scheduler.create, [spec]))
    cluster.run_until(lambda: not unfinished)
    return outcomes


def read_rows(path: Path, model: type[Row]) -> list[Row]:
    """The rows of a CSV file. An empty cell takes its column's default."""
    lines, read = path.read_text("utf-8-sig").splitlines() or [""], []
    rows = csv.DictReader(lines, delimiter=max(",;\t", key=lines[0].count))
    rows.fieldnames = ["_".join(name.lower().split()) for name in rows.fieldnames or ()]
    for row in rows:
        cells = {name: cell.strip() for name, cell in row.items() if name and cell and cell.strip()}
        try:
            read += [model.model_validate(cells)] if cells else []
        except ValidationError as error:
            first = error.errors()[0]
            raise ValueError(f"{path}:{rows.line_num}: {first['loc'][0]}: {first['msg']}") from None
    if not read:
        raise ValueError(f"{path}: has no rows")
    return read


def summarize(outcomes: Sequence[Outcome]) -> None:
    """Print the time that jobs lost, by size and by namespace."""
    groups = {
        "All": outcomes,
        f"Over {NODE_GPUS} GPUs": [o for o in outcomes if o.job.gpus > NODE_GPUS],
    }
    for namespace in sorted({outcome.job.namespace for outcome in outcomes}):
        groups[f"Namespace {namespace}"] = [o for o in outcomes if o.job.namespace == namespace]
    print("| Jobs | Count | Mean time lost | Longest | Evictions | Timed out |")
    print("|---|---|---|---|---|---|")
    for title, some in groups.items():
        if lost := [outcome.lost for outcome in some]:
            times = f"{statistics.fmean(lost):,.0f} s | {max(lost):,.0f} s"
            counts = f"{sum(o.evictions for o in some):,} | {sum(o.timed_out for o in some):,}"
            print(f"| {title} | {len(some):,} | {times} | {counts} |")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.jobs", description=__doc__)
    columns = "arrival, duration, gpus, namespace; optionally priority, preemptible, time_limit"
    parser.add_argument("jobs", type=Path, help=f"a CSV file with the columns {columns}")
    parser.add_argument("--nodes", type=int, required=True)
    parser.add_argument("--out", type=Path, help="write each job's start and end to this CSV file")
    parser.add_argument("--guarantees", type=Path, help="a CSV file of namespace and gpus")
    parser.add_argument("--preemptible", action="store_true", help="make every job preemptible")
    arguments = parser.parse_args(argv)
    try:
        jobs = read_rows(arguments.jobs, TraceJob)
        guarantees = read_rows(arguments.guarantees, Guarantee) if arguments.guarantees else []
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if (largest := max(job.gpus for job in jobs)) > arguments.nodes * NODE_GPUS:
        parser.error(f"a job of {largest} GPUs can never run on {arguments.nodes} nodes")
    for job in jobs:
        job.preemptible |= arguments.preemptible
    outcomes = replay(jobs, arguments.nodes, {row.namespace: row.gpus for row in guarantees})
    summarize(outcomes)
    if arguments.out:
        with arguments.out.open("w", newline="") as file:
            csv.writer(file).writerows([("start", "end"), *((o.start, o.end) for o in outcomes)])


if __name__ == "__main__":
    main()
