"""Prediction intervals and rating probabilities."""

import json

import numpy as np
import polars as pl
import pytest

import cuvee
from cuvee.models import SVD, Baseline
from cuvee.prediction.rating_bins import RatingBins
from cuvee.recommender.rating_fit import fit_for_ratings
from tests.synthetic import from_rows

RECIPE = cuvee.Recipe([Baseline()], folds=1)


def make_tables(transform):
    """Biases plus noise that is large for odd users and for odd items: training and test rows."""
    rng = np.random.default_rng(0)
    user, item = np.nonzero(rng.random((900, 120)) < 0.7)
    noise_std = 0.3 * (1 + 2 * (user % 2)) * (1 + 0.5 * (item % 2))
    signal = 3 + rng.normal(0, 0.5, 900)[user] + rng.normal(0, 0.5, 120)[item]
    rating = transform(rng.normal(signal, noise_std))
    table = pl.DataFrame({"user": user, "item": item, "rating": rating})
    test_mask = rng.random(len(table)) < 0.15
    return table.filter(~test_mask), table.filter(test_mask)


def fit_synthetic_model(transform):
    training, test = make_tables(transform)
    return fit_for_ratings(cuvee.read(training, kind="ratings"), RECIPE), test


@pytest.fixture(scope="module")
def continuous():
    return fit_synthetic_model(lambda rating: rating.clip(0, 5))


@pytest.fixture(scope="module")
def stars():
    return fit_synthetic_model(lambda rating: rating.round().clip(1, 5))


@pytest.mark.parametrize("level", [0.5, 0.8, 0.95])
def test_intervals_cover_their_level_for_precise_and_noisy_users(continuous, level):
    model, test = continuous
    table = test.hstack(model.predict(test, interval=level)).with_columns(
        is_covered=pl.col("rating").is_between("lower", "upper"),
        width=pl.col("upper") - pl.col("lower"),
    )
    assert table["is_covered"].mean() == pytest.approx(level, abs=0.02)
    precise, noisy = (table.filter(pl.col("user") % 2 == parity) for parity in (0, 1))
    for group in precise, noisy:
        assert group["is_covered"].mean() == pytest.approx(level, abs=0.04)
    assert noisy["width"].mean() > 2 * precise["width"].mean()
    even_items, odd_items = (precise.filter(pl.col("item") % 2 == parity) for parity in (0, 1))
    assert odd_items["width"].mean() > 1.15 * even_items["width"].mean()


def test_narrow_and_wide_intervals_both_cover_their_level_on_a_star_scale(stars):
    model, test = stars
    table = test.hstack(model.predict(test, interval=0.8)).sort(pl.col("upper") - pl.col("lower"))
    is_covered = table.select(pl.col("rating").is_between("lower", "upper")).to_numpy()
    coverages = [half.mean() for half in np.array_split(is_covered, 2)]
    assert coverages == pytest.approx([0.8, 0.8], abs=0.025)


def test_intervals_are_nested_within_the_scale_and_hold_the_prediction(stars):
    model, test = stars
    pairs = [*test.select("user", "item").head(500).rows(), (10**6, 0), (0, 10**6)]
    narrow, wide = (model.predict(pairs, interval=level) for level in (0.1, 0.9))
    np.testing.assert_array_equal(narrow["prediction"], model.predict(pairs))
    ends = [wide["lower"], narrow["lower"], narrow["prediction"], narrow["upper"], wide["upper"]]
    assert (np.diff(ends, axis=0, prepend=1, append=5) >= 0).all()
    assert model.predict([], interval=0.8).shape == (0, 3)


