"""What running work is told before a planned move, and what follows."""

import signal
import sys

import pytest

import gcs_client
from gcs_client import PlacementGroupTableData as Record
from tests.integration.marks import is_running
from tests.waiting import eventually

CPU = {"CPU": 1}
LONG = 3600
SAVER = """if True:
    import os, signal, sys
    from tests.integration.marks import Marks
    marks, number = Marks(sys.argv[1]), int(sys.argv[2])
    name = f"{os.environ['GCS_RESTART_COUNT']}-{os.environ['RANK']}"
    def save(*_):
        marks.hold(f"saving-{name}", until="saved")
        sys.exit(int(os.environ["RANK"]))
    signal.signal(number, save)
    if name.startswith("0"):
        marks.hold(name)
"""


def paused(group):
    return group.table().state == Record.PAUSED


@pytest.mark.parametrize(
    ("number", "wrapper"),
    [(signal.SIGTERM, []), (signal.SIGUSR1, ["sh", "-c", '"$@"; exit $?', "sh"])],
)
def test_commands_save_under_a_pause_and_are_launched_again_for_free(
    place, marks, background, number, wrapper, request
):
    group = place([CPU] * 2, "STRICT_SPREAD", grace_period=LONG)
    command = [*wrapper, sys.executable, "-c", SAVER, marks.folder, str(int(number))]
    keywords = {"notice_signal": number} if wrapper else {}
    run = background(group.run, command, cwd=request.config.rootpath, **keywords)
    marks.wait("0-0"), marks.wait("0-1")
    group.pause()
    savers = marks.wait("saving-0-0"), marks.wait("saving-0-1")
    assert not paused(group) and all(map(is_running, savers))
    marks.set("saved")
    eventually(lambda: paused(group))
    assert not run.done()
    group.resume()
    assert run.result() == [0, 0]


@pytest.mark.parametrize(
    "wrapping",
    [
        '"$@" 2>&1 | tee log',
        'exec > >(tee log) 2>&1; "$@"; echo "went on"',
        'echo data | "$@" | cat | cat > log',
        'trap "echo tidied" EXIT; sh -c \'"$@" | tee log; :\' sh "$@"',
        'trap "echo trapped" TERM; "$@" | tee log',
        'trap exit TERM; "$@" > log & wait',
        '"$1" -c \'import subprocess as s, sys; child = s.Popen(sys.argv[1:], stdout=s.PIPE); '
        'open("log", "wb").write(child.stdout.read())\' "$@"',
        'export P="$1" T="$3"; printf \'"$P" -c "$T" > log\\necho went on\\n\' | bash',
        'timeout 600 sh -c \'"$@" > log; :\' sh "$@"',
    ],
)
def test_notice_reaches_a_program_however_a_script_wraps_it(place, marks, wrapping):
    trainer = """if True:
        import os, pathlib, signal, subprocess, sys, time
        helper = subprocess.Popen(["sleep", "600"], start_new_session=True)
        signal.signal(signal.SIGTERM, lambda *_: pathlib.Path("saving").write_text("1"))
        pathlib.Path("ready").write_text("1")
        while not os.path.exists("saved"):
            time.sleep(0.01)
        print("saved" if helper.poll() is None else "its helper was killed")
        helper.kill()
    """
    command = ["bash", "-c", wrapping, "bash", sys.executable, "-c", trainer]
    job = place.client.submit(command, cwd=marks.folder, grace_period=LONG)
    marks.wait("ready")
    job.cancel()
    marks.wait("saving")
    assert job.state() == "RUNNING"
    marks.set("saved")
    job.result(60)
    assert (marks.folder / "log").read_text() == "saved\n" and "went on" not in job.logs()


def test_a_function_moves_to_the_better_option_when_it_has_saved(
    gcs_cluster, client, marks, background
):
    def train():
        context = gcs_client.context()
        if context.option_index:
            marks.set("on-fallback")
            assert context.notice.wait()
        return context.option_index, context.world_size

    gcs_cluster.add_node(CPU)
    group = client.placement_group(
        [{"CPU": 2}] * 2, fallback_options=[{"bundles": [CPU]}], upgrade=True, grace_period=LONG
    )
    run = background(group.run, train)
    marks.wait("on-fallback")
    gcs_cluster.add_node({"CPU": 4})
    assert run.result() == [(0, 2), (0, 2)]


def test_a_function_that_finishes_without_heeding_the_notice_is_complete(place, marks, background):
    group = place([CPU], grace_period=LONG)
    run = background(group.run, lambda: marks.hold("rank"))
    marks.wait("rank")
    group.pause()
    marks.set("go")
    assert run.result() == ["rank"]
    eventually(lambda: paused(group))


def test_a_gang_that_outstays_its_notice_spends_a_restart(place, marks, background):
    group = place([CPU], grace_period=0.1)
    stubborn = "trap '' TERM; echo $$ > $GCS_RESTART_COUNT; exec sleep 600"
    run = background(group.run, stubborn, cwd=marks.folder, max_restarts=1)
    for launch in range(2):
        pid = marks.wait(launch)
        group.pause()
        eventually(lambda: paused(group))
        group.resume()
        assert group.wait() and not is_running(pid)
    assert type(run.exception()) is gcs_client.GroupMoved


def test_a_task_finishes_under_notice_and_the_next_waits_for_the_next_placement(place, marks):
    def save():
        marks.set("running")
        return gcs_client.context().notice.wait()

    group = place([CPU], grace_period=LONG)
    epoch = group.placement().epoch
    with group.executor() as pool:
        saving, following = pool.submit(save), pool.submit(gcs_client.context)
        marks.wait("running")
        group.pause()
        assert saving.result() is True
        eventually(lambda: paused(group))
        assert not following.done()
        group.resume()
        assert following.result().epoch > epoch


def test_a_withdrawn_notice_lets_work_go_on(place, marks):
    def watch():
        notice = gcs_client.context().notice
        marks.set("running")
        notice.wait()
        marks.set("noticed")
        eventually(lambda: not notice.is_set())
        return marks.hold("cleared")

    group = place([{"CPU": 2}], grace_period=LONG)
    epoch = group.placement().epoch
    with group.executor() as pool:
        watching = pool.submit(watch)
        marks.wait("running")
        group.pause()
        marks.wait("noticed")
        held_back = pool.submit(gcs_client.context)
        eventually(lambda: not held_back.running())
        assert not held_back.done()
        group.resume()
        assert held_back.result().epoch == epoch
        marks.set("go")
        assert watching.result() == "cleared"


def test_a_gang_that_a_withdrawn_notice_half_ended_is_launched_again(place, marks, background):
    def train():
        context = gcs_client.context()
        if not context.restart_count:
            marks.set(context.rank)
            context.notice.wait()
            if context.rank:
                marks.hold("staying")
        return context.restart_count

    group = place([CPU] * 2, "STRICT_SPREAD", grace_period=LONG)
    run = background(group.run, train)
    first, _ = marks.wait(0), marks.wait(1)
    group.pause()
    marks.wait("staying")
    eventually(lambda: not is_running(first))
    group.resume()
    assert run.result() == [1, 1]
