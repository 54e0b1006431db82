"""Builds `nvml.c`, and sets what it tells the real pynvml of a machine's GPUs."""

import secrets
import subprocess
from pathlib import Path

import pytest

from tests.programs import from_debian

H100 = "NVIDIA H100 80GB HBM3"
NO_PERMISSION, LOST, UNKNOWN = 4, 15, 999


class Machine:
    """Eight sound H100s, at first."""

    def __init__(self, driver, folder):
        self.driver, self._folder = driver, folder
        self.env = {"FAKE_NVML": str(folder), "LD_LIBRARY_PATH": str(driver / "lib64")}
        self.uuids = [f"GPU-{secrets.token_hex(8)}" for _ in range(8)]
        for index, uuid in enumerate(self.uuids):
            self.set(
                index, uuid=uuid, product=H100, memory=0, utilization=0, old_or_corrected_ecc=3
            )

    def has(self, index, name):
        return (self._folder / str(index) / name).exists()

    def set(self, index, **answers):
        (folder := self._folder / str(index)).mkdir(parents=True, exist_ok=True)
        for name, answer in answers.items():
            (folder / "new").write_text(str(answer))
            (folder / "new").replace(folder / name)


def build_driver(folder):
    """Make a folder like that in which GKE mounts the driver."""
    name = "libnvidia-ml.so.1"
    (folder / "lib64").mkdir()
    build = [from_debian(["cc", "gcc"], ["gcc", "libc6-dev"]), Path(__file__).with_name("nvml.c")]
    build += ["-shared", "-fPIC", f"-Wl,-soname,{name}", "-o", folder / "lib64" / name]
    subprocess.run(build, check=True)
    return folder


@pytest.fixture(scope="session")
def driver(tmp_path_factory):
    return build_driver(tmp_path_factory.mktemp("nvidia"))


@pytest.fixture
def machine(driver, tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return Machine(driver, tmp_path / "nvml")
