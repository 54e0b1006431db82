"""Replaces what a seed cannot replay: clocks, random ids, threads and knocks on ports."""

import asyncio
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

from gcs.core.placement import candidate
from gcs.core.queue import attempts, pacing
from gcs.core.state import transitions
from gcs.server.liveness import leases
from gcs_common.transport import connection


class Silence:
    """A log that drops its lines, except that it raises what the code would log and swallow."""

    def exception(self, *_, **__):
        raise

    def __getattr__(self, level):
        return lambda *_, **__: None


@contextmanager
def sandboxed(simulation):
    class Probe:
        def __init__(self, peer, port):
            self._agent = simulation.ports[port]

        async def refused(self):
            reached = simulation.connected(simulation.daemon.process, self._agent.process)
            return reached and not self._agent.process.alive and simulation.random.random() < 0.8

    timeline, random = simulation.timeline, simulation.random
    replacements = {
        "gcs.server.engine.clock.now": lambda: timeline.now + simulation.skew,
        "gcs_common.transport.calls.time": SimpleNamespace(time=lambda: timeline.now),
        "secrets.token_hex": lambda size: random.randbytes(size).hex(),
        "threading.Thread.start": lambda thread: None,
        "gcs.server.services.nodes.Probe": Probe,
        "gcs.logs.info_lines": lambda *_: None,
    }
    logs = [
        "agent.link.link",
        "agent.link.fencer",
        "rpc.call",
        "server.liveness.agents",
        "server.telemetry.audit",
        "server.liveness.leases",
        "server.jobs.controller",
        "server.term",
    ]
    replacements |= {f"gcs.{module}.log": Silence() for module in logs}
    with ExitStack() as stack:
        for target, replacement in replacements.items():
            stack.enter_context(patch(target, replacement))
        stack.enter_context(patch.object(connection, "log", Silence()))
        stack.callback(asyncio._set_running_loop, None)
        if simulation.slow:
            _slow_down(stack)
        yield


def _slow_down(stack):
    """Have a small cluster behave as a large one, where events arrive in the middle of searches."""
    search = candidate.search

    def slow(*arguments, **keywords):
        outcome = yield from search(*arguments, **keywords)
        yield
        return outcome

    stack.enter_context(patch.object(candidate, "search", slow))
    stack.enter_context(patch.object(attempts, "_FOREGROUND_SLICES", 1))
    stack.enter_context(patch.object(pacing, "_ROUND", 23))
    stack.enter_context(patch.object(transitions, "_ASSIGNMENTS_PER_SLICE", 1))
    stack.enter_context(patch.object(leases, "_REMOVALS_PER_SLICE", 1))
