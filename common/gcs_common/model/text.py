"""What counts as plain text, the one form in which names are kept, and short words for people."""

import re
import unicodedata
from collections.abc import Sequence

_SHORT_ID = 8
_SPANS = (("d", 86400), ("h", 3600), ("m", 60), ("s", 1))

# What `isprintable` refuses although people write it.
_ALSO_PLAIN = re.compile(
    # The joiners of emoji and of scripts such as Persian. After ASCII one would only hide.
    r"(?<=[^\x00-\x7f])[\u200c\u200d]"
    # The tags that make a black flag a region's.
    r"|(?<=\U0001f3f4)[\U000e0020-\U000e007f]+"
    # Emoji and ideographs that are newer than this Python, which another's may have accepted.
    r"|[\U0001f000-\U0001faff\U00020000-\U0003fffd]"
)


def is_plain(text: str) -> bool:
    """Whether a terminal or a log shows this text, rather than act on it or hide part of it."""
    return text.isprintable() or _ALSO_PLAIN.sub("", text).isprintable()


def normal(name: str) -> str:
    """A name in NFC, since an accent may arrive as part of its letter or after it."""
    return unicodedata.normalize("NFC", name)


def short(identifier: str) -> str:
    """The start of an id, which every command accepts."""
    return identifier[:_SHORT_ID]


def some(items: Sequence[str], most: int = 3) -> str:
    """The first few of a list."""
    more = len(items) - most
    return ", ".join(items[:most]) + (f" and {more:,} more" if more > 0 else "")


def count(number: int, noun: str) -> str:
    """As in `1 node` and `1,000 nodes`."""
    return f"{number:,} {noun}{'s' * (number != 1)}"


def duration(seconds: float) -> str:
    """As in `0.5s`, `45s` and `3h20m`."""
    if 0 < seconds < 1:
        return f"{seconds:.2g}s"
    left = max(0, round(seconds))
    parts: list[str] = []
    for unit, size in _SPANS:
        whole, left = divmod(left, size)
        if whole or parts:
            parts.append(f"{whole}{unit}" if whole else "")
    return "".join(parts[:2]) or "0s"
