"""What a language model learns from: text files, and tables of documents or of chats.

All is streamed, and a long text comes in passages, so memory does not grow with a corpus.
"""

import json
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, Self

from common.files import (
    Field,
    Reading,
    Rows,
    Splits,
    Splitting,
    Table,
    account,
    as_ids,
    cached,
    check_patterns,
    content_id,
    digest_files,
    file_stamps,
    find_splits,
    hold_out,
    on_disk,
    split_in,
    table_format,
    unpacked_name,
)
from common.files.options import matches
from common.files.text import stream_text
from common.formats.chats import Message, as_text, chat_of, is_trained, parsed
from common.runtime import InputError, counted

_SYSTEM = Field("system", ["system system_prompt"], required=False, may_be_empty=True)
_FIELDS = {
    "messages": [
        Field("messages", ["messages conversations conversation chat"], is_text=False),
        Field("tools", ["tools"], required=False, may_be_empty=True, is_text=False),
        _SYSTEM,
    ],
    "prompt": [
        Field("prompt", ["prompt instruction", "question", "input"], is_text=False),
        Field("completion", ["completion output response", "answer"], is_text=False),
        Field("context", ["input context"], required=False, may_be_empty=True),
        _SYSTEM,
    ],
    "text": [Field("text", ["text", "content document"], fits=bool, may_be_empty=True, is_text=False)],
}
# Beside a prompt and its answer, these change what the answer means, or say that it is a bad one.
_TELLING = ("instruction", "question", "choices", "options", "history", "label")
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|copying|notice|dataset_infos?|dataset_dict)(\..*)?")

_TAKE_ALL = "Where some files are named for training, only --take-split all takes the others."

_PASSAGE = 2**16
# Tokenizers part words before a space anyway, so a cut there changes no token. Some scripts have no spaces.
_CUTS = re.compile(r"(?s).*\w(?= \w)"), re.compile(r"(?s).*\n(?=\S)")
_MOST_HELD_CHARACTERS, _MOST_HELD_ROWS, _CANDIDATES = 10_000_000, 2000, 2**18


@dataclass(frozen=True, kw_only=True)
class DocumentReading(Reading):
    text_column: str | None = None
    """A table's column of documents, by name or by number from 1. Default: found."""
    messages_column: str | None = None
    """The column of whole chats."""
    prompt_column: str | None = None
    """The column of what the user says."""
    completion_column: str | None = None
    """The column of the answers to that."""

    @property
    def named_columns(self) -> dict[str, str]:
        return {name: value for name, value in vars(self).items() if name.endswith("_column") and value}

    def is_table(self, path: Path) -> bool:
        """A .txt file is one only if a flag says how to read it so."""
        return bool(table_format(path) or self.delimiter or self.header != "auto")

    def with_columns(self, trained: Mapping[str, Any] | None, path: Path) -> Self:
        """Takes the columns that training had, unless a flag names any, or the table lacks one."""
        if self.named_columns or not (trained and self.is_table(path)):
            return self
        table = Table(path, self, set(trained.values()).__contains__)
        fits = all(table.find(name) and name.isdecimal() != table.has_header for name in trained.values())
        return replace(self, **trained) if fits else self


class Passage(NamedTuple):
    """A document, a part of a text file, or a chat."""

    where: str
    text: str = ""
    ends: bool = True
    """Whether its document ends with it."""
    messages: Sequence[Message] = ()
    tools: Any = None
    line: int = 0

    def identity(self) -> bytes:
        """The same where the content is."""
        return content_id((self.text or json.dumps(self.messages, sort_keys=True, default=str)).encode())


Source = Callable[[], Iterator[Passage]]
"""Each call reads the set anew."""


