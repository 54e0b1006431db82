"""Keeps `infeasible` true of each class of waiting groups, as nodes come and go."""

from collections.abc import Iterable

from gcs.core.placement import Found, Undecided, search
from gcs.core.queue.classes import EquivalenceClass
from gcs.core.queue.queue import SchedulingQueue
from gcs.core.slicing import SEARCH_STEPS, Budget, Runner, Sliced, for_each
from gcs.core.state import transitions
from gcs.core.state.cluster import ClusterState
from gcs.core.state.group import Group, PendingRequest
from gcs.core.state.node import NodeInfo
from gcs_common.model.requirements import OptionSpec

_GROUPS_PER_SLICE = 100


class Feasibility:
    """A feasible class has a proof, and is checked again only when a node of that proof dies."""

    def __init__(self, state: ClusterState, queue: SchedulingQueue, background: Runner) -> None:
        self._state, self._queue, self._background = state, queue, background
        self._to_recheck: dict[EquivalenceClass, None] = {}
        self._rechecking = False
        self._node_changes = 0

    def node_joined(self, node: NodeInfo) -> None:
        """Attempt the infeasible requests that a new node may help."""
        self._node_changes += 1
        self._queue.unschedulable.offer_new(node)

    def node_died(self, node: NodeInfo) -> None:
        """Check again the classes that were feasible thanks to a node."""
        self._node_changes += 1
        proofs = self._queue.proofs
        for waiting in [*proofs.on(node), *proofs.on(None)]:
            proofs.link(waiting, ())
            self.recheck(waiting)

    def recheck(self, waiting: EquivalenceClass) -> None:
        """Have a class checked in the background."""
        if not self._rechecking:
            self._rechecking = True
            self._background.append(self._recheck_all())
        self._to_recheck[waiting] = None

    def check(self, waiting: EquivalenceClass) -> Sliced[None]:
        """Work out whether a class is infeasible, unless it has a proof that it is not."""
        queue, changes = self._queue, self._node_changes
        if waiting in queue.proofs or not waiting.requests:
            return
        group = waiting.requests[0].group
        proof: tuple[NodeInfo | None, ...] = self._destination(group)
        proof = proof or (yield from self._prove(group.options))
        if not waiting.requests:
            return
        if changes != self._node_changes and (not proof or None in proof):
            self.recheck(waiting)
        else:
            queue.proofs.link(waiting, proof)
        if waiting.infeasible == bool(proof):
            waiting.infeasible = not proof
            queue.unschedulable.reindex(waiting)
            self._background.append(self._publish(waiting))
            if proof:
                # It was left out of every offer while it was infeasible.
                queue.active.add(waiting.requests[0])

    def _recheck_all(self) -> Sliced[None]:
        budget = Budget()
        while self._to_recheck:
            yield from self.check(self._to_recheck.popitem()[0])
            if budget.spend(SEARCH_STEPS):
                yield
        self._rechecking = False

    def _destination(self, group: Group) -> tuple[NodeInfo, ...]:
        """The nodes of a planned move hold a whole option, so they are a proof."""
        move = self._state.reservations.moving.get(group)
        return tuple(move.nodes) if move and all(node.alive for node in move.nodes) else ()

    def _prove(self, options: Iterable[OptionSpec]) -> Sliced[tuple[NodeInfo | None, ...]]:
        """Nodes that would hold an option if they were empty, `(None,)` if undecided, or none."""
        proof: tuple[NodeInfo | None, ...] = ()
        budget = Budget()
        for option in options:
            outcome = yield from search(self._state.capacity, option, empty=True)
            if isinstance(outcome, Found):
                nodes = [self._state.nodes.get(slot.node_id) for slot in outcome.slots]
                return tuple(dict.fromkeys(nodes))
            if isinstance(outcome, Undecided):
                proof = (None,)
            if budget.spend(SEARCH_STEPS):
                yield
        return proof

    def _publish(self, waiting: EquivalenceClass) -> Sliced[None]:
        """Copy a class's `infeasible` to the records of its groups."""

        def publish(request: PendingRequest) -> None:
            if self._queue.class_of.get(request.group) is waiting:
                transitions.answer(self._state, request.group, waiting.infeasible)

        return for_each(list(waiting.requests), publish, _GROUPS_PER_SLICE)
