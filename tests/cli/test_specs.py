"""Spec files and group flags mean what the same arguments mean in Python."""

import json
from pathlib import Path

import jsonschema
import pytest
from ruamel.yaml import YAML

from gcs.cli.spec_options import read_specs
from gcs.config.spec import SpecFile
from gcs_common.model.errors import InvalidArgument
from gcs_common.model.requirements import parse_requirements
from gcs_common.model.specs import Keywords, build_spec

SCHEMA = Path(__file__).parents[2] / "docs" / "group-spec.schema.json"
A_IS_B = {"a": "b"}
EVERYTHING = """
$schema: group-spec.schema.json
name: 007
option_name: big
option_metadata: {batch: 064}
lifetime: detached
strategy: spread
bundles:
  - resources: {gpu: 2, memory: 2e9}
    label_selector: {spot: no, driver: 1.10}
    count: 2
  - resources: {CPU: 500m}
bundle_label_selector: {zone: "in(a, b)"}
topology_strategy: {zone: STRICT_PACK, rack: PACK}
fallback_options:
  - name: anywhere
    fallback_after: 2m
  - bundles: [{resources: {CPU: 1}, count: 2}, {resources: {memory: 16Gi}}]
    bundle_label_selector: [{zone: "!a"}, {}]
    metadata: {slow: true}
priority: -3
preemptible: true
upgrade: true
fallback_after: 30
repair_timeout: null
grace_period: 1m30s
time_limit: 2h
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(content, **flags):
        Path("g.yaml").write_text(content)
        return read_specs([Path("g.yaml")], **flags)

    return load


def meaning(spec):
    return spec.name, spec.detached, parse_requirements(spec).encoded


def test_a_file_has_the_keys_and_the_meaning_of_the_python_api(load):
    zone = {"zone": "in(a,b)"}
    arguments = {
        "name": "007",
        "option_name": "big",
        "option_metadata": {"batch": "064"},
        "lifetime": "detached",
        "strategy": "SPREAD",
        "bundles": [{"GPU": 2, "memory": 2e9}] * 2 + [{"CPU": 0.5}],
        "bundle_label_selector": [{"spot": "no", "driver": "1.10", **zone}] * 2 + [zone],
        "topology_strategy": {"zone": "STRICT_PACK", "rack": "PACK"},
        "fallback_options": [
            {"name": "anywhere", "fallback_after": 120},
            {
                "bundles": [{"CPU": 1}, {"CPU": 1}, {"memory": 16 << 30}],
                "bundle_label_selector": [{"zone": "!a"}, {"zone": "!a"}, {}],
                "metadata": {"slow": "true"},
            },
        ],
        "priority": -3,
        "preemptible": True,
        "upgrade": True,
        "fallback_after": 30,
        "repair_timeout": None,
        "grace_period": 90,
        "time_limit": 7200,
    }
    [spec] = load(EVERYTHING)
    assert meaning(spec) == meaning(build_spec(arguments))
    assert set(Keywords.__annotations__) < set(arguments) < set(SpecFile.model_fields)


def test_flags():
    [spec] = read_specs(
        bundles=["2x GPU=1, memory=2e+9", "cpu=500m"],
        selectors=["zone=in(a,b)"],
        topology=["rack=pack"],
        fallback=["3xCPU=1+xpu=1"],
        priority=2,
    )
    arguments = {
        "bundles": [{"GPU": 1, "memory": 2e9}] * 2 + [{"CPU": 0.5}],
        "bundle_label_selector": {"zone": "in(a,b)"},
        "topology_strategy": {"rack": "PACK"},
        "fallback_options": [{"bundles": [{"CPU": 1}] * 3 + [{"xpu": 1}]}],
        "priority": 2,
    }
    assert meaning(spec) == meaning(build_spec(arguments))


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("2xCPU=1 --selector a=b", {"bundles": [{"CPU": 1}] * 2, "bundle_label_selector": A_IS_B}),
        ("-l a=b", {"bundle_label_selector": A_IS_B}),
        ("-l 'a=in(b, c)'  -l d=!e", {"bundle_label_selector": {"a": "in(b,c)", "d": "!e"}}),
        ("-b CPU=1 -b my-tpu=2", {"bundles": [{"CPU": 1}, {"my-tpu": 2}]}),
        ("--strategy=strict_pack", {"strategy": "STRICT_PACK"}),
        ("--topology rack=PACK", {"topology_strategy": {"rack": "PACK"}}),
    ],
)
def test_a_fallback_takes_the_primarys_flags(typed, meant):
    [spec] = read_specs(bundles=["GPU=8"], strategy="SPREAD", selectors=["x=y"], fallback=[typed])
    primary = {"bundles": [{"GPU": 8}], "strategy": "SPREAD", "bundle_label_selector": {"x": "y"}}
    assert meaning(spec) == meaning(build_spec(primary | {"fallback_options": [meant]}))


@pytest.mark.parametrize(
    ("typed", "selectors", "message"),
    [
        ("GPU=1 --priority 2", [], "takes only --bundle, .* and not --priority$"),
        ("GPU=1 -l", [], "^--fallback 'GPU=1 -l': -l needs a value$"),
        ("GPU=1 -l A100", [], "--selector: 'A100' is not of the form KEY=VALUE$"),
        ("--strategy PACK --strategy SPREAD", [], "--strategy is given twice$"),
        ("--strategy wide", [], "strategy: is 'wide', must be one of PACK"),
        ("", [], "'' is not of the form KEY=VALUE"),
        ("GPU=1,model=A100", [], "model is 'A100', must be a number.* go inside its quotes"),
        ("GPU=1", ["model=H100", "model=A100"], "model is given twice.* go inside its quotes"),
    ],
)
def test_a_mistake_in_a_fallback_is_named(typed, selectors, message):
    with pytest.raises(InvalidArgument, match=message):
        read_specs(bundles=["GPU=8"], selectors=selectors, fallback=[typed])


def test_flags_override_a_files_name_and_policy_but_not_its_options(load):
    [spec] = load(EVERYTHING, name="other", upgrade=False)
    assert (spec.name, spec.policy.upgrade, spec.policy.priority) == ("other", False, -3)
    with pytest.raises(InvalidArgument, match="cannot be used with --bundle"):
        load(EVERYTHING, strategy="PACK")
    with pytest.raises(InvalidArgument, match=r"^priority: "):
        load(EVERYTHING, priority=2**40)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("fallback_options", "fallbacks", "15: fallbacks: is not a known key; did you mean 'fall"),
        ("- resources: {CPU: 500m}", "- CPU: 1", "12: bundles[1].CPU: is not a known key; amounts"),
        ("{CPU: 500m}", "{CPU: -1}", "12: bundles[1].resources: CPU is -1, must be positive"),
        ("{CPU: 500m}", "{CPU: 0}", "12: bundles[1].resources: asks for nothing"),
        ("16Gi", "500m", "18: fallback_options[1].bundles[1].resources.memory: is '500m', but"),
        ("spot: no", "spot: in(a", "10: bundles[0].label_selector.spot: 'in(a' is none of"),
        ("    count: 2", "    count: 0", "11: bundles[0].count: is '0', must be greater than"),
        ("    count: 2", "    count: 10000", "8: bundles: has 10,001 bundles, the limit is 10,000"),
        ("spread", "wide", "7: strategy: is 'WIDE', must be 'PACK', 'SPREAD'"),
        ("rack: PACK", "a b: PACK", "14: topology_strategy: the label key 'a b' must be"),
        ('"!a"}, {}]', "b}, {}, {}]", "19: fallback_options[1].bundle_label_selector: has 3 entr"),
        ("anywhere", "x" * 300, "16: fallback_options[0].name: has 300 bytes"),
        ("-3", str(2**40), "21: priority: is 1099511627776, must be a 32-bit integer"),
        ("2h", "0", "27: time_limit: must be above 0; leave it out for no limit"),
        ("2h", "2:00:00", "27: time_limit: is '2:00:00', must be a duration such as"),
        (EVERYTHING, "# Empty\n", " holds no group"),
    ],
    ids=lambda value: value[:20].strip(),
)
def test_an_error_has_its_line(load, old, new, message):
    with pytest.raises(InvalidArgument) as raised:
        load(EVERYTHING.replace(old, new))
    assert str(raised.value).startswith(f"g.yaml:{message}")


def test_the_published_schema_is_current_and_agrees_with_the_reader(alone):
    assert alone("schema") == SCHEMA.read_text(), f"run `gcs schema > docs/{SCHEMA.name}`"
    validator = jsonschema.Draft202012Validator(json.loads(SCHEMA.read_text()))
    yaml = YAML(typ="safe", pure=True)
    validator.validate(yaml.load(EVERYTHING))
    assert not validator.is_valid(yaml.load(EVERYTHING.replace("count", "cuont")))
