"""Checkpoints: tensors in safetensors' format, the rest in JSON, and checksums of both.

Under `--shard`, each rank adds a part with its rows of the sharded tensors. The tensor files are written and
read here, since the core installs without the safetensors package.
"""

import hashlib
import json
import logging
import math
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..data.locks import flush
from ..runtime.errors import InputError, RunFailed
from ..world import World
from .pieces import Part
from .state import Stored, copy_to_cpu, from_main, read_all

__all__ = ["Saver", "copy_to_cpu", "load_newest", "newest", "newest_step", "require_finite", "save"]

log = logging.getLogger(__name__)

FORMAT = 1
FORMAT_WITH_PARTS = 2
FORMAT_WITHOUT_FROZEN = 3
_TENSORS, _VALUES, _SUMS = "tensors.safetensors", "state.json", "SHA256SUMS"
_CHUNK_BYTES = 16 * 2**20
_DTYPES = {
    "BOOL": torch.bool,
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}


class Saver:
    """Saves in the background, so that training waits only for a copy. Memory holds one copy at a time.

    Args:
        folder: Where the checkpoints go.
        keep: How many to keep.
        first: Makes durable what must be so before a checkpoint is, such as the log.
        writers: The ranks that save a sharded state together.
    """

    def __init__(
        self, folder: Path, keep: int, first: Callable[[], None] = lambda: None, writers: World | None = None
    ) -> None:
        self._folder, self._keep, self._first = folder, keep, first
        self._writers = writers or World(torch.device("cpu"))
        self._thread = ThreadPoolExecutor(1)
        self._running: Future[None] | None = None

    def start(self, step: int, state: Mapping[str, Any]) -> None:
        self.wait()
        self._running = self._thread.submit(self._write, step, copy_to_cpu(state))

    def _write(self, step: int, state: Mapping[str, Any]) -> None:
        own = {name: each.rows if isinstance(each, Part) else each for name, each in state["model"].items()}
        self._writers.on_all(lambda: require_finite(own, step))
        self._writers.on_main(self._first)
        save(self._folder, step, state, self._keep, self._writers)

    @property
    def failed(self) -> bool:
        return bool(self._running and self._running.done() and self._running.exception())

    def wait(self) -> None:
        """Until the latest checkpoint is whole and durable. Raises what kept it from that."""
        if self._running:
            self._running.result()

    def close(self) -> None:
        self._thread.shutdown()


def require_finite(weights: Mapping[str, Any], step: int) -> None:
    """A finite gradient can still make a weight overflow, and such a save would push out a good one."""
    for name, tensor in weights.items():
        if isinstance(tensor, Tensor) and tensor.is_floating_point() and not tensor.isfinite().all():
            raise RunFailed(
                f"{name} is not finite after step {step}, so nothing is saved. Try a lower learning rate."
            )


def save(folder: Path, step: int, state: Mapping[str, Any], keep: int, writers: Any = None) -> None:
    """Saves what `copy_to_cpu` made of nested dicts, and only then removes the oldest checkpoints.

    Of a sharded state, every rank among the stepper's `writers` saves its part, and so calls this.
    """
    tensors: dict[str, Tensor] = {}
    rows: dict[str, Tensor] = {}
    version = FORMAT_WITHOUT_FROZEN if {"model", "frozen"} <= state.keys() else FORMAT
    stored = {"format": version, "state": _take_tensors(state, "", tensors, rows)}
    path, writers = folder / f"step-{step:08d}", writers or World(torch.device("cpu"))
    staged, old = (folder / f".{path.name}.{suffix}" for suffix in ("partial", "old"))
    if rows and writers.size == 1:
        raise ValueError("a sharded state must be saved by all of its stepper's `writers`")

    def clear() -> None:
        for leftover in (staged, old) if writers.is_main else ():
            shutil.rmtree(leftover, ignore_errors=True)

    def begin() -> str:
        """Returns a file by which another rank can tell that it sees the same disk."""
        with _failure_explained(path):
            clear()
            staged.mkdir(parents=True)
            (staged / (token := secrets.token_hex(8))).touch()
        return token

    def end() -> None:
        with _failure_explained(path):
            (staged / token).unlink()
            contents = {_TENSORS: _encoded(tensors), _VALUES: [json.dumps(stored).encode()]}
            sums = [
                f"{_write(staged / name, chunks)}  {name}\n".encode() for name, chunks in contents.items()
            ]
            _write(staged / _SUMS, sums)
            # A rename is atomic, but only what was flushed before it is sure to survive a power cut.
            flush(staged)
            if path.exists():
                path.rename(old)
            staged.rename(path)
            flush(folder)
        _prune(folder, step, keep)

    try:
        token = writers.on_main(begin)
        if rows:
            parts = _write_parts(staged, (staged / token).exists(), path, rows, writers)
            # The parts' checksums go into state.json, so that an older release gets as far as the format.
            stored |= {"format": max(version, FORMAT_WITH_PARTS), "parts": parts}
        writers.on_main(end)
    finally:
        clear()


