"""Spec files: the arguments of `placement_group`, in YAML or JSON."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    WithJsonSchema,
    model_validator,
)

from gcs.config.model import Amounts, FieldError, Model, Seconds, Text, blaming
from gcs.config.reader import Document, documents
from gcs_common.model import labels, limits
from gcs_common.model.errors import InvalidArgument
from gcs_common.model.quantities import CPU, GPU, MEMORY, canonical_name, parse_resources
from gcs_common.model.requirements import DEFAULT_GRACE_PERIOD, DEFAULT_REPAIR_TIMEOUT, STRATEGIES
from gcs_common.work import runs
from gcs_common.work.arrays import parse_array


def _check_selector(selector: dict[str, str]) -> dict[str, str]:
    for key, expression in selector.items():
        with blaming(key):
            labels.parse_selector({key: expression}, "")
    return selector


def _check_amounts(resources: dict[str, float]) -> dict[str, float]:
    with blaming():
        if not parse_resources(resources, ""):
            raise ValueError("asks for nothing")
    return resources


def _as_list(given: object) -> object:
    return [given] if isinstance(given, Mapping) else given


Selector = Annotated[dict[str, Text], AfterValidator(_check_selector)]
Strategy = Annotated[
    Literal["PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"],
    BeforeValidator(lambda given: given.strip().upper() if isinstance(given, str) else given),
    WithJsonSchema({"enum": [*STRATEGIES, *map(str.lower, STRATEGIES)]}),
]
Selectors = Annotated[
    list[Selector], BeforeValidator(_as_list, json_schema_input_type=Selector | list[Selector])
]


class BundleEntry(Model):
    """Resources that must sit together on one node."""

    # The published JSON Schema calls it a bundle.
    __qualname__ = "Bundle"
    model_config = ConfigDict(title="Bundle")

    resources: Annotated[Amounts, AfterValidator(_check_amounts)] = Field(
        description="Amounts by name, such as `CPU: 500m`, `GPU: 8` and `memory: 16Gi`."
    )
    label_selector: Selector = Field(
        default_factory=dict, description="For each node label: `v`, `!v`, `in(a,b)` or `!in(a,b)`."
    )
    count: int = Field(1, ge=1, le=limits.BUNDLES_PER_OPTION, description="How many such bundles.")

    @classmethod
    def advice(cls, key: str, known: list[str]) -> str:
        if canonical_name(key) in (CPU, GPU, MEMORY):
            return "amounts go under `resources`"
        return super().advice(key, known)


class _OptionFields(Model):
    strategy: Strategy | None = Field(
        None, description="The layout over nodes. Default: PACK, or for a fallback the primary's."
    )
    bundle_label_selector: Selectors | None = Field(
        None,
        description="A selector for all bundles, or a list with one for each entry of `bundles`.",
    )
    topology_strategy: dict[str, Strategy] | None = Field(
        None, description="A strategy for each label, such as a zone and a rack, outermost first."
    )

    def _arguments(self, bundles: list[BundleEntry]) -> dict[str, Any]:
        shared = self.bundle_label_selector or [{}]
        resources, selectors = [], []
        for index, bundle in enumerate(bundles):
            resources += [bundle.resources] * bundle.count
            selectors += [shared[index % len(shared)] | bundle.label_selector] * bundle.count
        given = {key: getattr(self, key) for key in self.model_fields_set}
        return given | {"bundles": resources, "bundle_label_selector": selectors}

    def _check(self, bundles: list[BundleEntry], *keys: str | int) -> None:
        if (total := sum(bundle.count for bundle in bundles)) > limits.BUNDLES_PER_OPTION:
            cause = f"has {total:,} bundles, the limit is {limits.BUNDLES_PER_OPTION:,}"
            raise FieldError(cause, *keys, "bundles")
        if (count := len(self.bundle_label_selector or [{}])) not in (1, len(bundles)):
            cause = f"has {count} entries, and `bundles` has {len(bundles)}"
            raise FieldError(cause, *keys, "bundle_label_selector")


class Fallback(_OptionFields):
    """A further shape that the group can live with."""

    bundles: list[BundleEntry] | None = Field(
        None, description="Default: the primary's, without their selectors."
    )
    name: Text = Field("", description="For your program and for people to read.")
    metadata: dict[str, Text] | None = Field(None, description="For your program to read.")
    fallback_after: Seconds | None = Field(
        None, description="How long to wait before this option is allowed. Default: the group's."
    )


class JobSection(Model):
    """What `gcs run` runs in the group. Its flags override these keys."""

    command: Text | list[Text] | None = Field(
        None, description="A program and its arguments, or one line for `/bin/sh`."
    )
    per: Annotated[Literal["bundle", "gpu"], BeforeValidator(lambda given: str(given).lower())] = (
        Field("bundle", description="What gets one process.")
    )
    max_restarts: int = Field(0, ge=0, description="How often to launch again after a failure.")
    stall_timeout: Seconds | None = Field(
        None, description="How long all ranks may be silent before that counts as a failure."
    )
    env: dict[str, Text] = Field(default_factory=dict, description="Variables for the ranks.")
    workdir: Text | None = Field(
        None, description="A folder to send and start in. A relative path starts from this file's."
    )
    cwd: Text | None = Field(None, description="The folder on the nodes, or within `workdir`.")
    notice_signal: Text = Field("SIGTERM", description="The signal that asks the ranks to save.")
    after: Annotated[
        list[Text],
        BeforeValidator(
            lambda given: given if isinstance(given, list) else [given],
            json_schema_input_type=str | list[str],
        ),
    ] = Field(default_factory=list, description="Jobs that must succeed first.")
    array: Text | None = Field(None, description="One job for each index, as in `0-199%16`.")

    @model_validator(mode="after")
    def _check_values(self) -> Self:
        with blaming("notice_signal"):
            runs.parse_signal(self.notice_signal)
        with blaming("env"):
            runs.build_spec(["true"], env=self.env)
        with blaming("command"):
            runs.build_spec("true" if self.command is None else self.command)
        with blaming("array"):
            parse_array("0" if self.array is None else self.array)
        return self

    def arguments(self, folder: Path) -> dict[str, Any]:
        """The keys that were given, for a file in this folder."""
        given = self.model_dump(exclude_unset=True, exclude_none=True)
        if self.workdir is not None:
            given["workdir"] = str(folder / Path(self.workdir).expanduser())
        return given


class SpecFile(_OptionFields):
    """A placement group: the shape that it prefers, and the shapes that it can also live with."""

    json_schema: str = Field("", alias="$schema", description="For your editor.")
    name: Text = Field("", description="Unique among the live groups of a namespace.")
    bundles: list[BundleEntry] = Field(description="The primary option.")
    option_name: Text = Field("", description="The primary option's name.")
    option_metadata: dict[str, Text] | None = Field(
        None, description="The primary option's metadata, for your program to read."
    )
    fallback_options: list[Fallback] = Field(
        default_factory=list,
        max_length=limits.OPTIONS_PER_GROUP - 1,
        description="Further options, best first.",
    )
    lifetime: Literal["detached"] | None = Field(
        None,
        description="A detached group stays until it is removed. `gcs create` makes no other kind.",
    )
    priority: int = Field(0, description="Higher goes first.")
    preemptible: bool = Field(
        False,
        description="Whether it may be evicted: by a higher priority, or to end a loan.",
    )
    fallback_after: Seconds = Field(
        0, description="How long to hold out for the primary before fallbacks are allowed."
    )
    upgrade: bool = Field(
        False, description="Whether to move from a fallback to a better option once one fits."
    )
    repair_timeout: Seconds | None = Field(
        DEFAULT_REPAIR_TIMEOUT,
        description="How long to repair a partial loss before the group may move; null: for ever.",
    )
    grace_period: Seconds = Field(
        DEFAULT_GRACE_PERIOD,
        description="How long work has to save itself before a planned move.",
    )
    time_limit: Seconds | None = Field(
        None, description="How long it may hold bundles in all. Then it is removed, with notice."
    )

    job: JobSection | None = Field(None, description="For `gcs run`. Other commands ignore it.")

    @model_validator(mode="after")
    def _check_counts(self) -> Self:
        self._check(self.bundles)
        for index, fallback in enumerate(self.fallback_options):
            fallback._check(fallback.bundles or self.bundles, "fallback_options", index)
        return self

    def arguments(self) -> dict[str, Any]:
        """The arguments of `placement_group`."""
        plain = [bundle.model_copy(update={"label_selector": {}}) for bundle in self.bundles]
        arguments = self._arguments(self.bundles)
        arguments.pop("json_schema", None)
        arguments.pop("job", None)
        arguments["fallback_options"] = [
            fallback._arguments(plain if fallback.bundles is None else fallback.bundles)
            for fallback in self.fallback_options
        ]
        return arguments


def read_specs(path: Path) -> Iterator[tuple[dict[str, Any], Document]]:
    """The arguments of each group in a file, which has one in each document, or a list of them."""
    found = [item for document in documents(path) for item in document.items()]
    if not found:
        raise InvalidArgument(f"{path}: holds no group; a spec needs at least `bundles`")
    for document in found:
        spec = document.validate(SpecFile)
        job = {"job": spec.job.arguments(path.parent)} if spec.job else {}
        yield spec.arguments() | job, document


def locate(error: InvalidArgument, document: Document) -> InvalidArgument:
    """Give its line to an error about the arguments that a document gave."""
    place, _, cause = str(error).partition(": ")
    parts = re.findall(r"'([^']*)'|\[(\d+)]|(\w+)", place)
    return document.error([int(index) if index else a or b for a, index, b in parts], cause)
