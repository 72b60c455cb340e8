"""Turns a plain or gzipped file into text. chardet detects the encoding, unless the caller names it."""

import codecs
import gzip
import io
import logging
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

from common.runtime.errors import InputError

log = logging.getLogger(__name__)

ENCODING_ADVICE = "Save it as UTF-8, or if it is a data file, name its encoding with --encoding."

# What today's editors and spreadsheets write. With DOS, Mac and mainframe code pages among the candidates,
# chardet misreads English that has only a few accents. --encoding takes any that Python knows.
_CANDIDATES = (
    *("ascii", "utf-8", "utf-8-sig"),
    *(f"utf-{bits}{order}" for bits in (16, 32) for order in ("", "-le", "-be")),
    *(f"cp{page}" for page in (874, 932, 949, *range(1250, 1259))),
    *("iso8859-2", "koi8-r", "koi8-u", "big5hkscs", "euc_jis_2004", "gb18030"),
)
# Of the ASCII before the first accent. Much more, and an English beginning outvotes a few Czech lines.
_CONTEXT_BYTES = 128


@contextmanager
def opened(path: Path) -> Iterator[io.BufferedIOBase]:
    """Opens a file for reading bytes, and decompresses it if its content is gzip, whatever its name."""
    try:
        with path.open("rb") as file:
            is_gzip = file.peek(2).startswith(b"\x1f\x8b")
            yield gzip.GzipFile(fileobj=file) if is_gzip else file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path}: the gzip data is damaged or cut short ({error})") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def read_bytes(path: Path) -> bytes:
    """The whole content of a plain or gzipped file."""
    with opened(path) as file:
        return file.read()


def read_text(path: Path, encoding: str | None = None) -> str:
    """The text of a plain or gzipped file, with \\n as its line end. Detects `encoding` if it is None."""
    raw = read_bytes(path)
    text = raw.decode(encoding_of(raw, path, encoding=encoding))
    # A byte order mark may come twice, and Ctrl-Z is how DOS tools end a file.
    text = text.lstrip("\ufeff").removesuffix("\x1a")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{path}, line {line}: a NUL byte, so this is not a text file. {ENCODING_ADVICE}")
    if "\n" not in text:  # Classic Mac OS ends its lines with a carriage return alone.
        return text.replace("\r", "\n")
    return re.sub("\r+\n", "\n", text) if "\r" in text else text


def split_lines(text: str) -> list[str]:
    """Only a line feed ends a line. str.splitlines would also split at U+2028 and others inside one."""
    return text.removesuffix("\n").split("\n") if text else []


def encoding_of(raw: bytes, path: Path, is_whole: bool = True, encoding: str | None = None) -> str:
    """The name of a codec that decodes `raw` without an error.

    Args:
        raw: The file's bytes, or its first bytes if not `is_whole`.
        path: Names the file in messages.
        is_whole: If false, `raw` may end in the middle of a character.
        encoding: The user's choice, which is checked instead of detecting one.
    """
    if raw.startswith(b"PK\x03\x04"):
        raise InputError(f"{path} is a zip archive or a workbook, not text. Unpack it, or save it as CSV.")
    if encoding is not None:
        _check_name(encoding)
        _check_decodes(raw, encoding, path, is_whole)
        return encoding

    detected = _detect(raw, path)
    _check_decodes(raw, detected, path, is_whole)
    if not detected.startswith("utf"):
        # Any bytes are valid in some code page, so one damaged byte would garble a UTF-8 file's every accent.
        if _is_mostly_utf8(raw):
            _check_decodes(raw, "utf-8", path, is_whole)
        log.warning("%s is not UTF-8; reading it as %s. For data, --encoding overrules this.", path, detected)
    return detected


def encoding_key(encoding: str | None) -> str:
    """For the key of a cache that is built from text files. Another chardet may detect differently."""
    return f"chardet {version('chardet')}" if encoding is None else encoding


def _detect(raw: bytes, path: Path) -> str:
    # ASCII leaves nothing to detect, and is read as UTF-8 because `raw` may be only a file's beginning.
    if raw.isascii() and b"\0" not in raw:
        return "utf-8"
    import chardet  # Takes 0.1 s, which a command that reads only an ASCII config need not spend.

    # chardet scores only the first 16 KB that it is given, so those must hold the accented letters.
    first_accent = re.search(rb"[\x80-\xff]", raw)
    start = max(0, first_accent.start() - _CONTEXT_BYTES) if first_accent else 0
    sample = raw[start - start % 4 :]  # In whole units of UTF-16 and UTF-32.
    found = chardet.detect(
        sample,
        max_bytes=len(sample),
        include_encodings=_CANDIDATES,
        no_match_encoding=None,
        compat_names=False,
    )
    if found["encoding"] is None:
        raise InputError(f"{path} is not a text file, or not in a usual encoding. {ENCODING_ADVICE}")
    return found["encoding"]


def _check_name(encoding: str) -> None:
    try:
        "a".encode(encoding)  # Unlike codecs.lookup, this also refuses base64 and its like.
    except (LookupError, ValueError):
        raise InputError(
            f"--encoding {encoding!r} is not a text encoding. Examples: utf-8, cp1252, cp1250, shift_jis."
        ) from None


def _check_decodes(raw: bytes, encoding: str, path: Path, is_whole: bool) -> None:
    try:
        codecs.getincrementaldecoder(encoding)().decode(raw, final=is_whole)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, "replace").count("\n") + 1
        raise InputError(
            f"{path}, line {line}: byte {error.object[error.start]:#04x} is not valid {encoding.upper()}."
            f" The file is damaged or in another encoding. {ENCODING_ADVICE}"
        ) from None
    except UnicodeError as error:  # Such as UTF-16 without a byte order mark.
        raise InputError(f"{path} is not valid {encoding.upper()}: {error}. {ENCODING_ADVICE}") from None


def _is_mostly_utf8(raw: bytes) -> bool:
    """Whether there are at least as many valid UTF-8 characters beyond ASCII as there are invalid bytes."""
    valid = raw.decode("utf-8", "ignore")
    beyond_ascii = len(valid) - len(valid.encode("ascii", "ignore"))
    invalid_bytes = len(raw) - len(valid.encode())
    return beyond_ascii >= invalid_bytes
