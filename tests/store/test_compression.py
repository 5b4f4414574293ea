"""The compression of arrays is lossless, effective, and strict about damaged input."""

import numpy as np
import pytest

from cuvee import CuveeError
from cuvee.compute.threads import limit_threads
from cuvee.store import compression
from cuvee.store.compression import compress_arrays, decompress_arrays

GENERATOR = np.random.default_rng(0)
SMALL_INTEGERS = GENERATOR.integers(-8, 8, (200, 200)).astype(np.int16)


def assert_round_trip(array):
    """Return the compressed bits for each element."""
    tensors, encodings = compress_arrays({"a": array})
    restored = decompress_arrays(tensors, encodings)["a"]
    assert (restored.dtype, restored.shape) == (array.dtype, array.shape)
    assert restored.tobytes() == array.tobytes()
    assert restored.flags.writeable and restored.flags.c_contiguous
    return 8 * tensors["a"].nbytes / max(array.size, 1)


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "f2", "i4", "f4", "i8", "u8", "f8"])
@pytest.mark.parametrize("shape", [(), (0, 3), (5000,), (70, 70), (3, 40, 50)])
def test_every_bit_pattern_round_trips(dtype, shape):
    content = GENERATOR.bytes(int(np.prod(shape)) * np.dtype(dtype).itemsize)
    assert_round_trip(np.frombuffer(content, dtype).reshape(shape).copy())


@pytest.mark.parametrize(
    ("array", "max_bits"),
    [
        (SMALL_INTEGERS, 4.2),
        (np.tril(SMALL_INTEGERS) + np.tril(SMALL_INTEGERS, -1).T, 2.2),
        (np.cumsum(GENERATOR.integers(0, 4, 40_000)) + np.iinfo(np.int64).max - 20_000, 2.6),
        (GENERATOR.integers(0, 4096, 40_000).astype(np.int32), 12.3),
        (GENERATOR.random(40_000) < 0.5, 1.7),
    ],
    ids=["signed", "symmetric", "sorted with overflow", "indices", "mask"],
)
def test_size_is_near_the_entropy(array, max_bits):
    assert assert_round_trip(array) < max_bits


def test_matrix_that_is_symmetric_but_for_the_sign_of_a_zero_round_trips():
    matrix = np.zeros((64, 64), np.float32)
    matrix[5, 9] = -0.0
    assert_round_trip(matrix)


def test_chunks_round_trip_and_do_not_depend_on_threads(monkeypatch):
    monkeypatch.setattr(compression, "_CHUNK_SIZE", 999)
    array, contents = np.cumsum(GENERATOR.integers(0, 9, 10_000)), set()
    for threads in (1, 3):
        with limit_threads(threads):
            assert_round_trip(array)
            contents.add(compress_arrays({"a": array})[0]["a"].tobytes())
    assert len(contents) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shape": [200, 201]}, "expected 80400"),
        ({"shape": [-1, 200]}, "shape"),
        ({"shape": [100, 400], "is_symmetric": True}, "symmetric"),
        ({"dtype": "object"}, "type object"),
        ({"frame_sizes": [100]}, "chunk has"),
    ],
)
def test_encoding_that_does_not_match_is_rejected(change, message):
    tensors, encodings = compress_arrays({"a": SMALL_INTEGERS})
    with pytest.raises(ValueError, match=message):
        decompress_arrays(tensors, {"a": encodings["a"] | change})


def test_shape_beyond_the_memory_is_rejected_before_allocating():
    tensors, encodings = compress_arrays({"a": SMALL_INTEGERS})
    with pytest.raises(CuveeError, match="GiB of memory"):
        decompress_arrays(tensors, {"a": encodings["a"] | {"shape": [10**9, 10**9]}})
