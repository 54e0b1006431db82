"""Takes a snapshot of a folder, less what git ignores, and sends the daemon what it lacks."""

import heapq
import logging
import os
import stat
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

from gcs_client.unignored import list_files
from gcs_common.model import limits
from gcs_common.model.errors import FailedPrecondition, InvalidArgument, quote
from gcs_common.work.manifest import BATCH_BYTES, CHUNK_BYTES, digest_of
from gcs_protos.v1 import run_service_pb2 as pb
from gcs_protos.v1.work_pb2 import Manifest

log = logging.getLogger("gcs_client")

_BATCHES_IN_FLIGHT = 4
_NAMED = 5
_TRIES = 3


class _Source(NamedTuple):
    """Where a chunk is."""

    path: bytes
    offset: int
    size: int
    """So that a file which only grows, such as a log, can still be sent."""


def send_folder(
    call: Callable[[Any, Any], Future[Any]], folder: str, namespace: str, group_id: str
) -> str:
    """Returns the id of the snapshot."""
    root = os.fsencode(Path(folder).expanduser())
    if not (folder and os.path.isdir(root)):  # noqa: PTH112
        raise InvalidArgument(f"workdir: {quote(folder)} is not a folder")
    try:
        # A file may change while it is sent, and the daemon may fail over.
        for _ in range(_TRIES):
            manifest, sources = _take_snapshot(root)
            encoded = manifest.SerializeToString()
            limits.check_count(
                len(encoded), limits.REQUEST_BYTES * 7 // 8, "bytes of paths", "workdir"
            )
            put = pb.PutSnapshotRequest(
                namespace=namespace, manifest=encoded, placement_group_id=group_id
            )
            if (known := call(put, pb.PutSnapshotResponse).result()).missing:
                _send_chunks(call, known.namespace, [sources[digest] for digest in known.missing])
                known = call(put, pb.PutSnapshotResponse).result()
            if not known.missing:
                return str(known.snapshot_id)
    except OSError as error:
        name = quote(os.fsdecode(error.filename or root))
        raise InvalidArgument(f"workdir: cannot read {name}: {error.strerror}") from None
    name = quote(os.fsdecode(sources[known.missing[0]].path))
    raise FailedPrecondition(f"workdir: {name} keeps changing. Add it to .gitignore, or move it")


def _send_chunks(
    call: Callable[[Any, Any], Future[Any]], namespace: str, sources: list[_Source]
) -> None:
    pending: deque[Future[Any]] = deque()
    while sources:
        request, size = pb.PutChunksRequest(namespace=namespace), 0
        while sources and size < BATCH_BYTES:
            path, offset, length = sources.pop()
            with open(path, "rb") as file:  # noqa: PTH123
                request.chunks.append(chunk := os.pread(file.fileno(), length, offset))
            size += len(chunk)
        pending.append(call(request, pb.PutChunksResponse))
        while len(pending) > (_BATCHES_IN_FLIGHT if sources else 0):
            pending.popleft().result()


def _take_snapshot(root: bytes) -> tuple[Manifest, dict[bytes, _Source]]:
    files = dict(list_files(root))
    if not files and set(os.listdir(root)) - {b".git"}:  # noqa: PTH208
        raise InvalidArgument(
            f"workdir: {quote(os.fsdecode(root))} has no file that git does not ignore. "
            "If the rules come from above it, `git init` there leaves those out"
        )
    _check_size(files)
    manifest, sources = Manifest(), {}
    for name, status in sorted(files.items()):
        path, entry = root + b"/" + name, manifest.entries.add(path=name)
        if stat.S_ISLNK(status.st_mode):
            entry.link = _link_for_nodes(root, name)
            continue
        entry.executable = bool(status.st_mode & stat.S_IXUSR)
        with open(path, "rb") as file:  # noqa: PTH123
            while entry.size % CHUNK_BYTES == 0 and (chunk := file.read(CHUNK_BYTES)):
                entry.chunks.append(digest := digest_of(chunk))
                sources[digest] = _Source(path, entry.size, len(chunk))
                entry.size += len(chunk)
    return manifest, sources


def _link_for_nodes(root: bytes, name: bytes) -> bytes:
    """Where a link must lead so that in a copy of the folder it means what it does here."""
    top = Path(os.fsdecode(root)).resolve()
    link = top / os.fsdecode(name)
    given, target = link.readlink(), Path(os.path.realpath(link))
    climbs_out = os.path.normpath(Path(os.fsdecode(name)).parent / given).split("/")[0] == ".."
    if not (given.is_absolute() or climbs_out):
        return os.readlink(os.fsencode(link))  # noqa: PTH115
    if target.is_relative_to(top):
        return os.fsencode(os.path.relpath(target, link.parent))
    if climbs_out:
        log.warning(
            "workdir: %s is a link to %s, which is not sent. It works only on nodes that have that",
            *(quote(os.fsdecode(name)), target),
        )
    return os.fsencode(target if climbs_out else given)


def _check_size(files: dict[bytes, os.stat_result]) -> None:
    """Refuse too much before any of it is read."""
    advice = "Add them to .gitignore, and keep data on storage that the nodes share"
    if (size := sum(status.st_size for status in files.values())) > limits.SNAPSHOT_BYTES:
        largest = heapq.nlargest(_NAMED, files, key=lambda name: files[name].st_size)
        named = (f"{quote(os.fsdecode(n))} ({files[n].st_size / 2**20:,.0f} MiB)" for n in largest)
        raise InvalidArgument(
            f"workdir: has {size / 2**20:,.0f} MiB of files, the limit is "
            f"{limits.SNAPSHOT_BYTES >> 20} MiB. The largest are {', '.join(named)}. {advice}"
        )
    if len(files) > limits.SNAPSHOT_FILES:
        fullest = Counter(name.rpartition(b"/")[0].partition(b"/")[0] or b"." for name in files)
        named = (f"{quote(os.fsdecode(n))} ({count:,})" for n, count in fullest.most_common(_NAMED))
        raise InvalidArgument(
            f"workdir: has {len(files):,} files, the limit is {limits.SNAPSHOT_FILES:,}. "
            f"Most are in {', '.join(named)}. {advice}"
        )
