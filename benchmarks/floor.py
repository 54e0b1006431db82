"""The messages and syncs of a single call with nothing else: the best that Python gRPC allows.

A bare server commits one row for each request and echoes it. Asked to, it first has some bare
nodes echo it too. It has the daemon's TLS, store and busy poll, and parses and schedules nothing.
"""

import asyncio
import itertools
import multiprocessing
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection as Pipe
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import grpc

from gcs import rpc
from gcs.server.auth.authority import Authority
from gcs.server.engine.busy_poll import BusyPoll
from gcs.server.settings import Settings
from gcs.store import Table, open_store
from gcs_common.transport.target import Target
from gcs_common.transport.trust import DAEMON_NAME, Address, Token

RECORD = bytes(320)
PING_INTERVAL = "grpc.http2.min_ping_interval_without_data_ms"


class Stream:
    """The calling thread reads its own replies, which a client that is pushed to cannot do."""

    def __init__(self, target: Target, method: str) -> None:
        self.requests: SimpleQueue[bytes | None] = SimpleQueue()
        self.channel = target.open(target.addresses[0])
        self.replies = self.channel.stream_stream(method)(iter(self.requests.get, None))

    def call(self, nodes: int = 0) -> None:
        """Have one row committed, and then confirmed by so many nodes."""
        self.requests.put(bytes([nodes]) + RECORD)
        next(self.replies)


@contextmanager
def bare_cluster(nodes: int) -> Iterator[Stream]:
    spawn = multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe()
    with ExitStack() as cleanup:

        def start(work: Callable[..., None], *arguments: Any) -> None:
            process = spawn.Process(target=work, args=arguments, daemon=True)
            process.start()
            cleanup.callback(process.join)
            cleanup.callback(process.kill)

        def answer() -> Any:
            if not ours.poll(60):
                raise TimeoutError("a process of the bare cluster did not start")
            return ours.recv()

        start(_run_server, Path(cleanup.enter_context(tempfile.TemporaryDirectory())), theirs)
        target = answer()
        for _ in range(nodes):
            start(_run_node, target)
            answer()
        stream = Stream(target, "/bare/Client")
        cleanup.enter_context(stream.channel)
        yield stream


def _run_node(target: Target) -> None:
    stream = Stream(target, "/bare/Node")
    for message in stream.replies:
        stream.requests.put(message)


def _run_server(folder: Path, parent: Pipe) -> None:
    store, keys, nodes = open_store(folder / "bare.db", 0), itertools.count(), []
    awake = BusyPoll(Settings().busy_poll)

    async def node(_: object, context: Any) -> None:
        nodes.append(context)
        parent.send(None)
        await asyncio.Future()

    async def client(requests: Any, context: Any) -> None:
        async for request in requests:
            store.commit({Table.GROUPS: {next(keys): request}})
            awake.stay_awake()
            for each in nodes[: request[0]]:
                await each.write(request)
            for each in nodes[: request[0]]:
                await each.read()
                awake.stay_awake()
            await context.write(request)

    async def serve() -> None:
        methods = {"Node": node, "Client": client}
        handlers = {name: grpc.stream_stream_rpc_method_handler(f) for name, f in methods.items()}
        service = grpc.method_handlers_generic_handler("bare", handlers)
        server = grpc.aio.server(handlers=[service], options=[(PING_INTERVAL, 1000)])
        authority = Authority.create()
        key_pairs = [authority.issue([DAEMON_NAME], 24 * 3600)]
        address = rpc.listen(server, Address.parse("127.0.0.1:0"), lambda: key_pairs)
        await server.start()
        parent.send(Target((address,), Token("bare", authority.certificate)))
        await server.wait_for_termination()

    asyncio.run(serve())
