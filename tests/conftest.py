from importlib.util import find_spec

import pytest
from hypothesis import settings

import cuvee
from cuvee import cli, sample
from tests.postgres import postgres_server, postgres_url  # noqa: F401

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("neural") and not find_spec("sentence_transformers"):
        pytest.skip("needs the neural extra: python run.py test-neural")


@pytest.fixture(scope="session")
def movielens_tables():
    """The sample's ratings and films, as data frames."""
    return sample.load_movielens()


@pytest.fixture(scope="session")
def movielens(movielens_tables):
    """100,004 real ratings, with the films' attributes."""
    ratings, films = movielens_tables
    return cuvee.read(ratings, items=films)


@pytest.fixture
def cuvee_command(capsys):
    """A function that runs the command line in-process, and returns (status, stdout, stderr)."""

    def run_command(*arguments):
        status = cli.run(list(map(str, arguments)))
        return status, *capsys.readouterr()

    return run_command
