"""Which of a list's named columns hold the path, the text and the speaker."""

import logging
import re
from pathlib import Path

from common.runtime.errors import InputError

log = logging.getLogger(__name__)

PLAIN_LIST = (
    "Any data can be given as a train.txt like this:\n  path|text|speaker\n  wavs/1.wav|Good morning.|ann"
)
HEADER_ADVICE = "Say so in a first line: path|text|speaker, path|speaker|text, or path|text|normalised."
PATH_COLUMNS = ["path", "file", "file_name", "filename", "audio", "audio_file", "wav", "wav_filename"]
PATH_COLUMNS += ["audio_filepath", "audio_path", "file_path", "filepath", "wav_path", "id"]
"""The first that a header has is the one."""
# What a column holds, by its name in a header. Common Voice calls a speaker a client.
_ROLES = {
    "speaker": r"(speaker|spk|spkr|sid|voice|reader)s?(_?(id|name|number))?|client_id",
    "normalised": r"(.*_)?(norm|clean).*",
    "text": r"(raw_|original_)?(text|transcript|transcription|sentence)",
}


def role_of(name: str) -> str:
    """What a column of this name holds. An unknown column keeps its name."""
    return next((role for role, form in _ROLES.items() if re.fullmatch(form, name)), name)


def named_roles(header: list[str], path: Path) -> list[str]:
    """For each column "path", "text", "normalised", "speaker" or else its name."""
    roles = list(map(role_of, header))
    if not (path_column := next((name for name in PATH_COLUMNS if name in header), None)):
        raise InputError(f"{path}: none of the columns {header} is named as a path.\n{PLAIN_LIST}")
    roles[header.index(path_column)] = "path"
    if len(roles) == 2 and roles[1] not in (*_ROLES, "path"):
        roles[1] = "text"
    if not {"text", "normalised"} & set(roles) or any(roles.count(role) > 1 for role in _ROLES):
        raise InputError(f"{path}: can't tell the columns of {header} apart. {HEADER_ADVICE}")
    if unused := [role for role in roles if role not in (*_ROLES, "path")]:
        log.warning("%s: columns that are not text or speaker, and not used: %s", path, ", ".join(unused))
    return roles
