"""Speech corpora as plain rows. `sets` chooses between the layouts, which are `lists` or `folders`."""

from common.formats.speech.lists import Prompt, read_prompts
from common.formats.speech.rows import PLAIN_LIST, ListReading, Recording
from common.formats.speech.sets import find_corpus, read_recordings, training_recordings

__all__ = [
    "PLAIN_LIST",
    "ListReading",
    "Prompt",
    "Recording",
    "find_corpus",
    "read_prompts",
    "read_recordings",
    "training_recordings",
]
