"""Programs that tests need, installed on first use: from conda-forge into `.tools/`, or Debian."""

import asyncio
import os
import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

TOOLS = Path(__file__).parent.parent / ".tools"
_ONE_WORKER_AT_A_TIME = FileLock(TOOLS / "programs.lock")


@_ONE_WORKER_AT_A_TIME
def bin_dir(package, tools=None):
    """The `bin` folder of an environment that holds the package."""
    prefix = (tools or TOOLS) / package
    installed = prefix / ".installed"
    if not installed.exists():
        subprocess.run([sys.executable, "-P", __file__, package, prefix], check=True)
        installed.touch()
    return prefix / "bin"


@_ONE_WORKER_AT_A_TIME
def from_debian(names, packages):
    """The first of these programs that is installed. If none is, root has apt-get install them."""

    def find():
        path = f"{os.environ['PATH']}:/usr/sbin"
        return next(filter(None, (shutil.which(name, path=path) for name in names)), None)

    install, said = ["install", "--yes", "--no-install-recommends", *packages], ""
    if not find() and os.geteuid() == 0 and shutil.which("apt-get"):
        # One broken source fails an update, although the others may have all that is needed.
        said = _apt_get("update") + _apt_get(*install)
    if found := find():
        return found
    raise RuntimeError(
        f"{said}These tests need {names[0]}. On Debian: sudo apt-get {' '.join(install)}"
    )


def _apt_get(*arguments):
    return subprocess.run(
        ["apt-get", "-q", "-o", "DPkg::Lock::Timeout=300", *arguments],
        env=os.environ | {"DEBIAN_FRONTEND": "noninteractive"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ).stdout


async def _install(package, prefix):
    import rattler

    machine = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], [package], virtual_packages=machine)
    await rattler.install(records, prefix, show_progress=False)


if __name__ == "__main__":
    asyncio.run(_install(*sys.argv[1:]))
    # rattler's threads can crash an interpreter that is shutting down, hence a process of its own.
    os._exit(0)
