"""Runs callbacks on a background thread, at once or after a delay."""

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


def call_later(seconds: float, callback: Callable[[], object], thread: str = "gcs-timers") -> None:
    """Run a callback on the thread of this name. It takes no lock, so a finalizer may call it.

    A callback that may block needs a thread of its own kind, or it would delay the timers.
    """
    _inbox(os.getpid(), thread).put((time.monotonic() + seconds, next(_order), callback))


@cache
def _inbox(pid: int, name: str) -> SimpleQueue[_Timer]:
    inbox: SimpleQueue[_Timer] = SimpleQueue()
    threading.Thread(target=_run, args=[inbox], name=name, daemon=True).start()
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
            except BaseException:  # Even sys.exit() must leave this thread to later callbacks.
                log.exception("a callback raised")
