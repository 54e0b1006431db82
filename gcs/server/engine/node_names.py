"""What belongs to a node's name, and so outlasts its agent."""

from collections.abc import Callable, Iterable, Iterator
from typing import Final, NamedTuple

from gcs_protos.v1.node_pb2 import Node

DRAIN: Final = ("drain_deadline", "drain_time", "drained_by")
CORDON: Final = ("cordoned", "cordoned_by")


class _Entry(NamedTuple):
    key: int
    marks: Node
    """The name, and only those fields that the next node of that name inherits."""


class NodeNames:
    """A machine that an autoscaler launched has no such record, since it is replaced instead."""

    def __init__(
        self,
        rows: Iterable[tuple[int, bytes]],
        keys: Iterator[int],
        put: Callable[[int, bytes | None], None],
    ) -> None:
        entries = (_Entry(key, Node.FromString(record)) for key, record in rows)
        self._entries = {entry.marks.name: entry for entry in entries}
        self._keys, self._put = keys, put

    def inherit(self, node: Node) -> None:
        """Give a new node what its name has."""
        if not node.instance_id and (entry := self._entries.get(node.name)):
            node.MergeFrom(entry.marks)

    def remember(self, node: Node, fields: tuple[str, ...]) -> None:
        """Have some fields of a node's record, as they are now, belong to its name."""
        if not node.name or node.instance_id:
            return
        entry = self._entries.pop(node.name, None)
        key, old = entry or (next(self._keys), Node(name=node.name))
        kept = {field.name: value for field, value in old.ListFields() if field.name not in fields}
        kept |= {field.name: value for field, value in node.ListFields() if field.name in fields}
        marks = Node(**kept) if len(kept) > 1 else None
        if marks:
            self._entries[node.name] = _Entry(key, marks)
        self._put(key, marks and marks.SerializeToString())
