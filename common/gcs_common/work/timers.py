"""Runs short callbacks after a delay, all on one thread."""

import heapq
import itertools
import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from queue import Empty, SimpleQueue
from typing import TypeAlias

log = logging.getLogger("gcs_client")

_Timer: TypeAlias = tuple[float, int, Callable[[], object]]
_order = itertools.count()


def call_later(seconds: float, callback: Callable[[], object]) -> None:
    """Run a callback that does not block. This takes no lock, so a finalizer may call it."""
    _inbox(os.getpid()).put((time.monotonic() + seconds, next(_order), callback))


@cache
def _inbox(pid: int) -> SimpleQueue[_Timer]:
    inbox: SimpleQueue[_Timer] = SimpleQueue()
    threading.Thread(target=_run, args=[inbox], name="gcs-timers", daemon=True).start()
    return inbox


def _run(inbox: SimpleQueue[_Timer]) -> None:
    due: list[_Timer] = []
    while True:
        with suppress(Empty):
            wait = max(due[0][0] - time.monotonic(), 0) if due else None
            heapq.heappush(due, inbox.get(timeout=wait))
        while due and due[0][0] <= time.monotonic():
            try:
                heapq.heappop(due)[2]()
            except Exception:
                log.exception("a timer failed")
