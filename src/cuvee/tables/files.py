"""Listing the files at a path: in a directory or an archive, compressed or not."""

import os
import re
import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from compression import bz2, gzip, lzma, zstd
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any, Self

from cuvee.errors import CuveeError
from cuvee.limits import MAX_UNPACKED_BYTES, require_within
from cuvee.tables.messages import escape_unprintable

_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b\x08": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"\x28\xb5\x2f\xfd": zstd.open,
}
_WORKBOOK_MEMBERS = {"[Content_Types].xml", "mimetype", "xl/workbook.xml"}
_ARCHIVE_NAME = re.compile(r"(?i)\.(zip|tar|tgz|tar\.(gz|bz2|xz|zst))$")
_TABLE_NAME = re.compile(
    r"(.+\.([ctp]sv|tab|txt|dat|data|inter|parquet|pq|arrows?|ipc|feather|(nd)?jsonl?|xls[xmb]?|ods)"
    r"|(part-|data_\d|\d{4})[^.]*)(\.(gz|bz2|xz|zst))?"  # The parts that Spark and Hive write.
)
_IGNORED_NAME = re.compile(r"(^|/)(\.[^./]|_(?![^/]*=)|~\$|readme|licen[cs]e)")
_TRANSACTION_LOG = re.compile(r"(^|/)(_delta_log|\.hoodie|metadata/[^/]*\.metadata\.json)(/|$)")
_MAX_ARCHIVE_DEPTH = 2


