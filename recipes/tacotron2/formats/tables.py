"""Tables with a path and a text: Common Voice's TSV, NeMo's manifests, or any CSV, Parquet or workbook."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from common.files.header import TITLE_ROWS
from common.files.lines import read_lines
from common.files.tables import open_table, table_format
from common.runtime.errors import InputError
from recipes.tacotron2.formats.columns import PATH_COLUMNS, PLAIN_LIST, named_roles
from recipes.tacotron2.formats.recordings import Listed

_KNOWN = (*PATH_COLUMNS, "text", "sentence", "transcript", "transcription")


def is_table(path: Path, encoding: str | None) -> bool:
    """LJSpeech's metadata.csv is not one, since it has bars between its cells."""
    if table_format(path) not in ("csv", "tsv"):
        return bool(table_format(path))
    lines = list(islice(filter(str.strip, read_lines(path, encoding)), 2 * TITLE_ROWS))
    with_others = sum("|" not in line and any(mark in line for mark in ",;\t") for line in lines)
    return with_others > sum("|" in line for line in lines)


def rows(path: Path, encoding: str | None) -> Iterator[Listed]:
    stream = open_table(path, _KNOWN, encoding=encoding)
    table = stream.sample
    if not table.has_header and len(table.columns) != 2:
        raise InputError(f"{path} needs a header that names its columns.\n{PLAIN_LIST}")
    roles = named_roles(table.columns, path) if table.has_header else ["path", "text"]
    for line, cells in stream.rows():
        place, row = f"{path}, {table.unit} {line}", dict(zip(roles, cells, strict=True))
        if isinstance(row["path"], dict | bytes):
            raise InputError(
                f"{place}: the sound is inside the table, where its path is needed.\n{PLAIN_LIST}"
            )
        if str(row.get("offset") or "").strip("0."):
            raise InputError(f"{place}: an offset names a part of a recording. Cut those parts into files.")
        yield place, {role: "" if cell is None else str(cell).strip() for role, cell in row.items()}
