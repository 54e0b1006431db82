"""The handlers of `PlacementGroupService`."""

from __future__ import annotations

import re
import secrets
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from gcs.core import GroupSpec, Phase
from gcs.core.slicing import Sliced, run_to_end
from gcs.server.auth.access import Call
from gcs.server.auth.identity import Identity
from gcs.server.engine import clock, pages
from gcs.server.engine.loop import Loop
from gcs.server.engine.reads import LongReads
from gcs.server.liveness.agents import Agents
from gcs.server.liveness.leases import Leases
from gcs.server.services import abbreviations
from gcs.server.services.watches import EVERYTHING, Topic, Watches, send_records
from gcs_common.model import limits
from gcs_common.model.errors import FailedPrecondition, InvalidArgument, NotFound, quote
from gcs_common.model.nodes import parse_hypothetical
from gcs_common.model.requirements import Requirements, check_variety, parse_requirements
from gcs_protos.v1 import group_service_pb2 as pb
from gcs_protos.v1.group_pb2 import PlacementGroupTableData
from gcs_protos.v1.spec_pb2 import PlacementGroupSpec

_CONFIRMATION_PATIENCE = 0.005
"""How long a reply is held so that it can carry the nodes' confirmation. Without this, asyncio
programs take 1.2-1.4 times as long, and one group up to 1.1 times as long to be ready."""
_LARGE_BATCH = 1000
"""More groups than this are read and made ready in slices."""
_ID_BYTES = 12
_ID = re.compile(f"[0-9a-f]{{{2 * _ID_BYTES}}}")

_Parsed: TypeAlias = tuple[str, bool, Requirements]
"""A group's name, whether it is detached, and what it asks for."""


