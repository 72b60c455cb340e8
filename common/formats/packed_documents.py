"""`samestep pack` for a language model: its sets as tar shards, which may lie in an object store.

They hold text and not tokens, so one pack serves every model.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from common.data import write_shards
from common.files import Splitting, account
from common.files.store_paths import is_packed
from common.formats.documents import Documents, Passage, Source, find_documents
from common.formats.parallel.pairs import open_shards
from common.runtime import InputError, counted
from common.runtime.atomic import filled_whole
from common.runtime.runs import read_typed_record, write_record

_RECORD = "documents.json"
_SAMPLE_BYTES, _SAMPLES_AHEAD = 2**20, 16


@dataclass(frozen=True)
class _Packed:
    are_chats: bool
    digests: dict[str, str]
    """Of the files that were packed, so that a run can go on from either."""
    sets: dict[str, list[str]]
    """The names in each split. A set's folder is its split and its place there."""
    flags: dict[str, Any]
    """Those by which the files were read and parted."""


def pack_documents(data: Path, options: Any, mixed: Sequence[str], out: Path) -> None:
    """Writes the sets that `open_documents` finds into the new folder `out`, with the hold-out made."""
    found = open_documents(data, options, mixed)
    sets: dict[str, dict[str, Source]] = {split: getattr(found, split) for split in ("train", "val", "test")}
    with filled_whole(out, last=_RECORD) as folder:
        for split, sources in sets.items():
            for place, (name, source) in enumerate(sources.items()):
                try:
                    write_shards(_samples(source), folder / f"{split}-{place}")
                except ValueError as error:
                    raise InputError(f"can't pack {name}: {error}") from None
        names = {split: list(sources) for split, sources in sets.items()}
        record = _Packed(found.are_chats, found.digests, names, options.reading_key())
        write_record(folder / _RECORD, asdict(record))


def _samples(source: Source) -> Iterator[dict[str, bytes]]:
    lines = bytearray()
    for passage in source():
        lines += msgspec.json.encode(passage) + b"\n"
        if len(lines) >= _SAMPLE_BYTES:
            yield {"jsonl": bytes(lines)}
            lines.clear()
    if lines:
        yield {"jsonl": bytes(lines)}


def open_documents(
    data: Path, options: Any, mixed: Sequence[str] = (), like: Mapping[str, str] | None = None
) -> Documents:
    """As `find_documents`, for files or for a pack."""
    if not is_packed(data, _RECORD):
        return find_documents(data, options, mixed, like)
    packed = read_typed_record(data / _RECORD, _Packed)
    for name, value in options.reading_key().items():
        if value != getattr(type(options), name) and msgspec.to_builtins([value]) != [packed.flags.get(name)]:
            raise InputError(
                f"--{name.replace('_', '-')} would do nothing, since {data} was packed without it"
            )
    sets = {
        split: {name: partial(_read, data / f"{split}-{place}") for place, name in enumerate(names)}
        for split, names in packed.sets.items()
    }
    if isinstance(options, Splitting) and list(sets["train"]) != (list(mixed) or ["train"]):
        raise InputError(
            f"{data} has the sources {', '.join(sets['train'])}. Give --mix as to `samestep pack`."
        )
    return Documents(packed.are_chats, packed.digests, asdict(packed), **sets)  # type: ignore[arg-type]


def _read(folder: Path) -> Iterator[Passage]:
    shards, decoder, count = open_shards(folder), msgspec.json.Decoder(Passage), 0
    for row in counted(range(len(shards)), f"reading {folder.name}", len(shards), "MiB"):
        shards.read_ahead(range(len(shards))[row : row + _SAMPLES_AHEAD])
        try:
            passages = decoder.decode_lines(shards[row]["jsonl"])
        except (ValueError, KeyError, msgspec.DecodeError) as error:
            raise InputError(f"{folder}, row {row} is not as `samestep pack` writes it: {error}") from None
        count += len(passages)
        yield from passages
    account.note(f"{folder.name}: {account.amount(count, 'packed passage')}")
