"""Writes files that hold secrets."""

import os
import tempfile
from pathlib import Path

from gcs_common.model.errors import FailedPrecondition


def write_private(path: Path, content: bytes, *, overwrite: bool = True) -> None:
    """Durably write a file in one step, readable by its owner alone."""
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".gcs-") as scratch:
            with tempfile.NamedTemporaryFile(dir=scratch, delete=False) as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            if not overwrite:
                path.touch(mode=0o600, exist_ok=False)
            Path(file.name).replace(path)
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
    except OSError as error:
        raise FailedPrecondition(f"cannot write {path}: {error.strerror}") from None
