"""The process that serves a daemon's dashboard, until nobody looks or the daemon has gone."""

import asyncio
import os
import socket
import sys
from contextlib import suppress
from pathlib import Path

from gcs.dashboard.passes import FOLDER, Passes
from gcs.dashboard.site import serve
from gcs_common.model.errors import Unauthenticated
from gcs_common.transport.local import Credentials
from gcs_common.transport.target import Target

_IDLE_SECONDS = 60.0
_NICENESS = 10


async def main(listener: socket.socket, data_dir: Path) -> None:
    """Standard input is a pipe from the daemon, which closes however that ends."""
    credentials, stop = Credentials.read(data_dir), asyncio.Event()
    assert credentials is not None
    asyncio.get_running_loop().add_reader(sys.stdin, stop.set)
    target = Target.discover(credentials.address, credentials.token)
    # The daemon replaces a revoked token, and the next process reads the new one.
    with suppress(Unauthenticated):
        await serve(listener, Passes(data_dir / FOLDER), target, stop, _IDLE_SECONDS)


os.nice(_NICENESS)
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
asyncio.run(main(socket.socket(fileno=int(sys.argv[1])), Path(sys.argv[2])))
