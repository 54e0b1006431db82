"""The files through which a daemon lets its owner's programs find it."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

import platformdirs

from gcs_common.model.errors import FailedPrecondition

_APPLICATION = "gcs-placement"
CREDENTIALS_FILE = "credentials.json"
AUTHORITY_FILE = "ca.pem"


def default_data_dir() -> Path:
    """Where a daemon keeps its data unless it is told otherwise."""
    return platformdirs.user_data_path(_APPLICATION)


def local_link() -> Path:
    """A link to the data folder of this user's daemon."""
    return platformdirs.user_state_path(_APPLICATION) / "local-daemon"


def local_data_dir() -> Path:
    """The data folder of the daemon that a program uses when it is given no address."""
    return Path(os.environ.get("GCS_DATA_DIR") or local_link())


@dataclass(frozen=True)
class Credentials:
    """A daemon's address and its admin token."""

    address: str
    token: str = field(repr=False)

    @classmethod
    def read(cls, data_dir: Path) -> Self | None:
        """The credentials in a data folder, or None if no daemon has started there."""
        path = data_dir / CREDENTIALS_FILE
        try:
            return cls(**json.loads(path.read_bytes()))
        except FileNotFoundError:
            return None
        except (OSError, ValueError, TypeError) as error:
            raise FailedPrecondition(f"cannot read {path}: {error}") from None

    def encode(self) -> bytes:
        """The content of the file."""
        return json.dumps(asdict(self), indent=2).encode() + b"\n"
