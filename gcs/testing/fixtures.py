"""The pytest plugin."""

from collections.abc import Iterator
from pathlib import Path

import pytest

from gcs import testing


@pytest.fixture
def gcs_cluster(
    tmp_path: Path, request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch
) -> Iterator["testing.LocalCluster"]:
    """A running daemon with no nodes yet, which a plain `connect()` finds too.

    An indirect parameter is a dict of its settings.
    """
    with testing.LocalCluster(tmp_path / "gcs", **getattr(request, "param", {})) as cluster:
        for name, value in cluster.env.items():
            monkeypatch.setenv(name, value)
        yield cluster
