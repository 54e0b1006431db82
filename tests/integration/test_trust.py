"""Tokens, certificates, and how local programs find their daemon."""

import stat

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import gcs_client
from gcs.server.auth.authority import Authority
from gcs.testing import LocalCluster
from gcs_client import InvalidArgument, Unauthenticated, Unavailable
from gcs_common.transport.trust import Token
from gcs_protos.v1 import group_service_pb2 as pb


def test_a_wrong_or_damaged_token_is_refused(shared_cluster):
    address, token = shared_cluster.address, shared_cluster.token
    with pytest.raises(Unauthenticated, match="not valid for this cluster"):
        gcs_client.connect(address, token=f"x{token}")
    with pytest.raises(InvalidArgument, match="cut short or damaged"):
        gcs_client.connect(address, token=token[:-20])
    gcs_client.connect(f" {address} ", token=f"{token}\r\n").close()


def test_a_token_is_not_sent_to_a_server_of_another_cluster(shared_cluster, gcs_cluster):
    with pytest.raises(Unauthenticated, match="could not prove"):
        gcs_client.connect(shared_cluster.address, token=gcs_cluster.token)


def test_a_groups_secret_is_good_for_that_group_alone(shared_cluster, stubs):
    client, plain = shared_cluster.client(), stubs(shared_cluster)
    mine, other = client.placement_groups([{"bundles": [{"CPU": 1}]}] * 2)
    secret = mine._view.secret

    def status(method, request, secret=secret):
        try:
            response = method(request, metadata=[("authorization", f"Bearer {secret}")])
            next(response) if isinstance(response, grpc.Call) else None
        except grpc.RpcError as error:
            return error.code().name
        return "OK"

    watch, watching = plain.groups.WatchPlacementGroups, pb.WatchPlacementGroupsRequest
    assert status(watch, watching(placement_group_id=mine.id)) == "OK"
    for method, request in (
        (watch, watching(placement_group_id=other.id)),
        (watch, watching()),
        (plain.groups.GetPlacementGroup, pb.GetPlacementGroupRequest(name_or_id=other.id)),
        (plain.groups.ListPlacementGroups, pb.ListPlacementGroupsRequest()),
        (
            plain.groups.RemovePlacementGroups,
            pb.RemovePlacementGroupsRequest(placement_group_ids=[mine.id]),
        ),
    ):
        assert status(method, request) == "PERMISSION_DENIED"
    borrowed = secret.replace(mine.id, other.id)
    assert status(watch, watching(placement_group_id=other.id), borrowed) == "UNAUTHENTICATED"


def test_secrets_are_in_no_log_or_database_and_files_are_private(gcs_cluster, client):
    gcs_cluster.add_node({"CPU": 1})
    group = client.placement_group([{"CPU": 1}])
    assert group.wait()
    files = [*gcs_cluster.log_dir.glob("*.log"), *gcs_cluster.data_dir.glob("gcs.db*")]
    written = b"".join(path.read_bytes() for path in files)
    assert group.id.encode() in written
    for secret in (Token.parse(gcs_cluster.token).secret, group._view.secret):
        assert secret.encode() not in written
    for name in ("credentials.json", "gcs.db", "gcs.db-wal"):
        assert stat.S_IMODE((gcs_cluster.data_dir / name).stat().st_mode) == 0o600


def test_local_programs_find_the_first_running_daemon_by_themselves(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("XDG_STATE_HOME", "GCS_ADDRESS", "GCS_TOKEN", "GCS_DATA_DIR"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(Unavailable, match="gcs up"):
        gcs_client.connect()
    with LocalCluster(local=True) as first, LocalCluster(local=True) as second:
        node = first.add_node({"CPU": 1}, simulated=True)
        with gcs_client.connect() as client:
            assert [found.node_id for found in client.nodes()] == [node.id]
        monkeypatch.setenv("GCS_DATA_DIR", str(second.data_dir))
        with gcs_client.connect() as client:
            assert client.nodes() == []


def test_losing_the_credentials_file_issues_a_new_admin_token(gcs_cluster):
    gcs_cluster.kill_daemon()
    (gcs_cluster.data_dir / "credentials.json").unlink()
    with LocalCluster(gcs_cluster.data_dir) as again:
        assert again.client().nodes() == []
        assert again.token != gcs_cluster.token
        # The old one may be that of another daemon on the same store.
        assert len(again.client(token=gcs_cluster.token).list_tokens()) == 2


def test_a_users_own_certificate_is_served_beside_the_pinned_one(tmp_path):
    theirs = Authority.create()
    key, certificate = tmp_path / "key.pem", tmp_path / "cert.pem"
    for path, content in zip((key, certificate), theirs.issue(["localhost"], 3600), strict=True):
        path.write_bytes(content)
    with LocalCluster(tls_key=key, tls_cert=certificate) as cluster:
        assert cluster.client().nodes() == []
        trust = grpc.ssl_channel_credentials(Token("", theirs.certificate).root_pem)
        named = [("grpc.ssl_target_name_override", "localhost")]
        with grpc.secure_channel(cluster.address, trust, named) as channel:
            response = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert response.status == response.SERVING


def test_plaintext_is_an_explicit_choice_for_loopback_only():
    with LocalCluster(listen="http://127.0.0.1:0") as cluster:
        cluster.add_node({"CPU": 1})
        assert cluster.client().placement_group([{"CPU": 1}]).wait()
        with pytest.raises(Unauthenticated):
            cluster.client(token="wrong")
    with pytest.raises(gcs_client.GcsError, match="plaintext is for loopback only"):
        LocalCluster(listen="http://0.0.0.0:0")
