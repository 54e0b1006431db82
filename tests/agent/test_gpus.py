"""Which GPUs a node offers, through the real pynvml and a stand-in for NVIDIA's library."""

import ctypes
from contextlib import ExitStack

import pytest

from gcs.agent.execution import environment
from gcs.agent.host import container, gpus
from gcs.agent.host.offer import describe_node
from gcs.agent.settings import NodeSettings
from gcs_common.model.errors import FailedPrecondition
from gcs_common.model.labels import ACCELERATOR_TYPE
from gcs_common.model.nodes import parse_node
from tests.agent.fake_nvml import H100, LOST, NO_PERMISSION, UNKNOWN


@pytest.fixture(autouse=True)
def mounted_driver(machine, monkeypatch):
    """It is where GKE puts it, and where the loader does not look."""
    monkeypatch.setattr(container, "DRIVER", machine.driver)
    monkeypatch.setenv("FAKE_NVML", machine.env["FAKE_NVML"])


@pytest.fixture
def claims():
    with ExitStack() as stack:
        yield stack


def names(count, claims):
    return [gpu.name for gpu in gpus.claim(count, True, claims)]


def offer(**resources):
    """How many GPUs a node offers, its model, and what CUDA is told of them."""
    with ExitStack() as claims:
        spec, devices = describe_node(NodeSettings(resources), claims)
        spec.status.gpus.extend(gpu.device.sample() for gpu in devices)
    node = parse_node(spec)
    env = environment.devices(
        devices, [], [i for i in range(len(devices)) if i not in node.withdrawn_gpus]
    )
    return (
        node.resources_total.get("GPU", 0),
        spec.labels.get(ACCELERATOR_TYPE),
        env[gpus.VISIBLE].split(","),
    )


@pytest.mark.parametrize(
    ("product", "label"),
    [
        (H100, "H100"),
        ("Tesla V100-SXM2-16GB", "V100"),
        ("NVIDIA A100-SXM4-40GB", "A100"),
        ("NVIDIA L40S", "L40S"),
        ("NVIDIA GB200", "GB200"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "RTX-PRO-6000"),
        ("NVIDIA GeForce RTX 5090", "GeForce-RTX-5090"),
    ],
)
def test_models_have_rays_names(product, label):
    assert gpus.model_of(product) == label


def test_a_node_is_labelled_only_if_its_gpus_are_alike(machine):
    assert offer() == (8, "H100", list("01234567"))
    machine.set(1, product="NVIDIA L4")
    assert offer() == (8, None, machine.uuids)


def test_with_an_agent_for_each_model_label_and_work_mean_the_same_device(machine, monkeypatch):
    machine.set(0, product="NVIDIA L4")
    monkeypatch.setenv(gpus.VISIBLE, "0")
    assert offer() == (1, "L4", machine.uuids[:1])
    monkeypatch.setenv(gpus.VISIBLE, "1,2")
    assert offer() == (2, "H100", machine.uuids[1:3])


@pytest.mark.parametrize("given", [{}, {"GPU": 7}, {"GPU": 8}])
@pytest.mark.parametrize(
    "sign", [{"error": LOST}, {"error": UNKNOWN}, {"ecc": 1}, {"remap_failed": 1}]
)
def test_one_bad_gpu_of_eight_leaves_the_other_seven(machine, sign, given):
    machine.set(5, **sign)
    assert offer(**given) == (7, "H100", machine.uuids[:5] + machine.uuids[6:])


def test_a_lost_gpu_does_not_end_a_list_of_uuids(machine, monkeypatch):
    machine.set(0, error=LOST)
    monkeypatch.setenv(gpus.VISIBLE, ",".join(machine.uuids[:2]))
    assert offer() == (1, "H100", machine.uuids[1:2])


def test_devices_that_a_cgroup_denies_are_not_counted(machine, monkeypatch):
    machine.set(0, error=NO_PERMISSION)
    machine.set(1, product="NVIDIA L4")
    monkeypatch.setenv(gpus.VISIBLE, "0")
    assert offer() == (1, "L4", machine.uuids[1:2])


