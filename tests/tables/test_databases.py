"""Reading and writing SQLite and PostgreSQL tables, against real databases."""

import re
import shlex
import sqlite3
import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from datetime import UTC, date, datetime
from pathlib import Path

import polars as pl
import pytest

from cuvee import load
from cuvee.databases.url import parse_database_url, redact_passwords
from cuvee.errors import CuveeError
from cuvee.tables import check_output, read, read_table, write_table
from cuvee.tables.read_options import ReadOptions
from cuvee.tables.sources import open_table
from tests.postgres import PASSWORD

RESULT = pl.DataFrame({"user": [1, 2], "item": ["a", "b"], "score": [0.5, None]})


@pytest.fixture(params=["sqlite", "postgresql"])
def url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path / 'my shop.db'}"
    return request.getfixturevalue("postgres_url")


@contextmanager
def connect(url):
    """Connect in autocommit mode, independently of the code under test."""
    if url.startswith("sqlite"):
        connection = sqlite3.connect(url.removeprefix("sqlite:///"), autocommit=True)
    else:
        connection = pytest.importorskip("psycopg").connect(url, autocommit=True)
    with closing(connection):
        yield connection


def run_sql(url, *statements):
    """Execute the statements, and return the rows of the last one."""
    with connect(url) as connection:
        for statement in statements:
            cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


def create_ratings(url):
    run_sql(
        url,
        "CREATE TABLE ratings (user_id bigint, item_id text, rating numeric, rated_at timestamp)",
        """INSERT INTO ratings VALUES (1, '007', 4.5, '2024-01-02 03:04:05'),
        (2, '7', 3, '2024-01-03 00:00:00'), (NULL, '7', 1, '2024-01-03 00:00:00')""",
    )


def test_a_table_or_a_query_gives_the_same_ratings_as_a_file(url, tmp_path):
    create_ratings(url)
    (tmp_path / "ratings.csv").write_text(
        "user,item,rating,time\n1,007,4.5,2024-01-02 03:04:05\n2,7,3,2024-01-03 00:00:00\n"
    )

    def get_content(ratings):
        ids = ratings.users.external_ids.to_list(), ratings.items.external_ids.to_list()
        return ids, ratings.item.tolist(), ratings.value.tolist(), ratings.time.tolist()

    expected = get_content(read(tmp_path / "ratings.csv"))
    for source, options in [
        (url, {}),
        (url, {"table": "ratings"}),
        (url, {"query": "SELECT * FROM ratings; -- all"}),
        (url, {"query": "SELECT * FROM ratings -- all"}),
        (f"{url}?table=ratings", {}),
        (f"{url}?query=SELECT * FROM ratings WHERE rating + 1 > 0 AND item_id LIKE '%7'", {}),
    ]:
        assert get_content(read(source, **options)) == expected


def test_a_side_table_has_its_own_selection(url):
    create_ratings(url)
    run_sql(
        url, "CREATE TABLE films (item_id text, title text)", "INSERT INTO films VALUES ('7', 'Up')"
    )
    ratings = read(url, query="SELECT * FROM ratings", items=f"{url}?table=films")
    assert ratings.item_attributes.titles.to_list() == ["Up", None]
    with pytest.raises(CuveeError, match="has the tables 'films', 'ratings'"):
        read(url)
    with pytest.raises(CuveeError, match="only one of"):
        read(f"{url}?table=ratings", query="SELECT 1")


def test_an_empty_result_keeps_its_columns(url):
    create_ratings(url)
    frame = read_table(url, query="SELECT user_id, item_id FROM ratings WHERE 1 = 0")
    assert (frame.columns, frame.height) == (["user_id", "item_id"], 0)


def test_reading_cannot_change_the_database(url):
    create_ratings(url)
    with pytest.raises(CuveeError, match=r"read-?only"):
        read_table(url, query="DELETE FROM ratings RETURNING *")
    with pytest.raises(CuveeError, match="cannot read"):
        read_table(url, table='ratings"; DROP TABLE "ratings')
    assert run_sql(url, "SELECT count(*) FROM ratings") == [(3,)]


def test_a_query_runs_once_however_often_its_result_is_iterated(tmp_path, monkeypatch):
    monkeypatch.setattr("cuvee.databases.reading._SQLITE_BATCH_ROWS", 2)
    url = f"sqlite:///{tmp_path / 'shop.db'}"
    run_sql(url, "CREATE TABLE t (n)", "INSERT INTO t VALUES (1), (2), (3), (4), (5), (6), (7)")
    with open_table(url, ReadOptions(query="SELECT n, random() AS r FROM t")) as table:
        suspended = table.iter_batches({})
        first_rows = [next(suspended)["r"], next(suspended)["r"]]
        expected = pl.concat(table.iter_batches({}))
        resumed = pl.concat([*first_rows, *(batch["r"] for batch in suspended)])
    assert expected["n"].to_list() == [1, 2, 3, 4, 5, 6, 7]
    assert resumed.equals(expected["r"])


