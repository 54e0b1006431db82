"""What the connection under a client does with calls that break, or that outstay their time."""

import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import pytest

from gcs import rpc
from gcs.server.auth.authority import Authority
from gcs_client import Api, Unavailable
from gcs_common.model.errors import ConnectionRefused
from gcs_common.transport import calls
from gcs_common.transport.calls import ClientCall
from gcs_common.transport.target import Target
from gcs_common.transport.trust import DAEMON_NAME, Address, Token
from gcs_protos.v1 import group_service_pb2 as pb
from tests.waiting import eventually


class Faulty(ClientCall):
    def __init__(self, request, response_type):
        super().__init__(request, response_type)
        self.heard = Future()

    def received(self, response):
        self.heard.set_result(response)

    def interrupted(self, error):
        raise RuntimeError("a fault in one call")

    ended = interrupted


def test_a_fault_in_one_call_leaves_the_connection_to_the_others(gcs_cluster, client):
    unary = Faulty(pb.ListPlacementGroupsRequest(), pb.ListPlacementGroupsResponse)
    stream = Faulty(pb.WatchPlacementGroupsRequest(), pb.WatchPlacementGroupsResponse)
    for call in (unary, stream):
        client._session._connection.start(call)
        call.heard.result(30)
    gcs_cluster.kill_daemon()
    gcs_cluster.start_daemon()
    assert client.api.list_nodes().result(30) == []


def test_a_daemon_that_is_reached_but_busy_is_not_taken_for_absent():
    authority, free, glances = Authority.create(), threading.Event(), iter(range(2))

    def multiplex(requests, _):
        free.wait(60)
        yield b""
        yield from requests

    methods = {"Multiplex": grpc.stream_stream_rpc_method_handler(multiplex)}
    service = grpc.method_handlers_generic_handler("gcs.v1.MultiplexService", methods)
    server = grpc.server(ThreadPoolExecutor(1), [service])
    key_pairs = [authority.issue([DAEMON_NAME], 3600)]
    address = rpc.listen(server, Address.parse("127.0.0.1:0"), lambda: key_pairs)
    target = Target((address,), Token("any", authority.certificate))
    server.start()
    try:
        with pytest.raises(Unavailable, match="does not answer"):
            Api(target, "", timeout=0.1).open(patience=0)
        api = Api(target, "")
        api.open(patience=0, waiting=lambda: next(glances, None) is None and free.set())
        assert free.is_set()
        api.close()
    finally:
        free.set()
        server.stop(0).wait()
    with pytest.raises(Unavailable, match="cannot use"):
        Api(target, "").open(patience=0)


def test_a_write_is_not_repeated_by_a_process_that_slept_past_its_timeout(
    gcs_cluster, client, monkeypatch
):
    connection = client._session._connection
    request = pb.CreatePlacementGroupsRequest(
        request_id="once",
        groups=[{"scheduling_strategy": [{"bundles": [{"resources": {"CPU": 1}}]}]}],
    )
    write = calls.Unary(request, pb.CreatePlacementGroupsResponse, lambda got: got, 120)
    # As for a call that was sent, and whose process last looked at it while it was in time.
    write.sent, write.may_repeat = True, lambda error: True
    gcs_cluster.kill_daemon()
    eventually(lambda: connection.last_error)
    connection.start(write)
    with monkeypatch.context() as patch:
        patch.setattr(calls, "time", SimpleNamespace(time=lambda: time.time() + 3600))
        gcs_cluster.start_daemon()
        with pytest.raises(Unavailable):
            write.future.result(30)
    assert client.list_placement_groups() == []


def test_a_port_that_refuses_has_an_error_of_its_own(gcs_cluster, client):
    """It is known only by gRPC's wording, which a release of gRPC could change."""
    gcs_cluster.kill_daemon()
    eventually(lambda: isinstance(client.api.outage, ConnectionRefused))
