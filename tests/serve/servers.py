"""Starting the application in this process, or `cuvee serve` on loopback."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx2
import psutil
from fastapi.testclient import TestClient

from cuvee.serve import Watcher, create_app

READ_KEY, WRITE_KEY = "read-key-0123456789", "write-key-0123456789"
TIMEOUT_SECONDS = 120


def open_app(path, **options):
    """Return a client of a new application. Two on one event store act as two workers."""
    options = {"refresh_interval": 0} | options  # A slow test must not see the model change.
    return TestClient(create_app(Watcher(path), 1, **options))


@dataclass
class Server:
    process: psutil.Popen
    client: httpx2.Client
    log_path: Path

    def read_log(self):
        return [json.loads(line) for line in self.log_path.read_text().splitlines()]

    def get_workers(self):
        children = self.process.children()
        return [child for child in children if "spawn_main" in str(child.as_dict(["cmdline"]))]


@contextmanager
def run_server(*arguments, **environment):
    """Run `cuvee serve` on a free port, and kill it and its workers after the block."""
    command = [sys.executable, "-m", "cuvee", "serve", "--port=0", *map(str, arguments)]
    with tempfile.TemporaryDirectory() as directory:
        log_path = Path(directory) / "log"
        with log_path.open("w") as log:
            process = psutil.Popen(
                command, stdin=subprocess.DEVNULL, stderr=log, env=os.environ | environment
            )

        def find_url():
            assert process.poll() is None, log_path.read_text()
            return re.search(r"http://127\.0\.0\.1:\d+", log_path.read_text())

        try:
            url = wait_until(find_url)[0]
            with httpx2.Client(base_url=url, timeout=TIMEOUT_SECONDS, trust_env=False) as client:
                yield Server(process, client, log_path)
        finally:
            if process.poll() is None:
                for running in [*process.children(), process]:
                    running.kill()
            process.wait()


def wait_until(condition):
    """Return the first truthy result of `condition()`."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timeout in {condition}"
        time.sleep(0.02)
    return result


def wait_for_health(client, **expected):
    """Return the first response of /health that has the `expected` fields."""

    def get_matching_health():
        health = client.get("/health").json()
        return expected.items() <= health.items() and health

    return wait_until(get_matching_health)


def get_json(response):
    assert response.status_code == 200, response.text
    return response.json()


def get_items(response):
    return [entry["item"] for entry in get_json(response)["items"]]


def recommend(client, **body):
    return get_items(client.post("/recommend", json=body))


def post_events(client, *events):
    return get_json(client.post("/events", json={"events": list(events)}))
