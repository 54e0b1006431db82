"""Counts to a number, a step each second. On notice it saves, and its next launch goes on."""

import os
import signal
import sys
import threading
from pathlib import Path

steps, checkpoint = int(sys.argv[1]), Path("checkpoint.txt")
notice = threading.Event()
signal.signal(signal.SIGTERM, lambda *_: notice.set())

step = int(checkpoint.read_text()) if checkpoint.exists() else 0
print(f"starting at step {step} on the option {os.environ['GCS_OPTION_NAME']!r}")
while step < steps and not notice.wait(1):
    step += 1
if os.environ["RANK"] == "0":
    checkpoint.write_text(str(step))
print("finished" if step == steps else f"saved step {step}")
