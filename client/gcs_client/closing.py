"""Closes the clients that are still open when the program exits."""

import atexit
from collections.abc import Callable

pending: dict[object, Callable[[], None]] = {}
"""How to close each of them."""


# Exit handlers run last first. This one is registered on import, and not on connecting, so that the
# program's own handlers can still use their clients.
@atexit.register
def _close_all() -> None:
    while pending:
        pending.popitem()[1]()
