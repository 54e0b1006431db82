"""One seed: a cluster under faults, then healed, then emptied."""

import hashlib
import math
from collections import Counter
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

from gcs.server.auth.identity import Identity
from gcs.server.jobs.spool import Spool
from gcs.server.settings import Settings
from gcs.store import Table
from gcs_protos.v1 import group_service_pb2 as groups
from gcs_protos.v1 import node_service_pb2 as nodes
from gcs_protos.v1.autoscaler_service_pb2 import GetPendingGangResourceRequestsRequest
from gcs_protos.v1.group_pb2 import Notice
from gcs_protos.v1.group_pb2 import PlacementGroupTableData as Record
from tests.core import invariants
from tests.simulation.agent import Agent
from tests.simulation.client import Client
from tests.simulation.daemon import Daemon
from tests.simulation.disk import Disk
from tests.simulation.network import Pipe
from tests.simulation.oracle import Oracle
from tests.simulation.sandbox import sandboxed
from tests.simulation.timeline import Timeline

_NODES, _GROUPS = 6, 9
_LONGEST_RECOVERY = 2000
_TEMPOS = ([0, 0, 0.002, 0.01, 0.1, 1, 4], [0, 0.001, 0.002, 0.004, 0.01, 0.03, 0.5], [0.003, 1, 6])
"""The pauses between actions: mixed, short enough to race with messages, or long as the timers."""


