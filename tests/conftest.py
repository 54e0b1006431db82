import signal

import pytest

from tests.agent.fake_nvml import driver, machine  # noqa: F401
from tests.postgres import run_postgres

pytest.register_assert_rewrite("tests.core.invariants")


def pytest_configure():
    # A shell starts a background job with SIGINT ignored. The commands that tests interrupt would
    # inherit that, and rightly respect it.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def postgres():
    with run_postgres() as server:
        yield server


@pytest.fixture
def database(postgres):
    """The URL of an empty PostgreSQL database."""
    return postgres.new_database()
