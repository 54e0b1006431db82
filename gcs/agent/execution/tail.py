"""The end of what one of the agent's own commands writes."""

_CHARACTERS = 4096


class Tail:
    """An `OutputSink` that keeps the end of each stream."""

    def __init__(self) -> None:
        self.stdout = self.stderr = ""

    def write(self, stderr: bool, lines: bytes) -> None:
        """See `OutputSink`."""
        if stderr:
            self.stderr = (self.stderr + lines.decode(errors="replace"))[-_CHARACTERS:]
        else:
            self.stdout = (self.stdout + lines.decode(errors="replace"))[-_CHARACTERS:]

    async def room(self) -> None:
        """See `OutputSink`."""


def last_line(text: str) -> str:
    """The last line that is not blank."""
    return "".join(text.strip().splitlines()[-1:])
