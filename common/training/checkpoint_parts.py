"""The files in which each rank saves its rows of the sharded tensors."""

import hashlib
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError
from safetensors.torch import save, save_file
from torch import Tensor

from common.files.digest import digest_file
from common.runtime.errors import RunFailed

if TYPE_CHECKING:
    from common.world.shard_group import Team

_CHUNK_BYTES = 16 * 2**20


def write_parts(staged: Path, path: Path, rows: dict[str, Tensor], team: "Team") -> dict[str, str]:
    """Every rank of the team calls this. Returns each file's checksum, in the order of the ranks.

    `staged` is the folder that rank 0 has made, and will rename to `path`. A rank that doesn't see it, since
    its node has a disk of its own, sends its part to rank 0.
    """

    def mark() -> str:
        with failure_explained(path):
            (token := staged / f"token-{secrets.token_hex(8)}").touch()
        return token.name

    def write_own() -> str | None:
        if not (staged / token).exists():
            return None
        with failure_explained(path):
            save_file(rows, file := staged / _name(team.rank))
            with file.open("rb") as written:  # Rank 0's flush does not reach another node's cache.
                os.fsync(written.fileno())
            return digest_file(file)

    def write_those_sent() -> dict[str, str]:
        streams = {
            rank: iter(partial(team.receive, rank), b"") for rank, own in enumerate(digests) if not own
        }
        try:
            with failure_explained(path):
                (staged / token).unlink()
                return {
                    _name(rank): own or _write(staged / _name(rank), streams[rank])
                    for rank, own in enumerate(digests)
                }
        finally:
            for stream in streams.values():  # A sender would otherwise wait for ever.
                for _ in stream:
                    pass

    token = team.on_main(mark)
    digests = team.on_all(write_own)
    if not digests[team.rank]:
        content = save(rows)
        for start in range(0, len(content), _CHUNK_BYTES):
            team.send_to_main(content[start : start + _CHUNK_BYTES])
        team.send_to_main(b"")
    return team.on_main(write_those_sent)


@contextmanager
def failure_explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise RunFailed(f"can't write {path}: {cause}. The earlier checkpoints are intact.") from None


def _write(file: Path, chunks: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    with file.open("wb") as output:
        for chunk in chunks:
            output.write(chunk)
            digest.update(chunk)
    return digest.hexdigest()


def _name(rank: int) -> str:
    return f"part-{rank:05d}.safetensors"
