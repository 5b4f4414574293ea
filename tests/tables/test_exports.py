"""Exports of shops, analytics tools and public data sets."""

import re
import shlex

import numpy as np
import pytest

from cuvee.cli import run
from cuvee.data.ratings import DAY
from cuvee.errors import CuveeError
from cuvee.tables import read, read_history
from tests.tables.helpers import get_histories, get_rows, has_note


def get_triples(ratings):
    return [row[:3] for row in get_rows(ratings)]


def format_log(values, header="", separator=","):
    """Return a table of distinct pairs whose third column holds `values`."""
    rows = ((f"u{n // 4}", f"i{n}", str(value)) for n, value in enumerate(values))
    return header + "".join(separator.join(row) + "\n" for row in rows)


@pytest.mark.parametrize("token", ["NA", "nan", "NULL", "\\N"])
def test_null_tokens_are_missing_only_among_numeric_ids(file, small_blocks, token):
    numeric = read(file("user,item\n" + "17.0,5\n" * 20 + f"{token},6\n18.0,{token}\n"))
    assert get_rows(numeric) == [(17, 5, 20)]
    assert numeric.shape == (1, 1)
    text = read(file(f"user,item\nann,x\n{token},{token}\n"))
    assert (token, token, 1) in get_rows(text)


def test_customer_zero_with_several_emails_is_guests(file):
    header = "order_id,customer_id,billing_email,product_id\n"
    lines = "1,4,a@example.com,10\n2,0,b@example.com,10\n3,0,{}@example.com,11\n"
    ratings = read(file(header + lines.format("c")))
    assert (get_rows(ratings), ratings.guests.shape[0]) == ([(4, 10, 1)], 2)
    assert read(file(header + lines.format("b"))).shape[0] == 2
    assert read(file(header + lines.format("c")), guest_ids="none").guests is None


@pytest.mark.parametrize("placeholder", ["0", "-1", "anonymous"])
def test_placeholder_with_far_more_rows_than_any_user(file, placeholder):
    users = [f"u{n}" for n in range(8)] + [placeholder] * 30
    text = "user,item,visit\n" + "".join(f"{user},x,v{n}\n" for n, user in enumerate(users))
    with pytest.raises(CuveeError, match=f"has 30 rows.*--guest-ids {placeholder}"):
        read(file(text))
    assert read(file(text), guest_ids=placeholder).shape[0] == 8
    assert read(file(text), session_col="visit").guests.shape[0] == 30


@pytest.mark.parametrize(
    ("quantities", "expected"),
    [
        ([5, -5], []),
        ([5, -2], [(1, 3)]),
        ([2, 3, -4, 1], [(1, 1), (4, 1)]),
        ([-5, 2], [(2, 2)]),
        ([1, -9, 4], [(3, 4)]),
    ],
)
def test_returns_cancel_the_latest_earlier_purchases(quantities, expected):
    count = len(quantities)
    table = {"user": [1] * count, "item": [1] * count, "qty": quantities}
    log = read(table | {"position": range(1, count + 1)}, allow_empty=True).event_log
    assert list(zip(log.position.tolist(), log.value.tolist(), strict=True)) == expected


def test_refund_event_cancels_a_purchase_and_not_a_view():
    types = ["purchase", "view_item", "refund"]
    log = read({"user": [1] * 3, "item": [1] * 3, "event": types, "position": [1, 2, 3]}).event_log
    assert [log.event_type_names[index] for index in log.event_type] == ["view_item"]


@pytest.mark.parametrize(
    ("column", "cancelled", "valid"),
    [
        ("Order Status", "Cancelled", "Completed"),
        ("status", "wc-refunded", "wc-processing"),
        ("financial_status", "voided", "partially_refunded"),
        ("Cancelled at", "2024-01-05 10:00", ""),
        ("is_canceled", "t", "f"),
    ],
)
def test_cancelled_orders_are_left_out(file, column, cancelled, valid):
    path = file(f"customer,sku,{column}\nann,x,{cancelled}\nbob,y,{valid}\n")
    assert get_rows(read(path)) == [("bob", "y", 1)]
    assert has_note(read(path), "1 row of cancelled orders")
    assert len(read(path, status_col="none")) == 2


def test_mostly_returned_rows_may_be_loans(file):
    path = file(format_log(["returned"] * 25 + ["open"], "member,book,status\n"))
    with pytest.raises(CuveeError, match="--status-col none"):
        read(path)
    assert len(read(path, status_col="status")) == 1


