"""Blending a table of external predictions, from Python and the command line."""

import json
import subprocess
import sys

import numpy as np
import polars as pl
import pytest

from cuvee.blend import Polynomial, Ridge, Trees
from cuvee.errors import CuveeError
from cuvee.metrics.rating import rmse
from cuvee.table_blend import blend_table
from cuvee.table_blend.columns import append_column
from cuvee.tables.table import Table
from tests.blend.tables import make_switching_table


def make_table(rows, seed=0):
    inputs, target = make_switching_table(rows, seed)
    a, b, log_support = inputs.values.T
    return pl.DataFrame({"support": np.exp(2 * log_support - 4), "a": a, "b": b, "y": target})


VALIDATION, TEST = make_table(1000), make_table(500, seed=1)
TEST_TARGET = TEST["y"].to_numpy()


def test_the_command_blends_saves_and_reuses(cuvee_command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ids = pl.format("00{}", pl.int_range(pl.len())).alias("user")
    VALIDATION.with_columns(ids, title=pl.lit("[red]")).write_csv("probe.csv")
    TEST.select(ids, "y", "b", "a", "support").write_csv("test.csv")
    train_arguments = ("blend", "probe.csv", "--target", "y", "--id", "user", "--save", "kept")
    status, output, notes = cuvee_command(
        *train_arguments, "--apply", "test.csv", "--out", "out.csv"
    )
    assert status == 0
    assert all(word in output for word in ("Ridge()", "Trees()", "log(1 + support)", "500"))
    assert "'title'" in notes
    out = pl.read_csv("out.csv", schema_overrides={"user": pl.String})
    assert (out.columns, out["user"][7]) == (
        ["user", "y", "b", "a", "support", "prediction"],
        "007",
    )
    linear = blend_table(VALIDATION, "y", blender=Ridge()).predict(TEST)
    assert rmse(out["prediction"].to_numpy(), TEST_TARGET) < 0.9 * rmse(linear, TEST_TARGET)

    load_arguments = (
        "blend",
        "--load",
        "kept",
        "--apply",
        "test.csv",
        "--out",
        "again.parquet",
        "--json",
    )
    result = json.loads(cuvee_command(*load_arguments)[1])
    np.testing.assert_allclose(
        pl.read_parquet("again.parquet")["prediction"], out["prediction"], 1e-6
    )
    assert result["applied"]["rmse"] == pytest.approx(
        rmse(out["prediction"].to_numpy(), TEST_TARGET)
    )
    assert [row["input"] for row in result["inputs"]] == ["a", "b", "support", "log(1 + support)"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("probe.csv", "--target"),
        ("probe.csv --target z", "no column 'z'"),
        ("probe.csv --target y --id nobody", "no column 'nobody'"),
        ("probe.csv --target y --blender tree", "did you mean 'Trees'"),
        ("probe.csv --target y --blender bad.toml", "bad.toml: Ridge: penalty"),
        ("probe.csv --target y --apply short.csv", "given together"),
        ("probe.csv --target y --apply short.csv --out probe.csv", "overwrite"),
        (
            "probe.csv --target y --apply short.csv --out o.csv",
            "short.csv has no column",
        ),
        ("probe.csv --load kept", "--load replaces"),
        ("--load probe.csv", "not a Cuvee model"),
    ],
)
def test_invalid_arguments_get_one_message(
    cuvee_command, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    VALIDATION.head(20).write_csv("probe.csv")
    TEST.drop("a").write_csv("short.csv")
    (tmp_path / "bad.toml").write_text('type = "Ridge"\npenalty = -1')
    status, _, errors = cuvee_command("blend", *arguments.split())
    assert status == 2
    assert message in errors


def test_useless_columns_and_rows_change_nothing_and_are_named():
    extra = {"again": pl.col("a"), "flat": 3, "empty": pl.lit(None, pl.Float64)}
    with_extras = pl.concat([VALIDATION, TEST.head(2).drop("y")], how="diagonal").with_columns(
        **extra
    )
    clean, fitted = (
        blend_table(table, "y", blender=Polynomial()) for table in (VALIDATION, with_extras)
    )
    np.testing.assert_array_equal(fitted.predict(TEST), clean.predict(TEST))
    for note, expected_text in zip(
        fitted.notes, ("2 rows", "'again'", "'flat'", "'empty'"), strict=True
    ):
        assert expected_text in note


@pytest.mark.parametrize("file_format", ["csv", "csv twice", "parquet"])
def test_the_row_labels_that_pandas_saves_are_no_input(tmp_path, file_format):
    import pandas as pd

    ordered = VALIDATION.sort("y")  # Its row numbers leak the target.
    saved, path = ordered.to_pandas(), tmp_path / f"probe.{file_format.split()[0]}"
    if file_format == "parquet":
        saved.set_axis(np.arange(len(saved)) ** 2).to_parquet(path)
    else:
        saved.to_csv(path)
    if file_format == "csv twice":
        pd.read_csv(path).to_csv(path)
    clean, fitted = (blend_table(table, "y", blender=Ridge()) for table in (ordered, path))
    np.testing.assert_allclose(fitted.predict(TEST), clean.predict(TEST), 1e-6)
    assert "only labels the rows" in fitted.notes[0]


@pytest.mark.parametrize(("decimal", "unit"), [("comma", 1), ("point", 1000)])
def test_the_decimal_mark_resolves_ambiguous_numbers(decimal, unit):
    table = pl.DataFrame({"a": ["1,500", "2,500", "4,500"], "y": ["1,250", "2,250", "4,250"]})
    with pytest.raises(CuveeError, match="--decimal"):
        blend_table(table, "y")
    fitted = blend_table(table, "y", blender=Ridge(penalty=0), decimal=decimal)
    predictions = fitted.predict(table, decimal=decimal)
    np.testing.assert_allclose(predictions, unit * np.array([1.25, 2.25, 4.25]), 1e-5)
    assert fitted.compute_rmse(table, predictions + unit, decimal=decimal) == pytest.approx(
        unit, 1e-4
    )


def test_a_semicolon_file_may_mean_thousands(tmp_path):
    (tmp_path / "probe.csv").write_text("a;y\n1.250;1300\n2.500;2400\n950;900\n")
    with pytest.raises(CuveeError, match=r"probe\.csv.*--decimal"):
        blend_table(tmp_path / "probe.csv", "y")


@pytest.mark.parametrize("invalid_value", [None, "nan", "inf", "1e300", "oops"])
def test_an_invalid_value_names_its_column(invalid_value):
    invalid = VALIDATION.with_columns(b=VALIDATION["b"].cast(pl.String).scatter(4, invalid_value))
    with pytest.raises(CuveeError, match=r"\bb\b"):
        blend_table(invalid, "y")
    with pytest.raises(CuveeError, match=r"\bb\b"):
        blend_table(VALIDATION, "y", blender=Ridge()).predict(invalid)


def test_batches_give_the_same_blend_and_keep_their_rows():
    generator = np.random.default_rng(0)
    target = generator.normal(size=90)
    frame = pl.DataFrame(
        {"a": target + generator.normal(0, 0.3, 90), "y": target, "count": range(90)}
    )
    frame = frame.with_columns(note=pl.when(pl.col("count") >= 40).then(pl.lit("text")))
    batches = [frame[:30], frame[30:].cast({"count": pl.Float64})]
    table = Table.from_batches("batches", frame.columns, lambda _: batches)
    blend = blend_table(table, "y", blender=Ridge())
    predictions = blend.predict(table)
    assert any("'note' holds no numbers" in note for note in blend.notes)
    whole_blend = blend_table(frame, "y", blender=Ridge())
    np.testing.assert_array_equal(predictions, whole_blend.predict(frame))
    expected = frame.cast({"count": pl.Float64}).with_columns(prediction=predictions)
    assert pl.concat(append_column(table, "prediction", predictions)).equals(expected)


def test_a_copy_of_the_target_is_rejected():
    with pytest.raises(CuveeError, match="'leak' repeats the target"):
        blend_table(VALIDATION.with_columns(leak="y"), "y")


def test_contributions_find_the_inputs_that_matter():
    table = VALIDATION.with_columns(y=0.75 * pl.col("a") + 0.25 * pl.col("b"))
    contributions = blend_table(table, "y", blender=Ridge()).contributions()
    np.testing.assert_allclose(contributions["weight"], [0.75, 0.25, 0], atol=1e-4)
    expected = np.sqrt(2) * np.array([0.75 * table["a"].std(), 0.25 * table["b"].std(), 0])
    np.testing.assert_allclose(contributions["contribution"], expected, atol=0.04)


def test_only_a_scale_clips_predictions():
    outlier = TEST.head(1).with_columns(a=50, b=50)
    stars = VALIDATION.with_columns(pl.col("y").round().clip(2, 5))
    assert blend_table(stars, "y", blender=Ridge()).predict(outlier) == 5
    assert blend_table(VALIDATION, "y", blender=Ridge()).predict(outlier) > 30


def test_saved_trees_predict_without_lightgbm(tmp_path):
    fitted = blend_table(VALIDATION, "y", blender=Trees(trees=30))
    assert fitted.scores()["blender"][-1] == "Trees(trees=30)"
    fitted.save(tmp_path / "kept")
    TEST.write_parquet(tmp_path / "test.parquet")
    script = (
        "import sys; from cuvee.table_blend import TableBlend;"
        "first = TableBlend.load('kept').predict('test.parquet')[0];"
        "print(float(first), 'lightgbm' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert output.split() == [str(float(fitted.predict(TEST)[0])), "False"]
