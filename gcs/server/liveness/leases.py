"""Ties groups and attached jobs to the clients that made them."""

from collections import defaultdict
from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple

import structlog

from gcs.core import Phase
from gcs.core.slicing import Sliced, for_each
from gcs.server.auth.access import Call
from gcs.server.engine import clock
from gcs.server.engine.loop import Loop, Observer
from gcs.server.engine.state import Commit
from gcs.server.settings import Settings

log = structlog.get_logger()

_KEEPALIVE_SECONDS = 10.0
_REMOVALS_PER_SLICE = 500


def keepalive_options(settings: Settings) -> dict[str, int]:
    """Server options that close a silent client's connection, `lease_grace` before its lease ends.

    gRPC answers pings below Python, so a client in a debugger is not silent.
    """
    interval = min(_KEEPALIVE_SECONDS, settings.lease_silence / 4)
    patience = max(settings.lease_silence - settings.lease_grace - interval, interval)
    milliseconds = min(int(patience * 1000), 2**31 - 1)
    return {
        "grpc.keepalive_time_ms": max(int(interval * 1000), 1),
        "grpc.keepalive_timeout_ms": milliseconds,
        "grpc.http2.ping_timeout_ms": milliseconds,
    }


class _Absence(NamedTuple):
    since: float
    allowance: float


class Leases(Observer):
    """A lease lives while a stream holds it, and for a while after. It is stored in its groups."""

    def __init__(self, loop: Loop, settings: Settings) -> None:
        self._loop = loop
        self._scheduler = scheduler = loop.state.scheduler
        self._settings = settings
        self._groups: defaultdict[str, dict[str, None]] = defaultdict(dict)
        self._jobs: dict[str, dict[str, Callable[[str], object]]] = {}
        self._holders: defaultdict[str, set[Call]] = defaultdict(set)
        for group in scheduler.specs():
            if group.lease_id:
                self._groups[group.lease_id][group.id] = None
        # Nothing shows that these clients have gone: they may only be slow to find the daemon.
        self._absent = dict.fromkeys(self._groups, _Absence(clock.now(), settings.lease_silence))

    def groups(self, lease_id: str) -> Collection[str]:
        """The ids of a lease's live groups."""
        return self._groups.get(lease_id, ())

    def hold(self, call: Call, lease_id: str) -> None:
        """Keep a lease alive while a call lasts."""

        def let_go() -> None:
            self._holders[lease_id].discard(call)
            if not self._holders[lease_id]:
                del self._holders[lease_id]
                self._miss(lease_id)

        self._absent.pop(lease_id, None)
        self._holders[lease_id].add(call)
        call.on_close(let_go)

    def add(self, lease_id: str, group_ids: Collection[str]) -> None:
        """Put new groups under a lease."""
        if group_ids:
            self._groups[lease_id] |= dict.fromkeys(group_ids)
            if lease_id not in self._holders:
                self._miss(lease_id)

    def attach(
        self, lease_id: str, job_id: str, cancel: Callable[[str], object], *, restored: bool = False
    ) -> None:
        """Have a job cancelled, with a cause, when a lease ends."""
        self._jobs.setdefault(lease_id, {})[job_id] = cancel
        if restored:
            self._absent[lease_id] = _Absence(clock.now(), self._settings.lease_silence)
        elif lease_id not in self._holders:
            self._miss(lease_id)

    def detach(self, lease_id: str, job_id: str) -> None:
        """Forget a job that has ended."""
        if (jobs := self._jobs.get(lease_id)) and jobs.pop(job_id, None) and not jobs:
            del self._jobs[lease_id]

    def end(self, lease_id: str, cause: str) -> Sliced[None]:
        """Cancel the jobs, and remove the groups, that a lease has when this begins."""
        self._absent.pop(lease_id, None)
        jobs = list(self._jobs.pop(lease_id, {}).values())
        # Those that wait go first, or they would be given what the others free.
        doomed = sorted(self.groups(lease_id), key=self._scheduler.is_waiting)[::-1]
        remove = partial(self._scheduler.remove, cause=cause)
        yield from for_each(jobs, lambda cancel: cancel(cause), _REMOVALS_PER_SLICE)
        yield from for_each(doomed, remove, _REMOVALS_PER_SLICE)

    def committed(self, commit: Commit) -> None:
        for group, phase, _, _ in commit.groups:
            if phase is Phase.REMOVED and group.lease_id in self._groups:
                self._groups[group.lease_id].pop(group.id, None)
                if not self._groups[group.lease_id]:
                    del self._groups[group.lease_id]

    def tick(self, now: float) -> None:
        for lease_id, (since, allowance) in list(self._absent.items()):
            if now - since > allowance:
                if count := len(self.groups(lease_id)):
                    log.info("a lease expired", groups=count)
                del self._absent[lease_id]
                cause = "its lease expired: the client that created it went away"
                self._loop.submit(partial(self._loop.start, self.end(lease_id, cause)))

    def excuse_stall(self, now: float) -> None:
        self._absent = {key: absence._replace(since=now) for key, absence in self._absent.items()}

    def _miss(self, lease_id: str) -> None:
        if lease_id in self._groups or lease_id in self._jobs:
            self._absent.setdefault(lease_id, _Absence(clock.now(), self._settings.lease_grace))
