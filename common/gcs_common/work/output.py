"""Shows what work on a node has written."""

import sys
from contextlib import suppress

from gcs_protos.v1.work_pb2 import Output


def write_output(output: Output, label: str) -> None:
    """Write lines to this process's own stream, each after a label such as `[rank 3]`."""
    prefix = f"[{label} {output.rank}] ".encode()
    lines = b"".join(prefix + line for line in output.lines.splitlines(keepends=True))
    stream = sys.stderr if output.stderr else sys.stdout
    encoding = stream.encoding or "utf-8"
    text = lines.decode(errors="replace").encode(encoding, "replace").decode(encoding)
    stream.write(text if text.endswith(("\n", "\r")) else f"{text}\n")
    stream.flush()


def show_output(output: Output, label: str) -> None:
    """As `write_output`, for work that goes on even if nobody reads its output."""
    with suppress(OSError, ValueError, AttributeError):
        write_output(output, label)
