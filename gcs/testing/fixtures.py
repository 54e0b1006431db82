"""The pytest plugin."""

from collections.abc import Iterator
from pathlib import Path

import pytest

from gcs import testing


@pytest.fixture
def gcs_cluster(tmp_path: Path, request: pytest.FixtureRequest) -> Iterator["testing.LocalCluster"]:
    """A running daemon with no nodes yet. An indirect parameter is a dict of its settings."""
    with testing.LocalCluster(tmp_path / "gcs", **getattr(request, "param", {})) as cluster:
        yield cluster