def test_probabilities_are_calibrated_and_sum_to_the_exceedance(stars):
    model, test = stars
    table = model.predict(test, probabilities=True, at_least=4)
    probabilities = table.select(f"probability_{level}" for level in range(1, 6)).to_numpy()
    exceedance = table["probability_at_least_4"].to_numpy()
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, atol=1e-5)
    np.testing.assert_allclose(probabilities[:, 3:].sum(axis=1), exceedance, atol=1e-5)
    is_high = test["rating"].to_numpy() >= 4
    for rows in np.array_split(np.argsort(exceedance), 4):
        assert exceedance[rows].mean() == pytest.approx(is_high[rows].mean(), abs=0.03)


@pytest.mark.parametrize("threshold", [0, 2.3, 5])
def test_exceedance_on_a_continuous_scale_counts_ratings_at_its_ends(continuous, threshold):
    model, test = continuous
    exceedance = model.predict(test, at_least=threshold)[f"probability_at_least_{threshold}"]
    expected = (test["rating"] >= threshold).mean()
    standard_error = np.sqrt(expected * (1 - expected) / len(model.summary.targets))
    assert exceedance.mean() == pytest.approx(expected, abs=3 * standard_error + 1e-5)


def test_interval_follows_a_folded_in_history(continuous):
    model, _ = continuous
    pairs = [("new", 0), (0, 0)]
    steady, erratic = (
        model.predict(
            pairs, history={item: 3 + (-1) ** item * step for item in range(1, 41)}, interval=0.8
        )
        for step in (0.1, 2)
    )
    widths = [(table["upper"] - table["lower"])[0] for table in (steady, erratic)]
    assert widths[1] > 2 * widths[0]
    assert steady[1].equals(model.predict(pairs[1:], interval=0.8))


def test_histograms_equal_plain_counts_without_the_excluded_rows():
    data = from_rows([(0, 0, 1), (0, 1, 3), (0, 2, 3), (1, 1, 2), (2, 1, 3)])
    bins, excluded_mask = RatingBins.from_ratings(data, data.value), np.arange(5) == 2
    users = bins.count_user_ratings(data, np.int32([1, -1, 0]), excluded_mask)
    items = bins.count_item_ratings(data, np.int32([-1, 1, 2]), excluded_mask)
    assert users.tolist() == [[0, 1, 0], [0, 0, 0], [1, 0, 1]]
    assert items.tolist() == [[0, 0, 0], [0, 1, 2], [0, 0, 0]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"interval": 80}, "between 0 and 1"),
        ({"interval": float("nan")}, "between 0 and 1"),
        ({"at_least": 7}, "on the rating scale, 0 to 5"),
        ({"probabilities": True}, "continuous"),
    ],
)
def test_invalid_options_are_rejected(continuous, options, message):
    with pytest.raises(cuvee.CuveeError, match=message):
        continuous[0].predict([(0, 0)], **options)


def test_model_without_a_test_set_has_no_intervals(stars):
    with pytest.raises(cuvee.CuveeError, match="no calibration"):
        SVD(epochs=1).fit(stars[1]).predict([(0, 0)], interval=0.8)


def test_command_adds_the_columns_of_a_saved_model(stars, cuvee_command, tmp_path):
    model, test = stars
    model.save(model_path := tmp_path / "model.cuvee")
    test.head(20).write_csv(pairs_path := tmp_path / "pairs.csv")
    expected = model.predict(test.head(20), interval=0.8, probabilities=True, at_least=4)
    arguments = ["predict", model_path, pairs_path, "--interval", 0.8]
    options = "--probabilities", "--at-least", 4, "--out", tmp_path / "out.parquet"
    assert cuvee_command(*arguments, *options)[0] == 0
    assert pl.read_parquet(tmp_path / "out.parquet").drop(test.columns).equals(expected)
    result = json.loads(cuvee_command(*arguments, "--json")[1])
    assert list(result) == ["predictions", "lower", "upper"]
    assert result["upper"] == expected["upper"].to_list()

    test.head(1).with_columns(lower=0).write_csv(pairs_path)
    status, _, errors = cuvee_command(*arguments)
    assert status == 2 and "column named lower" in errors