@dataclass
class Documents:
    """A run's sets, by name."""

    are_chats: bool
    digests: dict[str, str]
    """For `Task.inputs`."""
    key: Any
    """For a cache: all that decides the sets' content and their account."""
    train: dict[str, Source] = field(default_factory=dict)
    """The sources of a mixture, or else the one set "train"."""
    val: dict[str, Source] = field(default_factory=dict)
    test: dict[str, Source] = field(default_factory=dict)
    unused: dict[str, str] = field(default_factory=dict)
    """For `Task.unused`."""


def find_documents(
    data: Path, options: Any, mixed: Sequence[str] = (), like: Mapping[str, str] | None = None
) -> Documents:
    """Finds the sets, and reads none yet. Options that are `Splitting` get a hold-out where that is due.

    `mixed` has a pattern for each source of a mixture, as --include takes them. `like` has the
    `named_columns` of the run whose model is to be scored.
    """
    splits = _find_files(on_disk(data, options.cache_dir), options)
    files = sorted(chain(*splits.train.values()))
    train = _by_source(files, mixed, splits.data) if mixed else {"train": files} if files else {}
    sets = {**train, **splits.val, **splits.test}
    options = options.with_columns(like, next(iter(sets.values()))[0])
    kinds = {_kind_of(paths[0], options) in ("messages", "prompt"): paths[0] for paths in sets.values()}
    if len(kinds) > 1:
        raise InputError(f"{kinds[True]} has chats, but {kinds[False]} has texts. Choose with --exclude.")
    digests = {f"the {name} data": _digest(paths, options.cache_dir) for name, paths in sets.items()}
    names = [path.name for path in chain(*sets.values())]
    found = Documents(True in kinds, digests, [digests, names, options.reading_key()])
    for sources, named in ((found.train, train), (found.val, splits.val), (found.test, splits.test)):
        sources.update({name: partial(read_passages, paths, options) for name, paths in named.items()})
    tables, is_drawn = {name for name, paths in train.items() if options.is_table(paths[0])}, False
    if isinstance(options, Splitting) and splits.holds_out(options):
        is_drawn = bool(tables)
        for name in train:
            parts = (_Rows if name in tables else _End)(found.train[name], options, name)
            found.train[name] = partial(parts.read, False)
            found.val[f"holdout-{_as_name(name)}" if mixed else "holdout"] = partial(parts.read, True)
    found.unused["split_duplicates"] = "a row's copies always stay on one side here"
    if not is_drawn:
        found.unused["split_seed"] = "no rows are held out at random"
    return found


def _find_files(data: Path, options: DocumentReading) -> Splits:
    """As `find_splits`, but where no file is named for training, all that name no split are trained on."""

    def accept(path: Path) -> bool:
        name = unpacked_name(path)
        return bool(table_format(path) or name.endswith((".txt", ".md"))) and not _ABOUT_THE_DATA.fullmatch(
            name
        )

    if not data.is_dir():
        return find_splits(data, options)
    check_patterns(data, options)
    names = {path: path.relative_to(data).as_posix() for path in sorted(data.rglob("*")) if path.is_file()}
    names = {path: name for path, name in names.items() if "/." not in f"/{name}"}
    files = [path for path, name in names.items() if accept(path) and options.takes(name)]
    named = [] if options.take_split == "all" else [path for path in files if split_in(names[path])]
    # A title such as "The Night Train" must not push out the other books.
    endings = {path.suffix for path in named if split_in(names[path]) == "train"}
    rest = sorted(set(files) - set(named))
    is_rare = len(rest) > len(named) + 1
    if named and (other := next((path for path in rest if is_rare or path.suffix in endings), None)):
        raise InputError(
            f"{data}: {names[named[0]]} is named for a split, but {names[other]} is not. To train on all"
            " files, add --take-split all. Or --exclude some, or put the training files into train/."
        )
    splits = find_splits(data, options, set(named).__contains__) if named else Splits(data)
    taken = {*chain(*splits.train.values(), *splits.val.values(), *splits.test.values())}
    if not splits.train and rest:
        splits.train["train"] = rest
        taken.update(rest)
    if not taken:
        raise splits.lacks("text or table", "Texts are .txt or .md files, or any file that --data names.")
    with account.LeftOut(data.name) as left_out:
        for path in (path for path in names if path not in taken):
            left_out.add("in no split, excluded, or neither text nor table", names[path], unit="file")
    return splits


