"""Text files in the encodings that people's tools write."""

import codecs
import gzip
import io
import logging
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from common.runtime.errors import InputError

log = logging.getLogger(__name__)

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


@contextmanager
def opened(path: Path) -> Iterator[io.BufferedIOBase]:
    """A plain or gzipped file, told apart by content."""
    try:
        with path.open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path}: the gzip data is damaged or cut short ({error})") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def read_bytes(path: Path) -> bytes:
    with opened(path) as file:
        return file.read()


def read_text(path: Path) -> str:
    """The text of a plain or gzipped file in UTF-8, -16, -32 or Windows-1252, with \\n as its line end."""
    raw = read_bytes(path)
    # A mark may come twice, and Ctrl-Z is how DOS tools end a file.
    text = raw.decode(encoding_of(raw, path)).lstrip("\ufeff").removesuffix("\x1a")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{path}, line {line}: a NUL byte, so this is not a text file")
    if "\n" not in text:
        return text.replace("\r", "\n")
    return re.sub("\r+\n", "\n", text) if "\r" in text else text


def split_lines(text: str) -> list[str]:
    """Only a line feed ends a line. str.splitlines would also split at U+2028 and others inside one."""
    return text.removesuffix("\n").split("\n") if text else []


def encoding_of(raw: bytes, path: Path, is_whole: bool = True) -> str:
    """Of a file, or of one that begins with these bytes."""
    if raw.startswith(b"PK\x03\x04"):
        raise InputError(f"{path} is a zip archive or a workbook, not text. Unpack it, or save it as CSV.")
    marked = next((name for mark, name in _MARKS if raw.startswith(mark)), None) or _unmarked_utf16(raw)
    try:
        codecs.getincrementaldecoder(marked or "utf-8")().decode(raw, final=is_whole)
    except UnicodeDecodeError as error:
        if not marked and _windows_1252(raw):
            log.warning("%s is not UTF-8; reading it as Windows-1252", path)
            return "cp1252"
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise InputError(
            f"{path}, line {line}: byte {error.object[error.start]:#04x} is not valid"
            f" {error.encoding.upper()}. The file is damaged or in another encoding; save it as UTF-8."
        ) from None
    return marked or "utf-8"


def _unmarked_utf16(raw: bytes) -> str | None:
    """Spaces, digits and line ends put a zero in every second byte."""
    sample = raw[:4096]
    even, odd = sample[0::2].count(0), sample[1::2].count(0)
    if max(even, odd) <= len(sample) // 20 or 4 * min(even, odd) > max(even, odd):
        return None
    return "utf-16-le" if odd > even else "utf-16-be"


def _windows_1252(raw: bytes) -> str | None:
    """Nearly any bytes decode as Windows-1252, so they must also look like Western text."""
    has_utf8 = not raw.decode("utf-8", "ignore").isascii()
    in_long_runs = sum(map(len, re.findall(rb"[\x80-\xff]{4,}", raw)))
    if has_utf8 or in_long_runs > len(raw) // 20:
        return None
    try:
        return raw.decode("cp1252")
    except UnicodeDecodeError:
        return None