@pytest.mark.parametrize("repeats_email", [False, True])
def test_shopify_order_fields_apply_to_all_its_lines(file, small_blocks, repeats_email):
    lines = ["Name,Email,Financial Status,Created at,Lineitem quantity,Lineitem name,Lineitem sku"]
    for order, email, status in [
        (1, "a@x.org", "paid"),
        (2, "", "paid"),
        (3, "b@x.org", "refunded"),
    ]:
        lines.append(f"#{order},{email},{status},2024-03-0{order} 12:00:00 -0400,2,Cup,CUP")
        lines += [f"#{order},{email * repeats_email},,,1,Pot {n},POT-{n}" for n in range(4)]
    ratings = read(file("\n".join(lines)))
    assert get_histories(ratings) == {"a@x.org": ["CUP", "POT-0", "POT-1", "POT-2", "POT-3"]}
    assert {row[3] for row in get_rows(ratings)} == {1709308800}
    assert len(ratings.guests) == 5
    assert has_note(ratings, "5 rows of cancelled orders")


@pytest.mark.parametrize(
    ("name", "numbers"), [("Item #", [1, 2, 3] * 4), ("item_id", range(50, 62))]
)
def test_line_numbers_are_not_items(name, numbers):
    skus = [f"S{n % 5}" for n in range(12)]
    table = {"Email (Billing)": [f"{n // 3}@x.org" for n in range(12)], name: numbers, "SKU": skus}
    assert has_note(read(table), "'SKU' as item")


def test_items_that_every_user_has_in_order_are_not_line_numbers():
    table = {"user": [1] * 3 + [2] * 3, "item": [1, 2, 3] * 2, "title": list("abc") * 2}
    assert has_note(read(table), "'item' as item")


def test_google_analytics_export(file):
    header = "event_date,event_timestamp,event_name,user_id,user_pseudo_id,item_id,item_name\n"
    lines = "20240301,1709308800000123,view_item,,12.1670,A,Cap\n"
    lines += "20240301,1709308801000123,page_view,9,12.1670,(not set),(not set)\n"
    assert get_rows(read(file(header + lines))) == [("12.1670", "A", 1, 1709308800)]


@pytest.mark.parametrize(("code", "top"), [(0, 10), (0, 5), (-1, 10), (99, 5)])
def test_not_rated_code_must_be_confirmed(file, code, top):
    path = file(format_log([code, code, top, top - 1, top - 2] * 6, "user,item,rating\n"))
    with pytest.raises(CuveeError, match=f"40% of the ratings .* --not-rated {code},"):
        read(path)
    assert (len(read(path, not_rated=code)), len(read(path, not_rated="none"))) == (18, 30)


@pytest.mark.parametrize(
    "values", [[0, 1], [-1, 1], range(6), range(0, 101, 5), range(-10, 11), range(80, 101)]
)
@pytest.mark.parametrize("header", ["", "user,item,rating\n"])
def test_ordinary_scales_raise_no_question(file, values, header):
    assert read(file(format_log(list(values) * 12, header))).kind == "ratings"


@pytest.mark.parametrize(
    ("values", "header", "option"),
    [
        ([1, 1, 2, 3, 400] * 5, "", "--kind events"),
        ([1, 1, 1, 2, 4] * 5, "", "--kind events"),
        ([1, 1, 2, 3, 400] * 5, "user,item,rating\n", "--kind events"),
        (list(range(100, 115)) * 2, "", "--rating-col none"),
        (["good", "bad"] * 3, "", "--event-col"),
    ],
)
def test_guessed_ratings_are_checked_against_their_values(file, values, header, option):
    with pytest.raises(CuveeError, match=option):
        read(file(format_log(values, header)))


def test_value_next_to_event_types_is_ambiguous(file):
    with pytest.raises(CuveeError, match="--count-col value"):
        read(file("user,game,behavior,value\n1,Chess,purchase,1\n1,Chess,play,3.5\n"))


def test_event_types_without_a_header(file):
    ratings = read(file("1,7,pv,1700000000\n1,8,cart,1700000001\n"), event_weights="pv=1,cart=3")
    assert get_triples(ratings) == [(1, 7, 1), (1, 8, 3)]


