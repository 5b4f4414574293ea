"""A text file as UTF-8 blocks of whole lines."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

lazy import chardet

from cuvee.errors import CuveeError
from cuvee.limits import MAX_LINE_BYTES, MAX_UNPACKED_BYTES, require_within
from cuvee.tables.files import File

BLOCK_BYTES = MAX_LINE_BYTES
"""Only the first line of a block of this size can be too long."""

LINE_END = re.compile(rb"\r\n|\n|\r")

_SAMPLE_BYTES = 1 << 20


@dataclass
class TextFile:
    """A text file that can be iterated over any number of times."""

    file: File
    encoding: str | None
    """If None, it is detected at the first byte that is not ASCII."""
    notes: list[str] = field(default_factory=list)

    def iter_blocks(self, size: int | None = None) -> Iterator[bytes]:
        """Yield blocks of about `size` bytes, each ending with a line feed."""
        remainder = b""
        for chunk in self.iter_chunks(size or BLOCK_BYTES):
            limit = MAX_LINE_BYTES - len(remainder.rpartition(b"\r")[2])
            if len(chunk) > limit and not LINE_END.search(chunk, 0, limit + 1):
                problem = f"has a line of more than {MAX_LINE_BYTES:,} bytes, the limit"
                raise CuveeError(f"{self.file.name} {problem}")
            if end := chunk.rfind(b"\n") + 1 or chunk.rfind(b"\r", 0, -1) + 1:
                line_feed = b"\n" * (chunk[end - 1 : end] == b"\r")
                yield b"".join([remainder, memoryview(chunk)[:end], line_feed])
                remainder = b""
            remainder += chunk[end:]
        if remainder := remainder.rstrip(b"\x1a"):  # The DOS end-of-file marker.
            yield remainder + b"\n"

    def iter_chunks(self, size: int) -> Iterator[bytes]:
        """Yield the content in UTF-8 without a byte-order mark, split at arbitrary offsets."""
        name, decoder, byte_count, is_last = self.file.name, None, 0, False
        with self.file.open() as stream:
            while not is_last:
                chunk = stream.read(size)
                is_first, is_last = byte_count == 0, len(chunk) < size
                if self.encoding is None and not chunk.isascii():
                    chunk += stream.read(_SAMPLE_BYTES) + stream.readline(MAX_LINE_BYTES)
                    self._detect_encoding(chunk)
                byte_count += len(chunk)
                require_within(byte_count, MAX_UNPACKED_BYTES, f"bytes in {name}")
                if self.encoding:
                    decoder = decoder or codecs.getincrementaldecoder(self.encoding)()
                    try:
                        chunk = decoder.decode(chunk, is_last).encode()
                    except UnicodeError:
                        message = f"{name} is not valid {self.encoding}; give --encoding"
                        raise CuveeError(message) from None
                yield chunk.removeprefix(codecs.BOM_UTF8) if is_first else chunk

    def _detect_encoding(self, chunk: bytes) -> None:
        # ASCII lines say nothing about the encoding, and would fill the library's sample.
        sample = b"".join(line for line in chunk.splitlines(keepends=True) if not line.isascii())
        detected = chardet.detect(sample, prefer_superset=True)["encoding"] or "utf-8"
        self.encoding = codecs.lookup(detected).name
        if not self.encoding.startswith("utf"):
            self.notes.append(f"Read {self.file.name} as {self.encoding} (--encoding).")
