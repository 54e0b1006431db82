"""The files in deploy/ are accepted, and the commands in them make a cluster."""

import json
import re
import shlex
from contextlib import ExitStack
from pathlib import Path

import pytest
from ruamel.yaml import YAML

import gcs_client
from gcs.autoscaler.config import load
from gcs.autoscaler.providers import Launch
from gcs.autoscaler.providers.kubernetes import KubernetesProvider
from gcs.testing.process import Process
from gcs_common.transport.local import Credentials
from tests.kube_api import api_server, kubectl

DEPLOY = Path(__file__).parents[2] / "deploy"


def systemd():
    def arguments(unit):
        text = (DEPLOY / "systemd" / unit).read_text()
        return shlex.split(re.search("^ExecStart=(.*)", text, re.MULTILINE)[1])[1:]

    settings = (DEPLOY / "systemd" / "server.yaml").read_text()
    return settings, arguments("gcs-server.service"), arguments("gcs-node.service")


def kubernetes():
    manifests = {
        manifest["kind"]: manifest
        for name in ("server.yaml", "nodes.yaml")
        for manifest in YAML(typ="safe").load_all(DEPLOY / "kubernetes" / name)
    }
    server, node = (
        manifests[kind]["spec"]["template"]["spec"]["containers"][0]["args"]
        for kind in ("StatefulSet", "Deployment")
    )
    return manifests["ConfigMap"]["data"]["server.yaml"], server, node


@pytest.mark.parametrize("deployment", [systemd, kubernetes])
def test_its_commands_and_settings_make_a_cluster(deployment, tmp_path):
    settings, server, node = deployment()
    (tmp_path / "server.yaml").write_text(settings)
    server[server.index("/etc/gcs/server.yaml")] = str(tmp_path / "server.yaml")

    with ExitStack() as stack:

        def start(arguments, **env):
            process = Process(arguments, tmp_path / "log", env)
            stack.callback(process.stop)
            return process.ready()

        start([*server, "--listen=127.0.0.1:0", f"--data-dir={tmp_path / 'data'}"])
        found = Credentials.read(tmp_path / "data")
        client = stack.enter_context(gcs_client.connect(found.address, token=found.token))
        token = client.create_token("nodes", "node")
        start([*node, "--gpus=0"], GCS_ADDRESS=found.address, GCS_TOKEN=f"{token}\n")
        assert client.placement_group([{"CPU": 0.1}]).wait()


def test_the_nodes_unit_lets_nccl_lock_memory():
    lines = (DEPLOY / "systemd" / "gcs-node.service").read_text().splitlines()
    assert "LimitMEMLOCK=infinity" in lines[lines.index("[Service]") : lines.index("[Install]")]


def test_an_api_server_accepts_the_manifests_with_no_warning(tmp_path):
    with api_server(tmp_path) as kubeconfig:
        for name in ("server.yaml", "nodes.yaml", "autoscaler.yaml"):
            path = DEPLOY / "kubernetes" / name
            done = kubectl(kubeconfig, "apply", "--validate=strict", "-f", path)
            assert (done.returncode, done.stderr) == (0, "")
        query = "jsonpath={.spec.template.spec['shareProcessNamespace', 'volumes']}"
        shown = kubectl(kubeconfig, "get", "-n", "gcs", "deployment/gcs-node", "-o", query)
        assert shown.stdout == 'true [{"emptyDir":{"medium":"Memory"},"name":"shm"}]'
        launch_as_the_autoscaler(kubeconfig)


def launch_as_the_autoscaler(kubeconfig):
    """Its role is enough, and the namespace's standard admits the pods of its config."""
    config, *_ = YAML(typ="safe").load_all(DEPLOY / "kubernetes/autoscaler.yaml")
    (file := kubeconfig.with_name("autoscaler.yaml")).write_text(config["data"]["autoscaler.yaml"])
    settings, own = json.loads(kubeconfig.read_text()), kubeconfig.with_name("own")
    token = kubectl(kubeconfig, "create", "token", "-n", "gcs", "gcs-autoscaler").stdout.strip()
    settings["users"][0]["user"]["token"] = token
    own.write_text(json.dumps(settings))
    assert "forbidden" in kubectl(own, "get", "-n", "gcs", "secrets").stderr

    config = load(file)
    provider = KubernetesProvider(config.provider.model_copy(update={"kubeconfig": own}), "owner")
    kind = config.node_types["cpu"]
    for _ in range(2):
        provider.launch(Launch("cpu", kind.resources, {}, kind.provider, "gcs:7420", "token"), 1)
    first, second = provider.instances()
    provider.terminate(first.id)
    assert provider.instances() == [second]
