"""The base of every file's model, and the types of its fields.

Scalars reach a model as the text that was typed, and each field's type converts it. So a `str`
field keeps `no`, `1.10` and `007`, while an `int` field reads `007` as 7.
"""

import difflib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, WithJsonSchema, model_validator

from gcs.config.amounts import parse_amount, parse_seconds
from gcs_common.model import limits
from gcs_common.model.errors import InvalidArgument, cause_of, quote


class Unquoted(str):
    """A scalar as it was typed. `value` is what YAML 1.2 makes of it: None, a bool or a number."""

    value: object


class FieldError(ValueError):
    """Raised by a validator to blame a key below its own value, whose line is then reported."""

    def __init__(self, cause: str, *below: str | int) -> None:
        super().__init__(cause)
        self.below = below


@contextmanager
def blaming(*below: str | int) -> Iterator[None]:
    """Report what a check of `gcs_common.model` refuses at a key below the validated value."""
    try:
        yield
    except InvalidArgument as error:
        raise FieldError(cause_of(error), *below) from None


class Model(BaseModel):
    """A mapping in a file. It refuses unknown keys, and takes a key with no value as not given."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _read_keys(cls, given: object) -> object:
        if not isinstance(given, Mapping):
            return given
        fields = {field.alias or name: field for name, field in cls.model_fields.items()}
        values = {}
        for key, value in given.items():
            if key not in fields:
                if cls.model_config["extra"] == "ignore":
                    continue
                raise FieldError(f"is not a known key; {cls.advice(key, list(fields))}", key)
            if not isinstance(value, Unquoted) or value.value is not None:
                values[key] = value
            elif type(None) in get_args(fields[key].annotation):
                values[key] = None
        return values

    @classmethod
    def advice(cls, key: str, known: list[str]) -> str:
        """What to tell someone who wrote an unknown key."""
        close = difflib.get_close_matches(key.lower(), known, n=1)
        return f"did you mean {close[0]!r}?" if close else f"use {', '.join(known)}"


def _amounts(given: object) -> object:
    if not isinstance(given, Mapping):
        return given
    amounts = {}
    for name, amount in given.items():
        try:
            amounts[name] = parse_amount(name, amount) if isinstance(amount, str) else amount
        except InvalidArgument as error:
            raise FieldError(str(error), name) from None
    return amounts


def _seconds(given: object) -> object:
    seconds = parse_seconds(given) if isinstance(given, str) else given
    if isinstance(seconds, (int, float)) and not 0 <= seconds <= limits.SECONDS:
        raise ValueError(f"is {quote(given)}, must be from 0 to {limits.SECONDS:g} seconds")
    return seconds


def _resolved(given: object) -> object:
    if isinstance(given, Mapping):
        return {key: _resolved(value) for key, value in given.items()}
    if isinstance(given, list):
        return [_resolved(value) for value in given]
    return given.value if isinstance(given, Unquoted) else given


_NUMBER_OR_TEXT = {"type": ["number", "string"], "minimum": 0}

Amounts = Annotated[
    dict[str, float],
    BeforeValidator(_amounts),
    WithJsonSchema({"type": "object", "additionalProperties": _NUMBER_OR_TEXT}),
]
"""Resources by name, in natural units. `model.quantities` checks what may be asked for."""

Seconds = Annotated[float, BeforeValidator(_seconds), WithJsonSchema(_NUMBER_OR_TEXT)]
"""A duration."""

Text = Annotated[str, WithJsonSchema({"type": ["string", "number", "boolean"]})]
"""A `str` whose schema lets an editor accept `1.10` or `true` without quotes."""

Verbatim = Annotated[dict[str, Any], BeforeValidator(_resolved)]
"""A mapping for another program, such as a pod template, with the types that YAML gives it."""
