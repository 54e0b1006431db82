"""The Slurm provider's keys in the config."""

import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field

from gcs.autoscaler.providers import Options
from gcs.config.model import FieldError, Model, Seconds, Text, Unquoted

_OWN = re.compile(
    r"array|clusters|gpus|job-name|nodes|ntasks(-per-node)?|output|requeue|test-only|wait|wrap"
)


def _sbatch_options(given: object) -> object:
    """Keep each value as it was typed, but for `true` and `false`."""
    if not isinstance(given, Mapping):
        return given
    options = {}
    for key, value in given.items():
        name = key.removeprefix("--").replace("_", "-")
        if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
            raise FieldError("must be the long name of an option of sbatch, such as partition", key)
        if _OWN.fullmatch(name):
            advice = "; use gres or gpus-per-node" * (name == "gpus")
            raise FieldError(f"is for the autoscaler to decide{advice}", key)
        if name in options:
            raise FieldError(f"gives {name} twice", key)
        meant = value.value if isinstance(value, Unquoted) else value
        if meant is None or not isinstance(value, str | bool):
            raise FieldError('must be text, true or false; write a list as "a,b", in quotes', key)
        options[name] = meant if isinstance(meant, bool) else value
    return options


class JobOptions(Model):
    """How jobs are submitted. What a node type gives takes the place of the provider's."""

    sbatch: Annotated[dict[str, str | bool], BeforeValidator(_sbatch_options)] = Field(
        default_factory=dict
    )
    """Long options by name. `true` is an option without a value, and `false` leaves one out."""
    setup: Text = ""
    """Lines of bash that run before the agents start, such as `module load cuda`."""
    command: Annotated[list[Text], Field(min_length=1)] = Field(
        default_factory=lambda: [sys.executable, "-P", "-m", "gcs"]
    )
    """How to run `gcs` on a compute node."""
    drain_before: Seconds = 600
    """How long before its time limit an allocation is drained."""
    nodes_per_job: Annotated[int, Field(ge=1)] | None = None
    """The most that the partition or QOS allows. A larger gang takes several jobs."""


class SlurmOptions(Options, JobOptions):
    """The `provider` section."""

    state_dir: Path | None = None
    """For the node token and the agents' logs. Compute nodes must see it under the same path."""
    pending_timeout: Seconds = 300
    """How long a job may be pending before its gang tries its next option."""
    poll_interval: Seconds = 10
    """The least time between two calls of `squeue`."""

    def for_type(self, own: JobOptions) -> "SlurmOptions":
        """These options, with a node type's on top."""
        given = {name: getattr(own, name) for name in own.model_fields_set}
        return self.model_copy(update={**given, "sbatch": self.sbatch | own.sbatch})
