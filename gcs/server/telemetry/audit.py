"""Logs who changed what, and what became of nodes and groups."""

import logging
from collections.abc import Iterable, Sequence
from functools import cache

import structlog
from google.protobuf import text_format
from google.protobuf.descriptor import Descriptor
from google.protobuf.message import Message

from gcs import logs
from gcs.core import Phase
from gcs.server.auth.access import Call
from gcs.server.engine.loop import Loop, Observer
from gcs.server.engine.state import Commit
from gcs_protos.v1.autoscaler_service_pb2 import ReportAutoscalerRequest
from gcs_protos.v1.node_service_pb2 import ReportAgentRequest
from gcs_protos.v1.quota_service_pb2 import SetQuotasRequest, UpdateQuotaRequest

log = structlog.get_logger()

# These repeat every few seconds, and decide nothing. Nodes get lines of their own.
_REPORTS = (ReportAgentRequest, ReportAutoscalerRequest)
# Only these fields of a request are logged, so a secret in any other cannot be.
_SUBJECTS = (
    "namespace",
    "name",
    "lease_id",
    "job_id",
    "node_id",
    "node_ids",
    "placement_group_id",
    "placement_group_ids",
)
# These hold no secret, and all of what they change is of interest.
_IN_FULL = (SetQuotasRequest, UpdateQuotaRequest)


def record(writes: Iterable[tuple[Call, Message, Sequence[str]]]) -> None:
    """Log one line for each request: who made it, what it named, and the ids of what it made."""
    lines = []
    for call, request, created in writes:
        if type(request) in _REPORTS:
            continue
        method, subjects = _describe(request.DESCRIPTOR)
        facts = {"method": method, "by": call.principal.name, "peer": call.peer}
        for field in subjects:
            if value := getattr(request, field):
                facts[field] = value if type(value) is str else ",".join(value)
        if call.principal.namespace is not None:  # Whatever the request said, it meant this one.
            facts["namespace"] = call.principal.namespace
        if type(request) in _IN_FULL:
            facts["request"] = text_format.MessageToString(request, as_one_line=True, as_utf8=True)
        if created:
            facts["created"] = ",".join(created)
        lines.append(facts)
    if lines:
        logs.info_lines("a change was made", lines)


@cache
def _describe(descriptor: Descriptor) -> tuple[str, list[str]]:
    subjects = [field for field in _SUBJECTS if field in descriptor.fields_by_name]
    return descriptor.name.removesuffix("Request"), subjects


class AuditLog(Observer):
    """Nodes and losses are information; the ordinary life of a group is only for debugging."""

    def __init__(self, loop: Loop) -> None:
        self._applied = loop.applied
        self._debugging = log.is_enabled_for(logging.DEBUG)

    def committed(self, commit: Commit) -> None:
        record(self._applied)
        for node in commit.nodes:
            facts = {"node": node.node_id, "hostname": node.hostname, "agent": node.agent_id}
            if not node.alive:
                log.warning("a node is dead", **facts, cause=node.death_cause)
            elif node.HasField("drain_deadline"):
                log.info("a node is draining", **facts)
            elif node.avoided:
                log.warning("a node is avoided", **facts, cause=node.sickness.cause)
            elif node.withdrawn_gpus and not (node.health_failure or node.cordoned):
                log.warning("a node has withdrawn GPUs", **facts, gpus=dict(node.withdrawn_gpus))
            elif node.health_failure:
                cause, ignored = node.health_failure, not node.unhealthy
                log.warning("a node's health check fails", **facts, cause=cause, ignored=ignored)
            elif node.cordoned:
                log.info("a node is cordoned", **facts)
            else:
                log.info("a node is in use", **facts, resources=dict(node.resources_total))
        for group, phase, _, _ in commit.groups:
            if phase is Phase.RESCHEDULING:
                log.info("a group is rescheduling", group=group.id, name=group.name)
            elif self._debugging:
                log.debug("a group changed", group=group.id, name=group.name, state=phase.name)
