"""The end of a job, as an entry of the cluster's log."""

from collections.abc import Callable

from gcs_protos.v1.event_pb2 import ClusterEvent, NodeName
from gcs_protos.v1.job_pb2 import JobRecord

_ENDINGS = {
    JobRecord.SUCCEEDED: (ClusterEvent.JOB_SUCCEEDED, "succeeded"),
    JobRecord.FAILED: (ClusterEvent.JOB_FAILED, "failed"),
    JobRecord.CANCELLED: (ClusterEvent.JOB_CANCELLED, "was cancelled"),
}


def ending_of(job: JobRecord, name_of: Callable[[str], str]) -> ClusterEvent:
    """The event of a job that has ended. `name_of` gives a node's name, or an empty string."""
    kind, action = _ENDINGS[job.state]
    hosts = [node.endpoint for attempt in job.attempts[-1:] for node in attempt.nodes]
    return ClusterEvent(
        kind=kind,
        description=action + (job.reason and f": {job.reason}"),
        namespace=job.namespace,
        placement_group_id=job.placement_group_id,
        job_id=job.job_id,
        name=job.name,
        owner=job.owner,
        by=job.cancellation.by,
        nodes=[NodeName(node_id=h.node_id, name=name_of(h.node_id) or h.name) for h in hosts],
    )
