"""Which option is shown to an autoscaler that reads only one."""

from gcs.ray.rotation import Rotation
from gcs_protos.v1.autoscaler_report_pb2 import OptionReport
from gcs_protos.v1.demand_pb2 import GangResourceRequest
from gcs_protos.v1.explanation_pb2 import Explanation


def gang(group_id="g", allowed=(0, 1, 2), **fields):
    return GangResourceRequest(
        placement_group_id=group_id, kind="NEW", options=[{}] * 3, allowed_options=allowed, **fields
    )


def after(rotation, gangs, now, infeasible=(), booting=False):
    rotation.hear(infeasible, booting, now)
    rotation.update(gangs, now)
    return {group_id: entry.index for group_id, entry in rotation.shown.items()}


def test_each_allowed_option_gets_its_turn_and_then_the_first_again():
    rotation = Rotation(patience=60, limit=10)
    shown = [after(rotation, [gang()], now, {"g"})["g"] for now in range(5)]
    assert shown == [0, 1, 2, 0, 1]


def test_an_option_stays_while_machines_boot_but_not_for_ever():
    rotation = Rotation(patience=60, limit=10)
    after(rotation, [gang()], 0)
    assert after(rotation, [gang()], 59) == {"g": 0}
    assert after(rotation, [gang()], 60) == {"g": 1}
    assert after(rotation, [gang()], 600, booting=True) == {"g": 1}
    assert after(rotation, [gang()], 720, booting=True) == {"g": 2}


def test_groups_that_cannot_be_served_make_room_for_later_ones():
    rotation, gangs = Rotation(patience=60, limit=1), [gang("a", [0]), gang("b", [0])]
    assert after(rotation, gangs, 0) == {"a": 0}
    assert after(rotation, gangs, 1, {"a"}) == {"b": 0}


def test_a_repair_comes_before_a_move_and_a_claim_needs_nothing():
    repair = gang(missing={}, active_option_index=1, may_move=True)
    assert after(Rotation(60, 10), [repair, gang("claimed", claimed=True)], 0) == {"g": 1}


def test_patience_is_ended_only_for_an_option_that_the_present_nodes_could_never_hold():
    rotation, gangs = Rotation(patience=60, limit=10), [gang("busy", [0]), gang("absent", [0])]
    after(rotation, gangs, 0)
    after(rotation, gangs, 1, {"busy", "absent"})
    verdicts = {"busy": "FITS_LATER", "absent": "INFEASIBLE"}
    reports = rotation.reports(lambda id_: Explanation(options=[{"verdict": verdicts[id_]}]))
    assert {report.placement_group_ids[0]: report.status for report in reports} == {
        "busy": OptionReport.BLOCKED,
        "absent": OptionReport.UNOBTAINABLE,
    }
