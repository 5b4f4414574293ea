"""The compact file: `Ratings` in a form that loads in seconds.

It is a zip archive, for the checksums and the compression. The manifest is a JSON tree of the
stored objects, whose arrays are separate members. CSR indices are stored as differences and ratings
as indices into the scale, with one member for each byte position, which compresses best.
"""

import json
import os
import zipfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from cuvee.arrays import Ints, Longs, compute_offsets
from cuvee.compute.kernel import kernel
from cuvee.compute.memory import require_memory
from cuvee.compute.threads import over, parallel_map, spans, split_rows_by_nnz
from cuvee.data.attributes import SideFeatures
from cuvee.data.csr import CSRPattern
from cuvee.data.events import EventLog, Events
from cuvee.data.ids import IdMap
from cuvee.data.ratings import Ratings
from cuvee.errors import CuveeError
from cuvee.stored import STORED_CLASSES, Stored, get_field_keys
from cuvee.tables.messages import escape_unprintable
from cuvee.tables.output import check_output, write_atomically
from cuvee.tables.sources import wrap_read_errors
from cuvee.verification import verify_object

SUFFIX = ".ratings"
FORMAT_VERSION = 2

_MANIFEST = "cuvee-ratings.json"
_CHUNK_SIZE = 1 << 22
_SERIES_DTYPES = {"Int64": pl.Int64, "UInt64": pl.UInt64, "String": pl.String}


