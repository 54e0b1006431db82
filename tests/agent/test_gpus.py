"""Which GPUs a node offers, with NVML's calls replaced by a list of devices."""

import ctypes
import os
import secrets
from contextlib import ExitStack

import pynvml
import pytest

from gcs.agent.execution import environment
from gcs.agent.host import container, gpus
from gcs.agent.host.offer import describe_node
from gcs.agent.settings import NodeSettings
from gcs_common.model.errors import FailedPrecondition
from gcs_common.model.labels import ACCELERATOR_TYPE


@pytest.fixture
def devices(monkeypatch):
    present = [[f"GPU-{secrets.token_hex(8)}", "NVIDIA H100 80GB HBM3"] for _ in range(4)]
    monkeypatch.delenv(gpus.VISIBLE, raising=False)
    monkeypatch.setattr(ctypes, "CDLL", lambda name: None)
    for name, function in {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: len(present),
        "nvmlDeviceGetHandleByIndex": present.__getitem__,
        "nvmlDeviceGetUUID": lambda device: device[0],
        "nvmlDeviceGetName": lambda device: device[1],
    }.items():
        monkeypatch.setattr(pynvml, name, function)
    return present


@pytest.fixture
def claims():
    with ExitStack() as stack:
        yield stack


def names(count, claims):
    return [gpu.name for gpu in gpus.claim(count, True, claims)]


@pytest.mark.parametrize(
    ("product", "label"),
    [
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("Tesla V100-SXM2-16GB", "V100"),
        ("NVIDIA A100-SXM4-40GB", "A100"),
        ("NVIDIA L40S", "L40S"),
        ("NVIDIA GB200", "GB200"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "RTX-PRO-6000"),
        ("NVIDIA GeForce RTX 5090", "GeForce-RTX-5090"),
    ],
)
def test_models_have_rays_names(product, label):
    assert gpus.Gpu("0", product=product).accelerator_type == label


def test_a_node_is_labelled_only_if_its_gpus_are_alike(devices):
    with ExitStack() as claims:
        spec = describe_node(NodeSettings(), claims)[0]
    assert (spec.resources["GPU"], spec.labels[ACCELERATOR_TYPE]) == (4, "H100")
    devices[1][1] = "NVIDIA L4"
    with ExitStack() as claims:
        assert ACCELERATOR_TYPE not in describe_node(NodeSettings(), claims)[0].labels


def test_two_agents_never_offer_the_same_device(devices, claims, monkeypatch):
    with ExitStack() as first:
        assert names(2, first) == ["0", "1"]
        with ExitStack() as greedy, pytest.raises(FailedPrecondition, match="offer 2 of those"):
            names(3, greedy)
        monkeypatch.setenv(gpus.VISIBLE, f"{devices[1][0]},3")
        assert names(None, claims) == ["3"]
    monkeypatch.delenv(gpus.VISIBLE)
    assert names(None, claims) == ["0", "1", "2"]


@pytest.mark.parametrize(
    ("visible", "expected"),
    [("3,1", ["3", "1"]), ("", []), ("-1", []), ("NoDevFiles", []), ("2,7,1", ["2"])],
)
def test_the_agents_own_setting_bounds_what_it_offers(
    devices, claims, monkeypatch, visible, expected
):
    monkeypatch.setenv(gpus.VISIBLE, visible)
    assert names(None, claims) == expected


def test_declared_gpus_stay_within_the_agents_own_setting(claims, monkeypatch):
    monkeypatch.setenv(gpus.VISIBLE, "5")
    with pytest.raises(FailedPrecondition, match="lists 1"):
        gpus.claim(2, False, claims)


def test_detected_numbers_are_passed_on_in_nvmls_order(devices, claims):
    env = environment.devices(gpus.claim(None, True, claims), [2], [2, 0])
    assert (env[gpus.VISIBLE], env["CUDA_DEVICE_ORDER"]) == ("2,0", "PCI_BUS_ID")


@pytest.fixture
def mount_driver(tmp_path, monkeypatch):
    """Puts the driver where GKE does, and where the loader does not look."""

    def mount():
        (tmp_path / "lib64").mkdir()
        (tmp_path / "lib64/libnvidia-ml.so.1").touch()
        monkeypatch.setattr(container, "DRIVER", tmp_path)
        monkeypatch.setattr(ctypes, "CDLL", os.stat)

    return mount


def test_a_mounted_driver_is_found_by_the_agent_and_by_work(
    devices, claims, mount_driver, monkeypatch, tmp_path
):
    mount_driver()
    monkeypatch.setenv("LD_LIBRARY_PATH", "/own")
    container.expose_driver()
    assert len(names(None, claims)) == 4
    assert environment.inherited(1)["LD_LIBRARY_PATH"] == f"/own:{tmp_path}/lib64"


@pytest.mark.parametrize(
    ("visible", "on_gke", "given", "offered"),
    [
        ("all", False, None, 0),
        ("all", False, 2, 2),
        ("all", True, None, 4),
        ("0,1", False, None, 4),
    ],
)
def test_a_pod_without_a_limit_offers_none_of_the_hosts_gpus(
    devices, claims, mount_driver, monkeypatch, visible, on_gke, given, offered
):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "10.0.0.1")
    monkeypatch.setenv("NVIDIA_VISIBLE_DEVICES", visible)
    if on_gke:
        mount_driver()
    assert len(names(given, claims)) == offered
