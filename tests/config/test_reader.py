"""Files as people save them, and the errors for those that are wrong."""

import json

import pytest
from pydantic import Field

from gcs.config.amounts import parse_amount, parse_seconds
from gcs.config.model import Amounts, Model, Seconds, Verbatim
from gcs.config.reader import document
from gcs_common.model.errors import InvalidArgument


class Machine(Model):
    resources: Amounts
    labels: dict[str, str] = Field({})
    count: int = 1
    spot: bool = False


class Fleet(Model):
    name: str = ""
    machines: list[Machine] = Field([])
    timeout: Seconds | None = 60
    template: Verbatim = Field({})


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(content):
        path = tmp_path / "fleet.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return document(path.relative_to(tmp_path)).validate(Fleet)

    return load


@pytest.mark.parametrize(
    "typed", ["no", "1.10", "007", "true", "null", "1e3", "2024-01-02", "0x1F"]
)
def test_text_stays_as_typed(load, typed):
    fleet = load(f"machines:\n- resources: {{CPU: 1}}\n  labels: {{{typed}: {typed}}}")
    [(key, value)] = fleet.machines[0].labels.items()
    assert (key, value, type(value)) == (typed, typed, str)


def test_each_field_converts_its_own_text(load):
    fleet = load(
        "timeout: 1m30s\ntemplate: {a: [1, '1', true, no, null, 0.5]}\n"
        "machines: [{resources: {cpu: 500m, memory: 16Gi}, count: 010, spot: yes}]"
    )
    assert fleet.timeout == 90
    assert fleet.template == {"a": [1, "1", True, "no", None, 0.5]}
    assert fleet.machines == [
        Machine(resources={"cpu": 0.5, "memory": 16 << 30}, count=10, spot=True)
    ]


def test_a_key_without_a_value_is_not_given_unless_it_may_be_null(load):
    assert load("machines:\nname: ~\ntimeout: null") == Fleet(timeout=None)
    assert load("# Nothing yet.\n") == Fleet()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("layout", [{"indent": "\t"}, {"separators": (",", ":")}])
def test_json_as_programs_save_it(load, encoding, layout):
    data = {"name": "é🚀/", "machines": [{"resources": {"memory": 2e20}, "spot": True}]}
    content = json.dumps(data, **layout).replace("\n", "\r\n").encode(encoding)
    assert load(content) == Fleet(**data)


def test_anchors_and_merges(load):
    fleet = load("machines:\n- &a {resources: {CPU: 1}, count: 2}\n- {<<: *a, count: 3}\n- *a")
    assert [machine.count for machine in fleet.machines] == [2, 3, 2]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("name: a\nmachnes: []", ":2: machnes: is not a known key; did you mean 'machines'?"),
        ("machines:\n- resources: {}\n  Count: 2", ":3: machines[0].Count: is not a known key; d"),
        ("name: a\n\nname: b", ":3: name: is given twice, first on line 1"),
        ("machines:\n- count: 2", ":2: machines[0].resources: is missing"),
        ("machines:\n- resources: {}\n  count: 1.5", ":3: machines[0].count: is '1.5', must be a "),
        ("machines:\n- resources:\n    memory: 500m", ":3: machines[0].resources.memory: is '500m"),
        ("machines: {a: b}", ":1: machines: is a mapping, must be a list"),
        ("\ntimeout: -1", ":2: timeout: is '-1', must be a duration"),
        ("- a", ":1: is a list, must be a mapping"),
        ("name: !spot", ":1: YAML reads '!spot' as a tag; put it in quotes"),
        ("name: !!bool maybe", ":1: cannot read 'maybe'"),
        ("machines:\n\t- a", ":2: YAML is indented with spaces"),
        ("name: [a\ntimeout: 1", ":2: expected ',' or ']'"),
        ("name:\xa0a\ntimeout: 1", ":2: mapping values are not allowed here; line 1 has a no-br"),
        ('{\n // a\n "name": "b"}', ":3: expected ',' or '}', but got ':'; line 2 starts with //"),
        ("name: a\n---\nname: b", ":3: a second document"),
        ("template: &a {a: *a}", ":1: is nested too deeply"),
        ("[" * 1000, ": is nested too deeply"),
        (b"name: caf\xe9", ": is not UTF-8 text"),
        ('"\\e[2J": 1', r":1: '\x1b[2J': is not a known key"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_an_error_names_the_file_the_line_and_the_cause(load, content, message):
    with pytest.raises(InvalidArgument) as raised:
        load(content)
    assert str(raised.value).startswith(f"fleet.yaml{message}")


@pytest.mark.parametrize("form", ["[{}]", "{{<<: [{}]}}"])
def test_aliases_cannot_stand_for_billions_of_values(load, form):
    levels = [f"  a{n}: &a{n} " + form.format(f"*a{n - 1}, " * 9) for n in range(1, 12)]
    content = "template:\n  a0: &a0 {}\n" + "\n".join(levels)
    if "<<" in form:
        assert load(content).template["a11"] == {}
    else:
        with pytest.raises(InvalidArgument, match="more than 1,000,000 values"):
            load(content)


@pytest.mark.parametrize(
    ("name", "text", "amount"),
    [
        ("CPU", "700m", 0.7),
        ("gpu", " .5 ", 0.5),
        ("memory", "500M", 5e8),
        ("memory", "500mb", 5e8),
        ("memory", "1.5 GiB", 3 << 29),
        ("memory", "16g", 16e9),
        ("memory", "2e9", 2e9),
        ("memory", "1_024B", 1024),
        ("disk", "500m", 0.5),
        ("disk", "500M", 5e8),
    ],
)
def test_amounts(name, text, amount):
    assert parse_amount(name, text) == amount


@pytest.mark.parametrize(
    ("name", "text"),
    [("memory", "500m"), ("CPU", "500M"), ("CPU", "1,5"), ("CPU", ""), ("memory", "1Xi")],
)
def test_amounts_that_would_be_misread_are_refused(name, text):
    with pytest.raises(InvalidArgument, match=f"is '{text}'"):
        parse_amount(name, text)


def test_durations():
    assert [parse_seconds(text) for text in ("2.5", "250ms", "5 min", "1h 30m")] == [
        *(2.5, 0.25, 300, 5400)
    ]
    for text in ("", "1h30", "soon", "nan", "5M"):
        with pytest.raises(InvalidArgument, match="must be a duration"):
            parse_seconds(text)
