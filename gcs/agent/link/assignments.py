"""What an agent's nodes hold, and how that follows the daemon's record. It does no I/O."""

from collections.abc import Iterator
from dataclasses import dataclass

from gcs_protos.v1.node_pb2 import Holding, HoldingReport
from gcs_protos.v1.node_service_pb2 import AttachAgentResponse


@dataclass(slots=True)
class AssignmentEntry:
    """An assignment, and how far the node has got with it."""

    assignment: Holding
    answer: str | None = None
    """None while it is being applied; then empty for a confirmation, or why it was refused."""
    vacated: bool = False

    def report(self) -> HoldingReport:
        """What to tell the daemon, once there is an answer."""
        assignment = self.assignment
        return HoldingReport(
            node_id=assignment.node_id,
            placement_group_id=assignment.placement_group_id,
            epoch=assignment.epoch,
            refusal=self.answer or "",
            vacated_notice_id=assignment.notice.notice_id if self.vacated else 0,
        )


class AssignmentTable:
    """The assignments of some nodes, by node and then by group."""

    def __init__(self) -> None:
        self.nodes: dict[str, dict[str, AssignmentEntry]] = {}
        self._opening: list[Holding] | None = []

    def reopen(self) -> None:
        """Expect a new stream, which begins by listing everything that should be held."""
        self._opening = []

    def instructions(self, message: AttachAgentResponse) -> list[Holding]:
        """The assignments to `apply`, in order, for a message from the daemon.

        The opening list takes effect only when it is whole, and then releases come first, so that
        no capacity is used while its previous group still has it.
        """
        given = [assignment for assignment in message.holdings if assignment.node_id in self.nodes]
        if self._opening is None:
            return given
        self._opening += given
        if not message.synced:
            return []
        wanted = {(h.node_id, h.placement_group_id): h for h in self._opening}
        self._opening = None
        shrunk = (_kept(held, wanted.get(key)) for key, held in self._held())
        return [*(assignment for assignment in shrunk if assignment is not None), *wanted.values()]

    def apply(self, assignment: Holding) -> tuple[AssignmentEntry, bool]:
        """Record an assignment. Returns its entry, and whether that is news."""
        held = self.nodes.get(assignment.node_id, {})
        known = held.get(assignment.placement_group_id)
        if known is not None and known.assignment == assignment:
            return known, False
        entry = AssignmentEntry(assignment)
        if assignment.bundles:
            held[assignment.placement_group_id] = entry
        elif known is not None:
            del held[assignment.placement_group_id]
        return entry, known is not None or bool(assignment.bundles)

    def is_current(self, entry: AssignmentEntry) -> bool:
        """Whether an entry is still what its node should hold."""
        assignment = entry.assignment
        return self.nodes.get(assignment.node_id, {}).get(assignment.placement_group_id) is entry

    def reports(self) -> list[HoldingReport]:
        """All that the nodes hold."""
        return [entry.report() for held in self.nodes.values() for entry in held.values()]

    def drop(self, node_id: str) -> list[Holding]:
        """Forget a node, and return a release for each group that it held."""
        held = self.nodes.pop(node_id, {})
        return [Holding(node_id=node_id, placement_group_id=group_id) for group_id in held]

    def _held(self) -> Iterator[tuple[tuple[str, str], Holding]]:
        for node_id, held in self.nodes.items():
            for group_id, entry in held.items():
                yield (node_id, group_id), entry.assignment


def _kept(held: Holding, wanted: Holding | None) -> Holding | None:
    """`held` without the bundles that are no longer wanted, or None if all of them are."""
    keep = {(b.bundle_index, b.epoch) for b in wanted.bundles} if wanted else set()
    bundles = [b for b in held.bundles if (b.bundle_index, b.epoch) in keep]
    if len(bundles) == len(held.bundles):
        return None
    rest = Holding()
    rest.CopyFrom(held)
    del rest.bundles[:]
    rest.bundles.extend(bundles)
    rest.epoch = max((bundle.epoch for bundle in bundles), default=0)
    return rest
