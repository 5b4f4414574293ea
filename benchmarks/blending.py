"""Blenders on a synthetic table of the blending paper's size, against LightGBM and scikit-learn.

It takes no splits. The optimal weights depend on the rating count by construction, so the suite
shows whether a blender finds such structure and at what cost, not its accuracy on real predictions.
"""

import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import islice, product
from pathlib import Path

import numpy as np
import polars as pl
lazy import lightgbm

import cuvee
from benchmarks import peer_worker
from benchmarks.harness import Row, Split, call_peer, run_command, time_call
from cuvee.blend import Inputs, NeuralNet, Ridge
from cuvee.compute.threads import get_thread_count, limit_threads
from cuvee.metrics.rating import compute_paired_gain, rmse

PAPER_ROW_COUNT = 704_197
_HIDDEN_COUNT = 30


def run(splits: list[Split], rows: int = PAPER_ROW_COUNT, references: bool = True) -> Iterator[Row]:
    """Without `references`, only the command runs."""
    train, test = generate_predictions(rows, seed=1), generate_predictions(rows, seed=2)
    yield from islice(_compare_default_blend(train, test), None if references else 1)
    if references:
        yield from _compare_networks(train, test)


def generate_predictions(row_count: int, seed: int) -> pl.DataFrame:
    """Return 18 predictors of five-star ratings, and the log rating count that sets their errors.

    They form six families with correlated errors, each most accurate at a different rating count.
    """
    rng = np.random.default_rng(seed)
    log_count = np.log(np.ceil(rng.lognormal(4.5, 1.3, row_count)))
    true_score = rng.normal(3.65, 0.7, row_count)
    estimate = true_score + rng.normal(0, 0.45, row_count) / np.sqrt(1 + log_count / 4)
    columns = {}
    for family, optimum in enumerate(np.linspace(1.5, 7.5, 6)):
        family_error = rng.normal(0, 1, row_count) * (0.16 + 0.06 * np.abs(log_count - optimum))
        for index in range(3):
            model_error = rng.normal(0, 0.08 + 0.04 * index, row_count)
            deviation = estimate - 3.65 + family_error + model_error
            columns[f"model_{family}{index}"] = 3.65 + 0.75 * deviation
    rating = np.clip(np.round(true_score + rng.normal(0, 0.9, row_count)), 1, 5)
    return pl.DataFrame({**columns, "log_support": log_count, "rating": rating}).cast(pl.Float32)


def _to_inputs(table: pl.DataFrame) -> tuple[Inputs, np.ndarray]:
    columns = table.drop("rating")
    values = columns.to_numpy(order="c", writable=True)
    return Inputs(values, tuple(columns.columns), columns.width - 1), table["rating"].to_numpy()


def _compare_default_blend(train: pl.DataFrame, test: pl.DataFrame) -> Iterator[Row]:
    """The whole command on CSV files, against ridge regression and a tuned LightGBM."""
    with tempfile.TemporaryDirectory() as directory:
        train_path, test_path, output_path = (
            Path(directory, name) for name in ("train.csv", "test.csv", "out.csv")
        )
        flags = "--target", "rating", "--apply", test_path, "--out", output_path
        for row_count in (2000, len(train)):  # The first run compiles the kernels.
            train.head(row_count).write_csv(train_path)
            test.head(row_count).write_csv(test_path)
            _, seconds, peak_gib = run_command("blend", train_path, *flags)
        blended = pl.read_csv(output_path, columns=["prediction"]).to_series().to_numpy()

    cuvee.blend_table(generate_predictions(2000, seed=3), "rating")  # Loads kernels and LightGBM.
    (inputs, target), (test_inputs, test_target) = _to_inputs(train), _to_inputs(test)

    def format_row(name: str, predictions: np.ndarray, seconds: float, peak_gib: str = "") -> Row:
        predictions = np.clip(predictions, 1, 5)
        gain, margin = compute_paired_gain(blended, predictions, test_target)
        return {
            "blend": name,
            "test RMSE": f"{rmse(predictions, test_target):.5f}",
            "Cuvee's gain, 95%": f"{gain:.5f} ± {margin:.5f}" if gain else "",
            "seconds": f"{seconds:.2f}",
            "peak GiB": peak_gib,
        }

    yield format_row("cuvee blend", blended, seconds, f"{peak_gib:.2f}")
    calls = {
        "blend_table": lambda: cuvee.blend_table(train, "rating").predict(test),
        "ridge": lambda: Ridge().train(inputs, target, 0).predict(test_inputs.values),
        "tuned LightGBM": lambda: _tune_lightgbm(inputs.values, target).predict(test_inputs.values),
    }
    for name, call in calls.items():
        yield format_row(name, *time_call(call))


def _tune_lightgbm(values: np.ndarray, target: np.ndarray) -> lightgbm.Booster:
    """Choose among four configurations on a 10% validation set with early stopping; then refit."""
    train_count, trials = len(target) * 9 // 10, []
    common = {"learning_rate": 0.05, "min_data_in_leaf": 200, "feature_fraction": 0.6}
    common |= {"num_threads": get_thread_count(), "verbosity": -1}
    training = lightgbm.Dataset(values[:train_count], target[:train_count], params=common)
    validation = training.create_valid(values[train_count:], target[train_count:])
    for leaf_count, extra_trees in product((15, 63), (False, True)):
        parameters = {**common, "num_leaves": leaf_count, "extra_trees": extra_trees}
        callbacks = [lightgbm.early_stopping(30, verbose=False)]
        booster = lightgbm.train(parameters, training, 1000, [validation], callbacks=callbacks)
        trials.append((booster.best_score["valid_0"]["l2"], booster.best_iteration, parameters))
    _, tree_count, parameters = min(trials, key=lambda trial: trial[0])
    return lightgbm.train(parameters, lightgbm.Dataset(values, target), tree_count)


def _compare_networks(train: pl.DataFrame, test: pl.DataFrame) -> Iterator[Row]:
    """19-30-1 networks on one thread: scikit-learn's, and the fewest epochs of ours that match."""
    (inputs, target), (test_inputs, test_target) = _to_inputs(train), _to_inputs(test)

    def format_row(name: str, predictions: np.ndarray, seconds: float) -> Row:
        error = round(rmse(predictions, test_target), 5)
        return {"19-30-1 network": name, "test RMSE": error, "seconds": round(seconds, 2)}

    def measure_network(network: NeuralNet) -> Row:
        with limit_threads(1):
            fitted, seconds = time_call(partial(network.train, inputs, target, 0))
        return format_row(repr(network), fitted.predict(test_inputs.values), seconds)

    reference_rmse = np.inf
    arrays = {"inputs": inputs.values, "target": target, "test_inputs": test_inputs.values}
    for activation in ("relu", "tanh"):
        options = {"hidden_count": _HIDDEN_COUNT, "activation": activation}
        result = call_peer(peer_worker.run_mlp, **arrays, **options)
        yield (row := format_row(f"MLPRegressor, {activation}", *result))
        reference_rmse = min(reference_rmse, row["test RMSE"])
    NeuralNet(epochs=1).train(inputs.take(slice(1000)), target[:1000], 0)  # Loads the kernels.
    # The default initialises from the ridge blend; without that, the two networks are equivalent.
    for from_ridge in (False, True):
        for epochs in (1, 2, 4, 8, 16, 32):
            network = NeuralNet(hidden=(_HIDDEN_COUNT,), epochs=epochs, from_ridge=from_ridge)
            yield (row := measure_network(network))
            if row["test RMSE"] <= reference_rmse:
                break
    yield measure_network(NeuralNet())
