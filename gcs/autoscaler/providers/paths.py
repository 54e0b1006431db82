"""Paths in the config, which people begin as they would in a shell: `~/gcs`, `$SCRATCH/gcs`."""

import os
import re
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator

_VARIABLE = re.compile(r"\$([A-Za-z_]\w*)|\$\{(\w+)\}")


def expand(text: str) -> str:
    """Replace what comes before the first `/`, if that is a home folder or a variable."""
    first, slash, rest = text.partition("/")
    if variable := _VARIABLE.fullmatch(first):
        if not (value := os.environ.get(variable[1] or variable[2])):
            raise ValueError(f"begins with {first}, which is not set where the autoscaler runs")
        return value + slash + rest
    return os.path.expanduser(text)  # noqa: PTH111 (Path would also tidy text that is no path.)


ShellPath = Annotated[Path, AfterValidator(lambda path: Path(expand(str(path))))]
