"""The generated pages leave out nothing that the running program has."""

import dataclasses
import importlib
import re
from pathlib import Path

import pytest

import gcs_client
from gcs.cli import COMMANDS
from gcs.config.amounts import parse_bytes, parse_seconds
from gcs.server.settings import Settings

ROOT = Path(__file__).parents[2]


def page(name):
    return (ROOT / "docs/reference" / name).read_text()


def sections(name):
    parts = re.split(r"^#+ (.+)\n", page(name), flags=re.MULTILINE)
    assert len(set(parts[1::2])) == len(parts[1::2]), "two headings would share an anchor"
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def test_every_command_has_a_section():
    assert {f"gcs {name}" for name in COMMANDS} <= sections("commands.md").keys()


def test_every_setting_has_a_default_that_reads_back_as_its_own():
    shown = dict(re.findall(r"^\| `(\w+)` \| `?([^`|]+)`? \|", page("settings.md"), re.MULTILINE))
    for setting in dataclasses.fields(Settings):
        parse = {float: parse_seconds, int: parse_bytes}.get(type(setting.default))
        assert setting.name in shown
        assert not parse or parse(shown[setting.name]) == setting.default


@pytest.mark.parametrize("name", ["Client", "PlacementGroup", "Job", "Api"])
def test_every_member_of_a_class_is_described(name):
    found = sections("api.md")
    for member in dir(getattr(gcs_client, name)):
        assert member[0] == "_" or f"{name}.{member}" in found or f"`{member}`" in found[name]


def test_every_method_of_every_service_is_described():
    found = sections("schema.md")
    for file in ROOT.glob("protos/gcs_protos/v1/*_service.proto"):
        descriptor = importlib.import_module(f"gcs_protos.v1.{file.stem}_pb2").DESCRIPTOR
        for service in descriptor.services_by_name.values():
            assert all(f"`{method.name}`" in found[service.name] for method in service.methods)
