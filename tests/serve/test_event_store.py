"""The event store, on a SQLite file and on a real PostgreSQL server."""

import shutil
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from cuvee.event_store import Event, EventStore, EventStoreError, read_changes
from cuvee.event_store import store as store_module
from tests.postgres import PASSWORD


def make_event(user, item, event_id=None):
    return Event(user, item, 1_700_000_000, 1.0, None, event_id)


def get_pairs(changes):
    return changes.events.select("user", "item").rows()


@pytest.fixture
def store(store_location):
    with EventStore(store_location, create=True) as store:
        yield store


def test_events_are_read_back_in_order_after_the_cursor(store, store_location, monkeypatch):
    monkeypatch.setattr(store_module, "_PAGE_ROW_COUNT", 2)
    hostile = "é'); DROP TABLE cuvee_events; -- %s ?"
    store.append_events([[Event(hostile, "9", 5, 2.5, "cart"), make_event("b", "8")]])
    first = read_changes(store_location, {})
    assert first.events.row(0) == (hostile, "9", 5, 2.5, "cart")
    assert get_pairs(first) == [(hostile, "9"), ("b", "8")]

    store.append_events([[make_event("c", item)] for item in "321"])
    second = read_changes(store_location, {first.store_id: first.cursor})
    assert get_pairs(second) == [("c", "3"), ("c", "2"), ("c", "1")]
    third = read_changes(store_location, {first.store_id: second.cursor})
    assert (get_pairs(third), third.cursor) == ([], second.cursor)
    assert len(read_changes(store_location, {"another store": second.cursor}).events) == 5


def test_a_retry_counts_once_and_events_without_ids_always_count(store, store_location):
    order = [make_event("a", "1", "order-1"), make_event("a", "2", "order-1")]
    clicks = [make_event("a", "3"), make_event("a", "3")]
    assert store.append_events([order, order + clicks, []]) == [2, 2, 0]
    assert store.append_events([[*order, make_event("b", "1", "order-1")]]) == [1]
    assert read_changes(store_location, {}).events["item"].to_list() == list("12331")


def test_erasure_deletes_earlier_events_only(store, store_location):
    store.append_events([[make_event("a", "1"), make_event("b", "2")]])
    store.erase_user("a")
    store.append_events([[make_event("a", "3")]])
    changes = read_changes(store_location, {})
    assert get_pairs(changes) == [("b", "2"), ("a", "3")]
    assert changes.erasures["user"].to_list() == ["a"]
    assert read_changes(store_location, {changes.store_id: changes.cursor}).erasures.is_empty()


def test_item_attributes_merge_and_rules_are_replaced(store, store_location):
    store.update_items({"1": {"stock": 3, "price": 9.5, "colour": "red"}, "2": {"stock": 1}})
    sequence = store.read_head().item_sequence
    store.update_items({"1": {"stock": 0, "colour": None}})
    assert store.read_items(sequence) == {"1": {"stock": 0, "price": 9.5}}
    assert read_changes(store_location, {}).items.to_dicts() == [
        {"item": "1", "stock": 0, "price": 9.5},
        {"item": "2", "stock": 1, "price": None},
    ]
    for rules in ({"never": ["1"]}, None):
        store.set_rules(rules)
        assert store.read_rules() == rules


def test_a_reader_that_follows_concurrent_writers_sees_each_event_once(store, store_location):
    def write_events(user):
        with EventStore(store_location, create=True) as writer:
            for item in range(25):
                writer.append_events([[make_event(user, str(item))]])

    seen, cursor, is_finished = [], 0, False
    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(write_events, user) for user in "abc"]
        while not is_finished:
            is_finished = all(future.done() for future in futures)
            until = store.read_head().last_sequence
            seen += [row[1:3] for page in store.read_events(cursor, until) for row in page]
            cursor = until
    assert sorted(seen) == sorted((user, str(item)) for user in "abc" for item in range(25))


def test_events_after_restoring_a_backup_are_beyond_a_model_s_cursor(tmp_path):
    path, backup = tmp_path / "events.db", tmp_path / "backup.db"
    EventStore(path, create=True).close()
    shutil.copy(path, backup)
    with EventStore(path) as store:
        store.append_events([[make_event("a", "1")] * 3])
    applied = read_changes(path, {})
    with EventStore(backup) as store:
        store.append_events([[make_event("b", "2")]])
    assert get_pairs(read_changes(backup, {applied.store_id: applied.cursor})) == [("b", "2")]


def test_sqlite_files_are_private_and_keep_no_erased_event(tmp_path):
    with EventStore(tmp_path / "events.db", create=True) as store:
        store.append_events([[make_event("a", "secret-item"), make_event("b", "other-item")]])
        store.erase_user("a")
        content = b"".join(path.read_bytes() for path in tmp_path.iterdir())
        assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o600}
    assert b"other-item" in content
    assert b"secret-item" not in content


def test_a_write_to_a_deleted_sqlite_file_is_not_acknowledged(tmp_path):
    with EventStore(tmp_path / "events.db", create=True) as store:
        for path in tmp_path.iterdir():
            path.unlink()
        for _ in range(2):
            with pytest.raises(EventStoreError, match="No such file"):
                store.append_events([[make_event("a", "1")]])


def test_reading_never_creates_a_store(tmp_path):
    with pytest.raises(EventStoreError, match="No such file"):
        read_changes(tmp_path / "typo.db", {})
    assert not list(tmp_path.iterdir())


def test_a_newer_schema_is_rejected(tmp_path):
    EventStore(path := tmp_path / "events.db", create=True).close()
    with closing(sqlite3.connect(path, autocommit=True)) as connection:
        connection.execute("UPDATE cuvee_store SET schema_version = 2")
    with pytest.raises(EventStoreError, match="upgrade Cuvee"):
        EventStore(path, create=True)


def test_errors_hide_the_password(postgres_url):
    with pytest.raises(EventStoreError, match="does not exist") as raised:
        EventStore(postgres_url + "_missing")
    assert PASSWORD not in str(raised.value)


def test_sqlite_write_waits_for_the_lock_until_the_timeout(tmp_path, monkeypatch):
    path = tmp_path / "events.db"
    with (
        EventStore(path, create=True) as store,
        closing(sqlite3.connect(path, autocommit=True, check_same_thread=False)) as other,
    ):
        other.execute("BEGIN IMMEDIATE")
        threading.Timer(0.05, other.execute, ["COMMIT"]).start()
        store.set_rules({"filters": []})
        other.execute("BEGIN IMMEDIATE")
        monkeypatch.setattr("cuvee.event_store.databases._TIMEOUT_SECONDS", 0.02)
        with pytest.raises(EventStoreError, match="locked"):
            store.set_rules(None)
        assert store.read_rules() == {"filters": []}
