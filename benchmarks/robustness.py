"""A server with several workers under SIGKILL, a full disk, a lost database and many reloads."""

import itertools
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx2
import polars as pl
import psutil

import cuvee
from benchmarks.harness import Row, Split
from benchmarks.servers import LoadGenerator, run_server
from cuvee.event_store import read_changes
from cuvee.serve.shared_model import write_snapshot
from tests.postgres import find_binary_directory, run_postgres_server

_WORKER_COUNT, _CLIENT_COUNT, _EVENTS_PER_BATCH, _OUTAGE_REQUEST_COUNT = 2, 4, 10, 50
_MAX_FILLED_BYTES = 256 << 20
_TIMEOUT_SECONDS = 120


def run(
    splits: list[Split],
    model: str = "",
    kills: int = 20,
    reloads: int = 200,
    outages: bool = True,
    memory: bool = True,
    tmpfs: str = "",
) -> Iterator[Row]:
    """Run each check that is not turned off, on Linux.

    Args:
        splits: The training data.
        model: A model file of the split. By default, the default recipe is fitted.
        kills: Rounds of SIGKILL to all processes under load.
        reloads: How often the model file changes.
        outages: Stop a temporary PostgreSQL server, and fill `tmpfs`.
        memory: Compare each process with one that serves a tiny model.
        tmpfs: A directory on a disposable file system of at most 256 MiB.
    """
    for split in splits:
        with tempfile.TemporaryDirectory() as name:
            fitted = cuvee.load(model) if model else cuvee.fit(split.train)
            fitted.save(path := Path(name) / "model.cuvee")
            subject = _Subject(fitted, path)
            if kills:
                yield _measure_kills(subject, kills)
            if outages:
                yield _measure_lost_database(subject)
            if outages and tmpfs:
                yield _measure_full_disk(subject, Path(tmpfs))
            if memory:
                yield from _measure_process_memory(subject, split)
            if reloads:
                yield from _measure_reloads(subject, reloads)


@dataclass(frozen=True)
class _Subject:
    """A model, and its file in a temporary directory."""

    model: cuvee.Recommender
    path: Path

    @contextmanager
    def serve_model(self, *options: str) -> Iterator[tuple[psutil.Popen, httpx2.Client]]:
        command = sys.executable, "-m", "cuvee", "serve", self.path, f"--workers={_WORKER_COUNT}"
        with (
            run_server(*command, "--refresh-interval=0", *options, "--port") as (process, url),
            httpx2.Client(base_url=url, timeout=_TIMEOUT_SECONDS, trust_env=False) as client,
        ):
            client.headers["Connection"] = "close"  # So that requests reach all workers.
            _wait_for_version(client, 1)
            yield process, client

    def post_batch(self, client: httpx2.Client, user: str) -> httpx2.Response:
        items = self.model.ratings.items.external_ids.head(_EVENTS_PER_BATCH)
        events = [{"user": user, "item": item, "event_id": 1} for item in items]
        return client.post("/events", json={"events": events})

    def apply_load(self, process: psutil.Popen, client: httpx2.Client) -> None:
        load = LoadGenerator(self.path.parent, self.model, seconds=2, connections=32)
        load.measure((process, str(client.base_url)), "warm-up")


def _measure_kills(subject: _Subject, round_count: int) -> Row:
    """After each restart, clients retry the batches that got no response."""
    store, generator = subject.path.with_name("events.db"), random.Random(0)
    acknowledged: list[str] = []
    unanswered: list[str] = []
    lost_count = retry_count = 0

    def post_until_failure(client: httpx2.Client, prefix: str) -> None:
        for user in (f"{prefix}-{number}" for number in itertools.count()):
            try:
                subject.post_batch(client, user).raise_for_status()
            except httpx2.TransportError:
                unanswered.append(user)
                return
            acknowledged.append(user)
            with suppress(httpx2.TransportError):
                client.get("/recommend", params={"user": user}).raise_for_status()

    for round_index in range(round_count + 1):
        with subject.serve_model(f"--event-store={store}") as (process, client):
            counts = Counter(read_changes(store, {}).events["user"])
            lost_count += sum(max(_EVENTS_PER_BATCH - counts[user], 0) for user in acknowledged)
            while unanswered:
                acknowledged.append(user := unanswered.pop())
                retry_count += subject.post_batch(client, user).json()["duplicates"]
            if round_index == round_count:
                time.sleep(0.5)  # /health does not wait for a poll of the store.
                served_count = client.get("/health").json()["live_events"]
                break
            with ThreadPoolExecutor(_CLIENT_COUNT) as pool:
                prefixes = [f"client-{round_index}-{index}" for index in range(_CLIENT_COUNT)]
                posting = pool.map(post_until_failure, itertools.repeat(client), prefixes)
                time.sleep(generator.uniform(0.5, 1.5))
                for member in [*process.children(), process]:
                    member.kill()
                list(posting)
    return {
        "rounds of SIGKILL": round_count,
        "acknowledged events": _EVENTS_PER_BATCH * len(acknowledged),
        "lost": lost_count,
        "retries that were already stored": retry_count,
        "served at the end": served_count,
    }


