"""Jobs for the workers to import."""

import os
import time

from cuvee import progress
from cuvee.compute.jobs import run_jobs
from cuvee.compute.threads import get_thread_count
from cuvee.errors import DivergedError


def describe_environment(ratings, array):
    progress.log_message("Hello from a worker.")
    time.sleep(0.05)
    return {
        "process": os.getpid(),
        "inner processes": run_jobs(os.getpid, [(), ()]),
        "threads": get_thread_count(),
        "cached": {*vars(ratings), *vars(ratings.rows)} & {"mean", "transpose", "owner"},
        "writable": array.flags.writeable and array.flags.c_contiguous,
        "references": (ratings.rows, ratings.value),
    }


def raise_diverged():
    raise DivergedError("too large a step")


def run_until_cancelled(marker):
    """Report progress for half a minute; the file `marker` exists while the job runs."""
    marker.touch()
    try:
        with progress.track_task("Endless") as advance:
            for _ in range(3000):
                time.sleep(0.01)
                advance()
    finally:
        marker.unlink()
