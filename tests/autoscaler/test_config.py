import subprocess
import sys

import pytest

from gcs.autoscaler.config import load
from gcs_common.model.errors import InvalidArgument

GOOD = """\
provider: {type: local}
idle_timeout: 300
node_types:
  h100:
    resources: {CPU: 32, GPU: 8, memory: 16Gi}
    labels: {ray.io/accelerator-type: H100, spot: no, driver: 1.10, rack: 007}
    min: 0
    max: 4
    price: 30
"""


@pytest.fixture
def file(tmp_path):
    return tmp_path / "autoscaler.yaml"


def test_values_are_read_as_they_were_meant(file):
    file.write_text(GOOD.replace("300", "5m").replace("provider: {type: local}\n", ""))
    config = load(file)
    kind = config.node_types["h100"]
    assert (config.provider.type, config.idle_timeout) == ("local", 300)
    assert (kind.resources["memory"], kind.max, kind.price) == (16 << 30, 4, 30)
    assert list(kind.labels.values()) == ["H100", "no", "1.10", "007"]


def test_options_of_sbatch_stay_as_they_were_typed(file):
    given = "{time: 1:30, --account: 007, mem_per_cpu: 1.10, exclusive: true, mem: false, qos: no}"
    file.write_text(GOOD.replace("local", f"slurm, sbatch: {given}"))
    assert load(file).provider.sbatch == {
        "time": "1:30",
        "account": "007",
        "mem-per-cpu": "1.10",
        "exclusive": True,
        "mem": False,
        "qos": "no",
    }


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("time: 4:00:00", "4:00:00"),
        ("time: 2-12", "2-12"),
        ("time: 90", "90"),
        ("time: UNLIMITED", "UNLIMITED"),
        ("time: 1h30m", "90"),
        ("time-min: 90s", "2"),
        ("mem: 16Gi", "16G"),
        ("mem-per-gpu: 500MiB", "500M"),
        ("exclusive: yes", True),
        ("exclusive: No", False),
        ("exclusive: user", "user"),
        ("chdir: ~/runs/", "/home/ann/runs/"),
        ("comment: costs $5 ~ a/b", "costs $5 ~ a/b"),
    ],
)
def test_this_files_own_forms_become_those_of_sbatch(file, monkeypatch, typed, meant):
    monkeypatch.setenv("HOME", "/home/ann")
    file.write_text(GOOD.replace("local", f"slurm, sbatch: {{{typed}}}"))
    assert list(load(file).provider.sbatch.values()) == [meant]


@pytest.mark.parametrize("start", ["~", "$HOME", "${HOME}"])
def test_a_path_may_begin_as_in_a_shell(file, monkeypatch, start):
    def provider(text):
        file.write_text(GOOD.replace("local", text))
        return load(file).provider

    monkeypatch.setenv("HOME", "/home/ann")
    slurm = provider(f"slurm, state_dir: '{start}/x', command: ['{start}/x', 'echo $HOME', $0]")
    assert slurm.command == ["/home/ann/x", "echo $HOME", "$0"]
    paths = [
        slurm.state_dir,
        provider(f"local, log_dir: '{start}/x'").log_dir,
        provider(f"kubernetes, image: i, kubeconfig: '{start}/x'").kubeconfig,
    ]
    assert list(map(str, paths)) == ["/home/ann/x"] * 3


