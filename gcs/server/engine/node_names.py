"""What belongs to a node's name, and so outlasts its agent."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Final, NamedTuple

from gcs_common.model import limits
from gcs_common.model.nodes import set_withdrawn
from gcs_protos.v1.node_pb2 import GpuStatus, Node

DRAIN: Final = ("drain_deadline", "drain_time", "drained_by")
CORDON: Final = ("cordoned", "cordoned_by")
GPUS: Final = ("gpus",)
_SICKNESS: Final = ("sickness",)


class _Entry(NamedTuple):
    key: int
    marks: Node
    """The name, and only those fields that the next node of that name inherits.

    Its `gpus` are the withdrawn ones, each with the cause as its fault.
    """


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
            node.MergeFrom(Node(**{k: v for k, v in _fields(entry.marks) if k not in GPUS}))
            causes = {gpu.uuid: gpu.fault for gpu in entry.marks.gpus}
            for position, gpu in enumerate(node.gpus):
                if gpu.uuid in causes:
                    set_withdrawn(node, position, causes[gpu.uuid])

    def follow(self, node: Node) -> None:
        """Keep what the scheduler has learned of a node."""
        entry = self._entries.get(node.name)
        if node.sickness != entry.marks.sickness if entry else node.sickness.count:
            self.remember(node, _SICKNESS)

    def remember(self, node: Node, fields: tuple[str, ...]) -> None:
        """Have some fields of a node's record, as they are now, belong to its name."""
        if not node.name or node.instance_id:
            return
        entry = self._entries.pop(node.name, None)
        key, old = entry or (next(self._keys), Node(name=node.name))
        new = Node(gpus=_withdrawn(old, node)) if fields == GPUS else node
        kept = {name: value for name, value in _fields(old) if name not in fields}
        kept |= {name: value for name, value in _fields(new) if name in fields}
        marks = Node(**kept) if len(kept) > 1 else None
        if marks:
            self._entries[node.name] = _Entry(key, marks)
        self._put(key, marks and marks.SerializeToString())


def _fields(node: Node) -> list[tuple[str, Any]]:
    return [(field.name, value) for field, value in node.ListFields()]


def _withdrawn(marks: Node, node: Node) -> list[GpuStatus]:
    """Those of a node, after those of its name that it cannot see, which may yet return."""
    causes = {gpu.uuid: gpu.fault for gpu in marks.gpus}
    causes |= {gpu.uuid: node.withdrawn_gpus.get(i, "") for i, gpu in enumerate(node.gpus)}
    gpus = [GpuStatus(uuid=uuid, fault=cause) for uuid, cause in causes.items() if uuid and cause]
    return gpus[-limits.GPUS_PER_NODE :]
