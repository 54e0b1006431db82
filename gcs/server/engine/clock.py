"""The daemon's clock."""

import time

_OFFSET = time.time() - time.monotonic()


def now() -> float:
    """Unix seconds that never jump, whatever is done to the system's time."""
    return _OFFSET + time.monotonic()
