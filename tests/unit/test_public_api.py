"""The client's names: alike in both flavours, and stable in pickles and tracebacks."""

import inspect
import pickle
import subprocess
import sys
import traceback
from pathlib import Path

import pytest

import gcs_client
from gcs_client import aio
from gcs_client.target import Address, Target, Token


def members(kind):
    return {name: member for name, member in inspect.getmembers(kind) if not name.startswith("_")}


def parameters(member):
    return inspect.signature(member).parameters if callable(member) else None


@pytest.mark.parametrize("name", ["Client", "PlacementGroup"])
def test_the_asyncio_classes_have_the_same_members_and_parameters(name):
    blocking, awaiting = members(getattr(gcs_client, name)), members(getattr(aio, name))
    assert blocking.keys() == awaiting.keys()
    for member in blocking:
        assert parameters(blocking[member]) == parameters(awaiting[member]), member


def test_all_ways_to_make_a_client_take_the_same_parameters():
    for other in (aio.connect, gcs_client.Client, aio.Client):
        assert parameters(other) == parameters(gcs_client.connect)


def test_errors_and_contexts_go_by_their_documented_names():
    assert traceback.format_exception_only(gcs_client.NodeLost("x")) == ["gcs_client.NodeLost: x\n"]
    for thing in (gcs_client.NotFound("x"), gcs_client.Context, gcs_client.context):
        assert b"gcs_common" not in pickle.dumps(thing)


def test_what_version_0_1_0_pickled_loads_in_a_new_process():
    code = """
import pickle, sys
old = pickle.load(sys.stdin.buffer)
import gcs_client
assert type(old["handle"]) is gcs_client.PlacementGroup
assert type(old["aio_handle"]) is gcs_client.aio.PlacementGroup
assert (old["handle"].id, old["handle"].name) == ("0123abcd", "train")
assert old["handle"].options == (old["option"],)
assert pickle.loads(again := pickle.dumps(old["handle"])) == old["handle"]
assert b"gcs_common" not in again
assert type(old["local_error"]) is gcs_client.TryAgain
assert type(old["wire_error"]) is gcs_client.NotFound
assert old["context"] is gcs_client.context
"""
    sample = (Path(__file__).parent / "samples/0.1.0.pickle").read_bytes()
    subprocess.run([sys.executable, "-c", code], input=sample, check=True)


def test_a_target_and_its_parts_load_in_a_process_that_has_imported_nothing():
    target = Target((Address.parse("127.0.0.1:7420"),), Token("secret", b"root"))
    for value in (target, target.token):
        code = "import pickle, sys; print(repr(pickle.load(sys.stdin.buffer)))"
        loaded = subprocess.check_output([sys.executable, "-c", code], input=pickle.dumps(value))
        assert loaded.decode().strip() == repr(value)


def test_a_worker_and_its_tasks_do_without_grpc_and_protobuf():
    code = """
import sys, gcs.agent.execution.worker_main, gcs_client
gcs_client.context, gcs_client.TryAgain
assert not {"grpc", "google.protobuf"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True)
