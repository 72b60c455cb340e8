"""Lists with bars between their cells, as LJSpeech, NVIDIA's Tacotron 2 and Piper have them."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from common.files.header import column_name, header_index
from common.files.lines import delimited_rows
from common.runtime.errors import InputError
from recipes.tacotron2.formats.columns import HEADER_ADVICE, PATH_COLUMNS, PLAIN_LIST, named_roles, role_of
from recipes.tacotron2.formats.recordings import ENDINGS, Listed


def rows(path: Path, encoding: str | None) -> Iterator[Listed]:
    """Of a list with or without a header."""
    lines = {}
    for number, written_cells in delimited_rows(path, "|", encoding):
        cells = [cell.strip() for cell in written_cells]
        if any(cells):
            lines[number] = cells
    header = _take_header(lines)
    roles = named_roles(header, path) if header else _unnamed_roles(list(lines.values()), path)
    # LJSpeech's third column is the text with its numbers spelt out, which some rows lack.
    needed = roles[:-1] if roles[-1] == "normalised" and "text" in roles else roles
    for number, cells in lines.items():
        place = f"{path}, line {number}"
        if len(cells) < len(needed) or any(cells[len(roles) :]):
            raise InputError(
                f"{place}: expected {'|'.join(needed)}, but there are {len(cells) - 1} of |\n{PLAIN_LIST}"
            )
        yield place, dict(zip(roles, cells, strict=False))


def _take_header(rows: dict[int, list[str]]) -> list[str]:
    """Removes the header from `rows`, with any title above it, and returns its names. Empty without one."""
    numbers = list(rows)
    index = header_index(list(rows.values()), _is_header)
    if index is None:
        return []
    names = _column_names(rows[numbers[index]])
    for number in numbers[: index + 1]:
        del rows[number]
    return names


def _is_header(index: int, cells: Sequence[str]) -> bool:
    names = _column_names(cells)
    if index == 0 and names[0] in PATH_COLUMNS:
        return True
    # Further down, one familiar word is too little.
    return "text" in map(role_of, names) and any(name in PATH_COLUMNS for name in names)


def _column_names(cells: Sequence[str]) -> list[str]:
    """Without the empty columns that a spreadsheet leaves on the right."""
    return "|".join(map(column_name, cells)).rstrip("|").split("|")


def _unnamed_roles(rows: list[list[str]], path: Path) -> list[str]:
    """Without a header, the look of the second and third cells decides."""
    if not (pairs := [cells[1:3] for cells in rows if len(cells) > 2 and cells[2]]):
        return ["path", "text", "normalised"]
    # The two forms of one text begin or end alike, at least in some rows.
    if 2 * sum(a[:3].lower() == b[:3].lower() or a[-4:] == b[-4:] for a, b in pairs) >= len(pairs):
        return ["path", "text", "normalised"]
    seconds, thirds = zip(*pairs, strict=True)
    second_words = sum(len(cell.split()) for cell in seconds)
    third_words = sum(len(cell.split()) for cell in thirds)
    # Lists with speakers give file names, where LJSpeech's layout gives bare ids.
    if rows[0][0].lower().endswith(ENDINGS):
        are_short = third_words <= max(second_words, 2 * len(pairs))
        are_durations = all(re.fullmatch(r"\d+[.,]\d+", cell) for cell in thirds)
        if are_short and len(set(thirds)) <= len(set(seconds)) and not are_durations:
            return ["path", "text", "speaker"]
    else:
        # Spelling out numbers makes a text longer.
        are_longer = third_words >= second_words and len(thirds[0]) >= len(seconds[0])
        if are_longer and len(set(thirds)) == len(set(seconds)):
            return ["path", "text", "normalised"]
    # Piper has the speaker before the text: a few short names, each with many sentences.
    if 2 * len(set(seconds)) <= len(set(thirds)) and second_words <= 2 * len(pairs) < third_words:
        return ["path", "speaker", "text"]
    raise InputError(
        f"{path}: can't tell which of {pairs[0]} is the text to read, and whether one is a speaker."
        f" {HEADER_ADVICE}"
    )
