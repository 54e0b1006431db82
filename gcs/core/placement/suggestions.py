"""Near matches for a resource or label that no node has."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from difflib import get_close_matches
from itertools import islice

from gcs.core.placement.catalog import Catalog
from gcs_common.model.labels import ACCELERATOR_TYPE, NOT_ADMINS_ONLY
from gcs_common.model.quotas import MODEL_PREFIX, is_model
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
            suggestions.append(_sentence(what, near))
    return suggestions


def unknown_keys(catalog: Catalog, keys: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Each key of a quota that no node has, with a sentence. With no nodes, nothing is known."""
    models = dict.fromkeys(catalog.labels.get(ACCELERATOR_TYPE, {}).values())
    for key in keys if catalog.rows else ():
        name = key.removeprefix(MODEL_PREFIX)
        if name not in (models if is_model(key) else catalog.resources):
            near = [] if is_model(key) else _near(key, _resources_like(catalog, key))
            near = near or [MODEL_PREFIX + model for model in _near(name, models)]
            what = "GPU model" if is_model(key) else "resource"
            yield key, _sentence(f"the {what} {name!r}", near)


def _sentence(what: str, near: Sequence[str]) -> str:
    return f"no node has {what}" + f"; did you mean {' or '.join(map(repr, near))}?" * bool(near)


def _resources_like(catalog: Catalog, name: str) -> list[str]:
    unlike = _PROCESSORS - {name.upper()} if name.upper() in _PROCESSORS else set()
    return [known for known in catalog.resources if known not in unlike]


def _unknown(
    catalog: Catalog, bundles: Sequence[Bundle], topology: Sequence[Level]
) -> Iterator[tuple[str, str, Collection[str]]]:
    for name in dict.fromkeys(name for bundle in bundles for name, _ in bundle.resources):
        if name not in catalog.resources:
            yield f"the resource {name!r}", name, _resources_like(catalog, name)
    terms = dict.fromkeys(term for bundle in bundles for term in bundle.selector)
    terms.pop(NOT_ADMINS_ONLY, None)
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
