"""Text files as programs, spreadsheets and people save them."""

import polars as pl
import pytest

from cuvee.errors import CuveeError
from cuvee.tables import read, read_columns, read_table
from tests.tables.helpers import get_rows, has_note

HEADER = "user,item,rating,timestamp\n"
BODY = "1,10,4.5,1584180000\n2,11,3,1577962800\n3,10,2,1583323200\n"
CLEAN = HEADER + BODY
EXPECTED = [(1, 10, 4.5, 1584180000), (2, 11, 3.0, 1577962800), (3, 10, 2.0, 1583323200)]
QUOTED = "".join(",".join(f'"{f}"' for f in line.split(",")) + "\n" for line in CLEAN.split())

VARIANTS = {
    "no header": BODY,
    "tabs": CLEAN.replace(",", "\t"),
    "colons": BODY.replace(",", "::"),
    "bars": CLEAN.replace(",", "|"),
    "spaces": BODY.replace(",", " "),
    "aligned": CLEAN.replace(",", "   ").replace("\n", " \n  "),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "decimal commas, no header": BODY.replace(",", ";").replace(".", ","),
    "quoted decimal comma": CLEAN.replace("4.5", '"4,5"'),
    "declared separator": "sep=;\n" + CLEAN.replace(",", ";"),
    "byte-order mark": "\ufeff" + CLEAN,
    "Windows line ends": CLEAN.replace("\n", "\r\n"),
    "Mac line ends": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("\n", "\r", 1).replace("\n", "\r\n", 1),
    "no last line end": CLEAN.rstrip(),
    "stray spaces": CLEAN.replace(",", " , "),
    "quotes": QUOTED,
    "quotes and spaces": QUOTED.replace(",", ", "),
    "other names": "Customer ID,Product_Id,Stars (1-5),Rated At\n" + BODY,
    "other order": "".join(",".join(line.split(",")[::-1]) + "\n" for line in CLEAN.split()),
    "time before rating": "1,10,1584180000,4.5\n2,11,1577962800,3\n3,10,1583323200,2\n",
    "title": "Ratings of March, by user\n\nDate:,2020-04-01\n" + CLEAN,
    "title, no header": "Ratings\n" + BODY,
    "empty rows": CLEAN.replace("\n", "\n\n  \n,,,\n"),
    "empty last column": CLEAN.replace("\n", ",\n"),
    "separator after data only": HEADER + BODY.replace("\n", ",\n"),
    "totals": CLEAN + "Total,,9.5,\n",
    "totals of everything": CLEAN + "Total,31,9.5,4745466000\n",
    "header again": CLEAN.replace("\n3,", "\n" + HEADER + "3,"),
    "saved index": "".join(f"{n or ''},{line}\n" for n, line in enumerate(CLEAN.split())),
    "ids saved as floats": CLEAN.replace(",10,", ",10.0,").replace(",11,", ",11.0,"),
    "milliseconds": CLEAN.replace("00\n", "00250\n"),
}


