"""One seed in which endless gangs run, the network is cut in one place, and the cut heals."""

import asyncio
from collections import defaultdict
from itertools import product
from types import SimpleNamespace
from unittest.mock import patch

from gcs.server.settings import Settings
from gcs_protos.v1.history_pb2 import GroupEvent
from gcs_protos.v1.node_service_pb2 import DrainNodeRequest
from gcs_protos.v1.run_service_pb2 import SubmitJobRequest
from gcs_protos.v1.spec_pb2 import PlacementGroupSpec
from gcs_protos.v1.work_pb2 import RunSpec
from tests.core.world import option
from tests.simulation.daemon import Daemon
from tests.simulation.jobs import JobSimulation
from tests.simulation.machines import FencedAgent, Machine, ResendingPipe

_SECONDS = (2, 6, 9, 11, 12, 13, 14, 16, 20, 28, 50, 70, 70)
"""How long a fault lasts. Most end near a deadline."""
_STEP = 0.25
SHAPES = ("both ways", "outwards", "inwards", "from the daemon alone", "some links")


class CutSimulation(JobSimulation):
    lifetimes = (1e9,)

    def __init__(self, seed, verbose=False, fenced=True):
        super().__init__(seed, verbose)
        self.settings = Settings(busy_poll=0)
        self.seed, self.fenced, self.slow, self.lateness = seed, fenced, False, 0
        pick = self.random.choice
        count, racks = pick([1, 2, 2, 3, 3, 4, 6, 9, 12]), pick([2, 3, 4])
        self.machines = [Machine(self, number, number % racks) for number in range(count)]
        self.home = pick([Machine(self, count, pick([0, racks])), self.machines[0]])
        """The daemon's machine, which may have nodes too."""
        self.standby = pick([None, None, Machine(self, count + 1, racks)])
        self.dropped = set()
        """The senders and receivers between which nothing gets through."""
        self.spared = []
        """The agents that have no cause to freeze."""
        self.margins = []
        """For how long each rank had been frozen when a later attempt started."""
        self._stalled = {}

    def run(self, script=None):
        """`script` is called with the running cluster, in place of the seed's own fault."""
        clock = SimpleNamespace(monotonic=lambda: asyncio.get_running_loop().machine.clock())
        try:
            with patch("gcs.agent.link.fencer.time", clock), self.started():
                self._populate()
                faults = list(self.faults())
                fault = faults[self.seed % len(faults)]
                self._see(fault.__name__)
                if script:
                    script(self)
                else:
                    fault(self.random.choice(_SECONDS))
                self.dropped.clear()
                self._pass(50)
                self._check_recovery()
        except AssertionError as error:
            error.add_note(f"To replay: make simulate ARGS='--seed {self.seed} --cuts 1 --verbose'")
            raise
        return self

    # The network

    def pipe(self, sender, receiver):
        return ResendingPipe(self, sender, receiver)

    def flows(self, sender, receiver):
        return (self._machine_of(sender), self._machine_of(receiver)) not in self.dropped

    def connected(self, one, other):
        return self.flows(one, other) and self.flows(other, one)

    def servers(self):
        """What is behind each of the daemon's addresses."""
        others = [SimpleNamespace(machine=self.standby, alive=True)] if self.standby else []
        return [self.daemon.process, *others]

    def _machine_of(self, process):
        """Clients sit beside the daemon."""
        return getattr(process, "machine", self.home)

    def _keep_alive(self):
        """gRPC gives up a connection whose pings go unanswered."""
        now, patience = self.timeline.now, 5 if self.standby else 15
        for caller in [*(agent.line for agent in self.agents), *self._dialer.calls.values()]:
            if (stream := caller.stream) is None or self.connected(caller.process, stream.server):
                self._stalled.pop(stream, None)
            elif now - self._stalled.setdefault(stream, now) > patience:
                caller.process.call_soon(lambda c=caller, s=stream: c.stream is s and s.abandon())

    # What goes wrong

    def faults(self):
        return (
            self.cut_node,
            self.cut_rack,
            self.cut_daemons_machine,
            self.cut_node,
            self.cut_rack,
            self.cut_daemons_machine,
            self.stop_daemon,
            self.hang_daemon,
            self.hang_agent,
        )

    def cut_node(self, seconds):
        busy = self._busy_agent().machine
        self._cut_nodes([busy], seconds)

    def cut_rack(self, seconds):
        rack = self._busy_agent().machine.rack
        self._cut_nodes([m for m in self._everything() if m.rack == rack], seconds)

    def cut_daemons_machine(self, seconds):
        shape = self._cut([self.home], ("both ways", "both ways", *SHAPES[1:3], "some links"))
        if shape != "some links" and len(set(self.machines) - {self.home}) != 1:
            self.spared = [agent for agent in self.agents if agent.machine is not self.home]
        if self.standby and seconds > 4:
            self._pass(4)
            self._replace_daemon(0, fail_over=True)
            seconds -= 4
        self._pass(seconds)

    def stop_daemon(self, seconds):
        self.spared = self.agents
        self._replace_daemon(seconds)

    def hang_daemon(self, seconds):
        self.spared = self.agents
        self.daemon.process.freeze(seconds)
        self._pass(seconds)

    def hang_agent(self, seconds):
        (hung := self._busy_agent()).process.freeze(seconds)
        self.spared = [agent for agent in self.agents if agent is not hung]
        self._pass(seconds)

    def _cut_nodes(self, machines, seconds):
        shape = self._cut(machines, SHAPES)
        if self.home not in machines:
            self.spared = [agent for agent in self.agents if agent.machine not in machines]
        self._pass(before := self.random.uniform(0, min(seconds, 20)))
        meanwhile = self.random.choice(["nothing", "nothing", "restart", "drain"])
        self._see(f"meanwhile {meanwhile}")
        if meanwhile == "restart":
            # With peers out of reach as well, a node may not be able to tell that from a cut.
            self.spared = []
            self._replace_daemon(self.random.choice([0.5, 5, 20]), fail_over=bool(self.standby))
        elif meanwhile == "drain":
            self._drain(next((a for a in self.agents if a.machine in machines), self.agents[0]))
        self._pass(seconds - before)
        alone = len(machines) == 1 and self.home not in machines
        if alone and shape != "some links" and meanwhile == "nothing" and seconds > 20:
            known = {node.address for node in self.daemon.auditor.nodes.values()}
            assert not any(machines[0].host + ":" in each for each in known), "it is never given up"

    def _cut(self, inside, shapes):
        self._see(shape := self.random.choice(shapes))
        outside = [machine for machine in self._everything() if machine not in inside]
        if shape == "from the daemon alone":
            outside = [machine for machine in outside if machine is self.home]
        outwards, inwards = list(product(inside, outside)), list(product(outside, inside))
        links = {"outwards": outwards, "inwards": inwards}.get(shape, outwards + inwards)
        self.dropped = {x for x in links if shape != "some links" or self.random.random() < 0.5}
        self.note("dropped", *(link for link in links if link in self.dropped))
        return shape

    def _replace_daemon(self, seconds, fail_over=False):
        self.daemon.process.kill()
        self.daemon.process.machine = self.home
        for peer in self.agents + self.clients:
            peer.line.cut()
        self._cut_calls(lambda agent: True)
        self._pass(seconds)
        if fail_over:
            self._see("failover")
            self.home, self.standby = self.standby, self.home
        self.skew += self.random.choice([0, -3600, 3600])
        self.daemon = Daemon(self)

    def _drain(self, agent):
        for node_id in agent.link.specs:
            self._client().write(DrainNodeRequest(node_id=node_id, deadline_seconds=0))

    def _everything(self):
        return list(dict.fromkeys(filter(None, [*self.machines, self.home, self.standby])))

    def _busy_agent(self):
        return self.random.choice(list(self._executing())).host.agent

    # What is checked

    def note_start(self, process):
        super().note_start(process)
        self._check_one_incarnation()
        for (job_id, attempt, _), old in self.ranks.items():
            if job_id == process.key[0] and attempt < process.key[1] and not old.killed:
                self.margins.append(old.host.agent.frozen_for)
                self._see("replaced while frozen")

    def note_thaw(self, agent):
        assert agent not in self.spared, "work was frozen without cause"
        self.note("thaw", agent.machine)
        self._check_one_incarnation()

    def _executing(self):
        running = (process for process in self.ranks.values() if not process.killed)
        return (process for process in running if process.host.agent.frozen_for < 0)

    def _check_one_incarnation(self):
        attempts = defaultdict(set)
        for process in self._executing():
            attempts[process.key[0]].add(process.key[1])
        assert all(len(each) == 1 for each in attempts.values()), "two incarnations run at once"

    def _check_recovery(self):
        assert all(agent.frozen_for < 0 for agent in self.agents), "work was left frozen"
        jobs, running = self.jobs(), [process.key for process in self._executing()]
        assert all(jobs[id_].attempt_count == n + 1 for id_, n, _ in running), "a rank was left"
        if "meanwhile drain" not in self.seen:
            assert len(running) == sum(self._sizes), "a gang does not run"
        if len(self.spared) == len(self.agents) and "meanwhile drain" not in self.seen:
            assert all(job.attempt_count == 1 for job in jobs.values()), "a gang was restarted"
        for record in self._live().values():
            self.seen.update(GroupEvent.Kind.Name(event.kind) for event in record.history)

    # The rest

    def _populate(self):
        pick = self.random.choice
        for machine in self.machines:
            for _ in range(pick([1, 1, 1, 2])):
                port = len(self.ports) + 1
                self.agents.append(self.ports.setdefault(port, FencedAgent(self, port, machine)))
                self.agents[-1].add_node()
                self._pass(self.random.uniform(0, 0.5))
        self._sizes = []
        while (room := max(1, len(self.agents) // 2) - sum(self._sizes)) > 0:
            self._sizes.append(size := min(room, pick([1, 1, 2, 3])))
            group = PlacementGroupSpec(
                scheduling_strategy=[option([{"CPU": 1}] * size, "PACK")],
                policy={"repair_timeout": pick([0, 20]), "grace_period": pick([0, 4, 30])},
            )
            spec = RunSpec(command=["train"], max_restarts=100)
            self._client().write(SubmitJobRequest(spec=spec, group=group))
        self._pass(self.random.uniform(4, 20))

    def _pass(self, seconds):
        while seconds > 0:
            self.timeline.run_for(min(seconds, _STEP))
            seconds -= _STEP
            self._keep_alive()
            assert all(a.frozen_for < 0 for a in self.spared), "work was frozen without cause"

    def _see(self, what):
        self.note(what)
        self.seen.add(what)
