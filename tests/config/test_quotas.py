"""Quota files."""

import pytest

from gcs.config.quotas import read_quotas
from gcs_common.model.errors import InvalidArgument


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("", ":1: quotas: is missing"),
        ("quotas:", ":1: quotas: is missing"),
        ("nlp: {weight: 2}", ":1: nlp: is not a known key; teams go under `quotas`"),
        ("quotas:\n  a:\n    limits: {}", ":3: quotas.a.limits: .* did you mean 'limit'"),
        ("quotas:\n  a:\n    limit:\n      GPU:\n        H100: 1", ":4: .* as in `GPU:H100: 16`"),
        ("quotas:\n  a:\n    limit:\n      GPU:H100: 80G", ":4: .*GPU:H100: is '80G', must be a"),
        ("quotas:\n  a:\n    limit: {GPU: 1}\n    guarantee: {GPU: 2}", ":4: .* above its limit"),
        ("quotas:\n  a:\n    limit: {GPU:4}", ":3: .*GPU:4: has no amount; .* a space"),
        ("quotas:\n  a:\n    limit: {CPU: 1,200}", ":3: .*200: has no amount; .* no comma"),
        ("quotas:\n  a:\n    weight: 0", ":3: quotas.a.weight: is 0"),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, text, error):
    (path := tmp_path / "quotas.yaml").write_text(text)
    with pytest.raises(InvalidArgument, match=error):
        read_quotas(path)