@pytest.mark.parametrize("blocks", ["one block", "small_blocks"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_csv_variants_give_the_same_rows(file, request, variant, blocks):
    if blocks == "small_blocks":
        request.getfixturevalue(blocks)
    assert get_rows(read(file(VARIANTS[variant]))) == EXPECTED


@pytest.mark.parametrize(
    "odd_id",
    ["007", "+7", "-0", "7.5", "1e3", "x^", "9007199254740993", "1" * 45, '12" pan'],
)
def test_non_canonical_id_in_a_later_block_keeps_its_spelling(file, small_blocks, odd_id):
    text = "user,item,rating\n" + "".join(f"{n},1,3\n" for n in range(40)) + f"{odd_id},1,3.5\n"
    actual = {str(user): value for user, _, value in get_rows(read(file(text)))}
    assert actual == {str(n): 3 for n in range(40)} | {odd_id: 3.5}


@pytest.mark.parametrize("blank", " \t")
def test_padded_id_in_a_later_block_keeps_its_zeros(file, small_blocks, blank):
    text = "user,item,rating\n" + "1,7,3\n" * 40 + f"1,{blank}007,4\n2,8{blank},5\n"
    assert get_rows(read(file(text))) == [(1, "7", 3), (1, "007", 4), (2, "8", 5)]


def test_quoted_fields_may_span_lines_and_blocks(file, small_blocks):
    review = '"good,\n\nsaid ""Ann""\r\n' + "and so on\n" * 9 + '"'
    text = "user,item,rating,review\n" + "".join(f"{n},1,4,{review}\n" for n in range(5))
    assert read_table(file(text))["review"].to_list() == [review[1:-1].replace('""', '"')] * 5
    with pytest.raises(CuveeError, match="line 67, column 'rating'"):
        read(file(text + "9,1,bad,\n"))


def test_user_named_total_is_kept(file):
    assert len(read(file("user,item,rating\nann,x,1\nbob,x,2\ncy,y,2\nTotal,x,3\n"))) == 4


def test_rows_with_missing_values_are_dropped_and_counted(file):
    ratings = read(file("user,item,rating\na,x,2\na,y,\n,y,3\nb,,3\nb,x,NA\nb,y\n"))
    assert get_rows(ratings) == [("a", "x", 2)]
    for note in ("1 row with no user", "1 row with no item", "3 rows with no rating"):
        assert has_note(ratings, note)


@pytest.mark.parametrize("value", ["good", "inf", "-Infinity", "1e60", "4 stars", "#DIV/0!", "."])
def test_invalid_rating_error_names_line_and_column(file, small_blocks, value):
    text = "Title\n\nuser,item,rating\n" + "1,2,3\n\n" * 20 + f"4,5,{value}\n"
    with pytest.raises(CuveeError, match=r"table\.csv, line 44, column 'rating'"):
        read(file(text))


def test_row_with_extra_fields_is_rejected(file, small_blocks):
    with pytest.raises(CuveeError, match="line 32: more than the 3 fields"):
        read(file("user,item,rating\n" + "1,2,3\n" * 30 + "1,3,4,5\n"))


@pytest.mark.parametrize(
    ("value", "point", "comma"), [("1,250", 1250, 1.25), ("1.250", 1.25, 1250)]
)
@pytest.mark.parametrize("separator", ";\t")
def test_thousands_or_decimals(file, small_blocks, separator, value, point, comma):
    text = (f"user;item;plays\n1;1;{value}\n" + "2;2;7\n" * 30).replace(";", separator)
    with pytest.raises(CuveeError, match=r"line 2.*--decimal"):
        read(file(text))
    assert read(file(text), decimal="point").value[0] == point
    assert read(file(text), decimal="comma").value[0] == comma
    assert read(file(text + separator.join(["3", "3", "0,5"]))).value[0] == comma


@pytest.mark.parametrize(
    "text_value",
    [
        "2020-03-14 15:09:00",
        "2020-03-14T15:09:00Z",
        "2020-03-14T15:09:00.250Z",
        "2020-03-14T16:09:00+01:00",
        "2020-03-14 11:39:00 -0330",
        "2020/03/14 15:09",
        "14/03/2020 15:09",
        "14/03/20 15:09",
        "3/14/2020 3:09 PM",
        "14.03.2020 15:09:00",
        "14-Mar-2020 15:09",
        "14. März 2020 15:09",
        '"March 14th, 2020 3:09 pm"',
        '"Sat, 14 Mar 2020 15:09:00 GMT"',
        "20200314150900",
        "1584198540.5",
        "1584198540000000000",
        "43904.63125",
    ],
)
def test_time_formats(file, monkeypatch, text_value):
    monkeypatch.setenv("TZ", "America/New_York")
    assert get_rows(read(file(f"{HEADER}1,1,2,{text_value}\n"))) == [(1, 1, 2, 1584198540)]


def test_day_or_month_first(file, small_blocks):
    text = HEADER + "1,1,2,01/02/2024\n" * 20
    first_of_february, second_of_january = 1706745600, 1704153600
    with pytest.raises(CuveeError, match=r"line 2.*01/02/2024.*--date-order"):
        read(file(text))
    assert get_rows(read(file(text), date_order="dmy"))[0][3] == first_of_february
    assert get_rows(read(file(text), date_order="mdy"))[0][3] == second_of_january
    assert get_rows(read(file(text + "2,2,2,01/13/2024\n")))[0][3] == second_of_january
    assert get_rows(read(file(text.replace("/", "."))))[0][3] == first_of_february


@pytest.mark.parametrize(
    "text_value", ["soon", "2020-02-30", "1900-01-01", "inf", "1e300", "2020-01-01 25:61"]
)
def test_invalid_time_is_rejected(file, text_value):
    path = file(f"{HEADER}1,1,2,2020-01-01\n1,2,2,{text_value}\n")
    with pytest.raises(CuveeError, match=r"line 3, column 'timestamp'.*--time-col none"):
        read(path)
    assert read(path, time_col="none").time is None


def test_row_without_a_time_is_kept_before_the_others(file):
    ratings = read(file(f"{HEADER}1,1,2,1600000000\n1,1,5,\n1,2,3,\n"))
    assert get_rows(ratings) == [(1, 1, 2, 1600000000), (1, 2, 3, 1599999999)]
    assert read(file(f"{HEADER}1,1,2,\n")).time is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        (HEADER, "is empty"),
        ("who,what,much\na,b,3\n", "--user-col and --item-col"),
        ("user,item,liking\n1,2,3\n", "'liking'.*--rating-col"),
        ("user,item,rating,Rating\n1,2,3,4\n", "--rating-col"),
        ("user,item,rating,rating\n1,2,3,4\n", "--rating-col"),
        ("4.5,1,2\n3.5,1,3\n", "--user-col"),
        ("1,2,3,4,5,6\n", "--user-col"),
        ("user,item\n1," + "x" * 5_000_000, "a line of more than 4,194,304 bytes"),
    ],
    ids=range(9),
)
def test_empty_or_ambiguous_table_is_rejected(file, text, message):
    with pytest.raises(CuveeError, match=message):
        read(file(text))


