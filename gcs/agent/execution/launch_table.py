"""The launches that a node remembers, which outlast their bundles until they are forgotten."""

import asyncio
from collections import Counter, OrderedDict
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeAlias

from gcs.agent.execution.launches import RankLaunch
from gcs.agent.execution.runtime import GroupRuntime
from gcs_common.model import limits
from gcs_common.model.errors import NotFound
from gcs_protos.v1.task_service_pb2 import LaunchRanksRequest

_RELEASED_SECONDS = 600.0
"""How long the daemon has to collect the output and endings of ranks whose bundles are gone."""
_REMEMBERED_RUNS = 10_000

_RunKey: TypeAlias = tuple[str, str]
"""The ids of a group and of a run in it."""


class _Remembered(NamedTuple):
    launch: RankLaunch
    secret_digest: bytes


class LaunchTable:
    """The latest launch of each run. However late or often a request comes, it starts one once."""

    def __init__(self) -> None:
        self.linger = 15.0
        """How long a client's ranks outlast its connection, in case it comes back."""
        self.groups: dict[bytes, str] = {}
        """The groups that have launches here, by the digests of their secrets."""
        self._launches: dict[_RunKey, _Remembered] = {}
        self._counts: Counter[bytes] = Counter()
        self._expiries: dict[_RunKey, asyncio.TimerHandle] = {}
        self._spent: OrderedDict[_RunKey, int] = OrderedDict()
        """For each recent run, the highest launch that may not start any more."""

    def get(self, group_id: str, run_id: str, number: int | None = None) -> RankLaunch | None:
        """A run's launch, unless it has another number."""
        known = self._launches.get((group_id, run_id))
        return known.launch if known and number in (None, known.launch.request.launch) else None

    def open(
        self, group_id: str, request: LaunchRanksRequest, runtime: Callable[[], GroupRuntime]
    ) -> RankLaunch:
        """The launch that a request names, which is made if it is new."""
        key = (group_id, limits.check_name(request.run_id, "run_id"))
        if launch := self.get(*key, request.launch):
            return launch
        if request.follow_only or request.launch <= self._spent.get(key, -1):
            self._spend(key, request.launch)
            raise NotFound("the node does not have these ranks")
        self.forget(*key, request.launch - 1)
        launch = RankLaunch(runtime(), request, partial(self._watch, key))
        digest = launch.runtime.assignment.secret_digest
        self._launches[key], self.groups[digest] = _Remembered(launch, digest), group_id
        self._counts[digest] += 1
        return launch

    def forget(self, group_id: str, run_id: str, number: int) -> None:
        """Drop a run's launches up to a number, and refuse them from now on."""
        self._spend(key := (group_id, run_id), number)
        if (launch := self.get(*key)) is None or launch.request.launch > number:
            return
        digest = self._launches.pop(key).secret_digest
        self._counts[digest] -= 1
        if not self._counts[digest]:
            del self._counts[digest], self.groups[digest]
        launch.forget()
        self._watch(key)

    def _spend(self, key: _RunKey, number: int) -> None:
        self._spent[key] = max(number, self._spent.pop(key, -1))
        if len(self._spent) > _REMEMBERED_RUNS:
            self._spent.popitem(last=False)

    def _watch(self, key: _RunKey) -> None:
        """Have a launch expire if nobody can be expected to come for it."""
        if earlier := self._expiries.pop(key, None):
            earlier.cancel()
        launch = self.get(*key)
        if launch and not launch.followed and (launch.released or not launch.request.detached):
            seconds = _RELEASED_SECONDS if launch.request.detached else self.linger
            self._expiries[key] = asyncio.get_running_loop().call_later(seconds, self._expire, key)

    def _expire(self, key: _RunKey) -> None:
        del self._expiries[key]
        if (launch := self.get(*key)) and not launch.followed:
            self.forget(*key, launch.request.launch)
