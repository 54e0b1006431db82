"""Unpacks snapshots, and keeps their chunks so that the next fetches only what has changed."""

import asyncio
import os
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TypeVar
from weakref import WeakValueDictionary

from gcs_common.model.errors import GcsError
from gcs_common.transport.connection import Connection
from gcs_common.transport.target import Target
from gcs_common.transport.trust import Token
from gcs_common.work.manifest import digest_of, parse_manifest
from gcs_protos.v1.run_service_pb2 import ReadSnapshotRequest, ReadSnapshotResponse
from gcs_protos.v1.work_pb2 import Manifest

T = TypeVar("T")

_KEPT_BYTES = 2 << 30
_BLOCK_BYTES = 4096
_ASKED_AT_ONCE = 2000


class ChunkCache:
    """Chunks and manifests, as files that are named by their digests."""

    def __init__(self, folder: Path, daemon: Target, disk: Executor) -> None:
        self.folder = folder
        self._daemon, self._disk = daemon, disk
        self._sizes: OrderedDict[bytes, int] = OrderedDict()
        """The one that was used last is at the end. Only the disk's thread touches this."""
        self._fetching: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._users = 0

    async def unpack(self, snapshot_id: str, token: str, into: Path) -> None:
        """Make a folder with a snapshot's files. `token` is that of the group that needs them."""
        self._users += 1
        try:
            async with self._fetching.setdefault(snapshot_id, asyncio.Lock()):
                manifest = await self._fetch(snapshot_id, token)
            await self._on_disk(self._write_files, manifest, into)
        finally:
            self._users -= 1
            if not self._users:
                await self._on_disk(self._trim)

    async def _fetch(self, snapshot_id: str, token: str) -> Manifest:
        with ExitStack() as cleanup:

            @cache
            def connection() -> Connection:
                # Not the agent's own, on which heartbeats would wait behind the files.
                secret = replace(self._daemon.token, secret=Token.parse(token).secret)
                opened = Connection(replace(self._daemon, token=secret))
                cleanup.callback(opened.close, wait=False)
                return opened

            async def read(chunks: list[bytes]) -> ReadSnapshotResponse:
                request = ReadSnapshotRequest(snapshot_id=snapshot_id, chunks=chunks)
                return await asyncio.wrap_future(connection().call(request, ReadSnapshotResponse))

            digest = bytes.fromhex(snapshot_id)
            if await self._on_disk(self._lacking, [digest]):
                await self._on_disk(self._keep, [digest], [(await read([])).manifest])
            manifest = await self._on_disk(lambda: parse_manifest(self._path(digest).read_bytes()))
            wanted = list(dict.fromkeys(c for entry in manifest.entries for c in entry.chunks))
            lacking = await self._on_disk(self._lacking, wanted)
            while lacking:
                contents = list((await read(lacking[:_ASKED_AT_ONCE])).chunks) or [b""]
                await self._on_disk(self._keep, lacking, contents)
                del lacking[: len(contents)]
            return manifest

    def _on_disk(self, work: Callable[..., T], *arguments: object) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self._disk, work, *arguments)

    def _lacking(self, digests: list[bytes]) -> list[bytes]:
        for digest in self._sizes.keys() & digests:
            self._sizes.move_to_end(digest)
        return [digest for digest in digests if digest not in self._sizes]

    def _keep(self, digests: list[bytes], contents: list[bytes]) -> None:
        for digest, content in zip(digests, contents, strict=False):
            if digest_of(content) != digest:
                raise GcsError("the daemon's copy of it is damaged")
            self._path(digest).write_bytes(content)
            self._sizes[digest] = len(content) + _BLOCK_BYTES

    def _write_files(self, manifest: Manifest, into: Path) -> None:
        """No entry lies within another, so nothing is ever written through a link."""
        into.mkdir()
        make_folder = cache(lambda folder: folder.mkdir(parents=True, exist_ok=True))
        for entry in manifest.entries:
            make_folder((path := into / os.fsdecode(entry.path)).parent)
            if entry.link:
                path.symlink_to(os.fsdecode(entry.link))
                continue
            # Copies, since work may write to its files.
            mode = 0o777 if entry.executable else 0o666
            with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
                for digest in entry.chunks:
                    file.write(self._read(digest))

    def _read(self, digest: bytes) -> bytes:
        try:
            return self._path(digest).read_bytes()
        except FileNotFoundError:
            self._sizes.clear()  # Something has cleaned the folder, so fetch everything next time.
            raise

    def _trim(self) -> None:
        excess = sum(self._sizes.values()) - _KEPT_BYTES
        while excess > 0:
            digest, size = self._sizes.popitem(last=False)
            self._path(digest).unlink(missing_ok=True)
            excess -= size

    def _path(self, digest: bytes) -> Path:
        return self.folder / digest.hex()
