"""A slip in the settings file does not show the database's password."""

import pytest

from gcs.cli.settings import _read
from gcs_common.model.errors import InvalidArgument

URL = "postgresql://gcs:hunter2@127.0.0.1/gcs"


@pytest.mark.parametrize(
    "content", [f"store:{URL}", f"store {URL}", f"{URL}: true", f"node_timeout: {URL}"]
)
def test_an_error_in_the_settings_file_hides_the_url(tmp_path, content):
    (tmp_path / "settings.yaml").write_text(content)
    with pytest.raises(InvalidArgument, match=r"settings\.yaml:1: .*postgresql://…") as caught:
        _read(tmp_path / "settings.yaml")
    assert "hunter2" not in str(caught.value)
