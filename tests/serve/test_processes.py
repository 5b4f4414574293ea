"""`cuvee serve` as real processes on loopback."""

import itertools
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx2
import psutil
import pytest

from cuvee.event_store import read_changes
from tests.serve.servers import (
    READ_KEY,
    TIMEOUT_SECONDS,
    get_items,
    post_events,
    run_server,
    wait_for_health,
    wait_until,
)

PARTIAL_REQUEST = (
    b"POST /recommend HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    b"X-API-Key: %b\r\nContent-Length: 100\r\n\r\n{" % READ_KEY.encode()
)


@pytest.fixture(scope="module")
def server(shop_model, tmp_path_factory):
    shop_model.save(path := tmp_path_factory.mktemp("server") / "model.cuvee")
    options = "--client-timeout=0.5", "--allowed-host=*.example.com", "--access-log"
    with run_server(path, *options, CUVEE_READ_KEYS=READ_KEY) as server:
        server.client.headers.update({"X-API-Key": READ_KEY, "Connection": "close"})
        yield server


def connect(server):
    return socket.create_connection(("127.0.0.1", server.client.base_url.port), TIMEOUT_SECONDS)


def read_until_closed(connection):
    received = b""
    with suppress(ConnectionResetError):
        while chunk := connection.recv(1 << 16):
            received += chunk
    return received


@pytest.mark.parametrize(
    ("host", "status"), [("localhost", 200), ("shop.example.com", 200), ("other.invalid", 400)]
)
def test_only_allowed_host_names_are_served(server, host, status):
    assert server.client.get("/health", headers={"Host": host}).status_code == status


def test_stalled_clients_are_disconnected(server):
    with connect(server) as silent, connect(server) as in_head, connect(server) as in_body:
        in_head.sendall(PARTIAL_REQUEST[:30])
        in_body.sendall(PARTIAL_REQUEST)
        assert [*map(read_until_closed, (silent, in_head, in_body))] == [b""] * 3
    with connect(server) as trickling, pytest.raises(ConnectionError):
        for byte in PARTIAL_REQUEST:
            trickling.sendall(bytes([byte]))
            time.sleep(0.1)


def test_an_endless_header_is_rejected(server):
    with connect(server) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nX: " + b"x" * (1 << 16))
        assert b"headers exceed" in read_until_closed(connection)


def test_logs_are_json_without_keys_or_histories(server):
    server.client.post("/recommend", json={"history": ["private-item"]})
    server.client.get("/explain?user=private-user&item=1")
    [entry] = wait_until(lambda: [e for e in server.read_log() if e.get("route") == "/explain"])
    assert (entry["method"], entry["status"]) == ("GET", 422)
    assert "private" not in server.log_path.read_text()
    assert READ_KEY not in server.log_path.read_text()


def test_start_up_errors_name_their_cause(cuvee_command, server, shop_path, monkeypatch):
    monkeypatch.setattr("cuvee.serve.server.configure_logging", lambda _: None)
    for arguments, cause in [
        ([shop_path.with_name("absent"), "--port=0"], "no such file"),
        ([shop_path, "--port", server.client.base_url.port], "cannot listen"),
        ([shop_path, "--port=0", "--event-store", shop_path], "not a database"),
        ([shop_path, "--port=0", "--allowed-host=example.com:80"], "without a port"),
        ([shop_path, "--port=0", "--allowed-host=example.com"], "requires an API key"),
    ]:
        status, _, message = cuvee_command("serve", *arguments)
        assert (status, cause in message) == (2, True), message


def test_workers_share_events_and_models_and_lose_nothing_to_sigkill(
    shop_model, shop_path, tmp_path
):
    store, acknowledged = tmp_path / "events.db", []

    def post_until_failure(user):
        with suppress(httpx2.TransportError):
            for number in itertools.islice(itertools.count(), 100_000):
                post_events(client, {"user": f"{user}-{number}", "item": 1})
                acknowledged.append(f"{user}-{number}")

    def call_only(worker, function):
        """Only the running worker accepts connections."""
        [other] = [process for process in server.get_workers() if process != worker]
        other.suspend()
        try:
            return function()
        finally:
            other.resume()

    options = "--workers=2", f"--event-store={store}", "--refresh-interval=0"
    with run_server(shop_path, *options) as server:
        client, (first, second) = server.client, server.get_workers()
        client.headers["Connection"] = "close"
        item = call_only(first, lambda: get_items(client.get("/recommend?user=7")))[0]
        call_only(second, lambda: post_events(client, {"user": 7, "item": item}))
        assert item not in call_only(first, lambda: get_items(client.get("/recommend?user=7")))
        assert 'requests_total{route="/recommend",status="200"} 2.0' in (
            call_only(second, lambda: client.get("/metrics")).text
        )

        shop_model.update(remove_users=[8]).save(shop_path)
        second.kill()
        wait_until(lambda: len(set(server.get_workers()) - {second}) == 2)
        for worker in (workers := server.get_workers()):
            call_only(worker, lambda: wait_for_health(client, users=399, live_events=1))

        with ThreadPoolExecutor(4) as pool:
            posting = pool.map(post_until_failure, "abcd")
            wait_until(lambda: len(acknowledged) > 50)
            for process in (server.process, *workers):
                process.kill()
            list(posting)
    assert set(read_changes(store, {}).events["user"]) >= set(acknowledged)


def test_the_supervisor_refreshes_the_model_of_its_workers(shop_path, tmp_path):
    options = "--workers=2", f"--event-store={tmp_path / 'events.db'}", "--refresh-interval=0.1"
    with run_server(shop_path, *options) as server:
        assert post_events(server.client, {"user": "new", "item": 500})["unknown"] == ["500"]
        wait_for_health(server.client, version=2, users=401, live_events=0)
        assert get_items(server.client.get("/recommend?user=7&only=500")) == [500]


def test_sigterm_stops_the_server_despite_a_stalled_client(shop_path):
    with run_server(shop_path, "--client-timeout=1000") as server, connect(server) as stalled:
        stalled.sendall(PARTIAL_REQUEST)
        server.client.get("/health")
        server.process.terminate()
        assert not psutil.wait_procs([server.process], TIMEOUT_SECONDS)[1]
