"""The scikit-learn estimator."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone, is_regressor
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score

import cuvee
from cuvee.estimator import RatingRegressor
from cuvee.models import EASE, SVD, Baseline, Stopping
from tests.synthetic import make_ratings

DATA = make_ratings()
FRAME = pd.DataFrame({"user": DATA.user, "item": DATA.item})
FOLDS = KFold(3, shuffle=True, random_state=0)


@pytest.mark.parametrize("X", [FRAME, FRAME.to_numpy(), FRAME.to_numpy(float)], ids=type)
def test_predictions_equal_those_of_the_model(X):
    expected = SVD(factors=4).fit(FRAME.assign(rating=DATA.value)).predict(FRAME)
    estimator = RatingRegressor(SVD(factors=4)).fit(X, DATA.value)
    np.testing.assert_array_equal(estimator.predict(X), expected)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(estimator)).predict(X), expected)


def test_recipe_gets_the_times_and_the_read_options():
    X = FRAME.set_axis(["a", "b"], axis=1).assign(c=pd.to_datetime(DATA.time, unit="s"))
    options = {"user_col": "a", "item_col": "b", "time_col": "c"}
    recipe = cuvee.Recipe([Baseline()], folds=1)
    estimator = RatingRegressor(recipe, read_options=options).fit(X, DATA.value)
    times = estimator.recommender_.ratings.time
    np.testing.assert_array_equal(times - times[0], DATA.time - DATA.time[0])
    assert estimator.recommender_.recipe.holdout == "latest"
    assert estimator.score(X, DATA.value) > 0.2


def test_grid_search_selects_nested_hyperparameters():
    grid = {"model__penalty": [5.0, 0.05], "model__factors": [4]}
    search = GridSearchCV(RatingRegressor(SVD()), grid, cv=FOLDS).fit(FRAME, DATA.value)
    assert search.best_estimator_.model == SVD(factors=4, penalty=0.05)
    baseline_scores = cross_val_score(RatingRegressor(Baseline()), FRAME, DATA.value, cv=FOLDS)
    assert search.best_score_ > baseline_scores.mean() + 0.1


def test_clone_keeps_parameters_and_drops_the_fitted_model():
    estimator = RatingRegressor(Baseline(), seed=3).fit(FRAME, DATA.value)
    estimator.set_params(model=SVD(stop=Stopping()), model__stop__patience=7)
    copy = clone(estimator)
    assert is_regressor(copy) and copy.get_params()["model__stop__patience"] == 7
    assert (copy.model, copy.seed) == (SVD(stop=Stopping(patience=7)), 3)
    with pytest.raises(NotFittedError):
        copy.predict(FRAME)


def test_invalid_input_is_rejected():
    with pytest.raises(cuvee.CuveeError, match="did you mean 'factors'"):
        RatingRegressor(SVD()).set_params(model__factor=3)
    with pytest.raises(cuvee.CuveeError, match="model is 'fast'"):
        RatingRegressor().set_params(model__factors=3)
    with pytest.raises(cuvee.CuveeError, match="1 ratings that are missing"):
        RatingRegressor().fit(FRAME, np.append(DATA.value[1:], np.nan))
    with pytest.raises(cuvee.CuveeError, match="predicts no ratings"):
        RatingRegressor(EASE()).fit(FRAME, DATA.value)
    with pytest.raises(cuvee.CuveeError, match="applies to a recipe"):
        RatingRegressor(SVD(), holdout="random").fit(FRAME, DATA.value)
