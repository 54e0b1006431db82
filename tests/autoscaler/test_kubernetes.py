"""The Kubernetes provider, against a real API server, etcd and scheduler."""

import json
import secrets
import socket
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import pytest

from gcs.autoscaler.providers import Instance, Launch, OutOfStock, State, kubernetes
from gcs.autoscaler.providers.kubernetes import KubernetesOptions, KubernetesProvider, PodOptions
from gcs_common.model.errors import FailedPrecondition, GcsError, Unavailable
from tests import programs
from tests.autoscaler.kubelet import Kubelet, Kubernetes
from tests.kube_api import api_server
from tests.waiting import eventually


@pytest.fixture(scope="module")
def kubeconfig(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("kubernetes")) as kubeconfig:
        program = programs.bin_dir("kubernetes-server") / "kube-scheduler"
        flags = [f"--kubeconfig={kubeconfig}", "--secure-port=0", "--leader-elect=false"]
        with subprocess.Popen([program, *flags], stderr=subprocess.DEVNULL) as scheduler:
            yield kubeconfig
            scheduler.kill()


@pytest.fixture
def api(kubeconfig):
    return Kubernetes(kubeconfig)


@pytest.fixture
def options(api, kubeconfig):
    """A provider's section, with a namespace of its own."""
    namespace = f"test-{secrets.token_hex(4)}"
    api("POST", "namespaces", {"metadata": {"name": namespace}})
    return {"image": "gcs:test", "namespace": namespace, "kubeconfig": str(kubeconfig)}


def provider(options, owner="owner", **more):
    # No kubelet has this label, so the pods stay as the API server and the scheduler leave them.
    nowhere = {"spec": {"nodeSelector": {"pool": "none"}}}
    return KubernetesProvider(KubernetesOptions(**{**options, "pod": nowhere, **more}), owner)


def launch(token="secret", **additions):
    resources = {"cpu": 0.5, "GPU": 2.0, "memory": float(1 << 30), "$(HOME)": 1.0}
    return Launch("t", resources, {}, PodOptions(**additions), "127.0.0.1:1", token)


def pods(api, options):
    return api("GET", f"namespaces/{options['namespace']}/pods")["items"]


def test_pods_run_a_fallbacks_work_when_the_primarys_are_unschedulable(api, options, client, start):
    def kind(name):
        pod = {"spec": {"nodeSelector": {"pool": name}}}
        offered = {"resources": {"CPU": 1, "GPU": 2}, "labels": {"type": name}}
        return {name: {**offered, "max": 4, "provider": {"pod": pod}}}

    def on(name):
        return {"bundles": [{"CPU": 1, "GPU": 2}] * 2, "bundle_label_selector": {"type": name}}

    command = [sys.executable, "-P", "-m", "gcs"]
    section = {"type": "kubernetes", "command": command, "unschedulable_timeout": 1, **options}
    config = {"provider": section, "node_types": kind("h100") | kind("a100")}
    with closing(Kubelet(api, "h100", gpus=2)), closing(Kubelet(api, "a100", gpus=4)):
        group = client.placement_group(**on("h100"), fallback_options=[on("a100")], upgrade=True)
        first = start(**config, retry_after=3600)
        assert group.ready().result(120).option_index == 1
        eventually(lambda: "Insufficient nvidia.com/gpu" in str(group.explain()))
        with group.executor() as pool:
            assert pool.submit(pow, 2, 5).result() == 32
        names = {pod["metadata"]["name"] for pod in pods(api, options)}
        assert names == {node.instance_id for node in client.nodes() if node.alive}

        first.kill()
        client.remove_placement_group(group)
        start(**config)
        eventually(lambda: not pods(api, options))
        eventually(lambda: not any(node.alive for node in client.nodes()))


def test_a_pod_holds_its_additions_and_no_token(api, options):
    nodes = provider(options, container={"env": [{"name": "A", "value": "1"}]})
    nodes.launch(launch("old-secret"), 1)
    additions = {"resources": {"limits": {"cpu": None}}}
    nodes.launch(launch("new-secret", container=additions, pod={"metadata": {"name": "x"}}), 1)
    assert "-secret" not in json.dumps(pods(api, options))
    secret = api("GET", f"namespaces/{options['namespace']}/secrets/owner")
    assert secret["data"] == {"token": "bmV3LXNlY3JldA=="}
    specs = [pod["spec"] for pod in pods(api, options)]
    spec = min(specs, key=lambda spec: len(spec["containers"][0]["resources"]["limits"]))
    (container,) = spec["containers"]
    assert container["resources"] == {
        "requests": {"cpu": "500m", "memory": "1073741824", "nvidia.com/gpu": "2"},
        "limits": {"memory": "1073741824", "nvidia.com/gpu": "2"},
    }
    assert [variable["name"] for variable in container["env"]] == ["GCS_TOKEN", "A"]
    assert "--resource=$$(HOME)=1.0" in container["args"]
    assert spec["automountServiceAccountToken"] is False


