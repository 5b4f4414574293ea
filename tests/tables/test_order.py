"""Order, sessions, event types and guests."""

import numpy as np
import pytest

from cuvee.data.ratings import DAY
from cuvee.errors import CuveeError
from cuvee.tables import read, read_history, read_pairs
from tests.tables.helpers import get_histories, get_rows, has_note


def test_row_order_breaks_ties_between_equal_times(file):
    text = "user,item,date\n1,z,2024-01-02\n1,b,2024-01-01\n1,y,2024-01-02\n1,b,2024-01-02\n"
    assert get_histories(read(file(text))) == {1: ["b", "z", "y", "b"]}
    assert get_histories(read_history(file(text.replace("user", "user_id")))) == {
        1: ["b", "z", "y", "b"]
    }


@pytest.mark.parametrize(("name", "options"), [("position", {}), ("step", {"order_col": "step"})])
@pytest.mark.parametrize("positions", [(7, 2, 7), (0.75, 0.5, 0.75), (10**15, -(10**15), 10**15)])
def test_equal_positions_are_one_basket(name, options, positions):
    ratings = read({"user": [1, 1, 1], "item": ["c", "b", "a"], name: positions}, **options)
    assert get_histories(ratings) == {1: ["b", "c", "a"]}
    assert ratings.time is None
    assert ratings.event_log.step_index.tolist() == [0, 1, 1]


def test_history_without_users_keeps_its_order(file):
    history = read_history(file("item,position\nx,3\ny,1\nx,2\n"))
    assert get_histories(history) == {"visitor": ["y", "x", "x"]}


def test_position_can_be_disabled_and_must_be_numeric():
    table = {"user": [1, 1], "item": [1, 2], "position": [2, 1]}
    assert not read(table, order_col="none", kind="events").has_order
    assert not read(table | {"position": ["sidebar", "top"]}).has_order
    with pytest.raises(CuveeError, match="'sidebar' is not a number"):
        read(table | {"position": ["sidebar", "top"]}, order_col="position")


@pytest.mark.parametrize("values", [(30, 1, 2), (2024, 1999, 2005), (202501, 202401, 202412)])
def test_ranks_years_and_months_are_an_order_and_not_seconds(file, values):
    text = "user,item,time\n" + "".join(map("1,{},{}\n".format, "cab", values, strict=True))
    ratings = read(file(text))
    assert (ratings.time, get_histories(ratings)) == (None, {1: ["a", "b", "c"]})
    assert ratings.read_options == {"order_col": "time", "time_col": "none"}
    assert read_pairs(file(text)).time is None


def test_day_numbers_are_days(file):
    time = read(file("user,item,day\n1,a,1\n1,b,200\n")).time
    assert time[1] - time[0] == 199 * DAY


def test_unix_time_zero_is_missing():
    ratings = read({"user": [1, 1], "item": [1, 2], "timestamp": [0, 1_600_000_000]})
    assert [row[3] for row in get_rows(ratings)] == [1_599_999_999, 1_600_000_000]


@pytest.mark.parametrize(
    ("name", "options"), [("Session ID", {}), ("InvoiceNo", {}), ("trip", {"session_col": "trip"})]
)
def test_rows_with_a_session_and_no_user_are_guest_sessions(file, small_blocks, name, options):
    text = f"{name},customer,item\n" + "s1,ann,x\ns2,,y\ns2,,z\ns3,ann,y\ns4,,x\n,,x\n"
    ratings = read(file(text), **options)
    assert get_histories(ratings) == {"ann": ["x", "y"]}
    assert ratings.event_log.session_index.tolist() == [0, 1]
    assert get_histories(ratings.guests) == {0: ["y", "z"], 1: ["x"]}
    assert has_note(ratings, "3 rows with no user as 2 guest sessions")
    assert has_note(ratings, "Left out 1 row with no user")


def test_guests_share_the_extended_catalogue():
    table = {"order_id": [1, 2], "user": [1, None], "item": ["x", "y"]}
    ratings = read(table, items={"item": ["x", "new"], "title": ["X", "New"]})
    assert ratings.guests.items is ratings.items
    assert ratings.guests.rows.column_count == 3


def test_session_keys_do_not_depend_on_the_file():
    def read_keys(sessions):
        table = {"user": [1] * len(sessions), "item": range(len(sessions)), "order_id": sessions}
        return read(table).event_log.session.tolist()

    assert read_keys([17])[0] == read_keys(["17", "C9"])[0] != read_keys([18])[0]
    assert read_keys(["C9"])[0] == read_keys(["17", "C9"])[1]


def test_session_is_the_user_only_without_a_user_column(file):
    assert get_rows(read(file("session_id,item\n5,x\n"))) == [(5, "x", 1)]
    with pytest.raises(CuveeError, match="--user-col order_id"):
        read(file("order_id,customer,item\n5,,x\n"))


def test_event_types_and_negative_weights_are_kept():
    table = {"user": [1] * 3, "item": list("xxy"), "event": ["View", "buy", "dislike"]}
    weights = {"view": 1, "buy": 5, "dislike": -3}
    ratings = read(table | {"position": [1, 2, 3]}, event_weights=weights)
    log = ratings.event_log
    assert np.take(log.event_type_names, log.event_type).tolist() == ["view", "buy", "dislike"]
    assert get_rows(ratings) == [(1, "x", 6), (1, "y", -3)]


def test_given_and_inferred_options_are_recorded(file):
    text = "who;item;plays;date\nNA;x;1,5;13/01/2024\n7;x;1.250;01/02/2024\n"
    ratings = read(file(text), user_col=1, not_rated=99)
    assert ratings.read_options == {
        "user_col": "who",
        "not_rated": "99",
        "decimal": "comma",
        "date_order": "dmy",
        "guest_ids": "NA",
    }
    assert read(ratings).read_options == ratings.read_options
