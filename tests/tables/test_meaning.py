"""Ratings or events, duplicates, and attributes."""

import numpy as np
import pytest

from cuvee.data.splits import random_rows
from cuvee.errors import CuveeError
from cuvee.tables import read
from tests.tables.helpers import get_rows, has_note


def get_feature_matrix(attributes):
    return attributes.features.to_scipy(attributes.weight).toarray()


def test_latest_duplicate_rating_is_kept(file):
    ratings = read(file("user,item,rating,date\na,x,5,2024-03-01\na,x,1,2024-01-01\n"))
    assert ratings.value.tolist() == [5]
    assert has_note(ratings, "1 duplicate row")


@pytest.mark.parametrize(
    ("text", "total"),
    [
        ("user,item\na,x\na,x\n", 2),
        ("user,item,rating\na,x,1\na,x,1\n", 2),
        ("user,item,price\na,x,9.5\na,x,9.5\n", 2),
        ("a,x,1600000000\na,x,1600000001\n", 2),
        ("user,item,plays\na,x,3\na,x,4\n", 7),
    ],
)
def test_events_are_recognised_and_add_up(file, text, total):
    ratings = read(file(text))
    assert (ratings.kind, ratings.value.tolist()) == ("events", [total])
    assert has_note(ratings, "as events")


def test_kind_option_overrides_inference(file):
    assert read(file("user,item,weight\na,x,-3\n"), kind="ratings").value.tolist() == [-3]
    assert read(file("user,item,rating\na,x,3\n"), kind="events").kind == "events"
    with pytest.raises(CuveeError, match="--rating-col"):
        read(file("user,item\na,x\n"), kind="ratings")


def test_invoice_lines_with_a_partial_return(file):
    log = "InvoiceNo,StockCode,Quantity,CustomerID\n1,85A,6,17\nC2,85A,-4,17\n3,85A,2,\n"
    ratings = read(file(log))
    assert get_rows(ratings) == [(17, "85A", 2)]
    assert has_note(ratings, "1 row with no user") and has_note(ratings, "1 row of returns")


def test_event_weights(file):
    path = file("user,item,event\na,x,View\na,x,buy\na,y,remove\n")
    assert get_rows(read(path, event_weights="view=1,buy=5,remove=0")) == [("a", "x", 6)]
    with pytest.raises(CuveeError, match=r"line 4.*'remove' has no weight"):
        read(path, event_weights={"view": 1, "buy": 5})
    with pytest.raises(CuveeError, match="--event-weights must"):
        read(path, event_weights="view")


def test_item_attributes(file):
    ratings = read(
        [(2, 2, 3), (1, 1, 4), (1, 5, 4)],
        items=file('movieId,title,genres\n2,"B, The (1995)",Drama|War\n1,A,Drama\n0,C (2001),\n'),
    )
    actual = ratings.item_attributes
    assert ratings.items.external_ids.to_list() == [1, 2, 5, 0]
    assert ratings.rows.column_counts.tolist() == [1, 1, 1, 0]
    assert actual.titles.to_list() == ["A", "B, The (1995)", None, "C (2001)"]
    np.testing.assert_equal(actual.year, [np.nan, 1995, np.nan, 2001])
    assert actual.source.tolist() == [0, 0, 1, 1]
    half = 0.5**0.5
    expected = [[0, 0, 1, 0], [1, 0, half, half], [0, 0, 0, 0], [0, 1, 0, 0]]
    np.testing.assert_allclose(get_feature_matrix(actual), expected, rtol=1e-6)
    assert actual.select_rows(np.array([3, -1], np.int32)).titles.to_list() == ["C (2001)", None]


def test_numbers_are_binned_and_unique_text_is_no_feature():
    ids = list(range(100))
    users = {
        "user": ids,
        "age": ids,
        "bio": [f"I am number {n}" for n in ids],
        "likes": [["a", "b"][: n % 3] for n in ids],
    }
    ratings = read([(n, 1, 3) for n in ids], users=users)
    assert has_note(ratings, "not 'bio'")
    actual = ratings.user_attributes
    ages = get_feature_matrix(actual)[:, actual.source == 0]
    assert ages.sum(axis=0).tolist() == [10] * 10
    assert (np.diff(ages.argmax(axis=1)) >= 0).all()
    assert get_feature_matrix(actual)[2, actual.source == 1] == pytest.approx([0.5**0.5] * 2)


