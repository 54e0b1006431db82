"""Every method refuses those who may not call it, and a caller touches only what is its own."""

import importlib
import json
import pkgutil
import subprocess
import sys
import threading
from functools import partial

import pytest
from google.protobuf import descriptor_pool
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

import gcs_protos.v1
from gcs.server.auth import access
from gcs.server.auth.principal import Role
from gcs.server.term import SERVICES
from gcs.testing import LocalCluster
from gcs_client import AlreadyExists, InvalidArgument, NotFound, PermissionDenied, Unauthenticated
from gcs_common.transport.methods import path_of
from gcs_common.transport.trust import Token
from gcs_protos.v1 import group_service_pb2 as pb
from gcs_protos.v1 import node_service_pb2 as node_pb
from gcs_protos.v1 import token_service_pb2 as token_pb
from gcs_protos.v1.multiplex_service_pb2 import MultiplexRequest
from gcs_protos.v1.node_pb2 import NodeSpec
from tests.integration.raw import Caller, group_spec, paths_of
from tests.waiting import eventually

CPU = [{"CPU": 1}]
READS = ("Get", "List", "Wait", "Watch", "Explain", "Plan", "Poll")
UNDECODABLE = b"\xff"
DAEMON_PATHS = paths_of(SERVICES)
ALL_PATHS = paths_of(
    service
    for module in pkgutil.iter_modules(gcs_protos.v1.__path__)
    if module.name.endswith("_pb2")
    for service in importlib.import_module(
        f"gcs_protos.v1.{module.name}"
    ).DESCRIPTOR.services_by_name.values()
)
AGENT_PATHS = [path for path in ALL_PATHS if "TaskService" in path]
ASK_PEER = "/gcs.v1.PeerService/AskPeer"


@pytest.fixture(scope="module")
def admin(shared_cluster):
    return shared_cluster.client()


@pytest.fixture
def caller(shared_cluster, admin, request):
    """Makes a token, and a plain gRPC caller that presents it."""
    callers = []

    def make(role, namespace=None):
        name = f"{request.node.name}-{len(callers)}"
        token = admin.create_token(name, role, namespace=namespace)
        callers.append(Caller(shared_cluster.address, token))
        callers[-1].name = name
        return callers[-1]

    yield make
    for made in callers:
        made.close()


def create(caller, name="", **fields):
    request = pb.CreatePlacementGroupsRequest(groups=[group_spec(name)], **fields)
    return caller.call(request).groups[0]


def test_the_table_of_roles_names_exactly_the_methods_that_are_served():
    assert set(access.ROLES) == set(DAEMON_PATHS)
    assert set(ALL_PATHS) <= {*DAEMON_PATHS, *AGENT_PATHS, ASK_PEER, path_of(MultiplexRequest)}


def test_a_method_that_is_missing_from_the_table_is_refused_even_to_an_admin():
    with pytest.raises(PermissionDenied):
        access.authorize(access.Principal("root", Role.ADMIN), "/gcs.v1.NodeService/New")


def test_no_role_but_admin_and_user_can_ask_for_capacity_or_manage_tokens():
    for path, roles in access.ROLES.items():
        method = path.rpartition("/")[2]
        if "Token" in method:
            assert roles == {Role.ADMIN}
        if Role.READ_ONLY in roles:
            assert method.startswith(READS), path
        if Role.NODE in roles:
            assert "PlacementGroup" not in path


def test_every_method_of_the_daemon_but_health_needs_a_good_token(shared_cluster, admin, caller):
    revoked = caller("admin")
    admin.revoke_token(revoked.name)
    # What the daemon says that it serves, so that a service outside the router is covered too.
    with Caller(shared_cluster.address, shared_cluster.token) as good:
        database = ProtoReflectionDescriptorDatabase(good)
        pool = descriptor_pool.DescriptorPool(database)
        served = paths_of(map(pool.FindServiceByName, database.get_services()))
        assert set(served) > set(DAEMON_PATHS)
        reflection = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
        for path in (*(path for path in served if "grpc.health" not in path), reflection):
            for secret in (None, "", "wrong", "group:", "group:a:b", revoked.secret):
                assert good.status(path, b"", secret) == "UNAUTHENTICATED", (path, secret)
        assert good.status("/grpc.health.v1.Health/Check", b"", None) == "OK"


