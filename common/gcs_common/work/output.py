"""Shows what work on a node has written."""

import codecs
import sys
import time
from contextlib import suppress

from gcs_protos.v1.work_pb2 import Output

_Decoder = codecs.getincrementaldecoder("utf-8")


class OutputPrinter:
    """Writes lines to this process's own streams, each after a label such as `[rank 3]`."""

    def __init__(self, label: str, timestamps: bool = False) -> None:
        self._label, self._timestamps = label, timestamps
        self._open: dict[bool, tuple[int, codecs.IncrementalDecoder]] = {}
        """For each stream that ends in the middle of a line, the rank whose line that is."""

    def write(self, output: Output) -> None:
        """Write some output. A line that comes in parts is joined, unless another intervenes."""
        prefix = f"{self.stamp(output.time)}[{self._label} {output.rank}] ".encode()
        lines = b"".join(prefix + line for line in output.lines.splitlines(keepends=True))
        rank, decoder = self._open.pop(output.stderr, (None, _Decoder("replace")))
        if rank == output.rank:
            lines = lines.removeprefix(prefix)
        elif rank is not None:
            lines = b"\n" + lines
        if not lines.endswith((b"\n", b"\r")):
            self._open[output.stderr] = output.rank, decoder
        _emit(output.stderr, decoder.decode(lines))

    def end_lines(self) -> None:
        """End the lines that their writers have not."""
        while self._open:
            stderr, (_, decoder) = self._open.popitem()
            _emit(stderr, decoder.decode(b"\n"))

    def stamp(self, unix_time: float) -> str:
        """What goes before a line of this time."""
        if not (self._timestamps and unix_time):
            return ""
        moment = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(unix_time))
        return f"{moment}.{int(unix_time % 1 * 1000):03} "


UNREAD = (OSError, ValueError, AttributeError)
"""What writing raises once nobody reads a stream."""


def show_output(output: Output, label: str) -> None:
    """Write whole lines, for work that goes on even if nobody reads them."""
    printer = OutputPrinter(label)
    with suppress(*UNREAD):
        printer.write(output)
        printer.end_lines()


def _emit(stderr: bool, text: str) -> None:
    stream = sys.stderr if stderr else sys.stdout
    encoding = stream.encoding or "utf-8"
    stream.write(text.encode(encoding, "replace").decode(encoding))
    stream.flush()
