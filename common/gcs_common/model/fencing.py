"""When a node freezes its work, and when the daemon may count on that. There is no I/O or clock.

Work runs until a deadline. The node may move that to `LEASE` after any moment from which the
daemon must still wait a whole `node_timeout`:

- the sending of a heartbeat that got a receipt, or
- the moment since which its peers have heard the daemon, which is the present if they do not.

The daemon gives up a silent node only once so many of its peers have heard the daemon for a whole
`node_timeout` that every quorum includes one of them. The node's deadline has passed by then, and
only a receipt thaws its work. No clocks are compared, and their rates may differ by a little.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

# Shares of `node_timeout`.
HEARTBEAT_INTERVAL = 0.2
SILENCE = 0.3
"""With no receipt for so long, an agent no longer hears the daemon, and asks its peers."""
ASK_INTERVAL = 0.1
LEASE = 0.8
"""The rest is the margin between a freeze and the daemon's verdict."""


class Fence:
    """A node's side. Times are on its own clock."""

    def __init__(self) -> None:
        self.deadline = math.inf
        """When work freezes. The first receipt, which comes before any work, sets it."""
        self.timeout = 0.0
        self.term = 0
        self._first_heard = self._last_heard = -math.inf

    @property
    def ask_at(self) -> float:
        """From when to ask peers."""
        return self.deadline - (LEASE - SILENCE) * self.timeout

    def is_frozen(self, now: float) -> bool:
        """Whether the daemon may have given the node up, or is about to."""
        return now >= self.deadline

    def heard_for(self, now: float) -> float:
        """For how long receipts of one term have come without a break."""
        return now - self._first_heard if now <= self._last_heard + SILENCE * self.timeout else 0.0

    def take_receipt(self, now: float, sent: float, term: int, timeout: float) -> None:
        """Learn that the daemon has had the heartbeat that was sent then."""
        if term != self.term or not self.heard_for(now):
            self._first_heard = now
        deadline = sent + LEASE * timeout
        self.deadline = max(deadline, self.deadline) if timeout == self.timeout else deadline
        self._last_heard, self.term, self.timeout = now, term, timeout

    def take_answers(
        self, now: float, asked: float, heard_for: Sequence[float], quorum: int, machine: bool
    ) -> None:
        """Learn what the peers that answered hear, and whether the daemon's `machine` answered."""
        if (machine or len(heard_for) >= quorum) and not self.is_frozen(now):
            since = asked - max(heard_for, default=0)
            self.deadline = max(self.deadline, since + LEASE * self.timeout)


class Span(NamedTuple):
    """A time in which an agent told no peer that the daemon was away. It is on the daemon's clock.

    The agent heard the daemon throughout, or else it was frozen or gone, and told them nothing.
    """

    since: float = math.inf
    until: float = -math.inf


def quorum_of(peers: int) -> int:
    """How many peers, with the node that asks, are over half of them all. It is never 0."""
    return max(1, (peers + 1) // 2)


def must_be_frozen(now: float, timeout: float, peers: Iterable[Span], quorum: int) -> bool:
    """The daemon's side: whether a node that has been silent for `timeout` has frozen its work."""
    since, until = now - timeout, now - timeout + LEASE * timeout
    return sum(not (span.since <= since and until <= span.until) for span in peers) < quorum
