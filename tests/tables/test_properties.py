"""Seeded properties of reading and writing."""

import gzip
import io
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from cuvee import Recipe, fit
from cuvee.errors import CuveeError
from cuvee.models import SVD
from cuvee.ranking import Lists
from cuvee.tables import read, read_pairs, save_compact, write_table
from tests.tables.helpers import get_rows

IDS = st.text("ab07.,;|:\t\r\n \"'=+-@é千\x1b\ufeff\xa0", min_size=1, max_size=5)
FRAME = pl.DataFrame(
    {"user": [1, 2, 3] * 5, "item": list("abcde") * 3, "rating": 2.5, "date": "2020-03-14"}
)


@settings(
    max_examples=40,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(st.lists(st.tuples(IDS, IDS, st.floats(-9, 9, width=32)), min_size=1, max_size=6))
@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_write_and_read_round_trip(tmp_path, suffix, content):
    frame = pl.DataFrame(content, ["user", "item", "rating"], orient="row")
    path = tmp_path / f"table{suffix}"
    write_table(frame, path)
    pairs = read_pairs(path)
    assert list(zip(pairs.user, pairs.item, strict=True)) == [row[:2] for row in content]
    assert pairs.table["rating"].cast(pl.Float64).to_list() == [row[2] for row in content]


def test_the_order_of_rows_and_the_type_of_ids_change_nothing(tmp_path):
    cells = np.random.default_rng(0).choice(200 * 200, 9000, replace=False)
    frame = pl.DataFrame(
        {"user": cells // 200 - 50, "item": cells % 200 * 10**9, "rating": cells % 7}
    )
    frame.reverse().write_csv(tmp_path / "reversed.csv")
    expected = read(frame)
    for source in (frame.cast(pl.String), tmp_path / "reversed.csv"):
        actual = read(source)
        np.testing.assert_equal(
            (actual.user, actual.item, actual.value), (expected.user, expected.item, expected.value)
        )


def serialize_frame(file_format, directory):
    if file_format == "compact":
        save_compact(read(FRAME), directory / "saved.ratings")
        return (directory / "saved.ratings").read_bytes()
    if file_format in ("zip", "gztar"):
        (directory / "in").mkdir()
        FRAME.write_csv(directory / "in" / "a.csv")
        return Path(
            shutil.make_archive(directory / "saved", file_format, directory / "in")
        ).read_bytes()
    if file_format == "gzip":
        return gzip.compress(FRAME.write_csv().encode(), mtime=0)
    stream = io.BytesIO()
    getattr(FRAME, f"write_{file_format}")(stream)
    return stream.getvalue()


@pytest.mark.parametrize(
    "file_format", ["csv", "ndjson", "parquet", "excel", "gzip", "zip", "gztar", "compact"]
)
def test_corrupt_file_raises_cuvee_error_or_reads_validly(file, tmp_path, file_format):
    original, rng = serialize_frame(file_format, tmp_path), np.random.default_rng(1)
    has_checksum = file_format in ("gzip", "zip", "gztar", "compact")
    for trial in range(30):
        damaged = bytearray(original[: rng.integers(len(original))] if trial % 3 == 0 else original)
        if trial % 3:
            damaged[rng.integers(len(original))] = rng.integers(256)
        with suppress(CuveeError):
            actual = read(file(bytes(damaged)))
            assert (
                get_rows(actual) == get_rows(read(FRAME))
                if has_checksum
                else np.isfinite(actual.value).all()
            )


def test_renaming_ids_does_not_change_accuracy(movielens_tables):
    table = movielens_tables[0]
    is_held_out = np.random.default_rng(0).random(table.height) < 0.1
    renamed = table.with_columns(pl.col("user", "item").cast(pl.String).str.reverse() + "x")
    recipe = Recipe([SVD(factors=8, epochs=10)], lists=Lists(by="rating"))
    errors = []
    for table_variant in (table, renamed):
        predicted = fit(table_variant.filter(~is_held_out), recipe).predict(
            table_variant.filter(is_held_out)
        )
        errors.append(np.sqrt(np.mean((predicted - table["rating"].to_numpy()[is_held_out]) ** 2)))
    assert errors[0] < 0.93 and errors[1] == pytest.approx(errors[0], rel=0.005)
