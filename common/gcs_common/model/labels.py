"""Node labels, in Kubernetes' syntax, and the selectors that match them."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from gcs_common.model import limits
from gcs_common.model.errors import InvalidArgument, quote

NODE_ID = "ray.io/node-id"
ACCELERATOR_TYPE = "ray.io/accelerator-type"
POOL = "gcs-placement/pool"
"""The nodes of a placement all have the same value of this label, or all lack it."""
ADMINS_ONLY = "gcs-placement/admins-only"
"""A node on which this is `true` takes no group that a user token asked for."""

_WORD = r"[A-Za-z0-9](?:[A-Za-z0-9_.-]*[A-Za-z0-9])?"
_VALUE = re.compile(_WORD)
_KEY = re.compile(rf"(?:[A-Za-z0-9_.-]+/)?{_WORD}")
_SET = re.compile(r"in\s*\((.*)\)", re.DOTALL | re.IGNORECASE)
_WORD_RULE = "must be letters and digits, with '-', '_' or '.' between them"


class SelectorTerm(NamedTuple):
    """One condition on a label: its value is among `values`, or if `negated` is not."""

    key: str
    values: frozenset[str]
    negated: bool = False

    def matches(self, labels: Mapping[str, str]) -> bool:
        """Whether a node with these labels satisfies the term."""
        return (labels.get(self.key) in self.values) != self.negated

    @property
    def expression(self) -> str:
        """The term as users write it, without its key."""
        listed = ",".join(sorted(self.values))
        return "!" * self.negated + (listed if len(self.values) == 1 else f"in({listed})")


NOT_ADMINS_ONLY = SelectorTerm(ADMINS_ONLY, frozenset({"true"}), negated=True)

Selector = tuple[SelectorTerm, ...]
"""Terms that must all hold, sorted by key."""


def parse_selector(selector: Mapping[str, str], place: str) -> Selector:
    """Validate a mapping from label keys to `v`, `!v`, `in(a,b)` or `!in(a,b)`."""
    count = len(selector) - (ADMINS_ONLY in selector)  # The daemon adds that one to demand.
    limits.check_count(count, limits.TERMS_PER_SELECTOR, "terms", place)
    return tuple(_parse_term(key, selector[key], place) for key in sorted(selector))


def check_key(key: str, place: str) -> str:
    """Validate a label's key."""
    if not _KEY.fullmatch(limits.check_name(key, f"{place}: a label key")):
        raise InvalidArgument(
            f"{place}: the label key {quote(key)} {_WORD_RULE}, after an optional 'prefix/'"
        )
    return key


def check_value(value: str, place: str) -> str:
    """Validate a label's value, which may not be empty."""
    if not _VALUE.fullmatch(limits.check_name(value, place)):
        raise InvalidArgument(f"{place}: the value {quote(value)} {_WORD_RULE}")
    return value


def check_labels(labels: Mapping[str, str], place: str) -> None:
    """Validate a node's labels."""
    limits.check_count(len(labels), limits.LABELS_PER_NODE, "labels", place)
    for key, value in labels.items():
        check_key(key, place)
        if key == ADMINS_ONLY and value not in ("true", "false"):
            raise InvalidArgument(f"{place}[{key!r}]: must be 'true' or 'false'")
        if value:
            check_value(value, f"{place}[{key!r}]")


def _parse_term(key: str, expression: str, place: str) -> SelectorTerm:
    place = f"{place}[{check_key(key, place)!r}]"
    expression = expression.strip()
    body = expression.removeprefix("!").lstrip()
    if listed := _SET.fullmatch(body):
        limits.check_count(body.count(",") + 1, limits.VALUES_PER_TERM, "values", place)
        values = listed[1].split(",")
    elif any(mark in body for mark in "!(),"):
        raise InvalidArgument(f"{place}: {quote(expression)} is none of v, !v, in(a,b), !in(a,b)")
    else:
        values = [body]
    checked = frozenset(check_value(value.strip(), place) for value in values)
    return SelectorTerm(key, checked, negated=expression.startswith("!"))