@pytest.mark.parametrize("role", Role)
def test_every_method_admits_exactly_the_roles_in_the_table(admin, caller, role):
    if role is Role.GROUP:
        plain = caller("admin")
        plain.secret = admin.placement_group(CPU)._view.secret
    else:
        plain = caller(role.name)
    # A request is decoded only once its caller is admitted, so this changes nothing.
    multiplexed = plain.multiplex([(path, UNDECODABLE) for path in DAEMON_PATHS])
    for path, code in zip(DAEMON_PATHS, multiplexed, strict=True):
        expected = "INVALID_ARGUMENT" if role in access.ROLES[path] else "PERMISSION_DENIED"
        assert (plain.status(path, UNDECODABLE, plain.secret), code) == (expected, expected), path


def test_every_method_of_an_agent_needs_the_secret_of_a_group_that_it_holds(gcs_cluster, client):
    gcs_cluster.add_node({"CPU": 1})
    held, elsewhere = client.placement_group(CPU), client.placement_group([{"TPU": 1}])
    assert held.wait()
    (endpoint,) = held.table().endpoints
    admins = Token.parse(gcs_cluster.token).secret
    assert AGENT_PATHS
    with Caller(endpoint.address, gcs_cluster.token, endpoint.agent_id) as agent:
        for path in (*AGENT_PATHS, path_of(MultiplexRequest)):
            for secret in (None, "", "wrong", admins, elsewhere._view.secret):
                assert agent.status(path, b"", secret) == "UNAUTHENTICATED", (path, secret)
            assert agent.status(path, UNDECODABLE, held._view.secret) == "INVALID_ARGUMENT", path


def test_a_peers_secret_asks_one_agent_one_question_and_nothing_else_may(gcs_cluster, client):
    gcs_cluster.add_node({"CPU": 1})
    held = client.placement_group(CPU)
    assert held.wait()
    (endpoint,) = held.table().endpoints
    with Caller(gcs_cluster.address, gcs_cluster.token) as daemon:
        own, others = (
            daemon.call(node_pb.EnrollAgentRequest(agent_id=agent_id)).peer_secret
            for agent_id in (endpoint.agent_id, "")
        )
        assert daemon.status(DAEMON_PATHS[0], b"", own) == "UNAUTHENTICATED"
    with Caller(endpoint.address, gcs_cluster.token, endpoint.agent_id) as agent:
        assert agent.status(ASK_PEER, b"", own) == "OK"
        assert agent.status(ASK_PEER, b"", held._view.secret) == "PERMISSION_DENIED"
        for secret in (None, "", "wrong", others):
            assert agent.status(ASK_PEER, b"", secret) == "UNAUTHENTICATED"
        for path in AGENT_PATHS:
            assert agent.status(path, b"", own) == "PERMISSION_DENIED", path


def test_a_user_cannot_see_or_touch_another_namespace(caller):
    mine, theirs = caller("user", "a"), caller("user", "b")
    own, live, removed = create(mine), create(theirs, "secret-project"), create(theirs)
    assert (own.namespace, live.namespace) == ("a", "b")
    theirs.call(pb.RemovePlacementGroupsRequest(placement_group_ids=[removed.placement_group_id]))
    refused = [
        pb.CreatePlacementGroupsRequest(namespace="b", groups=[group_spec()]),
        pb.GetPlacementGroupRequest(namespace="b", name_or_id=live.name),
        pb.ListPlacementGroupsRequest(namespace="b"),
        pb.WatchPlacementGroupsRequest(namespace="b"),
        pb.PlanRequest(namespace="b", group=group_spec()),
    ]
    for group_id in (live.placement_group_id, removed.placement_group_id):
        refused += [
            pb.GetPlacementGroupRequest(name_or_id=group_id),
            pb.WaitPlacementGroupRequest(name_or_id=group_id),
            pb.ExplainPlacementGroupRequest(name_or_id=group_id),
            pb.WatchPlacementGroupsRequest(placement_group_id=group_id),
            pb.PausePlacementGroupRequest(placement_group_id=group_id),
            pb.ResumePlacementGroupRequest(placement_group_id=group_id),
            pb.RemovePlacementGroupsRequest(placement_group_ids=[own.placement_group_id, group_id]),
        ]
    for request in refused:
        with pytest.raises(PermissionDenied, match="namespace 'a' alone"):
            mine.call(request)
    assert list(mine.call(pb.ListPlacementGroupsRequest(all_namespaces=True)).groups) == [own]
    watch = mine.stream(pb.WatchPlacementGroupsRequest(all_namespaces=True))
    assert list(next(watch).groups) == [own]
    create(theirs)
    later = create(mine)
    assert list(next(watch).groups) == [later]
    explained = mine.call(pb.ExplainPlacementGroupRequest(name_or_id=later.placement_group_id))
    assert list(explained.explanation.ahead) == [own.placement_group_id]


