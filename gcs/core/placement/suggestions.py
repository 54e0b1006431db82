"""Near matches for a resource or label that no node has."""

from collections.abc import Collection, Iterator, Sequence
from difflib import get_close_matches
from itertools import islice

from gcs.core.placement.catalog import Catalog
from gcs_common.model.requirements import Bundle, Level

_NAMES = 4
_COMPARED = 40
_PROCESSORS = {"CPU", "GPU", "HPU", "IPU", "NPU", "TPU", "XPU"}
"""Each is a letter away from the others, and none is a slip for another."""


def suggest(catalog: Catalog, bundles: Sequence[Bundle], topology: Sequence[Level]) -> list[str]:
    """A sentence for each of the first few unknown names that is close to a known one."""
    suggestions = []
    for what, name, known in islice(_unknown(catalog, bundles, topology), _NAMES):
        if near := _near(name, known):
            suggestions.append(f"no node has {what}; did you mean {' or '.join(map(repr, near))}?")
    return suggestions


def _unknown(
    catalog: Catalog, bundles: Sequence[Bundle], topology: Sequence[Level]
) -> Iterator[tuple[str, str, Collection[str]]]:
    for name in dict.fromkeys(name for bundle in bundles for name, _ in bundle.resources):
        if name not in catalog.resources:
            unlike = _PROCESSORS - {name.upper()} if name.upper() in _PROCESSORS else set()
            yield f"the resource {name!r}", name, [k for k in catalog.resources if k not in unlike]
    terms = dict.fromkeys(term for bundle in bundles for term in bundle.selector)
    for key in dict.fromkeys([*(term.key for term in terms), *(level.label for level in topology)]):
        if key not in catalog.labels:
            yield f"the label {key!r}", key, catalog.labels
    for term in terms:
        if term.key in catalog.labels and not (term.negated or catalog.matching(term).any()):
            values = dict.fromkeys(catalog.labels[term.key].values())
            for value in sorted(term.values):
                yield f"{value!r} for the label {term.key!r}", value, values


def _near(name: str, known: Collection[str]) -> list[str]:
    """The closest known names, whatever their letter case or prefix."""
    wanted = name.lower()
    if len(known) > _COMPARED:
        # Comparing is slow, and a single slip leaves two thirds of a name as they were.
        third = (len(wanted) + 2) // 3
        a, b, c = wanted[:third], wanted[third : 2 * third], wanted[2 * third :]
        alike = (k for k in known if (a in (low := k.lower())) + (b in low) + (c in low) >= 2)
        known = list(islice(alike, _COMPARED))
    spellings = {other.lower().rpartition("/")[2]: other for other in known}
    close = get_close_matches(wanted.rpartition("/")[2], spellings, n=2)
    return [spellings[spelling] for spelling in close]
