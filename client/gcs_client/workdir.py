"""Takes a snapshot of a folder, less what git ignores, and sends the daemon what it lacks."""

import heapq
import os
import shutil
import stat
import subprocess
import tempfile
from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

from gcs_common.model import limits
from gcs_common.model.errors import FailedPrecondition, InvalidArgument, quote
from gcs_common.work.manifest import BATCH_BYTES, CHUNK_BYTES, digest_of
from gcs_protos.v1 import run_service_pb2 as pb
from gcs_protos.v1.work_pb2 import Manifest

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
    files = dict(_files(root, b""))
    _check_size(files)
    manifest, sources = Manifest(), {}
    for name, status in sorted(files.items()):
        path, entry = root + b"/" + name, manifest.entries.add(path=name)
        if stat.S_ISLNK(status.st_mode):
            entry.link = os.readlink(path)  # noqa: PTH115
            continue
        entry.executable = bool(status.st_mode & stat.S_IXUSR)
        with open(path, "rb") as file:  # noqa: PTH123
            while entry.size % CHUNK_BYTES == 0 and (chunk := file.read(CHUNK_BYTES)):
                entry.chunks.append(digest := digest_of(chunk))
                sources[digest] = _Source(path, entry.size, len(chunk))
                entry.size += len(chunk)
    return manifest, sources


def _files(root: bytes, within: bytes) -> Iterator[tuple[bytes, os.stat_result]]:
    """The files and links of a folder, by their paths from the root."""
    for name in _list(root + b"/" + within):
        name = within + name.rstrip(b"/")
        try:
            status = os.lstat(root + b"/" + name)
        except (FileNotFoundError, NotADirectoryError):  # Git still lists one that is deleted.
            continue
        if stat.S_ISDIR(status.st_mode):  # A submodule, or another repository.
            yield from _files(root, name + b"/")
        elif stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
            yield name, status


def _list(folder: bytes) -> list[bytes]:
    """What git does not ignore. It reads `.gitignore` files outside a repository too."""
    if not shutil.which("git"):
        if b".gitignore" in (names := os.listdir(folder)):  # noqa: PTH208
            raise FailedPrecondition(
                "workdir: has a .gitignore, and git must be installed to read it"
            )
        return [name for name in names if name != b".git"]
    listing = ("ls-files", "-z", "--cached", "--others", "--exclude-standard")
    # A folder that is ignored as a whole, or an empty submodule, is treated as in no repository.
    if not (names := [n for n in _git(folder, *listing).stdout.split(b"\0") if n.strip(b"./")]):
        with tempfile.TemporaryDirectory() as empty:
            _git(folder, "init", "--quiet", "--bare", "--template=", empty)
            listed = _git(folder, f"--git-dir={empty}", "--work-tree=.", *listing)
        if listed.returncode:
            raise FailedPrecondition(
                f"workdir: git cannot list it: {os.fsdecode(listed.stderr).strip()}"
            )
        names = listed.stdout.split(b"\0")[:-1]
    return names


def _git(folder: bytes, *arguments: str) -> subprocess.CompletedProcess[bytes]:
    # A hook that submits a job has variables that name its own repository.
    env = {
        k: v
        for k, v in os.environ.items()
        if k not in ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
    }
    command = ["git", "-C", os.fsdecode(folder), *arguments]
    return subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True)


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
