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
