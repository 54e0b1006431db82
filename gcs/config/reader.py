"""Reads a YAML 1.2 or JSON file into a model. An error names the file, line and cause."""

import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import ReaderError

from gcs.config.model import FieldError, Model, Unquoted
from gcs_common.model import limits
from gcs_common.model.errors import InvalidArgument, quote
from gcs_common.model.text import is_plain

STANDARD_INPUT = Path("-")
_MOST_VALUES = 1_000_000
"""Counted with aliases written out, since a few lines of them can stand for billions of values."""
_TAG = "tag:yaml.org,2002:"
_NOT_TEXT = {f"{_TAG}{kind}" for kind in ("null", "bool", "int", "float")}
_DATABASE_URL = re.compile(r"postgres(?:ql)?://\S*[^\s,:'\"]")
"""A typing slip can put one anywhere in a file, and it may hold a password."""
_CONSTRUCTOR = YAML(typ="safe", pure=True).constructor
_EXPECTED = {
    "bool": "true or false",
    "dict": "a mapping of keys to values",
    "model": "a mapping of keys to values",
    "float": "a number",
    "int": "a whole number",
    "list": "a list",
    "tuple": "a list",
    "string": "text",
    "path": "a path",
}

_Entries = dict[str, tuple[Node, Node]]
M = TypeVar("M", bound=Model)
Keys = Sequence[str | int]
"""The path from the top of a document to one of its values."""


def document(path: Path) -> "Document":
    """A file's only document. An empty file is an empty mapping."""
    first, *others = documents(path) or [Document(str(path), MappingNode(f"{_TAG}map", []))]
    if others:
        raise others[0].error((), "a second document begins here, but the file may hold only one")
    return first


def documents(path: Path) -> list["Document"]:
    """The documents of a file, between `---` lines, less the empty ones. `-` is standard input."""
    name = "standard input" if path == STANDARD_INPUT else str(path)
    try:
        with sys.stdin.buffer if path == STANDARD_INPUT else path.open("rb") as file:
            content = file.read(limits.REQUEST_BYTES + 1)
        if len(content) > limits.REQUEST_BYTES:
            raise InvalidArgument(f"{name}: is over the limit of {limits.REQUEST_BYTES >> 20} MiB")
        roots = list(YAML(typ="safe", pure=True).compose_all(content))
    except OSError as error:
        raise InvalidArgument(f"cannot read {name}: {error.strerror}") from None
    except ReaderError as error:
        cause = f"is not UTF-8 text ({error.reason} at offset {error.position}); save it as UTF-8"
        raise InvalidArgument(f"{name}: {cause}") from None
    except MarkedYAMLError as error:
        raise InvalidArgument(f"{name}:{_syntax_error(error)}") from None
    except RecursionError:
        raise InvalidArgument(f"{name}: is nested too deeply") from None
    return [Document(name, root) for root in roots if root.tag != f"{_TAG}null"]


