"""Clusters that many tests look at, and none changes in a way that another would see."""

import sys
from contextlib import closing, contextmanager

from gcs.agent.link.link import Link, NoWork, enroll, new_node_id
from gcs.testing import LocalCluster
from gcs_common.model.labels import ACCELERATOR_TYPE
from gcs_common.transport.connection import Connection
from gcs_common.transport.target import Target
from gcs_protos.v1.autoscaler_report_pb2 import AutoscalerReport
from gcs_protos.v1.node_pb2 import NodeSpec
from tests.waiting import eventually

MARKUP = "<img src=x onerror=alert(1)>"
DEAF = "trap '' TERM USR1 USR2; echo up; while :; do sleep 1; done"
FAILS_ONCE = f"""
import os, sys
if os.environ["GCS_RESTART_COUNT"] == "0" and os.environ["RANK"] == "1":
    sys.exit(3)
print("rank", os.environ["RANK"], "says {MARKUP}")
print("10%\\r\\x1b[32m100%\\x1b[0m")
"""


@contextmanager
def named_nodes(cluster):
    """Gives a function that adds a simulated node with any fields, and returns its id."""
    connection = Connection(Target.discover(cluster.address, cluster.token))
    with closing(Link(connection, enroll(connection).result(), NoWork())) as link:

        def add(name, resources, **fields):
            spec = NodeSpec(node_id=new_node_id(), name=name, resources=resources, **fields)
            link.add_nodes([spec]).result()
            return spec.node_id

        yield add


def placed(group):
    assert group.wait()
    return group


@contextmanager
def troubled():
    """A small cluster with a long queue, and with nodes, groups and jobs in every kind of state."""
    with LocalCluster(starvation_after=0) as cluster, named_nodes(cluster) as add:
        admin, nlp = cluster.client(), cluster.client(namespace="nlp")
        cluster.user = admin.create_token("ann", "user", namespace="nlp")
        cluster.reader = admin.create_token("reader", "read-only")
        gpus = [
            {"utilization": busy, "memory_used": 8 << 30, "memory_total": 80 << 30}
            for busy in (0.9, 0.1)
        ]
        cluster.ids = ids = {
            "bare": add("bare", {}),
            "large": add("large", {"memory": 1 << 40}),
            "measured": add("measured", {"GPU": 2}, status={"gpus": gpus}),
            "sick": add("sick", {"disk": 1}, status={"health_failure": "the disk is full"}),
            "emptied": add("emptied", {"disk": 1}),
            "real": cluster.add_node({"CPU": 4, "slot": 1}).id,
        }
        admin.drain_node(ids["emptied"], 3600)
        placed(admin.placement_group([{"memory": 48 << 30}], name="cache"))
        placed(admin.placement_group([{"GPU": 1}], name="half"))
        admin.placement_group([{"GPU": 2}], name="whole")
        ladder = {"bundles": [{"TPU": 1}], "fallback_options": [{"bundles": [{"CPU": 0.5}]}]}
        admin.placement_groups([{"name": f"w{i}", "bundles": [{"TPU": 1}]} for i in range(804)])
        kinds = [{"TPU": 1}, {"TPU": 2}, {"TPU": 3}, {"TPU": 4}]
        nlp.placement_group(kinds, name="run-42")
        placed(nlp.placement_group(**ladder, name="rising", upgrade=True))

        twin, _ = cluster.add_nodes(2, {"twin": 1}, simulated=True)
        placed(nlp.placement_group([{"twin": 1}] * 2, name="pair", repair_timeout=3600))
        twin.kill()
        ids["dead"] = twin.id

        command = [sys.executable, "-c", FAILS_ONCE]
        assert nlp.submit(command, [{"CPU": 1}] * 2, name="train", max_restarts=1).result() == 0
        deaf = admin.submit(
            ["sh", "-c", DEAF], [{"slot": 1}], name="deaf", preemptible=True, grace_period=600
        )
        read = admin.api.read_run_log
        eventually(lambda: any(e.output.lines for page in read(deaf.id) for e in page.entries))
        admin.placement_group([{"slot": 1}], name="urgent", priority=1)
        yield cluster
        admin.api.cancel_job(deaf.id, kill=True).result()


@contextmanager
def large():
    """Two teams on 500 GPU nodes in twelve zones. Only two H100s are wholly free."""
    with LocalCluster() as cluster:
        for zone in range(1, 13):
            labels = {ACCELERATOR_TYPE: "H100", "zone": f"zone-{zone}"}
            cluster.add_nodes(40, {"GPU": 8}, labels, simulated=True)
        cluster.add_nodes(20, {"GPU": 8}, {ACCELERATOR_TYPE: "A100"}, simulated=True)
        admin = cluster.client()
        admin.set_quota("nlp", guarantee={"GPU:H100": 3000, "GPU:A100": 16})
        limits = {"limit": {"GPU": 1000}, "owner_limit": {"GPU": 900}}
        admin.set_quota("vision", guarantee={"GPU:H100": 800}, **limits)
        h100 = {"bundle_label_selector": {ACCELERATOR_TYPE: "H100"}, "preemptible": True}
        nlp, vision = cluster.client(namespace="nlp"), cluster.client(namespace="vision")
        placed(nlp.placement_group([{"GPU": 8}] * 400, name="pretrain", **h100))
        placed(vision.placement_group([{"GPU": 8}] * 79, name="video", **h100))
        placed(vision.placement_group([{"GPU": 5}, {"GPU": 0.5}], name="odd", **h100))
        launches = [{"status": "LAUNCHING", "detail": f"launch {n}"} for n in range(1, 27)]
        admin.api.report_autoscaler(AutoscalerReport(name="cloud", options=launches), 600).result()
        yield cluster