def test_a_gpu_in_mig_mode_and_its_slices_are_not_taken_for_whole_ones(machine, monkeypatch):
    machine.set(0, mig=1)
    assert offer() == (7, "H100", machine.uuids[1:])
    uuid = machine.uuids[0].replace("GPU", "MIG")
    machine.set(100, uuid=uuid, product=f"{H100} MIG 1g.10gb")
    monkeypatch.setenv(gpus.VISIBLE, f"0,{uuid}")
    assert offer() == (1, "H100-MIG-1g.10gb", [uuid])


def test_gpus_are_not_taken_on_trust_if_nvml_fails(monkeypatch):
    monkeypatch.delenv("FAKE_NVML")
    assert offer()[0] == 0
    with pytest.raises(FailedPrecondition, match="NVML fails: Driver Not Loaded"):
        offer(GPU=2)


@pytest.mark.parametrize("has_driver", [True, False])
def test_gpus_are_not_taken_on_trust_if_none_is_visible(monkeypatch, has_driver):
    monkeypatch.setenv(gpus.VISIBLE, "")
    monkeypatch.setattr(gpus, "_has_driver", lambda: has_driver)
    with pytest.raises(FailedPrecondition, match=gpus.VISIBLE):
        offer(GPU=2)


def test_two_agents_never_offer_the_same_device(machine, claims, monkeypatch):
    with ExitStack() as first:
        assert names(2, first) == ["0", "1"]
        with ExitStack() as greedy, pytest.raises(FailedPrecondition, match="offer 2 of those"):
            names(7, greedy)
        monkeypatch.setenv(gpus.VISIBLE, f"{machine.uuids[1]},3")
        assert names(None, claims) == ["3"]
    monkeypatch.delenv(gpus.VISIBLE)
    assert names(None, claims) == list("0124567")


@pytest.mark.parametrize(
    ("visible", "expected"),
    [("3,1", ["3", "1"]), ("", []), ("-1", []), ("NoDevFiles", []), ("2,8,1", ["2"])],
)
def test_the_agents_own_setting_bounds_what_it_offers(claims, monkeypatch, visible, expected):
    monkeypatch.setenv(gpus.VISIBLE, visible)
    assert names(None, claims) == expected


def test_declared_gpus_stay_within_the_agents_own_setting(claims, monkeypatch):
    monkeypatch.setenv(gpus.VISIBLE, "5")
    with pytest.raises(FailedPrecondition, match="lists 1"):
        gpus.claim(2, False, claims)


def test_detected_numbers_are_passed_on_in_nvmls_order(claims, monkeypatch):
    monkeypatch.setenv(gpus.VISIBLE, "4,5,6")
    env = environment.devices(gpus.claim(None, True, claims), [2], [2, 0])
    assert (env[gpus.VISIBLE], env["CUDA_DEVICE_ORDER"]) == ("6,4", "PCI_BUS_ID")


def test_work_finds_a_mounted_driver(machine, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", "/own")
    container.expose_driver()
    assert environment.inherited(1)["LD_LIBRARY_PATH"] == f"/own:{machine.driver}/lib64"


@pytest.mark.parametrize(
    ("visible", "on_gke", "given", "offered"),
    [
        ("all", False, None, 0),
        ("all", False, 2, 2),
        ("all", True, None, 8),
        ("0,1", False, None, 8),
    ],
)
def test_a_pod_without_a_limit_offers_none_of_the_hosts_gpus(
    machine, claims, monkeypatch, tmp_path, visible, on_gke, given, offered
):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "10.0.0.1")
    monkeypatch.setenv("NVIDIA_VISIBLE_DEVICES", visible)
    if not on_gke:
        ctypes.CDLL(container.driver_library("libnvidia-ml.so.1"))  # Its name alone now finds it.
        monkeypatch.setattr(container, "DRIVER", tmp_path)
    assert len(names(given, claims)) == offered