@pytest.mark.parametrize("line_end", ["\n", "\r", "\r\n"])
def test_line_ends_at_any_block_boundary(file, monkeypatch, line_end):
    path = file((HEADER + BODY * 3 + "4,5,bad,\n").replace("\n", line_end))
    for block_bytes in range(1, 30):
        monkeypatch.setattr("cuvee.tables.text.BLOCK_BYTES", block_bytes)
        with pytest.raises(CuveeError, match="line 11, column 'rating'"):
            read(path)


def test_columns_by_name_and_by_position(file):
    path = file("who,what,much\na,b,3\n")
    assert get_rows(read(path, user_col="WHO", item_col=2, rating_col="much")) == [("a", "b", 3)]
    with pytest.raises(CuveeError, match="no column 'whom' for --user-col"):
        read(path, user_col="whom")


def test_parse_numbers_of_a_loaded_table(file):
    table = read_columns(file("Probe\nid;svd;knn\na;3,5;1\nb;;oops\nc;1,250;2\n"))
    assert table.parse_numbers("svd").to_list() == [3.5, None, 1.25]
    assert [table.is_numeric(name) for name in table.frame.columns] == [False, True, True]
    with pytest.raises(CuveeError, match=r"table\.csv, line 4, column 'knn': 'oops'"):
        table.parse_numbers("knn")


def test_parse_numbers_uses_the_decimal_option(file):
    path = file("id;votes\n1;1.250\n")
    with pytest.raises(CuveeError, match="--decimal"):
        read_columns(path).parse_numbers("votes")
    assert read_columns(path, decimal="comma").parse_numbers("votes").to_list() == [1250]


@pytest.mark.parametrize("shape", ["a rating each", "few users"])
@pytest.mark.parametrize("header", ["", "user,item,rating\n"])
def test_id_cardinality_does_not_change_the_column_mapping(file, header, shape):
    users = range(10**9, 10**9 + 300) if shape == "a rating each" else [1] * 150 + [2] * 150
    expected = [(user, 16 * 10**8 + n, n % 5 + 1) for n, user in enumerate(users)]
    text = "".join(f"{user},{item},{value}\n" for user, item, value in expected)
    assert get_rows(read(file(header + text))) == expected


def test_markdown_fence_is_skipped(file):
    assert read_table(file(f"```csv\n{CLEAN}```\n")).equals(read_table(file(CLEAN, "clean.csv")))


@pytest.mark.parametrize("separator", "\t,;")
@pytest.mark.parametrize("closing_row", [3, 30, None])
@pytest.mark.parametrize("block_bytes", [64, 1 << 20])
def test_stray_quotes_hide_no_rows(file, monkeypatch, separator, closing_row, block_bytes):
    monkeypatch.setattr("cuvee.tables.text.BLOCK_BYTES", block_bytes)
    reviews = [{2: '"Best pan', closing_row: 'Fits my 27"'}.get(n, "Fine") for n in range(40)]
    lines = ["user,review,rating\n", *(f"{n},{review},4\n" for n, review in enumerate(reviews))]
    assert read_table(file("".join(lines).replace(",", separator)))["review"].to_list() == reviews


@pytest.mark.parametrize("separator", "\t,")
@pytest.mark.parametrize("review", ["good, but\nslow, very, bad", "a\n\nb\nc", " x ", '"', "a\tb"])
def test_valid_quoting_is_not_taken_for_stray_quotes(tmp_path, separator, review):
    frame = pl.DataFrame({"user": ["1", "2"], "item": "2", "review": review, "rating": "5"})
    frame.write_csv(tmp_path / "a.csv", separator=separator, quote_style="non_numeric")
    assert read_table(tmp_path / "a.csv").equals(frame)


@pytest.mark.parametrize("title", ['say "hi", ok', '27"', 'a ",b', '"Up"'])
def test_backslash_escaped_quotes(file, title):
    escaped = title.replace('"', '\\"')
    text = "user,item,rating\n" + "".join(f'{n},"{escaped}",4\n' for n in range(3))
    assert get_rows(read(file(text))) == [(n, title, 4) for n in range(3)]


def test_backslash_before_a_closing_quote_is_text(file):
    assert get_rows(read(file('user,item,rating\n1,"C:\\dir\\",4\n'))) == [(1, "C:\\dir\\", 4)]