def save_compact(ratings: Ratings, path: str | os.PathLike[str]) -> None:
    """Save `ratings` for `read` to load. The file is readable only by its owner.

    Raises:
        CuveeError: `path` does not end in `.ratings`, or cannot be written.
    """
    check_output(path, suffixes=[SUFFIX])
    with (
        write_atomically(path, private=True) as temporary_path,
        zipfile.ZipFile(temporary_path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
    ):
        writer = _Writer(archive)
        writer.write_json(_MANIFEST, {"format": FORMAT_VERSION})
        writer.write_json("tree", writer.encode(ratings, ""))
        # No checksum covers the archive's directory, so a lost member would go unnoticed.
        writer.write_json("members", archive.namelist())


def load_compact(source: Any) -> Ratings | None:
    """Return the content of a compact file, or None if `source` is anything else."""
    if not isinstance(source, str | os.PathLike):
        return None
    path, name = Path(source).expanduser(), escape_unprintable(source)
    if not os.path.isfile(path):  # noqa: PTH113 (unlike Path's, never raises)
        return None
    with wrap_read_errors(name), path.open("rb") as file:
        prefix = file.read(64)
        if not (prefix.startswith(b"PK\x03\x04") and _MANIFEST.encode() in prefix):
            return None
        try:
            return _Reader(zipfile.ZipFile(file)).read_ratings(name)
        except CuveeError:
            raise
        except (LookupError, TypeError, ValueError, OverflowError) as error:
            raise CuveeError(f"cannot read {name}: it is damaged") from error


@dataclass(frozen=True)
class _Writer:
    archive: zipfile.ZipFile

    def encode(self, value: Any, name: str) -> Any:
        """Return the JSON node of `value`, and write its arrays to members under `name`."""
        match value:
            case CSRPattern():
                gaps = np.diff(value.indices, prepend=np.int32(0))
                row_starts = value.offsets[:-1][value.counts > 0]
                gaps[row_starts] = value.indices[row_starts]
                self._write_array(f"{name}.counts", value.counts.astype(np.int32))
                self._write_array(f"{name}.gaps", gaps)
                return {"csr": name, "column_count": int(value.column_count)}
            case Stored():
                return {"class": value.stored_tag, "fields": self._encode_fields(value, name)}
            case np.ndarray():
                self._write_array(name, value)
                return {"array": name, "dtype": value.dtype.name, "shape": value.shape}
            case pl.Series():
                return {"series": value.to_list(), "dtype": str(value.dtype)}
            case dict():
                items = enumerate(value.items())
                return {"dict": {key: self.encode(each, f"{name}.{n}") for n, (key, each) in items}}
            case tuple():
                return [self.encode(each, f"{name}.{n}") for n, each in enumerate(value)]
        return value

    def write_json(self, name: str, content: Any) -> None:
        with self.archive.open(name, "w", force_zip64=True) as member:
            member.write(json.dumps(content, separators=(",", ":")).encode())

    def _encode_fields(self, stored: Any, name: str) -> dict[str, Any]:
        prefix, fields = f"{name}." if name else "", {}
        for field, key in get_field_keys(stored.__class__).items():
            value = getattr(stored, field)
            if field == "value" and isinstance(stored, Ratings) and stored.levels is not None:
                steps = np.empty(len(value), np.uint8)
                for start, stop in spans(len(value), _CHUNK_SIZE):
                    steps[start:stop] = np.searchsorted(stored.levels, value[start:stop])
                arrays = {"levels": stored.levels, "steps": steps}
                fields[key] = {part: self.encode(arrays[part], prefix + part) for part in arrays}
            else:
                fields[key] = self.encode(value, prefix + key)
        return fields

    def _write_array(self, name: str, values: np.ndarray) -> None:
        planes = values.ravel().view(np.uint8).reshape(-1, values.itemsize).T
        for index, plane in enumerate(planes):
            if index == 0 or plane.any():
                with self.archive.open(f"{name}/{index}", "w", force_zip64=True) as member:
                    for start, stop in spans(len(plane), _CHUNK_SIZE):
                        member.write(plane[start:stop].tobytes())


@dataclass(frozen=True)
class _Reader:
    archive: zipfile.ZipFile

    def read_ratings(self, name: str) -> Ratings:
        """Decode the file and verify every size and index, because kernels do not check them."""
        manifest, members = self._read_json(_MANIFEST), self.archive.infolist()
        if manifest["format"] > FORMAT_VERSION:
            raise CuveeError(f"{name} was saved by a newer version of Cuvee")
        if [*self._read_json("members"), "members"] != self.archive.namelist():
            raise ValueError("the archive's members differ from their list")
        require_memory(4 * sum(member.file_size for member in members), f"loading {name}")
        is_format_1 = manifest["format"] == 1
        ratings = (
            self._read_format_1(manifest) if is_format_1 else self._decode(self._read_json("tree"))
        )
        verify_object(ratings)
        if not isinstance(ratings, Ratings) or not np.isfinite(ratings.value).all():
            raise ValueError("expected ratings with finite values")
        return replace(ratings, notes=tuple(map(escape_unprintable, ratings.notes)))

    def _decode(self, node: Any) -> Any:
        match node:
            case {"class": tag, "fields": dict(fields)}:
                stored_class: Any = STORED_CLASSES[tag]
                names = {key: name for name, key in get_field_keys(stored_class).items()}
                return stored_class(**{names[key]: self._decode(fields[key]) for key in fields})
            case {"csr": name, "column_count": int(column_count)}:
                return self._read_csr(name, column_count)
            case {"array": name, "dtype": dtype, "shape": shape} if np.dtype(dtype).kind in "biuf":
                return self._read_array(name, dtype).reshape(shape)
            case {"levels": levels, "steps": steps}:
                return _look_up_levels(self._decode(levels), self._decode(steps))
            case {"series": values, "dtype": dtype}:
                return pl.Series(values, dtype=_SERIES_DTYPES[dtype])
            case {"dict": dict(entries)}:
                return {key: self._decode(value) for key, value in entries.items()}
        return tuple(map(self._decode, node)) if isinstance(node, list) else node

    def _read_format_1(self, manifest: dict[str, Any]) -> Ratings:
        members = {member.partition("/")[0] for member in self.archive.namelist()}

        def read_optional(name: str, dtype: str) -> Any:
            return self._read_array(name, dtype) if name in members else None

        def read_side_features(side: str) -> SideFeatures | None:
            if (source := read_optional(f"{side}.source", "int32")) is None:
                return None
            titles = self._read_json(f"{side}.titles") if f"{side}.titles" in members else None
            return SideFeatures(
                self._read_csr(f"{side}.features", len(source)),
                self._read_array(f"{side}.weight", "float32"),
                source,
                None if titles is None else pl.Series(titles, dtype=pl.String),
                read_optional(f"{side}.year", "float32"),
            )

        users, items = (
            IdMap(pl.Series(ids, dtype=_SERIES_DTYPES[dtype]))
            for dtype, ids in map(self._read_json, ("users", "items"))
        )
        rows, value, log = (
            self._read_csr("rows", len(items)),
            read_optional("value", "float32"),
            None,
        )
        if (levels := read_optional("levels", "float32")) is not None:
            value = _look_up_levels(levels, self._read_array("steps", "uint8"))
        if (counts := read_optional("occurrences.counts", "int32")) is not None:
            event_values = self._read_array("occurrences.value", "float32")
            if counts.sum(dtype=np.int64) != len(event_values):
                raise ValueError("the event counts do not sum to the number of events")
            user, item = rows.row_index.repeat(counts), rows.indices.repeat(counts)
            events = Events(user, item, event_values, self._read_array("occurrences.time", "int32"))
            log = EventLog.from_events(events, len(users))
        return Ratings(
            users,
            items,
            rows,
            value,
            read_optional("time", "int32"),
            manifest["kind"],
            events=log,
            hidden=self._read_csr("hidden", len(items)) if "hidden.counts" in members else None,
            user_attributes=read_side_features("users"),
            item_attributes=read_side_features("items"),
            notes=tuple(manifest["notes"]),
        )

    def _read_csr(self, name: str, column_count: int) -> CSRPattern:
        counts, indices = (
            self._read_array(f"{name}.{part}", "int32") for part in ("counts", "gaps")
        )
        offsets = compute_offsets(counts)
        if (counts < 0).any() or offsets[-1] != len(indices):
            raise ValueError(f"the row lengths of {name} do not sum to its size")
        row_ranges = split_rows_by_nnz(offsets, _CHUNK_SIZE)
        if not all(over(row_ranges, _accumulate_gaps, offsets, indices, column_count)):
            raise ValueError(f"the indices of {name} are unsorted or out of range")
        return CSRPattern(offsets, indices, column_count)

    def _read_array(self, name: str, dtype: str) -> np.ndarray:
        values = np.zeros(self.archive.getinfo(f"{name}/0").file_size, dtype)
        planes = values.view(np.uint8).reshape(-1, values.itemsize).T

        def read_plane(index: int) -> None:
            with members[index] as member:
                for start, stop in spans(len(values), _CHUNK_SIZE):
                    chunk = np.frombuffer(member.read(stop - start), np.uint8)
                    planes[index, start:stop] = chunk.reshape(stop - start)

        # Reading members is thread-safe, but opening them is not.
        indices = [n for n in range(values.itemsize) if f"{name}/{n}" in self.archive.namelist()]
        members = {index: self.archive.open(f"{name}/{index}") for index in indices}
        parallel_map(read_plane, indices)
        return values

    def _read_json(self, name: str) -> Any:
        return json.loads(self.archive.read(name))


def _look_up_levels(levels: np.ndarray, steps: np.ndarray) -> np.ndarray:
    values = np.empty(len(steps), np.float32)
    over(spans(len(steps), _CHUNK_SIZE), lambda a, b: levels.take(steps[a:b], out=values[a:b]))
    return values


@kernel
def _accumulate_gaps(start: int, stop: int, offsets: Longs, indices: Ints, limit: int) -> bool:
    """Convert differences to indices in place. Return whether they increase up to `limit`."""
    for row in range(start, stop):
        total = 0
        for entry in range(offsets[row], offsets[row + 1]):
            total += indices[entry]
            if total >= limit or indices[entry] < (entry > offsets[row]):
                return False
            indices[entry] = total
    return True
