"""Making a stream of data frames repeatable, in bounded memory."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count

import polars as pl


@contextmanager
def spool_frames(frames: Iterator[pl.DataFrame]) -> Iterator[Callable[[], Iterator[pl.DataFrame]]]:
    """Yield a function that iterates over `frames` from the start, any number of times.

    Each frame is requested once, when it is first needed, and kept in an unnamed temporary file.
    """
    offsets = [0]

    def iter_frames() -> Iterator[pl.DataFrame]:
        for index in count():
            file.seek(offsets[index])
            if index + 1 < len(offsets):
                yield pl.read_ipc_stream(file.read(offsets[index + 1] - offsets[index]))
            elif (frame := next(frames, None)) is not None:
                frame.write_ipc_stream(file)
                offsets.append(file.tell())
                yield frame
            else:
                return

    with tempfile.TemporaryFile(buffering=0, prefix="cuvee-") as file:
        yield iter_frames
