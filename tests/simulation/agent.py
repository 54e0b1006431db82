"""An agent: the real link and ledger, around nodes whose work only takes time."""

from concurrent.futures import Future

from gcs.agent.link.link import Link, new_node_id
from gcs.store import Table
from gcs_common.model.labels import ACCELERATOR_TYPE, POOL
from gcs_protos.v1.node_pb2 import Node, NodeSpec
from gcs_protos.v1.node_service_pb2 import EnrollAgentResponse
from tests.core import invariants
from tests.simulation.network import Line
from tests.simulation.timeline import Process


class Agent:
    """It handles its link's assignments, and checks each against what is safely on disk."""

    def __init__(self, simulation, port):
        self._simulation, self._random = simulation, simulation.random
        self.process = Process(simulation.timeline)
        self.line = Line(simulation, self.process)
        self.trouble = None
        """How it answers new bundles, if not with a confirmation: "refuse" or "ignore"."""
        self.held = {}
        """By node, and then by group."""
        self.offered = set()
        """The nodes that it has added and not retired, by their first ids."""
        self._retired = set()
        identity = EnrollAgentResponse(
            agent_id=new_node_id(), cluster_id=simulation.identity.cluster_id
        )
        with self.process.running():
            self.link = self._link(identity, port)
            self._beat()

    def _link(self, identity, port):
        return Link(self.line, identity, self, f"127.0.0.1:{port}")

    def add_node(self):
        pick = self._random.choice
        shared = self._simulation.has_pools and pick([False, True])
        zone = pick("ab")
        labels = {"zone": zone, "rack": zone + pick("12")} | ({POOL: "x"} if shared else {})
        if model := self._simulation.models.get(labels["rack"]):
            labels[ACCELERATOR_TYPE] = model
        resources = {"CPU": pick([2, 4, 4]), "GPU": pick([0, 0, 2])}
        spec = NodeSpec(
            node_id=new_node_id(), resources=resources, labels=labels, whole_loss=shared
        )
        self.offered.add(spec.node_id)
        self.link.add_nodes([spec])

    def retire_node(self):
        if self.link.specs:
            self._retired.add(node_id := self._random.choice(list(self.link.specs)))
            self.offered.discard(node_id)
            self.link.retire_nodes([node_id])

    def withhold(self, amounts):
        for spec in [spec for spec in self.link.specs.values() if spec.whole_loss]:
            spec.ClearField("resources_withheld")
            spec.resources_withheld.update(amounts)
            self.link.add_nodes([spec])

    def hold(self, holding):
        node_id, group_id = holding.node_id, holding.placement_group_id
        held = self.held.setdefault(node_id, {})
        old, new = _bundles(held.pop(group_id, None)), _bundles(holding)
        self._check_against_disk(holding, old - new)
        if not new:
            return None
        held[group_id] = holding
        invariants.check_no_overcommit(self.link.specs[node_id].resources, held.values())
        if self.trouble == "ignore":
            return Future()
        if self.trouble == "refuse" and new - old:
            (refusal := Future()).set_exception(RuntimeError("no"))
            return refusal
        key = (node_id, group_id, holding.epoch)
        return self._after([0, 0, 0, 0.05, 1], self._simulation.confirmed, key)

    def vacate(self, holding):
        key = (holding.node_id, holding.placement_group_id, holding.notice.notice_id)
        return self._after([0, 0.1, 3, 10, 100], self._simulation.vacated, key)

    def _after(self, delays, done, key):
        future = Future()
        future.add_done_callback(lambda _: done.add(key))
        if delay := self._random.choice(delays):
            self.process.call_later(delay, future.set_result, None)
        else:
            future.set_result(None)
        return future

    def _check_against_disk(self, holding, ended):
        """No power cut can bring back a bundle whose work has ended, or reuse an epoch."""
        record = self._simulation.synced_records().get(holding.placement_group_id)
        assert record and holding.epoch <= record.epoch, "a node was told of what was not synced"
        if not ended or holding.node_id in self._retired:
            return
        nodes = map(Node.FromString, self._simulation.disk.synced[Table.NODES].values())
        if any(node.alive and node.node_id == holding.node_id for node in nodes):
            kept = {(index, grant.epoch) for index, grant in enumerate(record.grants)}
            assert not ended & kept, "a node ended work whose end was not synced"

    def _beat(self):
        self.link._heartbeat()
        self.process.call_later(self.link._heartbeat_interval, self._beat)


def _bundles(holding):
    return {(bundle.bundle_index, bundle.epoch) for bundle in holding.bundles} if holding else set()
