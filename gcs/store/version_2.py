"""Steps from format version 1 to version 2."""

from collections.abc import Mapping

from gcs.store.base import Table
from gcs_common.model.requirements import parse_requirements
from gcs_common.work.attempt import plan_attempt
from gcs_common.work.runs import ranks_of
from gcs_protos.v1.group_pb2 import PlacementGroupTableData as Record
from gcs_protos.v1.job_pb2 import JobAttempt, JobRecord
from gcs_protos.v1.spec_pb2 import PlacementGroupSpec
from gcs_protos.v1.storage_pb2 import StoredJob, StoredRun


def turn_runs_into_jobs(tables: Mapping[str, dict[int, bytes]]) -> None:
    """A job takes its run's id, by which its nodes and its log know it."""
    records = map(Record.FromString, tables[Table.GROUPS].values() if tables["runs"] else ())
    groups = {record.placement_group_id: record for record in records}
    for key, encoded in tables["runs"].items():
        run = StoredRun.FromString(encoded)
        stored = _job_of(run, groups.get(run.placement_group_id, Record()))
        table = tables[Table.JOBS]
        if run.HasField("result"):
            table, key = tables[Table.ENDED_JOBS], int(run.result.end_time * 1e6)
            while key in table:
                key += 1
        table[key] = stored.SerializeToString()
    tables["runs"].clear()


def _job_of(run: StoredRun, group: Record) -> StoredJob:
    progress, result = run.progress, run.result
    launched = progress.HasField("epoch")
    stored = StoredJob(env=run.spec.env)
    job = stored.record
    job.job_id, job.name, job.namespace = progress.run_id, run.name, run.namespace
    job.placement_group_id, job.owns_group = run.placement_group_id, run.remove_group
    job.attempt_count, job.restarts = progress.launch + launched, progress.restarts
    job.state, job.submit_time = JobRecord.PENDING, group.create_time or result.end_time
    job.spec.CopyFrom(run.spec)
    job.spec.env.update(dict.fromkeys(run.spec.env, ""))
    if run.remove_group and group.scheduling_strategy:
        options = group.scheduling_strategy
        stored.group.CopyFrom(PlacementGroupSpec(scheduling_strategy=options, policy=group.policy))
    if run.HasField("result"):
        job.state = JobRecord.FAILED if result.exit_code else JobRecord.SUCCEEDED
        job.exit_code, job.reason, job.end_time = result.exit_code, result.failure, result.end_time
    elif launched and progress.epoch == group.epoch and group.bundles:
        ranks = ranks_of(run.spec, parse_requirements(group).options[group.active_option_index])
        job.start_time = group.place_time
        job.attempts.append(plan_attempt(progress.launch, ranks, group, group.place_time))
    elif launched:
        cause = "its group moved while no daemon followed it, so how its ranks ended is unknown"
        job.attempts.add(number=progress.launch, outcome=JobAttempt.UNKNOWN, cause=cause)
    return stored
