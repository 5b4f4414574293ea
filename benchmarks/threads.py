"""The speed-up of a whole fit from one thread to several, and whether the results are identical.

The serial share is the one for which Amdahl's law gives the measured speed-up.
"""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import cuvee
from benchmarks.harness import Row, Split, run_command, time_call


def run(
    splits: list[Split],
    recipe: str = "default",
    threads: int = 2,
    repeats: int = 3,
    command: bool = True,
) -> Iterator[Row]:
    """Thread counts alternate, and the fastest of `repeats` fits with each counts.

    With `command`, `cuvee fit` is timed too, which adds start-up, reading and saving.
    """
    for split in splits:
        data = cuvee.read(split.train)
        models, timings = {}, {1: [], threads: []}
        for count in [threads, *[1, threads] * repeats]:  # The first fit loads the kernels.
            models[count], seconds = time_call(partial(cuvee.fit, data, recipe, threads=count))
            timings[count].append(seconds)
        serial_seconds, seconds = min(timings[1]), min(timings[threads][1:])
        speedup = serial_seconds / seconds
        row = {
            "split": split.name,
            "seconds on one thread": f"{serial_seconds:.1f}",
            f"on {threads}": f"{seconds:.1f}",
            "speed-up": f"{speedup:.2f}",
            "serial share": f"{(threads / speedup - 1) / (threads - 1):.0%}",
            "identical": _have_equal_results(*models.values()),
        }
        if command:
            one, several = (_time_command(split, recipe, count) for count in (1, threads))
            row["command's speed-up"] = f"{one / several:.2f}"
        yield row


def _have_equal_results(first: cuvee.Recommender, second: cuvee.Recommender) -> bool:
    lists = first.recommend()
    if not lists.equals(second.recommend()):
        return False
    pairs = lists.select("user", "item")
    return first.summary is None or bool((first.predict(pairs) == second.predict(pairs)).all())


def _time_command(split: Split, recipe: str, thread_count: int) -> float:
    with tempfile.TemporaryDirectory() as directory:
        flags = "--recipe", recipe, "--threads", thread_count, "--out", Path(directory) / "m.cuvee"
        return run_command("fit", split.train, *flags)[1]
