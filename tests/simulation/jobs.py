"""One seed in which jobs run under faults, and their records are held against what really ran."""

import asyncio
from collections import defaultdict
from contextlib import contextmanager
from unittest.mock import patch

from gcs.store import Table
from gcs_protos.v1 import run_service_pb2 as pb
from gcs_protos.v1.job_pb2 import JobAttempt, JobRecord, RankStatus
from gcs_protos.v1.spec_pb2 import PlacementGroupSpec
from gcs_protos.v1.storage_pb2 import StoredJob
from gcs_protos.v1.work_pb2 import RunSpec
from tests.core.world import option
from tests.simulation.dialing import SimulatedDialer
from tests.simulation.ranks import WorkingAgent, scripted_ranks
from tests.simulation.simulation import Simulation

_NODES, _JOBS = 4, 7


class JobSimulation(Simulation):
    lifetimes = (0, 0.01, 1, 5, 5, 40, 1e9)

    def __init__(self, seed, verbose=False):
        super().__init__(seed, verbose)
        self.has_pools = False
        self.ranks = {}
        """The process of each rank that has started, by its job, attempt and number."""
        self.gave_way = set()
        """The jobs and attempts of which a node has said so."""
        self._dialer = None
        self._acknowledged = set()

    @contextmanager
    def started(self):
        def dial():
            self._dialer = SimulatedDialer(self, asyncio.get_running_loop())
            return self._dialer

        with (
            patch("gcs.server.jobs.controller.Dialer", dial),
            scripted_ranks(self),
            super().started(),
        ):
            yield

    def jobs(self, synced=False):
        read = (lambda table: self.disk.synced[table].items()) if synced else self.disk.read
        rows = (row for table in (Table.JOBS, Table.ENDED_JOBS) for row in read(table))
        return {job.job_id: job for job in (StoredJob.FromString(each).record for _, each in rows)}

    def note_start(self, process):
        job_id, number, _ = process.key
        self.note("start", *process.key)
        assert process.key not in self.ranks, "a rank was started twice"
        jobs = self.jobs(synced=True)
        job = jobs[job_id]
        assert number < job.attempt_count, "a rank started before its attempt was synced"
        earlier = {(id_, n) for id_, n, _ in self.ranks if id_ == job_id and n < number}
        assert len(earlier - self.gave_way) <= job.spec.max_restarts, "a restart too many"
        assert all(jobs[other].state == JobRecord.SUCCEEDED for other in job.after), "too early"
        if job.array_id and (limit := jobs[job.array_id].array.limit):
            live = [j for j in jobs.values() if j.array_id == job.array_id and not j.end_time]
            assert len(live) <= limit, "an array went past its limit"
        sharing = (j for j in jobs.values() if j.placement_group_id == job.placement_group_id)
        assert sum(bool(j.attempts) and not j.end_time for j in sharing) <= 1, "out of turn"
        self.ranks[process.key] = process

    # What users do

    def _requests(self):
        return {
            self.add_node: 4,
            self.submit: 8,
            self.cancel: 1.5,
            self.create_shared: 0.3,
            self.remove: 0.5,
            self.pause: 1,
            self.resume: 2,
            self.drain: 0.7,
            self.undrain: 1.5,
            self.idle: 10,
        }

    def idle(self):
        pass

    def add_node(self):
        if sum(len(agent.link.specs) for agent in self.agents) < _NODES:
            port = len(self.ports) + 1
            agent = self.ports[port] = WorkingAgent(self, port)
            self.agents.append(agent)
            agent.add_node()

    def create_shared(self):
        self._client().create(1)

    def submit(self):
        pick, client, jobs = self.random.choice, self._client(), self.jobs()
        if sum(not job.end_time for job in jobs.values()) >= _JOBS:
            return
        request = pb.SubmitJobRequest(
            spec=RunSpec(
                command=["work"], max_restarts=pick([0, 0, 1, 3]), stall_timeout=pick([0, 0, 0, 10])
            ),
            lease_id=pick(["", "", client.lease_id]),
            after=self._any(jobs) * pick([0, 0, 0, 1]),
        )
        if shared := self._any([id_ for id_ in self._live() if id_ not in jobs]) * pick([0, 1]):
            request.placement_group_id = shared[0]
        else:
            request.group.CopyFrom(self._group())
            request.array = pick(["", "", "", "", "0-2", "0-3%2"])
        client.write(request, self._check_submitted)

    def cancel(self):
        for job_id in self._any([id_ for id_, job in self.jobs().items() if not job.end_time]):
            kill = self.random.random() < 0.3
            self._client().write(pb.CancelJobRequest(job_id=job_id, kill=kill))

    def _group(self):
        pick = self.random.choice
        options = [
            option([{"CPU": pick([1, 1, 2])}] * pick([1, 2, 3]), pick(["PACK", "STRICT_SPREAD"]))
            for _ in range(pick([1, 2]))
        ]
        policy = {
            "priority": pick([0, 0, 1]),
            "preemptible": pick([False, True]),
            "upgrade": pick([False, True]),
            "repair_timeout": pick([0, 0, 20]),
            "grace_period": pick([0, 4, 30]),
            "time_limit": pick([None, None, None, 30]),
        }
        return PlacementGroupSpec(scheduling_strategy=options, policy=policy)

    def _check_submitted(self, response):
        assert response.job.job_id in self.jobs(synced=True), "a submission was not synced"
        self._acknowledged.add(response.job.job_id)

    # What goes wrong

    def faults(self):
        return {
            self.kill_agent: 0.5,
            self.retire_node: 0.3,
            self.kill_client: 0.3,
            self.cut: 1,
            self.cut_calls: 1.5,
            self.freeze: 0.3,
            self.crash: 1,
            self.fail_commit: 0.4,
        }

    def kill_agent(self):
        super().kill_agent()
        self._cut_calls(lambda agent: not agent.process.alive)

    def cut_calls(self):
        for agent in self._any(self.agents):
            if self.random.random() < 0.3:
                agent.unreachable_until = self.timeline.now + self.random.choice([5, 45])
            self._cut_calls(lambda other, agent=agent: other is agent)

    def crash(self):
        super().crash()
        self._cut_calls(lambda agent: True)

    def _cut_calls(self, chosen):
        for call in list(self._dialer.calls.values()):
            if chosen(call.agent):
                call.cut()

    # After the faults

    def _heal(self):
        self.healed, self.disk.failing = True, False
        thawed = max(peer.process.frozen_until for peer in (self.daemon, *self.agents))
        self.timeline.run_for(max(0, thawed - self.timeline.now) + 200)
        jobs, leases = self.jobs(), {client.lease_id for client in self.clients}
        assert self._acknowledged <= jobs.keys(), "a job was lost"
        for _, encoded in self.disk.read(Table.JOBS):
            assert StoredJob.FromString(encoded).lease_id in ("", *leases), (
                "a job outlives its client"
            )
        running = {key[:2] for key, process in self.ranks.items() if process.running}
        for job_id, number in running:
            job = jobs[job_id]
            assert not job.end_time and number == job.attempt_count - 1, "a rank was left running"
        for job in jobs.values():
            assert not (job.HasField("cancellation") and not job.end_time), "a job was not stopped"
        reasons = defaultdict(list)
        for job in (job for job in jobs.values() if not job.end_time):
            reasons[job.placement_group_id].append(job.reason)
        for said in reasons.values():
            assert not all("earlier jobs" in reason for reason in said), "nobody has the turn"

    def _empty(self):
        for job in self.jobs().values():
            if not (job.end_time or job.array_id):
                self._client().write(pb.CancelJobRequest(job_id=job.job_id))
        self.timeline.run_for(60)
        assert not self.disk.read(Table.JOBS), "a job never ends"
        assert not any(process.running for process in self.ranks.values()), (
            "a rank was left running"
        )
        assert not self._live().keys() & self.jobs().keys(), "a group outlives its job"
        for job in self.jobs().values():
            self.seen.add(f"job {JobRecord.State.Name(job.state)}")
            self._check_record(job)
            self._check_log(job)

    def _check_record(self, job):
        if job.HasField("array"):
            members = [each.state for each in self.jobs().values() if each.array_id == job.job_id]
            counts = [members.count(state) for state in JobRecord.State.values()[-3:]]
            assert counts == [job.array.succeeded, job.array.failed, job.array.cancelled]
        elif job.state == JobRecord.SUCCEEDED:
            assert job.attempts[-1].outcome == JobAttempt.SUCCEEDED
        for attempt in job.attempts:
            self.seen.add(f"attempt {JobAttempt.Outcome.Name(attempt.outcome)}")
            truths = [
                self.ranks.get((job.job_id, attempt.number, n)) for n in range(len(attempt.ranks))
            ]
            for rank, truth in zip(attempt.ranks, truths, strict=True):
                assert rank.state != RankStatus.RUNNING, "an ending was not reported"
                assert truth is None or rank.state != RankStatus.PENDING, "a start was denied"
                if truth and rank.HasField("exit_code"):
                    assert rank.exit_code == truth.exit_code, "an ending was made up"
            if attempt.outcome == JobAttempt.SUCCEEDED:
                assert all(truth and truth.exit_code == 0 for truth in truths), (
                    "success was made up"
                )
            elif attempt.outcome == JobAttempt.NOT_STARTED:
                assert not any(truths), "a start was denied"
            elif attempt.outcome == JobAttempt.FAILED and attempt.exit_code:
                assert any(truth and truth.exit_code for truth in truths), "a failure was made up"

    def _check_log(self, job):
        logged, after, more = defaultdict(list), None, True
        while more and (excerpt := self.spool.logs.read(job.job_id, after, pb.ReadRunLogRequest())):
            entries, after, more = excerpt
            for entry in (entry for entry in entries if entry.HasField("output")):
                logged[job.job_id, entry.attempt, entry.output.rank].append(entry.output.lines)
        sound = [
            a.process
            for a in self.agents
            if self._kept_in_touch(a) and not a.unreachable_until and a.offered
        ]
        for key, truth in self.ranks.items():
            if key[0] == job.job_id:
                assert logged[key] == truth.lines[: len(logged[key])], "output is out of order"
                assert truth.host not in sound or logged[key] == truth.lines, "output was lost"
