"""`gcs env`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from gcs_common.model.errors import Unavailable
from gcs_common.transport import local


def env(
    data_dir: Annotated[
        Path | None, typer.Option(help="A daemon's data folder. Default: the local daemon's.")
    ] = None,
) -> None:
    """Print the daemon's address, admin token and authority, for `eval "$(gcs env)"`."""
    folder = (data_dir or local.local_data_dir()).resolve()
    if (credentials := local.Credentials.read(folder)) is None:
        raise Unavailable("no daemon has started here. Start one with `gcs up`")
    for name, value in (
        ("GCS_ADDRESS", credentials.address),
        ("GCS_TOKEN", credentials.token),
        ("GCS_CA_FILE", folder / local.AUTHORITY_FILE),
    ):
        print(f"export {name}={shlex.quote(str(value))}")
