"""Formats, directories, archives, grids, and tables in memory."""

import json
import shutil
import uuid
from compression import bz2, gzip, lzma, zstd
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse
import xlsxwriter

from cuvee.data.ratings import EPOCH
from cuvee.errors import CuveeError
from cuvee.tables import read, read_history, read_ids, read_pairs
from tests.tables.helpers import get_rows, has_note

TIMES = [datetime(2020, 3, 14, 10), datetime(2021, 1, 2)]
FRAME = pl.DataFrame({"user": [1, 2], "item": ["007", "7"], "rating": [4.5, 3.0], "time": TIMES})
EXPECTED = [(1, "007", 4.5, 1584180000), (2, "7", 3.0, 1609545600)]


@pytest.mark.parametrize(
    "compress", [bytes, gzip.compress, bz2.compress, lzma.compress, zstd.compress]
)
@pytest.mark.parametrize("file_format", ["csv", "parquet", "ipc", "ndjson", "json", "excel"])
def test_format_is_detected_from_content(file, file_format, compress):
    path = file(b"", "my [1] data/ratings[1]")
    with path.open("wb") as stream:
        getattr(FRAME, f"write_{file_format}")(stream)
    path.write_bytes(compress(path.read_bytes()))
    assert get_rows(read(path)) == EXPECTED


@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: frame.lazy(),
        lambda frame: frame.to_arrow(),
        lambda frame: frame.to_pandas(),
        lambda frame: frame.to_pandas().set_index("user"),
        lambda frame: frame.to_pandas().astype({"item": "category", "user": float}),
        lambda frame: frame.to_pandas().astype(object),
        lambda frame: frame.to_pandas().set_axis(range(4), axis=1),
        lambda frame: frame.with_columns(
            pl.col("time").dt.replace_time_zone("UTC").dt.convert_time_zone("Asia/Tokyo")
        ),
        lambda frame: frame.to_dict(as_series=False),
        lambda frame: frame.to_dicts(),
        lambda frame: frame.rows(),
    ],
)
def test_tables_in_memory(convert):
    assert get_rows(read(convert(FRAME))) == EXPECTED


def test_in_memory_ids_keep_their_values():
    huge = np.array([2**64 - 1, 2**53 + 1], np.uint64)
    assert get_rows(read({"user": huge, "item": ["1", "2"], "rating": [2, 3]})) == [
        (2**53 + 1, "2", 3),
        (2**64 - 1, "1", 2),
    ]
    mixed = pd.DataFrame({"user": [7, "a", 2**53 + 1, None], "item": 1, "rating": 2})
    assert read(mixed).users.external_ids.to_list() == ["7", str(2**53 + 1), "a"]
    with pytest.raises(CuveeError, match="lost digits"):
        read({"user": [float(2**53 + 1)], "item": [1], "rating": [2]})


def test_a_sparse_matrix_keeps_its_shape_and_its_zeros():
    ratings = read(scipy.sparse.coo_array(([4.0, 0.0], ([2, 0], [1, 3])), shape=(4, 5)))
    assert (ratings.shape, get_rows(ratings)) == ((4, 5), [(0, 3, 0), (2, 1, 4)])


def test_a_workbook_with_a_title_totals_and_other_sheets(tmp_path):
    path = tmp_path / "book.xlsx"
    with xlsxwriter.Workbook(path) as workbook:
        workbook.add_worksheet("About").write(0, 0, "Our ratings")
        sheet = workbook.add_worksheet("Data")
        content = [["Ratings"], [], ["User", "Item", "Rating"], [123456789012345, "007", 4.25]]
        for number, row in enumerate([*content, [2, 7, 3], ["Total", None, 7.25]], 1):
            sheet.write_row(number, 1, row)
    ratings = read(path)
    assert get_rows(ratings) == [(2, "7", 3), (123456789012345, "007", 4.25)]
    assert has_note(ratings, "totals at") and has_note(ratings, "row 7")
    with pytest.raises(CuveeError, match="no sheet 'Other'"):
        read(path, sheet="Other")


def test_directory_of_parts(file, tmp_path):
    file("user,item,rating\n1,1,2\n", "parts/2.csv")
    file("Rating,Item,User\n5,1,1\n4,x,1\n", "parts/10.csv")
    file("About these files", "parts/README.txt")
    file("item,title\n1,Alien\n", "parts/films.csv")
    ratings = read(tmp_path / "parts")
    assert get_rows(ratings) == [(1, "1", 5), (1, "x", 4)]
    assert has_note(ratings, "films.csv")
    file("user,item,tag\n1,1,good\n", "parts/tags.csv")
    with pytest.raises(CuveeError, match="differ"):
        read(tmp_path / "parts")


