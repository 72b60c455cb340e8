"""`samestep transcribe` and `samestep proofread`."""

import csv
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr
import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from hypothesis import given, settings
from hypothesis import strategies as st

from common.cli import speech
from common.runtime import InputError
from common.speech.audio import read_sound
from common.speech.judge import edits, words_of
from common.speech.pauses import cut_file, cut_samples
from common.speech.transcripts import mismatches
from common.speech.whisper import RATE, Whisper, Word, text_of
from support import SHARED, contents, needs_shared, samestep
from toy.corpora import corpus, listed, transcripts
from toy.voices import write_voices, write_whisper


def reading(*seconds, rate=8000, noise=0.0):
    """Silence and a tone in turn, of these lengths."""
    parts = [
        np.sin(np.arange(round(each * rate)) * 2000 / rate) * (at % 2) for at, each in enumerate(seconds)
    ]
    sound = 0.3 * np.concatenate(parts)
    return (sound + np.random.default_rng(0).normal(0, noise, len(sound))).astype(np.float32)


def rows_of(folder):
    with (folder / "metadata.tsv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file, delimiter="\t"))


def words(*arguments):
    return list(map(str, arguments))


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return ["--whisper", write_whisper(tmp_path_factory.mktemp("whisper"), ['"Abc",', "de."])]


@pytest.mark.parametrize(
    ("name", "rate", "channels", "gain", "noise"),
    [
        ("a.wav", 8000, 1, 1, 0),
        ("a.wav", 22_050, 2, 0.02, 0),
        ("a.flac", 44_100, 1, 1, 0.02),
        ("a.mp3", 16_000, 1, 1, 0.001),
    ],
)
def test_cuts_are_at_long_pauses_and_then_at_the_longest(tmp_path, name, rate, channels, gain, noise):
    # A word alone, a click, and three phrases that are too long together.
    sound = reading(60, 0.5, 2, 0.02, 2, 3, 0.3, 3, 0.6, 3, 1, rate=rate, noise=noise)
    soundfile.write(tmp_path / name, (gain * (sound + 0.1))[:, None].repeat(channels, 1), rate)
    found = [(start + 0.12, end - 0.12) for start, end, _ in cut_file(tmp_path / name, 8)]
    np.testing.assert_allclose(found, [(60, 60.5), (64.52, 70.82), (71.42, 74.42)], atol=0.06)


def test_padding_with_zeros_hides_no_pause():
    padded = np.pad(reading(0.5, 3, 0.6, 3, 0.5, noise=0.01), 4 * 8000)
    assert [span.is_broken for span in cut_samples(padded, 8000, 4)] == [False, False]


@given(st.lists(st.floats(0.15, 7), min_size=2, max_size=12), st.floats(2, 30))
@settings(deadline=None, max_examples=40)
def test_each_sound_is_in_one_clip_and_no_clip_is_too_long(seconds, most):
    sound = reading(5, *seconds, rate=4000)
    covered = np.zeros(len(sound))
    for start, end, _ in cut_samples(sound, 4000, most):
        assert end - start <= most + 1e-9
        covered[round(start * 4000) : round(end * 4000)] += 1
    assert covered.max() == 1 and not sound[:-40][covered[:-40] == 0].any()


def test_a_recording_becomes_a_corpus_that_a_second_call_leaves_alone(tmp_path, toy):
    soundfile.write(first := tmp_path / "one.wav", reading(1, 1, 1.5, 1, 60, 3.5, 1), 8000)
    soundfile.write(second := tmp_path / "two.flac", reading(1, 1, 1.5, 1, 1.5, 4.2, 1) / 20, 8000)
    command = ["transcribe", first, second, "--out", out := tmp_path / "corpus", "--max-seconds", 4, *toy]
    output = samestep(*command, "--language", "en-gb")
    assert "wrote 7 clips" in output and output.rstrip().endswith("--language en-gb")
    rows = rows_of(out)
    assert [row["at"] for row in rows[:4]] == [
        "one.wav 0:00",
        "one.wav 0:03",
        "one.wav 1:04",
        "two.flac 0:00",
    ]
    assert [row["doubt"] for row in rows[:5]] == ["", "", "few words for its length", "", ""]
    assert all("cut without a pause" in row["doubt"] for row in rows[5:])
    louder = reading(0.12, 1, 0.12) * 0.7 / 0.3
    np.testing.assert_allclose(soundfile.read(out / rows[1]["path"])[0], louder, atol=0.02)
    peaks = [np.abs(soundfile.read(out / row["path"])[0]).max() for row in rows]
    assert peaks == pytest.approx([0.7] * 7, abs=0.02)

    table = out / "metadata.tsv"
    table.write_bytes(table.read_bytes().replace(b"de.", b"ed.", 1))
    before = contents(out)
    with pytest.raises(InputError, match="may hold your corrections"):
        speech.transcribe(words(*command[1:]))
    assert contents(out) == before
    _, train, val = corpus(out)
    assert sorted(transcripts(train) + transcripts(val)) == ['"Abc", de.'] * 6 + ['"Abc", ed.']


@pytest.mark.parametrize(
    ("sound", "flags", "message"),
    [
        (None, [], "a.wav is no file"),
        (b"text", [], "not readable as sound.*ffmpeg"),
        (reading(0), [], "has no speech"),
        (reading(3), [], "has no speech"),
        (reading(3, noise=0.1), [], "has no speech"),
        (reading(1, 1) * np.nan, [], "no numbers"),
        (reading(1, 1), ["--language", "de"], "has no 'de'"),
        (reading(1, 1), ["--max-seconds", 31], "--max-seconds"),
    ],
)
def test_refusals_leave_nothing_behind(tmp_path, toy, sound, flags, message):
    if isinstance(sound, bytes):
        (tmp_path / "a.wav").write_bytes(sound)
    elif sound is not None:
        soundfile.write(tmp_path / "a.wav", sound, 8000, "FLOAT")
    with pytest.raises(InputError, match=message):
        speech.transcribe(words(tmp_path / "a.wav", "--out", tmp_path / "out", *toy, *flags))
    assert not (tmp_path / "out").exists()


def test_proofreading_names_the_rows_of_every_list_that_differ(tmp_path, toy):
    write_voices(tmp_path, 3).joinpath("metadata.csv").unlink()
    soundfile.write(tmp_path / "wavs/long.wav", reading(2, 20, 0.5, 20), 8000)
    soundfile.write(tmp_path / "wavs/silent.wav", reading(1), 8000)
    (tmp_path / "train.txt").write_text("0|ABC de!\n1|abc\nlong|abc de abc de\nsilent|abc de\n")
    (tmp_path / "val.txt").write_text("2|abc be\n")
    found = samestep("proofread", tmp_path, *toy, stderr=None).replace(f"{tmp_path}/", "")
    assert found.splitlines() == [
        "train.txt, line 4: silent.wav is silent",
        'train.txt, line 2: 1.wav has nothing where Whisper hears "de"',
        'val.txt, line 1: 2.wav has "be" where Whisper hears "de"',
    ]


@pytest.mark.parametrize(
    ("text", "is_named"),
    [
        ("press two for voice mail, Mr. Smith", False),
        ("Press 2 for voicemail, Mr. Smythe.", False),
        ("Press 3 for voicemail, Mr. Smith.", True),
        ("Press 2 voicemail, Mr. Smith.", True),
        ("Press 2 for your voicemail, Mr. Smith.", True),
        ("Press 2 for voicemail, Mr. Brown or Mrs. Green.", True),
    ],
)
def test_only_differences_that_can_be_heard_and_that_whisper_is_sure_of_count(text, is_named):
    heard = [
        *(Word(f" {word}", 0.99) for word in ["Press", "2", "for", "voicemail,", "Mr."]),
        Word(" Smith.", 0.2),
    ]
    assert bool(mismatches(heard, text, "en")) == is_named


@needs_shared
@pytest.mark.slow
def test_with_the_real_whisper(tmp_path, capsys):
    if not isinstance(weights := try_to_load_from_cache("openai/whisper-base", "model.safetensors"), str):
        pytest.skip("openai/whisper-base has not been downloaded")
    folder, recordings = Path(weights).parent, listed(SHARED / "tts/ljspeech-85/metadata.csv")[:4]
    sounds = [np.pad(read_sound(Path(each.path), 22_050), 14_000) for each in recordings]
    soundfile.write(tmp_path / "a.mp3", np.concatenate(sounds), 22_050)
    speech.transcribe(words(tmp_path / "a.mp3", "--out", out := tmp_path / "out", "--whisper", folder))
    for row, each in zip(rows := rows_of(out), recordings, strict=True):
        assert edits(words_of(row["text"], "en"), words_of(each.text, "en")) <= 2

    (out / "metadata.tsv").write_text(f"path\ttext\n{rows[1]['path']}\tin being completely modern\n")
    capsys.readouterr()
    speech.proofread(words(out, "--whisper", folder))
    assert capsys.readouterr().out.endswith('has "completely" where Whisper hears "comparatively"\n')

    sound = soxr.resample(sounds[0], 22_050, RATE)
    theirs = transformers.pipeline("automatic-speech-recognition", str(folder), device="cpu")
    expected = theirs(sound, generate_kwargs={"language": "en", "num_beams": 1})["text"].strip()
    assert text_of(Whisper(str(folder), "", torch.device("cpu")).hear([sound], "en")[0]) == expected
