"""What a launch gives training frameworks, and what it says when that will not do."""

import logging

import pytest

GPUS = "echo $CUDA_VISIBLE_DEVICES $LOCAL_RANK $LOCAL_WORLD_SIZE $GROUP_RANK"


def lines(capsys):
    return [line.split()[2:] for line in sorted(capsys.readouterr().out.splitlines())]


@pytest.mark.parametrize(
    ("gpus", "command"), [(2, GPUS), (1, f"{GPUS} # torchrun x.py"), (1, f"{GPUS} # bash train.sh")]
)
def test_ranks_that_start_their_own_processes_see_only_their_own_gpus(place, capsys, gpus, command):
    place([{"GPU": gpus}] * 2, "STRICT_PACK").run(command)
    (first, *numbers), (second, *more) = lines(capsys)
    assert (numbers, more) == (["0", "1", "0"], ["0", "1", "1"])
    assert len({*first.split(","), *second.split(",")}) == 2 * gpus == 2 * len(first.split(","))


def test_a_nested_torchrun_is_told_of_its_peers(place, capsys):
    names = [
        "NNODES",
        "NODE_RANK",
        "NPROC_PER_NODE",
        "MASTER_ADDR",
        "MASTER_PORT",
        "SIGNALS_TO_HANDLE",
    ]
    script = "echo " + " ".join(f"$PET_{name}" for name in names)
    script += (
        " $MASTER_ADDR $MASTER_PORT $OMP_NUM_THREADS $TORCH_ELASTIC_SHUTDOWN_TIMEOUT # torchrun"
    )
    group = place([{"GPU": 4, "CPU": 8}] * 2, grace_period=90)
    group.run(script, notice_signal="USR1")
    for rank, (*counts, host, port, signals, master, at, threads, wait) in enumerate(lines(capsys)):
        assert (counts, host, port) == (["2", str(rank), "4"], master, at)
        assert signals.endswith("SIGUSR1") and (threads, wait) == ("2", "90")
    assert rank == 1


@pytest.mark.parametrize(
    ("bundles", "per", "command", "said"),
    [
        ([{"GPU": 4}], "bundle", "true", "add --per gpu"),
        ([{"GPU": 1}] * 7, "gpu", "true", "ranks. Lightning will fail"),
        ([{"GPU": 0.5}] * 2, "gpu", "true", "share a GPU, which NCCL refuses"),
        ([{"GPU": 2}], "gpu", ": torchrun x.py", "Leave out --per gpu"),
        ([{"CPU": 1}] * 2, "bundle", ": bin/torchrun --standalone x.py", "--standalone keeps"),
        ([{"GPU": 4}] * 2, "bundle", ": python -m torch.distributed.run x.py", None),
        ([{"GPU": 4}] * 2, "gpu", "true", None),
    ],
)
def test_a_launch_says_what_will_go_wrong(place, caplog, bundles, per, command, said):
    place(bundles).run(command, per=per)
    warnings = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert [said in warning for warning in warnings] == [True] * bool(said)
