"""Rounding weights to their declared precision."""

import numpy as np
import pytest

from cuvee import models, store
from cuvee.metrics.rating import rmse
from cuvee.models import precision
from cuvee.models.base import DatasetDelta, Fitted, TrainingContext
from cuvee.models.precision import round_to_bits, round_weights
from cuvee.store.file import compute_fingerprint
from tests.synthetic import make_ratings, split

TRAIN, TEST = split(make_ratings())


@pytest.fixture
def round_small_arrays(monkeypatch):
    monkeypatch.setattr(precision, "MIN_ROUNDED_SIZE", 2)


@pytest.mark.parametrize("bits", [1, 6, 8, 16])
def test_rounding_matches_frexp_and_is_idempotent(bits):
    generator = np.random.default_rng(0)
    values = generator.standard_normal((50, 8)) * 10.0 ** generator.integers(-20, 20, (50, 8))
    values = values.astype(np.float32)
    mantissa, exponent = np.frexp(np.abs(values).astype(np.float64))
    expected = np.copysign(np.ldexp(np.floor(mantissa * 2**bits + 0.5), exponent - bits), values)
    rounded = round_to_bits(values, bits)
    np.testing.assert_array_equal(rounded, expected)
    np.testing.assert_array_equal(round_to_bits(rounded, bits), rounded)


def test_rounding_stays_within_the_type():
    integers = round_to_bits(np.array([0, 1, 127, 1001, 65_535], np.uint16), 7)
    assert integers.tolist() == [0, 1, 127, 1000, 65_024]
    assert np.isfinite(round_to_bits(np.array([np.finfo(np.float32).max]), 7)).all()


def test_values_that_are_not_finite_stay_so():
    values = np.array([np.nan, np.inf, -np.inf], np.float32)
    np.testing.assert_array_equal(round_to_bits(values, 7), values)


def test_small_model_is_returned_as_it_is():
    fitted = models.SVD(factors=8).train(TRAIN, TrainingContext())
    assert round_weights(fitted) is fitted


@pytest.mark.usefixtures("round_small_arrays")
@pytest.mark.parametrize(
    "model", [models.SVD(factors=32), models.ItemKNN(), models.ItemRidge()], ids=repr
)
def test_rounding_shrinks_the_file_and_keeps_the_accuracy(model, tmp_path):
    exact = model.train(TRAIN, TrainingContext())
    fingerprint, rounded, pairs = compute_fingerprint(exact), round_weights(exact), TEST.to_pairs()
    assert compute_fingerprint(exact) == fingerprint
    assert rmse(rounded.predict(pairs), TEST.value) == pytest.approx(
        rmse(exact.predict(pairs), TEST.value), rel=3e-4
    )
    store.save(exact, tmp_path / "exact")
    store.save(rounded, tmp_path / "rounded")
    assert (tmp_path / "rounded").stat().st_size < 0.7 * (tmp_path / "exact").stat().st_size
    loaded = store.load(tmp_path / "rounded", Fitted)
    np.testing.assert_array_equal(loaded.predict(pairs), rounded.predict(pairs))


@pytest.mark.usefixtures("round_small_arrays")
def test_optional_field_of_a_nested_object_is_rounded():
    exact = models.SVDpp(factors=8).train(TRAIN, TrainingContext())
    rounded = round_weights(exact)
    expected = round_to_bits(exact.user_prior.implicit_factors, 8)
    np.testing.assert_array_equal(rounded.user_prior.implicit_factors, expected)
    assert rounded.item_prior is exact.item_prior


@pytest.mark.usefixtures("round_small_arrays")
def test_repeated_updates_do_not_move_the_weights_of_unchanged_users():
    model = models.SVD(factors=8)
    first = fitted = round_weights(model.train(TRAIN, TrainingContext()))
    users, items = (np.arange(count, dtype=np.int32) for count in TRAIN.shape)
    change = DatasetDelta(users, items, users[:5], items[:0])
    for _ in range(3):
        fitted = round_weights(model.update(fitted, TRAIN, change, TrainingContext()))
    assert (fitted.user_factors[:5] != first.user_factors[:5]).any()
    np.testing.assert_array_equal(fitted.user_factors[5:], first.user_factors[5:])
    np.testing.assert_array_equal(fitted.item_factors, first.item_factors)