def _write_parts(staged: Path, sees_it: bool, path: Path, rows: dict[str, Tensor], team: Any) -> Any:
    """Returns each part's checksum. A rank whose node has a disk of its own sends its part to rank 0."""
    files = [staged / f"part-{rank:05d}.safetensors" for rank in range(team.size)]

    def write_own() -> str | None:
        with _failure_explained(path):
            return _write(files[team.rank], _encoded(rows)) if sees_it else None

    def write_those_sent() -> dict[str, str]:
        sent = {rank: iter(partial(team.receive, rank), None) for rank, own in enumerate(digests) if not own}
        try:
            with _failure_explained(path):
                return {file.name: digests[r] or _write(file, sent[r]) for r, file in enumerate(files)}
        finally:
            for stream in sent.values():  # A sender would otherwise wait for ever.
                for _ in stream:
                    pass

    digests = team.on_all(write_own)
    if not sees_it:
        for chunk in _encoded(rows):
            team.send_to_main(bytes(chunk))
        team.send_to_main(None)
    return team.on_main(write_those_sent)


@contextmanager
def _failure_explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunFailed(
            f"can't write {path}: {error.strerror}. The earlier checkpoints are intact."
        ) from None


def _encoded(tensors: Mapping[str, Tensor]) -> Iterator[Any]:
    """A safetensors file in chunks: its header's length, the header in JSON, and the tensors' bytes."""
    kinds, header, end = {dtype: name for name, dtype in _DTYPES.items()}, {}, 0
    # The widest types come first, so that every tensor is aligned.
    for name, each in sorted(tensors.items(), key=lambda pair: (-pair[1].itemsize, pair[0])):
        if each.dtype not in kinds or each.layout != torch.strided:
            raise InputError(f"a checkpoint can't hold {name}, a {each.layout} tensor of {each.dtype}")
        start, end = end, end + each.nbytes
        header[name] = {"dtype": kinds[each.dtype], "shape": each.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for name in header:
        content = _bytes_of(tensors[name])
        yield from (content[start : start + _CHUNK_BYTES] for start in range(0, len(content), _CHUNK_BYTES))


def _bytes_of(tensor: Tensor) -> Any:
    return (
        tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().data
        if tensor.numel()
        else bytearray()
    )


def _write(file: Path, chunks: Iterable[Any]) -> str:
    """Writes a file durably, and returns its checksum."""
    digest = hashlib.sha256()
    with file.open("wb") as output:
        for chunk in chunks:
            output.write(chunk)
            digest.update(chunk)
        output.flush()
        os.fsync(output.fileno())
    return digest.hexdigest()


def _prune(folder: Path, step: int, keep: int) -> None:
    # Any checkpoint from a later step is one that the resume found damaged.
    kept = {f"step-{other:08d}" for other in [each for each in saved_steps(folder) if each <= step][-keep:]}
    for entry in folder.glob("*step-*"):
        if entry.name not in kept and re.fullmatch(r"step-\d{8,}|\.step-\d+\.(partial|old)", entry.name):
            shutil.rmtree(entry)


def saved_steps(folder: Path) -> list[int]:
    names = (path.name for path in folder.glob("step-*"))
    return sorted(int(name.removeprefix("step-")) for name in names if re.fullmatch(r"step-\d{8,}", name))


def newest_step(folder: Path) -> int:
    return max(saved_steps(folder), default=0)


def newest(folder: Path, world: World, up_to: float = math.inf) -> dict[str, Any] | None:
    """Opens the latest valid checkpoint lazily, for a `load_state_dict`. Call this on all ranks."""
    return from_main(world, lambda: _open_newest(folder, up_to))


def load_newest(folder: Path, up_to: float = math.inf) -> dict[str, Any] | None:
    """Reads the latest valid checkpoint of a step `up_to` this one. None if there is none that early."""
    return read_all(_open_newest(folder, up_to))


def _open_newest(folder: Path, up_to: float) -> dict[str, Any] | None:
    candidates = [folder / f"step-{step:08d}" for step in saved_steps(folder) if step <= up_to]
    for path in reversed(candidates):
        try:
            if (state := _open(path)) is not None:
                return state
            log.warning("%s is damaged (its checksums differ); trying an earlier one", path)
        except FileNotFoundError as error:
            log.warning("%s is damaged (%s is missing); trying an earlier one", path, error.filename)
    if candidates:
        raise InputError(
            f"every checkpoint in {folder} is damaged. Remove that folder to train from the start."
        )
    return None


def _open(path: Path) -> dict[str, Any] | None:
    """The state, with a `Stored` for each tensor. None if a checksum differs."""
    sums = "".join(f"{_checksum(path / name)}  {name}\n" for name in (_TENSORS, _VALUES))
    if (path / _SUMS).read_bytes() != sums.encode():
        return None
    stored = json.loads((path / _VALUES).read_bytes())
    if stored["format"] > FORMAT_WITHOUT_FROZEN:
        raise InputError(f"{path} has format {stored['format']}, which needs a newer samestep")
    parts = {path / Path(name).name: digest for name, digest in stored.get("parts", {}).items()}
    with ThreadPoolExecutor() as threads:
        if list(threads.map(_checksum, parts)) != list(parts.values()):
            return None
    tensors = _tensors_in([path / _TENSORS]) | _tensors_in(list(parts))
    return _migrated(_put_tensors(stored["state"], tensors))


def _migrated(state: Any) -> Any:
    """Fills in what older releases left out. A loop of one's own may have saved several states in one."""
    if not isinstance(state, dict):
        return state
    if not {"model", "optimizer", "bad_steps"} <= state.keys():
        return {name: _migrated(item) for name, item in state.items()}
    steps = state.get("progress", {}).get("step", 0)
    missing: dict[str, Any] = {
        "steps_taken": steps,
        "optimizer_layout": None,
        "optimizer_groups": [],
        "average": None,
    }
    return missing | {"buffers": {}, "extras": {}} | state


def _checksum(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def _tensors_in(files: Sequence[Path]) -> dict[str, Stored]:
    """Each file has the next rows of every tensor."""
    found: dict[str, Stored] = {}
    spans: dict[str, list[tuple[Path, int, int]]] = {}
    for file in files:
        with file.open("rb") as content:
            header = json.loads(content.read(int.from_bytes(content.read(8), "little")))
            data = content.tell()
        for name, entry in header.items():
            (start, end), shape, dtype = entry["data_offsets"], entry["shape"], _DTYPES[entry["dtype"]]
            spans.setdefault(name, []).append((file, data + start, end - start))
            size = torch.Size([found[name].shape[0] + shape[0], *shape[1:]] if name in found else shape)
            found[name] = Stored(size, dtype, partial(_read, spans[name], size, dtype))
    return found


def _read(spans: Sequence[tuple[Path, int, int]], shape: torch.Size, dtype: torch.dtype) -> Tensor:
    room = _bytes_of(tensor := torch.empty(shape, dtype=dtype, device="cpu"))
    for file, start, length in spans:
        try:
            with file.open("rb") as content:
                content.seek(start)
                content.readinto(room[:length])
        except FileNotFoundError:
            raise RunFailed(f"{file.parent} was removed while it was read. Run the command again.") from None
        room = room[length:]
    return tensor


def _take_tensors(value: Any, name: str, tensors: dict[str, Tensor], rows: dict[str, Tensor]) -> Any:
    if isinstance(value, Mapping):
        return {key: _take_tensors(item, f"{name}/{key}", tensors, rows) for key, item in value.items()}
    if isinstance(value, Part):
        rows[name] = value.rows
    elif isinstance(value, Tensor):
        tensors[name] = value
    else:
        return value
    return {"$tensor": name}


def _put_tensors(value: Any, tensors: Mapping[str, Stored]) -> Any:
    if not isinstance(value, dict):
        return value
    if "$tensor" in value:
        return tensors[value["$tensor"]]
    return {key: _put_tensors(item, tensors) for key, item in value.items()}
