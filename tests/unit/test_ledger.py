"""How a node brings what it holds into line with the daemon's record."""

from gcs.agent.link.ledger import Ledger
from gcs_protos.v1.node_pb2 import Holding
from gcs_protos.v1.node_service_pb2 import AttachAgentResponse


def holding(group, *epochs):
    bundles = [{"bundle_index": index, "epoch": epoch} for index, epoch in enumerate(epochs)]
    epoch = max(epochs, default=0)
    return Holding(node_id="n", placement_group_id=group, bundles=bundles, epoch=epoch)


def news(ledger, *holdings, synced=False):
    instructions = ledger.instructions(AttachAgentResponse(holdings=holdings, synced=synced))
    return [each for each in instructions if ledger.apply(each)[1]]


def test_the_opening_list_takes_effect_only_when_whole_and_releases_come_first():
    ledger = Ledger()
    ledger.nodes["n"] = {}
    news(ledger, holding("kept", 1), holding("gone", 1), holding("moved", 1), synced=True)

    ledger.reopen()

    assert news(ledger, holding("new", 1), holding("moved", 3)) == []
    assert news(ledger, holding("kept", 1), synced=True) == [
        holding("gone"),
        holding("moved"),
        holding("new", 1),
        holding("moved", 3),
    ]
    assert news(ledger, holding("kept", 1), holding("never held")) == []
