"""Lets a test and the work that it starts wait for each other. Workers import this too."""

import os
from pathlib import Path

from tests.waiting import eventually


class Marks:
    """Named marks, as files in a folder. Each holds the id of the process that set it."""

    def __init__(self, folder):
        self.folder = Path(folder)

    def set(self, name):
        draft = self.folder / f".{name}.{os.getpid()}"
        draft.write_text(f"{os.getpid()}\n")
        draft.replace(self.folder / str(name))

    def has(self, name):
        return (self.folder / str(name)).exists()

    def wait(self, name):
        """Wait for a mark, and return its process's id."""
        return int(eventually(lambda: self.has(name) and (self.folder / str(name)).read_text()))

    def hold(self, name, until="go"):
        """Set one mark, then wait for another."""
        self.set(name)
        self.wait(until)
        return name

    def first_time(self, name):
        first = not self.has(name)
        self.set(name)
        return first


def is_running(pid):
    return _state(pid) != "Z"


def is_frozen(pid):
    return _state(pid) == "T"


def _state(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]
    except (FileNotFoundError, ProcessLookupError):
        return "Z"
