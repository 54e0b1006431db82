"""Lists the files of a folder that git does not ignore, whether or not it is in a repository."""

import os
import shutil
import stat
import subprocess
import tempfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from gcs_common.model.errors import FailedPrecondition, InvalidArgument

_LIST = ("ls-files", "-z", "--cached", "--others", "--exclude-standard")
# A hook that submits a job has these, which name its own repository.
_OF_A_HOOK = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")


def list_files(root: bytes, within: bytes = b"") -> Iterator[tuple[bytes, os.stat_result]]:
    """The files and links of a folder, by their paths from the root."""

    @cache
    def is_behind_link(name: bytes) -> bool:
        return bool(name) and (
            os.path.islink(root + b"/" + name)  # noqa: PTH114
            or is_behind_link(name.rpartition(b"/")[0])
        )

    for name in _names(Path(os.fsdecode(root + b"/" + within))):
        name = within + name.rstrip(b"/")
        # Git still lists a tracked file that is deleted, or whose folder has become a link.
        if is_behind_link(name.rpartition(b"/")[0]):
            continue
        try:
            status = os.lstat(root + b"/" + name)
        except (FileNotFoundError, NotADirectoryError):
            continue
        if stat.S_ISDIR(status.st_mode):  # A submodule, or another repository.
            yield from list_files(root, name + b"/")
        elif stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
            yield name, status


def _names(folder: Path) -> list[bytes]:
    if not shutil.which("git"):
        above = (parent / ".git" for parent in (folder / ".git").resolve().parents)
        if any(path.exists() for path in (folder / ".gitignore", *above)):
            raise FailedPrecondition("workdir: git must be installed, to tell what it ignores")
        return [os.fsencode(path.name) for path in folder.iterdir()]
    if (listed := _git(folder, *_LIST)) is None:
        return _names_without_repository(folder, b"")
    if names := [name for name in listed.split(b"\0") if name not in (b"", b"./")]:
        return names
    # One who names a folder that is ignored as a whole means to send it, but not a `.env` in it.
    if listed or _git(folder, "check-ignore", "--no-index", "--", "any-name"):
        return _names_without_repository(folder, _inherited_rules(folder))
    return []


def _names_without_repository(folder: Path, rules: bytes) -> list[bytes]:
    """Git reads the folder's `.gitignore` files all the same."""
    with tempfile.TemporaryDirectory() as empty:
        _git(Path(empty), "init", "--quiet", "--bare", "--template=")
        Path(empty, "rules").write_bytes(rules)
        borrowed = (f"--git-dir={empty}", "--work-tree=.", *_LIST, f"--exclude-from={empty}/rules")
        return (_git(folder, *borrowed) or b"").split(b"\0")[:-1]


def _inherited_rules(folder: Path) -> bytes:
    """The rules from above a folder that hold at any depth."""
    places = _git(folder, "rev-parse", "--git-path", "info/exclude", "--show-cdup") or b"\n\n"
    exclude, to_top = os.fsdecode(places).split("\n")[:2]
    above = [f"{'../' * steps}.gitignore" for steps in range(to_top.count("/"), 0, -1)]
    files = (folder / name for name in (exclude, *above))
    texts = (file.read_bytes().removeprefix(b"\xef\xbb\xbf") for file in files if file.is_file())
    return b"\n".join(
        rule
        for text in texts
        for rule in text.splitlines()
        if b"/" not in rule.rstrip(b" /") or rule.lstrip(b"!").startswith(b"**/")
    )


def _git(folder: Path, *arguments: str) -> bytes | None:
    """What git prints, or None outside a repository. A listing is whole, or else an error."""
    env = {name: value for name, value in os.environ.items() if name not in _OF_A_HOOK}
    done = subprocess.run(
        ["git", "-C", folder, *arguments],
        env=env | {"LC_ALL": "C"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
    if b"not a git repository" in done.stderr:
        return None
    if done.returncode > 1 or done.returncode < 0 or b"could not open directory" in done.stderr:
        said = " ".join(done.stderr.decode(errors="replace").split())
        raise InvalidArgument(f"workdir: git cannot list it: {said}")
    return done.stdout
