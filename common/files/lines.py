"""Text files that may be too large for memory, a line at a time."""

import io
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from common.files.quoting import is_quoted_corpus, quoted_records
from common.files.text import ENCODING_ADVICE, encoding_of, opened
from common.runtime.errors import InputError

LONGEST_LINE = 1_000_000
_SAMPLE_BYTES = 2**22


def read_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Streams the lines of a plain or gzipped file, without their line ends.

    They are those of `read_text`, except that only the first 4 MiB are used to detect the encoding.
    """
    with opened(path) as file:
        # On to a line's end, so that the sample doesn't stop in the middle of a character.
        sample = file.read(_SAMPLE_BYTES) + file.readline(LONGEST_LINE)
        encoding = encoding_of(sample, path, len(sample) < _SAMPLE_BYTES, encoding)
        file.seek(0)
        try:
            line_end = "\n" if "\n" in sample.decode(encoding, "ignore") else "\r"
            # A bad byte becomes a lone surrogate, so that its line can be named.
            text = io.TextIOWrapper(file, encoding, "surrogateescape", line_end)  # type: ignore[type-var]
            # With a limit, a huge file without line ends can't fill the memory.
            read_line = partial(text.readline, LONGEST_LINE + 2)
            for number, line in enumerate(iter(read_line, ""), 1):
                if line == "\x1a":  # How DOS tools end a file.
                    return
                line = line.rstrip("\r\n\x1a").lstrip("\ufeff")
                if len(line) > LONGEST_LINE:
                    raise InputError(f"{path}, line {number}: over {LONGEST_LINE:,} characters")
                if fault := re.search("[\0\udc80-\udcff]", line):
                    raise InputError(
                        f"{path}, line {number}: byte {ord(fault[0]) & 0xFF:#04x} is not {encoding.upper()}."
                        f" The file is damaged or in another encoding. {ENCODING_ADVICE}"
                    )
                yield line
        except UnicodeError as error:
            raise InputError(f"{path} is not valid {encoding.upper()}: {error}. {ENCODING_ADVICE}") from None


def delimited_rows(
    path: Path, delimiter: str, encoding: str | None = None
) -> Iterator[tuple[int, list[str]]]:
    """Streams each row's line number and cells. Quotes are text, unless a spreadsheet has written them."""
    is_quoted = is_quoted_corpus(read_lines(path, encoding), delimiter)
    lines = read_lines(path, encoding)
    if is_quoted:
        return ((number, cells) for number, cells, _ in quoted_records(lines, delimiter))
    return enumerate((line.split(delimiter) for line in lines), 1)