@pytest.mark.parametrize(
    ("old", "new", "error"),
    [
        ("idle_timeout", "idle_timout", ":2: idle_timout: is not a known key; did you mean"),
        ("price", "prize", ":9: node_types.h100.prize: is not a known key; did you mean 'price'?"),
        ("price: 30", "max: 5", ":9: max: is given twice, first on line 8"),
        ("min: 0", "min: 5", ":7: node_types.h100.min: is 5, which is above max (4)"),
        ("    max: 4\n", "", ":4: node_types.h100.max: is missing"),
        ("max: 4", "max: 1.5", ":8: node_types.h100.max: is '1.5', must be a whole number"),
        ("price: 30", "price: -1", ":9: node_types.h100.price: is '-1', must be greater"),
        ("GPU: 8", "GPU: 0.5", ":5: node_types.h100.resources.GPU: GPU is 0.5, but a node has"),
        ("GPU: 8", "cpu: 8", ":5: node_types.h100.resources: CPU is given twice"),
        ("{CPU: 32, GPU: 8, memory: 16Gi}", "{CPU: 0}", ":5: node_types.h100.resources: offers"),
        ("H100", "H 100", ":6: node_types.h100.labels.ray.io/accelerator-type: the value 'H 100'"),
        ("  h100:", "  h/100:", ":4: node_types.h/100: the value 'h/100' must be"),
        ("local", "locl", ":1: provider.type: 'locl' is no provider; did you mean 'local'?"),
        ("local", "local, image: x", ":1: provider.image: is not a known key"),
        ("local", "''", ":1: provider.type: '' is no provider"),
        ("local", "kubernetes", ":1: provider.image: is missing"),
        ("local", "slurm, sbatch: {nodes: 2}", ":1: provider.sbatch.nodes: is for the autoscaler"),
        ("local", "slurm, sbatch: {p: gpu}", ":1: provider.sbatch.p: must be the long name"),
        ("local", "slurm, sbatch: {gres: [a]}", ":1: provider.sbatch.gres: must be text"),
        ("local", "slurm, sbatch: {partition: gpu,long}", ":1: provider.sbatch.long: must be text"),
        ("local", "slurm, sbatch: {time: 1.5}", ":1: provider.sbatch.time: is '1.5', must be a"),
        ("local", "slurm, sbatch: {time: 4 hours}", ":1: provider.sbatch.time: is '4 hours', must"),
        ("local", "slurm, sbatch: {error: e}", ":1: provider.sbatch.error: is for the autoscaler"),
        ("local", "slurm, sbatch: {signal: USR1@90}", ":1: provider.sbatch.signal: is for the"),
        ("local", "slurm, setup: '#SBATCH -A lab'", ":1: provider.setup: has a #SBATCH line"),
        ("local", "slurm, state_dir: $UNSET/x", ":1: provider.state_dir: begins with $UNSET"),
        (
            "local",
            "kubernetes, image: i, container: {env: {A: b}}",
            ":1: provider.container.env: must be a list of mappings",
        ),
        (
            "local",
            "kubernetes, image: i, pod: {spec: [a]}",
            ":1: provider.pod.spec: must be a mapping",
        ),
        ("min: 0", "provider: {stok: 1}", ":7: node_types.h100.provider.stok: is not a known key"),
        ("idle_timeout: 300", "boot_timeout: 0", ":2: boot_timeout: is"),
        ("idle_timeout: 300", "name: My_Scaler", ":2: name: is 'My_Scaler', must be"),
        ("idle_timeout: 300", "node_address: a b", ":2: node_address: 'a b' is not of the form"),
        (
            "30\n",
            "30\n  free: {resources: {CPU: 1}, max: 1}\n",
            ":10: node_types.free: has no price",
        ),
        (GOOD, "", ":1: node_types: is missing"),
        (GOOD, "[]", ":1: is a list, must be a mapping"),
    ],
)
def test_a_fault_is_named_with_its_file_and_line(file, old, new, error):
    file.write_text(GOOD.replace(old, new))
    with pytest.raises(InvalidArgument) as refusal:
        load(file)
    assert str(refusal.value).startswith(f"{file}{error}")


def test_the_command_refuses_a_bad_config_before_it_connects(file):
    file.write_text(GOOD.replace("min: 0", "min: 5"))
    command = [sys.executable, "-m", "gcs", "autoscaler", f"--config={file}", "--token=damaged."]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode
    assert done.stderr == f"error: {file}:7: node_types.h100.min: is 5, which is above max (4)\n"
