"""Turns a plain or gzipped file into text: as UTF-8, or as a byte order mark or --encoding says.

Nothing is detected, because detectors take UTF-8 with one damaged byte for a code page, and garble it all.
"""

import codecs
import gzip
import io
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import webencodings

from common.runtime.errors import InputError

LONGEST_LINE = 1_000_000
_ENCODING_ADVICE = (
    "Mend that line if it is damaged. If the file has another encoding, save it as UTF-8, or for a data file"
    " name it, as in --encoding cp1252 for Excel on Windows."
)

# Text shrinks to about a fourth, and hardly ever to a twentieth. A small file can do no harm at any ratio.
_MOST_INFLATION, _HARMLESS_BYTES = 50, 2**26
_CHUNK_BYTES = 2**16


@contextmanager
def opened(path: Path) -> Iterator[io.BufferedIOBase]:
    """Opens a file for reading bytes. It unpacks gzip, whatever the name, and a zip such as train.csv.zip."""
    try:
        with path.open("rb") as file:
            if path.suffix.lower() == ".zip":
                with zipfile.ZipFile(file) as archive, _member(archive, path) as member:
                    yield member
            else:
                yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    except (gzip.BadGzipFile, zipfile.BadZipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path}: the compressed data is damaged or cut short ({error})") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def unpacked_name(path: Path) -> str:
    """A file's name in lower case, without .gz or .zip."""
    return re.sub(r"\.(gz|zip)$", "", path.name.lower())


def _member(archive: zipfile.ZipFile, path: Path) -> Any:
    """The one file with the ending that the archive's name promises. A licence may lie beside it."""
    ending = Path(unpacked_name(path)).suffix
    found = [
        each
        for each in archive.infolist()
        if each.filename.lower().endswith(ending) and not (each.is_dir() or "/._" in f"/{each.filename}")
    ]
    if len(found) != 1:
        raise InputError(f"{path} holds {len(found)} {ending or 'data'} files, and not one. Unpack it.")
    check_inflation(path, found[0].file_size, found[0].compress_size)
    try:
        return archive.open(found[0])
    except RuntimeError as error:  # It is encrypted, or packed by a method that Python lacks.
        raise InputError(f"{path}: {error}. Unpack it.") from None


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
    """The text of a plain or gzipped file, with \\n as its line end."""
    return "".join(_decoded(read_chunks(path), path, encoding))


def stream_text(path: Path, encoding: str | None = None) -> Iterator[str]:
    """The same text in pieces, however long its lines are."""
    return _decoded(read_chunks(path), path, encoding)


def split_lines(text: str) -> list[str]:
    """Only a line feed ends a line. str.splitlines would also split at U+2028 and others inside one."""
    return text.removesuffix("\n").split("\n") if text else []


def read_lines(path: Path, encoding: str | None = None, longest: int = LONGEST_LINE) -> Iterator[str]:
    """Streams the lines of a plain or gzipped file, without their line ends.

    A line of over `longest` characters is an error, so that a huge file without line ends can't fill the
    memory.
    """
    with opened(path) as file:
        count, rest = 0, ""
        for text in _decoded(iter(partial(file.read, _CHUNK_BYTES), b""), path, encoding):
            lines = (rest + text).split("\n")
            if len(lines[0]) > longest:
                raise InputError(f"{path}, line {count + 1}: over {longest:,} characters")
            rest = lines.pop()
            count += len(lines)
            # Files that were joined have a byte order mark where each began.
            yield from (line.lstrip("\ufeff") for line in lines)
        if rest:
            yield rest.lstrip("\ufeff")


def _decoded(chunks: Iterable[bytes], path: Path, encoding: str | None) -> Iterator[str]:
    """The text in pieces, with \\n as its line end."""
    decoder = webencodings.IncrementalDecoder(_named(encoding), errors="strict")
    line, line_end, held = 1, "", ""
    for chunk in chain(chunks, [b""]):
        if line == 1 and chunk.startswith(b"PK\x03\x04"):
            raise InputError(
                f"{path} is a zip archive or a workbook, not text. Unpack it, or save it as CSV."
            )
        try:
            text = held + decoder.decode(chunk, final=not chunk)
        except UnicodeDecodeError as error:
            name = decoder.encoding.name
            before = held + error.object[: error.start].decode(name, "replace")
            raise InputError(
                f"{path}, line {line + (before.count(chr(10)) or before.count(chr(13)))}:"
                f" byte {error.object[error.start]:#04x} is not valid {name.upper()}. {_ENCODING_ADVICE}"
            ) from None
        except UnicodeError as error:  # Such as --encoding utf-16 without a byte order mark.
            raise InputError(f"{path} is not valid {encoding}: {error}. {_ENCODING_ADVICE}") from None
        if not line_end:
            # A byte order mark may come twice, and classic Mac OS ends lines with a carriage return alone.
            text = text.lstrip("\ufeff")
            line_end = "\n" if "\n" in text else "\r" if "\r" in text.rstrip("\r") or not chunk else ""
        # A line feed may follow in the next chunk, and Ctrl-Z is how DOS tools end a file.
        kept = text.rstrip("\r\x1a") if chunk else text.removesuffix("\x1a")
        text, held = kept, text[len(kept) :][:_CHUNK_BYTES]
        if "\r" in text:
            text = (
                re.sub("\r\n?", "\n", text) if line_end == "\r" else re.sub(r"(?<!\r)\r+(\n|\Z)", "\n", text)
            )
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise InputError(
                f"{path}, line {line}: a NUL byte. The file is damaged, not text, or UTF-16 without a byte"
                " order mark. For that, add --encoding utf-16-le."
            )
        line += text.count("\n")
        yield text


def _named(encoding: str | None) -> webencodings.Encoding:
    """Any of Python's encodings, and not only those of the web."""
    name = "utf-8" if encoding is None else encoding
    try:
        "a".encode(name)  # Unlike codecs.lookup, this also refuses base64 and its like.
    except (LookupError, ValueError):
        raise InputError(
            f"--encoding {name!r} is not a text encoding. Examples: utf-8, cp1252, cp1250, shift_jis."
        ) from None
    return webencodings.Encoding(name, codecs.lookup(name))