def test_partitioned_parquet(tmp_path):
    FRAME.write_parquet(tmp_path / "parts", partition_by="user")
    for part in tmp_path.rglob("*.parquet"):
        pl.read_parquet(part, hive_partitioning=False).drop("user").write_parquet(part)
    assert [row[1:] for row in get_rows(read(tmp_path / "parts"))] == [row[1:] for row in EXPECTED]


@pytest.mark.parametrize("packaging", ["directory", "combined", "zip", "gztar"])
def test_the_netflix_layout(file, tmp_path, small_blocks, packaging):
    movies = [
        "1:\n30,3,2005-09-06\n6,5,2005-05-13\n" + "8,2,2005-01-01\n" * 9,
        "2:\n6,4,2005-09-05\n",
    ]
    if packaging == "combined":
        file("".join(movies), "prize/combined_data_1.txt")
    else:
        for number, movie in enumerate(movies, 1):
            file(movie, f"prize/training_set/mv_000000{number}.txt")
    probe = file("1:\n8\n2:\n99\n", "prize/probe.txt")
    qualifying = file("2:\n30,2005-12-19\n1:\n6,2005-12-20\n", "prize/qualifying.txt")
    titles = file('1,2003,Up, Up and "Away"\n2,NULL,Plain\n3,1997,New\n', "prize/movie_titles.txt")
    source = tmp_path / "prize"
    if packaging in ("zip", "gztar"):
        source = shutil.make_archive(tmp_path / "packed", packaging, source)

    ratings = read(source, items=titles, without=probe, hidden=qualifying)
    assert [row[:3] for row in get_rows(ratings)] == [(6, 1, 5), (6, 2, 4), (30, 1, 3)]
    assert get_rows(ratings)[0][3] == 1115942400
    assert ratings.hidden.to_scipy().toarray().tolist() == [[0, 0, 0], [0, 0, 0], [0, 1, 0]]
    assert ratings.item_attributes.titles.to_list() == ['Up, Up and "Away"', "Plain", "New"]
    np.testing.assert_equal(ratings.item_attributes.year, [2003, np.nan, 1997])
    assert read_pairs(qualifying).table.rows() == [
        ("30", "2", "2005-12-19"),
        ("6", "1", "2005-12-20"),
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("user,Alien,Up\nann,5,99\nbob,,2.5\n", [("ann", "Alien", 5), ("bob", "Up", 2.5)]),
        (",10,20\n7,5,99\n8,,2.5\n", [(7, 10, 5), (8, 20, 2.5)]),
        ("ann,5,99\nbob,99.0,2.5\n", [("ann", 1, 5), ("bob", 2, 2.5)]),
        ("5,99\n99,2.5\n", [(1, 1, 5), (2, 2, 2.5)]),
        (
            "1,5,99,99,99,99,99\n2,99,-1,2,99,99,99\n1,99,99,99,99,99,3\n",
            [(1, 1, 5), (2, 2, -1), (2, 3, 2), (3, 6, 3)],
        ),
    ],
)
def test_grids(file, text, expected):
    assert get_rows(read(file(text), grid=True, not_rated=99)) == expected


def test_a_pivoted_frame_is_a_grid():
    grid = pd.DataFrame({"x": [5, None], "y": [1, 2]}, index=["ann", "bob"])
    assert get_rows(read(grid, grid=True)) == [("ann", "x", 5), ("ann", "y", 1), ("bob", "y", 2)]


def test_pairs_keep_every_row_and_column(file):
    pairs = read_pairs(file("note,item,user,date\n007,2,1,2020-01-02\n1.50,3,,\n007,2,1,\n"))
    assert pairs.table["note"].to_list() == ["007", "1.50", "007"]
    assert (pairs.user.to_list(), pairs.item.to_list()) == (["1", None, "1"], ["2", "3", "2"])
    np.testing.assert_equal(pairs.time, [86400, np.nan, np.nan])


def test_pairs_without_a_header(file):
    assert read_pairs(file("ann,x\nbob,y\n")).table.to_dict(as_series=False) == {
        "user": ["ann", "bob"],
        "item": ["x", "y"],
    }
    assert read_pairs(file("1\t2\t5\n")).time is None
    pairs = read_pairs([(7, "x", datetime(2020, 1, 2, tzinfo=UTC)), ("a", "y"), (7.0, "z", EPOCH)])
    assert pairs.user.to_list() == ["7", "a", "7"]
    np.testing.assert_equal(pairs.time, [86400, np.nan, 0])
    assert read_pairs([]).table.height == 0