def _measure_lost_database(subject: _Subject) -> Row:
    if (binary_directory := find_binary_directory()) is None:
        sys.exit("outages need PostgreSQL's initdb; give --outages False to skip them")
    with run_postgres_server(binary_directory) as database:
        url = database.create_database()
        return _measure_outage(subject, "lost database", url, database.stop, database.start)


def _measure_full_disk(subject: _Subject, parent: Path) -> Row:
    if shutil.disk_usage(parent).total > _MAX_FILLED_BYTES:
        sys.exit(f"--tmpfs {parent} is on a file system of over {_MAX_FILLED_BYTES} bytes")
    with tempfile.TemporaryDirectory(dir=parent) as name:
        filler, store = Path(name) / "filler", Path(name) / "events.db"

        def fill_disk() -> None:
            with suppress(OSError):
                filler.write_bytes(bytes(shutil.disk_usage(name).total))

        return _measure_outage(subject, "full disk", store, fill_disk, filler.unlink)


def _measure_outage(
    subject: _Subject,
    label: str,
    store: str | Path,
    start_outage: Callable[[], None],
    end_outage: Callable[[], None],
) -> Row:
    with subject.serve_model(f"--event-store={store}", "--cache-mb=0") as (_, client):
        subject.post_batch(client, "before").raise_for_status()
        expected = client.get("/recommend?user=before").json()
        time.sleep(0.5)  # The other worker polls the store.
        start_outage()
        writes = [subject.post_batch(client, "during") for _ in range(_OUTAGE_REQUEST_COUNT)]
        reads = [client.get("/recommend?user=before") for _ in range(_OUTAGE_REQUEST_COUNT)]
        end_outage()
        accepted_count = subject.post_batch(client, "during").json().get("accepted")
    return {
        "outage": label,
        "writes by status": dict(Counter(response.status_code for response in writes)),
        "unchanged lists": f"{sum(read.json() == expected for read in reads)} of {len(reads)}",
        "events of the retry": accepted_count,
        "message": writes[-1].json().get("detail", "").replace(str(store), "STORE"),
    }


def _measure_process_memory(subject: _Subject, split: Split) -> Iterator[Row]:
    """A process adds its unique set size (USS): the pages that no other process maps."""
    rows = pl.read_parquet(split.train)
    tiny = _Subject(cuvee.fit(rows.head(5000), "fast"), subject.path.with_name("tiny.cuvee"))
    tiny.model.save(tiny.path)
    sizes = []
    for each in (subject, tiny):
        with each.serve_model() as (process, client):
            each.apply_load(process, client)
            worker_bytes = max(child.memory_full_info().uss for child in process.children())
            sizes.append({"worker": worker_bytes, "supervisor": process.memory_full_info().uss})
    with tempfile.TemporaryFile() as file:
        model_bytes = write_snapshot(subject.model, file).ranges[-1][1]
    for name, size in sizes[0].items():
        yield {
            "process": name,
            "MB": round(size / 1e6),
            "with a tiny model": round(sizes[1][name] / 1e6),
            "loaded model, MB": round(model_bytes / 1e6),
            "share of the model": f"{(size - sizes[1][name]) / model_bytes:z.0%}",
        }


def _measure_reloads(subject: _Subject, reload_count: int) -> Iterator[Row]:
    """The proportional set size (PSS) of all processes counts the shared model once."""
    reported = {0, 1, *(reload_count * step // 8 for step in range(1, 9))}
    user = subject.model.ratings.users.external_ids[0]
    with subject.serve_model() as (process, client):
        for count in range(reload_count + 1):
            if count:
                subject.path.touch()
                _wait_for_version(client, count + 1)
            client.get("/recommend", params={"user": user}).raise_for_status()
            if count in reported:
                time.sleep(1)  # The old model is freed after the switch.
                members = [process, *process.children()]
                yield {
                    "reloads": count,
                    "MB": round(sum(member.memory_full_info().pss for member in members) / 1e6),
                    "open descriptors": sum(member.num_fds() for member in members),
                }


def _wait_for_version(client: httpx2.Client, version: int) -> None:
    """Block until every worker serves at least this version of the model."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        lines = client.get("/metrics").text.splitlines()
        versions = [line.split()[-1] for line in lines if line.startswith("cuvee_model_version")]
        if min(map(float, versions)) >= version:
            return
        time.sleep(0.1)
    raise TimeoutError(f"the workers did not reach version {version}")
