"""Holds the dashboard's port, and starts its process only when someone connects."""

import asyncio
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

import structlog

from gcs.dashboard.passes import FOLDER, Passes
from gcs_common.transport.trust import Address

log = structlog.get_logger()

ANY_PORT = Address("127.0.0.1", 0, plaintext=True)
_RESTART_SECONDS = 1.0


def listen(address: Address, passes: Passes) -> socket.socket:
    """Bind a port, and open the passes for it."""
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    listener = socket.create_server((address.host, address.port), family=family)
    try:
        # By number: a browser may take "localhost" for ::1, where another could have this port.
        host, port = listener.getsockname()[:2]
        passes.open(str(Address(host, port, plaintext=True)))
    except OSError:
        listener.close()
        raise
    return listener


@asynccontextmanager
async def on_demand(address: Address | None, data_dir: Path) -> AsyncIterator[None]:
    """Offer a daemon's dashboard, if it has one, for a block. No fault here stops the daemon."""
    passes = Passes(data_dir / FOLDER)
    passes.close()  # A daemon that was killed has left its own.
    async with AsyncExitStack() as stack:
        for attempt in (address, ANY_PORT) if address else ():
            try:
                listener = stack.enter_context(listen(attempt, passes))
            except OSError as error:
                log.warning("the dashboard cannot listen", address=attempt.target, cause=str(error))
                continue
            stack.callback(passes.close)
            task = asyncio.create_task(_launch_for_visitors(listener, data_dir))
            stack.push_async_callback(asyncio.wait, [task])
            stack.callback(task.cancel)
            break
        yield


async def _launch_for_visitors(listener: socket.socket, data_dir: Path) -> None:
    while True:
        await _visitor(listener)
        try:
            if status := await _run(listener, data_dir):
                log.warning("the dashboard's process failed", status=status)
        except OSError as error:
            log.warning("cannot start the dashboard's process", cause=str(error))
        await asyncio.sleep(_RESTART_SECONDS)


async def _visitor(listener: socket.socket) -> None:
    loop, arrived = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(listener, arrived.set)
    try:
        await arrived.wait()
    finally:
        loop.remove_reader(listener)


async def _run(listener: socket.socket, data_dir: Path) -> int:
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "gcs.dashboard", str(listener.fileno()), data_dir),
        pass_fds=[listener.fileno()],
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        return await process.wait()
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()
