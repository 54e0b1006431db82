"""How a node brings what it holds into line with the daemon's record."""

from gcs.agent.link.assignments import AssignmentTable
from gcs_protos.v1.node_pb2 import Holding
from gcs_protos.v1.node_service_pb2 import AttachAgentResponse


def assignment(group, *epochs):
    bundles = [{"bundle_index": index, "epoch": epoch} for index, epoch in enumerate(epochs)]
    epoch = max(epochs, default=0)
    return Holding(node_id="n", placement_group_id=group, bundles=bundles, epoch=epoch)


def news(table, *holdings, synced=False):
    instructions = table.instructions(AttachAgentResponse(holdings=holdings, synced=synced))
    return [each for each in instructions if table.apply(each)[1]]


def test_the_opening_list_takes_effect_only_when_whole_and_releases_come_first():
    table = AssignmentTable()
    table.nodes["n"] = {}
    news(table, assignment("kept", 1), assignment("gone", 1), assignment("moved", 1), synced=True)

    table.reopen()

    assert news(table, assignment("new", 1), assignment("moved", 3)) == []
    assert news(table, assignment("kept", 1), synced=True) == [
        assignment("gone"),
        assignment("moved"),
        assignment("new", 1),
        assignment("moved", 3),
    ]
    assert news(table, assignment("kept", 1), assignment("never held")) == []
