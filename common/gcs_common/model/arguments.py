"""Checks the types of a caller's arguments. Each error names the argument by its `place`."""

from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any, TypeAlias

from gcs_common.model.errors import InvalidArgument, quote

Amounts: TypeAlias = Mapping[str, float]

_INT32_MAX = 2**31 - 1


def amounts(given: object, place: str) -> dict[str, float]:
    """Check that something maps resource names to numbers."""
    return {
        text(name, f"{place}: a resource name"): number(amount, f"{place}: {name[:80]}")
        for name, amount in mapping(given, place).items()
    }


def text(given: object, place: str) -> str:
    """Check that something is a string that can be sent."""
    if not isinstance(given, str):
        raise wrong_type(given, "a string", place)
    try:
        given.encode()
    except UnicodeEncodeError:
        raise InvalidArgument(f"{place}: {quote(given)} is not valid Unicode") from None
    return given


def number(given: object, place: str) -> float:
    """Check that something is a number."""
    if not isinstance(given, (int, float, Real)):
        raise wrong_type(given, "a number", place)
    try:
        return float(given)
    except OverflowError:
        raise InvalidArgument(f"{place}: is too large") from None


def flag(given: object, place: str) -> bool:
    """Check that something is True or False."""
    if not isinstance(given, bool):
        raise wrong_type(given, "True or False", place)
    return given


def count(given: object, place: str) -> int:
    """Check that something is a number of retries or restarts."""
    if not isinstance(given, Integral) or int(given) < 0:
        raise wrong_type(given, "a whole number, 0 or more", place)
    return min(int(given), _INT32_MAX)


def strings(given: object, place: str) -> dict[str, str]:
    """Check that something maps strings to strings."""
    return {
        text(key, f"{place}: a key"): text(value, f"{place}[{quote(key)}]")
        for key, value in mapping(given, place).items()
    }


def mapping(given: object, place: str) -> Mapping[Any, Any]:
    """Check that something is a dict."""
    if not isinstance(given, (dict, Mapping)):
        raise wrong_type(given, "a dict", place)
    return given


def sequence(given: object, place: str) -> Sequence[Any]:
    """Check that something is a list or a tuple."""
    if not isinstance(given, (list, tuple)):
        raise wrong_type(given, "a list", place)
    return given


def wrong_type(given: object, expected: str, place: str) -> InvalidArgument:
    """The error for an argument that is not what was `expected`."""
    return InvalidArgument(f"{place}: is {quote(given)}, must be {expected}")
