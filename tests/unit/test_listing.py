"""What the command line and the dashboard both work out from records."""

import pytest

from gcs.listing import jobs, teams
from gcs.listing.nodes import free_gpus
from gcs.listing.search import has_all, words_of
from gcs_protos.v1.job_pb2 import JobRecord
from gcs_protos.v1.node_pb2 import Node
from gcs_protos.v1.quota_pb2 import TeamStatus

H, A = "GPU:H100", "GPU:A100"


@pytest.mark.parametrize(
    ("guarantee", "held", "borrowed"),
    [
        ({}, {"GPU": 2, H: 2, "CPU": 9}, {"GPU": 2, H: 2}),
        # An unused guarantee of one model does not cover another.
        ({"GPU": 8, A: 8}, {"GPU": 2, H: 2}, {"GPU": 2, H: 2}),
        ({"GPU": 8}, {"GPU": 6, H: 3, A: 3}, {"GPU": 0, H: 0, A: 0}),
        ({"GPU": 8, A: 2}, {"GPU": 9, H: 7, A: 2}, {"GPU": 1, H: 1, A: 0}),
        ({"GPU": 4}, {"GPU": 6, H: 3, A: 3}, {"GPU": 2}),
    ],
)
def test_what_is_beyond_a_guarantee_is_borrowed(guarantee, held, borrowed):
    team = TeamStatus(effective_guarantee=guarantee, held=held)
    assert teams.borrowed(team, {"GPU"}) == borrowed
    assert teams.borrowed(team, set()) == {}


def test_a_gpu_that_is_shared_reserved_or_on_a_closed_node_is_not_free():
    node = Node(alive=True, gpus_available=[1, 1, 0.5, 0.5], resources_available={"GPU": 3})
    assert free_gpus(node) == 2
    node.resources_reserved["GPU"] = 2
    assert free_gpus(node) == 1
    node.cordoned = True
    assert free_gpus(node) == 0


@pytest.mark.parametrize(
    ("typed", "found"),
    [
        ("RAIN nlp", True),
        ("42", False),
        ("42abcdef", True),
        ("42abcdef01", True),
        ("cdef0123", False),
    ],
)
def test_words_are_looked_for_in_names_and_never_inside_ids(typed, found):
    assert has_all(words_of(typed), "nlp/train", "42abcdef0123") == found


@pytest.mark.parametrize(
    ("record", "seconds"),
    [
        ({}, None),
        ({"start_time": 10, "end_time": 40}, 30),
        ({"start_time": 10, "attempts": [(9, 10, 12), (50, 0, 51), (60, 61, 64)]}, 5),
        ({"start_time": 10, "attempts": [(30, 31, 33)]}, 22),
    ],
    ids=["not started", "an array", "waiting again", "early attempts dropped"],
)
def test_a_job_runs_only_during_its_attempts(record, seconds):
    times = "launch_time", "start_time", "end_time"
    attempts = [dict(zip(times, each, strict=True)) for each in record.get("attempts", ())]
    assert jobs.run_seconds(JobRecord(**record | {"attempts": attempts})) == seconds


def test_the_name_of_a_member_finds_its_array():
    array = JobRecord(job_id="a" * 24, name="sweep", namespace="nlp", array={"size": 4})
    single = JobRecord(job_id="b" * 24, name="sweep", namespace="nlp")
    assert jobs.search([array, single], "nlp/sweep_3") == [array]
    assert jobs.search([array, single], "_3") == []
