"""What NVIDIA's driver and devices look like from inside a Kubernetes pod."""

import os
from pathlib import Path

DRIVER = Path("/usr/local/nvidia")
"""Where GKE mounts the driver, in pods that were given GPUs. It tells the loader nothing."""


def driver_library(name: str) -> str:
    """How to load one of the driver's libraries."""
    mounted = DRIVER / "lib64" / name
    return str(mounted) if mounted.exists() else name


def expose_driver() -> None:
    """Let the processes that this one starts find a mounted driver, after whatever they had."""
    for variable, folder in (("LD_LIBRARY_PATH", DRIVER / "lib64"), ("PATH", DRIVER / "bin")):
        known = os.environ.get(variable, "")
        if folder.is_dir() and str(folder) not in known.split(":"):
            os.environ[variable] = f"{known}:{folder}" if known else str(folder)


def sees_others_gpus() -> bool:
    """Whether this is a pod that was given no GPU, and whose image asks for all of the host's.

    NVIDIA's device plugin replaces that `all` for a pod with GPUs, and GKE's mounts the driver.
    """
    in_pod = "KUBERNETES_SERVICE_HOST" in os.environ
    wants_all = os.environ.get("NVIDIA_VISIBLE_DEVICES") == "all"
    return in_pod and wants_all and not (DRIVER / "lib64" / "libnvidia-ml.so.1").exists()
