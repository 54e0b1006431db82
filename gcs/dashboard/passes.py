"""One-use codes, and the sessions that they buy. Neither means anything to the daemon."""

import secrets
import shutil
import time
from contextlib import suppress
from pathlib import Path

from gcs_common.transport.trust import digest

FOLDER = "dashboard"
"""Where in a daemon's data folder its dashboard's passes are."""
CODE_SECONDS = 15 * 60
SESSION_SECONDS = 8 * 3600


class Passes:
    """Each is an empty file named for its hash, so only the folder's owner can issue one."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._url = folder / "url"

    def open(self, url: str) -> None:
        """Start to issue passes for the dashboard at this URL."""
        self.folder.mkdir(mode=0o700, exist_ok=True)
        self._url.write_text(url)

    def close(self) -> None:
        """Void every pass."""
        shutil.rmtree(self.folder, ignore_errors=True)

    @property
    def is_open(self) -> bool:
        """Whether a dashboard takes these passes."""
        return self._url.exists()

    def link(self) -> str:
        """A new link. Its code is in the fragment, which browsers keep out of requests."""
        return f"{self._url.read_text()}/#code={self._issue('code')}"

    def redeem(self, code: str) -> str | None:
        """Use up a code, and return a session if it was good."""
        if self._is_good("code", code, CODE_SECONDS):
            with suppress(FileNotFoundError):
                self._path("code", code).unlink()
                return self._issue("session")
        return None

    def admits(self, session: str) -> bool:
        """Whether a session is good."""
        return self._is_good("session", session, SESSION_SECONDS)

    def _issue(self, kind: str) -> str:
        secret = secrets.token_urlsafe(18)
        self._path(kind, secret).touch()
        return secret

    def _is_good(self, kind: str, secret: str, lifetime: float) -> bool:
        try:
            return secret.isascii() and (
                time.time() - self._path(kind, secret).stat().st_mtime < lifetime
            )
        except FileNotFoundError:
            return False

    def _path(self, kind: str, secret: str) -> Path:
        return self.folder / f"{kind}-{digest(secret).hex()}"
