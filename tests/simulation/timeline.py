"""Virtual time, and the event loops that run on it."""

import asyncio
from collections import deque
from contextlib import contextmanager
from heapq import heappop, heappush
from itertools import count


class Timeline:
    """Runs callbacks in order of time, and those for one moment in the order they were set."""

    def __init__(self, random):
        self.random = random
        self.now = 1_000_000.0
        self._heap, self._serials = [], count()

    def at(self, when, callback, *arguments):
        heappush(self._heap, (when, next(self._serials), callback, arguments))

    def run_for(self, seconds):
        end = self.now + seconds
        while self._heap and self._heap[0][0] <= end:
            when, _, callback, arguments = heappop(self._heap)
            self.now = max(self.now, when)
            callback(*arguments)
        self.now = end


class Process(asyncio.AbstractEventLoop):
    """One program's share of a timeline. It can be frozen, and killed."""

    def __init__(self, timeline):
        self.timeline = timeline
        self.alive = True
        self.frozen_until = 0.0
        self._busy_until = 0.0
        self._coroutines, self._due = [], deque()

    def freeze(self, seconds):
        self.frozen_until = max(self.frozen_until, self.timeline.now + seconds)
        self.timeline.at(self.frozen_until, self._catch_up)

    def kill(self):
        self.alive = False
        for coroutine in self._coroutines:
            coroutine.close()

    def call_at(self, when, callback, *arguments):
        handle = asyncio.Handle(callback, arguments, self)
        self.timeline.at(when, self._run, handle, callback, arguments)
        return handle

    def call_later(self, delay, callback, *arguments, context=None):
        return self.call_at(self.timeline.now + delay, callback, *arguments)

    def call_soon(self, callback, *arguments, context=None):
        """Work takes time, so other events arrive between the steps of a busy scheduler."""
        delay = self.timeline.random.uniform(0, 0.002)
        self._busy_until = max(self._busy_until, self.timeline.now + delay)
        return self.call_at(self._busy_until, callback, *arguments)

    call_soon_threadsafe = call_soon

    def run_in_executor(self, executor, work):
        """In order, and unless the process is killed first."""
        future = self.create_future()
        self.call_soon(lambda: future.set_result(work()))
        return future

    @contextmanager
    def running(self):
        """Be the loop that `get_running_loop` finds."""
        outer = asyncio._get_running_loop()
        asyncio._set_running_loop(self)
        try:
            yield
        finally:
            asyncio._set_running_loop(outer)

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coroutine, **_):
        self._coroutines.append(coroutine)
        task = asyncio.Task(coroutine, loop=self)
        task.add_done_callback(lambda _: task.cancelled() or task.result())
        return task

    def get_debug(self):
        return False

    def call_exception_handler(self, context):
        """The tasks of a killed process never finish, which is no fault."""

    def _run(self, *call):
        self._due.append(call)
        self._catch_up()

    def _catch_up(self):
        while self._due and self.alive and self.timeline.now >= self.frozen_until:
            handle, callback, arguments = self._due.popleft()
            if not handle.cancelled():
                with self.running():
                    callback(*arguments)
