"""One seed of the scheduler alone, through hours of jobs whose lengths differ by thousands.

Jobs of up to three nodes keep arriving at a cluster that is too small for them, and a few never
end. What is checked is worked out from stored records alone.
"""

import heapq
import math
from collections import Counter
from random import Random

from tests.core.world import World, gpu, option

_LONGEST = 3600
_SHAPES = [gpu(1), gpu(1), gpu(1), gpu(0.5), gpu(2), gpu(3), gpu(4), gpu(4, 4), gpu(2, 2, 2)]
_RACKS = {f"n{number}": f"r{number % 2}" for number in range(5)}
_WAITING = 8


class Backlog:
    def __init__(self, seed):
        self.random = random = Random(seed)
        self.world = World(hold_timeout=2 * _LONGEST, min_runtime=random.choice([0, 0, 300]))
        for node_id, rack in _RACKS.items():
            self.world.add_node(node_id, {"rack": rack}, GPU=4)
        self.seen = set()
        self._jobs, self._ends, self._endless = {}, [], set()
        """Each live job's length, and when each placed one will end."""
        self._started, self._first = {}, {}

    def run(self, hours=12):
        world, end = self.world, self.world.now + hours * 3600
        while world.now < end:
            if sum(not job.nodes for job in self._jobs) < _WAITING:
                self._submit()
            wake_at = world.scheduler.wake_at or math.inf
            pause = self.random.expovariate(1 / 200)
            world.wait(min(pause, wake_at - world.now, self._next_end() - world.now))
            self._follow()
            if self.random.random() < 0.02:
                world.restart(downtime=1)
                self._follow()
            self._check()
        return self

    def _submit(self):
        pick, length = self.random.choice, _LONGEST * self.random.random() ** 6
        shapes = [pick(_SHAPES) for _ in range(pick([1, 1, 2]))]
        if len(self._endless) < 2 and self.random.random() < 0.05:
            shapes, length = [gpu(1)], math.inf
        topology = pick([None, None, None, {"rack": "STRICT_PACK"}])
        job = self.world.create(
            *(option(shape, topology=topology) for shape in shapes),
            priority=pick([0, 0, 0, 1]),
            preemptible=pick([False, False, True]),
            time_limit=pick([None, length * 1.5 + 1]) if length < math.inf else None,
            grace_period=0,
        )
        self._jobs[job] = length
        if length == math.inf:
            self._endless.add(job)
        self._follow()

    def _next_end(self):
        return self._ends[0][0] if self._ends else math.inf

    def _follow(self):
        """Start the clocks of the jobs that were placed, and remove those that are done."""
        world = self.world
        while True:
            for job, length in list(self._jobs.items()):
                if job.state == "REMOVED":
                    del self._jobs[job]
                elif job.nodes and self._started.get(job) != job.epoch:
                    self._started[job] = job.epoch
                    end = job.held_since + max(0, length - job.held_seconds)
                    heapq.heappush(self._ends, (end, job.sequence, job.epoch, job))
            if self._next_end() > world.now + 1e-6:
                return
            _, _, epoch, job = heapq.heappop(self._ends)
            if job.epoch == epoch:
                world.remove(job)

    def _check(self):
        records = sorted((job.record for job in self._jobs), key=_order)
        self.seen.update(field.name for record in records for field, _ in record.ListFields())
        waiting = [record for record in records if not record.bundles]
        for record in waiting:
            self._check_nothing_idles(record, records)
        endless = [job.record for job in self._endless]
        if first := next((record for record in waiting if _fits(record, endless)), None):
            self._check_is_placed_in_time(first, endless)

    def _check_is_placed_in_time(self, first, endless):
        """The first that could fit waits for older work, then for its overtakers, then no more.

        Only a reservation behind a job that never ends costs more, until it lapses.
        """
        now, key = self.world.now, (first.placement_group_id, first.epoch)
        since, then, stalled, was_stalled = self._first.get(key, (now, now, 0, False))
        stalled += (now - then) * was_stalled
        reserved = {bundle.node_id for bundle in first.reservation.bundles}
        is_stalled = any(b.node_id in reserved for record in endless for b in record.bundles)
        self._first = {key: (since, now, stalled, is_stalled)}
        assert now - since - stalled < 2.5 * _LONGEST, f"{key} starves"
        assert stalled < 4 * self.world.settings.hold_timeout, f"{key} never gives up a node"

    def _check_nothing_idles(self, record, records):
        """A group that fits the free capacity waits only for a reservation that it would delay."""
        if not _fits(record, records):
            return
        now = self.world.now
        ahead = [r for r in records if _order(r) < _order(record) and r.reservation.bundles]
        kept = []
        for other in ahead:
            told = self.world.scheduler.explain(other.placement_group_id, now)
            blockers = [r for r in records if r.placement_group_id in told.in_the_way]
            firm = [r for r in blockers if not r.policy.preemptible]
            limit = record.policy.time_limit - record.held_seconds
            ends_in_time = record.policy.time_limit and any(
                r.policy.time_limit and now + limit <= _expiry(r) for r in firm
            )
            if not (ends_in_time or (record.policy.preemptible and firm)):
                kept.append(other)
        avoid = {bundle.node_id for other in kept for bundle in other.reservation.bundles}
        assert not _fits(record, records, avoid), (
            f"capacity idles that {record.placement_group_id} could use"
        )
        self.seen.add("kept off")


def _order(record):
    return -record.policy.priority, record.sequence


def _options(record):
    return record.scheduling_strategy


def _fits(record, others, avoid=()):
    """Each option has bundles of one size, and may ask for one rack."""
    free = {node_id: [1.0] * 4 for node_id in _RACKS if node_id not in avoid}
    for other in others:
        for bundle, grant in zip(other.bundles, other.grants, strict=True):
            size = _options(other)[other.active_option_index].bundles[0].resources["GPU"]
            for device in grant.devices if bundle.node_id in free else ():
                free[bundle.node_id][device] -= min(size, 1)
    for wanted in _options(record):
        size, room = wanted.bundles[0].resources["GPU"], Counter()
        for node_id, devices in free.items():
            copies = sum(left // size for left in devices) if size < 1 else devices.count(1) // size
            room[_RACKS[node_id] if wanted.topology else ""] += copies
        if max(room.values(), default=0) >= len(wanted.bundles):
            return True
    return False


def _expiry(record):
    return record.held_since + record.policy.time_limit - record.held_seconds