def _by_source(files: list[Path], patterns: Sequence[str], data: Path) -> dict[str, list[Path]]:
    sources: dict[str, list[Path]] = {pattern: [] for pattern in patterns}
    for path in files:
        name = path.relative_to(data).as_posix()
        if len(fitting := [pattern for pattern in patterns if matches(name, pattern)]) != 1:
            raise InputError(f"--mix: {path} must be in one source, and is in {fitting or 'none'}")
        sources[fitting[0]].append(path)
    if empty := [pattern for pattern, paths in sources.items() if not paths]:
        raise InputError(f"--mix: {empty[0]} matches no training file in {data}. {_TAKE_ALL}")
    return sources


def _as_name(pattern: str) -> str:
    return re.sub(r"[^\w.-]", "_", pattern)


def _digest(paths: list[Path], cache_dir: Path | None) -> str:
    """A corpus is too large for every rank to read at every start."""

    def write(folder: Path) -> None:
        (folder / "digest").write_text(digest_files(paths))

    return (cached(cache_dir, "digest", file_stamps(paths), write) / "digest").read_text()


def _kind_of(path: Path, options: DocumentReading, needs_answers: bool = True) -> str:
    """For a table, which of `_FIELDS` it has; else `file`."""
    flagged = [name.removesuffix("_column") for name in options.named_columns]
    if not options.is_table(path):
        if flagged:
            raise InputError(f"--{flagged[0]}-column is for a table, but {path} is read as plain text")
        return "file"
    if len(kinds := {name.replace("completion", "prompt") for name in flagged}) > 1:
        raise InputError(f"give --{flagged[0]}-column or --{flagged[-1]}-column, not both")
    if kinds:
        return kinds.pop()
    names = {
        n for fields in _FIELDS.values() for each in fields for n in " ".join(map(str, each.names)).split()
    }
    table = Table(path, options, lambda cell: cell.casefold() in names)

    def has(wanted: Field) -> bool:
        return any(table.find(name) for group in wanted.names for name in str(group).split())

    if has(_FIELDS["messages"][0]):
        return "messages"
    prompt, completion = map(has, _FIELDS["prompt"][:2])
    # Half of the pair is most likely a chat whose other column has an unusual name, which is then asked for.
    is_pair = prompt and (completion or not needs_answers)
    return "prompt" if is_pair or ((prompt or completion) and not has(_FIELDS["text"][0])) else "text"


def read_passages(
    paths: Sequence[Path], options: DocumentReading, to_predict: bool = False
) -> Iterator[Passage]:
    """The files' passages in order. `to_predict` keeps every row, and asks for no answers."""
    if len(kinds := {options.is_table(path): path for path in paths}) > 1:
        raise InputError(
            f"{kinds[True]} is a table and {kinds[False]} plain text. Choose with --include, or train with"
            " --mix."
        )
    if (kind := _kind_of(paths[0], options, not to_predict)) == "file":
        yield from _of_files(paths, options.encoding)
        return
    fields = [each for each in _FIELDS[kind] if not (to_predict and each.name == "completion")]
    rows, empty = Rows(paths, fields, options, keep_empty=to_predict), account.LeftOut(paths[0].name)
    if kind == "prompt" and not options.named_columns:
        _refuse_telling_columns(rows)
    with empty:
        for row in rows:
            where, values = f"{row.table.path.name}, {row.table.unit} {row.line}", row.values
            try:
                if kind != "text":
                    chat = chat_of(values)
                    if not (to_predict or any(map(is_trained, chat[1:]))):
                        raise ValueError("the chat has no answer of the assistant's")
                    yield Passage(
                        where, messages=chat, tools=parsed(values.get("tools")) or None, line=row.line
                    )
                elif values["text"] is None and not to_predict:
                    empty.add("no text", where)
                else:
                    yield Passage(where, as_text(values["text"]), line=row.line)
            except ValueError as fault:
                rows.reject(row, str(fault))


