"""The encoding of `Stored` objects as JSON and arrays. Shared objects are written once."""

import json
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from cuvee.config import Config, load_plugins
from cuvee.errors import CuveeError
from cuvee.stored import STORED_CLASSES, Stored, get_field_keys

_MIN_SHARED_BYTES = 1 << 16
_SIGNATURE_SIZE = 64


class Document(NamedTuple):
    """The contents of a model file."""

    objects: list[Any]
    """`{"class": tag, "fields": {...}}` for each object, after those that it refers to."""
    arrays: dict[str, np.ndarray]

    def add_array(self, array: np.ndarray) -> str:
        """Add an array, and return its name."""
        name = str(len(self.arrays))
        self.arrays[name] = np.asarray(array, order="C")  # safetensors ignores strides.
        return name


def encode_document(root: Stored) -> Document:
    """Return the document whose last object is `root`. Large equal arrays become one."""
    document = Document([], {})
    encoded_by_id: dict[int, Any] = {}
    names_by_signature: dict[tuple, list[str]] = defaultdict(list)

    def add_distinct_array(array: np.ndarray) -> str:
        if array.nbytes < _MIN_SHARED_BYTES:
            return document.add_array(array)
        # Bit patterns are compared, because 0.0 equals -0.0 and NaN equals nothing.
        words = array.view(f"u{array.itemsize}")
        sample = words.flat[:: 1 + array.size // _SIGNATURE_SIZE].tobytes()
        names = names_by_signature[array.dtype, array.shape, sample]
        for name in names:
            if np.array_equal(document.arrays[name].view(words.dtype), words):
                return name
        names.append(document.add_array(array))
        return names[-1]

    def encode_compound(value: Any) -> Any:
        match value:
            case Stored(stored_tag=str(tag)):
                stored_class: Any = type(value)
                keys = get_field_keys(stored_class).items()
                fields = {key: encode_value(getattr(value, name)) for name, key in keys}
                document.objects.append({"class": tag, "fields": fields})
                return {"object": len(document.objects) - 1}
            case np.ndarray():
                return {"array": add_distinct_array(value)}
            case pl.Series(dtype=pl.String):
                text = json.dumps(value.to_list()).encode()
                return {"text": document.add_array(np.frombuffer(text, np.uint8))}
            case pl.Series():
                return {"series": document.add_array(value.to_numpy())}
            case Config():
                return {"config": value.to_dict(complete=True)}
            case dict():
                return {"dict": {key: encode_value(inner) for key, inner in value.items()}}
            case tuple():
                return [encode_value(inner) for inner in value]
        raise CuveeError(f"a model file cannot hold a value of type {type(value).__name__}")

    def encode_value(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if value is None or isinstance(value, str | int | float):
            return value
        if id(value) not in encoded_by_id:
            encoded_by_id[id(value)] = encode_compound(value)
        return encoded_by_id[id(value)]

    encode_value(root)
    return document


def decode_document(document: Document) -> Stored:
    """Invert `encode_document`. Only registered classes are instantiated."""
    decoded: list[Stored] = []

    def decode_value(value: Any) -> Any:
        match value:
            case {"object": index}:
                return decoded[index]
            case {"array": name}:
                return document.arrays[name]
            case {"text": name}:
                return pl.Series(json.loads(document.arrays[name].tobytes()), dtype=pl.String)
            case {"series": name}:
                return pl.Series(document.arrays[name])
            case {"config": options}:
                return Config.from_dict(options)
            case {"dict": entries}:
                return {key: decode_value(inner) for key, inner in entries.items()}
            case list():
                return tuple(map(decode_value, value))
        return value

    for entry in document.objects:
        stored_class = _find_class(entry["class"])
        names = {key: name for name, key in get_field_keys(stored_class).items()}
        fields = {
            names.get(key, key): decode_value(value) for key, value in entry["fields"].items()
        }
        decoded.append(stored_class(**fields))
    return decoded[-1]


def _find_class(tag: str) -> Any:
    if tag not in STORED_CLASSES:
        load_plugins()
    if tag not in STORED_CLASSES:
        raise ValueError(f"it holds an object tagged {tag!r}, which no installed package defines")
    return STORED_CLASSES[tag]
