"""The commands that make and check a speech corpus."""

from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from common.cli.flags import HELP
from common.cli.options import parse_flags
from common.formats.speech import ListReading
from common.runtime import InputError, logs, process
from common.speech import Listening


@dataclass(frozen=True, kw_only=True)
class Transcribing(Listening):
    """Cuts long recordings of one speaker at their pauses, and lists the clips with the texts that Whisper
    hears in them, for you to correct. The clips that may be wrong are marked."""

    out: Path
    """A new or empty folder, for the corpus."""
    max_seconds: Annotated[float, Meta(ge=2, le=30)] = 12.0
    """The longest clip."""


@dataclass(frozen=True, kw_only=True)
class Proofreading(Listening, ListReading):
    """Names the recordings of a speech corpus, or of one list, in which Whisper hears other words than their
    texts have. It changes nothing."""

    cache_dir: Path | None = None
    """Where sound that lies inside a table is unpacked. Default: as in training."""


def transcribe(arguments: list[str]) -> int:
    paths, flags = _paths_and_flags(arguments, "samestep transcribe takes one or more recordings first")
    settings = parse_flags(Transcribing, flags, "samestep transcribe RECORDING...")
    process.load_torch()
    from common.speech import transcripts

    transcripts.transcribe(paths, settings.out, settings.max_seconds, settings)
    return 0


def proofread(arguments: list[str]) -> int:
    paths, flags = _paths_and_flags(arguments, usage := "samestep proofread takes one corpus or list first")
    settings = parse_flags(Proofreading, flags, "samestep proofread CORPUS")
    if len(paths) > 1:
        raise InputError(usage)
    logs.use_stderr()  # The lines may go into a pipe.
    process.load_torch()
    from common.speech import transcripts

    for line in transcripts.proofread(paths[0], settings, settings, settings.cache_dir):
        print(line)
    return 0


def _paths_and_flags(arguments: list[str], usage: str) -> tuple[list[Path], list[str]]:
    logs.start("common", is_main=True)
    paths = [Path(word) for word in takewhile(lambda word: not word.startswith("-"), arguments)]
    if not paths and not HELP & set(arguments):
        raise InputError(usage)
    return paths, arguments[len(paths) :]
