import pytest

from tests.agent.fake_nvml import driver, machine  # noqa: F401
from tests.postgres import run_postgres

pytest.register_assert_rewrite("tests.core.invariants")


@pytest.fixture(scope="session")
def postgres():
    with run_postgres() as server:
        yield server


@pytest.fixture
def database(postgres):
    """The URL of an empty PostgreSQL database."""
    return postgres.new_database()
