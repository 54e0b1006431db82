"""A backup on disk: a line that names the format, then one gzipped `TakeBackupResponse`."""

import gzip
import zlib
from pathlib import Path

from google.protobuf.message import DecodeError

from gcs.store.base import check_format
from gcs.store.files import write_private
from gcs_common.model.errors import FailedPrecondition
from gcs_protos.v1.backup_service_pb2 import TakeBackupResponse as Backup

_FIRST_LINE = b"gcs-placement backup\n"


def write_backup(path: Path, backup: Backup) -> None:
    """Write a new file that only its owner can read, since it holds the cluster's keys."""
    content = _FIRST_LINE + gzip.compress(backup.SerializeToString(), compresslevel=1)
    write_private(path, content, overwrite=False)


def read_backup(path: Path) -> Backup:
    """Read a whole backup that this release can restore."""
    try:
        with path.open("rb") as file:
            if file.read(len(_FIRST_LINE)) != _FIRST_LINE:
                raise FailedPrecondition(f"{path} was not written by `gcs backup`")
            backup = Backup.FromString(gzip.decompress(file.read()))
    except (gzip.BadGzipFile, zlib.error, EOFError, DecodeError) as error:
        raise FailedPrecondition(f"{path} is damaged or cut short: {error}") from None
    except OSError as error:
        raise FailedPrecondition(f"cannot read {path}: {error.strerror}") from None
    if not backup.records:
        raise FailedPrecondition(f"{path} is damaged or cut short: it holds no record")
    check_format(backup.format_version, path)
    return backup
