"""Where the bundles of one group are."""

from collections.abc import Iterable
from typing import TypeAlias

from gcs.core.placement import Slot
from gcs.core.state.node import NodeInfo
from gcs_common.model.requirements import Bundle, OptionSpec

Held: TypeAlias = list[tuple[Bundle, Slot]]
LoanId: TypeAlias = tuple[int, int]
"""The sequence and the epoch of a waiting group; see `gcs.v1.Loan`."""


class GroupPlacement:
    """A slot for each bundle of the active option. A lost bundle has none."""

    __slots__ = (
        "encoded",
        "epochs",
        "loans",
        "missing",
        "nodes",
        "option",
        "option_index",
        "passed_over",
        "slots",
        "time",
    )

    def __init__(self, option_index: int, option: OptionSpec, passed_over: tuple[str, ...]) -> None:
        self.option_index = option_index
        self.option = option
        self.passed_over = passed_over
        self.missing = len(option.bundles)
        self.slots: list[Slot | None] = [None] * self.missing
        self.epochs = [0] * self.missing
        self.nodes: dict[NodeInfo, list[int]] = {}
        """The indexes of the bundles on each node."""
        self.time = 0.0
        self.loans: tuple[LoanId, ...] = ()
        self.encoded = b""
        """Its part of the group's record, or empty if it has changed since that was made."""

    def put(self, index: int, slot: Slot, node: NodeInfo, epoch: int) -> None:
        """Fill an empty slot."""
        self.slots[index] = slot
        self.epochs[index] = epoch
        self.nodes.setdefault(node, []).append(index)
        self.missing -= 1
        self.encoded = b""

    def clear(self, indexes: Iterable[int]) -> list[NodeInfo]:
        """Empty some slots, and return the nodes that they were on."""
        node_ids = set()
        for index in indexes:
            if slot := self.slots[index]:
                node_ids.add(slot.node_id)
                self.slots[index], self.epochs[index] = None, 0
                self.missing += 1
        nodes = [node for node in self.nodes if node.id in node_ids]
        for node in nodes:
            self.nodes[node] = [index for index in self.nodes[node] if self.slots[index]]
            if not self.nodes[node]:
                del self.nodes[node]
        self.encoded = b""
        return nodes

    def held(self, indexes: Iterable[int] | None = None) -> Held:
        """The bundles that have a slot, among `indexes` or all."""
        bundles, slots = self.option.bundles, self.slots
        chosen = range(len(slots)) if indexes is None else indexes
        return [(bundles[index], slot) for index in chosen if (slot := slots[index])]

    def on(self, nodes: Iterable[NodeInfo]) -> list[int]:
        """The indexes of the bundles on some of its nodes."""
        return [index for node in nodes for index in self.nodes[node]]


def unzip(held: Held) -> tuple[list[Bundle], list[Slot]]:
    """Bundles and their slots, as `Cluster.take` and `Cluster.release` want them."""
    return [bundle for bundle, _ in held], [slot for _, slot in held]
