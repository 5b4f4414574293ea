import polars as pl
import pytest

import cuvee
from cuvee.models import SVD
from tests.postgres import postgres_server, postgres_url  # noqa: F401
from tests.serve.servers import open_app
from tests.shop import NOVELTY, SHELF, make_purchases
from tests.synthetic import make_ratings


@pytest.fixture(params=["sqlite", "postgresql"])
def store_location(request, tmp_path):
    """The location of an event store that does not exist yet."""
    if request.param == "sqlite":
        return tmp_path / "events.db"
    return request.getfixturevalue("postgres_url")


@pytest.fixture(scope="session")
def rating_model():
    titles = {"item": [1, 2, 3], "title": ["Alien (1979)", "Brazil (1985)", "Fly, The (1986)"]}
    return cuvee.fit(make_ratings(), cuvee.Recipe([SVD()], folds=1), items=titles)


@pytest.fixture(scope="session")
def shop_model():
    """A blend on purchases, whose item n is in aisle n // 20."""
    items = pl.DataFrame({"item": range(NOVELTY + 1)}).with_columns(
        title=pl.format("<b>Product</b> {}", "item"),
        category=pl.format("aisle {}", pl.col("item") // SHELF),
        price=pl.col("item") + 0.5,
    )
    events = make_purchases().with_columns(event=pl.lit("purchase"))
    weights = "view=1,purchase=2,impression=0"
    return cuvee.fit(events, "fast", items=items, event_weights=weights)


@pytest.fixture
def rating_path(rating_model, tmp_path):
    rating_model.save(path := tmp_path / "ratings.cuvee")
    return path


@pytest.fixture
def shop_path(shop_model, tmp_path):
    shop_model.save(path := tmp_path / "shop.cuvee")
    return path


@pytest.fixture
def shop_client(shop_path, tmp_path):
    with open_app(shop_path, event_store=tmp_path / "events.db") as client:
        yield client
