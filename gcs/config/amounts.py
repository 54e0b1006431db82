"""Amounts and durations as people write them: `16Gi`, `500m`, `2e9`, `90s`, `1h30m`.

An error reads "is 'x', must be ...", and the caller puts the place in front.
"""

import math
import re
from decimal import Decimal

from gcs_common.model.errors import InvalidArgument, quote
from gcs_common.model.quantities import CPU, GPU, MEMORY, canonical_name

_NUMBER = r"(?:\d+(?:_\d+)*(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d{1,3})?"
_AMOUNT = re.compile(rf"([-+]?{_NUMBER})\s*([A-Za-z]*)")
_MULTIPLE = re.compile(r"([kmgtp])(i?)b?", re.IGNORECASE)
_SPAN = re.compile(rf"({_NUMBER})\s*(ms|s|min|m|h|d)\s*")
_MILLISECONDS = {"ms": 1, "s": 1000, "m": 60_000, "min": 60_000, "h": 3_600_000, "d": 86_400_000}


def parse_amount(name: str, text: str) -> float:
    """Read an amount of a resource. As in Kubernetes, `m` is a thousandth and `M` a million."""
    name = canonical_name(name.partition(":")[0])  # A quota counts GPU:H100 as it does GPU.

    def refuse(cause: str) -> InvalidArgument:
        return InvalidArgument(f"is {quote(text)}, {cause}")

    expected = "a size such as 16Gi or 500M" if name == MEMORY else "a number such as 2 or 500m"
    if not (match := _AMOUNT.fullmatch(text.strip())):
        raise refuse(f"must be {expected}")
    # Decimal, so that 700m is the same float as 0.7.
    number, suffix = Decimal(match[1]), match[2]
    if not suffix or (name == MEMORY and suffix in "bB"):
        return float(number)
    if suffix == "m":
        if name == MEMORY:
            raise refuse(f"but m means thousandths; write {match[1]}M or {match[1]}Mi")
        return float(number / 1000)
    if name in (CPU, GPU) or not (multiple := _MULTIPLE.fullmatch(suffix)):
        raise refuse(f"must be {expected}")
    power = 1 + "kmgtp".index(multiple[1].lower())
    return float(number * (1024 if multiple[2] else 1000) ** power)


def parse_bytes(text: object) -> int:
    """Read a size."""
    if not math.isfinite(size := parse_amount(MEMORY, str(text))):
        raise InvalidArgument(f"is {quote(text)}, which is too large")
    return round(size)


def parse_seconds(text: str) -> float:
    """Read a duration: a number of seconds, or numbers with `ms`, `s`, `m`, `h` or `d`."""
    text = text.strip()
    if re.fullmatch(_NUMBER, text):
        return float(text)
    seconds, position = Decimal(0), 0
    while span := _SPAN.match(text, position):
        seconds += Decimal(span[1]) * _MILLISECONDS[span[2]] / 1000
        position = span.end()
    if not text or position < len(text):
        raise InvalidArgument(f"is {quote(text)}, must be a duration such as 30, 90s, 5m, 2h or 7d")
    return float(seconds)