class GroupService:
    """Validates each request, then reads committed state or queues a write."""

    def __init__(
        self,
        loop: Loop,
        identity: Identity,
        agents: Agents,
        leases: Leases,
        watches: Watches,
        listings: pages.Listings,
    ) -> None:
        self._loop = loop
        self._state = loop.state
        self._scheduler = loop.state.scheduler
        self._record = loop.state.record_or_stand_in
        self._identity = identity
        self._agents = agents
        self._leases = leases
        self._watches = watches
        self._listings = listings
        self._reads = LongReads(loop)

    def create_placement_groups(self, call: Call, request: pb.CreatePlacementGroupsRequest) -> None:
        self._loop.serve(call, self._create(call, request))

    def get_placement_group(self, call: Call, request: pb.GetPlacementGroupRequest) -> None:
        if request.abbreviated:
            request.name_or_id = abbreviations.expand(self._state, call.principal, request)
        group_id, record = self._find(call, request.name_or_id, request.namespace)
        is_closed = call.principal.is_user and self._scheduler.is_closed_to_users(group_id)
        is_told = call.principal.may_run_work and not is_closed
        secret = self._identity.group_secret(group_id) if is_told else ""
        call.finish(pages.respond([record], pb.GetPlacementGroupResponse(secret=secret)))

    def list_placement_groups(self, call: Call, request: pb.ListPlacementGroupsRequest) -> None:
        namespace = call.principal.resolve_scope(request.namespace, request.all_namespaces)
        snapshot = partial(self._records_in, namespace)
        response_type, revision = pb.ListPlacementGroupsResponse, self._state.revision
        call.finish(self._listings.page(request, response_type, namespace, snapshot, revision))

    def remove_placement_groups(self, call: Call, request: pb.RemovePlacementGroupsRequest) -> None:
        limits.check_name(request.request_id, "request_id")
        for index, group_id in enumerate(request.placement_group_ids):
            self._check_access(call, _check_id(group_id, f"placement_group_ids[{index}]"))

        def remove() -> None:
            by = str(call.principal)
            cause = f"{by} asked for its removal"
            for group_id in request.placement_group_ids:
                self._scheduler.remove(group_id, cause, by)

        # Ids are never reused, so there is no outcome to remember.
        self._loop.write(call, request, "", remove, lambda _: pb.RemovePlacementGroupsResponse())

    def wait_placement_group(self, call: Call, request: pb.WaitPlacementGroupRequest) -> None:
        group_id, record = self._find(call, request.name_or_id, request.namespace)

        def check(records: Sequence[bytes]) -> None:
            if self._scheduler.phase(group_id) in (Phase.CREATED, Phase.REMOVED):
                call.finish(pages.respond(records, pb.WaitPlacementGroupResponse()))

        self._watches.add(call, ("group", group_id), check)
        check([record])

    def watch_placement_groups(self, call: Call, request: pb.WatchPlacementGroupsRequest) -> None:
        group_id = request.placement_group_id
        self._check_access(call, group_id)
        namespace = call.principal.resolve_scope(request.namespace, request.all_namespaces)

        def send(records: Sequence[bytes]) -> None:
            send_records(call, pb.WatchPlacementGroupsResponse, records, self._state.revision)
            if group_id and not self._scheduler.spec(group_id):
                call.finish()

        topic: Topic = EVERYTHING if namespace is None else ("namespace", namespace)
        if group_id:
            if not self._state.record(group_id):
                raise NotFound(f"no group has the id {quote(group_id)}")
            topic = ("group", group_id)
        if request.after_revision:
            for revision, records in self._watches.since(request.after_revision, topic):
                send_records(call, pb.WatchPlacementGroupsResponse, records, revision)
            present = []
        else:
            present = [self._record(group_id)] if group_id else self._records_in(namespace)
        self._watches.add(call, topic, send)
        send(present)

    def hold_lease(self, call: Call, request: pb.HoldLeaseRequest) -> None:
        lease_id = _lease_of(call, request.lease_id)

        def send(records: Sequence[bytes]) -> None:
            send_records(call, pb.HoldLeaseResponse, records, self._state.revision)

        self._leases.hold(call, lease_id)
        self._watches.add(call, ("lease", lease_id), send)
        send([self._state.records[group_id] for group_id in self._leases.groups(lease_id)])

    def end_lease(self, call: Call, request: pb.EndLeaseRequest) -> None:
        cause = "the client that created it was closed"
        end = partial(self._leases.end, _lease_of(call, request.lease_id), cause)
        self._loop.write(call, request, request.request_id, end, lambda _: pb.EndLeaseResponse())

    def pause_placement_group(self, call: Call, request: pb.PausePlacementGroupRequest) -> None:
        self._change(call, request, self._scheduler.pause, pb.PausePlacementGroupResponse)

    def resume_placement_group(self, call: Call, request: pb.ResumePlacementGroupRequest) -> None:
        self._change(call, request, self._scheduler.resume, pb.ResumePlacementGroupResponse)

    def explain_placement_group(self, call: Call, request: pb.ExplainPlacementGroupRequest) -> None:
        group_id, record = self._find(call, request.name_or_id, request.namespace)
        if not self._scheduler.spec(group_id):
            cause = PlacementGroupTableData.FromString(record).removal_cause
            raise FailedPrecondition(f"placement group {group_id} was removed: {cause}")
        explanation = self._scheduler.explain(group_id, clock.now())
        call.finish(pb.ExplainPlacementGroupResponse(explanation=explanation))

    def plan(self, call: Call, request: pb.PlanRequest) -> None:
        self._reads.answer(call, self._plan(call, request))

    def _plan(self, call: Call, request: pb.PlanRequest) -> Sliced[None]:
        _, _, requirements = _parse_spec(request.group, "group.")
        namespace = (caller := call.principal).resolve_namespace(request.namespace)
        planning = self._scheduler.plan(requirements, namespace, caller.name, caller.is_user)
        if supposed := parse_hypothetical(request.hypothetical_nodes):
            with self._scheduler.nodes.supposing(supposed):
                explanation = run_to_end(planning)
        else:
            explanation = yield from planning
        call.finish(pb.PlanResponse(explanation=explanation))

    def _create(self, call: Call, request: pb.CreatePlacementGroupsRequest) -> Sliced[None]:
        namespace = call.principal.resolve_namespace(request.namespace)
        lease_id = call.principal.resolve_lease(limits.check_name(request.lease_id, "lease_id"))
        if not request.groups:
            raise InvalidArgument("groups: needs at least one group")
        parsed = yield from _parse_specs(request.groups)
        # A group's place in the order of creation is taken when this is read.
        specs = (
            GroupSpec(
                id=secrets.token_hex(_ID_BYTES),
                sequence=next(self._state.sequence),
                name=name,
                namespace=namespace,
                lease_id="" if detached else lease_id,
                requirements=requirements,
                owner=call.principal.name,
                by_user=call.principal.is_user,
            )
            for name, detached, requirements in parsed
        )
        batch = None
        if len(parsed) > _LARGE_BATCH:
            batch = yield from self._scheduler.prepare(specs, clock.now())

        def create() -> list[str]:
            if batch:
                new = batch.specs
                self._scheduler.create_batch(batch)
            else:
                self._scheduler.create(new := list(specs))
            self._leases.add(lease_id, [group.id for group in new if group.lease_id])
            ids = [group.id for group in new]
            if request.next_step == request.CREATE_MORE:
                self._agents.unhurried.update(ids)
            return ids

        respond = self._first_answers(wait=request.next_step == request.WAIT)
        self._loop.write(call, request, request.request_id, create, respond)

    def _first_answers(self, wait: bool) -> Callable[[Sequence[str]], bytes | None]:
        """Responds to a creation, once the scheduler has answered each of its groups."""
        hold_until = None if wait else 0.0
        answered: list[str] = []
        """The secrets of the first groups, so that a large batch's are made bit by bit."""

        def respond(ids: Sequence[str]) -> bytes | None:
            nonlocal hold_until
            for index in range(len(answered), len(ids)):
                if not self._scheduler.is_answered(ids[index]):
                    return None
                answered.append(self._identity.group_secret(ids[index]))
            if hold_until is None:
                hold_until = clock.now() + _CONFIRMATION_PATIENCE
            patient = clock.now() < hold_until and not self._loop.busy
            if patient and Phase.PREPARED in map(self._scheduler.phase, reversed(ids)):
                return None
            rest = pb.CreatePlacementGroupsResponse(secrets=answered)
            return pages.respond([self._record(group_id) for group_id in ids], rest)

        return respond

    def _change(
        self,
        call: Call,
        request: pb.PausePlacementGroupRequest | pb.ResumePlacementGroupRequest,
        change: Callable[[str, str], None],
        response_type: Callable[[], Any],
    ) -> None:
        group_id = _check_id(request.placement_group_id, "placement_group_id")
        self._check_access(call, group_id)

        def respond(_: object) -> bytes | None:
            if not self._scheduler.is_answered(group_id):
                return None
            return pages.respond([self._record(group_id)], response_type())

        apply = partial(change, group_id, str(call.principal))
        self._loop.write(call, request, request.request_id, apply, respond)

    def _find(self, call: Call, name_or_id: str, namespace: str) -> tuple[str, bytes]:
        name_or_id = limits.check_name(name_or_id, "name_or_id")
        call.principal.check_group(name_or_id)
        group_id, record = self._state.find(name_or_id, call.principal.resolve_namespace(namespace))
        self._check_access(call, group_id)
        return group_id, record

    def _check_access(self, call: Call, group_id: str) -> None:
        """Refuse a group that is not the caller's to see."""
        call.principal.check_group(group_id)
        if call.principal.namespace is None:
            return
        if group := self._scheduler.spec(group_id):
            call.principal.check_namespace(group.namespace)
        elif record := self._state.record(group_id):
            call.principal.check_namespace(PlacementGroupTableData.FromString(record).namespace)

    def _records_in(self, namespace: str | None) -> list[bytes]:
        records, groups = self._state.records, self._scheduler.specs()
        return [records[group.id] for group in groups if namespace in (None, group.namespace)]


