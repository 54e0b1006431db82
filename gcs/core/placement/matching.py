"""Gives unlike bundles a domain each, by augmenting paths. This is exact."""

from collections import deque

import numpy as np

from gcs.core.placement.arrays import Floats, Ints, Mask, fold
from gcs.core.placement.draft import Draft
from gcs.core.slicing import Sliced
from gcs_common.model.requirements import Bundle

_UNOWNED = -1


def match(draft: Draft, bundles: list[Bundle], depth: int, allowed: Mask) -> Sliced[None]:
    """Put as many bundles as can be in domains at `depth` that hold no other."""
    matching = _Matching(draft, bundles, depth, allowed)
    for kind, bundle in enumerate(bundles):
        count = draft.missing(bundle)
        while count and (gained := (yield from matching.augment(kind, count))):
            count -= gained
    yield from matching.apply()


class _Matching:
    """Says which kind of bundle, by its position in `bundles`, owns each domain."""

    def __init__(self, draft: Draft, bundles: list[Bundle], depth: int, allowed: Mask) -> None:
        self._draft = draft
        self._problem = problem = draft.problem
        self._bundles = bundles
        self._of_row, size = problem.domain_of(depth)
        self._allowed = problem.compatible(allowed) & ~problem.occupied(depth)
        self._owner = np.full(size, _UNOWNED)
        self._stuck = np.zeros(len(bundles), np.bool_)
        """Kinds from which no path leads to a vacant domain. That never changes again."""

    def augment(self, start: int, most: int) -> Sliced[int]:
        """Win up to `most` domains for a kind, moving other kinds on; return how many."""
        owner = self._owner
        seen = self._stuck.copy()
        seen[start] = True
        pushed_by: dict[int, tuple[int, Ints]] = {}
        queue = deque([start])
        while queue:
            kind = queue.popleft()
            domains = yield from self._domains(kind)
            owners = owner[domains]
            if len(vacant := domains[owners == _UNOWNED]):
                path = [(kind, vacant)]
                while kind != start:
                    pusher, wanted = pushed_by[kind]
                    path.append((pusher, wanted[owner[wanted] == kind]))
                    kind = pusher
                gained = min(most, *(len(taken) for _, taken in path))
                for kind, taken in path:
                    owner[taken[:gained]] = kind
                return gained
            others = np.unique(owners[~seen[owners]])
            seen[others] = True
            queue.extend(others.tolist())
            pushed_by.update(dict.fromkeys(others.tolist(), (kind, domains)))
        self._stuck = seen
        return 0

    def apply(self) -> Sliced[None]:
        """Put each bundle on the cheapest node of the domain that it won."""
        for kind, bundle in enumerate(self._bundles):
            rows, costs = yield from self._rows(kind, self._owner[self._of_row] == kind)
            rows = rows[costs.argsort(kind="stable")]
            for row in rows[np.unique(self._of_row[rows], return_index=True)[1]].tolist():
                yield from self._draft.put(bundle, row, 1)

    def _domains(self, kind: int) -> Sliced[Ints]:
        """The domains that could take a kind, cheapest first."""
        rows, costs = yield from self._rows(kind, self._allowed)
        cheapest = fold(np.minimum, costs, self._of_row[rows], len(self._owner), np.inf)
        domains = np.isfinite(cheapest).nonzero()[0]
        return domains[cheapest[domains].argsort(kind="stable")]

    def _rows(self, kind: int, within: Mask) -> Sliced[tuple[Ints, Floats]]:
        problem, bundle = self._problem, self._bundles[kind]
        rows = problem.table.fitting(bundle, self._allowed & within)
        if problem.budget.spend(2 * problem.pass_steps + len(rows) // 40):
            yield
        return rows, problem.packing.costs(bundle, rows)
