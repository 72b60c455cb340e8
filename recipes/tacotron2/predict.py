"""A voice at work: scored on recordings, in validation and by `samestep eval`, or speaking new text."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain, islice
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from common.files import check_new_folder, map_in_threads
from common.formats.speech import Prompt, read_prompts
from common.runtime import InputError, working
from common.runtime.atomic import filled_whole, write_json_lines, writing
from common.settings import Machine
from common.speech.audio import Floats, as_wav
from common.speech.corpus import samples_of
from common.speech.judge import Judge, alignment_score, distance
from common.speech.vocoder import Vocoder
from common.training import Scores, predict_rows, require_texts, score_sets
from common.world import World
from recipes.tacotron2.config import EvalConfig, PredictConfig
from recipes.tacotron2.data import Speech, load_set
from recipes.tacotron2.model import load_voice
from recipes.tacotron2.model.voice import Batch, Row, Utterance, Voice, collate

log = logging.getLogger(__name__)

METRICS = {"attention": ("loss", "distance", "alignment", "stopped"), "durations": ("loss", "distance")}
"""By decoder. A model with durations always aligns and stops."""

_LISTING = "speech.jsonl"
# Every rank holds the mels of so many lines at a time. The others wait while rank 0 turns them into sound.
_LINES_AT_ONCE = 256

Entry = dict[str, Any]
Output = tuple[int, Floats, Floats, Entry]
"""A file's number, its samples, its mels, and its entry in the listing."""
Job = tuple[int, Callable[[range], Iterable[Output]]]
"""How many files to write, and a function for some of them. Its result is lazy: only rank 0 needs sound."""


def score(model: Voice, speech: Speech, machine: Machine, world: World, judge: Judge | None = None) -> Scores:
    """The loss with the recordings as input, and how near the freely spoken texts come to them."""
    collating, scoring = partial(_with_sentences, speech), partial(_score_rows, judge)
    numbers, lengths = range(len(speech)), speech.clips.frames
    rows = predict_rows(model, scoring, numbers, machine, world, collate=collating, lengths=lengths)
    sums, counts = np.array([row.pop("terms") for row in rows]).sum(0).T
    metrics = {"loss": float((sums / counts).sum())}
    metrics |= {name: fmean(row[name] for row in rows) for name in METRICS[model.card.layout.decoder][1:]}
    for row, (recording, _, symbols) in enumerate(speech.clips):
        errors = judge.errors(rows[row]["heard"], recording.text) if judge else {}
        rows[row] = {"file": recording.name, "text": symbols} | rows[row] | errors
    if judge:
        metrics["word_errors"] = sum(row["errors"] for row in rows) / sum(row["words"] for row in rows)
    return Scores(metrics, rows)


def _with_sentences(speech: Speech, rows: Sequence[int]) -> tuple[Batch, Batch, list[int]]:
    """Some recordings for the loss, their texts as `predict` would speak them, and each one's sentences."""
    texts = [speech.card.sentence_rows(speech.clips[row].symbols, speech.speakers[row]) for row in rows]
    return collate([speech[row] for row in rows]), collate(list(chain(*texts))), list(map(len, texts))


def _score_rows(
    judge: Judge | None, model: Voice, batches: tuple[Batch, Batch, list[int]]
) -> Iterator[Entry]:
    (batch, sentences, counts), rate = batches, model.card.audio.frames_per_second
    predicted, terms = model(batch), model.loss_terms().values()
    sums = [(term.sums(predicted, batch).tolist(), term.counts(batch).tolist()) for term in terms]
    utterances = iter(model.speak(sentences))
    for row, (count, frames) in enumerate(zip(counts, batch.frames.tolist(), strict=True)):
        spoken = list(islice(utterances, count))
        mel = np.concatenate(model.card.with_pauses(spoken))
        scores = {
            "prediction": round(len(mel) / rate, 3),
            "recorded": round(frames / rate, 3),
            "distance": distance(mel, batch.mels[row, :frames].numpy(force=True)),
            "terms": [(totals[row], sizes[row]) for totals, sizes in sums],
        }
        if model.card.layout.decoder == "attention":
            scores["stopped"] = all(each.stopped for each in spoken)
            scores["alignment"] = fmean(alignment_score(each.attention) for each in spoken)
        yield scores | ({"heard": judge.hear(judge.vocoder(mel))} if judge else {})


def evaluate(folder: Path, config: EvalConfig, world: World) -> None:
    """Scores the voice saved in `folder` on a list of recordings, or on a folder's validation list."""
    model, judge = load_voice(folder).to(world.device), None
    speech = load_set(config.data, "val", model.card, config)
    if config.judge:
        vocoder = Vocoder(config, model.card.audio, world.device, config.check_vocoder)
        vocoder(speech.clips.mel(0))  # A misfit shows best on a recording's mels.
        judge = Judge(config.judge, model.card.spelling, vocoder, world.device)
    score_sets({"eval": speech}, lambda each: score(model, each, config, world, judge), config, world)


