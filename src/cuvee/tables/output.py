"""Atomic file output, which never overwrites an input."""

import glob
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

lazy from filelock import FileLock, Timeout

from cuvee import progress
from cuvee.databases.url import parse_database_url, redact_passwords
from cuvee.errors import CuveeError
from cuvee.tables.messages import escape_unprintable
lazy from cuvee.tables.files import is_table_name

_OWNER_ONLY_MODE = 0o600


@contextmanager
def write_atomically(path: str | os.PathLike[str], *, private: bool = False) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block ends without an exception.

    The temporary file lies in a directory that only its owner can enter. If the process is
    killed, the next write to `path` deletes that directory.

    Args:
        path: The file to write. A symbolic link is followed.
        private: Give a new file the mode 0600. An existing file always keeps its mode.

    Raises:
        CuveeError: The file cannot be written. Its previous content is intact.
    """
    target = Path(os.path.realpath(path))
    directory = _get_sibling_path(target, "part")
    with lock_output(path), _report_write_errors(path):
        _remove_temporary_files(target)
        directory.mkdir(0o700)
        try:
            temporary_path = directory / "content"
            temporary_path.touch()
            yield temporary_path
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, temporary_path)
            elif private:
                temporary_path.chmod(_OWNER_ONLY_MODE)
            temporary_path.replace(target)
        finally:
            shutil.rmtree(directory, ignore_errors=True)


@contextmanager
def lock_output(path: str | os.PathLike[str]) -> Iterator[None]:
    """Block until no other process or thread writes `path`, and exclude them within the block.

    Hold it from loading a file until saving it, so that no concurrent change is lost. The lock is
    reentrant, and the operating system releases it if the process is killed.
    """
    target = Path(os.path.realpath(path))
    lock_path = _get_sibling_path(target, "lock")
    with _report_write_errors(path):
        _require_replaceable(target, path)
        lock = FileLock(lock_path, is_singleton=True)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            progress.log_message(
                f"Waiting for another process that writes {escape_unprintable(path)}."
            )
            lock.acquire()
    try:
        yield
    finally:
        if lock.lock_counter == 1:
            with suppress(OSError):  # A waiter detects that the file was unlinked, and retries.
                lock_path.unlink()
        lock.release()


def check_output(
    path: str | os.PathLike[str],
    inputs: Iterable[object] = (),
    suffixes: Sequence[str] | None = None,
) -> None:
    """Reject an output file before any work is done.

    Raises:
        CuveeError: `path` is not writable, is one of `inputs` or has none of `suffixes`.
    """
    target = Path(os.path.realpath(path))
    if suffixes and Path(path).suffix.lower() not in suffixes:
        raise _create_write_error(path, f"its name must end in {' or '.join(suffixes)}")
    with _report_write_errors(path):
        _require_replaceable(target, path)
        for source in inputs:
            if url := parse_database_url(source):
                source = url.target if url.dialect == "sqlite" else None
            if isinstance(source, str | os.PathLike) and _is_input(target, Path(source)):
                raise _create_write_error(path, f"that would overwrite the input {source}")
        tempfile.TemporaryFile(dir=target.parent).close()


def _is_input(target: Path, source: Path) -> bool:
    if not (target.exists() and source.exists()):
        return False
    if source.is_dir():
        return target.is_relative_to(source.resolve()) and is_table_name(target.name)
    return target.samefile(source)


def _require_replaceable(target: Path, path: str | os.PathLike[str]) -> None:
    if not target.parent.is_dir():
        raise _create_write_error(path, f"there is no directory {Path(path).parent}")
    if target.exists() and not target.is_file():
        reason = "it is a directory" if target.is_dir() else "it is not a regular file"
        raise _create_write_error(path, reason)
    if target.exists() and not os.access(target, os.W_OK):
        raise _create_write_error(path, "it is read-only")


def _get_sibling_path(target: Path, suffix: str) -> Path:
    """Return a hidden path that is unique to `target`, and short enough for any file system."""
    digest = hashlib.sha256(os.fsencode(target.name)).hexdigest()[:8]
    return target.parent / f".{target.name[:40]}.{digest}.{suffix}"


def _remove_temporary_files(target: Path) -> None:
    """Delete what killed processes left, which may hold the data of users erased since."""
    shutil.rmtree(_get_sibling_path(target, "part"), ignore_errors=True)
    # Version 0.1 wrote to regular files with random names.
    for path in target.parent.glob(f".{glob.escape(target.name[:40])}.{'[0-9a-f]' * 8}.part"):
        if path.is_file():
            path.unlink(missing_ok=True)


@contextmanager
def _report_write_errors(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _create_write_error(path, error.strerror or str(error)) from error


def _create_write_error(path: str | os.PathLike[str], reason: str) -> CuveeError:
    return CuveeError(
        escape_unprintable(redact_passwords(f"cannot write {os.fspath(path)}: {reason}"))
    )
