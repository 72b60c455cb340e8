"""Which commit of each model on the Hugging Face hub this process loads, so that a run can keep it."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from common.runtime.errors import InputError

_COMMIT = re.compile(r"[0-9a-f]{40}")
_asked: dict[str, str] = {}
_loaded: dict[str, str] = {}


def by_name(revisions: Iterable[str]) -> dict[str, str]:
    """From the values of --revisions."""
    found = {}
    for text in revisions:
        name, _, revision = text.partition("@")
        if not (name and revision):
            raise InputError(f"--revisions takes OWNER/NAME@REVISION, and not {text!r}")
        found[name] = revision
    return found


def as_values(revisions: Mapping[str, str]) -> tuple[str, ...]:
    return tuple(f"{name}@{revision}" for name, revision in sorted(revisions.items()))


def pin(revisions: Iterable[str]) -> None:
    """Models that are loaded from now on get these revisions. The command calls this before a recipe."""
    _asked.clear()
    _loaded.clear()
    _asked.update(by_name(revisions))


@contextmanager
def pinned(revisions: Iterable[str]) -> Iterator[None]:
    """As `pin`, for opening another run. What this process had pinned and loaded comes back afterwards."""
    asked, had = as_values(_asked), loaded()
    pin(revisions)
    try:
        yield
    finally:
        pin(asked)
        _loaded.update(had)


def loaded() -> dict[str, str]:
    """The commit of each hub model that has been loaded so far."""
    return dict(_loaded)


def commit_of(name: str) -> str:
    """The pinned commit, else the one in this machine's cache, else the hub's newest."""
    if name not in _loaded:
        revision = _asked.get(name, "main")
        _loaded[name] = cached_commit(name, revision) or _ask_the_hub(name, revision)
    return _loaded[name]


def cached_commit(name: str, revision: str = "main") -> str | None:
    """What a branch or tag stood for when this machine last fetched from it."""
    if _COMMIT.fullmatch(revision):
        return revision
    from huggingface_hub import constants  # A run without a hub model need not import this.

    with suppress(OSError):
        folder = Path(constants.HF_HUB_CACHE, "--".join(["models", *name.split("/")]))
        # Another rank may be writing the file.
        if _COMMIT.fullmatch(commit := (folder / "refs" / revision).read_text(encoding="ascii").strip()):
            return commit
    return None


def _ask_the_hub(name: str, revision: str) -> str:
    """Fetching a file also notes the commit in the cache, where later runs find it without a network."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        return Path(hf_hub_download(name, "config.json", revision=revision)).parent.name
    except EntryNotFoundError:  # A tokenizer's repository has no such file, but its commit is noted too.
        if commit := cached_commit(name, revision):
            return commit
        raise
