"""Ray's own autoscaler and tools, unmodified, as clients of the daemon."""

import os
import socket
import ssl
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import grpc
import pytest

from benchmarks.ray_cluster import autoscaling_config, ray_environment, ray_process
from gcs.ray.protocol import HEAD_RESOURCE
from gcs.ray.views import ray_id
from gcs.server.auth.authority import Authority
from gcs.testing import LocalCluster
from gcs.testing.process import Process
from gcs_client import FailedPrecondition
from gcs_protos.ray import autoscaler_pb2 as pb
from tests.waiting import eventually


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


@pytest.fixture
def site():
    address = free_address()
    with LocalCluster(ray_listen=f"http://{address}", ray_patience=4) as cluster:
        client = cluster.client()
        token = client.create_token("ray", "autoscaler")
        with ray_environment(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=token) as home:
            yield SimpleNamespace(cluster=cluster, client=client, address=address, home=home)
        assert "is not served" not in (cluster.log_dir / "daemon.log").read_text()


def ray(*arguments, **variables):
    command = [sys.executable, "-m", "ray.scripts.scripts", *arguments]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def call(site, method, request, token):
    with grpc.insecure_channel(site.address, [("grpc.enable_http_proxy", 0)]) as channel:
        stub = channel.unary_unary(f"/ray.rpc.autoscaler.AutoscalerStateService/{method}")
        metadata = [("authorization", f"Bearer {token}")] if token else []
        return stub(request.SerializeToString(), metadata=metadata, timeout=60)


@contextmanager
def stock_autoscaler(site, node_types):
    """Each machine that it launches offers two CPUs."""
    start = f"exec {sys.executable} -m gcs node --no-detect --cpus=2"
    config = site.home / "autoscaling.yaml"
    config.write_text(
        autoscaling_config(
            {"type": "external", "module": "tests.ray.provider.Provider"},
            node_types,
            worker_start_ray_commands=[start],
            idle_timeout_minutes=0.05,
        )
    )
    head = Process(
        [
            *("node", "--no-detect", f"--resource={HEAD_RESOURCE}=1"),
            *("--instance-id=head", "--node-type=ray.head.default"),
        ],
        site.cluster.log_dir / "nodes.log",
        site.cluster.env,
    )
    variables = {
        "GCS_ADDRESS": site.cluster.address,
        "GCS_TOKEN": site.client.create_token("nodes", "node"),
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        "PYTHONPATH": str(Path(__file__).parents[2]),
    }
    arguments = [
        *("ray.autoscaler.v2.monitor", f"--gcs-address={site.address}", "--logging-filename="),
        *(f"--autoscaling-config={config}", f"--logs-dir={site.home}"),
    ]
    log = site.home / "monitor.log"
    try:
        with mock.patch.dict(os.environ, variables), ray_process(arguments, log):
            yield
    finally:
        head.stop()
        print(log.read_text())


def test_the_stock_autoscaler_reaches_a_fallback_and_scales_back_to_zero(site):
    node_types = {
        "scarce": {"resources": {"CPU": 8}, "max_workers": 2, "node_config": {"out_of_stock": 1}},
        "small": {"resources": {"CPU": 2}, "max_workers": 4},
    }
    group = site.client.placement_group(
        [{"GPU": 8}],
        fallback_options=[
            {"bundles": [{"CPU": 4}] * 2, "strategy": "STRICT_PACK"},
            {"bundles": [{"CPU": 1}] * 2, "strategy": "STRICT_SPREAD"},
        ],
        fallback_after=3600,
    )
    with stock_autoscaler(site, node_types):
        assert group.ready().result(90).option_index == 2
        launched = [node for node in site.client.nodes() if node.instance_id != "head"]
        assert sorted((node.instance_id, node.node_type) for node in launched) == [
            ("machine-0", "small"),
            ("machine-1", "small"),
        ]
        with group.executor() as pool:
            assert pool.submit(abs, -1).result(60) == 1
        site.client.remove_placement_group(group)
        eventually(lambda: [n.instance_id for n in site.client.nodes() if n.alive] == ["head"])


