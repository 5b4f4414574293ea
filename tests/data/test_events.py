"""The ordered event log, and the matrix that is derived from it."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cuvee.data.assemble import assemble_events
from cuvee.data.events import EventLog, Events
from cuvee.data.guests import append_guests
from cuvee.data.ids import IdMap
from cuvee.recommender.fold_in import append_events

USER_COUNT, ITEM_COUNT = 4, 5
EVENT_ROWS = st.lists(
    st.tuples(st.integers(0, 3), st.integers(0, 4), st.integers(1, 5), st.integers(-3, 3)),
    max_size=30,
)


def make_events(rows, column="time"):
    user, item, value, key = np.array(rows, np.int32).reshape(-1, 4).T.copy()
    return Events(user, item, value.astype(np.float32), **{column: key})


def assemble(events, kind="events"):
    return assemble_events(IdMap.from_count(USER_COUNT), IdMap.from_count(ITEM_COUNT), events, kind)


def list_events(data, column="time"):
    log = data.event_log
    return list(zip(log.user, log.item, log.value, getattr(log, column), strict=True))


def list_rows(data):
    return list(zip(data.user, data.item, data.value, data.time, strict=True))


@pytest.mark.parametrize("column", ["time", "position"])
@given(rows=EVENT_ROWS)
def test_log_is_sorted_by_key_and_then_by_row(column, rows):
    data = assemble(make_events(rows, column))
    assert list_events(data, column) == sorted(rows, key=lambda row: (row[0], row[3]))


@pytest.mark.parametrize("keys", ["time", "time position", "position", "session position"])
@pytest.mark.parametrize("key_limit", [3, 2**31])
def test_parallel_sort_equals_lexsort(monkeypatch, keys, key_limit):
    random = np.random.default_rng(0)
    user, item = random.integers(0, 9, (2, 500), np.int32)
    columns = {name: random.integers(-key_limit, key_limit, 500, np.int32) for name in keys.split()}
    columns["event_type"] = random.integers(0, 255, 500, np.uint8)
    events = Events(user, item, random.random(500, np.float32), **columns)
    expected = events.take(events.compute_order())
    monkeypatch.setattr("cuvee.data.events._MIN_PARALLEL_SORT_SIZE", 0)
    monkeypatch.setattr("cuvee.data.sorting._BUCKET_ROWS", 100)
    actual = EventLog.from_events(events, 9).to_events()
    for name in ("user", "item", "value", *columns):
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name), strict=True)


@given(EVENT_ROWS)
def test_log_of_ratings_holds_the_latest_of_each_pair(rows):
    latest = {row[:2]: row for row in sorted(rows, key=lambda row: row[3])}
    data = assemble(make_events(rows), "ratings")
    assert sorted(list_events(data)) == list_rows(data) == sorted(latest.values())


@given(EVENT_ROWS, st.randoms())
def test_subsets_equal_the_assembled_subsets(rows, random):
    data = assemble(make_events(rows))
    events = data.to_events()
    keep = np.array([random.random() < 0.5 for _ in rows], bool)
    for subset, mask in (
        (data.take_events(keep), keep),
        (data.take(data.item > 1), events.item > 1),
    ):
        expected = assemble(events.take(mask))
        assert list_events(subset) == list_events(expected)
        assert list_rows(subset) == list_rows(expected)


@pytest.mark.parametrize(
    ("column", "keys", "steps", "sessions"),
    [
        ("time", [0, 0, 1800, 3601], [0, 1, 2, 3], [0, 0, 0, 1]),
        ("position", [1, 1, 2, 5], [0, 0, 1, 2], [0, 0, 1, 2]),
        ("position", [1, 2, 3, 5], [0, 1, 2, 3], [0, 0, 0, 0]),
        ("session", [9, 4, 9, 4], [0, 1, 2, 3], [0, 0, 1, 1]),
    ],
)
def test_steps_and_sessions(column, keys, steps, sessions):
    rows = [(0, item, 1, key) for item, key in enumerate(keys)] + [(2, 0, 1, keys[-1])]
    log = assemble(make_events(rows, column)).event_log
    assert log.step_index.tolist() == [*steps, steps[-1] + 1]
    assert log.session_index.tolist() == [*sessions, sessions[-1] + 1]
    assert log.later_step_counts.tolist() == [steps[-1] - step for step in steps] + [0]


def test_concatenation_unites_event_types():
    events = make_events([(0, 0, 1, 0), (0, 1, 1, 1)])
    first, second = (
        replace(events, event_type=np.array([1, 0], np.uint8), event_type_names=names)
        for names in (("view", "buy"), ("cart", "view"))
    )
    joined = Events.concatenate([first, events, second])
    names = [joined.event_type_names[index] for index in joined.event_type]
    assert names == ["buy", "view", "", "", "view", "cart"]


def test_guests_become_users_after_the_others():
    guests = assemble(make_events([(1, 4, 1, 7)]))
    data = replace(assemble(make_events([(3, 2, 1, 5)])), guests=guests)
    assert list_events(append_guests(data)) == [(3, 2, 1, 5), (USER_COUNT + 1, 4, 1, 7)]


@pytest.mark.parametrize("column", ["time", "position", "session"])
def test_appended_events_follow_the_stored_history(column):
    data = assemble(make_events([(2, 3, 1, 5), (2, 1, 1, 8), (1, 2, 1, 9)], column))
    new = replace(make_events([(1, 4, 1, 0), (1, 0, 1, 0), (0, 2, 1, 0)]), time=None)
    log = append_events(data, np.array([-1, 2], np.int32), new).event_log
    assert list(zip(log.user, log.item, strict=True)) == [(0, 2), (1, 3), (1, 1), (1, 4), (1, 0)]
    assert not log.has_baskets
