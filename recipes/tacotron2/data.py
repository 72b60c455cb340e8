"""From a corpus to rows of (letters, speaker, spectrogram): what is trained on, and what is held out."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from torch.nn import functional

from common.files import account, count_shared, hold_out
from common.formats.speech import PLAIN_LIST, Recording, find_corpus, read_recordings, training_recordings
from common.runtime import InputError
from common.runtime.runs import model_folder
from common.speech import Audio, english
from common.speech.corpus import Clips, load_clips
from common.speech.demo import demo_folder
from common.speech.text import Spelling
from common.training import padded_size
from recipes.tacotron2.config import Config, EvalConfig, Layout, PredictConfig, part_of
from recipes.tacotron2.model.voice import Batch, Card, Row, collate

_LONGEST_TEXT = 2000


class Speech:
    """A dataset of clips, as the model with this `card` reads them."""

    def __init__(self, name: str, clips: Clips, card: Card, is_strict: bool = False) -> None:
        self.clips, self.card = clips, card
        self.shared = 0
        """How many of a validation set's recordings are trained on too."""
        for recording, _, symbols in clips.where(clips.lengths > _LONGEST_TEXT):
            raise InputError(
                f"{recording.place}: {len(symbols)} characters, over {_LONGEST_TEXT}. Cut it up."
            )
        card.check_texts(name, ((clip.symbols, clip.recording.place) for clip in clips), is_strict)
        speakers = (card.speaker_number(each.speaker, each.place) for each, _, _ in clips)
        self.speakers = np.fromiter(speakers, int)

    def __len__(self) -> int:
        return len(self.clips)

    def __getitem__(self, row: int) -> Row:
        return self.card.letters_of(self.clips[row].symbols), int(self.speakers[row]), self.clips.mel(row)

    def describe(self, row: int) -> list[str]:
        recording, _, symbols = self.clips[row]
        return [recording.name, *[recording.text] * (self.card.text == "phonemes"), symbols]


def collate_to_few_shapes(rows: Sequence[Row]) -> Batch:
    """For CUDA graphs."""
    batch = collate(rows)
    letters, frames = batch.letters.shape[1], batch.mels.shape[1]
    return batch._replace(
        letters=functional.pad(batch.letters, (0, padded_size(letters, 32, per_doubling=2) - letters)),
        mels=functional.pad(batch.mels, (0, 0, 0, padded_size(frames, 64) - frames)),
    )


def load_set(data: Path, split: str, card: Card, config: EvalConfig | PredictConfig) -> Speech:
    """For a saved model: a list, or a folder's `split` or else its only set."""
    cache, speaker = config.cache_dir, getattr(config, "speaker", None) or ""
    splits = find_corpus(data, config)
    split = next((name for name in (split, "train", "val") if getattr(splits, name)), split)
    listed = read_recordings(splits.only(split, PLAIN_LIST), config, cache)
    named = (each._replace(speaker=each.speaker or speaker) for each in listed)
    return Speech(data.name, load_clips(named, card.audio, card.spelling, cache, config.skip_bad_rows), card)


def load_corpus(config: Config, parent: Card | None = None) -> tuple[Card, Speech, Speech | None]:
    """The model's card, the training set, and the validation set if there is one. A fork has a `parent`."""
    splits = find_corpus(config.data or demo_folder(config.cache_dir), config)
    val_list = [config.val_list] if config.val_list else splits.only("val") if splits.val else []
    audio, spelling = part_of(config, Audio), Spelling(config.text, config.language, config.phoneme_rule)

    def clips_of(listed: Iterable[Recording], check_text: bool = False) -> Clips:
        return load_clips(listed, audio, spelling, config.cache_dir, config.skip_bad_rows, check_text)

    listed = training_recordings(splits, val_list, config, config.cache_dir)
    train = _short_enough(clips_of(listed, bool(config.data) and config.check_text), config)
    speakers = {name: number for number, name in enumerate(sorted({each.speaker for each, _, _ in train}))}
    if val_list and not config.val_list:
        # As in Common Voice, whose splits are made for recognition.
        theirs = {each.speaker for each in read_recordings(val_list, config, config.cache_dir)}
        if all(theirs) and theirs.isdisjoint(speakers):
            account.note(f"{val_list[0].name}: left out, since none of its speakers is trained on", True)
            val_list = []
    if val_list and config.asking_flag:
        raise InputError(f"{config.asking_flag} makes a validation set, but {val_list[0]} is one already")
    val = clips_of(read_recordings(val_list, config, config.cache_dir)) if val_list else None
    if not val and (config.asking_flag or len(train) > len(speakers)):
        strata = np.fromiter((speakers[each.speaker] for each, _, _ in train), int)
        held = hold_out(train.ids(), config, strata, usual=0.05, most=100)
        train, val = train.where(~held), train.where(held)

    card = _card(train, config, spelling, parent)
    hours = train.frames.sum() / audio.frames_per_second / 3600
    account.note(f"recordings: {len(train)} train ({hours:.2f} h), {len(val or ())} val")
    account.note(f"speakers: {len(speakers)}")
    if scored := Speech("val", val, card) if val else None:
        scored.shared = count_shared([train.ids()], scored.clips.ids(), "val", "recordings")
    return card, Speech("train", train, card, config.check_text), scored


def _short_enough(clips: Clips, config: Config) -> Clips:
    too_long = clips.frames > config.max_seconds * config.frames_per_second
    reason = f"over --max-seconds {config.max_seconds:g}"
    if too_long.all():
        raise InputError(f"no recording is left to train on: all last {reason}")
    with account.LeftOut("train") as left_out:
        for each, _, _ in clips.where(too_long):
            left_out.add(reason, each.name, warn=True)
    return clips.where(~too_long)


def _card(train: Clips, config: Config, spelling: Spelling, parent: Card | None) -> Card:
    """What the model learns of the training set. Refuses recordings that it couldn't be trained on."""
    frames, lengths = train.frames, train.lengths
    for name, limit in {"--max-tokens": config.max_tokens, "--device-tokens": config.device_tokens}.items():
        if limit and frames.max() > limit:
            longest = train[int(frames.argmax())].recording
            raise InputError(f"{longest.path} has {frames.max()} frames, over {name} {limit}")
    aligns = config.decoder == "durations" or config.guide == "alignment"
    if aligns and config.check_text and (hasty := train.where(frames <= lengths)):
        raise InputError(
            f"{hasty[0].recording.place}: the recording has fewer frames than its text has letters, as"
            f" {len(hasty)} have in all. Is the text theirs? --no-check-text trains on them as they are."
        )
    letters = {letter for clip in train for letter in clip.symbols} | {" "}
    # A few minutes of speech lack the rarer letters and phonemes, which the first model can say.
    if parent:
        letters |= parent.heard
    elif config.init_from:
        source = Card.load(model_folder(config.init_from))
        letters |= source.heard if source.spelling.is_phonetic or config.keep_alphabet else set()
    stand_ins = spelling.stand_ins(letters)
    return Card(
        audio=part_of(config, Audio),
        layout=part_of(config, Layout),
        text=config.text,
        language=config.language,
        phoneme_rule=config.phoneme_rule,
        alphabet=english.ALPHABET if config.text == "english" else "".join(sorted({*letters, *stand_ins})),
        stand_ins=stand_ins,
        speakers=sorted({clip.recording.speaker for clip in train}),
        # Not the very slowest, which may be a recording with the wrong text.
        slowest_pace=float(np.quantile(frames / (lengths + 1), 0.99)),
        mel_loss=config.mel_loss,
        stop_weight=config.stop_weight,
    )
