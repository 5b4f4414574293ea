import numpy as np
import polars as pl
import pytest

import cuvee
from cuvee.models import SVD, ImplicitALS, ItemKNN
from cuvee.recommender.rating_fit import fit_for_ratings
from tests.synthetic import make_ratings

DATA = make_ratings(users=60, items=30, times=False)
TABLE = pl.DataFrame({"user": DATA.user, "item": DATA.item, "rating": DATA.value}).with_columns(
    item=pl.format("sku-{}", "item")
)


def test_rating_embeddings_reproduce_the_predictions():
    model = SVD(factors=3).fit(TABLE)
    users, items = model.embeddings("users"), model.embeddings("items")
    assert items.columns == ["item", "bias", "factor_0", "factor_1", "factor_2"]
    rows = TABLE.join(users, on="user").join(items, on="item", suffix="_item")
    products = (pl.col(f"factor_{index}") * pl.col(f"factor_{index}_item") for index in range(3))
    scores = rows.select(pl.sum_horizontal("bias", "bias_item", *products) + DATA.mean).to_series()
    np.testing.assert_allclose(scores.clip(1, 5), model.predict(rows.select("user", "item")), 1e-5)


def test_implicit_embeddings_reproduce_the_ranking():
    model = ImplicitALS(factors=4).fit(TABLE.drop("rating"))
    users, items = model.embeddings("users"), model.embeddings("items")
    scores = items.drop("item").to_numpy() @ users.filter(user=7).drop("user").to_numpy()[0]
    expected = model.recommend(7, k=5, repeats=True)["item"].to_list()
    assert items["item"][np.argsort(-scores)[:5]].to_list() == expected


def test_command_exports_the_named_base_model(cuvee_command, tmp_path):
    recipe = cuvee.Recipe({"knn": ItemKNN(), "small": SVD(factors=2), "large": SVD(factors=5)})
    model = fit_for_ratings(cuvee.read(TABLE), recipe.replace(folds=1))
    assert model.embeddings().equals(model.embeddings(base_model="small"))
    model.save(model_path := tmp_path / "model.cuvee")
    arguments = "export", model_path, "--embeddings", "users", "--out", tmp_path / "users.parquet"
    status, output, _ = cuvee_command(*arguments, "--base-model", "large")
    assert status == 0 and "60 users with 5 factors" in output
    assert pl.read_parquet(arguments[-1]).equals(model.embeddings("users", base_model="large"))
    status, _, errors = cuvee_command(*arguments, "--base-model", "knn")
    assert status == 2 and "choose from large, small" in errors


def test_model_without_factors_has_no_embeddings():
    with pytest.raises(cuvee.CuveeError, match="no factorization base model"):
        ItemKNN().fit(TABLE).embeddings()
