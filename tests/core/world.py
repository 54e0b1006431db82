"""Stands in for the daemon, the store and the nodes, and checks the invariants after every step."""

from itertools import count

from gcs.core import GroupSpec, Scheduler, SchedulerSettings
from gcs.core.slicing import run_to_end
from gcs_common.model.nodes import parse_node
from gcs_common.model.quotas import parse_quota
from gcs_common.model.requirements import parse_requirements
from gcs_protos.v1 import spec_pb2
from gcs_protos.v1.demand_pb2 import GangResourceRequest
from gcs_protos.v1.group_pb2 import Notice
from gcs_protos.v1.group_pb2 import PlacementGroupTableData as Record
from gcs_protos.v1.node_pb2 import HoldingReport, NodeSpec, NodeStatus
from gcs_protos.v1.quota_pb2 import Quota
from tests.core import invariants


def cpu(*amounts):
    """A bundle for each amount."""
    return [{"CPU": amount} for amount in amounts]


def gpu(*amounts):
    return [{"GPU": amount} for amount in amounts]


def option(bundles, strategy=None, on=None, topology=None, **fields):
    """`on` is one selector for all bundles, or a list with one for each."""
    selectors = on if isinstance(on, list) else [on] * len(bundles)
    return spec_pb2.SchedulingOption(
        bundles=[
            spec_pb2.BundleSpec(resources=bundle, label_selector=selector)
            for bundle, selector in zip(bundles, selectors, strict=True)
        ],
        strategy=strategy,
        topology=[{"label": k, "strategy": s} for k, s in (topology or {}).items()],
        **fields,
    )


def at(node_id, bundles):
    return option(bundles, on={"ray.io/node-id": node_id})


def requirements(*options, **policy):
    """Each option is an `option(...)`, or just its bundles."""
    options = [option(given) if isinstance(given, list) else given for given in options]
    return parse_requirements(
        spec_pb2.PlacementGroupSpec(scheduling_strategy=options, policy=policy)
    )


class Handle:
    """A group, as its latest stored record has it."""

    def __init__(self, world, group_id):
        self.world, self.id = world, group_id

    def __getattr__(self, field):
        return getattr(self.record, field)

    @property
    def record(self):
        return invariants.read(self.world.records[self.id])

    @property
    def state(self):
        return Record.State.Name(self.record.state)

    @property
    def option(self):
        return self.record.active_option_index if self.record.bundles else None

    @property
    def nodes(self):
        return [bundle.node_id for bundle in self.record.bundles]

    @property
    def reason(self):
        """Why its work is being asked to stop, if it is."""
        return Notice.Reason.Name(self.notice.reason) if self.record.HasField("notice") else None

    def explain(self):
        return self.world.scheduler.explain(self.id, self.world.now)


