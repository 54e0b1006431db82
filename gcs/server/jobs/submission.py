"""Turns a request into the record of a new job."""

from gcs.server.auth.principal import Principal
from gcs_common.model import limits
from gcs_common.model.errors import FailedPrecondition, InvalidArgument
from gcs_common.model.quotas import TeamQuota
from gcs_common.model.requirements import parse_requirements
from gcs_common.work.arrays import parse_array
from gcs_common.work.runs import check_fits, check_spec
from gcs_protos.v1.job_pb2 import JobRecord
from gcs_protos.v1.run_service_pb2 import SubmitJobRequest
from gcs_protos.v1.spec_pb2 import PlacementGroupSpec
from gcs_protos.v1.storage_pb2 import StoredJob


def parse_job(caller: Principal, request: SubmitJobRequest) -> StoredJob:
    """Validate a job. It lacks its id and its time, and `after` is as it was given."""
    check_spec(request.spec)
    if request.spec.function:
        raise InvalidArgument("spec.function: a job takes a command")
    limits.check_count(len(request.after), limits.DEPENDENCIES, "jobs", "after")
    lease_id = caller.resolve_lease(limits.check_name(request.lease_id, "lease_id"))
    record = JobRecord(
        name=limits.check_name(request.name or request.group.name, "name"),
        namespace=caller.resolve_namespace(request.namespace),
        owner=caller.name,
        spec=request.spec,
        state=JobRecord.PENDING,
        placement_group_id=limits.check_name(request.placement_group_id, "placement_group_id"),
        owns_group=request.HasField("group"),
        attached=bool(lease_id),
        after=request.after,
    )
    record.spec.env.update(dict.fromkeys(request.spec.env, ""))
    stored = StoredJob(
        record=record, env=request.spec.env, lease_id=lease_id, by_user=caller.is_user
    )
    if request.HasField("group"):
        stored.group.CopyFrom(request.group)
        stored.group.ClearField("name")
        # A gang restarts after any loss, so bundles that waited for a repair would only idle.
        stored.group.policy.repair_timeout = request.group.policy.repair_timeout
        check_fits(request.spec, parse_requirements(stored.group, "group.").options)
    elif not request.placement_group_id:
        raise InvalidArgument("group: give this, or placement_group_id")
    if request.array:
        _make_array(stored, request.array)
    return stored


def same_job(caller: Principal, earlier: StoredJob) -> StoredJob:
    """A job like an earlier one, which waits for no other and belongs to no lease or array."""
    job = earlier.record
    if not job.spec.command:
        raise FailedPrecondition(
            "that job ended under release 0.1.0, which did not keep its command"
        )
    request = SubmitJobRequest(namespace=job.namespace, name=job.name, spec=job.spec)
    request.spec.env.update(earlier.env)
    if earlier.HasField("group"):
        request.group.CopyFrom(earlier.group)
    else:
        request.placement_group_id = job.placement_group_id
    if job.array_id:
        request.spec.env["GCS_ARRAY_INDEX"] = str(job.array_index)
    if job.HasField("array"):
        request.array = job.array.indexes + f"%{job.array.limit}" * bool(job.array.limit)
    stored = parse_job(caller, request)
    stored.by_user |= earlier.by_user
    return stored


def lowered(group: PlacementGroupSpec, quota: TeamQuota) -> PlacementGroupSpec:
    """An accepted job's group, within a quota that may have been lowered since."""
    within = PlacementGroupSpec()
    within.CopyFrom(group)
    for field, most in (("priority", quota.max_priority), ("time_limit", quota.max_time_limit)):
        if most is not None and getattr(group.policy, field) > most:
            setattr(within.policy, field, most)
    return within


def _make_array(stored: StoredJob, text: str) -> None:
    job, member_bytes = stored.record, stored.ByteSize()
    if not job.owns_group:
        raise InvalidArgument("array: each member has a group of its own, so none may be named")
    job.array.CopyFrom(parse_array(text))
    limits.check_count(
        member_bytes * job.array.size, limits.ARRAY_BYTES, "bytes of members", "array"
    )
    limits.check_name(f"{job.name}_{10**9 - 1}", "name, with a member's index")
