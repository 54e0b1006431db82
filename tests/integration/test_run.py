"""Gangs of commands and functions, through `group.run`."""

import asyncio
import os
import socket
import sys

import pytest

import gcs_client
from gcs_client import RankFailed
from tests.integration.marks import is_running
from tests.integration.working import node_of
from tests.waiting import eventually

CPU = {"CPU": 1}


def variables(group, *names, **keywords):
    return group.run(lambda: tuple(os.environ[name] for name in names), **keywords)


def test_ranks_get_torchruns_variables(place):
    group = place([{"GPU": 2, "CPU": 4}] * 3 + [CPU])
    names = "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE GROUP_RANK OMP_NUM_THREADS"
    assert [" ".join(row) for row in variables(group, *names.split(), per="gpu")] == [
        *(f"{rank} 6 {rank} 4 0 2" for rank in range(4)),
        *(f"{rank + 4} 6 {rank} 2 1 2" for rank in range(2)),
    ]


@pytest.mark.parametrize(
    ("bundles", "per", "visible"),
    [
        ([{"GPU": 2}] * 2, "gpu", 4),
        ([CPU, {"GPU": 1}, {"GPU": 1}], "bundle", 2),
        ([{"GPU": 0.5}] * 2, "gpu", 1),
    ],
)
def test_local_rank_indexes_a_ranks_own_device(place, bundles, per, visible):
    group = place(bundles, "STRICT_PACK")
    rows = variables(group, "LOCAL_RANK", "CUDA_VISIBLE_DEVICES", "GCS_DEVICES", per=per)
    (listed,) = {row[1] for row in rows}
    assert len(set(listed.split(","))) == len(listed.split(",")) == visible
    for local_rank, _, own in rows:
        assert not own or listed.split(",")[int(local_rank)] == own.split(",")[0]


def test_ranks_meet_at_the_master_address(place):
    def meet():
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        if gcs_client.context().rank:
            gcs_client.barrier()
            with socket.create_connection(address) as peer:
                return peer.send(b"hello")
        with socket.create_server(address) as server:
            gcs_client.barrier()
            return server.accept()[0].recv(5)

    assert place([CPU] * 2, "STRICT_SPREAD").run(meet) == [b"hello", 5]


def test_a_command_gets_its_arguments_variables_and_folder_as_given(place, capsys, tmp_path):
    script = 'echo "$1 $WORD $GCS_BUNDLE_INDEX $PWD"; printf "\\377 no end" >&2'
    command = ["sh", "-c", script, "sh", "$(not run)"]
    assert place([CPU] * 2).run(command, env={"WORD": "a b"}, cwd=tmp_path) == [0, 0]
    out, err = (sorted(text.splitlines()) for text in capsys.readouterr())
    assert out == [f"[rank {n}] $(not run) a b {n} {tmp_path}" for n in range(2)]
    assert err == [f"[rank {n}] \ufffd no end" for n in range(2)]


def test_much_output_arrives_whole_and_in_order(place, capsys):
    place([CPU]).run("seq -f %0100.0f 300000")
    lines = capsys.readouterr().out.splitlines()
    assert [int(line[9:]) for line in lines] == list(range(1, 300_001))


def test_one_failed_rank_stops_the_rest_and_spends_a_restart(place, marks):
    script = """
        if [ $RANK = 1 ]; then
            until [ -s $GCS_RESTART_COUNT ]; do sleep 0.01; done; echo >> failures; exit 7
        fi
        echo $$ > $GCS_RESTART_COUNT; exec sleep 600
    """
    with pytest.raises(RankFailed, match=r"rank 1 on node .* exited with code 7") as raised:
        place([CPU] * 2, "STRICT_SPREAD").run(script, cwd=marks.folder, max_restarts=1)
    assert (raised.value.rank, raised.value.exit_code) == (1, 7)
    assert not is_running(marks.wait(0)) and (marks.folder / "failures").read_text() == "\n\n"


def test_a_functions_exception_is_raised(place):
    with pytest.raises(ZeroDivisionError):
        place([CPU] * 2).run(lambda: 1 / gcs_client.context().rank)