class World(invariants.Books):
    """Each action is followed by steps until the scheduler rests, unless `autostep` is off."""

    def __init__(self, **settings):
        super().__init__()
        self.settings, self.now = SchedulerSettings(**settings), 1000.0
        self.scheduler = Scheduler(self.settings, self.now)
        self.silent, self.refusing = set(), set()
        """Nodes that do not answer, and that refuse what they are assigned."""
        self.working = set()
        """Groups whose work does not stop when it is given notice."""
        self.autostep = True
        self.decisions = []
        self.sequence = count(1)
        self._unanswered = []

    def add_node(self, node_id, labels=None, whole_loss=False, **resources):
        spec = NodeSpec(node_id=node_id, resources=resources, labels=labels, whole_loss=whole_loss)
        node = parse_node(spec)
        node.sequence = next(self.sequence)
        self.do(self.scheduler.add_node, node)

    def add_nodes(self, node_ids, labels=None, **resources):
        for node_id in node_ids:
            self.add_node(node_id, labels, **resources)

    def create(
        self, *options, name="", namespace="default", owner="", working=False, array_id="", **policy
    ):
        sequence = next(self.sequence)
        asked = requirements(*options, **policy)
        new = GroupSpec(f"g{sequence}", sequence, name, namespace, "", asked, owner, array_id)
        if working:
            self.working.add(new.id)
        self.do(self.scheduler.create, [new])
        return Handle(self, new.id)

    def remove(self, group):
        self.do(self.scheduler.remove, group.id, "removed by its owner")

    def pause(self, group):
        self.do(self.scheduler.pause, group.id)

    def resume(self, group):
        self.do(self.scheduler.resume, group.id)

    def kill(self, *node_ids):
        for node_id in node_ids:
            self.scheduler.node_died(node_id, "killed")
        self.do()

    def drain(self, node_id, seconds=None, only_if_idle=False):
        self.do(self.scheduler.drain, node_id, seconds, only_if_idle)

    def undrain(self, node_id):
        self.do(self.scheduler.undrain, node_id)

    def set_quota(self, namespace, **fields):
        self.quotas[namespace] = quota = parse_quota(Quota(namespace=namespace, **fields))
        self.do(self.scheduler.set_quotas, [quota])

    def remove_quota(self, namespace):
        del self.quotas[namespace]
        self.do(self.scheduler.set_quotas, [], [namespace])

    def cordon(self, node_id):
        self.do(self.scheduler.cordon, node_id)

    def uncordon(self, node_id):
        self.do(self.scheduler.uncordon, node_id)

    def set_health(self, node_id, failure):
        self.do(self.scheduler.set_status, node_id, NodeStatus(health_failure=failure))

    def fail_gpu(self, node_id, position):
        """Have a node report a fault in one GPU, or in none."""
        count = len(self.scheduler.node_record(node_id).gpus_available)
        gpus = [{"fault": "Xid 79" * (index == position)} for index in range(count)]
        self.do(self.scheduler.set_status, node_id, NodeStatus(gpus=gpus))

    def enable_gpu(self, node_id, position):
        self.do(self.scheduler.enable_gpu, node_id, position)

    def fail(self, group, node_id=None):
        """Have a group's job fail, with a restart left."""
        self.do(self.scheduler.work_failed, group.id, node_id or group.nodes[0])

    def fail_for_good(self, group):
        """Have a group's job fail, with no restart left."""
        self.scheduler.work_failed_for_good(group.id, group.nodes[0])
        self.remove(group)

    def succeed(self, group):
        self.scheduler.work_succeeded(group.id, group.nodes)
        self.remove(group)

    def withhold(self, node_id, **amounts):
        self.do(self.scheduler.set_external_usage, node_id, amounts)

    def set_reachable(self, node_id, reachable):
        self.scheduler.set_reachable(node_id, reachable)
        if reachable:
            self._unanswered += self.scheduler.assignments(node_id)
        self.do()

    def finish_work(self, group):
        self.working.discard(group.id)
        self._unanswered += [held[group.id] for held in self.held.values() if group.id in held]
        self.do()

    def wait(self, seconds):
        """Let time pass, waking the scheduler only when it asked to be woken."""
        end = self.now + seconds
        self.settle()
        while (wake_at := self.scheduler.wake_at) is not None and wake_at <= end:
            self.now = wake_at
            self.scheduler.advance(self.now)
            self.settle()
        self.now = end
        self.scheduler.advance(end)

    def restart(self, attach=True, downtime=0):
        self.now += downtime
        self.scheduler = Scheduler(self.settings, self.now, *self.stored())
        self.step()
        for node_id in list(self.nodes) if attach else ():
            self.set_reachable(node_id, True)

    def demand(self):
        return [GangResourceRequest.FromString(r) for r in self.scheduler.demand(self.now)]

    def plan(self, *options, **policy):
        return run_to_end(self.scheduler.plan(requirements(*options, **policy), "default"))

    def free(self, node_id):
        return dict(self.scheduler.node_record(node_id).resources_available)

    def do(self, event=None, *arguments):
        if event:
            event(*arguments)
        if self.autostep:
            self.settle()

    def settle(self):
        for _ in range(10_000):
            self.answer()
            if not self.step().busy and not self._unanswered:
                return invariants.check_rest(self)
        raise AssertionError("the scheduler never rests")

    def step(self):
        decisions = self.scheduler.step()
        self.decisions.append(decisions)
        records = {change.spec.id: change.record for change in decisions.groups}
        self.follow(records, decisions.nodes, decisions.assignments)
        self._unanswered += [
            h for h in decisions.assignments if h.bundles and h.node_id in self.held
        ]
        invariants.check_step(self)
        return decisions

    def answer(self):
        """Have the nodes answer the holdings that they have been sent."""
        holdings, self._unanswered = self._unanswered, []
        for holding in holdings:
            if holding.node_id not in self.silent:
                group_id = holding.placement_group_id
                report = HoldingReport(
                    node_id=holding.node_id,
                    placement_group_id=group_id,
                    epoch=holding.epoch,
                    refusal="no" if holding.node_id in self.refusing else "",
                    vacated_notice_id=0 if group_id in self.working else holding.notice.notice_id,
                )
                self.scheduler.report(report)
