"""Searches by words. A word is looked for in what a list shows, and never inside an id."""

from collections.abc import Sequence

from gcs_common.model.requirements import DEFAULT_NAMESPACE
from gcs_common.model.text import normal, short


def words_of(typed: str) -> list[str]:
    """What to look for, in any order and any case."""
    return normal(typed).casefold().split()


def shown_as(namespace: str, name: str, identifier: str) -> str:
    """The text of a group or a job in which words are looked for."""
    scope = "" if namespace == DEFAULT_NAMESPACE else f"{namespace}/"
    return (scope + (name or short(identifier))).casefold()


def has_all(words: Sequence[str], shown: str, identifier: str) -> bool:
    """Whether each word is in what is shown, or is an id as commands print it, or more of that."""
    for word in words:
        if word not in shown and not (
            identifier.startswith(word) and word.startswith(short(identifier))
        ):
            return False
    return True
