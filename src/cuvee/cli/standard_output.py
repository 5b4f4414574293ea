"""Standard output that neither fails on a character nor truncates silently."""

import io
import os
import sys
from contextlib import suppress


def configure_standard_output() -> None:
    """Escape characters that the encoding lacks, and raise `OSError` on an incomplete write."""
    if not isinstance(stream := sys.stdout, io.TextIOWrapper):
        return
    if isinstance(stream.buffer, io.RawIOBase):
        # With PYTHONUNBUFFERED, a write to a nearly full disk returns a short count, which
        # `print` ignores. A buffered writer retries, and so receives the error.
        encoding = stream.encoding
        buffer = io.BufferedWriter(io.FileIO(stream.fileno(), "w", closefd=False))
        sys.stdout = stream = io.TextIOWrapper(buffer, encoding, line_buffering=True)
    stream.reconfigure(errors="backslashreplace")


def discard_unwritable_output() -> None:
    """After a failure, keep the interpreter's final flush from replacing the exit status."""
    try:
        sys.stdout.flush()
    except OSError:
        with suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
