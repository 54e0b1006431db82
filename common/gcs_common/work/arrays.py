"""The indexes of a job array, written as Slurm's `--array` takes them."""

import re
from functools import lru_cache
from itertools import chain

from gcs_common.model import limits
from gcs_common.model.errors import InvalidArgument, quote
from gcs_protos.v1.job_pb2 import JobArray

_RANGE = re.compile(r"(\d{1,9})(?:-(\d{1,9})(?::([1-9]\d{0,8}))?)?", re.ASCII)
_TEXT_BYTES = 64 << 10


def parse_array(text: str) -> JobArray:
    """Validate a text such as `0-199%16`."""
    limits.check_count(len(text), _TEXT_BYTES, "characters", "array")
    listed, has_limit, limit = text.replace(" ", "").partition("%")
    if has_limit and not re.fullmatch(r"[1-9]\d{0,8}", limit, re.ASCII):
        raise InvalidArgument(f"array: the limit after % is {quote(limit)}, must be 1 or more")
    if re.fullmatch(r"[1-9]\d{0,8}", listed, re.ASCII):
        raise InvalidArgument(
            f"array: {listed} could be a count or an index; write 0-{int(listed) - 1} for so many "
            f"jobs, or {listed}-{listed} for that one"
        )
    return JobArray(indexes=listed, limit=int(limit or 0), size=len(indexes_of(listed)))


@lru_cache(maxsize=16)
def indexes_of(listed: str) -> tuple[int, ...]:
    """The indexes in a text such as `1,5,10-90:20`, in order."""
    ranges = []
    for part in listed.split(","):
        if not (match := _RANGE.fullmatch(part)) or int(match[2] or match[1]) < int(match[1]):
            raise InvalidArgument(
                f"array: {quote(part)} is not an index or a range; write 0-99, 1,5,9 or 0-99:10"
            )
        ranges.append(range(int(match[1]), int(match[2] or match[1]) + 1, int(match[3] or 1)))
    limits.check_count(sum(map(len, ranges)), limits.ARRAY_MEMBERS, "indexes", "array")
    return tuple(dict.fromkeys(chain(*ranges)))
