"""How a program is found on a machine that lacks it. `apt-get` is a script of the test's."""

import os

import pytest

from tests.programs import from_debian


@pytest.fixture
def apt_get(tmp_path, monkeypatch):
    def script(body, user=0):
        (tmp_path / "apt-get").write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / "apt-get").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.setattr(os, "geteuid", lambda: user)

    return script


def test_root_gets_it_although_a_source_is_broken(apt_get, tmp_path):
    apt_get(f'case "$*" in *--yes*chromium*) /bin/cp "$0" {tmp_path}/chromium;; *) exit 100;; esac')
    assert from_debian(["chromium"], ["chromium"]) == str(tmp_path / "chromium")


@pytest.mark.parametrize(("user", "cause"), [(1000, "^These tests"), (0, "no such package")])
def test_a_failure_names_the_cause_and_the_next_step(apt_get, user, cause):
    apt_get("echo no such package >&2; exit 100", user)
    with pytest.raises(RuntimeError, match=f"(?s){cause}.*sudo apt-get install"):
        from_debian(["chromium"], ["chromium"])
