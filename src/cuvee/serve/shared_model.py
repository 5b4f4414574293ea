"""One copy of a model's arrays for several processes.

The supervisor pickles a loaded model, with its cached properties, into a temporary file that has
no name, and passes the descriptor to its workers. They map the arrays instead of copying them.
No other process can change that file, unlike the model file, so mapping and unpickling are safe.
"""

import mmap
import pickle
from dataclasses import dataclass
from typing import IO

from cuvee.recommender.model import Recommender

_ALIGNMENT_BYTES = 64


@dataclass(frozen=True)
class SnapshotLayout:
    """The start and stop offsets of each array in a snapshot file, followed by the pickle's."""

    ranges: list[tuple[int, int]]


def write_snapshot(model: Recommender, file: IO[bytes]) -> SnapshotLayout:
    """Write `model` to the empty `file`."""
    buffers: list[pickle.PickleBuffer] = []
    pickled = pickle.dumps(model, protocol=5, buffer_callback=buffers.append)
    ranges = []
    for content in [*(buffer.raw() for buffer in buffers), memoryview(pickled)]:
        file.write(bytes(-file.tell() % _ALIGNMENT_BYTES))
        ranges.append((start := file.tell(), start + file.write(content)))
    file.flush()
    return SnapshotLayout(ranges)


def map_snapshot(descriptor: int, layout: SnapshotLayout) -> Recommender:
    """Return the model in a snapshot file. The mapping lasts as long as any of its arrays."""
    # Copy-on-write keeps the arrays writable; Numba would recompile for read-only ones.
    view = memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY, trackfd=False))
    *buffers, pickled = (view[start:stop] for start, stop in layout.ranges)
    return pickle.loads(pickled, buffers=buffers)
