"""Tells workers where to find the submitter's own modules."""

import site
import sys
from contextlib import suppress
from functools import lru_cache
from os.path import relpath
from pathlib import Path
from types import ModuleType

from gcs_common.work import runs
from gcs_protos.v1.work_pb2 import Setting


def describe_imports(workdir: runs.Path | None, within: str = "") -> Setting:
    """The part of a `Setting` that functions need. They start `within` any `workdir`."""
    folders = _own_folders()
    edit_time = _edit_time(folders)
    if workdir is not None:
        root = Path(workdir).expanduser().resolve()
        paths = (Path(folder).resolve() for folder in folders)
        inside = [relpath(p, root / within) for p in (root, *paths) if p.is_relative_to(root)]
        outside = [folder for folder in folders if not Path(folder).resolve().is_relative_to(root)]
        folders = (*dict.fromkeys(inside), *outside)
    version = "{}.{}".format(*sys.version_info)
    return Setting(python_version=version, python_path=folders, edit_time=edit_time)


def _own_folders() -> tuple[str, ...]:
    """The program's own folders on `sys.path`. Another environment's packages would not mix."""
    paths = []
    for entry in sys.path:
        with suppress(OSError, TypeError):
            is_absolute = isinstance(entry, str) and entry.startswith("/")
            paths.append(entry if is_absolute else str(Path(entry).absolute()))
    return _not_installed(tuple(paths))


@lru_cache(1)
def _not_installed(entries: tuple[str, ...]) -> tuple[str, ...]:
    installed = [*site.getsitepackages(), site.getusersitepackages()]
    installed.append(str(Path(sys.base_prefix, sys.platlibdir)))
    paths = (path for path in map(Path, entries) if not any(map(path.is_relative_to, installed)))
    return tuple(dict.fromkeys(filter(str.isprintable, map(str, paths))))


def _edit_time(folders: tuple[str, ...]) -> float:
    """When a module that was imported from these folders was last changed."""
    latest = 0.0
    for file in _own_files(folders, tuple(sys.modules)):
        with suppress(OSError):
            latest = max(latest, file.stat().st_mtime)
    return latest


@lru_cache(1)
def _own_files(folders: tuple[str, ...], modules: tuple[str, ...]) -> list[Path]:
    """A program has thousands of modules, and they seldom change between two executors."""
    files = []
    for name in modules:
        with suppress(AttributeError, KeyError, TypeError):
            # Plain access would make a lazy module load itself.
            file = ModuleType.__getattribute__(sys.modules[name], "__dict__")["__file__"]
            if file.rpartition("/" + name.replace(".", "/"))[0] in folders:
                files.append(Path(file))
    return files