def _parse_specs(specs: Sequence[PlacementGroupSpec]) -> Sliced[list[_Parsed]]:
    limits.check_count(len(specs), limits.GROUPS_PER_REQUEST, "groups", "groups")
    parsed, size, unlike, variety = [], 0, set(), 0
    for index, spec in enumerate(specs):
        if index and not index % _LARGE_BATCH:
            yield
        parsed.append(_parse_spec(spec, f"groups[{index}]."))
        _, _, requirements = parsed[-1]
        size += len(requirements.encoded)
        limits.check_count(size, limits.FILLED_IN_BYTES, "bytes once filled in", "groups")
        if requirements not in unlike:
            unlike.add(requirements)
            check_variety(variety := variety + requirements.variety, "groups")
    return parsed


def _parse_spec(spec: PlacementGroupSpec, prefix: str) -> _Parsed:
    name = limits.check_name(spec.name, f"{prefix}name")
    return name, spec.detached, parse_requirements(spec, prefix)


def _check_id(group_id: str, place: str) -> str:
    if not _ID.fullmatch(group_id):
        raise InvalidArgument(f"{place}: {quote(group_id)} is not the id of a placement group")
    return group_id


def _lease_of(call: Call, lease_id: str) -> str:
    if not lease_id:
        raise InvalidArgument("lease_id: is empty")
    return call.principal.resolve_lease(limits.check_name(lease_id, "lease_id"))
