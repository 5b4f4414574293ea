"""Lossless compression of a model file's arrays.

An array is cut into chunks, and each chunk becomes one Zstandard frame of its byte planes: all
lowest bytes, then all second bytes, and so on. High bytes of indices and low bytes of rounded
floats (see `cuvee.stored.Precision`) then cost almost nothing.
"""

import math
from compression import zstd
from typing import Literal, TypedDict

import numpy as np

from cuvee.arrays import Bytes, allocate_aligned, compute_offsets
from cuvee.compute.memory import require_memory
from cuvee.compute.threads import over, parallel_map, spans

type Filter = Literal["none", "zigzag", "delta"]
"""Applied to a chunk's bit patterns. "zigzag" maps 0, -1, 1, -2 ... to 0, 1, 2, 3 ..., and "delta"
does so with the differences of consecutive elements."""

_DTYPE_NAMES = {np.dtype(code).name for code in "?bBhHiIqQefd"}
_MIN_COMPRESSED_BYTES = 1 << 12
_CHUNK_SIZE = 1 << 20
"""Elements in a frame. It is part of the file format."""
_SAMPLE_SIZE = 1 << 14
# Entropy coding gives nearly all of the gain, and short matches in noise only disturb it.
_ZSTD_OPTIONS: dict[int, int] = {
    zstd.CompressionParameter.compression_level: 1,
    zstd.CompressionParameter.min_match: 7,
    zstd.CompressionParameter.hash_log: 6,
}


class Encoding(TypedDict):
    """How a compressed array is restored."""

    dtype: str
    shape: list[int]
    is_symmetric: bool
    """Whether only the lower triangle of the matrix is stored."""
    filter: Filter
    frame_sizes: list[int]


def compress_arrays(
    arrays: dict[str, np.ndarray],
) -> tuple[dict[str, np.ndarray], dict[str, Encoding]]:
    """Return C-contiguous `arrays` with the large ones as compressed bytes, and their encodings."""
    names = [name for name, array in arrays.items() if array.nbytes >= _MIN_COMPRESSED_BYTES]
    tensors, encodings = dict(arrays), {}
    results = parallel_map(lambda name: _compress_array(arrays[name]), names)
    for name, result in zip(names, results, strict=True):
        tensors[name], encodings[name] = result
    return tensors, encodings


def decompress_arrays(
    tensors: dict[str, np.ndarray], encodings: dict[str, Encoding]
) -> dict[str, np.ndarray]:
    """Invert `compress_arrays`.

    Raises:
        CuveeError: The arrays would not fit in memory.
        ValueError: A tensor does not match its encoding.
    """
    require_memory(sum(map(_count_bytes, encodings.values())), "the model")
    arrays = parallel_map(lambda name: _decompress_array(tensors[name], encodings[name]), encodings)
    return tensors | dict(zip(encodings, arrays, strict=True))


def _count_bytes(encoding: Encoding) -> int:
    """Return the size of the restored array; raise ValueError if its type or shape is invalid."""
    dtype, shape = encoding["dtype"], encoding["shape"]
    if dtype not in _DTYPE_NAMES or min(shape) < 1:
        raise ValueError(f"an array has the type {dtype} and the shape {shape}")
    if encoding["is_symmetric"] and shape != [shape[0]] * 2:
        raise ValueError(f"a symmetric matrix has the shape {shape}")
    return np.dtype(dtype).itemsize * math.prod(shape)


def _compress_array(array: np.ndarray) -> tuple[Bytes, Encoding]:
    words = array.view(f"u{array.itemsize}")
    # The first row rules out most matrices without a pass over them.
    is_symmetric = words.ndim == 2 and np.array_equal(words[0], words[:, 0])
    is_symmetric = is_symmetric and np.array_equal(words, words.T)
    words = words[np.tri(len(words), dtype=np.bool_)] if is_symmetric else words.reshape(-1)
    sample = words[len(words) // 2 :][:_SAMPLE_SIZE]
    filters: list[Filter] = ["none", "zigzag", "delta"] if array.dtype.kind in "iu" else ["none"]
    best_filter = min(filters, key=lambda name: len(_compress_chunk(sample, name)))
    frames = over(
        spans(len(words), _CHUNK_SIZE),
        lambda start, stop: _compress_chunk(words[start:stop], best_filter),
    )
    return np.frombuffer(b"".join(frames), np.uint8), Encoding(
        dtype=array.dtype.name,
        shape=list(array.shape),
        is_symmetric=is_symmetric,
        filter=best_filter,
        frame_sizes=list(map(len, frames)),
    )


def _decompress_array(tensor: Bytes, encoding: Encoding) -> np.ndarray:
    array = allocate_aligned(tuple(encoding["shape"]), encoding["dtype"])
    matrix, is_symmetric = array.view(f"u{array.itemsize}"), encoding["is_symmetric"]
    words = matrix.reshape(-1)
    if is_symmetric:
        words = np.empty(len(matrix) * (len(matrix) + 1) // 2, matrix.dtype)
    frame_offsets = compute_offsets(encoding["frame_sizes"])

    def decompress_span(start: int, stop: int) -> None:
        index = start // _CHUNK_SIZE
        frame = tensor[frame_offsets[index] : frame_offsets[index + 1]]
        _decompress_chunk(frame, encoding["filter"], words[start:stop])

    over(spans(len(words), _CHUNK_SIZE), decompress_span)
    if is_symmetric:
        lower_mask = np.tri(len(matrix), dtype=np.bool_)
        matrix[lower_mask] = matrix.T[lower_mask] = words
    return array


def _compress_chunk(words: np.ndarray, filter_name: Filter) -> bytes:
    if filter_name == "delta":
        words = np.diff(words, prepend=words.dtype.type(0))
    if filter_name != "none":
        words = (words << 1) ^ -(words >> (8 * words.itemsize - 1))
    compressor = zstd.ZstdCompressor(options=_ZSTD_OPTIONS)
    # Each plane ends its block, and so gets a Huffman table of its own.
    blocks = [
        compressor.compress(np.ascontiguousarray(plane).data, compressor.FLUSH_BLOCK)
        for plane in _view_planes(words)
    ]
    return b"".join([*blocks, compressor.flush()])


def _decompress_chunk(frame: Bytes, filter_name: Filter, out: np.ndarray) -> None:
    try:
        content = zstd.ZstdDecompressor().decompress(frame.data, out.nbytes)
    except zstd.ZstdError as error:
        raise ValueError(f"a compressed array is damaged: {error}") from None
    if len(content) != out.nbytes:
        raise ValueError(f"a compressed chunk has {len(content)} bytes; expected {out.nbytes}")
    planes = np.frombuffer(content, np.uint8).reshape(out.itemsize, -1)
    for target, plane in zip(_view_planes(out), planes, strict=True):
        target[:] = plane
    if filter_name != "none":
        np.bitwise_xor(out >> 1, -(out & 1), out=out)
    if filter_name == "delta":
        np.cumsum(out, dtype=out.dtype, out=out)


def _view_planes(words: np.ndarray) -> Bytes:
    """Return a view whose row n holds byte n of each element."""
    return words.view(np.uint8).reshape(-1, words.itemsize).T