def test_a_users_client_needs_only_its_token_and_sees_only_its_demand(shared_cluster, admin):
    admin.placement_group(CPU)
    user = shared_cluster.client(token=admin.create_token("carol", "user", namespace="c"))
    group = user.placement_group(CPU, name="job")
    assert user.get_placement_group("job").table().namespace == "c"
    assert [r.placement_group_id for r in user.pending_resource_requests()] == [group.id]
    user.close()
    assert admin.get_placement_group(group.id).table().removal_cause


def test_leases_and_request_ids_of_different_users_never_meet(caller):
    mine, theirs = caller("user", "d"), caller("user", "e")
    own, other = (create(who, lease_id="lease", request_id="1") for who in (mine, theirs))
    assert (own.namespace, other.namespace) == ("d", "e")
    assert list(next(mine.stream(pb.HoldLeaseRequest(lease_id="lease"))).groups) == [own]
    with pytest.raises(InvalidArgument):
        mine.call(pb.EndLeaseRequest(lease_id=other.lease_id))
    mine.call(pb.EndLeaseRequest(lease_id=own.lease_id))
    assert not mine.call(pb.ListPlacementGroupsRequest()).groups
    assert list(theirs.call(pb.ListPlacementGroupsRequest()).groups) == [other]


def test_a_page_of_one_namespace_is_not_served_to_another(caller):
    mine, theirs = caller("user", "f"), caller("user", "g")
    create(theirs), create(theirs)
    page = theirs.call(pb.ListPlacementGroupsRequest(page_size=1))
    request = pb.ListPlacementGroupsRequest(page_token=page.next_page_token)
    assert mine.status(path_of(request), request.SerializeToString(), mine.secret) == "ABORTED"


def test_only_those_who_may_run_work_are_told_a_groups_secret(caller):
    group = create(caller("user", "h"))
    request = pb.GetPlacementGroupRequest(name_or_id=group.placement_group_id)
    assert caller("user", "h").call(request).secret == caller("admin").call(request).secret != ""
    for role in ("read-only", "autoscaler"):
        assert caller(role).call(request) == pb.GetPlacementGroupResponse(group=group)


def test_a_node_token_acts_only_for_the_agents_that_it_enrolled(admin, caller):
    mine, theirs = caller("node"), caller("node")
    agent = theirs.call(node_pb.EnrollAgentRequest())
    attach = node_pb.AttachAgentRequest(
        agent_id=agent.agent_id,
        cluster_id=agent.cluster_id,
        nodes=[NodeSpec(node_id="theirs", resources={"disk": 1})],
    )
    stream = theirs.stream(attach)
    assert next(stream).synced
    drain = node_pb.DrainNodeRequest(node_id="theirs")
    for request in (
        attach,
        node_pb.ReportAgentRequest(agent_id=agent.agent_id, retired_node_ids=["theirs"]),
        drain,
        node_pb.UndrainNodeRequest(node_id="theirs"),
        node_pb.CordonNodeRequest(node_id="theirs"),
        node_pb.UncordonNodeRequest(node_id="theirs"),
    ):
        with pytest.raises(PermissionDenied, match="only for agents that it enrolled"):
            mine.call(request)
    assert theirs.call(drain).node.HasField("drain_deadline")
    admin.revoke_token(theirs.name)
    theirs.secret = Token.parse(admin.create_token(theirs.name, "node")).secret
    assert next(theirs.stream(attach)).synced


def test_a_real_node_joins_with_a_node_token(gcs_cluster, client):
    gcs_cluster.token = client.create_token("nodes", "node")
    gcs_cluster.add_node({"CPU": 1})
    assert client.placement_group(CPU).wait()


def test_revoking_a_token_ends_its_streams_and_no_others(admin, caller):
    revoked, kept = caller("user", "i"), caller("user", "i")
    ended, going = (who.stream(pb.WatchPlacementGroupsRequest()) for who in (revoked, kept))
    next(ended), next(going)
    admin.revoke_token(revoked.name)
    with pytest.raises(Unauthenticated, match="revoked"):
        next(ended)
    group = create(kept)
    assert list(next(going).groups) == [group]
    with pytest.raises(NotFound):
        admin.revoke_token(revoked.name)


def test_a_request_that_is_held_back_until_its_token_is_revoked_is_refused(admin, caller):
    late, go = caller("user", "k"), threading.Event()
    request = pb.CreatePlacementGroupsRequest(groups=[group_spec()])
    messages = (request.SerializeToString() for _ in range(1) if go.wait())
    call = late.stream_stream(path_of(request))(messages)
    late.call(pb.ListPlacementGroupsRequest())
    admin.revoke_token(late.name)
    go.set()
    assert call.code().name == "UNAUTHENTICATED"