class _Speaker:
    """The one path from texts to sound."""

    def __init__(self, model: Voice, config: PredictConfig, world: World) -> None:
        if config.pace != 1 and model.card.layout.decoder == "attention":
            raise InputError("--pace needs a model with --decoder durations: attention finds its own pace")
        self._card, self._config = model.card, config
        self._vocoder = Vocoder(config, model.card.audio, world.device, config.check_vocoder)
        if not config.vocoder:
            log.info("without --vocoder, Griffin-Lim makes a metallic sound. %s", self._vocoder.advice)
        speak = partial(type(model).speak, max_seconds=config.max_seconds, pace=config.pace)
        self._predict = partial(predict_rows, model, speak, machine=config, world=world, collate=collate)

    def read(self, prompts: Sequence[Prompt]) -> list[list[Row]]:
        """Each prompt's sentences. All are checked before any is spoken."""
        card, config = self._card, self._config
        for each in prompts if config.check_text else ():
            card.spelling.refuse_arpabet(each.text, each.place)
        symbols = list(map_in_threads(lambda each: card.spelling(each.text, each.place), prompts))
        places = (each.place for each in prompts)
        card.check_texts(config.input.name, zip(symbols, places, strict=True), config.check_text)
        speakers = (card.speaker_number(each.speaker or config.speaker, each.place) for each in prompts)
        return list(map(card.sentence_rows, symbols, speakers))

    def speak(self, lines: Sequence[list[Row]]) -> list[list[Utterance]]:
        """Call it on all ranks."""
        rows = list(chain(*lines))
        spoken = iter(self._predict(rows, lengths=[len(letters) for letters, _, _ in rows]))
        return [list(islice(spoken, len(sentences))) for sentences in lines]

    def sound(self, sentences: list[Utterance]) -> Entry:
        samples = np.concatenate([self._vocoder(mel) for mel in self._card.with_pauses(sentences)])
        stopped = all(each.stopped for each in sentences)
        return {"prediction": samples, "sample_rate": self._card.audio.sample_rate, "stopped": stopped}


def predictor(folder: Path, config: PredictConfig, world: World) -> Callable[[Sequence[str]], list[Entry]]:
    """A function from lines of `text` or `text|speaker` to their sound, as samples."""
    speaker = _Speaker(load_voice(folder).to(world.device), config, world)

    def sounds(lines: Sequence[str]) -> list[Entry]:
        require_texts(lines)
        prompts = [Prompt.of_line(config.input, *each) for each in enumerate(lines, 1)]
        return list(map(speaker.sound, speaker.speak(speaker.read(prompts))))

    return sounds


def predict(folder: Path, config: PredictConfig, world: World) -> None:
    """Writes a WAV file for each line or row of --input."""
    if config.output.suffix.lower() == ".wav":
        raise InputError("--output takes a new or empty folder, for a WAV file a line")
    world.on_main(lambda: check_new_folder(config.output, "--output"))
    model, listing = load_voice(folder).to(world.device), list[Entry]()
    count, compute = (_following if config.teacher_forced else _speaking)(model, config, world)

    def write(outputs: Iterable[Output]) -> None:
        with writing(config.output):
            for number, samples, mel, entry in outputs:
                (output / f"{number:04d}.wav").write_bytes(as_wav(samples, model.card.audio.sample_rate))
                if config.mels or config.teacher_forced:
                    np.save(output / f"{number:04d}.npy", mel.T)
                listing.append(entry)
                work.done += 1

    with ExitStack() as stack, working("speaking", count, "lines") as work:
        output = world.on_main(lambda: stack.enter_context(filled_whole(config.output, _LISTING)))
        for first in range(0, count, _LINES_AT_ONCE):
            world.on_main(partial(write, compute(range(count)[first : first + _LINES_AT_ONCE])))
        world.on_main(lambda: write_json_lines(output / _LISTING, listing))
        world.on_main(stack.close)
    log.info("wrote %d WAV files to %s", count, config.output)


def _speaking(model: Voice, config: PredictConfig, world: World) -> Job:
    prompts = read_prompts(config.input, config)
    speaker, rate = _Speaker(model, config, world), model.card.audio.frames_per_second
    rows = speaker.read(prompts)

    def output(index: int, said: list[Utterance]) -> Output:
        line, _, text, _ = prompts[index]
        mel, sound = np.concatenate(model.card.with_pauses(said)), speaker.sound(said)
        for cut in (len(each.mel) / rate for each in said if not each.stopped):
            log.warning("line %d did not stop by itself, and is cut at %.1f s. See --max-seconds.", line, cut)
        entry = {"line": line, "text": text, "prediction": f"{line:04d}.wav"}
        entry |= {"seconds": len(mel) / rate, "stopped": sound["stopped"]}
        return line, sound["prediction"], mel, entry

    return len(rows), lambda some: map(output, some, speaker.speak([rows[index] for index in some]))


def _following(model: Voice, config: PredictConfig, world: World) -> Job:
    """Pairs for a vocoder to learn from: a trimmed recording, and the model's mels for it."""
    speech, audio = load_set(config.input, "train", model.card, config), model.card.audio
    frames = speech.clips.frames

    def follow(model: Voice, batch: Batch) -> Iterable[Floats]:
        return model(batch).mels.numpy(force=True)

    def output(row: int, padded: Floats) -> Output:
        recording, mel = speech.clips[row].recording, padded[: frames[row]]
        samples = samples_of(recording, audio)
        entry = {"recording": recording.written, "text": recording.text, "prediction": f"{row + 1:04d}.npy"}
        return row + 1, np.pad(samples, (0, len(mel) * audio.hop - len(samples))), mel, entry

    mels = partial(predict_rows, model, follow, speech, config, world, collate=collate, lengths=frames)
    return len(speech), lambda some: map(output, some, mels(rows=some))
