"""Tells workers where to find the submitter's own modules."""

import site
import sys
from collections.abc import Collection
from contextlib import suppress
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
        folders = [*dict.fromkeys(inside), *outside]
    version = "{}.{}".format(*sys.version_info)
    return Setting(python_version=version, python_path=folders, edit_time=edit_time)


def _own_folders() -> list[str]:
    """The program's own folders on `sys.path`. Another environment's packages would not mix."""
    installed = [*site.getsitepackages(), site.getusersitepackages()]
    installed.append(str(Path(sys.base_prefix, sys.platlibdir)))
    paths = []
    for entry in sys.path:
        with suppress(OSError, TypeError):
            path = Path(entry).absolute()
            if str(path).isprintable() and not any(map(path.is_relative_to, installed)):
                paths.append(str(path))
    return list(dict.fromkeys(paths))


def _edit_time(folders: Collection[str]) -> float:
    """When a module that was imported from these folders was last changed."""
    latest = 0.0
    for name, module in list(sys.modules.items()):
        with suppress(AttributeError, KeyError, OSError, TypeError):
            # Plain access would make a lazy module load itself.
            file = ModuleType.__getattribute__(module, "__dict__")["__file__"]
            if file.rpartition("/" + name.replace(".", "/"))[0] in folders:
                latest = max(latest, Path(file).stat().st_mtime)
    return latest
