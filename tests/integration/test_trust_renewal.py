"""Certificates and the daemon's own tokens are replaced while it runs."""

import socket
import ssl
from datetime import UTC, datetime

import pytest
from cryptography import x509

from gcs.server.auth.authority import Authority
from gcs.server.auth.identity import Identity
from gcs.server.auth.principal import Role
from gcs.store import SqliteStore
from gcs.testing import LocalCluster
from gcs_client import Unauthenticated
from gcs_common.transport import local
from gcs_common.transport.trust import DAEMON_NAME, Address, Token, agent_name
from tests.waiting import eventually


def shown(address, name, root):
    """The certificate with which a server proves that it has a name."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=root)
    context.set_alpn_protocols(["h2"])
    with (
        socket.create_connection(Address.parse(address)[:2]) as raw,
        context.wrap_socket(raw, server_hostname=name) as tls,
    ):
        return x509.load_der_x509_certificate(tls.getpeercert(binary_form=True))


def test_daemon_and_agent_outlive_their_first_certificates():
    with LocalCluster(certificate_lifetime=6) as cluster:
        root = Token.parse(cluster.token).root
        cluster.token = (admin := cluster.client()).create_token("nodes", "node")
        cluster.add_node({"CPU": 1})
        (node,) = admin.nodes()
        servers = [(cluster.address, DAEMON_NAME), (node.address, agent_name(node.agent_id))]
        expiry = max(shown(*server, root).not_valid_after_utc for server in servers)
        eventually(lambda: datetime.now(UTC) > expiry)
        assert all(shown(*server, root).not_valid_after_utc > expiry for server in servers)
        with admin.placement_group([{"CPU": 1}]).executor() as pool:
            assert pool.submit(abs, -1).result(60) == 1


def test_a_users_own_files_are_read_again_once_both_are_replaced(tmp_path):
    theirs = Authority.create()
    first, second = (theirs.issue(["localhost"], 3600) for _ in range(2))
    key, chain = tmp_path / "key.pem", tmp_path / "cert.pem"
    key.write_bytes(first.private_key), chain.write_bytes(first.certificate_chain)
    with LocalCluster(tls_key=key, tls_cert=chain) as cluster:

        def is_shown(pair):
            certificate = shown(cluster.address, "localhost", theirs.certificate)
            return certificate == x509.load_pem_x509_certificate(pair.certificate_chain)

        assert is_shown(first)
        key.unlink()
        assert is_shown(first)
        key.write_bytes(second.private_key)
        assert is_shown(first)
        chain.write_bytes(second.certificate_chain)
        assert is_shown(second)
        assert cluster.client().nodes() == []


def test_revoking_the_daemons_own_token_puts_a_new_one_in_its_file(gcs_cluster, client):
    client.revoke_token(client.list_tokens()[0].name)
    eventually(lambda: local.Credentials.read(gcs_cluster.data_dir).token != gcs_cluster.token)
    replacement = local.Credentials.read(gcs_cluster.data_dir).token
    assert len(gcs_cluster.client(token=replacement).list_tokens()) == 1
    with pytest.raises(Unauthenticated):
        gcs_cluster.client()


def test_the_leader_knows_a_token_that_another_daemon_has_just_stored(gcs_cluster, client):
    store = SqliteStore(gcs_cluster.data_dir / "gcs.db")
    standby = Identity(store)
    token = standby.token(standby.tokens.create_own(Role.ADMIN)).reveal()
    store.close()
    assert len(gcs_cluster.client(token=token).list_tokens()) == 2
    assert client.nodes() == []
