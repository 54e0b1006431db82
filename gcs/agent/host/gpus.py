"""Finds the GPUs that an agent may offer, and keeps other agents on the host off them."""

import ctypes
import itertools
import os
import re
import socket
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import structlog

from gcs.agent.host import container
from gcs_common.model.errors import FailedPrecondition

log = structlog.get_logger()

VISIBLE = "CUDA_VISIBLE_DEVICES"

_CONTROL_DEVICE = Path("/dev/nvidiactl")
_MODEL = re.compile(r"\w+ +(?P<model>(?:[A-Z]+ +)*[A-Z]*\d[A-Z\d]*)")


class Gpu(NamedTuple):
    """A device. One that was declared, and not detected, has only a name."""

    name: str
    """What selects it in `CUDA_VISIBLE_DEVICES`."""
    uuid: str = ""
    product: str = ""

    @property
    def accelerator_type(self) -> str:
        """The model as Ray labels it: `H100`, `RTX-PRO-6000`, `GeForce-RTX-4090`."""
        match = _MODEL.match(self.product)
        model = match["model"] if match and match["model"][1:] else self.product
        return "-".join(re.findall(r"[\w.-]+", model.removeprefix("NVIDIA "), re.ASCII))


def claim(count: int | None, detect: bool, claims: ExitStack) -> list[Gpu]:
    """The GPUs to offer: `count` of them, or all that are free. They are held until `claims` ends.

    Where none is detected, `count` is taken on trust.
    """
    found = _detect() if detect and count != 0 else []
    if found and count is None and container.sees_others_gpus():
        log.warning("offering no GPU, since this pod has no limit of them; --gpus overrides this")
        return []
    if not found:
        return _declare(count or 0)
    claimed = list(itertools.islice((gpu for gpu in found if _lock(gpu, claims)), count))
    if len(claimed) < (count or 0):
        raise FailedPrecondition(
            f"{count} GPUs were asked for, but this agent sees {len(found)}, and other agents "
            f"offer {len(found) - len(claimed)} of those"
        )
    return claimed


def _visible() -> list[str] | None:
    """The agent's own setting. As CUDA reads it, the list ends at the first bad entry."""
    if VISIBLE not in os.environ:
        return None
    names = (name.strip() for name in os.environ[VISIBLE].split(","))
    return list(dict.fromkeys(itertools.takewhile(re.compile(r"\d+$|GPU-|MIG-").match, names)))


def _declare(count: int) -> list[Gpu]:
    names = _visible() or [str(index) for index in range(count)]
    if len(names) < count:
        raise FailedPrecondition(f"{count} GPUs were asked for, but {VISIBLE} lists {len(names)}")
    return [Gpu(name) for name in names[:count]]


def _detect() -> list[Gpu]:
    try:
        # The bindings are slow to import, and useless without the driver's library.
        ctypes.CDLL(container.driver_library("libnvidia-ml.so.1"))
    except OSError as error:
        if _CONTROL_DEVICE.exists():
            log.warning("there are GPUs, but no driver to ask about them", cause=str(error))
        return []
    import pynvml

    try:
        pynvml.nvmlInit()
        try:
            return list(_query())
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        log.warning("could not look for GPUs", cause=str(error))
        return []


def _query() -> Iterator[Gpu]:
    import pynvml

    def describe(name: str, handle: object) -> Gpu:
        return Gpu(name, pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle))

    present = [
        describe(str(index), pynvml.nvmlDeviceGetHandleByIndex(index))
        for index in range(pynvml.nvmlDeviceGetCount())
    ]
    if (visible := _visible()) is None:
        yield from present
    for name in visible or ():
        if name.startswith("MIG-"):
            yield describe(name, pynvml.nvmlDeviceGetHandleByUUID(name))
        elif named := [gpu for gpu in present if gpu.name == name or gpu.uuid.startswith(name)]:
            yield named[0]._replace(name=name)
        else:
            return


def _lock(gpu: Gpu, claims: ExitStack) -> bool:
    # An abstract socket's name is seen by every user, and is freed however its owner dies.
    lock = claims.enter_context(socket.socket(socket.AF_UNIX))
    try:
        lock.bind(f"\0gcs-placement/{gpu.uuid}")
    except OSError:
        log.info("leaving out a GPU that another agent offers", gpu=gpu.name)
        return False
    return True
