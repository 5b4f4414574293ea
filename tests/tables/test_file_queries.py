"""`--query` on files."""

import gzip
import json
import zipfile
from datetime import date

import polars as pl
import pytest

from cuvee.errors import CuveeError
from cuvee.tables import read, read_table


def test_nested_json_is_unnested(tmp_path):
    events = [
        {"visitor": "1000000.1670000000", "items": [{"sku": "a"}, {"sku": "007"}]},
        {"visitor": "1000000.167", "items": [{"sku": "a"}]},
    ]
    path = tmp_path / "events[1].jsonl.gz"
    path.write_bytes(gzip.compress("\n".join(map(json.dumps, events)).encode()))
    ratings = read(path, query="SELECT visitor, unnest(items).sku AS item FROM data")
    assert (len(ratings), ratings.shape) == (3, (2, 2))


def test_the_files_of_an_archive_are_joined(tmp_path):
    with zipfile.ZipFile(tmp_path / "shop.zip", "w") as archive:
        archive.writestr("export/Orders.csv", "order_id,user_id\n1,17\n2,18\n")
        archive.writestr("export/lines.csv", "order_id;product\n1;Café\n2;Thé\n".encode("utf-16"))
    query = "SELECT user_id, product FROM orders JOIN lines USING (order_id) ORDER BY 1"
    assert read_table(tmp_path / "shop.zip", query=query).rows() == [(17, "Café"), (18, "Thé")]


def test_text_columns_get_types_that_lose_nothing(tmp_path):
    (tmp_path / "log.csv").write_text(
        "user,item,zip,rating,day,paid,other_day\n"
        "18446744073709551615,1.10,007,4.5,2024-01-02,TRUE,01/02/2024\n"
        "18446744073709551614,1.1,7,2,2024-01-03,false,02/01/2024\n"
    )
    query = "SELECT * FROM log WHERE rating >= 4 AND day < DATE '2024-01-03' AND paid"
    expected = ("18446744073709551615", "1.10", "007", 4.5, date(2024, 1, 2), True, "01/02/2024")
    assert read_table(tmp_path / "log.csv", query=query).rows() == [expected]


def test_a_partitioned_directory_is_one_table(tmp_path):
    frame = pl.DataFrame({"user": [1, 2], "item": [3, 4], "shop": ["a", "b"]})
    frame.write_parquet(tmp_path / "log", partition_by="shop")
    frame.write_parquet(tmp_path / "log.parquet")
    for name in ("log", "log.parquet"):
        result = read_table(tmp_path / name, query="SELECT item FROM data WHERE shop = 'b'")
        assert result.rows() == [(4,)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"query": "SELECT * FROM orders"}, "none of the tables.*'log', 'data'"),
        ({"query": "SELECT price FROM data"}, "price"),
        ({"query": "SELECT * FROM data; DROP VIEW data"}, "single SELECT"),
        ({"table": "log"}, "--table requires a database"),
    ],
)
def test_an_invalid_selection_is_rejected(tmp_path, options, message):
    (tmp_path / "log.csv").write_text("user,item\n1,2\n")
    with pytest.raises(CuveeError, match=message):
        read(tmp_path / "log.csv", **options)
