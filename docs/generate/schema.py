"""The wire schema, from its descriptors and their comments."""

from collections.abc import Iterator
from typing import Any

from google.protobuf.descriptor_pb2 import (
    DescriptorProto,
    EnumDescriptorProto,
    FieldDescriptorProto,
    FileDescriptorProto,
    FileDescriptorSet,
    ServiceDescriptorProto,
)

from docs.generate.markdown import link, prose, table

_PACKAGE = "gcs.v1"
_NEVER_SENT = ("storage.proto", "usage.proto", "records.proto")

Location = tuple[int, ...]
"""Where an element is in its file's descriptor: field numbers and indexes in turn."""


def page(image: bytes) -> Iterator[str]:
    yield "# Wire schema"
    yield (
        f"This page has every service and message of the package `{_PACKAGE}`, whose files are in\n"
        "`protos/gcs_protos/v1`. [gRPC](grpc.md) shows how to call them, and gives the limits."
    )
    files = [
        _File(file)
        for file in sorted(FileDescriptorSet.FromString(image).file, key=lambda file: file.name)
        if file.package == _PACKAGE and not file.name.endswith(_NEVER_SENT)
    ]
    yield "## Services"
    for file in files:
        yield from file.services()
    for file in files:
        yield from file.types()


class _File:
    def __init__(self, file: FileDescriptorProto) -> None:
        self._file = file
        self._comments = {
            tuple(at.path): prose(at.leading_comments.replace("\n ", "\n"))
            for at in file.source_code_info.location
            if at.leading_comments
        }

    def services(self) -> Iterator[str]:
        for at, service in _each(self._file, "service", ()):
            yield from self._service(service, at)

    def types(self) -> Iterator[str]:
        yield f"## {self._file.name.rpartition('/')[2]}"
        yield self._comment((FileDescriptorProto.SYNTAX_FIELD_NUMBER,))
        for at, enum in _each(self._file, "enum_type", ()):
            yield from self._enum(enum.name, enum, at)
        for at, message in _each(self._file, "message_type", ()):
            yield from self._message(message.name, message, at)

    def _service(self, service: ServiceDescriptorProto, at: Location) -> Iterator[str]:
        yield f"### {service.name}"
        yield self._comment(at)
        rows = (
            (
                f"`{method.name}`",
                "stream of " * method.client_streaming + _named(method.input_type),
                "stream of " * method.server_streaming + _named(method.output_type),
                self._comment(place),
            )
            for place, method in _each(service, "method", at)
        )
        yield table(("Method", "Request", "Response", "Meaning"), rows)

    def _message(self, name: str, message: DescriptorProto, at: Location) -> Iterator[str]:
        yield f"### {name}"
        yield self._comment(at)
        rows = (
            (f"`{field.name}`", str(field.number), _type(field, message), self._comment(place))
            for place, field in _each(message, "field", at)
        )
        yield table(("Field", "Number", "Type", "Meaning"), rows) or "It has no fields."
        for place, enum in _each(message, "enum_type", at):
            yield from self._enum(f"{name}.{enum.name}", enum, place)
        for place, nested in _each(message, "nested_type", at):
            if not nested.options.map_entry:
                yield from self._message(f"{name}.{nested.name}", nested, place)

    def _enum(self, name: str, enum: EnumDescriptorProto, at: Location) -> Iterator[str]:
        yield f"### {name}"
        yield self._comment(at)
        rows = (
            (f"`{value.name}`", str(value.number), self._comment(place))
            for place, value in _each(enum, "value", at)
        )
        yield table(("Value", "Number", "Meaning"), rows)

    def _comment(self, at: Location) -> str:
        return self._comments.get(at, "")


def _each(parent: Any, field: str, at: Location) -> Iterator[tuple[Location, Any]]:
    number = parent.DESCRIPTOR.fields_by_name[field].number
    for index, element in enumerate(getattr(parent, field)):
        yield (*at, number, index), element


def _type(field: FieldDescriptorProto, message: DescriptorProto) -> str:
    for entry in message.nested_type:
        if entry.options.map_entry and field.type_name.endswith(f".{message.name}.{entry.name}"):
            return "map from {} to {}".format(*(_type(part, entry) for part in entry.field))
    scalar = FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
    kind = _named(field.type_name) if field.type_name else f"`{scalar}`"
    if field.proto3_optional:
        return f"optional {kind}"
    if field.HasField("oneof_index"):
        return f"{kind}, in the oneof `{message.oneof_decl[field.oneof_index].name}`"
    return "repeated " * (field.label == field.LABEL_REPEATED) + kind


def _named(full_name: str) -> str:
    name = full_name.removeprefix(f".{_PACKAGE}.")
    return f"`{name[1:]}`" if name == full_name else link(name)
