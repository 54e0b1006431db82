"""The ways in which a waiting group could be made whole, as the daemon would try them."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeVar

from gcs.core.placement import Slot
from gcs_common.model.requirements import Bundle, Option, parse_option
from gcs_protos.v1.demand_pb2 import GangResourceRequest
from gcs_protos.v1.spec_pb2 import SchedulingOption

T = TypeVar("T")


class Way(NamedTuple):
    """An option placed anew, or the missing bundles of the active one."""

    option_index: int
    option: Option
    fixed: tuple[Slot | None, ...] = ()
    """For a repair, the slots that it keeps."""

    def wanted(self) -> Sequence[Bundle]:
        """The bundles to be placed."""
        return self.new(self.option.bundles)

    def new(self, by_index: Sequence[T]) -> Sequence[T]:
        """Of one entry for each bundle, those of the bundles to be placed."""
        if not self.fixed:
            return by_index
        return [entry for entry, kept in zip(by_index, self.fixed, strict=True) if kept is None]


class Gang(NamedTuple):
    """A group that more nodes could help."""

    id: str
    ways: list[Way]
    held: list[tuple[Bundle, Slot]]
    """What it would give up for an option placed anew."""


def read_gangs(requests: Iterable[GangResourceRequest]) -> list[Gang]:
    """The gangs of a view, in rank order."""
    gangs = (_read(request) for request in requests if not request.claimed)
    return [gang for gang in gangs if gang.ways]


def _read(request: GangResourceRequest) -> Gang:
    def option(index: int) -> Option:
        return _parse(request.options[index].SerializeToString(deterministic=True))

    repair = request.kind == GangResourceRequest.REPAIR
    allowed = request.allowed_options if request.may_move or not repair else ()
    ways = [Way(index, option(index)) for index in allowed]
    if not request.held:
        return Gang(request.placement_group_id, ways, [])
    active = option(request.active_option_index)
    slots = {held.bundle_index: Slot(held.node_id, tuple(held.devices)) for held in request.held}
    if repair:
        lost = set(request.missing.bundle_indexes)
        fixed = tuple(None if i in lost else slots[i] for i in range(len(active.bundles)))
        ways.insert(0, Way(request.active_option_index, active, fixed))
    held = [(active.bundles[index], slot) for index, slot in slots.items()]
    return Gang(request.placement_group_id, ways, held)


@lru_cache(maxsize=4096)
def _parse(encoded: bytes) -> Option:
    given = SchedulingOption.FromString(encoded)
    given.ClearField("fallback_after")
    return parse_option(given)
