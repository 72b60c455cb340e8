"""CoNLL and CoNLL-U: a word on each line with its tags in columns, and an empty line after a sentence."""

import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from common.files.lines import Lines
from common.runtime.errors import InputError, suggest
from recipes.tagging.config import Columns

_CONLL_U = ["id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
_COMMENT = re.compile(r"-DOCSTART-|# (newdoc|newpar|id)\b|# \w+ = |(?i:(word|token)s?\s+(tag|label)s?\s*$)")
"""With a header, which a spreadsheet may have added."""
_RANGE_OR_EMPTY_NODE = re.compile(r"\d+[-.]\d+")


def read_conll(
    path: Path, columns: Columns, encoding: str | None
) -> Iterator[tuple[int, list[str], list[str]]]:
    """Each sentence's first line, words and tags. The first sentence decides the columns."""
    width = word = tag = 0
    is_numbered = False
    for rows in _sentences(path, encoding):
        if not width:
            width = len(rows[0][1])
            firsts = [cells[0] for _, cells in rows if not _RANGE_OR_EMPTY_NODE.fullmatch(cells[0])]
            counts_up = firsts == [str(number + 1) for number in range(len(firsts))]
            is_numbered = width > 2 and counts_up and columns.word_column != "1"
            word, tag = _find_columns(path, rows[0][0], width, is_numbered, columns)
        rows = [row for row in rows if not (is_numbered and _RANGE_OR_EMPTY_NODE.fullmatch(row[1][0]))]
        for line, cells in rows:
            if len(cells) != width:
                raise InputError(
                    f"{path}, line {line}: {len(cells)} columns, where the first word has {width}"
                )
            if is_numbered and not cells[0].isdecimal():
                raise InputError(
                    f"{path}, line {line}: {cells[0]!r} is no word's number. Give --word-column."
                )
        if rows:
            yield rows[0][0], [cells[word] for _, cells in rows], [cells[tag] for _, cells in rows]


def _sentences(path: Path, encoding: str | None) -> Iterator[list[tuple[int, list[str]]]]:
    """Each word's line and cells."""
    numbered = enumerate(Lines(path, encoding), 1)
    for is_filled, block in groupby(numbered, lambda pair: bool(pair[1].strip())):
        lines = list(block) if is_filled else []
        has_tabs = any("\t" in line.strip() for _, line in lines if not _COMMENT.match(line))
        while lines and _is_comment(lines[0][1], has_tabs):
            del lines[0]
        # Between tabs, a word may hold spaces.
        gap = re.compile(" *\t *" if has_tabs else " +")
        if lines:
            yield [(number, gap.split(line.rstrip().lstrip(" "))) for number, line in lines]


def _is_comment(line: str, has_tabs: bool) -> bool:
    """A hash sign may well be a word, or begin one, with its tags after it."""
    is_unlike_the_words = line.startswith("#") and has_tabs and "\t" not in line.strip()
    return is_unlike_the_words or bool(_COMMENT.match(line))


def _find_columns(path: Path, line: int, width: int, is_numbered: bool, given: Columns) -> tuple[int, int]:
    if width < 2:
        raise InputError(
            f"{path}, line {line}: expected a word and its tag, with a tab or a space between them"
        )
    names = _CONLL_U if is_numbered and width == len(_CONLL_U) else []
    choices = {name: place for place, name in enumerate(names)} | {str(n + 1): n for n in range(width)}
    if is_numbered and width > 3 and not (names or given.tag_column):
        raise InputError(f"{path} has {width} columns, with numbers in the first. Give --tag-column.")
    wanted = (
        given.word_column or ("2" if is_numbered else "1"),
        given.tag_column or str(4 if names else width),
    )
    for name in wanted:
        if name.lower() not in choices:
            raise InputError(f"{path} has no column {name!r}. {suggest(name, choices)}")
    return choices[wanted[0].lower()], choices[wanted[1].lower()]