def test_attributes_without_known_ids_are_rejected():
    with pytest.raises(CuveeError, match="holds any of the items"):
        read([(1, 1, 3)], items={"item": ["x"], "genre": ["war"]})
    ratings = read([(1, 1, 3)], items={"item": [2], "genre": ["war"]}, allow_empty=True)
    assert ratings.items.external_ids.to_list() == [1, 2]


def test_without_removes_exactly_the_given_pairs():
    rng = np.random.default_rng(0)
    rated, listed = ({tuple(p) for p in rng.integers(0, n, (200, 2)).tolist()} for n in (20, 22))
    ratings = read([(*pair, 3) for pair in rated], without=list(listed), hidden=list(listed))
    assert {row[:2] for row in get_rows(ratings)} == rated - listed
    assert len(ratings.hidden) == sum(max(pair) < 20 for pair in listed)
    assert read(ratings) is ratings


def test_only_columns_constant_per_item_become_attributes():
    rng = np.random.default_rng(0)
    item = np.repeat(np.arange(20), 8)
    log = {
        "customer": rng.integers(0, 9, 160),
        "item": item,
        "quantity": rng.integers(1, 9, 160),
        "country": rng.choice(["UK", "France"], 160, p=[0.8, 0.2]),
        "description": [f"Mug {n}" for n in item[:-2]] + ["damaged", None],
        "colour": np.where(item % 2, "red", "blue"),
    }
    assert has_note(read(log), "To show 'description' as titles, give --items")
    ratings = read(log, items=log)
    assert not has_note(ratings, "To show")
    assert has_note(ratings, "'customer', 'quantity', 'country', which differ")
    assert ratings.item_attributes.titles.to_list() == [f"Mug {n}" for n in range(20)]
    assert get_feature_matrix(ratings.item_attributes).tolist() == [[1, 0], [0, 1]] * 10


def read_item_features(**columns):
    """Return the features of the items 1, 2 and 3."""
    ratings = read([(1, n, 3) for n in (1, 2, 3)], items={"item": [1, 2, 3], **columns})
    return get_feature_matrix(ratings.item_attributes)


def test_last_duplicate_attribute_row_is_kept():
    actual = read_item_features(item=[1, 2, 3, 3], colour=["red", "blue", "red", "blue"])
    np.testing.assert_equal(actual, read_item_features(colour=["red", "blue", "blue"]))


def test_a_row_for_each_genre_makes_a_list():
    actual = read_item_features(item=[1, 2, 1, 3], genre=["War", "War", "Drama", None])
    np.testing.assert_equal(actual, read_item_features(genre=["Drama|War", "War", None]))


@pytest.mark.parametrize(
    ("text_value", "clean"),
    [
        (["1,200.25", "9.5", "n/a"], [1200.25, 9.5, None]),
        (["1.200,25", "9,5", "1 100"], [1200.25, 9.5, 1100.0]),
        (["TRUE", "false", "true"], [1, 0, 1]),
        (["Café", "CAFE\u0301 ", "Bar"], ["café", "café", "bar"]),
    ],
)
def test_attribute_value_formats(text_value, clean):
    assert read_item_features(attribute=clean).shape[1] == len(set(clean) - {None})
    np.testing.assert_equal(
        read_item_features(attribute=text_value), read_item_features(attribute=clean)
    )


def test_attributes_in_the_layout_of_movielens(file):
    movies = "1|A (1995)|01-Jan-1995|0|1|1\n2|B (1977)|01-Jan-1977|1|0|0\n"
    actual = read([(1, 1, 3)], items=file(movies, "u.item")).item_attributes
    assert (actual.titles.to_list(), actual.year.tolist()) == (
        ["A (1995)", "B (1977)"],
        [1995, 1977],
    )
    assert (get_feature_matrix(actual)[:, actual.source == 1] > 0).tolist() == [
        [0, 1, 1],
        [1, 0, 0],
    ]


def test_duplicate_pair_does_not_leak_across_a_split():
    ratings = read([(n % 20, n % 10, n) for n in range(60)])
    is_held_out = random_rows(ratings, 0.5)
    sides = [
        {row[:2] for row in get_rows(ratings.take(side))} for side in (is_held_out, ~is_held_out)
    ]
    assert [len(side) for side in sides] == [10, 10] and not sides[0] & sides[1]
