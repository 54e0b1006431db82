"""Samples the node's GPUs on a thread, since NVML can hang on one that is failing."""

import asyncio
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

import structlog

from gcs.agent.host.gpus import Gpu
from gcs_protos.v1.node_pb2 import GpuStatus

log = structlog.get_logger()

_INTERVAL = 1.0
_LEAST_PAUSE = 0.05
_MEASURE_SECONDS = 5.0
_ANSWER_SECONDS = 2.0


class GpuWatch:
    """`on_news` is called at once for a change in the faults, and now and then for the rest."""

    def __init__(self, gpus: list[Gpu], on_news: Callable[[], object]) -> None:
        self._gpus, self._on_news = gpus, on_news
        self._devices = [gpu.device for gpu in gpus if gpu.device]
        self._loop = asyncio.get_running_loop()
        self._samples = [GpuStatus()] * len(self._devices)
        self._unreported: dict[int, str] = {}
        """An Xid comes once, so a fault stands until the daemon has heard of it."""
        self._faulty_at: dict[int, float] = {}
        self._next_news = 0.0
        self._askers: SimpleQueue[asyncio.Future[None]] = SimpleQueue()
        self._closed = threading.Event()
        self._take([device.sample() for device in self._devices], [])
        if self._devices:
            threading.Thread(target=self._run, name="gcs-gpus", daemon=True).start()

    def statuses(self) -> list[GpuStatus]:
        """The latest of each device."""
        statuses = [GpuStatus.FromString(sample.SerializeToString()) for sample in self._samples]
        for position, fault in self._unreported.items():
            statuses[position].fault = fault
        return statuses

    def reported(self, statuses: list[GpuStatus]) -> None:
        """Learn that the daemon has stored these."""
        for position, status in enumerate(statuses):
            if self._unreported.get(position) == status.fault:
                del self._unreported[position]
                if status.fault != self._samples[position].fault:
                    self._on_news()

    def look(self) -> asyncio.Future[None] | None:
        """Sample now. The future ends once that is done, or NVML is taking too long."""
        if not self._devices:
            return None
        self._askers.put(done := self._loop.create_future())
        self._loop.call_later(_ANSWER_SECONDS, _answer, done)
        return done

    def has_failed(self, position: int, since: float) -> bool:
        """Whether a device has shown a fault since a moment on the monotonic clock."""
        return self._faulty_at.get(position, since) > since

    def close(self) -> None:
        """Stop sampling."""
        self._closed.set()

    def _run(self) -> None:
        while not self._closed.wait(_LEAST_PAUSE):
            askers = []
            with suppress(Empty):
                askers.append(self._askers.get(timeout=_INTERVAL))
                while True:
                    askers.append(self._askers.get_nowait())
            if not self._closed.is_set():
                samples = [device.sample() for device in self._devices]
                with suppress(RuntimeError):  # The event loop has just ended.
                    self._loop.call_soon_threadsafe(self._take, samples, askers)

    def _take(self, samples: list[GpuStatus], askers: list[asyncio.Future[None]]) -> None:
        now = time.monotonic()
        for position, (old, new) in enumerate(zip(self._samples, samples, strict=True)):
            if new.fault != old.fault:
                self._next_news = now
            if new.fault:
                self._faulty_at[position] = now
            if new.fault not in ("", old.fault):
                log.warning("a GPU is faulty", gpu=position, uuid=new.uuid, cause=new.fault)
                self._unreported.setdefault(position, new.fault)
                # CUDA may now number the others differently.
                self._gpus[:] = [gpu.by_uuid() for gpu in self._gpus]
        self._samples = samples
        if samples and now >= self._next_news:
            self._next_news = now + _MEASURE_SECONDS
            self._on_news()
        for asker in askers:
            _answer(asker)


def _answer(asker: asyncio.Future[None]) -> None:
    if not asker.done():
        asker.set_result(None)
