"""`cuvee compile`"""

import os
import sys
import time
lazy import subprocess

from cuvee.cli.display import print_lines
from cuvee.cli.options import Threads
from cuvee.errors import CuveeError
lazy from cuvee.compute.compilation import cache
lazy from cuvee.compute.threads import get_thread_count, limit_threads

_SCRIPT = "import sys, cuvee.cli.warm_up as w; w.run_workloads(int(sys.argv[1]))"


def compile_kernels(*, native: bool = False, threads: Threads = None) -> None:
    """Compile the kernels ahead of time, as in a container image, so that no later command waits.

    They are written to NUMBA_CACHE_DIR if that is set, and otherwise into the Python environment,
    where every user finds them.

    Args:
        native: Use every instruction of this CPU. Only CPUs of its type can then use the kernels.
    """
    start = time.perf_counter()
    directories = cache.get_cache_directories()
    directory = next(filter(cache.ensure_writable, reversed(directories)), None)
    if directory is None:
        raise CuveeError(f"cannot write to {directories[-1]}; set NUMBA_CACHE_DIR to a directory")
    # Numba reads its target once, so the kernels are compiled in a new process.
    environment = os.environ | {"NUMBA_CACHE_DIR": str(directory)}
    if not native:
        environment |= {"NUMBA_CPU_NAME": cache.get_portable_cpu_name(), "NUMBA_CPU_FEATURES": ""}
    target = environment.get("NUMBA_CPU_NAME", "this CPU")
    with limit_threads(threads):
        command = [sys.executable, "-P", "-c", _SCRIPT, str(get_thread_count())]
    print_lines(f"Compiling kernels for {target} into {directory}.")
    if status := subprocess.call(command, env=environment):
        raise CuveeError(f"the compiling process ended with status {status}")
    print_lines(f"Compiled in {time.perf_counter() - start:.0f} s.")
