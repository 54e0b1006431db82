"""The one way in which benchmarks and tests start Ray: on loopback, calling nothing outside."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

_START_TIMEOUT = 120


@contextmanager
def ray_environment(**settings: str) -> Iterator[Path]:
    """Set the variables under which Ray may be imported and started; yields its scratch folder."""
    # Not under pytest's folder: the paths of Ray's sockets must stay short.
    with tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True) as home:
        # Without this file, a head node asks the clouds' metadata addresses where it is.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        variables = {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            # `cluster_utils.Cluster` turns tokens on again, as they are by default.
            "RAY_AUTH_MODE": "disabled",
        }
        try:
            with mock.patch.dict(os.environ, variables | settings):
                yield Path(home)
        finally:
            _end_stragglers(home)


def _end_stragglers(home: str) -> None:
    """A killed node orphans its helpers. Each of them has the scratch folder in its arguments."""
    stragglers = [
        process
        for process in psutil.process_iter(["cmdline"])
        if any(f"{home}/" in word for word in process.info["cmdline"] or ())
    ]
    _kill(stragglers)


def _kill(processes: list[psutil.Process]) -> None:
    """Kill processes and all that they have started."""
    doomed = list(processes)
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            doomed += process.children(recursive=True)
    for process in doomed:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def add_ray_node(
    cluster: Any,
    resources: Mapping[str, float],
    labels: Mapping[str, str] | None = None,
    dashboard_port: int | None = None,
) -> Any:
    """Start a node of a `ray.cluster_utils.Cluster`; the first is its head."""
    custom = dict(resources)
    return cluster.add_node(
        num_cpus=custom.pop("CPU", 0),
        num_gpus=custom.pop("GPU", 0),
        memory=custom.pop("memory", None),
        resources=custom,
        labels=dict(labels or {}),
        node_ip_address="127.0.0.1",
        include_dashboard=dashboard_port is not None,
        dashboard_host="127.0.0.1",
        dashboard_port=dashboard_port,
        object_store_memory=1 << 30,
    )


@contextmanager
def ray_cluster(nodes: Sequence[Mapping[str, float]], **settings: str) -> Iterator[Any]:
    """A Ray cluster with a node for each set of resources, and this process as its driver."""
    with ray_environment(**settings), ExitStack() as cleanup:
        import ray
        from ray.cluster_utils import Cluster

        cluster = Cluster(shutdown_at_exit=False)
        cleanup.callback(cluster.shutdown)
        for resources in nodes:
            add_ray_node(cluster, resources)
        cleanup.callback(ray.shutdown)
        ray.init(
            cluster.address,
            _node_ip_address="127.0.0.1",
            logging_level="ERROR",
            log_to_driver=False,
        )
        yield cluster


@contextmanager
def ray_jobs_cluster(resources: Mapping[str, float]) -> Iterator[str]:
    """One Ray node with the dashboard, which serves Ray Jobs; yields the dashboard's address."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with ray_environment(), ExitStack() as cleanup:
        from ray.cluster_utils import Cluster

        cluster = Cluster(shutdown_at_exit=False)
        cleanup.callback(cluster.shutdown)
        add_ray_node(cluster, resources, dashboard_port=port)
        yield f"http://127.0.0.1:{port}"


def autoscaling_config(
    provider: Mapping[str, Any], node_types: Mapping[str, Any], **overrides: Any
) -> str:
    """A config for Ray's autoscaler. It names every command, since the defaults have `ray stop`."""
    head = {"ray.head.default": {"resources": {}, "max_workers": 0}}
    commands = "initialization setup head_setup worker_setup head_start_ray worker_start_ray"
    config = {
        "cluster_name": "loopback",
        "max_workers": 8,
        "provider": {"disable_launch_config_check": True, **provider},
        "head_node_type": "ray.head.default",
        "available_node_types": {
            name: {"node_config": {}, **fields} for name, fields in {**head, **node_types}.items()
        },
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        **{f"{kind}_commands": [] for kind in commands.split()},
        **overrides,
    }
    return json.dumps(config)


@contextmanager
def ray_process(arguments: Sequence[str], log: Path) -> Iterator[subprocess.Popen[bytes]]:
    """Run a module of Ray's, inside `ray_environment`, and kill it and its children at the end."""
    with log.open("wb") as output:
        process = subprocess.Popen([sys.executable, "-m", *arguments], stdout=output, stderr=output)
    with process:
        try:
            yield process
        finally:
            if process.poll() is None:
                _kill([psutil.Process(process.pid)])


@contextmanager
def autoscaling_ray_cluster(node_types: Mapping[str, Any], **settings: str) -> Iterator[str]:
    """A head node whose autoscaler starts further nodes on this machine; yields its address."""
    head_id = "f" * 51 + "00000"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address = f"127.0.0.1:{port}"
    provider = {
        # Under its own name this provider needs a file of defaults that Ray's wheel lacks.
        "type": "external",
        "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
        "gcs_address": address,
        "head_node_id": head_id,
        "launch_multiple": True,
        "disable_node_updaters": True,
        "use_node_id_as_ip": True,
    }
    with ray_environment(
        RAY_FAKE_CLUSTER="1", RAY_enable_autoscaler_v2="1", AUTOSCALER_UPDATE_INTERVAL_S="1",
        **settings,
    ) as home:  # fmt: skip
        (config := home / "autoscaling.yaml").write_text(autoscaling_config(provider, node_types))
        arguments = [
            *("ray.scripts.scripts", "start", "--head", "--block", "--num-cpus=0"),
            *("--node-ip-address=127.0.0.1", f"--port={port}", "--include-dashboard=false"),
            *("--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"),
            *(f"--object-store-memory={100 << 20}", f"--autoscaling-config={config}"),
        ]
        own = {"RAY_CLOUD_INSTANCE_ID": head_id, "RAY_OVERRIDE_NODE_ID_FOR_TESTING": head_id}
        with ExitStack() as cleanup:
            with mock.patch.dict(os.environ, own, PYTHONUNBUFFERED="1"):
                head = cleanup.enter_context(ray_process(arguments, log := home / "head.log"))
            deadline = time.monotonic() + _START_TIMEOUT
            while "Ray runtime started" not in (written := log.read_text()):
                if head.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"Ray did not start:\n{written}")
                time.sleep(0.1)
            yield address
