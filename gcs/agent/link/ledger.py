"""What an agent's nodes hold, and how that follows the daemon's record. It does no I/O."""

from collections.abc import Iterator
from dataclasses import dataclass

from gcs_protos.v1.node_pb2 import Holding, HoldingReport
from gcs_protos.v1.node_service_pb2 import AttachAgentResponse


@dataclass(slots=True)
class Entry:
    """A holding, and how far the node has got with it."""

    holding: Holding
    answer: str | None = None
    """None while it is being taken up; then empty for a confirmation, or why it was refused."""
    vacated: bool = False

    def report(self) -> HoldingReport:
        """What to tell the daemon, once there is an answer."""
        holding = self.holding
        return HoldingReport(
            node_id=holding.node_id,
            placement_group_id=holding.placement_group_id,
            epoch=holding.epoch,
            refusal=self.answer or "",
            vacated_notice_id=holding.notice.notice_id if self.vacated else 0,
        )


class Ledger:
    """The holdings of some nodes, by node and then by group."""

    def __init__(self) -> None:
        self.nodes: dict[str, dict[str, Entry]] = {}
        self._opening: list[Holding] | None = []

    def reopen(self) -> None:
        """Expect a new stream, which begins by listing everything that should be held."""
        self._opening = []

    def instructions(self, message: AttachAgentResponse) -> list[Holding]:
        """The holdings to `apply`, in order, for a message from the daemon.

        The opening list takes effect only when it is whole, and then releases come first, so that
        no capacity is taken up while its previous holder still has it.
        """
        given = [holding for holding in message.holdings if holding.node_id in self.nodes]
        if self._opening is None:
            return given
        self._opening += given
        if not message.synced:
            return []
        wanted = {(h.node_id, h.placement_group_id): h for h in self._opening}
        self._opening = None
        shrunk = (_kept(held, wanted.get(key)) for key, held in self._held())
        return [*(holding for holding in shrunk if holding is not None), *wanted.values()]

    def apply(self, holding: Holding) -> tuple[Entry, bool]:
        """Record a holding. Returns its entry, and whether that is news."""
        held = self.nodes.get(holding.node_id, {})
        known = held.get(holding.placement_group_id)
        if known is not None and known.holding == holding:
            return known, False
        entry = Entry(holding)
        if holding.bundles:
            held[holding.placement_group_id] = entry
        elif known is not None:
            del held[holding.placement_group_id]
        return entry, known is not None or bool(holding.bundles)

    def is_current(self, entry: Entry) -> bool:
        """Whether an entry is still what its node should hold."""
        holding = entry.holding
        return self.nodes.get(holding.node_id, {}).get(holding.placement_group_id) is entry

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
                yield (node_id, group_id), entry.holding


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