def test_ray_status_and_drain_node(site):
    busy, idle = (site.cluster.add_node({name: 4}, simulated=True) for name in ("CPU", "GPU"))
    assert site.client.placement_group([{"CPU": 3}]).wait(60)
    site.client.placement_group([{"CPU": 16}] * 2, "STRICT_SPREAD")
    status = ray("status", "-v", f"--address={site.address}").stdout
    assert "3.0/4.0 CPU" in status and "{'CPU': 16.0} * 2 (STRICT_SPREAD): 1+ pending" in status
    assert ray_id(busy.id).hex() in status

    def drain(node, reason, *flags):
        return ray(
            *("drain-node", f"--address={site.address}", f"--node-id={ray_id(node.id).hex()}"),
            *(f"--reason=DRAIN_NODE_REASON_{reason}", "--reason-message=test", *flags),
        )

    assert "holds or is promised a bundle" in drain(busy, "IDLE_TERMINATION").stderr
    assert drain(busy, "PREEMPTION", "--deadline-remaining-seconds=1000").returncode == 0
    drained, other = site.client.nodes()
    assert 900 < drained.drain_deadline - drained.drain_time <= 1000
    assert other.node_id == idle.id and not other.HasField("drain_deadline")


def test_every_call_needs_a_token_with_the_right_role(site):
    reader = site.client.create_token("reader", "read-only")
    user = site.client.create_token("someone", "user")

    def refusal(method, token):
        with pytest.raises(grpc.RpcError) as raised:
            call(site, method, pb.Empty(), token)
        return raised.value.code().name

    assert refusal("GetClusterStatus", None) == "UNAUTHENTICATED"
    assert refusal("GetClusterStatus", "wrong") == "UNAUTHENTICATED"
    assert refusal("GetClusterStatus", user) == "PERMISSION_DENIED"
    assert call(site, "GetClusterStatus", pb.Empty(), reader)
    for method in ("DrainNode", "ReportAutoscalingState", "RequestClusterResourceConstraint"):
        assert refusal(method, reader) == "PERMISSION_DENIED"


def test_the_sdks_request_is_shown_to_the_autoscaler(site):
    program = (
        "from ray.autoscaler.v2 import sdk; import sys\n"
        "sdk.request_cluster_resources(sys.argv[1], [{'resources': {'GPU': 2}}] * 3)\n"
        "demands = sdk.get_cluster_status(sys.argv[1]).resource_demands\n"
        "(asked,) = demands.cluster_constraint_demand\n"
        "print(*[(entry.bundle, entry.count) for entry in asked.bundles_by_count])"
    )
    shown = subprocess.check_output([sys.executable, "-c", program, site.address], text=True)
    assert shown.strip() == "({'GPU': 2.0}, 3)"


def test_a_repair_asks_for_its_missing_bundle_away_from_the_survivors(site):
    kept, lost = site.cluster.add_nodes(2, {"CPU": 4}, simulated=True)
    assert site.client.placement_group([{"CPU": 1}] * 2, "STRICT_SPREAD").wait(60)
    lost.kill()
    encoded = call(site, "GetClusterResourceState", pb.Empty(), site.cluster.token)
    state = pb.GetClusterResourceStateReply.FromString(encoded).cluster_resource_state
    ((request,),) = [gang.requests for gang in state.pending_gang_resource_requests]
    ((term,),) = [selector.label_constraints for selector in request.label_selectors]
    assert (term.operator, term.label_values) == (term.NOT_IN, [kept.id])


def test_beyond_plaintext_on_loopback_the_port_needs_a_certificate(tmp_path):
    with pytest.raises(FailedPrecondition, match="plaintext is for loopback only"):
        LocalCluster(ray_listen="http://0.0.0.0:0")
    with pytest.raises(FailedPrecondition, match="ray_listen: needs tls_cert"):
        LocalCluster(ray_listen="127.0.0.1:0")

    authority = Authority.create()
    files = {name: tmp_path / name for name in ("key", "cert", "root")}
    contents = (
        *authority.issue(["127.0.0.1"], 3600),
        ssl.DER_cert_to_PEM_cert(authority.certificate).encode(),
    )
    for path, content in zip(files.values(), contents, strict=True):
        path.write_bytes(content)
    address = free_address()
    with (
        LocalCluster(ray_listen=address, tls_cert=files["cert"], tls_key=files["key"]) as cluster,
        ray_environment(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=cluster.token),
    ):
        cluster.add_node({"CPU": 4}, simulated=True)
        status = ray(
            *("status", f"--address={address}"),
            RAY_USE_TLS="1",
            RAY_TLS_SERVER_CERT=str(files["cert"]),
            RAY_TLS_SERVER_KEY=str(files["key"]),
            RAY_TLS_CA_CERT=str(files["root"]),
        )
    assert "0.0/4.0 CPU" in status.stdout
