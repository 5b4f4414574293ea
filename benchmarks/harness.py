"""What all suites share: data splits, timing, subprocesses and table output."""

import inspect
import os
import pickle
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

type Row = dict[str, Any]
"""One row of a result table, by column name."""

PEER_PYTHON_VARIABLE = "CUVEE_PEER_PYTHON"
"""The environment variable that names the interpreter in which reference libraries run."""

_CUVEE_SCRIPT = """
import atexit, sys
from pathlib import Path
status_path = Path(sys.argv.pop(1))
atexit.register(lambda: status_path.write_text(Path("/proc/self/status").read_text()))
from cuvee.cli import main
main()
"""

_PEER_SCRIPT = """
import pickle, runpy, sys
script, function_name, exchange_path = sys.argv[1:]
with open(exchange_path, "rb") as file:
    arguments = pickle.load(file)
result = runpy.run_path(script)[function_name](**arguments)
with open(exchange_path, "wb") as file:
    pickle.dump(result, file, protocol=5)
"""


@dataclass(frozen=True)
class Split:
    """A directory with train.parquet and test.parquet: user, item[, rating][, timestamp]."""

    directory: Path

    @property
    def name(self) -> str:
        return self.directory.name

    @property
    def train(self) -> Path:
        return self.directory / "train.parquet"

    @property
    def test(self) -> Path:
        return self.directory / "test.parquet"


def time_call[Result](call: Callable[[], Result], repeats: int = 1) -> tuple[Result, float]:
    """Return the result of `call`, and its minimum wall-clock seconds over `repeats` runs."""
    min_seconds = float("inf")
    for _ in range(repeats):
        start = time.perf_counter()
        result = call()
        min_seconds = min(min_seconds, time.perf_counter() - start)
    return result, min_seconds


def run_command(*arguments: object) -> tuple[str, float, float]:
    """Run `cuvee` in a new process (Linux only); return its output, seconds and peak GiB."""
    with tempfile.NamedTemporaryFile("r") as status_file:
        argv = [sys.executable, "-c", _CUVEE_SCRIPT, status_file.name, *map(str, arguments)]
        output, seconds = time_call(lambda: subprocess.check_output(argv))
        return output.decode(), seconds, read_memory_gib("VmHWM", status_file.name)


def read_memory_gib(field: str, status_path: str = "/proc/self/status") -> float:
    """Return a field of a Linux process status: "VmHWM" is peak and "VmRSS" current memory."""
    return int(re.findall(rf"{field}:\s*(\d+)", Path(status_path).read_text())[0]) / 2**20


def get_peer_python() -> str:
    """Return the interpreter that has the reference libraries; exit if none is configured."""
    if not (interpreter := os.environ.get(PEER_PYTHON_VARIABLE)):
        sys.exit(
            f"this suite runs reference libraries: set {PEER_PYTHON_VARIABLE} to the path of "
            "a Python interpreter in which they are installed (see docs/benchmarks.md)"
        )
    return interpreter


def call_peer[Result](function: Callable[..., Result], /, **arguments: object) -> Result:
    """Call `function(**arguments)` in a new process of the peers' interpreter.

    Some reference libraries have no build for Cuvee's Python version. The file that defines
    `function` must therefore be valid Python 3.11, import nothing from Cuvee or this package, and
    import the reference library inside the function. The function does its own timing. Arguments
    and the result may hold built-in types and NumPy arrays.
    """
    with tempfile.TemporaryDirectory() as directory:
        exchange_path = Path(directory) / "exchange.pickle"
        with exchange_path.open("wb") as file:
            pickle.dump(arguments, file, protocol=5)
        target = inspect.getfile(function), function.__name__, exchange_path
        # Standard output is reserved for the result tables.
        subprocess.check_call([get_peer_python(), "-I", "-c", _PEER_SCRIPT, *target], stdout=2)
        with exchange_path.open("rb") as file:
            return pickle.load(file)


def print_table(rows: Iterable[Row]) -> None:
    """Print rows as Markdown, each as soon as it is measured. New columns start a new table."""
    columns: list[str] = []
    for row in rows:
        if list(row) != columns:
            columns = list(row)
            print(f"\n| {' | '.join(columns)} |\n|{' --- |' * len(columns)}")
        print(f"| {' | '.join(map(str, row.values()))} |", flush=True)