@dataclass(frozen=True)
class File:
    """A file or an archive member, which can be opened any number of times."""

    name: str
    size: int
    open_raw: Callable[[], IO[bytes]]
    path: Path | None = None
    """None for a member of a zip archive."""

    @classmethod
    def from_path(cls, path: Path, name: str) -> Self:
        size = path.stat().st_size
        return cls(escape_unprintable(name), size, lambda: path.open("rb"), path.absolute())

    @property
    def base_name(self) -> str:
        return self.name.replace("\\", "/").rpartition("/")[2].lower()

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Open the decompressed content."""
        with self.open_raw() as stream:
            prefix = stream.read(10)
            stream.seek(0)
            openers = (call for magic, call in _DECOMPRESSORS.items() if re.match(magic, prefix))
            yield next(openers, lambda raw: raw)(stream)

    @cached_property
    def prefix(self) -> bytes:
        """The first bytes of the content, which identify its format."""
        with self.open() as stream:
            return stream.read(512)

    def extract_to_disk(self, cleanup: ExitStack) -> Path:
        """Return the path of the decompressed content, for formats that need random access."""
        with self.open_raw() as raw, self.open() as stream:
            if self.path and raw.read(512) == self.prefix:
                return self.path
            return _copy_stream(stream, self.name, cleanup)


def find_files(path: Path, cleanup: ExitStack) -> list[File]:
    """Return the file at `path`, or the tables in that directory or archive, in natural order."""
    name = escape_unprintable(path)
    if not path.exists():
        raise CuveeError(f"there is no file or directory {name}")
    if path.is_dir():
        files = [File.from_path(each, str(each)) for each in list_data_files(path)]
        # An archive next to other files is usually their source. The Netflix Prize's is not.
        if not any(file.base_name.startswith("training_set.") for file in files):
            files = [file for file in files if not _ARCHIVE_NAME.search(file.name)] or files
    elif path.is_file():
        files = [File.from_path(path, name)]
    else:
        with path.open("rb") as pipe:  # It can be read only once.
            files = [File.from_path(_copy_stream(pipe, name, cleanup), name)]
    if not (files := [member for file in files for member in _unpack(file, cleanup)]):
        raise CuveeError(f"{name} holds no tables")
    return sorted(files, key=lambda file: _get_natural_key(file.name))


def list_data_files(directory: Path) -> list[Path]:
    """Return the tables and archives below `directory` in natural order, without opening them.

    Raises:
        CuveeError: The directory contains, or is part of, a table with a transaction log.
    """
    names = [path.relative_to(directory).as_posix() for path in directory.rglob("*")]
    if any(os.path.isdir(each / "_delta_log") for each in directory.resolve().parents):  # noqa: PTH112
        names = ["_delta_log"]
    names = [name for name in names if _is_data_name(name, str(directory))]
    paths = (directory / name for name in sorted(names, key=_get_natural_key))
    return [path for path in paths if path.is_file()]


def is_table_name(name: str) -> bool:
    """Whether a file with this relative path in a directory or an archive is read as a table."""
    name = name.lower()
    return bool(_TABLE_NAME.fullmatch(name.rpartition("/")[2])) and not _IGNORED_NAME.search(name)


def _is_data_name(name: str, container: str) -> bool:
    """Whether `name` is a table or an archive. Raises if it is part of a transaction log."""
    if _TRANSACTION_LOG.search(name):
        raise CuveeError(
            f"{escape_unprintable(container)} holds a Delta Lake, Iceberg or Hudi table, whose "
            "files include deleted rows; export its current snapshot to Parquet, or pass it as a "
            "data frame, such as polars.scan_delta(path)"
        )
    return is_table_name(_ARCHIVE_NAME.sub(".csv", name))


def _get_natural_key(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


def _unpack(file: File, cleanup: ExitStack, depth: int = 0) -> list[File]:
    """Return the tables in `file` if it is an archive, and otherwise `file` itself."""
    if file.prefix.startswith((b"7z\xbc\xaf", b"Rar!\x1a")):
        raise CuveeError(f"{file.name} is packed with 7-Zip or RAR; unpack it first")
    if file.prefix.startswith(b"PK\x03\x04"):
        archive = cleanup.enter_context(zipfile.ZipFile(file.extract_to_disk(cleanup)))
        if _WORKBOOK_MEMBERS & set(archive.namelist()):
            return [file]
        members = list(_iter_zip_members(archive, file.name))
        require_within(sum(m.size for m in members), MAX_UNPACKED_BYTES, f"bytes in {file.name}")
    elif file.prefix[257:263] in (b"ustar\0", b"ustar ") and b"\0" in file.prefix:
        members = list(_iter_tar_members(file, cleanup))
    else:
        return [file]
    if depth == _MAX_ARCHIVE_DEPTH:
        raise CuveeError(f"{file.name} is nested too deep in other archives; unpack it first")
    return [nested for member in members for nested in _unpack(member, cleanup, depth + 1)]


def _iter_zip_members(archive: zipfile.ZipFile, name: str) -> Iterator[File]:
    for member in archive.infolist():
        if _is_data_name(member.filename, name) and not member.is_dir():
            member_name = escape_unprintable(f"{name}/{member.filename}")
            yield File(member_name, member.file_size, partial(archive.open, member))


def _iter_tar_members(file: File, cleanup: ExitStack) -> Iterator[File]:
    """A compressed tar has no random access, so members are extracted, under generated names."""
    with file.open() as stream, tarfile.open(fileobj=stream, mode="r|") as archive:
        for member in archive:
            require_within(member.offset + member.size, MAX_UNPACKED_BYTES, f"bytes in {file.name}")
            content = archive.extractfile(member) if member.isfile() else None
            if _is_data_name(member.name, file.name) and content:
                name = f"{file.name}/{member.name}"
                yield File.from_path(_copy_stream(content, name, cleanup), name)
        stream.read(1 << 24)  # The checksum follows the final padding.


def _copy_stream(stream: IO[bytes], name: str, cleanup: ExitStack) -> Path:
    """Return the path of a temporary copy of `stream`, which is deleted when `cleanup` exits."""

    def delete_copy() -> None:
        with suppress(OSError):  # Windows cannot delete a file that is still mapped.
            Path(copy.name).unlink()

    with tempfile.NamedTemporaryFile(prefix="cuvee-", delete=False) as copy:
        cleanup.callback(delete_copy)
        limit = min(MAX_UNPACKED_BYTES, shutil.disk_usage(copy.name).free * 9 // 10)
        while chunk := stream.read(1 << 20):
            require_within(copy.tell() + len(chunk), limit, f"bytes in {escape_unprintable(name)}")
            copy.write(chunk)
    return Path(copy.name)
