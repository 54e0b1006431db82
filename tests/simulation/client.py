"""A client that asks for groups of every kind, and remembers what it was promised."""

import math
from dataclasses import replace
from functools import partial

from google.protobuf import message_factory

from gcs_common.model import limits
from gcs_common.model.errors import FailedPrecondition, NotFound, Unavailable
from gcs_common.transport import retries
from gcs_common.transport.calls import ClientCall, Unary
from gcs_common.transport.methods import path_of
from gcs_protos.v1 import group_service_pb2 as pb
from gcs_protos.v1.group_pb2 import PlacementGroupTableData as Record
from gcs_protos.v1.spec_pb2 import PlacementGroupSpec
from tests.core.world import option
from tests.simulation.network import ADMIN, Line
from tests.simulation.timeline import Process

_BUNDLES = [{"CPU": 1}, {"CPU": 1}, {"CPU": 2}, {"CPU": 3}, {"GPU": 0.6}, {"CPU": 1, "GPU": 1}]
_TOPOLOGIES = [
    {"zone": "STRICT_PACK"},
    {"rack": "STRICT_SPREAD"},
    {"zone": "STRICT_PACK", "rack": "SPREAD"},
    {"zone": "PACK", "rack": "STRICT_PACK"},
]


class Client:
    def __init__(self, simulation):
        self._simulation, self._pick = simulation, simulation.random.choice
        self.process = Process(simulation.timeline)
        self.lease_id = simulation.new_name()
        self.line = Line(simulation, self.process, replace(ADMIN, name=self.lease_id))
        request = pb.HoldLeaseRequest(lease_id=self.lease_id)
        self.line.start(_Lease(request, pb.HoldLeaseResponse, retries.always))

    def create(self, count):
        specs = [self._spec() for _ in range(count)]
        request = pb.CreatePlacementGroupsRequest(
            namespace=self._simulation.namespace(), lease_id=self.lease_id, groups=specs
        )
        self.write(request, self._check_created)

    def remove(self, group_ids):
        self._simulation.doomed.update(group_ids)
        request = pb.RemovePlacementGroupsRequest(placement_group_ids=group_ids)
        self.write(request, partial(self._check_removed, group_ids))

    def write(self, request, check=lambda response: None):
        request.request_id = self._simulation.new_name()
        self.call(request, check)
        if self._simulation.random.random() < 0.1:
            self.process.call_later(self._pick([0, 0.01, 5]), self.call, request, check)

    def call(self, request, check=lambda response: None):
        method = request.DESCRIPTOR.file.pool.FindMethodByName(
            path_of(request)[1:].replace("/", ".")
        )
        response_type = message_factory.GetMessageClass(method.output_type)
        self.line.start(_Request(request, response_type, check, limits.RETRY_SECONDS))

    def _check_created(self, response):
        on_disk = self._simulation.synced_records()
        for group in response.groups:
            assert group.placement_group_id in on_disk, "a creation was not synced"

    def _check_removed(self, group_ids, _):
        on_disk = self._simulation.synced_records()
        for group_id in group_ids:
            assert on_disk[group_id].state == Record.REMOVED, "a removal was not synced"

    def _spec(self):
        pick = self._pick
        policy = {
            "priority": pick([0, 0, 1, 2]),
            "preemptible": pick([False, True]),
            "upgrade": pick([False, True]),
            "fallback_after": pick([0, 0, 8]),
            "repair_timeout": pick([0, 5, 5, 60, math.inf]),
            "grace_period": pick([0, 4, 30]),
            "time_limit": pick([None, None, None, None, 20, 200]),
        }
        return PlacementGroupSpec(
            name=self._simulation.new_name(),
            scheduling_strategy=[self._option() for _ in range(pick([1, 2, 3]))],
            policy=policy,
            detached=pick([False, True]),
        )

    def _option(self):
        pick = self._pick
        one, other = pick(_BUNDLES), pick(_BUNDLES)
        return option(
            pick([[one], [one] * 2, [one] * 2, [one] * 3, [one, other]]),
            pick(["PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD", "STRICT_SPREAD"]),
            on=pick([None, None, None, {"zone": "a"}, {"zone": "!a"}]),
            topology=pick([None, None, pick(_TOPOLOGIES)]),
        )


class _Request(Unary):
    def ended(self, error):
        assert isinstance(error, NotFound | FailedPrecondition | Unavailable | None), error


class _Lease(ClientCall):
    def ended(self, error):
        raise AssertionError(f"a lease's stream ended: {error}")
