"""Asks NVIDIA's management library which devices there are, and whether each is sound."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import Any

import pynvml
from pynvml import NVMLError

from gcs_common.model.errors import FailedPrecondition
from gcs_protos.v1.node_pb2 import GpuStatus

_LOST = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)
_ECC_SINCE_RESET = (pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC)
_XIDS_OF_PROGRAMS = (13, 31, 43, 45, 68, 109)
"""They say nothing about the device, so NVIDIA's Kubernetes plugin ignores them too."""


class Device:
    """A GPU, or a MIG slice of one. One that NVML counts but cannot reach has no `uuid`."""

    def __init__(self, find: Callable[[Any], Any], key: int | str) -> None:
        self.uuid = self.product = ""
        self.error: NVMLError | None = None
        self._events: object = None
        self.partitioned = False
        """Whether it is in MIG mode, in which work can use only its slices."""
        try:
            self._handle = self._board = find(key)
            self.product = pynvml.nvmlDeviceGetName(self._handle)
            self.uuid = pynvml.nvmlDeviceGetUUID(self._handle)
            if isinstance(key, str):
                self._board = pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(self._handle)
            else:
                mode = _if_supported(pynvml.nvmlDeviceGetMigMode, self._handle)
                self.partitioned = bool(mode and mode[0])
        except NVMLError as error:
            self.error = error

    def fault(self) -> str:
        """What is wrong with it now, if anything."""
        if self.error is not None:
            return f"NVML cannot reach it ({self.error})"
        try:
            _if_supported(pynvml.nvmlDeviceGetMemoryInfo, self._board)
            ecc = _if_supported(pynvml.nvmlDeviceGetTotalEccErrors, self._board, *_ECC_SINCE_RESET)
            rows = _if_supported(pynvml.nvmlDeviceGetRemappedRows, self._board)
        except NVMLError as error:
            return f"NVML cannot reach it ({error})"
        if rows and rows[3]:
            return "it failed to remap a bad row of its memory"
        return "its memory has had uncorrected ECC errors" if ecc else ""

    def sample(self) -> GpuStatus:
        """Measure it. From the first call on, each critical Xid shows once, as a fault."""
        status = GpuStatus(uuid=self.uuid, fault=self.fault())
        with suppress(NVMLError):
            if self.error is None:
                status.fault = self._xid() or status.fault
                if memory := _if_supported(pynvml.nvmlDeviceGetMemoryInfo, self._handle):
                    status.memory_used, status.memory_total = memory.used, memory.total
                status.utilization = min(
                    pynvml.nvmlDeviceGetUtilizationRates(self._handle).gpu / 100, 1
                )
        return status

    def _xid(self) -> str:
        if self._events is None:
            self._events = _if_supported(pynvml.nvmlEventSetCreate) or False
            critical = pynvml.nvmlEventTypeXidCriticalError
            if self._events:
                _if_supported(pynvml.nvmlDeviceRegisterEvents, self._board, critical, self._events)
        fault = ""
        with suppress(NVMLError):  # A timeout, once there are no more.
            while self._events:
                if (
                    xid := pynvml.nvmlEventSetWait(self._events, 0).eventData
                ) not in _XIDS_OF_PROGRAMS:
                    fault = fault or f"it reported Xid {xid}"
        return fault


def devices(cleanup: ExitStack) -> Iterator[Device]:
    """The devices that this process is allowed, in NVML's order, usable until `cleanup` ends."""
    try:
        pynvml.nvmlInit()
        cleanup.callback(pynvml.nvmlShutdown)
        count = pynvml.nvmlDeviceGetCount()
    except NVMLError as error:
        raise FailedPrecondition(f"NVML fails: {error}") from None
    for index in range(count):
        device = Device(pynvml.nvmlDeviceGetHandleByIndex, index)
        if device.error is None or device.error.value != pynvml.NVML_ERROR_NO_PERMISSION:
            yield device


def mig_slice(uuid: str) -> Device:
    """A slice, once `devices` has been read."""
    return Device(pynvml.nvmlDeviceGetHandleByUUID, uuid)


def _if_supported(query: Callable[..., Any], *arguments: object) -> Any:
    """Models and drivers lack different queries, so only the loss of the device is an error."""
    try:
        return query(*arguments)
    except NVMLError as error:
        if error.value in _LOST:
            raise
        return None
