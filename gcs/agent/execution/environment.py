"""The variables and the folder with which work starts."""

import json
import os
import sys
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

from gcs.agent.host.gpus import VISIBLE, Gpu
from gcs_common.model.errors import FailedPrecondition, quote
from gcs_common.model.quantities import CPU, UNIT, Resources
from gcs_protos.v1.node_pb2 import Holding
from gcs_protos.v1.work_pb2 import Setting

_SECRETS = ("GCS_TOKEN", "GCS_NODE_TOKEN", "GCS_STORE")
# An agent may itself have been started by a job.
_OF_THE_AGENT = ("GCS_JOB_ID", "GCS_ARRAY_INDEX", "OLDPWD")
_SYSTEM_FOLDERS = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")
_THREADS = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "RAYON_NUM_THREADS",
)


def thread_count(resources: Resources, processes: int = 1) -> int:
    """The threads that each of some processes may keep busy."""
    return max(dict(resources).get(CPU, 0) // processes // UNIT, 1)


def thread_limits(threads: int) -> dict[str, str]:
    """The variables that size libraries' thread pools."""
    return dict.fromkeys(_THREADS, str(threads))


def inherited(threads: int) -> dict[str, str]:
    """The variables that a submitter may override."""
    env = {**os.environ, "PYTHONUNBUFFERED": "1", **thread_limits(threads)}
    env["PATH"] = _with_own_python(env.get("PATH") or os.defpath)
    return {name: value for name, value in env.items() if name not in _SECRETS + _OF_THE_AGENT}


@cache
def _with_own_python(path: str) -> str:
    """The agent's Python comes before the system's, and after any that its operator has chosen."""
    own, folders = str(Path(sys.executable).parent), path.split(":")
    if own not in folders:
        system = (at for at, folder in enumerate(folders) if folder in _SYSTEM_FOLDERS)
        folders.insert(next(system, len(folders)), own)
    return ":".join(folders)


def identity(
    assignment: Holding, setting: Setting, bundle_index: int, epoch: int
) -> dict[str, str]:
    """The variables from which `gcs_client.context` learns where it runs."""
    return {
        "GCS_GROUP_ID": assignment.placement_group_id,
        "GCS_GROUP_NAME": setting.group_name,
        "GCS_OPTION_INDEX": str(assignment.option_index),
        "GCS_OPTION_NAME": setting.option_name,
        "GCS_OPTION_METADATA": json.dumps(dict(setting.option_metadata), sort_keys=True),
        "GCS_BUNDLE_INDEX": str(bundle_index),
        "GCS_BUNDLE_COUNT": str(assignment.bundle_count),
        "GCS_EPOCH": str(epoch),
        "GCS_NODE_ID": assignment.node_id,
        "GCS_RANK": str(bundle_index),
        "GCS_WORLD_SIZE": str(assignment.bundle_count),
        "GCS_RESTART_COUNT": "0",
    }


def devices(gpus: Sequence[Gpu], own: Iterable[int], visible: Iterable[int]) -> dict[str, str]:
    """The variables that name a process's own GPUs, and hide all but the visible ones."""
    env = {
        "GCS_DEVICES": ",".join(gpus[position].name for position in own),
        VISIBLE: ",".join(gpus[position].name for position in visible),
    }
    if any(gpu.device for gpu in gpus):
        # These numbers are NVML's, and by default CUDA would put the fastest device first.
        env["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    return env


def check_python(setting: Setting) -> None:
    """Refuse a pickled function of another Python, whose bytecode could crash this one."""
    own = "{}.{}".format(*sys.version_info)
    if setting.python_version != own:
        raise FailedPrecondition(
            f"the function comes from Python {quote(setting.python_version)}, but the node has "
            f"{own!r}; use the same version, or run a command"
        )
