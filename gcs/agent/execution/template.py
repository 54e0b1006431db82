"""A fork server that has loaded what a worker needs, so that its forks are workers at once.

It starts as a worker does, with the environment's packages and start-up hooks. It never sees a
group's variables, code or data: each fork learns those from the agent.
"""

import gc
import io
import os
import socket
import sys
import threading
from pathlib import Path

from gcs.agent.execution import fork_server, worker_main
from gcs_common.work import pickling

_HARMLESS = {"gcs", "gcs_common", "apport_python_hook"}
"""This program's packages, and the reporter of crashes that Ubuntu loads."""


def main() -> None:
    """Serve the agent, and in each fork, be a worker."""
    refusal = _refusal()
    # With a task run here, and again in each fork, the first real one finds its modules loaded
    # and its pages copied.
    rehearsal = bytes(pickling.dump_call(lambda: None, (), {}))
    pickling.perform(io.BytesIO(rehearsal))
    # A folder that is missing now may have been made by the time that a fork imports from it.
    sys.path_importer_cache.clear()
    gc.freeze()  # A collection would make each fork copy every page.
    if request := fork_server.main(refusal):
        _forget_server()
        pickling.perform(io.BytesIO(rehearsal))
        worker_main.main(socket.socket(fileno=request.numbers[-1]))


def _refusal() -> str:
    """Why a fork would differ from a Python that was started with a group's variables."""
    if len(list(Path("/proc/self/task").iterdir())) > 1:
        return "a start-up hook of this Python starts a thread"
    folders = os.environ.get("PYTHONPATH")
    if folders and not all(map(os.path.isabs, folders.split(os.pathsep))):
        return "PYTHONPATH has a relative entry"
    for name, module in list(sys.modules.items()):
        if _is_library(name.partition(".")[0], vars(module).get("__file__")):
            return f"a start-up hook of this Python imports {name}"
    return ""


def _is_library(package: str, file: str | None) -> bool:
    """Whether a module may have read the variables that name devices and count threads."""
    if not file or package in sys.stdlib_module_names or package in _HARMLESS:
        return False
    # Installers give private names to their own hooks, and distributions put theirs beside `os`.
    is_hook = package.startswith("_") or Path(file).parent == Path(os.__file__).parent
    return not (is_hook and file.endswith(".py"))


def _forget_server() -> None:
    """Replace what Python noted of the server's process."""
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__ = _reopen(1), _reopen(2)  # type: ignore[misc]
    # Older Pythons keep the parent's id, so a task that pinned its thread would pin the template.
    threading.main_thread()._set_native_id()  # type: ignore[attr-defined]
    # Submitters do not load this module, so they may have one of their own by its name.
    del sys.modules["resource"]


def _reopen(descriptor: int) -> io.TextIOWrapper:
    """An unbuffered stream. The old one remembers what kind of file the server had."""
    old = sys.stdout if descriptor == 1 else sys.stderr
    file = io.FileIO(descriptor, "w", closefd=False)
    file.name = old.name
    stream = io.TextIOWrapper(file, old.encoding, old.errors, "\n", write_through=True)
    stream.mode = "w"  # type: ignore[misc]
    return stream


if __name__ == "__main__":
    main()
