import pytest

import cuvee
from cuvee.models import SVD
from tests import shop


@pytest.fixture(scope="session")
def store():
    """The default model of the synthetic shop."""
    return cuvee.fit(cuvee.read(shop.make_purchases(), kind="events"))


@pytest.fixture(scope="session")
def film_split(movielens):
    from tests.synthetic import split

    return split(movielens, 0.1)


@pytest.fixture(scope="session")
def films(film_split):
    """The default ranker of real ratings, beside the cheapest blend of ratings."""
    return cuvee.fit(film_split[0], cuvee.Recipe([SVD()], folds=1), holdout="random")
