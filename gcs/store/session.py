"""A connection to PostgreSQL on which every wait is bounded, and no error shows the password."""

import os
import re
import socket
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from gcs.store.base import StoreError
from gcs_common.model.errors import InvalidArgument

TIMEOUT = 5.0

# libpq ends a password at its first "@" or "/", and would quote the rest as a host or a database.
_URL = re.compile(r"postgres(?:ql)?://(?:[^@/]*@)?[^@]*")
_DEFAULTS: dict[str, Any] = {
    "application_name": "gcs-placement",
    "connect_timeout": int(TIMEOUT),
    "target_session_attrs": "read-write",  # Of several hosts, the primary.
}


class DatabaseUrl:
    """A URL. As text, it is only the server and the database that it names."""

    def __init__(self, url: str) -> None:
        try:
            parts = conninfo_to_dict(url.strip()) if _URL.fullmatch(url.strip()) else None
        except (psycopg.Error, UnicodeError):
            parts = None
        if parts is None or not re.fullmatch(r"[\d,]*", str(parts.get("port", ""))):
            raise InvalidArgument(
                "store: is not of the form postgresql://user:password@host:port/database. "
                "Write '@', '/' and '%' within a part as %40, %2F and %25"
            )
        self.conninfo = make_conninfo("", **{**_DEFAULTS, **parts})
        server = ":".join(str(parts[name]) for name in ("host", "port") if name in parts)
        self._name = f"postgresql://{server}/{parts.get('dbname', '')}"

    def __str__(self) -> str:
        return self._name


class PostgresSession:
    """Runs one statement at a time, from any thread. After one fails, so do all that follow."""

    def __init__(self, database: DatabaseUrl, setup: str) -> None:
        self.failure: str | None = None
        self._database = database
        try:
            self._connection = psycopg.connect(database.conninfo, autocommit=True)
        except psycopg.Error as error:
            raise StoreError(f"cannot connect to {database}: {_cause(error)}") from None
        # A frozen server's machine still acknowledges packets, so no timeout of libpq's would fire.
        # Statements therefore run on a thread, which is woken by shutting its socket down.
        self._socket = socket.socket(fileno=os.dup(self._connection.fileno()))
        self._thread = ThreadPoolExecutor(1, "gcs-postgres")
        self.run(setup)

    def run(
        self, statement: str, values: Mapping[str, object] | None = None, timeout: float = TIMEOUT
    ) -> list[Any]:
        """The rows of a statement, which is a transaction and a round trip of its own."""
        try:
            return self._thread.submit(self._execute, statement, values).result(timeout)
        except TimeoutError:
            self.close(f"it did not answer within {timeout:.0f} s")
        except (psycopg.Error, RuntimeError) as error:
            self.close(_cause(error))
        raise StoreError(f"cannot use {self._database}: {self.failure}")

    def close(self, cause: str = "the connection was closed") -> None:
        """Disconnect, which frees the session's locks and fails a statement that is under way."""
        self.failure = self.failure or cause
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
        self._thread.shutdown()
        self._connection.close()

    def _execute(self, statement: str, values: Mapping[str, object] | None) -> list[Any]:
        # Without values the statement travels as one message, which a server never has half of.
        prepare = values is not None
        cursor = self._connection.execute(statement, values, prepare=prepare, binary=prepare)
        return cursor.fetchall() if cursor.rownumber is not None else []


def _cause(error: Exception) -> str:
    """The first line. Later ones may quote a record."""
    return " ".join(str(error).partition("\n")[0].split())
