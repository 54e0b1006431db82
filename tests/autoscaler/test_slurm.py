"""Against a real slurmctld, and a slurmd for each node."""

from tests.slurm import run_slurm


def test_slurm_runs_a_job_on_two_nodes_and_has_no_way_out():
    with run_slurm({"a": "CPUs=4 Gres=gpu:2", "b": "CPUs=4 Gres=gpu:2"}) as slurm:
        said = 'echo "$SLURMD_NODENAME $CUDA_VISIBLE_DEVICES"'
        lines = slurm.run("srun", "--nodes=2", "--gres=gpu:2", "sh", "-c", said).splitlines()
        assert sorted(lines) == ["a 0,1", "b 0,1"]
        assert slurm.run("ip", "-brief", "link", "show", "up").split()[::4] == ["lo"]