@pytest.mark.parametrize("time_format", ["2024-03-{:02}T10:00:00.5Z", "17{:02}000000"])
def test_times_in_the_second_column_are_not_items(file, time_format):
    path = file(
        "".join(f"{n // 5},{time_format.format(n)},{2 * 10**8 + n}\n" for n in range(1, 26))
    )
    with pytest.raises(CuveeError, match="--user-col 1 --item-col 3"):
        read(path)
    assert read(path, user_col=1, item_col=3).shape == (6, 25)


@pytest.mark.parametrize("separator", " ,\t")
def test_adjacency_lists(file, separator):
    path = file("0 5 6 7 8 9\n1 5\n2\n3 6 7\n4 9 8 7\n".replace(" ", separator))
    with pytest.raises(CuveeError, match="--adjacency"):
        read(path)
    ratings = read(path, adjacency=True)
    assert (len(ratings), get_rows(ratings)[5]) == (11, (1, 5, 1))


def test_recbole_directory(file, tmp_path):
    file("user_id:token\titem_id:token\trating:float\n1\t2\t3\n", "set/set.inter")
    file("item_id:token\tclass:token_seq\n2\tA B\n", "set/set.item")
    assert get_rows(read(tmp_path / "set")) == [(1, 2, 3)]


def test_goodreads_history_skips_unrated_books(file):
    header = "Book Id,Title,ISBN,My Rating,Date Added,Exclusive Shelf\n"
    history = read_history(
        file(header + "1,Emma,,4,2024/01/02,read\n2,Kim,,0,2024/01/02,to-read\n")
    )
    assert get_triples(history) == [("visitor", "Emma", 4)]


def test_year_distinguishes_titles_in_a_history(file):
    history = read_history(file("Name,Year,Letterboxd URI,Rating\nDune,1984,a,2\nUp,,b,4\n"))
    assert get_triples(history) == [("visitor", "Dune (1984)", 2), ("visitor", "Up", 4)]


def test_one_message_has_all_questions_and_a_command_that_works(file, capsys):
    path = file("who;what;plays;date\nann;x;1.250;01/02/2024\n", "my $(export).csv")
    with pytest.raises(CuveeError, match="3 open questions") as error:
        read(path)
    assert re.search(r"'who' \('ann'\).*--decimal.*--date-order", str(error.value), re.DOTALL)
    command = next(line for line in str(error.value).splitlines() if "cuvee inspect" in line)
    assert run(shlex.split(command)[1:]) == 0
    assert "'who' as user, 'what' as item" in capsys.readouterr().out


@pytest.mark.parametrize("seed", range(12))
def test_every_row_is_used_merged_or_left_out(file, monkeypatch, seed):
    monkeypatch.setattr("cuvee.tables.text.BLOCK_BYTES", 600)
    rng, row_count = np.random.default_rng(seed), 80
    choices = {
        "user": ["1", "2", "3", "", "NA"],
        "item": ["7", "8", "9", "10", "", "null"],
        "rating" if seed % 3 == 0 else "quantity": ["1", "2", "3", "", "0", "-1"],
        "order_id": ["a", "b", "c", "d", ""],
        "status": ["paid", "paid", "paid", "cancelled", ""],
        "date": ["2024-01-01", "2024-01-02", ""],
    }
    names = [name for n, name in enumerate(choices) if n < 3 or rng.random() < 0.7]
    rows = zip(*(rng.choice(choices[name], row_count) for name in names), strict=True)
    ratings = read(file("".join(",".join([*row, "x"]) + "\n" for row in [names, *rows])))

    def sum_counts(verb):
        return sum(map(int, re.findall(rf"{verb} (\d+) ", " ".join(ratings.notes))))

    used_count = len(ratings) + len(ratings.guests or ())
    assert used_count + sum_counts("Merged") + sum_counts("Left out") == row_count
    assert ratings.rows.counts.all()
    assert {*ratings.users.external_ids} <= {1, 2, 3}


@pytest.mark.parametrize("negative", ["(2)", "2-", "−2"])
def test_accounting_negatives_are_returns(file, negative):
    assert get_rows(read(file(f"user,item,quantity\n1,1,5\n1,1,{negative}\n"))) == [(1, 1, 3)]


def test_returns_after_a_given_time_stay_negative_events():
    days = ["2020-01-02", "2020-01-03", "2020-01-04"]
    table = {"user": [1] * 3, "item": [1] * 3, "quantity": [5, -2, -1], "date": days}
    ratings = read(table, keep_returns_after=2 * DAY)
    assert (ratings.event_log.value.tolist(), ratings.latest_return_time) == ([3, -1], 3 * DAY)
    assert read(table).event_log.value.tolist() == [2]