def test_histories(file):
    history = read_history({"Alien": 1})
    assert (history.kind, get_rows(history)) == ("ratings", [("visitor", "Alien", 1)])
    assert (read_history([3, 4]).kind, len(read_history([3, 4]))) == ("events", 2)
    for source in ([("Up", 4)], file("item,rating\nUp,4\n"), file("Up,4\n", "bare.csv")):
        assert get_rows(read_history(source)) == [("visitor", "Up", 4)]
    assert get_rows(read_history(file("user,item,rating\na,Up,4\n"))) == [("a", "Up", 4)]
    for source in ({}, [], file("", "none.csv"), file("item,rating\n")):
        assert len(read_history(source)) == 0


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("007\n7\n", ["007", "7"]),
        ("item\n7\n\n8\n", ["7", "8"]),
        ("A1\n7\n8\n", ["A1", "7", "8"]),
        ("Rocky 2\nApollo 13\n", ["Rocky 2", "Apollo 13"]),
        ("Matrix, The\nFly, The\n", ["Matrix, The", "Fly, The"]),
        ("title,movieId\nUp,4\n", ["4"]),
        ("", []),
    ],
)
def test_lists_of_ids(file, text, expected):
    assert read_ids(file(text)).to_list() == expected


@pytest.mark.parametrize(
    "source", ["absent.csv", "a\0b", 5, None, {"user": [1], "item": [1, 2]}, {}]
)
def test_unsupported_source_is_rejected(source):
    with pytest.raises(CuveeError):
        read(source)


def test_table_larger_than_memory_is_rejected_before_reading(monkeypatch):
    monkeypatch.setattr("cuvee.compute.memory.get_available_memory", lambda: 2**20)
    ones = pl.repeat(1, 3_000_000, dtype=pl.Int8, eager=True)
    with pytest.raises(CuveeError, match=r"3,000,000 rows.*GiB"):
        read({"user": ones, "item": ones})


def test_json_as_python_writes_it(file):
    records = [{"user": 1, "item": ":NaN,", "rating": value} for value in (2.5, float("nan"))]
    text = "".join(json.dumps(record) + "\n" for record in records)
    for file_format in (text, json.dumps(records)):
        ratings = read(file(file_format))
        assert get_rows(ratings) == [(1, ":NaN,", 2.5)] and has_note(
            ratings, "1 row with no rating"
        )
    for invalid in (text.replace("}", ",}"), f"# Ratings\n{text}"):
        with pytest.raises(CuveeError, match="valid JSON"):
            read(file(invalid))


@pytest.mark.parametrize("first", ["7", "x"])
def test_parts_with_different_id_dtypes_are_concatenated(file, tmp_path, first):
    for name, user in enumerate([first, "8", str(2**40), "y"]):
        column = [int(user) if user.isdigit() else user]
        pl.DataFrame({"user": column, "item": 1, "rating": 2}).write_parquet(
            tmp_path / f"{name}.pq"
        )
    assert set(read(tmp_path).users.external_ids) == {first, "8", str(2**40), "y"}


def test_input_arrays_are_not_modified():
    table = {
        "user": np.array([2, 0, 1], np.int32),
        "item": np.array([1, 2, 0], np.int32),
        "rating": np.array([3, 4, 5], np.float32),
    }
    assert get_rows(read(table)) == [(0, 2, 4), (1, 0, 5), (2, 1, 3)]
    assert [column.tolist() for column in table.values()] == [[2, 0, 1], [1, 2, 0], [3, 4, 5]]


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        ("interactions.MAX_ROWS", r"rows in .*: \d+, and the limit is 2"),
        ("id_columns.MAX_IDS", "users: 3, and the limit is 2"),
        ("delimited.MAX_COLUMNS", "columns: 3, and the limit is 2"),
        ("text.MAX_UNPACKED_BYTES", "bytes in .*: 18, and the limit is 2"),
    ],
)
def test_limits_are_stated_with_the_numbers(file, monkeypatch, limit, message):
    monkeypatch.setattr(f"cuvee.tables.{limit}", 2)
    with pytest.raises(CuveeError, match=f"too many {message}"):
        read(file(gzip.compress(b"1,1,2\n2,1,3\n3,1,4\n")))


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("block_bytes", [1, 1000])
def test_netflix_error_names_file_and_line(file, tmp_path, monkeypatch, end, block_bytes):
    monkeypatch.setattr("cuvee.tables.netflix._BLOCK_BYTES", block_bytes)
    for movie, rating in enumerate(["3", "bad", "4"], 1):
        file(end.join([f"{movie}:", "6,5,2005-05-13", f"8,{rating},2005-01-01"]), f"mv_{movie}.txt")
    with pytest.raises(CuveeError, match=r"mv_2\.txt, line 3, column 'rating'"):
        read(tmp_path)


