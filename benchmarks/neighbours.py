"""Judges spoken words by the nearest recording: `python -m benchmarks.neighbours RUN LIST REFERENCES`.

Both lists name recordings that the run has not trained on. A sound is heard as the text of the reference
that is nearest by dynamic time warping of librosa's MFCCs. Whisper is no judge of such short, dull clips.
"""

import sys
from pathlib import Path

import numpy as np
from librosa.feature import mfcc
from librosa.sequence import dtw

from benchmarks.intelligibility import voices_of
from recipes.tacotron2.audio import Floats, read_sound
from recipes.tacotron2.formats.lists import read_list


def features(sound: Floats, rate: int) -> Floats:
    """Without the first coefficient, which is only the loudness."""
    return mfcc(y=sound, sr=rate, n_mfcc=13, n_fft=256, hop_length=80, n_mels=26)[1:]


def distance(first: Floats, second: Floats) -> float:
    costs, path = dtw(first, second)
    return float(costs[-1, -1] / len(path))


if __name__ == "__main__":
    recordings, references = read_list(Path(sys.argv[2])), read_list(Path(sys.argv[3]))
    voices, rate = voices_of(Path(sys.argv[1]), recordings)
    known = [features(read_sound(reference.path, rate), rate) for reference in references]
    for title, sounds in voices.items():
        nearest = [np.argmin([distance(features(sound, rate), other) for other in known]) for sound in sounds]
        wrong = [
            said.text for said, n in zip(recordings, nearest, strict=True) if said.text != references[n].text
        ]
        print(f"{title}: {len(sounds) - len(wrong)} of {len(sounds)} are recognised; not {wrong}")
