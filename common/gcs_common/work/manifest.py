"""What a snapshot of a folder may hold. Client, daemon and agent all validate with this."""

import hashlib
import os

from google.protobuf.message import DecodeError

from gcs_common.model import limits
from gcs_common.model.errors import InvalidArgument, quote
from gcs_protos.v1.work_pb2 import Manifest

CHUNK_BYTES = 1 << 20
BATCH_BYTES = 4 << 20
"""About how much of a snapshot travels in one message."""
MISSING = (
    "the snapshot of the workdir is missing: it has been dropped, or was sent to a daemon that no "
    "longer leads. Submit the job again, with --workdir"
)

_PATH_BYTES = 4095


def digest_of(content: bytes) -> bytes:
    """The name of a chunk or, in hexadecimal, of a manifest."""
    return hashlib.sha256(content).digest()


def is_inside(path: bytes) -> bool:
    """Whether a path can lead only downwards from where it starts, links aside."""
    return b"\0" not in path and not {b"", b".", b".."}.intersection(path.split(b"/"))


def parse_manifest(encoded: bytes) -> Manifest:
    """Decode a manifest. Refuse one that is too large, or could write outside its folder."""
    try:
        manifest = Manifest.FromString(encoded)
    except DecodeError:
        raise InvalidArgument("manifest: is not a valid Manifest") from None
    limits.check_count(len(manifest.entries), limits.SNAPSHOT_FILES, "files", "manifest")
    size = sum(entry.size for entry in manifest.entries)
    limits.check_count(size, limits.SNAPSHOT_BYTES, "bytes of files", "manifest")
    paths, folders = set(), {b""}
    for entry in manifest.entries:
        path = entry.path
        if not is_inside(path) or max(len(path), len(entry.link)) > _PATH_BYTES:
            raise _refusal(path, "is not a plain path within the folder")
        whole = len(entry.chunks) == -(-entry.size // CHUNK_BYTES)
        if not whole or any(len(chunk) != 32 for chunk in entry.chunks) or b"\0" in entry.link:
            raise _refusal(path, "does not have the chunks or the link that it should")
        if path in paths:
            raise _refusal(path, "is given twice")
        paths.add(path)
        while (path := path.rpartition(b"/")[0]) not in folders:
            folders.add(path)
        limits.check_count(len(folders), limits.SNAPSHOT_FILES, "folders or more", "manifest")
    if both := paths & folders:
        raise _refusal(min(both), "is a file or a link, and yet has something within it")
    return manifest


def _refusal(path: bytes, cause: str) -> InvalidArgument:
    return InvalidArgument(f"manifest: {quote(os.fsdecode(path))} {cause}")
