"""The searches that a want stands for."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from gcs.core.group import Group, Proposal
from gcs.core.placement import (
    DEFAULT_BUDGET,
    Cluster,
    Diagnosis,
    Found,
    Search,
    Slot,
    diagnose,
    search,
)
from gcs.core.wants import Fixed
from gcs_common.model.requirements import Bundle, Option


class Shape(NamedTuple):
    """One way to make a group whole."""

    option_index: int
    option: Option
    fixed: Fixed = ()
    """The slots that it keeps."""
    own: Sequence[tuple[Bundle, Slot]] = ()
    """What the group holds or has claimed, and would give up."""
    excluded: Collection[str] = ()
    """The nodes that are held for others."""

    def search(
        self, cluster: Cluster, leaving: Iterable[Group] = (), budget: int = DEFAULT_BUDGET
    ) -> Search:
        """Look for slots, as if some other groups had left."""
        freed = [*self.own, *[pair for group in leaving for pair in group.held()]]
        return search(
            cluster,
            self.option,
            fixed=self.fixed,
            freed=freed,
            excluded=self.excluded,
            budget=budget,
        )

    def diagnose(self, cluster: Cluster) -> Diagnosis:
        """Say why `search` finds nothing."""
        return diagnose(
            cluster, self.option, fixed=self.fixed, freed=self.own, excluded=self.excluded
        )

    def propose(self, found: Found) -> Proposal:
        """The slots of a search's result that the group does not have already."""
        slots = dict(enumerate(found.slots))
        if self.fixed:
            slots = {index: slot for index, slot in slots.items() if self.fixed[index] is None}
        return Proposal(self.option_index, slots)


def whole(group: Group, indexes: Iterable[int]) -> list[Shape]:
    """Some of a group's options, placed anew."""
    options = group.requirements.options
    own = [*group.held(), *_reserved(group)] if group.placement or group.claim else ()
    return [Shape(index, options[index], (), own) for index in indexes]


def shapes_of(group: Group) -> list[Shape]:
    """What a group that wants something would try, in order."""
    want, placement = group.want, group.placement
    assert want
    shapes = whole(group, want.allowed)
    if want.fixed and placement:
        repair = Shape(placement.option_index, placement.option, want.fixed, _reserved(group))
        shapes.insert(0, repair)
    return shapes


def _reserved(group: Group) -> list[tuple[Bundle, Slot]]:
    reserved = group.claim.reserved.items() if group.claim else ()
    return [(bundle, slot) for slot, bundle in reserved]
