"""`make demo` tells its whole story."""

import re
import subprocess
import sys
from pathlib import Path

DEMO = Path(__file__).parents[2] / "examples" / "demo.py"


def test_the_demo_falls_back_survives_the_daemon_and_reclaims_borrowed_gpus():
    output = subprocess.check_output([sys.executable, DEMO], text=True)
    assert re.findall(r"(\w+): ([A-Z]+), option (\w+)", output) == [
        ("train", "CREATED", "0"),
        ("train", "CREATED", "1"),
        ("evaluate", "PENDING", "None"),
        ("evaluate", "CREATED", "0"),
        ("train", "CREATED", "1"),
        ("evaluate", "CREATED", "0"),
        ("segment", "CREATED", "0"),
        ("pretrain", "CREATED", "0"),
        ("segment", "CREATED", "1"),
    ]
    assert "evicted by the team nlp, which reclaimed its guarantee" in output
    assert re.findall(r"task \d: option (\d)", output) == ["0", "0", "1", "1"]
    assert re.findall(r"demand, option (\d)", output) == ["0", "1"]