def test_a_sqlite_file_with_mixed_types_is_recognized_by_its_path(tmp_path):
    path = tmp_path / "export.bin"
    run_sql(
        f"sqlite:///{path}",
        "CREATE TABLE t (user, item, rating)",
        "INSERT INTO t VALUES (1, 7, 4), ('1', 'x', 4.5), (2, 7.0, NULL), (2, x'78', 2)",
    )
    ratings = read(path)
    assert (ratings.shape, ratings.value.tolist()) == ((2, 2), [4, 4.5, 2])
    with pytest.raises(CuveeError, match="overwrite the input"):
        check_output(path, [parse_database_url(f"sqlite:///{path}")])


def test_a_missing_sqlite_file_is_not_created(tmp_path):
    with pytest.raises(CuveeError, match="does not exist"):
        read(f"sqlite:///{tmp_path / 'typo.db'}")
    assert not any(tmp_path.iterdir())


def test_postgresql_types_are_read_as_users_see_them(postgres_url):
    uuid = "be30bf82-2f50-4ff3-812f-98af2cf0162b"
    run_sql(postgres_url, "CREATE TYPE action AS ENUM ('view', 'buy')")
    query = f"""
        SELECT '{uuid}'::uuid AS a, 'buy'::action AS b, 'x'::char(3) AS c, 17::numeric AS d,
        18446744073709551615::numeric AS e, ARRAY['p', 'q'] AS f, NULL::interval AS g"""
    expected = (uuid, "buy", "x", 17, "18446744073709551615", ["p", "q"], None)
    assert read_table(postgres_url, query=query).row(0) == expected
    with pytest.raises(CuveeError, match="division by zero"):
        read_table(postgres_url, query="SELECT 1 / (5 - n) FROM generate_series(1, 9) AS n")


@pytest.mark.parametrize("password", [PASSWORD + "x", "%zz" + PASSWORD, f"a@b/c#{PASSWORD}"])
@pytest.mark.parametrize("in_parameter", [False, True])
def test_no_message_contains_the_password(postgres_url, password, in_parameter):
    url = postgres_url.replace(PASSWORD, password)
    if in_parameter:
        url = f"{postgres_url.replace(f':{PASSWORD}', '')}?password={password}"
    for call in (lambda: read(url, table="t"), lambda: write_table(RESULT, url, table="t")):
        with pytest.raises(CuveeError, match="authentication failed") as raised:
            call()
        assert PASSWORD not in "".join(traceback.format_exception(raised.value))
    assert PASSWORD not in f"{parse_database_url(url)!r} {redact_passwords(f'bad token {url}')}"


def test_replacing_keeps_indexes_and_views(url):
    write_table(RESULT, url, table="top")
    run_sql(url, "CREATE INDEX by_item ON top (item)", "CREATE VIEW best AS SELECT item FROM top")
    write_table(RESULT.with_columns(item=pl.lit("c")).iter_slices(1), url, table="top")
    assert run_sql(url, "DROP INDEX by_item", "SELECT * FROM best") == [("c",), ("c",)]


def test_the_table_takes_the_columns_of_the_result(url):
    write_table(RESULT, url, table="top")
    changed = pl.DataFrame({"user": ["007"], "item": [3], "rank": [1]})
    write_table(changed, f"{url}?table=top")
    assert read_table(url).equals(changed)
    write_table(changed.clear(), url, table="top")
    assert run_sql(url, "SELECT * FROM top") == []


def test_a_foreign_table_is_replaced_only_on_request(url):
    create_ratings(url)
    with pytest.raises(CuveeError, match=r"not created by Cuvee.*--overwrite-table"):
        write_table(RESULT, url, table="ratings")
    assert run_sql(url, "SELECT count(*) FROM ratings") == [(3,)]
    write_table(RESULT, url, table="ratings", overwrite=True)
    assert run_sql(url, "SELECT * FROM ratings") == RESULT.rows()


def test_readers_see_the_old_rows_until_the_end_and_after_a_failure(url):
    write_table(RESULT, url, table="top")

    def generate_batches():
        yield RESULT.with_columns(user=9)
        assert run_sql(url, "SELECT * FROM top") == RESULT.rows()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_table(generate_batches(), url, table="top")
    assert run_sql(url, "SELECT * FROM top") == RESULT.rows()


def test_a_failure_after_the_deletion_is_rolled_back(url):
    write_table(RESULT, url, table="top")
    run_sql(url, "CREATE UNIQUE INDEX by_item ON top (item)")
    with pytest.raises(CuveeError, match=r"(?i)unique"):
        write_table([RESULT, RESULT], url, table="top")
    assert run_sql(url, "SELECT * FROM top") == RESULT.rows()


def test_concurrent_writers_do_not_mix_their_rows(url):
    def write_user(user):
        write_table(RESULT.with_columns(user=user), url, table="top")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write_user, range(4)))
    assert run_sql(url, 'SELECT count(*), count(DISTINCT "user") FROM top') == [(2, 1)]


