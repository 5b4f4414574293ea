"""HTTP throughput and latency with wrk on loopback, beside one implicit model behind FastAPI."""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import cuvee
from benchmarks.harness import Row, Split, get_peer_python
from benchmarks.servers import LoadGenerator, run_server


def run(
    splits: list[Split],
    model: str = "",
    baseline: str = "",
    seconds: int = 5,
    connections: int = 32,
    workers: int = 2,
    event_store: str = "",
) -> Iterator[Row]:
    """Request the top 10 of uniformly random users, with and without the cache and events.

    Args:
        splits: The training data of the model and of the baseline.
        model: A model file of the split. By default, the default recipe is fitted.
        baseline: A script that takes TRAIN and PORT, and runs in the peers' interpreter.
        seconds: The duration of each measurement, and of each server's warm-up.
        connections: wrk's concurrent connections.
        workers: Cuvee's processes.
        event_store: The URL of a disposable PostgreSQL database. By default, new SQLite files.
    """
    for split in splits:
        with tempfile.TemporaryDirectory() as name:
            directory = Path(name)
            if not model:
                cuvee.fit(split.train).save(directory / "model.cuvee")
            model_path = model or directory / "model.cuvee"
            load = LoadGenerator(directory, cuvee.load(model_path), seconds, connections)
            if baseline:
                with run_server(get_peer_python(), baseline, split.train) as server:
                    load.measure(server, "warm-up")
                    yield load.measure(server, "baseline")
            for cache_mb, label in ((64, "warm cache"), (0, "no cache")):
                options = [
                    f"--workers={workers}",
                    f"--cache-mb={cache_mb}",
                    f"--event-store={event_store or directory / f'{cache_mb}.db'}",
                ]
                command = sys.executable, "-m", "cuvee", "serve", model_path, *options, "--port"
                with run_server(*command) as server:
                    for _ in range(3 if cache_mb else 1):
                        load.measure(server, "warm-up")
                    yield load.measure(server, label)
                    yield load.measure(server, f"{label}, 10% events", event_share=0.1)
                    if not cache_mb:
                        yield load.measure(server, "events in 100s", event_share=1, batch_size=100)
