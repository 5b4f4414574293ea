"""Rounding trained weights to their declared `Precision`, which makes model files small.

Rounding is part of training, not of saving, so a loaded model equals the saved one. It is
idempotent, so weights that an update keeps lose nothing more.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from cuvee.arrays import allocate_aligned
from cuvee.compute.threads import over, spans
from cuvee.stored import Precision, Stored, get_field_markers, get_field_types

MIN_ROUNDED_SIZE = 1 << 16
_FLOAT32_SIGNIFICANT_BITS = 24
_CHUNK_SIZE = 1 << 18


def round_weights[Value](value: Value) -> Value:
    """Return a `Stored` object, or a tuple of them, with each array rounded to its `Precision`.

    The argument is not modified, and objects without such arrays are shared with it.
    """
    source: Any = value
    if isinstance(source, tuple):
        elements: Any = tuple(map(round_weights, source))
        return value if all(a is b for a, b in zip(elements, source, strict=True)) else elements
    if not isinstance(value, Stored):
        return value
    precisions, changes = get_field_markers(type(source), Precision), {}
    for name in get_field_types(source.__class__):
        old = getattr(source, name)
        is_rounded = name in precisions and old is not None
        new = round_if_large(old, precisions[name].bits) if is_rounded else round_weights(old)
        if new is not old:
            changes[name] = new
    return (replace(source, **changes) if changes else source).quantize_weights()


def round_if_large(array: np.ndarray, bits: int) -> np.ndarray:
    """Return `round_to_bits` if `array` is large, and otherwise `array` itself."""
    return round_to_bits(array, bits) if is_large(array) else array


def is_large(array: np.ndarray) -> bool:
    """Return whether rounding `array` saves enough space to be worth its error."""
    return array.size >= MIN_ROUNDED_SIZE


def round_to_bits(array: np.ndarray, bits: int) -> np.ndarray:
    """Return a copy of a float32 or 16-bit integer array, with `bits` significant bits."""
    rounded = allocate_aligned(array.shape, array.dtype)
    source, target = array.reshape(-1), rounded.reshape(-1)
    step = 1 << (_FLOAT32_SIGNIFICANT_BITS - bits)
    mask = np.uint32(2**32 - step)
    limits = np.finfo(array.dtype) if array.dtype.kind == "f" else np.iinfo(array.dtype)
    largest = (np.float32(limits.max).view(np.uint32) & mask).view(np.float32)

    def round_chunk(start: int, stop: int) -> None:
        values = source[start:stop].astype(np.float32)
        words = values.view(np.uint32)
        # Rounding up from beyond `largest` would leave the range of the type.
        words += (np.abs(values) < largest) * np.uint32(step // 2)
        target[start:stop] = (words & mask).view(np.float32)

    over(spans(array.size, _CHUNK_SIZE), round_chunk)
    return rounded
