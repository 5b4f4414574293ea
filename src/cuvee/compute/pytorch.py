"""Running PyTorch, which only the `neural` extra installs, under Cuvee's thread limit."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

lazy import torch

from cuvee.errors import CuveeError


def require_neural_extra(feature: str, package: str = "torch") -> None:
    """Raise a `CuveeError` that names `feature` and the install command, without `package`."""
    if find_spec(package) is None:
        raise CuveeError(
            f"{feature} requires the neural extra: run pip install '.[neural]' in a clone of Cuvee"
        )


def select_device(name: str = "auto") -> torch.device:
    """Return the device `name`. "auto" is the current CUDA GPU if there is one, else the CPU.

    Raises:
        CuveeError: `name` is a GPU that this machine does not have.
    """
    gpu_count = 0 if name == "cpu" else torch.cuda.device_count()
    if name == "auto":
        name = "cuda" if gpu_count and torch.cuda.is_available() else "cpu"
    if name != "cpu" and int(name.partition(":")[2] or 0) >= gpu_count:
        raise CuveeError(f"device={name!r} is unavailable: PyTorch finds {gpu_count} CUDA GPUs")
    return torch.device(name)


@contextmanager
def use_one_torch_thread() -> Iterator[None]:
    """Run the calling thread's PyTorch operations serially.

    PyTorch splits a sum by its thread count, which changes the rounding. Cuvee's pool runs
    several tasks instead, each inside this context.
    """
    thread_count = torch.get_num_threads()
    if thread_count > 1:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if thread_count > 1:
            torch.set_num_threads(thread_count)