def test_pairs_error_names_file_and_line(file, tmp_path):
    file("user,item,date\n1,1,2020-01-01\n1,2,2020-01-01\n", "a.csv")
    file("user,item,date\n1,1,soon\n", "b.csv")
    with pytest.raises(CuveeError, match=r"b\.csv, line 2, column 'date'"):
        read_pairs(tmp_path)


def test_unsupported_archive_format_is_named(file):
    with pytest.raises(CuveeError, match="packed with 7-Zip"):
        read(file(b"7z\xbc\xaf\x27\x1c"))


def test_a_list_of_users(file):
    assert read_ids(file("item,customer\nx,ann\n"), of="user").to_list() == ["ann"]
    with pytest.raises(CuveeError, match="holds the users"):
        read_ids(file("item,rating\nx,3\n"), of="user")


def test_a_table_without_rows_may_be_allowed(file):
    ratings = read(file("user,item,rating\n"), items={"item": ["x"]}, allow_empty=True)
    assert (len(ratings), ratings.items.external_ids.to_list()) == (0, ["x"])
    with pytest.raises(CuveeError, match="is empty"):
        read(file(""), allow_empty=True)


@pytest.mark.parametrize(
    "log", ["_delta_log/0.json", "metadata/v1.metadata.json", ".hoodie/hoodie.properties"]
)
def test_tables_with_a_transaction_log_are_rejected(file, tmp_path, log):
    file("{}", f"lake/table/{log}")
    FRAME.write_parquet(file(b"", "lake/table/day=1/part-0.parquet"))
    archive = shutil.make_archive(tmp_path / "packed", "zip", tmp_path / "lake")
    partitions = [tmp_path / "lake/table/day=1"] if "delta" in log else []
    for source in (tmp_path / "lake/table", tmp_path / "lake", archive, *partitions):
        with pytest.raises(CuveeError, match="deleted rows; export its current snapshot"):
            read(source)


def test_hive_text_parts(file, tmp_path):
    file("1\x0110\x014\n", "hive/000000_0")
    file("2\x0111\x01\\N\n3\x0112\x012\n", "hive/000001_0_copy_1")
    assert get_rows(read(tmp_path / "hive")) == [(1, 10, 4), (3, 12, 2)]


def test_json_parts_that_omit_null_columns(file, tmp_path):
    file('{"item": 1, "rating": 5}\n', "json/part-0-ab.json")
    file('{"user": 1, "item": 2}\n', "json/part-1-ab.json")
    file('{"user": 2, "item": 3, "rating": 4}\n', "json/part-2-ab.json")
    ratings = read(tmp_path / "json")
    assert get_rows(ratings) == [(2, 3, 4)]
    assert has_note(ratings, "Of 3 rows")


def test_arrow_ipc_stream(tmp_path):
    FRAME.write_ipc_stream(tmp_path / "stream")
    assert get_rows(read(tmp_path / "stream")) == EXPECTED


def test_uuid_and_binary_ids_in_parquet(tmp_path):
    user = uuid.UUID("8f14e45f-ceea-467f-a0e6-0123456789ab")
    table = pa.table({"user": pa.array([user.bytes], pa.uuid()), "item": [b"SKU-1"]})
    pq.write_table(table, tmp_path / "ids.parquet")
    assert get_rows(read(tmp_path / "ids.parquet")) == [(str(user), "SKU-1", 1)]


def test_pandas_object_column_of_text_then_numbers():
    items = pd.Series([*(f"A{n}" for n in range(150)), 7], dtype=object)
    assert get_rows(read(pd.DataFrame({"user": 1, "item": items})))[0] == (1, "7", 1)


def test_timestamps_with_a_fixed_offset(tmp_path):
    time = datetime.fromisoformat("2020-03-14T15:30+05:30")
    frame = pd.DataFrame({"user": [1], "item": [2], "time": [time]})
    frame.to_parquet(tmp_path / "a.parquet")
    for source in (frame, pa.table(frame), tmp_path / "a.parquet", [(1, 2, time)]):
        assert get_rows(read(source)) == [(1, 2, 1, 1584180000)]
        assert "2020-03-14T10:00" in read_pairs(source).table.write_csv()
