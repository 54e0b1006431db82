"""Who gets to see the dashboard, and what it costs a daemon that nobody looks at."""

import os
import signal
import socket
import time

import psutil
import pytest

from gcs.dashboard.passes import CODE_SECONDS, SESSION_SECONDS, Passes
from gcs.testing import LocalCluster
from gcs_common.model.errors import FailedPrecondition, Unauthenticated
from tests.dashboard.browser import link_to
from tests.dashboard.visitor import Visitor, fetch
from tests.waiting import eventually


def names(data):
    return [group["name"] for group in data["groups"]]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_only_a_session_reads_and_only_from_the_page_itself(gcs_cluster):
    visitor = Visitor(link_to(gcs_cluster))
    assert visitor.redeem().status == 401
    unused = link_to(gcs_cluster).partition("code=")[2]
    for secret in (None, "", "../url", "é", unused, gcs_cluster.token):
        assert fetch(f"{visitor.site}/api/overview", secret).status == 401
    assert fetch(f"{visitor.site}/api/session", visitor.session, "POST").status == 401

    visitor.see("overview")
    assert visitor.ask("overview", Host="localhost:9", Origin="http://localhost:9").status == 200
    for headers in (
        {"Host": "example.test"},
        {"Host": "127.0.0.1.example.test"},
        {"Origin": "http://127.0.0.1:9"},
        {"Origin": "null"},
    ):
        assert visitor.ask("overview", **headers).status == 403
    assert fetch(f"{visitor.site}/..%2Fsite.py").status == 404
    assert "default-src 'none'" in fetch(visitor.site).headers["Content-Security-Policy"]

    authority = gcs_cluster.token.partition(".")[2]
    with pytest.raises(Unauthenticated):
        gcs_cluster.client(token=f"{visitor.session}.{authority}")


def test_codes_and_sessions_expire(tmp_path):
    passes = Passes(tmp_path / "passes")
    passes.open("http://127.0.0.1:1")
    session = passes.redeem(passes.link().partition("code=")[2])
    code = passes.link().partition("code=")[2]

    def age(seconds):
        for file in passes.folder.iterdir():
            os.utime(file, (0, time.time() - seconds))

    age(CODE_SECONDS)
    assert passes.redeem(code) is None
    assert passes.admits(session)
    age(SESSION_SECONDS)
    assert not passes.admits(session)


def test_its_process_starts_for_a_visitor_and_ends_with_the_daemon(gcs_cluster):
    daemon = psutil.Process(gcs_cluster.daemon_pid)
    assert daemon.children() == []
    visitor = Visitor(link_to(gcs_cluster))
    (first,) = daemon.children()
    first.kill()
    eventually(lambda: not first.is_running())
    visitor.see("overview")
    assert visitor.redeem().status == 401

    (second,) = daemon.children()
    unused = link_to(gcs_cluster).partition("code=")[2]
    gcs_cluster.kill_daemon()
    eventually(lambda: has_ended(second))
    gcs_cluster.start_daemon()
    site = link_to(gcs_cluster).partition("/#")[0]
    assert fetch(f"{site}/api/overview", visitor.session).status == 401
    assert fetch(f"{site}/api/session", unused, "POST").status == 401


def test_a_port_that_is_taken_stops_neither_daemon_nor_dashboard():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        with LocalCluster(dashboard_listen=address) as cluster:
            visitor = Visitor(link_to(cluster))
            assert visitor.site != f"http://{address}"
            assert names(visitor.see("groups")) == []
            assert "the dashboard cannot listen" in (cluster.log_dir / "daemon.log").read_text()


def test_plaintext_is_for_loopback_only():
    with pytest.raises(FailedPrecondition, match="dashboard_listen: must be on loopback"):
        LocalCluster(dashboard_listen="0.0.0.0:0")


def test_up_prints_a_link_and_the_command_prints_more(alone):
    up = alone.start("up", "--listen=127.0.0.1:0", "--no-detect", "--cpus=1")
    up.stdout.readline()
    first = Visitor(up.stdout.readline().removeprefix("dashboard: "))
    second = Visitor(alone("dashboard"))
    assert first.site == second.site
    eventually(lambda: second.see("overview")["nodeCounts"] == {"alive": 1})


def test_another_user_sees_what_their_token_may_until_it_is_revoked(gcs_cluster, alone):
    admin = gcs_cluster.client()
    hidden = admin.placement_group([{"CPU": 1}], name="theirs")
    gcs_cluster.client(namespace="team").placement_group([{"CPU": 1}], name="ours")
    token = admin.create_token("member", "user", namespace="team")
    command = alone.start("dashboard", env=gcs_cluster.env | {"GCS_TOKEN": token})
    visitor = Visitor(command.stdout.readline())
    assert names(visitor.see("groups")) == ["ours"]
    assert visitor.see("autoscalers")["autoscalers"] is None
    assert visitor.ask(f"group?id={hidden.id}").status == 403

    admin.revoke_token("member")
    eventually(lambda: visitor.ask("groups").status == 401)
    assert command.wait() != 0
    assert "token" in command.stderr.read()


def test_the_command_serves_for_a_daemon_that_does_not_and_outlasts_its_restart(tmp_path, alone):
    with LocalCluster(tmp_path / "data", dashboard=False) as cluster:
        command = alone.start("dashboard", env={"GCS_DATA_DIR": str(cluster.data_dir)})
        visitor = Visitor(command.stdout.readline())
        visitor.see("groups")
        cluster.kill_daemon()
        eventually(lambda: visitor.ask("groups").status == 503)
        cluster.start_daemon()
        cluster.client().placement_group([{"CPU": 1}], name="later")
        eventually(lambda: names(visitor.see("groups")) == ["later"])
        command.send_signal(signal.SIGINT)
        assert command.wait() == 0
