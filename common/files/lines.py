"""Text files that may be too large for memory, a line at a time."""

import io
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from common.files.quoting import is_quoted, quoted_records
from common.files.text import ENCODING_ADVICE, encoding_of, opened
from common.runtime.errors import InputError

LONGEST_LINE = 1_000_000
LONGEST_ROW = 2**24
"""A table's line may hold several texts, and JSON may spend six characters on one."""
_SAMPLE_BYTES = 2**22
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


class Lines:
    """The lines of a plain or gzipped file, without their line ends. Each iteration reads them anew."""

    def __init__(self, path: Path, encoding: str | None = None, longest: int = LONGEST_LINE) -> None:
        """Detects `encoding` if it is None. A line of over `longest` characters is an error."""
        self._path, self._longest = path, longest
        with opened(path) as file:
            sample = _next_block(file)
            is_whole = len(sample) < _SAMPLE_BYTES
            if encoding is None and sample.isascii():
                sample += _block_with_accents(file)
        self._encoding = encoding_of(sample, path, is_whole, encoding)
        with_line_feed = "\n" in sample.decode(self._encoding, "ignore")
        self._line_end = "\n" if with_line_feed else "\r"

    def __iter__(self) -> Iterator[str]:
        path, encoding = self._path, self._encoding
        with opened(path) as file:
            # A bad byte becomes a lone surrogate, so that its line can be named.
            text = io.TextIOWrapper(file, encoding, "surrogateescape", self._line_end)  # type: ignore[type-var]
            # With a limit, a huge file without line ends can't fill the memory.
            read_line = partial(text.readline, self._longest + 2)
            try:
                for number, line in enumerate(iter(read_line, ""), 1):
                    if line == "\x1a":  # How DOS tools end a file.
                        return
                    line = line.rstrip("\r\n\x1a").lstrip("\ufeff")
                    if len(line) > self._longest:
                        raise InputError(f"{path}, line {number}: over {self._longest:,} characters")
                    if fault := _NOT_TEXT.search(line):
                        raise InputError(
                            f"{path}, line {number}: byte {ord(fault[0]) & 0xFF:#04x} is not"
                            f" {encoding.upper()}. The file is damaged, in another encoding, or not text."
                            f" {ENCODING_ADVICE}"
                        )
                    yield line
            except UnicodeError as error:
                raise InputError(
                    f"{path} is not valid {encoding.upper()}: {error}. {ENCODING_ADVICE}"
                ) from None


def _next_block(file: io.BufferedIOBase) -> bytes:
    # On to a line's end, so that it doesn't stop in the middle of a character.
    return file.read(_SAMPLE_BYTES) + file.readline(LONGEST_LINE)


def _block_with_accents(file: io.BufferedIOBase) -> bytes:
    """ASCII says nothing about an encoding, and a file's first accent may come late."""
    since_line_end = 0
    while since_line_end < LONGEST_ROW and (block := _next_block(file)):
        if not block.isascii():
            return block
        since_line_end = 0 if b"\n" in block or b"\r" in block else since_line_end + len(block)
    return b""


def read_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Streams the `Lines` of a file once."""
    yield from Lines(path, encoding)


def delimited_rows(
    path: Path, delimiter: str, encoding: str | None = None
) -> Iterator[tuple[int, list[str]]]:
    """Streams each row's line number and cells. Quotes are text, unless a spreadsheet has written them."""
    lines = Lines(path, encoding)
    if is_quoted(lines, delimiter):
        return ((number, cells) for number, cells, _ in quoted_records(lines, delimiter))
    return enumerate((line.split(delimiter) for line in lines), 1)
