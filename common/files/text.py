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

# Text shrinks to about a fourth, and hardly ever to a twentieth. A small file can do no harm at any ratio.
_MOST_INFLATION, _HARMLESS_BYTES = 50, 2**26
_CHUNK_BYTES = 2**16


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


def check_inflation(path: Path, inflated: int, packed: int) -> None:
    """Refuses a small file that would fill the memory once it is decompressed."""
    if inflated > max(_HARMLESS_BYTES, _MOST_INFLATION * packed):
        raise InputError(
            f"{path} inflates to over {_MOST_INFLATION} times its size, which real data does not."
            " If that is meant, store it without compression."
        )


def read_chunks(path: Path) -> Iterator[bytes]:
    """The content of a plain or gzipped file, for a reader that has no limit of its own."""
    with opened(path) as file:
        inflated = 0
        while chunk := file.read(_CHUNK_BYTES):
            inflated += len(chunk)
            if isinstance(file, gzip.GzipFile) and file.fileobj.seekable():  # type: ignore[union-attr]
                check_inflation(path, inflated, file.fileobj.tell())  # type: ignore[union-attr]
            yield chunk


def read_bytes(path: Path) -> bytes:
    """The whole content of a plain or gzipped file."""
    return b"".join(read_chunks(path))


def leading_text(path: Path) -> str:
    """The ASCII characters at a file's start, in whatever encoding: enough to tell its format."""
    return next(read_chunks(path), b"").decode("ascii", "ignore").replace("\0", "")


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
        _decoded(raw, encoding, path, is_whole)
        return encoding

    detected = _detect(raw)
    text = _decoded(raw, detected, path, is_whole)
    if not detected.startswith("utf"):
        # Nearly any bytes are valid in some code page, damaged UTF-8 too. Only a person can tell.
        example = re.search(r"\S{0,20}[^\x00-\x7f].{0,40}", text)
        log.warning(
            "%s is not UTF-8; reading it as %s, which gives %r. If that is garbled, name the data's encoding"
            " with --encoding. For a damaged UTF-8 file, --encoding utf-8 names the line.",
            path,
            detected,
            example[0] if example else text[:60],
        )
    return detected


def encoding_key(encoding: str | None) -> str:
    """For the key of a cache that is built from text files. Another chardet may detect differently."""
    return f"chardet {version('chardet')}" if encoding is None else encoding


def _detect(raw: bytes) -> str:
    import chardet  # Takes 0.1 s, which a command that reads no file need not spend.

    # All of `raw`, since the first accent may come late. With DOS, Mac and mainframe code pages among the
    # candidates, English that has only a few accents is misread.
    name = chardet.detect(
        raw, max_bytes=len(raw) + 1, encoding_era=chardet.EncodingEra.MODERN_WEB, compat_names=False
    )["encoding"]
    # ASCII is part of UTF-8, and `raw` may be only a file's beginning. Many control codes give no name.
    return "utf-8" if name is None or name == "ascii" else name


def _check_name(encoding: str) -> None:
    try:
        "a".encode(encoding)  # Unlike codecs.lookup, this also refuses base64 and its like.
    except (LookupError, ValueError):
        raise InputError(
            f"--encoding {encoding!r} is not a text encoding. Examples: utf-8, cp1252, cp1250, shift_jis."
        ) from None


def _decoded(raw: bytes, encoding: str, path: Path, is_whole: bool) -> str:
    try:
        return codecs.getincrementaldecoder(encoding)().decode(raw, final=is_whole)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, "replace").count("\n") + 1
        raise InputError(
            f"{path}, line {line}: byte {error.object[error.start]:#04x} is not valid {encoding.upper()}."
            f" The file is damaged, in another encoding, or not text. {ENCODING_ADVICE}"
        ) from None
    except UnicodeError as error:  # Such as UTF-16 without a byte order mark.
        raise InputError(f"{path} is not valid {encoding.upper()}: {error}. {ENCODING_ADVICE}") from None
