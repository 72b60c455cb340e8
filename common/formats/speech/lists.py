"""Tables of recordings, or of texts to speak: which column is what, and sound that lies inside a table."""

import hashlib
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from common import files
from common.files import Field, Rows, Table, account, read_lines, table_format
from common.formats.speech.rows import (
    ENDINGS,
    PLAIN_LIST,
    UNPACKED,
    ListReading,
    Recording,
    find_sound,
    seconds_in,
)
from common.runtime import InputError

# The usual names of columns. An earlier entry wins.
_PATHS = ["path", "file", "file_name", "filename", "audio", "audio_file", "wav", "wav_filename"]
_PATHS += ["audio_filepath", "audio_path", "file_path", "filepath", "wav_path", "id"]
_SPEAKERS = ["speaker_name", "speaker", "speaker_id", "speakerid spk spk_id spkr sid voice reader client_id"]
_NORMALISED = "normalized normalized_text normalized_transcription text_normalized norm_text clean_text"
_NORMALISED += " " + _NORMALISED.replace("z", "s")
_TEXTS = ["text transcript transcription sentence", "raw_text original_text text_original", _NORMALISED]
_STARTS = ["offset", "start", "start_time", "begin", "begin_time"]
_ENDS = ["end", "end_time", "stop", "stop_time"]


class Prompt(NamedTuple):
    """A text to speak, and its speaker if it names one."""

    line: int
    place: str
    text: str
    speaker: str

    @classmethod
    def of_line(cls, source: Path, number: int, line: str) -> "Prompt":
        text, _, speaker = line.partition("|")
        return cls(number, f"{source}, line {number}", text, speaker.strip())


def read_prompts(path: Path, options: ListReading) -> list[Prompt]:
    """A table's rows, if the file's name or a flag says that it is one, or else lines of `text|speaker`."""
    flags = options.text_column, options.speaker_column, options.delimiter, options.sheet, options.take_split
    if table_format(path) or any(flags) or {options.header, options.quotes} != {"auto"}:
        rows = Rows([path], _text_fields(options), options, delimiters=_delimiters(path, options))
        prompts = [Prompt(row.line, row.where, *_text_and_speaker(row)) for row in rows]
    else:
        prompts = [Prompt.of_line(path, *each) for each in enumerate(read_lines(path, options.encoding), 1)]
    spoken = [each for each in prompts if each.text.strip()]
    if not spoken:
        raise InputError(f"{path} has no text")
    if empty := len(prompts) - len(spoken):
        account.note(f"empty lines, which get no file: {empty}. Each file has the number of its line.")
    return spoken


def from_list(paths: Sequence[Path], options: ListReading, cache: Path | None) -> Iterator[Recording]:
    rows = _open_list(paths, options)
    found = rows.columns.names
    if found.get("start", ["offset"]) != ["offset"] and not found.keys() & {"end", "duration"}:
        raise InputError(f"{paths[0]} has the column {found['start'][0]!r}, but no `end` or `duration`")

    def listed(unpacked: Path | None = None) -> Iterator[Recording]:
        for row in rows:
            (cell, start, end, duration), path = map(row.values.get, ("path", "start", "end", "duration")), ""
            written = (cell.get("path") or "") if isinstance(cell, dict) else "" if _bytes_in(cell) else cell
            if unpacked and (sound := _bytes_in(cell)):
                (unpacked / (path := _unpacked_name(sound))).write_bytes(sound)
            offset, seconds = seconds_in(start or "0"), None
            if "start" in found and (end or duration):  # Without starts, these only describe the file.
                seconds = seconds_in(end) - offset if end else seconds_in(str(duration))
            yield Recording(row.where, str(written).strip(), *_text_and_speaker(row), offset, seconds, path)

    def unpack(folder: Path) -> None:
        with (folder / "rows.jsonl").open("w") as file:
            file.writelines(json.dumps(each) + "\n" for each in listed(folder))

    if not _sound_column(rows.table):
        return listed()
    key = [files.digest_source(__name__), options.reading_key(), files.file_stamps(paths)]
    folder = files.cached(cache, "sounds", key, unpack)
    stored = (Recording(*json.loads(line)) for line in read_lines(folder / "rows.jsonl"))
    return (each._replace(path=each.path and str(folder / each.path)) for each in stored)


def _delimiters(path: Path, options: ListReading) -> str | None:
    if (kind := table_format(path)) not in ("csv", "tsv", None):
        return None
    # LJSpeech's metadata.csv has bars between its cells, and commas in them.
    lines = list(islice(filter(str.strip, read_lines(path, options.encoding)), 20))
    return "|" if 2 * sum("|" in line for line in lines) >= len(lines) else ",\t;" if kind else "|\t"


def _text_fields(options: ListReading) -> list[Field]:
    fields = [
        Field("text", _TEXTS, _has_words, may_be_empty=True),
        Field("speaker", _SPEAKERS, required=False),
    ]
    return fields if options.text_column else [*fields, _optional("normalised", [_NORMALISED])]


