"""The metrics, as Prometheus scrapes them."""

import re
import socket
import ssl
from contextlib import closing
from pathlib import Path
from urllib.error import URLError
from urllib.parse import urlsplit

import pytest
from prometheus_client.parser import text_string_to_metric_families

from gcs.agent.link.link import Link, NoWork, enroll
from gcs.testing import LocalCluster
from gcs_common.model.errors import AlreadyExists, FailedPrecondition
from gcs_common.transport.connection import Connection
from gcs_protos.v1.node_pb2 import NodeSpec
from tests.dashboard.visitor import fetch
from tests.waiting import eventually


@pytest.fixture
def cluster():
    with LocalCluster(metrics_listen="127.0.0.1:0") as cluster:
        yield cluster


def url_of(cluster):
    return re.findall(r"https?://\S+/metrics", (cluster.log_dir / "daemon.log").read_text())[0]


def ask(cluster, token):
    tls = ssl.create_default_context(cafile=cluster.data_dir / "ca.pem")
    tls.verify_flags |= ssl.VERIFY_X509_STRICT  # The default from Python 3.13.
    return fetch(url_of(cluster), token, tls=tls)


def families(cluster):
    return list(text_string_to_metric_families(ask(cluster, cluster.token).text))


def scrape(cluster):
    """Each value by its name and its labels' values."""
    samples = (sample for family in families(cluster) for sample in family.samples)
    return {" ".join([s.name, *s.labels.values()]): s.value for s in samples}


def test_metrics_show_withdrawn_gpus_and_idle_reservations(cluster):
    client = cluster.client()
    connection = Connection(client.api.target)
    with closing(Link(connection, enroll(connection).result(), NoWork())) as link:
        gpus = [{"fault": "lost"}, {"utilization": 0}, {"utilization": 0}, {"utilization": 0.5}]
        gpus[3] |= {"memory_used": 3, "memory_total": 8}
        spec = NodeSpec(node_id="a", name="gpu-7", resources={"GPU": 4}, status={"gpus": gpus})
        link.add_nodes([spec]).result()
        assert client.placement_group([{"GPU": 3}]).wait(60)
        values = scrape(cluster)
    expected = {
        "gcs_gpu_withdrawn lost 0 gpu-7": 1,
        "gcs_held_gpus idle": 2,
        "gcs_held_gpus busy": 1,
        "gcs_gpu_utilization_ratio 3 gpu-7": 0.5,
        "gcs_gpu_memory_used_bytes 3 gpu-7": 3,
        "gcs_gpu_memory_bytes 3 gpu-7": 8,
    }
    assert values.items() >= expected.items()


def test_metrics_follow_groups_nodes_and_calls(cluster):
    client = cluster.client()
    cluster.add_node({"GPU": 4, "CPU": 2}, simulated=True)
    assert client.placement_group([{"GPU": 0.25, "CPU": 2}], name="my-secret").wait()
    spare = cluster.add_nodes(2, {"disk": 1}, simulated=True)
    options = [{"bundles": [{"CPU": 9}]}] * 10 + [{"bundles": [{"disk": 1}] * 2}]
    assert client.placement_group([{"CPU": 9}], fallback_options=options).wait()
    client.placement_groups([{"bundles": [{"CPU": 1}]}, {"bundles": [{"CPU": 99}]}])
    client.drain_node(cluster.add_node({"GPU": 2}, simulated=True).id)
    client.cordon_node(cluster.add_node({"disk": 1}, simulated=True).id)
    with pytest.raises(AlreadyExists):
        client.placement_group([{"CPU": 1}], name="my-secret")

    values = scrape(cluster)
    expected = {
        "gcs_groups CREATED": 2,
        "gcs_groups PENDING": 2,
        "gcs_groups PAUSED": 0,
        "gcs_queue_depth new": 2,
        "gcs_infeasible_groups": 1,
        "gcs_placed_groups 8+": 1,
        "gcs_placements_total 0": 1,
        "gcs_placements_total 1": 0,
        "gcs_placements_total 8+": 1,
        "gcs_time_to_placement_seconds_count": 2,
        "gcs_nodes usable": 3,
        "gcs_nodes draining": 1,
        "gcs_nodes cordoned": 1,
        "gcs_resources_capacity GPU": 6,
        "gcs_resources_available GPU": 5.75,
        "gcs_stranded_gpus fragment": 0.75,
        "gcs_stranded_gpus no_cpu_or_memory": 3,
        "gcs_stranded_gpus unusable_node": 2,
        "gcs_rpcs_total OK CreatePlacementGroups": 3,
        "gcs_rpcs_total ALREADY_EXISTS CreatePlacementGroups": 1,
        "gcs_rpc_duration_seconds_count CreatePlacementGroups": 4,
    }
    assert {name: values[name] for name in expected} == expected
    assert values["gcs_commit_duration_seconds_sum"] > 0
    assert values["gcs_longest_wait_seconds"] > 0
    assert not [name for name in values if re.search("my-secret|disk", name)]

    spare[0].kill()
    eventually(lambda: scrape(cluster)["gcs_queue_depth repair"] == 1)
    cluster.add_node({"disk": 1}, simulated=True)
    eventually(lambda: scrape(cluster)["gcs_repairs_total"] == 1)
    assert scrape(cluster)["gcs_placements_total 8+"] == 1


