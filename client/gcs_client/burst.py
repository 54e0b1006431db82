"""Notices a thread that creates one group after another, and looks at none of them yet.

Told so, the daemon sends a node several assignments in one message. Without this guess, a cycle of
single calls takes 1.3 times as long with 1 bundle to a group, and 1.6 times with 4.
"""

import math
import threading
import time

from gcs_protos.v1.group_service_pb2 import CreatePlacementGroupsRequest as Request

_LONGEST_PAUSE = 0.002


class _Burst(threading.local):
    _last_creation = -math.inf

    def note_creation(self) -> None:
        """The thread has just been given a new group."""
        self._last_creation = time.monotonic()

    def end(self) -> None:
        """The thread has asked after a placement."""
        self._last_creation = -math.inf

    def next_step(self) -> Request.NextStep.ValueType:
        """What the thread is likely to do after the creation that it is about to ask for."""
        hurrying = time.monotonic() - self._last_creation < _LONGEST_PAUSE
        return Request.CREATE_MORE if hurrying else Request.WAIT


burst = _Burst()
