"""An option, with all else that a search for its placement must know."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gcs.core.placement.cluster import Cluster
from gcs.core.placement.diagnosis import Diagnosis, diagnose
from gcs.core.placement.node import Footprint, Slot
from gcs.core.placement.search import DEFAULT_BUDGET, Found, Search, search
from gcs_common.model.requirements import Bundle, OptionSpec


class Candidate(NamedTuple):
    """An option to place anew, or one whose lost bundles are to be replaced."""

    option_index: int
    option: OptionSpec
    fixed: tuple[Slot | None, ...] = ()
    """For a repair, one entry for each bundle: the slot that it keeps, or None if it is lost."""
    own: Sequence[tuple[Bundle, Slot]] = ()
    """Taken bundles that would be given up for this placement."""
    reserved: Sequence[Footprint] = ()
    """What is kept for others, as far as it is free."""
    excluded: frozenset[str] = frozenset()
    """The ids of nodes that get none of the missing bundles."""

    def missing(self) -> Sequence[Bundle]:
        """The bundles to be placed, in index order."""
        bundles = self.option.bundles
        if not self.fixed:
            return bundles
        return [bundle for bundle, kept in zip(bundles, self.fixed, strict=True) if kept is None]

    def search(
        self,
        cluster: Cluster,
        freed: Iterable[tuple[Bundle, Slot]] = (),
        budget: int = DEFAULT_BUDGET,
        *,
        empty: bool = False,
    ) -> Search:
        """Look for slots, counting `freed` as free too; with `empty`, all but `fixed`."""
        return search(
            cluster,
            self.option,
            fixed=self.fixed,
            freed=[*self.own, *freed],
            empty=empty,
            reserved=self.reserved,
            excluded=self.excluded,
            budget=budget,
        )

    def diagnose(self, cluster: Cluster) -> Diagnosis:
        """Say why `search` finds nothing."""
        return diagnose(
            cluster, self.option, fixed=self.fixed, freed=self.own, reserved=self.reserved
        )

    def new_slots(self, found: Found) -> dict[int, Slot]:
        """The slots that a search found for the missing bundles, by bundle index."""
        if not self.fixed:
            return dict(enumerate(found.slots))
        return {index: slot for index, slot in enumerate(found.slots) if self.fixed[index] is None}
