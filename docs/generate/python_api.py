"""The public Python names, from their signatures and docstrings."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

from docs.generate.markdown import code, link, prose, table

_WIDTH = 100
_FOLDERS = ("client", "common", "protos", ".")
# What users reach through the exported names, without importing it.
_REACHED = {
    "Notice": "gcs_common.work.context.Notice",
    "ray.options": "gcs_client.ray.options",
    "ray.supervise": "gcs_client.ray.supervise",
    "ray.fit": "gcs_client.ray.fit",
}
_OF_EVERY_ERROR = ("code", "reason", "retryable")
_TESTING = ("gcs.testing.cluster.LocalCluster", "gcs.testing.cluster.LocalNode")


def page(root: Path) -> Iterator[str]:
    loader = griffe.GriffeLoader(search_paths=[root / folder for folder in _FOLDERS])
    for package in ("gcs_client", "gcs_common", "gcs"):
        loader.load(package, try_relative_path=False)
    loaded = loader.modules_collection
    client = loaded["gcs_client"]
    paths = {name: client.imports[name] for name in client.exports if name != "aio"} | _REACHED
    messages = [name for name, path in paths.items() if "_pb2." in path]
    names = {name: loaded[path] for name, path in paths.items() if name not in messages}
    errors = {name: found for name, found in names.items() if _is_error(found)}
    first = ("connect", "Client", "PlacementGroup", "Executor", "Job")
    shown = [*first, *(name for name in names if name not in (*first, *errors))]

    yield "# Python API"
    yield (
        "This page has every public name of `gcs_client` and `gcs.testing`. [The Python client]"
        "(python.md)\nexplains connections and lifetimes, and `gcs_client.aio`, which has the same"
        " classes for asyncio."
    )
    keywords: dict[str, griffe.Class] = {}
    for name in shown:
        title = name if names[name].is_class else f"gcs_client.{name}"
        yield from _describe(title, names[name], "##", keywords)
    yield "## Messages"
    yield "These are classes of the wire schema: " + (
        ", ".join(f"[`{name}`](schema.md#{name.lower()})" for name in messages) + "."
    )
    yield "## Keyword arguments"
    yield "These are the dictionaries that `**keywords` and its like stand for above."
    for name, dictionary in keywords.items():
        yield f"### {name}"
        yield _doc(dictionary)
        yield _attributes(dictionary.members.values())
    yield "## Errors"
    yield "An error is `retryable` if the same call may succeed when it is made again."
    yield table(("Error", "Is a", "Meaning"), (_error(*item) for item in errors.items()))
    yield "## gcs.testing"
    for path in _TESTING:
        yield from _describe(loaded[path].name, loaded[path], "###", keywords)


def _describe(
    title: str, found: Any, level: str, keywords: dict[str, griffe.Class]
) -> Iterator[str]:
    """A name's section. The dictionaries of keywords that it mentions are added to `keywords`."""
    yield f"{level} {title}"
    if found.is_function:
        yield _signature(found.name, found, found.returns)
    elif found.is_class and found.name in ("Client", "Api", "LocalCluster"):  # Users make these.
        yield _signature(found.name, found["__init__"], None)
    yield _doc(found)
    if found.is_function:
        if taken := _keywords_of(found):
            keywords |= {dictionary.name: dictionary for dictionary in taken}
            yield f"It takes the keywords of {' and '.join(link(d.name) for d in taken)}."
    elif found.is_class:
        members = [member for member in found.all_members.values() if _is_public(member)]
        yield _attributes(member for member in members if member.is_attribute)
        for method in (member for member in members if member.is_function):
            yield from _describe(f"{title}.{method.name}", method, f"{level}#", keywords)


def _is_public(member: Any) -> bool:
    return not member.name.startswith("_") and member.name not in ("from_proto", "begin_task")


def _is_error(found: Any) -> bool:
    return found.is_class and "GcsError" in [kind.name for kind in (found, *found.mro())]


def _doc(found: Any) -> str:
    return prose(found.docstring.value) if found.docstring else ""


def _attributes(attributes: Any) -> str:
    rows = (
        (f"`{each.name}`", f"`{_plain(each.annotation)}`" if each.annotation else "", _doc(each))
        for each in attributes
    )
    return table(("Name", "Type", "Meaning"), rows)


def _error(name: str, error: griffe.Class) -> tuple[str, str, str]:
    fields = [f"`{field}`" for field in error.attributes if field not in _OF_EVERY_ERROR]
    retryable = str(error.all_members["retryable"].value) == "True"
    sentences = [
        _doc(error),
        f"Its fields are {', '.join(fields)}." * bool(fields),
        "It is `retryable`." * retryable,
    ]
    return f"`{name}`", ", ".join(f"`{base}`" for base in error.bases), " ".join(sentences)


def _keywords_of(function: Any) -> list[griffe.Class]:
    """The dictionary in `**name: Unpack[...]`, and those that it extends."""
    for parameter in function.parameters:
        if str(parameter.annotation).startswith("Unpack["):
            dictionary = function.modules_collection[parameter.annotation.slice.canonical_path]
            return [dictionary, *dictionary.mro()]
    return []


def _signature(name: str, function: Any, returns: object) -> str:
    kinds, parts = griffe.ParameterKind, []
    stars = {kinds.var_positional: "*", kinds.var_keyword: "**"}
    for parameter in function.parameters:
        if parameter.kind == kinds.keyword_only and not any(p.startswith("*") for p in parts):
            parts.append("*")
        part = f"{stars.get(parameter.kind, '')}{parameter.name}: {_plain(parameter.annotation)}"
        if parameter.default is not None and parameter.kind not in stars:
            part += f" = {_default(parameter.default, function)}"
        if parameter.name != "self":
            parts.append(part)
    end = f" -> {_plain(returns)}" if returns else ""
    if len(line := f"{name}({', '.join(parts)}){end}") > _WIDTH:
        line = "\n".join([f"{name}(", *(f"    {part}," for part in parts), f"){end}"])
    return code(line, "py")


def _default(default: Any, function: Any) -> str:
    """A default's value, also where the source names a constant."""
    if isinstance(default, griffe.ExprName | griffe.ExprAttribute):
        return str(function.modules_collection[default.canonical_path].value)
    return str(default)


def _plain(annotation: object) -> str:
    return re.sub(r"\b(runs|arguments)\.", "", str(annotation))