def _of_files(paths: Sequence[Path], encoding: str | None) -> Iterator[Passage]:
    characters = 0
    for path in paths:
        rest = ""
        for text in counted(stream_text(path, encoding), f"reading {path.name}", unit="pieces"):
            rest, characters = rest + text, characters + len(text)
            while len(rest) > _PASSAGE:
                found = (cut.match(rest, _PASSAGE // 2, _PASSAGE) for cut in _CUTS)
                end = next((each.end() for each in found if each), _PASSAGE)
                yield Passage(path.name, rest[:end], ends=False)
                rest = rest[end:]
        if rest:
            yield Passage(path.name, rest)
    more = f" and {len(paths) - 1} more" * (len(paths) > 1)
    account.note(f"{paths[0].name}{more}: plain text, {account.amount(characters, 'character')}")


def _refuse_telling_columns(rows: Rows) -> None:
    table, chosen = rows.table, rows.columns.names
    used = {table.index(name) for name in chain(*chosen.values())}
    if left := [table.columns[at] for name in _TELLING for at in table.find(name) if at not in used]:
        raise InputError(
            f"{table.path}: the column {left[0]!r} may change what a row means, and would be left out. Work"
            f" it into the prompts or `messages`, or to do without it, give --prompt-column"
            f" {shlex.quote(chosen['prompt'][0])}."
        )


@dataclass
class _End:
    """Holds out a text's end, or its --fold. Passages from all over would be too like their neighbours."""

    source: Source
    options: Splitting
    name: str
    _span: tuple[int, int] | None = None

    def read(self, held: bool) -> Iterator[Passage]:
        start, stop = self._span = self._span or self._choose()
        for each in self.source():
            size = len(each.text)
            first, last = (min(max(place, 0), size) for place in (start, stop))
            parts = [(first, last)] if held else [(0, first), (last, size)] if first < last else [(0, size)]
            for begin, end in parts:
                if begin < end:
                    yield each._replace(text=each.text[begin:end], ends=each.ends and end == size)
            start, stop = start - size, stop - size

    def _choose(self) -> tuple[int, int]:
        stop = total = sum(len(each.text) for each in self.source())
        if not total:
            raise InputError(f"the {self.name} data has no text")
        start = int(total * (1 - (self.options.holdout or 0.1)))
        if self.options.fold:
            number, count = map(int, self.options.fold.split("/"))
            start, stop = total * (number - 1) // count, total * number // count
        elif not self.options.holdout:
            start = max(start, total - _MOST_HELD_CHARACTERS)
        if not 0 < stop - start < total or stop > total:
            raise InputError(f"{self.name}: can't hold out that part of a text of {total:,} characters")
        account.note(f"{self.name}: of {total:,} characters, held out those from {start:,} to {stop:,}")
        return start, stop


@dataclass
class _Rows:
    """Holds out rows of a table. Unless a flag asks, only the first of very many are candidates."""

    source: Source
    options: Splitting
    name: str
    _held: set[bytes] | None = None

    def read(self, held: bool) -> Iterator[Passage]:
        if self._held is None:
            joined = bytearray()
            for each in islice(self.source(), None if self.options.asking_flag else _CANDIDATES):
                joined += each.identity()
            chosen = hold_out(ids := as_ids(joined), self.options, most=_MOST_HELD_ROWS)
            self._held = {each.tobytes() for each in ids[chosen]}
        chosen_ids = self._held
        return (each for each in self.source() if (each.identity() in chosen_ids) == held)
