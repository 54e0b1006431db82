"""A real PostgreSQL server on a free loopback port."""

import itertools
import os
import pwd
import secrets
import signal
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg

from tests.programs import bin_dir
from tests.waiting import eventually


class Postgres:
    def __init__(self, port, password):
        self.port = port
        self.password = password
        self._numbers = itertools.count()

    def url(self, database, role="gcs"):
        return f"postgresql://{role}:{self.password}@127.0.0.1:{self.port}/{database}"

    def new_database(self):
        """The URL of an empty database."""
        name = f"test_{next(self._numbers)}"
        query(self.url("postgres"), f"CREATE DATABASE {name}")
        return self.url(name)

    def is_up(self):
        try:
            return query(self.url("postgres", "admin"), "SELECT")
        except psycopg.OperationalError:
            return False


def query(url, statement):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.rownumber is not None else None


def daemon_sessions(url, column="pid"):
    """A value for each of the server's processes that serves a daemon on this database."""
    theirs = "application_name = 'gcs-placement' AND datname = current_database()"
    return [row[0] for row in query(url, f"SELECT {column} FROM pg_stat_activity WHERE {theirs}")]


def cut_sessions(url):
    daemon_sessions(url, "pg_terminate_backend(pid)")


@contextmanager
def run_postgres(primary=None):
    """A new server, or a standby of another."""
    with tempfile.TemporaryDirectory(prefix="gcs-postgres-") as scratch:
        folder, programs = Path(scratch), bin_dir("postgresql")
        how = {"cwd": folder}
        if os.geteuid() == 0:
            # PostgreSQL refuses to run as root, and root's folders may be closed to others.
            nobody = pwd.getpwnam("nobody")
            how |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            os.chown(folder, nobody.pw_uid, nobody.pw_gid)
            if subprocess.run(["test", "-x", programs / "postgres"], **how).returncode:
                programs = bin_dir("postgresql", tools=folder)
        with socket.create_server(("127.0.0.1", 0)) as free:
            server = Postgres(free.getsockname()[1], secrets.token_hex(8))
        server.password = (primary or server).password
        (folder / "password").write_text(server.password)
        (folder / "password").chmod(0o644)
        initdb = [programs / "initdb", "--pgdata=data", "--username=admin", "--pwfile=password"]
        initdb += ["--auth=scram-sha-256", "--no-locale", "--encoding=UTF8", "--no-sync"]
        if primary:
            initdb = [programs / "pg_basebackup", "--pgdata=data", "--write-recovery-conf"]
            initdb += ["--checkpoint=fast", "--no-sync", f"--dbname={primary.url('', 'admin')}"]
        subprocess.run(initdb, stdout=subprocess.DEVNULL, check=True, **how)
        command = [programs / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", str(server.port)]
        command += ["--unix-socket-directories=", "--log-min-messages=panic"]
        with subprocess.Popen(command, **how) as process:
            try:
                eventually(lambda: process.poll() is not None or server.is_up())
                assert process.poll() is None, "PostgreSQL did not start"
                # As in a hosted database, the daemons' role is no superuser.
                role = f"CREATE ROLE gcs LOGIN CREATEDB PASSWORD '{server.password}'"
                if not primary:
                    query(server.url("postgres", "admin"), role)
                yield server
            finally:
                process.send_signal(signal.SIGQUIT)
