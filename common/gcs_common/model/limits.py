"""Every bound on what a request may hold."""

from gcs_common.model.errors import InvalidArgument
from gcs_common.model.text import is_plain, normal

OPTIONS_PER_GROUP = 128
BUNDLES_PER_OPTION = 10_000
BUNDLES_PER_GROUP = 100_000
RESOURCES_PER_BUNDLE = 64
TERMS_PER_SELECTOR = 64
VALUES_PER_TERM = 10_000
TOPOLOGY_LEVELS = 8
METADATA_ENTRIES = 64
METADATA_VALUE_BYTES = 4096
NAME_BYTES = 256
REQUEST_BYTES = 16 << 20
LIST_ENTRIES = 1_000_000
"""For any list in a request, so that no handler can be kept looping."""
GROUPS_PER_REQUEST = 100_000
FILLED_IN_BYTES = 32 << 20
"""The most that a request may grow to once its fallbacks have inherited their bundles."""
VARIETY = 100_000
"""The resources and selector values of a request. A bundle that repeats another adds none."""
PAGE_BYTES = 1 << 20

RESOURCES_PER_NODE = 256
LABELS_PER_NODE = 256
GPUS_PER_NODE = 1024
NODES = (1 << 17) - 1
CAUSE_CHARACTERS = 500
"""Of what an agent says is wrong with its node."""
UNITS = 1 << 46
"""The most units of one resource (64 TiB of memory), so that a sum over `NODES` fits an int64."""

COMMAND_BYTES = 1 << 20
"""A command, with its variables."""
ARRAY_MEMBERS = 100_000
ARRAY_BYTES = 128 << 20
"""The commands and groups of all members of an array."""
DEPENDENCIES = 1_000
SNAPSHOT_BYTES = 512 << 20
SNAPSHOT_FILES = 50_000

TOKENS = 100_000
QUOTAS = 100_000
QUOTAS_PER_REQUEST = 10_000
USAGE_KEYS = 64
"""Once an owner has held this many resources, its use of other custom ones is not recorded."""
GROUPS_PER_NAMESPACE = 250_000
SPEC_BYTES_PER_NAMESPACE = 256 << 20
"""What the live groups of one namespace may ask for, in the bytes of their records."""
JOBS_PER_NAMESPACE = 250_000
JOB_BYTES_PER_NAMESPACE = 256 << 20
"""The records of one namespace's live jobs, and of the members that its arrays may have at once."""

AUTOSCALERS = 16
NODE_TYPES = 1_000
REPORTED_OPTIONS = 10_000
INTENDED_BUNDLES = 100_000
REPORT_SECONDS = 600
POLL_SECONDS = 60
HYPOTHETICAL_NODES = 1_000

SECONDS = 1e9
RETRY_SECONDS = 120
"""The longest that a client repeats a write. The daemon keeps outcomes for longer than this."""


def check_count(count: int, limit: int, what: str, place: str) -> None:
    """Refuse more than `limit` of something."""
    if count > limit:
        raise InvalidArgument(f"{place}: has {count:,} {what}, the limit is {limit:,}")


def check_name(name: str, place: str) -> str:
    """Return a name in its normal form. Refuse one that is too long, or is not plain text."""
    size = len(name)
    if size <= NAME_BYTES and name.isascii() and name.isprintable():
        return name
    if not name.isascii():
        # No character is composed of more than four, and normalizing a long text can be slow.
        name = normal(name) if size <= 4 * NAME_BYTES else name
        size = len(name.encode(errors="replace"))
    check_count(size, NAME_BYTES, "bytes", place)
    if not is_plain(name):
        raise InvalidArgument(f"{place}: {name!r} holds a character that is not printable")
    return name


def check_seconds(seconds: float, place: str, most: float = SECONDS) -> float:
    """Refuse a duration that is negative, NaN or too long."""
    if not 0 <= seconds <= most:
        raise InvalidArgument(f"{place}: is {seconds:g}, must be from 0 to {most:g} seconds")
    return seconds


def check_period(since: float, until: float) -> None:
    """Refuse the ends of a period unless they are Unix times, and in order."""
    for place, time in (("since", since), ("until", until)):
        if not time >= 0:
            raise InvalidArgument(f"{place}: is {time:g}, must be a Unix time")
    if since > until:
        raise InvalidArgument("since: is later than until")
