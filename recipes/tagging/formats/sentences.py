"""The recipe's plain rows, from a table of them or from CoNLL; and the files of a folder by split."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from common.files.splits import split_in
from common.files.tables import open_table, table_format
from common.runtime.errors import InputError
from recipes.tagging.config import Columns
from recipes.tagging.formats.conll import read_conll

PLAIN_TABLE = (
    'Any data can be given as a train.jsonl with lines such as\n  {"tokens": ["Oslo"], "tags": ["B-LOC"]}'
)
_WORDS, _TAGS = ("tokens", "words"), ("tags", "ner_tags", "labels", "upos")


class Sentence(NamedTuple):
    line: int
    words: list[str]
    tags: list[str]


def find_files(data: Path) -> dict[str, Path]:
    """The files of "train", "dev" and "test", as far as there are any. A file alone is the training data."""
    if not data.exists():
        raise InputError(f"{data} does not exist")
    if not data.is_dir():
        return {"train": data}
    files = sorted(path for path in data.glob("[!.~]*") if path.is_file())
    # A treebank has each split's plain text beside it.
    files = [path for path in files if ".conllu" in path.suffixes] or files
    found: dict[str, Path] = {}
    for path in files:
        # CoNLL-2003's names for its two scored sets.
        split = split_in(path.name.replace("testa", "dev").replace("testb", "test"))
        if split and found.setdefault(split, path) != path:
            raise InputError(f"{data} has both {found[split].name} and {path.name}; keep one")
    return {split.replace("val", "dev"): found[split] for split in ("train", "val", "test") if split in found}


def read_sentences(path: Path, columns: Columns, encoding: str | None) -> Iterator[Sentence]:
    read = _read_table if table_format(path) in ("json", "parquet") else read_conll
    named = {str(number): name for number, name in enumerate(columns.tag_names)}
    sentence = None
    for line, words, tags in read(path, columns, encoding):
        where = f"{path}, the sentence at line {line}"
        if not (isinstance(words, list) and isinstance(tags, list) and len(words) == len(tags)):
            raise InputError(f"{where}: expected a list of words, and a list of as many tags. {PLAIN_TABLE}")
        if not all(type(cell) in (str, int) for cell in (*words, *tags)) or "" in tags:
            raise InputError(f"{where}: a word or a tag is missing, or is not text")
        # JSON can hold half a surrogate pair, which no tokenizer takes.
        words, tags = ([str(c).encode(errors="replace").decode() for c in cells] for cells in (words, tags))
        if words:
            yield (sentence := Sentence(line, words, [named.get(tag, tag.strip()) for tag in tags]))
    if sentence is None:
        raise InputError(f"{path} has no sentences")


def _read_table(path: Path, columns: Columns, encoding: str | None) -> Iterator[tuple[int, Any, Any]]:
    stream = open_table(path, encoding=encoding)
    table = stream.sample
    word, tag = (
        table.index(given or next((name for name in usual if name in table.columns), usual[0]))
        for given, usual in ((columns.word_column, _WORDS), (columns.tag_column, _TAGS))
    )
    return ((line, cells[word], cells[tag]) for line, cells in stream.rows())
