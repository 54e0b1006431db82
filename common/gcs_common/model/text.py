"""What counts as plain text, and the one form in which names are kept and compared."""

import re
import unicodedata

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