def test_a_pod_has_shared_memory_an_init_process_and_time_to_drain(api, options):
    provider(options).launch(replace(launch(), resources={"CPU": 1}), 1)
    (spec,) = (pod["spec"] for pod in pods(api, options))
    (container,), (volume,) = spec["containers"], spec["volumes"]
    assert container["volumeMounts"] == [{"name": volume["name"], "mountPath": "/dev/shm"}]
    assert volume["emptyDir"] == {"medium": "Memory"}
    assert spec["shareProcessNamespace"] is True
    assert spec["terminationGracePeriodSeconds"] == 75
    assert "--drain-deadline=60" in container["args"]
    assert {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"} in container["env"]


def test_a_users_own_shared_memory_and_grace_period_stand(api, options):
    mount, volume = {"name": "own", "mountPath": "/dev/shm"}, {"name": "own", "emptyDir": {}}
    own = {"volumes": [volume], "hostPID": True, "terminationGracePeriodSeconds": 600}
    provider(options).launch(launch(container={"volumeMounts": [mount]}, pod={"spec": own}), 1)
    (spec,) = (pod["spec"] for pod in pods(api, options))
    (container,) = spec["containers"]
    assert (container["volumeMounts"], spec["volumes"]) == ([mount], [volume])
    assert "--drain-deadline=585" in container["args"]


def test_a_listing_has_every_page_and_only_the_owners_pods(api, options, monkeypatch):
    monkeypatch.setattr(kubernetes, "_PAGE", 2)
    provider(options).launch(launch(), 5)
    provider(options, "other").launch(launch(), 1)
    nodes = provider(options)
    first, second, *rest = nodes.instances()
    assert len(rest) == 3
    for _ in range(2):
        nodes.terminate(first.id)
    status = {"phase": "Failed", "reason": "Evicted", "message": "low on disk"}
    path = f"namespaces/{options['namespace']}/pods/{second.id}/status"
    api("PATCH", path, {"status": status})
    assert nodes.instances()[0] == Instance(second.id, "t", State.FAILED, "Evicted low on disk")


def test_a_pod_is_out_of_stock_only_after_its_time_and_never_while_gated(options):
    gated = {"spec": {"schedulingGates": [{"name": "queue"}]}}
    provider(options).launch(launch(pod=gated), 1)
    provider(options).launch(launch(), 1)
    hasty = provider(options, unschedulable_timeout=0)
    eventually(lambda: {i.state for i in hasty.instances()} == {State.UP, State.OUT_OF_STOCK})
    assert {instance.state for instance in provider(options).instances()} == {State.UP}


def test_a_quota_is_a_stock_out(api, options):
    path, hard = f"namespaces/{options['namespace']}/resourcequotas", {"pods": "2"}
    api("POST", path, {"metadata": {"name": "q"}, "spec": {"hard": hard}})
    # The quota's controller would do this.
    api("PATCH", f"{path}/q/status", {"status": {"hard": hard, "used": {"pods": "0"}}})
    nodes = provider(options)
    with pytest.raises(OutOfStock, match=r"^exceeded quota: q, requested: pods=1"):
        nodes.launch(launch(), 3)
    assert len(nodes.instances()) == 2


@pytest.mark.parametrize("text", ["a: [", "hello", "- a", ""])
def test_a_damaged_kubeconfig_is_named(tmp_path, text):
    (file := tmp_path / "kubeconfig").write_text(text)
    with pytest.raises(FailedPrecondition, match=f"cannot use {file}"):
        provider({"image": "gcs:test", "kubeconfig": file})


def test_other_refusals_say_why_and_are_no_stock_out(api, options, kubeconfig, tmp_path):
    def refusal(nodes, **additions):
        with pytest.raises(GcsError) as raised:
            nodes.launch(launch(**additions), 1)
        assert not isinstance(raised.value, OutOfStock)
        return str(raised.value)

    typo = {"spec": {"nodeSelecter": {}}}
    assert 'unknown field "spec.nodeSelecter"' in refusal(provider(options), pod=typo)
    assert '404: namespaces "none" not found' in refusal(provider(options, namespace="none"))
    strict = {"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}}
    api("PATCH", f"namespaces/{options['namespace']}", strict)
    assert "403" in refusal(provider(options))

    settings, copy = json.loads(kubeconfig.read_text()), tmp_path / "kubeconfig"
    with pytest.raises(FailedPrecondition, match=f"cannot use {copy}"):
        provider(options, kubeconfig=copy)
    settings["users"][0]["user"]["token"] = "wrong"
    copy.write_text(json.dumps(settings))
    assert "401" in refusal(provider(options, kubeconfig=copy))
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        server = f"https://127.0.0.1:{unanswered.getsockname()[1]}"
        settings["clusters"][0]["cluster"]["server"] = server
        copy.write_text(json.dumps(settings))
        with pytest.raises(Unavailable, match="cannot reach Kubernetes"):
            provider(options, kubeconfig=copy).instances()
