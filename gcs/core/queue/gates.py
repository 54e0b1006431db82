"""Activates the classes that quota holds back, when a change in the accounts could help them.

A gate is one bound on one key for one team or owner. Its classes are indexed by the room that they
need under it, and scanned like those that wait for a node.
"""

from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

from gcs.core.policy.allowance import Allowance, Bound
from gcs.core.policy.backfill import outlasted
from gcs.core.policy.interface import SchedulingPolicy
from gcs.core.queue.active import ActiveQueue
from gcs.core.queue.index import Need, NeedIndex, Sweep
from gcs.core.state.accounts import Account
from gcs.core.state.booking import minus
from gcs.core.state.candidates import candidates_of, replaced_for
from gcs.core.state.cluster import ClusterState
from gcs.core.state.group import PendingRequest
from gcs.core.state.node import NodeInfo
from gcs_common.model.quantities import GPU
from gcs_common.model.quotas import is_model
from gcs_protos.v1.node_pb2 import Node

_UNBOUNDED = 1 << 62
_OPEN, _RECLAIM = range(2)
_ACCOUNTS = NodeInfo(Node(alive=True), 0, reachable=True)
"""Stands for the accounts in a scan."""


class Gate(NamedTuple):
    """Without a bound, it stands for any team's borrowing, which an owed group may reclaim."""

    namespace: str = ""
    bound: Bound | None = None
    key: str = ""
    owner: str = ""


Row = tuple[NeedIndex, Need]


class Gates:
    """The gates at which some class waits."""

    def __init__(self, state: ClusterState, policy: SchedulingPolicy, active: ActiveQueue) -> None:
        self._state, self._policy, self._active = state, policy, active
        self._sweeps: dict[Hashable, dict[Gate, Sweep]] = {}
        """By what moves them: a team's account, unguaranteed capacity, or any team's borrowing."""

    def sweeps(self) -> Iterator[Sweep]:
        """Those of all gates."""
        return (sweep for gates in self._sweeps.values() for sweep in gates.values())

    def rows(self, request: PendingRequest) -> tuple[list[Row], bool]:
        """Where to index a request, and whether quota denies it all, whatever it evicts."""
        state, group = self._state, request.group
        account, rows, is_denied = state.accounts.teams[group.spec.namespace], list[Row](), True
        kept = outlasted(state, self._policy, request.as_borrower(), 0)
        lower = account.preemptibles.held_below(group.policy.priority)
        for candidate in candidates_of(state, request):
            replaced = replaced_for(group, candidate)
            allowance = Allowance(state, group, replaced, kept=kept)
            is_allowed = allowance.narrow(candidate) is not None
            allowance.within_guarantee(candidate)
            is_denied &= not (
                is_allowed or Allowance(state, group, replaced, less=lower).narrow(candidate)
            )
            for bound, key, needed, _ in allowance.shortages:
                owner = group.spec.owner if bound is Bound.OWNER_LIMIT else ""
                gate = Gate(account.namespace, bound, key, owner)
                kinds = [account.namespace, *[_OPEN] * (bound is Bound.OTHERS_GUARANTEES)]
                rows += [
                    self._row(kind, gate, needed - allowance.credit.get(key, 0)) for kind in kinds
                ]
        if self._policy.may_reclaim(group):
            rows.append(self._row(_RECLAIM, Gate(), 0))
        return rows, is_denied

    def offer(self, account: Account | None, made_room: bool) -> None:
        """Scan the gates that a change in a team's account may have opened, or with None, all."""
        accounts = self._state.accounts
        kinds: Iterable[Hashable] = self._sweeps
        if account:
            opened: dict[Hashable, bool] = {
                account.namespace: made_room,
                _OPEN: accounts.has_opened,
            }
            opened[_RECLAIM] = account.is_borrowing()
            kinds = [kind for kind, is_open in opened.items() if is_open]
        accounts.has_opened = False
        for gates in filter(None, map(self._sweeps.get, kinds)):
            for gate, sweep in list(gates.items()):
                if not (sweep.index.buckets or sweep.scans):
                    del gates[gate]
                for scan in sweep.offer(_ACCOUNTS):
                    self._active.resume(scan)

    def _row(self, kind: Hashable, gate: Gate, needed: int) -> Row:
        gates = self._sweeps.setdefault(kind, {})
        if gate not in gates:
            gates[gate] = Sweep(NeedIndex(), lambda _, request: {"": self._room(gate, request)})
        return gates[gate].index, Need((), ("",), (min(max(needed, 0), _UNBOUNDED),), (0, 0))

    def _room(self, gate: Gate, request: PendingRequest | None) -> int:
        """No less than a request has under a gate, once it has evicted its lower teammates."""
        accounts, key = self._state.accounts, gate.key
        if gate.bound is None:
            return 0
        account = accounts.teams[gate.namespace]
        if gate.bound is Bound.OTHERS_GUARANTEES:
            most = max(
                accounts.left_to(account).get(key, _UNBOUNDED), account.guarantee.get(key, 0)
            )
            return min(most - account.firm[key], _UNBOUNDED)
        lower = account.preemptibles.held_below(request.group.policy.priority if request else 2**32)
        if gate.bound is Bound.GUARANTEE:
            left = account.unused(minus(account.committed, lower))
            keys = [k for k in left if k == key or _adds_to(k, key)]
            return min(sum(max(0, left[k]) for k in keys), _UNBOUNDED)
        limit, used = account.quota.limit, account.committed
        if gate.bound is Bound.OWNER_LIMIT:
            limit, used = account.quota.owner_limit, account.committed_by[gate.owner]
        return min(max(0, limit.get(key, _UNBOUNDED) - used[key] + lower.get(key, 0)), _UNBOUNDED)


def _adds_to(part: str, key: str) -> bool:
    """The guarantee of any GPU serves each model, and those of all models serve any GPU."""
    return is_model(part) if key == GPU else part == GPU and is_model(key)
