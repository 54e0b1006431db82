"""Whatever a request holds, it gets an answer or a typed refusal, and the daemon goes on."""

import os
import random
import resource
import socket
from collections import Counter

import psutil
import pytest
from google.protobuf import message_factory

from gcs.server.term import SERVICES
from gcs.testing import LocalCluster
from gcs_client import InvalidArgument
from gcs_common.model import errors, limits
from gcs_common.transport.methods import path_of
from gcs_protos.v1 import group_service_pb2 as pb
from gcs_protos.v1.multiplex_service_pb2 import CallFrame, MultiplexRequest
from tests.integration.garbling import Garbler
from tests.integration.raw import Caller, group_spec, paths_of

METHODS = dict(zip(paths_of(SERVICES), (m for s in SERVICES for m in s.methods), strict=True))
MAY_WAIT = ("WaitPlacementGroup", "PollCluster", "ReadRunLog", "WaitJob")
REFUSALS = {
    error.code
    for error in errors.GcsError.__subclasses__()
    if error.code not in (errors.GcsError.code, errors.Unavailable.code, errors.Unimplemented.code)
}
HEADROOM = 1 << 30
SEEDS = range(int(os.environ.get("FUZZ_SEEDS", 2)))
ROUNDS = 60
# Requests that are all refused at the door would prove little, so rounds go on until these pass.
MUST_PASS = ("CreatePlacementGroups", "AttachAgent", "ReportAgent", "DrainNode", "Plan")


@pytest.fixture
def capped():
    """A daemon that dies if it takes much more memory, and must end in the term that it began."""
    with LocalCluster() as cluster:
        cluster.add_nodes(3, {"CPU": 16, "GPU": 8, "memory": 64}, simulated=True)
        cap = psutil.Process(cluster.daemon_pid).memory_info().data + HEADROOM
        resource.prlimit(cluster.daemon_pid, resource.RLIMIT_DATA, (cap, cap))
        yield cluster
        log = (cluster.log_dir / "daemon.log").read_text()
        assert "Traceback" not in log, log[log.index("Traceback") :][:5000]
        assert log.count("loaded the cluster") == 1
        assert cluster.client(timeout=10).nodes()
        # Nothing that it accepted may keep it from starting.
        cluster.kill_daemon(), cluster.start_daemon()


@pytest.fixture
def plain(capped):
    with Caller(capped.address, capped.token) as caller:
        yield caller


@pytest.fixture
def addresses():
    with socket.create_server(("127.0.0.1", 0)) as own:
        yield ["", f"127.0.0.1:{own.getsockname()[1]}", "not an address", "x:99999", "[::"]


@pytest.mark.parametrize("seed", SEEDS)
def test_every_method_answers_or_refuses_garbled_requests(addresses, plain, seed):
    chance = random.Random(seed)
    garbler = Garbler(chance, addresses)
    outgoing, stream = plain.multiplexed()
    sent, unanswered, outcomes = {}, set(), Counter()
    for done in range(10 * ROUNDS):
        if done >= ROUNDS and all(outcomes[name, False] for name in MUST_PASS):
            break
        frames = []
        for path in chance.sample(list(METHODS), len(METHODS)):
            call_id = len(sent) + 1
            payload = garbler.payload(METHODS[path].input_type)
            frames.append(sent.setdefault(call_id, CallFrame(call_id=call_id, method=path)))
            frames[-1].request = payload
            if not path.endswith(MAY_WAIT):
                unanswered.add(call_id)
        outgoing.put(frames)
        while unanswered:
            for reply in next(stream).replies:
                method = METHODS[sent[reply.call_id].method]
                unanswered.discard(reply.call_id)
                outcomes[method.name, bool(reply.code)] += 1
                if reply.code:
                    assert reply.code in REFUSALS, (method.name, reply.details)
                    # gRPC drops a connection whose trailers are much longer than this.
                    assert 0 < len(reply.details.encode()) < 2500, (method.name, reply.details[:99])
                    assert reply.details.isprintable(), (method.name, reply.details)
                else:
                    response_type = message_factory.GetMessageClass(method.output_type)
                    garbler.learn(response_type.FromString(reply.response))
    stream.cancel()
    assert all(outcomes[method.name, True] for method in METHODS.values())
    for name in MUST_PASS:
        assert outcomes[name, False], name


def test_every_method_refuses_a_request_that_is_too_large(plain):
    too_large = bytes(limits.REQUEST_BYTES + 1)
    assert plain.multiplex([(next(iter(METHODS)), too_large)]) == ["INVALID_ARGUMENT"]
    for path in METHODS:
        assert plain.status(path, too_large, plain.secret) == "INVALID_ARGUMENT", path
    beyond_grpcs_own = bytes(2 * limits.REQUEST_BYTES)
    assert plain.status(path, beyond_grpcs_own, plain.secret) == "RESOURCE_EXHAUSTED"


def test_every_method_refuses_a_request_full_of_empty_parts(plain):
    for path, method in METHODS.items():
        for field in method.input_type.fields:
            if field.is_repeated and field.number < 16 and not field.is_packed:
                empty = bytes([field.number << 3 | 2, 0])
                payload = empty * (limits.REQUEST_BYTES // 2)
                assert plain.status(path, payload, plain.secret) == "INVALID_ARGUMENT", field.name


def test_a_small_request_cannot_grow_large_by_inheritance(plain):
    def heavy(bundles, priority):
        resources = {f"{index:0200}": 1 for index in range(limits.RESOURCES_PER_BUNDLE)}
        spec = group_spec(bundles=[{"resources": resources}] * bundles)
        spec.policy.priority = priority
        spec.scheduling_strategy.extend([type(spec.scheduling_strategy[0])()] * 127)
        return spec

    for groups in ([heavy(700, 0)], [heavy(10, priority) for priority in range(100)]):
        with pytest.raises(InvalidArgument, match="bytes once filled in"):
            plain.call(pb.CreatePlacementGroupsRequest(groups=groups))
    many = pb.CreatePlacementGroupsRequest(groups=[group_spec()] * (limits.GROUPS_PER_REQUEST + 1))
    with pytest.raises(InvalidArgument, match="100,001 groups"):
        plain.call(many)


def test_a_multiplexed_stream_that_is_garbled_is_refused(plain):
    assert plain.status(path_of(MultiplexRequest), b"\xff", plain.secret) == "INVALID_ARGUMENT"
    assert plain.multiplex([("/gcs.v1.Nothing/" + "x" * 10_000, b"")]) == ["UNIMPLEMENTED"]
    full = b"\x0a\x00" * (limits.REQUEST_BYTES // 2)
    assert plain.status(path_of(MultiplexRequest), full, plain.secret) == "INVALID_ARGUMENT"