def test_names_and_values_stay_text(url):
    name = 'x"; DROP TABLE ratings; --'
    frame = pl.DataFrame({name: ["'); DROP TABLE ratings; --", "=1+1"], "^a$": 1, "*": 2})
    create_ratings(url)
    write_table(frame, url, table=name)
    assert read_table(url, table=name).equals(frame)
    assert run_sql(url, "SELECT count(*) FROM ratings") == [(3,)]


def test_values_are_written_exactly(postgres_url):
    row = (2**64 - 1, True, date(2024, 1, 2), datetime(2024, 1, 2, 3, tzinfo=UTC), [1, 2])
    frame = pl.DataFrame([row], list("abcde"), schema_overrides={"a": pl.UInt64}, orient="row")
    run_sql(postgres_url, "CREATE SCHEMA shop")
    write_table(frame, postgres_url, table="shop.top")
    assert run_sql(postgres_url, "SELECT * FROM shop.top") == [(str(row[0]), *row[1:4], "[1, 2]")]
    with pytest.raises(CuveeError, match="longer than 63 bytes"):
        write_table(frame, postgres_url, table="t" * 64)


def test_output_options_must_fit_the_destination(tmp_path):
    with pytest.raises(CuveeError, match="require a database URL"):
        write_table(RESULT, tmp_path / "top.csv", table="top")
    with pytest.raises(CuveeError, match="--out-table NAME"):
        write_table(RESULT, tmp_path / "shop.db")


def test_sqlite_needs_no_extra(tmp_path):
    code = """
import sys
sys.modules.update(dict.fromkeys(["duckdb", "pyarrow", "adbc_driver_postgresql"]))
import polars as pl
from cuvee import CuveeError, tables
tables.write_table(pl.DataFrame({"a": [1]}), "shop.db", table="t")
print(tables.read_table("shop.db").item())
try:
    tables.read_table("postgresql://127.0.0.1/shop", table="t")
except CuveeError as error:
    print(error)
"""
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert output.startswith("1\n")
    assert "pip install adbc-driver-postgresql duckdb" in output


def test_the_nightly_job_of_the_manual(postgres_url, cuvee_command, tmp_path, monkeypatch):
    run_sql(
        postgres_url,
        """CREATE TABLE products AS
        SELECT n AS product_id, 'Product ' || n AS title, n <> 5 AS in_stock
        FROM generate_series(1, 40) AS n""",
        """CREATE TABLE order_lines AS
        SELECT n AS id, n % 60 AS customer_id, 1 + n * n % 37 AS product_id, 1 AS quantity,
            now() - n * interval '1 hour' AS ordered_at, n % 60 + n / 300 * 60 AS order_id
        FROM generate_series(1, 600) AS n""",
        "CREATE TABLE erasure_requests AS SELECT 1 AS id, 17 AS customer_id",
    )
    manual = (Path(__file__).parents[2] / "docs" / "databases.md").read_text("utf-8")
    script = re.findall(r"```sh\n(.*?)```", manual, re.DOTALL)[0]
    lines = script.replace("\\\n", "").replace("$SHOP_DB", postgres_url).splitlines()
    fit, *nightly = [shlex.split(line)[1:] for line in lines if line.startswith("cuvee ")]
    monkeypatch.chdir(tmp_path)

    def run_commands(commands):
        for command in commands:
            status, stdout, stderr = cuvee_command(*command)
            assert status == 0, stderr
            assert PASSWORD not in stdout + stderr

    run_commands([fit])
    run_sql(postgres_url, "INSERT INTO order_lines VALUES (601, 99, 2, 1, now(), 999)")
    run_commands(nightly * 2)

    assert PASSWORD.encode() not in Path("shop.cuvee").read_bytes()
    assert load("shop.cuvee").ratings.value.sum() == 600 - 10 + 1
    counts = run_sql(postgres_url, 'SELECT "user", count(*) FROM recommendations GROUP BY 1')
    assert dict(counts) == dict.fromkeys({*range(60), 99} - {17}, 10)
    assert run_sql(postgres_url, "SELECT * FROM recommendations WHERE item = 5") == []
    related_items = {row[0] for row in run_sql(postgres_url, "SELECT item FROM bought_together")}
    assert related_items and 5 not in related_items


def test_a_command_checks_its_output_table_first_and_hides_passwords(postgres_url, cuvee_command):
    create_ratings(postgres_url)
    for arguments, message in [
        (
            ["recommend", "absent.cuvee", "--out", postgres_url, "--out-table", "ratings"],
            "not created",
        ),
        (["fit", postgres_url, "--out", postgres_url], "cannot write"),
        (["inspect", postgres_url, "--unknown", postgres_url], "--unknown"),
        (["inspect", postgres_url.replace("postgresql", "mysql")], "unsupported URL scheme"),
        (["recommend", postgres_url], "no such file"),
    ]:
        status, _, stderr = cuvee_command(*arguments)
        assert (status, message in stderr, PASSWORD in stderr) == (2, True, False), stderr