@dataclass(frozen=True)
class Document:
    """A parsed document, which knows the line of each of its values."""

    name: str
    root: Node
    _mappings: dict[Node, _Entries] = field(default_factory=dict, init=False, repr=False)

    def items(self) -> list["Document"]:
        """Each item of a document that is a list, or else the document itself."""
        if isinstance(self.root, SequenceNode):
            return [Document(self.name, item) for item in self.root.value]
        return [self]

    def validate(self, model: type[M]) -> M:
        """Convert the document, or raise `InvalidArgument` for the first thing wrong with it."""
        try:
            return model.model_validate(self._data(self.root, iter(range(_MOST_VALUES))))
        except RecursionError:
            raise self.error((), "is nested too deeply, or an alias holds itself") from None
        except ValidationError as error:
            raise self.error(*_explain(error.errors(include_url=False)[0])) from None

    def error(self, keys: Keys, cause: str) -> InvalidArgument:
        """An error about a value, on its line or on that of the nearest thing that holds it."""
        node = marked = self.root
        place = ""
        for index, key in enumerate(keys):
            if found := self._child(node, key):
                marked, node = found
            elif index < len(keys) - 1:
                continue  # Pydantic also names the members of a union, which are not in the file.
            place += f"[{key}]" if isinstance(key, int) else f".{_shown(key)}"
        return self._refuse(marked, f"{place.removeprefix('.')}: {cause}" if place else cause)

    def _refuse(self, node: Node, cause: str) -> InvalidArgument:
        line = node.start_mark.line + 1 if node.start_mark else 1
        return InvalidArgument(f"{self.name}:{line}: {_DATABASE_URL.sub('postgresql://…', cause)}")

    def _child(self, node: Node, key: str | int) -> tuple[Node, Node] | None:
        if isinstance(node, MappingNode) and isinstance(key, str):
            return self._entries(node).get(key)
        if isinstance(node, SequenceNode) and isinstance(key, int) and key < len(node.value):
            return node.value[key], node.value[key]
        return None

    def _data(self, node: Node, budget: Iterator[int]) -> object:
        if next(budget, None) is None:
            raise self._refuse(self.root, f"holds more than {_MOST_VALUES:,} values")
        if not str(node.tag).startswith(_TAG):
            raise self._refuse(node, f"YAML reads {quote(node.tag)} as a tag; put it in quotes")
        if isinstance(node, MappingNode):
            entries = self._entries(node)
            return {key: self._data(value, budget) for key, (_, value) in entries.items()}
        if isinstance(node, SequenceNode):
            return [self._data(item, budget) for item in node.value]
        try:
            return _scalar(node)
        except (ValueError, LookupError):
            raise self._refuse(node, f"cannot read {quote(node.value)}") from None

    def _entries(self, mapping: Node) -> _Entries:
        """A mapping's own entries, over those that `<<` merges in."""
        if not isinstance(mapping, MappingNode):
            raise self._refuse(mapping, "only a mapping can be merged with <<")
        if mapping in self._mappings:
            return self._mappings[mapping]
        merged: _Entries = {}
        own: _Entries = {}
        for key, value in mapping.value:
            if not isinstance(key, ScalarNode):
                raise self._refuse(key, "a key must be text")
            if key.tag == f"{_TAG}merge":
                for source in value.value if isinstance(value, SequenceNode) else [value]:
                    merged = self._entries(source) | merged
            elif key.value in own:
                first = own[key.value][0].start_mark.line + 1
                raise self._refuse(
                    key, f"{_shown(key.value)}: is given twice, first on line {first}"
                )
            else:
                own[key.value] = key, value
        return self._mappings.setdefault(mapping, merged | own)


def _scalar(node: Node) -> str:
    if node.tag not in _NOT_TEXT:
        # JSON escapes a character such as an emoji as two halves, which YAML leaves apart.
        return str(node.value.encode("utf-16", "surrogatepass").decode("utf-16"))
    scalar = Unquoted(node.value)
    scalar.value = _CONSTRUCTOR.yaml_constructors[node.tag](_CONSTRUCTOR, node)
    return scalar


def _shown(key: str) -> str:
    return key if is_plain(key) and 0 < len(key) <= 80 else quote(key)


def _syntax_error(error: MarkedYAMLError) -> str:
    mark, begun = error.problem_mark or error.context_mark, error.context_mark
    cause, before = error.problem, mark.buffer[: mark.pointer]
    if "'\\t'" in cause:
        cause = "YAML is indented with spaces, and this line has a tab"
    elif comment := re.search(r"^ *//", before, re.MULTILINE):
        line = before.count("\n", 0, comment.start()) + 1
        cause += f"; line {line} starts with //, but a comment starts with #"
    elif "\xa0" in before:
        line = before.count("\n", 0, before.rindex("\xa0")) + 1
        cause += f"; line {line} has a no-break space, which YAML does not take for a space"
    elif begun and begun.line != mark.line:
        cause += f", {error.context} that begins on line {begun.line + 1}"
    return f"{mark.line + 1}: {cause}"


def _explain(error: ErrorDetails) -> tuple[Keys, str]:
    keys, given = error["loc"], error["input"]
    if isinstance(raised := error.get("ctx", {}).get("error"), ValueError):
        return (*keys, *(raised.below if isinstance(raised, FieldError) else ())), str(raised)
    if error["type"] == "missing":
        return keys, "is missing"
    kinds: dict[type, str] = {dict: "a mapping", list: "a list"}
    shown = kinds.get(type(given), quote(given) if given != "" else "empty")
    if expected := _EXPECTED.get(error["type"].removesuffix("_type").removesuffix("_parsing")):
        return keys, f"is {shown}, must be {expected}"
    demand = error["msg"].partition(" should ")[2].replace(" after validation", "")
    return keys, f"is {shown}, must {demand}" if demand else error["msg"]
