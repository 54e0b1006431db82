"""Finds the GPUs that an agent may offer, and keeps other agents on the host off them."""

import ctypes
import itertools
import os
import re
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import structlog

from gcs.agent.host import container, machine
from gcs_common.model.errors import FailedPrecondition

if TYPE_CHECKING:
    from gcs.agent.host.nvml import Device

log = structlog.get_logger()

VISIBLE = "CUDA_VISIBLE_DEVICES"

_CONTROL_DEVICE = Path("/dev/nvidiactl")
_MODEL = re.compile(r"\w+ +(?P<model>(?:[A-Z]+ +)*[A-Z]*\d[A-Z\d]*)")


class Gpu(NamedTuple):
    """A device. One that was declared, and not detected, has only a name."""

    name: str
    """What selects it in `CUDA_VISIBLE_DEVICES`."""
    device: "Device | None" = None

    @property
    def accelerator_type(self) -> str:
        """The model, or for a slice its model and profile: `H100-MIG-1g.10gb`."""
        if self.device is None:
            return ""
        product, _, profile = self.device.product.partition(" MIG ")
        suffix = f" MIG {profile}" if self.name.startswith("MIG-") else ""
        return "-".join(re.findall(r"[\w.-]+", model_of(product) + suffix, re.ASCII))

    def by_uuid(self) -> "Gpu":
        """The same device, under a name that means it however CUDA counts."""
        return self._replace(name=self.device.uuid) if self.device and self.device.uuid else self


def model_of(product: str) -> str:
    """The model as Ray labels it: `H100`, `RTX-PRO-6000`, `GeForce-RTX-4090`."""
    match = _MODEL.match(product)
    model = match["model"] if match and match["model"][1:] else product
    return "-".join(model.removeprefix("NVIDIA ").split())


def claim(count: int | None, detect: bool, claims: ExitStack) -> list[Gpu]:
    """The GPUs to offer: `count` of them, or all that are free. They are held until `claims` ends.

    Faulty ones are chosen last. Where there is no driver to ask, `count` is taken on trust.
    """
    if count == 0 or not detect:
        return _declare(count or 0, _visible() or None)
    if not _has_driver():
        return _declare(count or 0, _visible())
    try:
        found = _detect(claims)
    except FailedPrecondition as error:
        if count:
            raise FailedPrecondition(f"{count} GPUs were asked for, but {error}") from None
        log.warning("offering no GPU", cause=str(error))
        return []
    if found and count is None and container.sees_others_gpus():
        log.warning("offering no GPU, since this pod has no limit of them; --gpus overrides this")
        return []
    sound_first = sorted(found, key=lambda gpu: bool(gpu.device and gpu.device.fault()))
    claimed = list(itertools.islice((gpu for gpu in sound_first if _lock(gpu, claims)), count))
    if len(claimed) < (count or 0):
        others = len(found) - len(claimed)
        raise FailedPrecondition(
            f"{count} GPUs were asked for, but this agent sees {len(found)} that it can use"
            + f", and other agents offer {others} of those" * bool(others)
            + f"; {VISIBLE} is {os.environ.get(VISIBLE)!r}" * (VISIBLE in os.environ)
        )
    return sorted(claimed, key=found.index)


def claim_or_declare(count: int, claims: ExitStack) -> list[Gpu]:
    """Real devices, which can be watched, if there are so many. Otherwise only numbers."""
    with suppress(FailedPrecondition), ExitStack() as attempt:
        claimed = claim(count, True, attempt)
        claims.enter_context(attempt.pop_all())
        return claimed
    return claim(count, False, claims)


def _visible() -> list[str] | None:
    """The agent's own setting. As CUDA reads it, the list ends at the first bad entry."""
    if VISIBLE not in os.environ:
        return None
    names = (name.strip() for name in os.environ[VISIBLE].split(","))
    return list(dict.fromkeys(itertools.takewhile(re.compile(r"\d+$|GPU-|MIG-").match, names)))


def _declare(count: int, visible: list[str] | None) -> list[Gpu]:
    names = [str(index) for index in range(count)] if visible is None else visible
    if len(names) < count:
        raise FailedPrecondition(f"{count} GPUs were asked for, but {VISIBLE} lists {len(names)}")
    return [Gpu(name) for name in names[:count]]


def _has_driver() -> bool:
    try:
        ctypes.CDLL(container.driver_library("libnvidia-ml.so.1"))
    except OSError as error:
        if _CONTROL_DEVICE.exists():
            log.warning("there are GPUs, but no driver to ask about them", cause=str(error))
        return False
    return True


def _detect(cleanup: ExitStack) -> list[Gpu]:
    from gcs.agent.host import nvml  # Slow to import, and useless without the driver's library.

    present = list(nvml.devices(cleanup))
    numbered = {str(index): device for index, device in enumerate(present)}
    found = []
    for name in numbered if (visible := _visible()) is None else visible:
        device = numbered.get(name) or next((d for d in present if d.uuid.startswith(name)), None)
        if name.startswith("MIG-"):
            device = nvml.mig_slice(name)
        if device is None and all(other.uuid for other in present):
            break
        if device is None or device.partitioned:
            log.warning("leaving out a GPU that is lost, or in MIG mode", gpu=name)
        else:
            found.append(Gpu(name, device))
    # CUDA skips lost devices and sorts by speed, but some frameworks take only numbers.
    alike = len({device.product for device in present}) == 1
    if alike and not any(device.partitioned or device.fault() for device in present):
        return found
    return [gpu.by_uuid() for gpu in found]


def _lock(gpu: Gpu, claims: ExitStack) -> bool:
    if not (locked := machine.lock(gpu.by_uuid().name, claims)):
        log.info("leaving out a GPU that another agent offers", gpu=gpu.name)
    return locked