def _optional(name: str, names: list[str]) -> Field:
    return Field(name, names, required=False, may_be_empty=True)


def _text_and_speaker(row: files.Row) -> tuple[str, str]:
    speaker = unicodedata.normalize("NFC", row.values["speaker"] or "")
    return row.values.get("normalised") or row.values["text"] or "", speaker


def _open_list(paths: Sequence[Path], options: ListReading) -> Rows:
    path, kind, delimiters = paths[0], table_format(paths[0]), _delimiters(paths[0], options)
    if options.header == "auto" and kind not in ("json", "parquet"):
        # A row that names a recording is no header, and a single column is refused below.
        bare = replace(options, header="no")
        top = [*chain(*Table(path, bare, delimiters=delimiters).head[:1])]
        if len(top) == 1 or any(find_sound(path.parent, cell.strip()) for cell in top):
            options = bare
    fields = [Field("path", _PATHS, is_text=False), *_text_fields(options)]
    fields += [_optional("start", _STARTS), _optional("end", _ENDS), _optional("duration", ["duration"])]

    def layout(table: Table) -> list[Field]:
        columns = _prescribed_columns(table, options)
        return [replace(each, column=columns.get(each.name)) for each in fields]

    return Rows(paths, fields, options, layout=layout, delimiters=delimiters)


def _prescribed_columns(table: Table, options: ListReading) -> dict[str, str | None]:
    """Without a header, the path comes first, then the text, and perhaps its normalised form or a speaker."""
    if table.has_header:
        is_coqui = table.columns[:3] == ["audio_file", "text", "transcription"]
        return {"path": _sound_column(table)} | ({"text": "2", "normalised": "3"} if is_coqui else {})
    if len(table.columns) == 1:
        raise InputError(f"{table.path} has only one column.\n{PLAIN_LIST}")
    if len(table.columns) != 3 or options.path_column or options.text_column or options.speaker_column:
        return {"path": "1", "text": "2" if len(table.columns) == 2 else None}
    pairs = [(a.strip().lower(), b.strip().lower()) for _, a, b in table.head if b.strip()]
    alike = [a[:3] == b[:3] or a[-4:] == b[-4:] or a.split()[-1:] == b.split()[-1:] for a, b in pairs]
    if 2 * sum(alike) >= len(pairs):
        return {"path": "1", "text": "2", "normalised": "3"}
    seconds, thirds = map(set, zip(*pairs, strict=True))
    # Piper has the speaker before the text.
    if _are_names(seconds) and any(len(cell.split()) > 2 for cell in thirds) and len(seconds) < len(thirds):
        return {"path": "1", "speaker": "2", "text": "3"}
    # Our plain list has file names. After bare ids, either of two short columns could be the text.
    is_plain = table.head[0][0].strip().lower().endswith(ENDINGS) or not _are_names(seconds)
    if _are_names(thirds) and len(thirds) <= len(seconds) and is_plain:
        return {"path": "1", "text": "2", "speaker": "3"}
    raise InputError(
        f"{table.path}: can't tell which of {pairs[0]} is the text to read, and whether one is a speaker."
        " Give --text-column and --speaker-column, or a first line such as path|text|speaker."
    )


def _are_names(cells: set[str]) -> bool:
    return all(len(cell.split()) <= 2 and not re.fullmatch(r"\d+[.,]\d+", cell) for cell in cells)


def _has_words(cells: list[Any]) -> bool:
    return any(isinstance(cell, str) and re.search(r"[^\W\d]", cell) for cell in cells)


def sounds_named_in(path: Path, options: ListReading) -> Iterator[str]:
    """In each row, the cells that end as sound files do, or else the first that is a recording's id."""
    rows: Iterable[list[Any]]
    if table_format(path) in ("parquet", "excel"):
        rows = (cells for _, cells in Table(path, replace(options, header="no")).rows())
    else:
        lines = read_lines(path, options.encoding)
        rows = ([*re.split(r'[|\t,;"]', line), *line.split()[:2]] for line in lines)
    for cells in rows:
        yield from (_unpacked_name(sound) for sound in map(_bytes_in, cells) if sound)
        names = [str(cell).strip() for cell in cells if not _bytes_in(cell)]
        found = [find_sound(path.parent, name) for name in names if name.lower().endswith(ENDINGS)]
        yield from found or islice(filter(None, (find_sound(path.parent, name) for name in names)), 1)


def _bytes_in(cell: Any) -> bytes | None:
    """Hugging Face's `datasets` stores a sound as its file's bytes and path."""
    inside = cell.get("bytes") if isinstance(cell, dict) else cell
    return inside if isinstance(inside, bytes) else None


def _sound_column(table: Table) -> str | None:
    columns = zip(table.columns, *table.head, strict=True)
    found = [name for name, *cells in columns if any(map(_bytes_in, cells))]
    return "audio" if "audio" in found else next(iter(found), None)


def _unpacked_name(sound: bytes) -> str:
    return hashlib.sha256(sound).hexdigest() + UNPACKED
