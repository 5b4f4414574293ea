"""Saving and loading model files."""

import hashlib
import json
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from cuvee.errors import CuveeError
from cuvee.store.codec import Document, decode_document, encode_document
from cuvee.store.compression import compress_arrays, decompress_arrays
from cuvee.store.migrations import FORMAT, migrate_document
from cuvee.stored import Stored
from cuvee.tables.output import write_atomically
from cuvee.verification import verify_object

_METADATA_KEY = "cuvee"
_MALFORMED_DATA_ERRORS = (
    ValueError,
    TypeError,
    LookupError,
    ArithmeticError,
    AttributeError,
    RecursionError,
)


def save(stored: Stored, path: str | PathLike[str], *, verify: bool = False) -> None:
    """Write `stored` to `path` atomically. A new file is readable by its owner only.

    With `verify`, raise CuveeError instead of writing a file that `load` would reject.
    """
    if verify:
        try:
            verify_object(stored)
        except ValueError as error:
            raise CuveeError(f"cannot write {path}: {error}") from None
    write_document(encode_document(stored), path)


def write_document(document: Document, path: str | PathLike[str]) -> None:
    """Write `document` in the current format, with its checksum."""
    tensors, encodings = compress_arrays(document.arrays)
    header = {
        "format": FORMAT,
        "sha256": compute_checksum(document),
        "objects": document.objects,
        "compressed": encodings,
    }
    with write_atomically(path, private=True) as temporary_path:
        try:
            save_file(tensors, temporary_path, {_METADATA_KEY: json.dumps(header)})
        except SafetensorError as error:
            raise CuveeError(f"cannot write {path}: {error}") from None


def load[Root: Stored](path: str | PathLike[str], root_class: type[Root]) -> Root:
    """Read and verify a file that holds a `root_class`. No code from the file can run.

    Raises:
        CuveeError: The file is missing, truncated, altered, of a newer format, or too large for
            the free memory.
    """
    version, header, tensors = _read_file(path)
    if version > FORMAT:
        raise CuveeError(
            f"{path} has format {version}, and this Cuvee reads up to {FORMAT}: upgrade Cuvee"
        )
    try:
        arrays = decompress_arrays(tensors, header.get("compressed", {}))
        del tensors
        document = Document(header["objects"], arrays)
        if version < 1 or header["sha256"] != compute_checksum(document):
            raise ValueError("the checksum does not match, so it was altered or damaged")
        stored = decode_document(migrate_document(document, version))
        if not isinstance(stored, root_class):
            raise ValueError(f"it holds a {type(stored).__name__}, not a {root_class.__name__}")
        verify_object(stored)
    except (*_MALFORMED_DATA_ERRORS, pl.exceptions.PolarsError) as error:
        raise CuveeError(f"{path} cannot be loaded: {error}") from None
    return stored


def compute_fingerprint(stored: Stored) -> str:
    """Return a digest of everything that `stored` holds."""
    return compute_checksum(encode_document(stored))


def compute_checksum(document: Document) -> str:
    """Return the SHA-256 of the objects, and of each array's name, type, shape and bytes."""
    digest = hashlib.sha256(json.dumps(document.objects).encode())
    for name, array in sorted(document.arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(array.reshape(-1).data)
    return digest.hexdigest()


def _read_file(path: str | PathLike[str]) -> tuple[int, dict[str, Any], dict[str, np.ndarray]]:
    """Return the format number, the header and the tensors."""
    if not Path(path).is_file():
        raise CuveeError(f"{path}: no such file")
    try:
        # A memory map would raise SIGBUS if another process truncated the file meanwhile.
        with safe_open(path, "numpy", backend="pread") as file:
            header = json.loads((file.metadata() or {})[_METADATA_KEY])
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        return int(header["format"]), header, tensors
    except OSError as error:
        raise CuveeError(f"cannot read {path}: {error}") from None
    except (SafetensorError, *_MALFORMED_DATA_ERRORS):
        raise CuveeError(
            f"{path} is not a Cuvee model file, or it is truncated or damaged"
        ) from None
