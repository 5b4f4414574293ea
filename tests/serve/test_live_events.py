"""Events, erasures, stock and rules, between two applications that share an event store."""

import sqlite3
import threading
from contextlib import closing

import pytest

import cuvee
from cuvee.errors import CuveeError
from cuvee.event_store import EventStore, read_changes
from cuvee.serve import Watcher, synchronizer
from tests.postgres import PASSWORD
from tests.serve.servers import (
    get_items,
    get_json,
    open_app,
    post_events,
    recommend,
    wait_for_health,
    wait_until,
)
from tests.shop import DAYS, NOVELTY, SHELF


@pytest.fixture
def clients(shop_path, store_location):
    """A writing and a reading worker."""
    with (
        open_app(shop_path, event_store=store_location) as writer,
        open_app(shop_path, event_store=store_location) as reader,
    ):
        yield writer, reader


def get_aisles(items):
    return {item // SHELF for item in items}


def test_the_next_request_on_another_worker_reflects_an_event(clients):
    writer, reader = clients
    listed = []
    for _ in range(5):
        listed.append(first := get_items(reader.get("/recommend?user=7"))[0])
        get_json(writer.post("/events", json={"user": "7.0", "item": first}))
    assert len(set(listed)) == 5

    assert reader.get("/recommend?user=session-1").json()["popular"]
    post_events(writer, *({"user": "session-1", "item": item} for item in (61, 62, 63)))
    assert get_aisles(recommend(reader, user="session-1", k=5, exclude=[NOVELTY])) == {3}
    assert set(get_items(reader.get("/explain?user=session-1&item=64"))) == {61, 62, 63}


def test_events_count_once_through_a_model_replacement(clients, shop_path, store_location):
    writer, reader = clients
    events = [{"user": "new", "item": 61, "event_id": number} for number in range(3)]
    assert post_events(writer, *events)["accepted"] == 3
    old = cuvee.load(shop_path)
    updated = old.update(event_store=store_location)
    retry = post_events(reader, *events, {"user": "new", "item": 61, "type": "Purchase"})
    assert (retry["accepted"], retry["duplicates"]) == (1, 3)

    # The last model is a rollback.
    replacements = [(updated, 1), (updated.update(event_store=store_location), 0), (old, 4)]
    for version, (model, live_event_count) in enumerate(replacements, 2):
        model.save(shop_path)
        assert wait_for_health(reader, version=version)["live_events"] == live_event_count
        [cause] = get_json(reader.get("/explain?user=new&item=62"))["items"]
        assert (cause["item"], cause["value"]) == (61, 5)


def test_a_refresh_serves_what_an_update_gives(shop_path, store_location):
    content, row_count = shop_path.read_bytes(), len(cuvee.load(shop_path).ratings)
    with open_app(shop_path, event_store=store_location, refresh_interval=0.01) as client:
        client.delete("/users/7")
        client.post("/items", json={"items": [{"item": 500, "title": "Debut"}]})
        now = 1_600_000_000 + 86_400 * DAYS
        post_events(client, *({"user": user, "item": 500, "time": now} for user in range(10, 200)))
        wait_until(lambda: get_json(client.get("/health"))["ratings"] > row_count + 100)
        updated = cuvee.load(shop_path).update(event_store=store_location)
        for user in (7, 8, 10, "unknown"):
            assert recommend(client, user=user) == updated.recommend(user)["item"].to_list()
        assert {"item": 500, "title": "Debut"}.items() <= (
            get_json(client.get("/recommend?user=7"))["items"][0].items()
        )
        assert get_json(client.get("/health"))["live_events"] == 0
    assert shop_path.read_bytes() == content


def test_a_refresh_needs_changes_and_survives_a_failure(shop_path, tmp_path):
    watcher, content = Watcher(shop_path), shop_path.read_bytes()
    with EventStore(location := tmp_path / "events.db", create=True) as store:
        watcher.refresh_model(location)
        store.erase_user("7")
    shop_path.write_bytes(content[:100])
    watcher.refresh_model(location)
    assert (watcher.current.version, "damaged" in watcher.current.problem) == (1, True)
    shop_path.write_bytes(content)
    for _ in range(2):
        watcher.refresh_model(location)
        current = watcher.current
        assert (current.version, current.problem, len(current.value.ratings.users)) == (
            2,
            None,
            399,
        )


def test_erasure_is_immediate_and_reaches_the_next_model(clients, shop_path, store_location):
    writer, reader = clients
    neighbour = get_json(reader.get("/similar?user=7"))["users"][0]["user"]
    post_events(writer, {"user": neighbour, "item": 61})
    assert not reader.get(f"/recommend?user={neighbour}").json()["popular"]
    assert writer.delete(f"/users/{neighbour}").status_code == 204

    assert (
        reader.get(f"/recommend?user={neighbour}").json() == reader.get("/recommend?user=x").json()
    )
    for url in (f"/explain?user={neighbour}&item=62", f"/similar?user={neighbour}"):
        assert "does not know the user" in reader.get(url).json()["detail"]
    similar_users = get_json(reader.get("/similar?user=7"))["users"]
    assert [entry["rank"] for entry in similar_users] == list(range(1, 11))
    assert neighbour not in [entry["user"] for entry in similar_users]

    post_events(writer, {"user": neighbour, "item": 101})
    assert get_items(reader.get(f"/explain?user={neighbour}&item=102")) == [101]
    data = cuvee.load(shop_path).update(event_store=store_location).ratings
    items = data.item[data.user == data.users.encode([neighbour])[0]]
    assert data.items.decode(items).to_list() == [101]


def test_stock_attributes_and_rules_apply_at_once(clients):
    writer, reader = clients
    first, second, *_ = before = get_items(reader.get("/recommend?user=7"))
    related = get_items(reader.get("/similar?item=21"))[0]
    changes = [{"item": item, "stock": 0} for item in (first, related, "new-sku")]
    changes.append({"item": second, "title": "Renamed", "price": 1000, "stock": 5})
    assert get_json(writer.post("/items", json={"items": changes}))["unknown"] == ["new-sku"]
    entries = get_json(reader.get("/recommend?user=7"))["items"]
    assert len(entries) == 10
    assert first not in [entry["item"] for entry in entries]
    assert related not in get_items(reader.get("/similar?item=21"))

    rules = {"filters": [{"attribute": "price", "min": 999}]}
    assert writer.put("/rules", json=rules).status_code == 204
    assert get_json(reader.get("/rules"))["effective"] == rules
    [entry] = get_json(reader.get("/recommend?user=7"))["items"]
    assert (entry["item"], entry["title"]) == (second, "Renamed")
    changes = [{"item": item, "stock": None, "price": None} for item in (first, second, related)]
    get_json(writer.post("/items", json={"items": changes}))
    assert get_items(reader.get("/recommend?user=7")) == []
    writer.put("/rules", json={})
    assert get_items(reader.get("/recommend?user=7")) == before


@pytest.mark.parametrize(
    ("name", "out", "back"), [("in_stock", False, True), ("inventory", 0, 3), ("sold_out", 1, 0)]
)
def test_the_stock_may_have_the_name_of_a_table_column(shop_client, name, out, back):
    for value, status, expected in [(out, 200, [2]), ("no", 422, [2]), (back, 200, [1, 2])]:
        response = shop_client.post("/items", json={"items": [{"item": 1, name: value}]})
        assert response.status_code == status
        assert sorted(recommend(shop_client, user="new", only=[1, 2])) == expected


def test_a_request_adds_rules_and_cannot_lift_the_server_s(shop_path, tmp_path):
    (rules_path := tmp_path / "rules.toml").write_text("never = [21]")
    with open_app(shop_path, rules=rules_path) as client:
        assert recommend(client, history=[20], only=[21, 22]) == [22]
        rules = {
            "caps": [{"attribute": "category", "max_items": 1}],
            "pins": [{"item": 5, "position": 2}],
        }
        items = recommend(client, user=1, rules=rules, k=5)
        assert (items[1], len(get_aisles(items))) == (5, 5)
        pin = {"user": 1, "rules": {"pins": [{"item": 21, "position": 1}]}}
        assert "contradictory" in client.post("/recommend", json=pin).json()["detail"]

        for text, cause in [
            ("[", "cannot load"),
            ('caps = [{attribute="size", max_items=1}]', "size"),
        ]:
            rules_path.write_text(text)
            wait_until(lambda cause=cause: cause in str(client.get("/health").json()["problem"]))
            assert recommend(client, history=[20], only=[21, 22]) == [22]
        with pytest.raises(CuveeError, match="size"):
            open_app(shop_path, rules=rules_path)
        rules_path.write_text("never = [22]")
        wait_until(lambda: recommend(client, history=[20], only=[21, 22]) == [21])


def test_stored_rules_are_never_silently_dropped(shop_client, shop_path, rating_model, tmp_path):
    invalid = {"filters": [{"attribute": "colour", "any_of": ["red"]}]}
    assert "colour" in shop_client.put("/rules", json=invalid).json()["detail"]
    shop_client.put("/rules", json={"filters": [{"attribute": "price", "max": 3}]})
    response = shop_client.post("/items", json={"items": [{"item": 1, "price": "low"}]})
    assert "numeric" in response.json()["detail"]

    rating_model.save(shop_path)  # It has no prices.
    assert wait_for_health(shop_client, status="stale")["version"] == 1
    with open_app(shop_path, event_store=tmp_path / "events.db") as restarted:
        assert restarted.get("/recommend?user=1").status_code == 503
        assert restarted.get("/ready").status_code == 503
        restarted.put("/rules", json={})
        assert len(recommend(restarted, user=1)) == 10
    wait_for_health(shop_client, status="ok", version=2)


@pytest.mark.parametrize(
    ("event", "cause"),
    [
        ({"type": "clik"}, "has no weight"),
        ({"value": 1e300}, "value"),
        ({"value": 0}, "value"),
        ({"time": "2080-01-01T00:00:00Z"}, "events.1.time"),
        ({"user": " "}, "blank"),
        ({"user": "a\0"}, "events.1.user"),
        ({"session": 1}, "events.1.session"),
    ],
    ids=str,
)
def test_an_invalid_event_rejects_its_whole_batch(shop_client, tmp_path, event, cause):
    valid = {"user": 1, "item": 1}
    response = shop_client.post("/events", json={"events": [valid, valid | event]})
    assert response.status_code == 422
    assert cause in response.json()["detail"]
    assert read_changes(tmp_path / "events.db", {}).events.is_empty()


def test_unknown_items_are_stored_and_reported(shop_client, tmp_path):
    events = {"user": 1, "item": "new-sku"}, {"user": 1, "item": 2, "type": "impression"}
    expected = {"accepted": 1, "duplicates": 0, "ignored": 1, "unknown": ["new-sku"]}
    assert post_events(shop_client, *events) == expected
    assert read_changes(tmp_path / "events.db", {}).events["item"].to_list() == ["new-sku"]


def test_live_ratings_change_predictions_and_a_click_keeps_a_rating(
    rating_path, rating_model, tmp_path
):
    def predict(user):
        body = {"pairs": [{"user": user, "item": 50}, {"user": "other", "item": 50}]}
        return get_json(client.post("/predict", json=body))["predictions"]

    data = rating_model.ratings
    row = int(data.value.argmin())
    user, item = int(data.user[row]), int(data.item[row])
    with open_app(rating_path, event_store=tmp_path / "events.db") as client:
        post_events(
            client, {"user": user, "item": item}, {"user": "a", "item": "Alien", "value": 2}
        )
        post_events(client, {"user": "a", "item": 1}, {"user": "a", "item": 2})
        values = read_changes(tmp_path / "events.db", {}).events["value"].to_list()
        assert values == [1, 2, 2, rating_model.relevance_threshold]

        post_events(client, *({"user": "critic", "item": item, "value": 1} for item in range(20)))
        critic, unknown = predict("critic")
        assert critic < unknown - 0.5
        assert predict(3)[0] != unknown
        client.delete("/users/3")
        assert predict(3) == [unknown, unknown]


def test_a_lost_database_rejects_writes_while_reads_go_on(shop_path, postgres_server, postgres_url):
    event = {"user": "new", "item": 61}
    with open_app(shop_path, event_store=postgres_url) as client:
        post_events(client, event)
        client.delete("/users/7")
        expected = recommend(client, user="new")
        postgres_server.stop()
        try:
            response = client.post("/events", json=event)
            assert (response.status_code, response.headers["retry-after"]) == (503, "1")
            assert "event store" in response.text
            assert PASSWORD not in response.text
            assert client.get("/ready").status_code == 200
            assert client.get("/ready?writes=true").status_code == 503
            shop_path.touch()
            wait_for_health(client, status="stale", event_store="unavailable", version=1)
            assert recommend(client, user="new", k=5) == expected[:5]
            assert client.get("/recommend?user=7").json()["popular"]
        finally:
            postgres_server.start()
        assert post_events(client, event)["accepted"] == 1
        wait_for_health(client, status="ok", event_store="ok", version=2, live_events=2)


def test_an_unresponsive_store_does_not_block_reads(shop_client, monkeypatch):
    released, read_head = threading.Event(), EventStore.read_head
    monkeypatch.setattr(synchronizer, "_POLL_TIMEOUT_SECONDS", 0.05)
    monkeypatch.setattr(EventStore, "read_head", lambda store: released.wait() and read_head(store))
    try:
        assert len(recommend(shop_client, user=1)) == 10
        assert shop_client.get("/health").json()["event_store"] == "unavailable"
    finally:
        released.set()
    wait_for_health(shop_client, event_store="ok")


def test_a_full_database_rejects_writes_while_reads_go_on(shop_path, tmp_path, monkeypatch):
    def connect_with_quota(*arguments, connect=sqlite3.connect, **options):
        connection = connect(*arguments, **options)
        connection.execute("PRAGMA max_page_count = 20")
        return connection

    monkeypatch.setattr(sqlite3, "connect", connect_with_quota)
    with open_app(shop_path, event_store=(path := tmp_path / "events.db")) as client:
        post_events(client, {"user": "new", "item": 61})
        response = client.post("/events", json={"events": [{"user": 1, "item": 1}] * 5000})
        assert response.status_code == 503
        assert "disk is full" in response.json()["detail"]
        assert get_aisles(recommend(client, user="new", k=3, exclude=[NOVELTY])) == {3}
    with closing(sqlite3.connect(path)) as connection:
        assert connection.execute("SELECT count(*) FROM cuvee_events").fetchall() == [(1,)]
