"""What work wrote stays only while there is room and time."""

from types import SimpleNamespace

from gcs.agent.execution import leftovers


def test_the_oldest_go_for_room_and_all_go_with_age(tmp_path, monkeypatch):
    monkeypatch.setattr(leftovers.shutil, "disk_usage", lambda _: SimpleNamespace(free=7_000_000))
    kept = leftovers.Leftovers(tmp_path)
    for name in "abc":
        (folder := tmp_path / name).mkdir()
        (folder / "model").write_bytes(bytes(1_000_000))
        kept.keep(folder, leftovers.written_since(folder, 0))
    kept.trim()
    assert sorted(path.parent.name for path in tmp_path.glob("*/model")) == ["b", "c"]
    later = leftovers.time.time() + leftovers.KEPT_DAYS * 86400 + 1
    monkeypatch.setattr(leftovers, "time", SimpleNamespace(time=lambda: later))
    kept.trim()
    assert not list(tmp_path.iterdir())
