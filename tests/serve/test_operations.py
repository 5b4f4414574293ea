"""Keys, host names, load shedding, metrics and reloading, in this process."""

import gc
import logging
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from cuvee.errors import CuveeError
from cuvee.serve import ApiKeys, Watcher, service
from cuvee.serve.cache import ResponseCache
from cuvee.serve.logs import JSONFormatter
from cuvee.serve.shared_model import map_snapshot, write_snapshot
from cuvee.serve.watcher import warm_up
from tests.serve.servers import (
    READ_KEY,
    WRITE_KEY,
    open_app,
    post_events,
    wait_for_health,
    wait_until,
)


def test_every_route_but_the_probes_requires_its_key(shop_path):
    writes = {"POST /events", "POST /items", "PUT /rules", "DELETE /users/{user:path}"}
    public = {"/health", "/ready", "/docs", "/docs/oauth2-redirect", "/openapi.json"}
    with open_app(shop_path, keys=ApiKeys([READ_KEY], [WRITE_KEY])) as client:
        for route in client.app.routes:
            method = min(route.methods)
            statuses = [
                client.request(
                    method, route.path, headers={"Authorization": f"Bearer {key}"}
                ).status_code
                for key in ("", READ_KEY[:-1], READ_KEY, WRITE_KEY)
            ]
            if route.path in public:
                assert statuses == [200] * 4
                continue
            allowed_status = statuses.pop(3 if f"{method} {route.path}" in writes else 2)
            assert statuses == [401, 401, 403], route
            assert allowed_status in (200, 409, 422), route
        assert client.get("/health").json() == {"status": "ok"}
        assert client.get("/health", headers={"X-API-Key": READ_KEY}).json()["users"] == 400
        assert client.get("/preview", auth=("", READ_KEY)).status_code == 200
        assert client.get("/preview", headers={"Authorization": "Basic ="}).status_code == 401


def test_keys_come_from_the_environment_and_a_file(shop_path, tmp_path, monkeypatch):
    monkeypatch.setenv("CUVEE_READ_KEYS", f"{READ_KEY}, {READ_KEY}2")
    (path := tmp_path / "keys.toml").write_text(f'read = ["{READ_KEY}3"]')
    client = open_app(shop_path, keys=ApiKeys.from_environment(path))
    for suffix, status in [("", 200), ("2", 200), ("3", 200), ("4", 401)]:
        assert client.get("/rules", headers={"X-API-Key": READ_KEY + suffix}).status_code == status
    assert open_app(shop_path).get("/rules").status_code == 401


@pytest.mark.parametrize(
    "text", ["", "SECRET", 'reed = ["SECRET"]', 'read = "SECRET"', 'read = ["SECRET"]']
)
def test_an_invalid_keys_file_is_an_error_that_shows_no_key(tmp_path, text):
    (path := tmp_path / "keys.toml").write_text(text)
    with pytest.raises(CuveeError) as raised:
        ApiKeys.from_environment(path)
    assert "SECRET" not in str(raised.value)


def test_a_public_address_without_a_key_is_rejected_before_binding(cuvee_command, monkeypatch):
    monkeypatch.setattr("socket.create_server", lambda *_, **__: pytest.fail("it was bound"))
    status, _, message = cuvee_command("serve", "model.cuvee", "--host", "0.0.0.0")
    assert (status, "requires an API key" in message) == (2, True)


def test_a_full_queue_is_rejected_with_503(shop_path, monkeypatch):
    released, score_queries = threading.Event(), service.score_queries
    monkeypatch.setattr(
        service, "score_queries", lambda batch: released.wait() and score_queries(batch)
    )
    with open_app(shop_path, max_queue=2) as client, ThreadPoolExecutor(2) as pool:
        try:
            responses = pool.map(client.get, ["/recommend?user=1", "/recommend?user=2"])
            wait_until(lambda: client.get("/ready").status_code == 503)
            rejected = client.get("/recommend?user=3")
            assert (rejected.status_code, rejected.headers["retry-after"]) == (503, "1")
            assert client.get("/health").status_code == 200
        finally:
            released.set()
        assert [response.status_code for response in responses] == [200, 200]
        assert client.get("/ready").status_code == 200


def test_metrics_count_requests_without_naming_users(shop_client):
    for url in ("/recommend?user=1", "/recommend?user=1", "/recommend", "/alice"):
        shop_client.get(url)
    shop_client.delete("/users/alice")
    post_events(shop_client, *[{"user": 1, "item": 1, "event_id": "a"}] * 3)
    text = shop_client.get("/metrics").text
    samples = {
        (sample.name, *sorted(sample.labels.values())): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
    expected = {
        ("cuvee_requests_total", "/recommend", "200"): 2,
        ("cuvee_requests_total", "/recommend", "422"): 1,
        ("cuvee_requests_total", "/users/{user}", "204"): 1,
        ("cuvee_requests_total", "404", "other"): 1,
        ("cuvee_request_duration_seconds_count", "/recommend"): 3,
        ("cuvee_cache_hits_total",): 1,
        ("cuvee_events_total",): 1,
        ("cuvee_duplicate_events_total",): 2,
        ("cuvee_model_version", "0"): 1,
    }
    assert {key: samples.get(key) for key in expected} == expected
    assert "alice" not in text


def test_logged_exceptions_omit_their_message():
    history = "private"
    with pytest.raises(KeyError) as raised:
        {}[history]
    record = logging.makeLogRecord(
        {"levelname": "ERROR", "exc_info": (KeyError, raised.value, None)}
    )
    line = JSONFormatter().format(record)
    assert "KeyError" in line
    assert history not in line


def test_the_cache_evicts_the_least_recently_used_response():
    cache = ResponseCache(3000)
    for key in "abac":
        if cache.get(key) is None:
            cache.put(key, bytes(1000))
    assert [key for key in "abc" if cache.get(key)] == ["a", "c"]


def test_a_replaced_file_is_loaded_and_a_damaged_one_is_not(rating_model, rating_path):
    statuses, stopped = [], threading.Event()

    def send_requests():
        while not stopped.wait(0.01):
            statuses.append(client.get("/recommend?user=3").status_code)

    with open_app(rating_path) as client, ThreadPoolExecutor(1) as pool:
        sending = pool.submit(send_requests)
        try:
            rating_model.update(remove_users=[3]).save(rating_path)
            wait_for_health(client, users=299)
            assert client.get("/recommend?user=3").json()["popular"]
            rating_path.write_bytes(rating_path.read_bytes()[:5000])
            assert "damaged" in wait_for_health(client, status="stale", users=299)["problem"]
            rating_model.save(rating_path)
            wait_for_health(client, status="ok", users=300)
        finally:
            stopped.set()
        sending.result()
    assert set(statuses) == {200}


def test_replaced_models_are_freed_without_automatic_collection(shop_path):
    gc.disable()
    try:
        watcher = Watcher(shop_path)
        references = []
        for version in (1, 2):
            references.append(weakref.ref(watcher.current.value.ratings))
            os.utime(shop_path, (version, version))
            watcher.reload_if_changed()
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_a_snapshot_is_mapped_and_not_copied(shop_model, tmp_path):
    with (tmp_path / "snapshot").open("w+b") as file:
        layout = write_snapshot(warm_up(shop_model), file)
        mapped = map_snapshot(file.fileno(), layout)
    assert mapped.recommend().equals(shop_model.recommend())
    assert not mapped.ratings.value.flags.owndata