def test_what_cannot_start_says_why(place, capsys):
    group = place([CPU] * 2, "STRICT_SPREAD")
    with pytest.raises(RankFailed, match="code 127"):
        group.run(["no-such-program"])
    assert "cannot run 'no-such-program'" in capsys.readouterr().err
    with pytest.raises(gcs_client.FailedPrecondition, match="no folder '/no/such'"):
        group.run(["true"], cwd="/no/such")
    for work, keywords, place_named in [
        ([], {}, "command"),
        (" ", {}, "command"),
        (5, {}, "command"),
        (["a\0"], {}, "NUL"),
        (["true"], {"per": "node"}, "per"),
        (["true"], {"per": "gpu"}, "no option of the group has a GPU"),
        (["true"], {"env": {"A": 1}}, "env"),
        (["true"], {"env": {"A=": ""}}, "env"),
        (["true"], {"max_restarts": 0.5}, "max_restarts"),
        (["true"], {"notice_signal": "SIGNONE"}, "notice_signal"),
    ]:
        with pytest.raises(gcs_client.InvalidArgument, match=place_named):
            group.run(work, **keywords)
    assert group.run([sys.executable, "-c", "import gcs_client; gcs_client.barrier()"]) == [0, 0]


def test_runs_and_tasks_take_turns_in_a_bundle(place, marks, background):
    group = place([CPU] * 2, "STRICT_SPREAD")
    with group.executor(bundle_index=1) as pool:
        pool.submit(lambda: (marks.hold("task"), marks.set("task-done")))
        marks.wait("task")

        def rank():
            marks.set("rank")
            gcs_client.barrier()
            return marks.has("task-done")

        runs = [background(group.run, rank) for _ in range(2)]
        marks.wait("rank")
        marks.set("go")
        assert [run.result() for run in runs] == [[True, True]] * 2


def test_cancelling_an_asyncio_run_ends_its_ranks(two_nodes, marks):
    async def main():
        async with await gcs_client.aio.connect(two_nodes.address, token=two_nodes.token) as client:
            group = await client.placement_group([CPU])
            running = asyncio.create_task(group.run(lambda: marks.hold("rank")))
            pid = await asyncio.to_thread(marks.wait, "rank")
            running.cancel()
            with pytest.raises(asyncio.CancelledError):
                await running
            assert not is_running(pid)
            assert await group.run(["true"]) == [0]

    asyncio.run(main())


def test_removing_the_group_ends_the_run(place, marks, background):
    group = place([CPU])
    run = background(group.run, lambda: marks.hold("rank"), max_restarts=5)
    marks.wait("rank")
    place.client.remove_placement_group(group)
    assert type(run.exception()) is gcs_client.GroupRemoved


def test_a_gang_is_launched_again_after_each_loss_until_no_restart_is_left(
    gcs_cluster, client, marks, background
):
    def train():
        context = gcs_client.context()
        marks.hold(f"{context.restart_count}-{context.rank}-of-{context.world_size}")

    nodes = gcs_cluster.add_nodes(3, {"CPU": 1, "big": 1})
    small = gcs_cluster.add_node(CPU)
    group = client.placement_group(
        [{"CPU": 1, "big": 1}] * 2, fallback_options=[{"bundles": [CPU]}], repair_timeout=0.5
    )
    run = background(group.run, train, max_restarts=2)
    survivor = marks.wait("0-0-of-2")
    marks.wait("0-1-of-2")
    node_of(group, nodes, 1).kill()
    marks.wait("1-0-of-2"), marks.wait("1-1-of-2")
    assert not is_running(survivor)
    for node in nodes:
        node.kill()
    marks.wait("2-0-of-1")
    small.kill()
    assert type(run.exception()) is gcs_client.NodeLost
    assert "max_restarts is 2" in str(run.exception())


def test_a_connection_that_drops_and_returns_costs_a_run_nothing(
    node_relay, client, marks, background, capsys
):
    def count():
        for n in range(3):
            print(n)
            marks.hold(n, until=f"cut-{n}")

    run = background(client.placement_group([CPU]).run, count)
    for n in range(3):
        marks.wait(n)
        eventually(lambda n=n: node_relay.connections > n)
        node_relay.cut()
        marks.set(f"cut-{n}")
    assert run.result() == [None]
    assert capsys.readouterr().out == "[rank 0] 0\n[rank 0] 1\n[rank 0] 2\n"