def test_a_client_whose_token_is_revoked_is_told_so_and_loses_its_lease():
    with LocalCluster(lease_grace=0.1) as cluster:
        admin = cluster.client()
        group = cluster.client(token=admin.create_token("dave", "user")).placement_group(CPU)
        ready = group.ready()
        admin.revoke_token("dave")
        assert isinstance(ready.exception(60), Unauthenticated)
        eventually(lambda: not admin.list_placement_groups())


def test_a_token_can_revoke_itself(shared_cluster, admin):
    client = shared_cluster.client(token=admin.create_token("once", "admin"))
    client.revoke_token("once")
    with pytest.raises(Unauthenticated):
        client.nodes()


def test_a_retry_gets_the_same_token_even_after_a_restart_and_no_file_holds_it(gcs_cluster, client):
    request = token_pb.CreateTokenRequest(request_id="1", name="erin", role="READ_ONLY")
    with Caller(gcs_cluster.address, gcs_cluster.token) as plain:
        first = plain.call(request)
    client.create_token("gone", "node"), client.revoke_token("gone")
    gcs_cluster.kill_daemon(), gcs_cluster.start_daemon()
    with Caller(gcs_cluster.address, gcs_cluster.token) as plain:
        assert plain.call(request) == first
        assert gcs_cluster.client(token=first.token).nodes() == []
        assert client.list_tokens()[1:] == [first.info]
        client.revoke_token("erin")
        with pytest.raises(NotFound, match="revoked since"):
            plain.call(request)
    files = [*gcs_cluster.log_dir.glob("*.log"), *gcs_cluster.data_dir.iterdir()]
    written = b"".join(path.read_bytes() for path in files if path.is_file())
    secret = Token.parse(first.token).secret
    assert b"erin" in written
    assert secret.encode() not in written
    assert bytes.fromhex(secret) not in written


def test_a_bad_request_for_a_token_names_the_cause(admin):
    admin.create_token("taken", "node")
    for error, cause, make in (
        (AlreadyExists, "already named", partial(admin.create_token, "taken", "user")),
        (InvalidArgument, "empty or padded", partial(admin.create_token, "", "user")),
        (InvalidArgument, "not printable", partial(admin.create_token, "a\nb", "user")),
        (InvalidArgument, "one of admin, node", partial(admin.create_token, "x", "root")),
        (InvalidArgument, "only a user", partial(admin.create_token, "x", "node", namespace="a")),
    ):
        with pytest.raises(error, match=cause):
            make()


def test_the_command_creates_lists_and_revokes(shared_cluster):
    def gcs(*arguments):
        command = [sys.executable, "-m", "gcs", "token", *arguments]
        return subprocess.check_output(command, env=shared_cluster.env, text=True)

    token = gcs("create", "[bold]grace", "-n", "j")
    assert shared_cluster.client(token=token).placement_group(CPU).table().namespace == "j"
    assert ["[bold]grace", "user", "j"] in [line.split()[:3] for line in gcs("list").splitlines()]
    gcs("revoke", "[bold]grace")
    assert "[bold]grace" not in [info["name"] for info in json.loads(gcs("list", "--json"))]


@pytest.mark.parametrize("log_format", ["json", "console"])
def test_each_change_is_logged_once_with_who_made_it(log_format):
    with LocalCluster(log_format=log_format) as cluster:
        admin = cluster.client()
        name = 'heidi" by=root'
        with Caller(cluster.address, admin.create_token(name, "user", namespace="nlp")) as user:
            request = pb.CreatePlacementGroupsRequest(request_id="1", groups=[group_spec()] * 2)
            request.namespace = "default"
            user.call(request)
            ids = [group.placement_group_id for group in user.call(request).groups]
            with pytest.raises(NotFound):
                user.call(pb.PausePlacementGroupRequest(placement_group_id="0" * 24))
            user.call(pb.RemovePlacementGroupsRequest(placement_group_ids=ids))
        lines = (cluster.log_dir / "daemon.log").read_text().splitlines()
        changes = [line for line in lines if "a change was made" in line]
        owner = admin.list_tokens()[0].name
    expected = [
        {"method": "CreateToken", "by": owner, "name": name},
        {
            "method": "CreatePlacementGroups",
            "by": name,
            "namespace": "nlp",
            "created": ",".join(ids),
        },
        {"method": "RemovePlacementGroups", "by": name, "placement_group_ids": ",".join(ids)},
    ]
    for line, facts in zip(changes, expected, strict=True):
        if log_format == "json":
            assert json.loads(line).items() >= facts.items()
        else:
            assert all(f"{key}={value!r}" in line for key, value in facts.items())