def test_each_team_with_a_quota_has_its_guarantee_use_and_waiting_demand(cluster):
    cluster.add_node({"GPU": 8}, {"ray.io/accelerator-type": "H100"}, simulated=True)
    cluster.client().set_quota("nlp", guarantee={"GPU:H100": 4}, limit={"GPU": 6})
    for team, bundles in (
        ("nlp", [{"GPU": 4}]),
        ("nlp", [{"GPU": 3, "odd": 1}]),
        ("x", [{"GPU": 1}]),
    ):
        cluster.client(namespace=team).placement_group(bundles)
    assert {name: n for name, n in scrape(cluster).items() if n and "gcs_team" in name} == {
        "gcs_team_guarantee nlp GPU": 4,
        "gcs_team_guarantee nlp GPU:H100": 4,
        "gcs_team_limit nlp GPU": 6,
        "gcs_team_held nlp GPU": 4,
        "gcs_team_held nlp GPU:H100": 4,
        "gcs_team_waiting nlp GPU": 3,
    }


def test_the_manual_lists_exactly_the_metrics_that_there_are(cluster):
    manual = (Path(__file__).parents[2] / "docs/reference/dashboard.md").read_text()
    listed = {name.removesuffix("_total") for name in re.findall(r"(?m)^\| `(gcs_\w+)`", manual)}
    assert listed == {f.name for f in families(cluster) if f.name.startswith("gcs_")}


def test_a_scrape_needs_a_token_for_all_namespaces_and_a_server_that_proves_itself(cluster):
    client = cluster.client()
    reader = client.create_token("prometheus", "read-only")
    assert ask(cluster, reader).status == 200
    for role in ("user", "node"):
        assert ask(cluster, client.create_token(role, role)).status == 403
    client.revoke_token("prometheus")
    for token in (None, "wrong", "é", reader):
        answer = ask(cluster, token)
        assert answer.status == 401
        assert "gcs_" not in answer.text
    with pytest.raises(URLError, match="CERTIFICATE_VERIFY_FAILED"):
        fetch(url_of(cluster))


def test_a_malformed_request_leaves_no_token_in_the_log():
    with LocalCluster(metrics_listen="http://127.0.0.1:0") as cluster:
        secret, url = cluster.token.partition(".")[0], urlsplit(url_of(cluster))
        with socket.create_connection((url.hostname, url.port)) as line:
            line.sendall(f"GET /metrics HTTP/1.1\r\nAuthorization Bearer {secret}\r\n\r\n".encode())
            assert b" 400 " in line.recv(100)
        assert ask(cluster, cluster.token).status == 200
        assert secret not in (cluster.log_dir / "daemon.log").read_text()


def test_a_port_that_is_taken_is_named():
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(FailedPrecondition, match="metrics_listen: cannot listen"),
    ):
        LocalCluster(metrics_listen=f"127.0.0.1:{taken.getsockname()[1]}")
