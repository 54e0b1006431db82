"""The Slurm provider's keys in the config."""

import math
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from gcs.autoscaler.providers import Options
from gcs.autoscaler.providers.paths import ShellPath, expand
from gcs.config.amounts import parse_seconds
from gcs.config.model import FieldError, Model, Seconds, Text, Unquoted
from gcs_common.model import limits
from gcs_common.model.errors import InvalidArgument, quote

_RESERVED = re.compile(
    r"array|clusters?|error|gpus|help|job-name|nodes|ntasks(-per-(node|gpu))?|output|quiet|requeue"
    r"|signal|test-only|usage|version|wait|wrap"
)
_INSTEAD = {
    "gpus": "; use gres or gpus-per-node",
    "signal": "; it would end the agent, so use drain_before and gcs run --notice-signal",
}
# Other options may take these words as values, as in `qos: no`.
_SWITCHES = re.compile(
    r"contiguous|exclusive|hold|overcommit|oversubscribe|reboot|spread-job|use-min-nodes"
)
_ANSWERS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_SLURM_TIME = re.compile(r"(\d+-)?\d+(:\d+){0,2}|-1|infinite|unlimited", re.IGNORECASE)


def _sbatch_options(given: object) -> object:
    if not isinstance(given, Mapping):
        return given
    options = {}
    for key, value in given.items():
        name = key.removeprefix("--").replace("_", "-")
        if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
            raise FieldError("must be the long name of an option of sbatch, such as partition", key)
        if _RESERVED.fullmatch(name):
            raise FieldError(f"is for the autoscaler to decide{_INSTEAD.get(name, '')}", key)
        if name in options:
            raise FieldError(f"gives {name} twice", key)
        try:
            options[name] = _sbatch_value(name, value)
        except ValueError as error:
            raise FieldError(str(error), key) from None
    return options


def _sbatch_value(name: str, value: object) -> str | bool:
    """Keep it as it was typed, unless it is in a form of this file that `sbatch` does not know."""
    meant = value.value if isinstance(value, Unquoted) else value
    if isinstance(meant, bool):
        return meant
    if meant is None or not isinstance(value, str):
        raise ValueError('must be text, true or false; write a list as "a,b", in quotes')
    text = expand(value)
    if _SWITCHES.fullmatch(name):
        return _ANSWERS.get(text.lower(), text)
    if name in ("time", "time-min"):
        return _time_limit(text)
    if re.fullmatch(r"mem(-per-.*)?|tmp", name):
        return re.sub(r"(?<=\d[KMGT])iB?$", "", text)  # Slurm's units are binary already.
    return text


def _time_limit(text: str) -> str:
    """A bare number is Slurm's minutes, so a duration must have its unit."""
    if _SLURM_TIME.fullmatch(text):
        return text
    with suppress(InvalidArgument):
        if text[-1:].isalpha() and (seconds := parse_seconds(text)) <= limits.SECONDS:
            return str(math.ceil(seconds / 60))
    raise ValueError(f"is {quote(text)}, must be a time limit such as 4:00:00, 2-12 or 90m")


def _check_setup(lines: str) -> str:
    if re.search(r"^\s*#SBATCH\b", lines, re.MULTILINE):
        raise ValueError("has a #SBATCH line, which Slurm would ignore; give that option in sbatch")
    return lines


class JobOptions(Model):
    """How jobs are submitted. What a node type gives takes the place of the provider's."""

    sbatch: Annotated[dict[str, str | bool], BeforeValidator(_sbatch_options)] = Field(
        default_factory=dict
    )
    """Long options by name. `true` is an option without a value, and `false` leaves one out."""
    setup: Annotated[Text, AfterValidator(_check_setup)] = ""
    """Lines of bash that run before the agents start, such as `module load cuda`."""
    command: Annotated[list[Annotated[Text, AfterValidator(expand)]], Field(min_length=1)] = Field(
        default_factory=lambda: [sys.executable, "-P", "-m", "gcs"]
    )
    """How to run `gcs` on a compute node."""
    drain_before: Seconds = 600
    """How long before its time limit an allocation is drained."""
    nodes_per_job: Annotated[int, Field(ge=1)] | None = None
    """The most that the partition or QOS allows. A larger gang takes several jobs."""


class SlurmOptions(Options, JobOptions):
    """The `provider` section."""

    state_dir: ShellPath | None = None
    """For the node token and the agents' logs. Compute nodes must see it under the same path."""
    pending_timeout: Seconds = 300
    """How long a job may be pending before its gang tries its next option."""
    poll_interval: Seconds = 10
    """The least time between two calls of `squeue`."""

    def for_type(self, own: JobOptions) -> "SlurmOptions":
        """These options, with a node type's on top."""
        given = {name: getattr(own, name) for name in own.model_fields_set}
        return self.model_copy(update={**given, "sbatch": self.sbatch | own.sbatch})
