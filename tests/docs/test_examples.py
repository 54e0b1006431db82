"""The Python and shell examples of the README and of each page run, in order, on a real cluster.

A YAML or Python block whose first line is `# NAME.yaml` or `# NAME.py` is saved under that name for
later examples. A block is left out if it sets up a machine, names another or needs Ray (see
`SETUP`), or if the line before it is `<!-- not run: REASON -->`.
Python that does not connect gets `PRELUDE`. A page that starts nodes as in `NODE` gets those.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests import programs

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^(<!-- not run: [^\n]+ -->\n+)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
FILE_NAME = re.compile(r"# ([\w-]+\.(?:yaml|py))\n")
SETUP = re.compile(
    r"^\s*(?:\S+/)?(?:pip|make|git|sudo|ssh|docker|kubectl|ray|pytest)\s|\bpython3? -m\b"
    r"|\bgcs (?:up|server|node|autoscaler|ray|restore)\b|\b(?:import|from) (?:ray|torch)\b"
    r"|\bray\.\w+[.(]|\.ray\("
    r"|GCS_ADDRESS=|--address|connect\(\s*[\"']|://",
    re.MULTILINE,
)
NODE = re.compile(r"gcs node --no-detect --cpus (\d+) --gpus (\d+) --label (\S+)=(\S+) .*&")
PRELUDE = """
import gcs_client
client = gcs_client.connect()
group = client.placement_group([{"CPU": 1}] * 2)
"""


def blocks(page):
    """The language and the text of each block that is not marked."""
    return [(kind, text) for marked, kind, text in BLOCK.findall(page.read_text()) if not marked]


def examples(page):
    return [
        (kind, text)
        for kind, text in blocks(page)
        if kind in ("sh", "bash", "python") and not FILE_NAME.match(text) and not SETUP.search(text)
    ]


PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"  # It starts and kills nodes, and has a test of its own.
WITH_EXAMPLES = [page for page in PAGES if page != TUTORIAL and examples(page)]


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_the_examples_run(page, gcs_cluster, tmp_path):
    for cpus, gpus, key, value in (pretended := NODE.findall(page.read_text())):
        gcs_cluster.add_node({"CPU": int(cpus), "GPU": int(gpus)}, {key: value})
    if not pretended:
        resources = {"CPU": 8, "GPU": 2, "memory": 32 << 30}
        gcs_cluster.add_nodes(2, resources, {"zone": "a", "rack": "r1"})
    for _, text in blocks(page):
        if named := FILE_NAME.match(text):
            (tmp_path / named[1]).write_text(text)
    script = []
    for number, (kind, text) in enumerate(examples(page)):
        if kind == "python":
            whole = "connect(" in text or "LocalCluster" in text
            (tmp_path / f"example_{number}.py").write_text(text if whole else PRELUDE + text)
        script.append(f"python example_{number}.py" if kind == "python" else text)
    path = [Path(sys.executable).parent, os.environ["PATH"]]
    if "grpcurl" in "".join(script):
        path.insert(0, programs.bin_dir("grpcurl"))
    env = {"PATH": ":".join(map(str, path)), "HOME": tmp_path, "GCS_DATA_DIR": gcs_cluster.data_dir}

    done = subprocess.run(
        ["bash", "-evo", "pipefail", "-c", "\n".join(script)],
        cwd=tmp_path,
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=120,
    )

    assert done.returncode == 0, done.stdout[-4000:]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = BLOCK.sub("", page.read_text())
    for name, anchor in re.findall(r"]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            titles = re.findall(r"^#+ (.+)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]


@pytest.mark.parametrize("contents", ["README.md", "zensical.toml"])
def test_every_page_is_in_the_table_of_contents(contents):
    listed = (ROOT / contents).read_text()
    assert [page for page in PAGES[1:] if str(page.relative_to(ROOT)) not in listed] == []