class Simulation:
    """`events` counts requests, faults, delivered frames and the turns of the daemon's loop."""

    def __init__(self, seed, verbose=False):
        self.random = random = Random(seed)
        self.timeline, self.disk = Timeline(random), Disk(random)
        self.settings = Settings(
            lease_silence=30,
            retention=1e6,
            busy_poll=0,
            max_grace_period=random.choice([600, 10]),
            min_runtime=random.choice([0, 0, 3]),
        )
        self.slow, self.has_pools = seed % 2 == 1, seed % 5 == 0
        self.lateness = random.choice([0, 0, 0.01, 0.05])
        """The share of frames that take seconds."""
        self.models = {}
        """The GPU model of each rack."""
        self.healed = False
        self.skew = 0.0
        """How far ahead the daemon's clock is."""
        self.agents, self.clients, self.ports = [], [], {}
        self.confirmed, self.vacated, self.doomed = set(), set(), set()
        self.events, self.seen, self.trace = 0, set(), hashlib.sha256()
        self._verbose, self._names = verbose, count()

    def run(self, actions=300):
        # Each seed leaves some faults out, so that others get to show their slower effects.
        weights = self._requests() | {
            fault: weight * self.random.choice([0, 1, 1, 3])
            for fault, weight in self.faults().items()
        }
        pauses = self.random.choice(_TEMPOS)
        with self.started():
            for action in self.random.choices(list(weights), list(weights.values()), k=actions):
                self.note(action.__name__)
                self.seen.add(action.__name__)
                action()
                self.timeline.run_for(self.random.choice(pauses))
            self._heal()
            self._empty()
        return self

    @contextmanager
    def started(self):
        with sandboxed(self), TemporaryDirectory() as folder:
            self.spool = Spool(Path(folder), self.settings)
            self.identity = Identity(self.disk)
            self.daemon = Daemon(self)
            self.clients = [Client(self), Client(self)]
            yield
            self.spool._file.close()

    def note(self, *what):
        self.events += 1
        self._trace(what)

    def note_commit(self, record):
        """Note what the scheduler did, so that a test can show that it did all that it can."""
        state = Record.State.Name(record.state)
        reasons = [Notice.Reason.Name(move.reason) for move in (record.notice, record.planned_move)]
        self.seen.update([state, *reasons])
        self.seen.update(field.name for field, _ in record.ListFields())
        placed = [bundle.node_id[:4] for bundle in record.bundles]
        self._trace((record.name, state, record.epoch, placed, *reasons))

    def new_name(self):
        return f"n{next(self._names)}"

    def namespace(self):
        return ""

    def latency(self):
        late = not self.healed and self.random.random() < self.lateness
        return self.random.uniform(0, 12 if late else 0.004)

    def pipe(self, sender, receiver):
        return Pipe(self, receiver)

    def connected(self, one, other):
        """Whether the network lets two processes open a connection."""
        return True

    def synced_records(self):
        records = map(invariants.read, self.disk.synced[Table.GROUPS].values())
        return {record.placement_group_id: record for record in records}

    def _trace(self, what):
        line = f"{self.timeline.now:.6f} {' '.join(map(str, what))}"
        self.trace.update(line.encode())
        if self._verbose:
            print(line)

    # What users and operators do

    def _requests(self):
        return {
            self.add_node: 6,
            self.create: 8,
            self.remove: 4,
            self.pause: 1,
            self.resume: 2,
            self.drain: 1.5,
            self.undrain: 1.5,
            self.cordon: 0.5,
            self.uncordon: 1,
            self.read: 0.5,
        }

    def add_node(self):
        if sum(len(agent.link.specs) for agent in self.agents) >= _NODES:
            return
        if not self.agents or self.random.random() < 0.6:
            port = len(self.ports) + 1
            self.ports[port] = Agent(self, port)
            self.agents.append(self.ports[port])
        self.agents[-1].add_node()

    def create(self):
        if len(self._live()) < _GROUPS:
            self._client().create(self.random.choice([1, 1, 2, 3]))

    def remove(self):
        self._client().remove(self._any(self._live()))

    def pause(self):
        for group_id in self._any(self._live()):
            self._client().write(groups.PausePlacementGroupRequest(placement_group_id=group_id))

    def resume(self):
        for group_id in self._any([id_ for id_, r in self._live().items() if r.pause_requested]):
            self._client().write(groups.ResumePlacementGroupRequest(placement_group_id=group_id))

    def drain(self):
        for node_id in self._any(self.daemon.auditor.nodes):
            seconds = self.random.choice([0, 10, 60])
            self._client().write(nodes.DrainNodeRequest(node_id=node_id, deadline_seconds=seconds))

    def undrain(self):
        known = self.daemon.auditor.nodes.values()
        for node in self._any([node for node in known if node.HasField("drain_deadline")]):
            self._client().write(nodes.UndrainNodeRequest(node_id=node.node_id))

    def cordon(self):
        for node_id in self._any(self.daemon.auditor.nodes):
            self._client().write(nodes.CordonNodeRequest(node_id=node_id))

    def uncordon(self):
        for node in self._any([n for n in self.daemon.auditor.nodes.values() if n.cordoned]):
            self._client().write(nodes.UncordonNodeRequest(node_id=node.node_id))

    def read(self):
        self._client().call(GetPendingGangResourceRequestsRequest())
        for group_id in self._live():
            self._client().call(groups.ExplainPlacementGroupRequest(name_or_id=group_id))

    # What goes wrong

    def faults(self):
        return {
            self.kill_agent: 0.7,
            self.retire_node: 1,
            self.trouble_agent: 0.7,
            self.withhold: self.has_pools,
            self.kill_client: 0.2,
            self.cut: 1,
            self.repeat: 1,
            self.freeze: 0.4,
            self.crash: 0.4,
            self.fail_commit: 0.3,
        }

    def kill_agent(self):
        for agent in self._any(self.agents):
            self.agents.remove(agent)
            agent.process.kill()
            agent.line.cut()

    def retire_node(self):
        for agent in self._any(self.agents):
            agent.retire_node()

    def trouble_agent(self):
        for agent in self._any(self.agents):
            agent.trouble = self.random.choice(["refuse", "ignore", None, None])

    def withhold(self):
        pick = self.random.choice
        for agent in self._any(self.agents):
            agent.withhold({"CPU": pick([0, 1, 3]), "GPU": pick([0, 0.5, 1])})

    def kill_client(self):
        client = self.clients.pop(0)
        client.process.kill()
        client.line.cut()
        self.clients.append(Client(self))

    def cut(self):
        line = self.random.choice(self.agents + self.clients).line
        line.cut()
        if self.random.random() < 0.4:
            line.partitioned_until = self.timeline.now + self.random.choice([5, 20])

    def repeat(self):
        for agent in self._any(self.agents):
            if agent.line.stream:
                agent.line.stream.repeat()

    def freeze(self):
        """To a process that thaws, its clock has jumped."""
        frozen = self.random.choice([self.daemon, self.daemon, *self._any(self.agents)])
        frozen.process.freeze(seconds := self.random.choice([2, 20, 20, 400]))
        if frozen is self.daemon and self.random.random() < 0.8:
            self.timeline.run_for(seconds)

    def crash(self):
        if self.daemon.process.alive:
            self.daemon.process.kill()
            self.disk.cut_power()
            for peer in self.agents + self.clients:
                peer.line.cut()
            self.timeline.at(self.timeline.now + self.random.choice([0.1, 1, 20]), self._restart)

    def fail_commit(self):
        self.disk.failing = True

    def _restart(self):
        self.skew += self.random.choice([0, 0, 0, -3600, -2, 2, 3600])
        self.daemon = Daemon(self)

    # After the faults

    def _heal(self):
        self.healed, self.disk.failing = True, False
        for agent in self.agents:
            agent.trouble = None
            agent.withhold({})
        thawed = max(peer.process.frozen_until for peer in (self.daemon, *self.agents))
        self.timeline.run_for(max(0, thawed - self.timeline.now) + 2 * self.settings.lease_silence)
        self._judge()
        records = self.synced_records().values()
        names = Counter(record.name for record in records)
        assert max(names.values(), default=1) == 1, "a creation took effect twice"
        leases = {"", *(client.lease_id for client in self.clients)}
        kept = {"", *(client.lease_id for client in self.clients if self._kept_in_touch(client))}
        for record in records:
            if record.state != Record.REMOVED:
                assert record.lease_id in leases, f"{record.name} outlives its client"
            elif "time limit" in record.removal_cause:
                assert record.held_seconds >= record.policy.time_limit - 1e-3, "it had time left"
            elif record.lease_id in kept:
                assert record.placement_group_id in self.doomed, f"{record.name} was lost"
        for agent in filter(self._kept_in_touch, self.agents):
            assert agent.offered == set(agent.link.specs), "a node was declared dead for nothing"

    def _kept_in_touch(self, peer):
        """Whether nothing worse befell it than broken connections and the daemon's absence."""
        return not (self.lateness or peer.line.partitioned_until or peer.process.frozen_until)

    def _empty(self):
        """Remove what is placed, so that each group in turn has the cluster to itself."""
        while live := self._live():
            self._client().remove([id_ for id_, r in live.items() if r.bundles] or list(live))
            self._judge()

    def _judge(self):
        self.timeline.run_for(1)
        deadline = self.timeline.now + _LONGEST_RECOVERY
        books = self.daemon.auditor
        # What is due much later is the lapse of a reservation.
        while (books.scheduler.wake_at or math.inf) < books.now + _LONGEST_RECOVERY or books.busy:
            assert self.timeline.now < deadline, "the scheduler never comes to rest"
            self.timeline.run_for(2)
        self.timeline.run_for(0.1)
        Oracle(books.live_records().values(), books.nodes.values()).check(bool(books.quotas))
        held = {
            node_id: {group_id: _without_secret(h) for group_id, h in by_group.items()}
            for agent in self.agents
            for node_id in agent.link.specs
            for by_group in [agent.held.get(node_id, {})]
        }
        assert held == books.held, "the nodes and the daemon disagree"

    def _live(self):
        return self.daemon.auditor.live_records()

    def _client(self):
        return self.random.choice(self.clients)

    def _any(self, things):
        """A list of one of them, if there is one."""
        return self.random.sample(list(things), min(1, len(things)))


def _without_secret(holding):
    holding.ClearField("secret_digest")
    return holding
