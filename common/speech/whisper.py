"""Whisper (Radford et al., 2022): the words that it hears, and how sure it is of each."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from common.files.pretrained import hub_options, loading, require_weights
from common.runtime import InputError
from common.speech.audio import Floats

RATE, LONGEST_SECONDS = 16_000, 30
"""Of the sounds that every Whisper takes."""


class Word(NamedTuple):
    text: str
    """With the space before it, and its punctuation."""
    sureness: float
    """The probability of its least likely token."""


def text_of(words: Sequence[Word]) -> str:
    return " ".join("".join(word.text for word in words).split())


class Whisper:
    def __init__(
        self, source: str, flag: str, device: torch.device, dtype: torch.dtype = torch.float32
    ) -> None:
        hint = f"{flag} takes a Whisper model's folder, or its name on the hub, such as openai/whisper-base"
        with loading(source, hint):
            options = hub_options(source)
            if transformers.AutoConfig.from_pretrained(source, **options).model_type != "whisper":
                raise InputError(f"{source} is not a Whisper model. {hint}.")
            self._processor: Any = transformers.WhisperProcessor.from_pretrained(source, **options)
            loaded: Any = transformers.WhisperForConditionalGeneration.from_pretrained(
                source, output_loading_info=True, dtype=dtype, **options
            )
        model, report = loaded
        require_weights(source, report["missing_keys"])
        self._model = model.to(device)
        marks = getattr(model.generation_config, "lang_to_id", None) or {}
        self.languages = {number: mark.strip("<|>") for mark, number in marks.items()}
        """By their tokens. A model that knows only English has none."""

    def language_of(self, sounds: Sequence[Floats]) -> str:
        """The one that it hears in the most of these."""
        if not self.languages:
            return "en"
        found = Counter(self._model.detect_language(self._features(sounds)).tolist())
        return self.languages[found.most_common(1)[0][0]]

    def hear(self, sounds: Sequence[Floats], language: str | None) -> list[list[Word]]:
        """Each sound's words. It finds out a language that it is not told, or knows by another code."""
        chosen: list[Tensor] = []
        sureness: list[Tensor] = []

        def watch(_: Tensor, scores: Tensor) -> Tensor:
            chosen.append(scores.argmax(1))
            # A choice between "the" and "The", or between a word and a comma, is no doubt about the sound.
            shares, is_alike = scores.softmax(1), self._kinds == self._kinds[chosen[-1], None]
            sureness.append((shares * is_alike).sum(1) / (shares * (is_alike | (self._kinds > 0))).sum(1))
            return scores

        # On noise it can repeat itself without end.
        most = 10 + (8 if language == "en" else 14) * max(map(len, sounds)) // RATE
        self._model.generate(
            self._features(sounds),
            language=language if language in self.languages.values() else None,
            max_new_tokens=most,
            num_beams=1,
            logits_processor=transformers.LogitsProcessorList([watch]),
            force_unique_generate_call=True,
        )
        return list(map(self._words, torch.stack(chosen, 1).tolist(), torch.stack(sureness, 1).tolist()))

    def _features(self, sounds: Sequence[Floats]) -> Any:
        found = self._processor.feature_extractor(list(sounds), sampling_rate=RATE, return_tensors="pt")
        return found.input_features.to(self._model.device, self._model.dtype)

    @cached_property
    def _pieces(self) -> list[str]:
        """Each token's text. Part of a character reads as the replacement character."""
        tokens = [[number] for number in range(self._model.config.vocab_size)]
        return list(
            self._processor.tokenizer.backend_tokenizer.decode_batch(tokens, skip_special_tokens=False)
        )

    @cached_property
    def _kinds(self) -> Tensor:
        """A number for each token, which it shares with those that sound the same. Punctuation has 0."""
        known: dict[str | int, int] = {"": 0}
        keys = (
            number if "\ufffd" in piece else "".join(filter(str.isalnum, piece.lower()))
            for number, piece in enumerate(self._pieces)
        )
        return torch.tensor([known.setdefault(key, len(known)) for key in keys], device=self._model.device)

    def _words(self, tokens: list[int], sureness: list[float]) -> list[Word]:
        end, words = self._processor.tokenizer.eos_token_id, list[tuple[list[int], list[float]]]()
        for token, sure in zip(tokens, sureness, strict=True):
            if token == end:
                break
            if token < end:  # Those above it stand for languages, tasks and times.
                if not words or self._pieces[token].startswith(" "):
                    words.append(([], []))
                words[-1][0].append(token)
                words[-1][1].append(sure if self._kinds[token] else 1.0)
        decode = self._processor.tokenizer.backend_tokenizer.decode
        return [Word(decode(its_tokens), min(its_sureness)) for its_tokens, its_sureness in words]


def fastest_dtype(device: torch.device) -> torch.dtype:
    """Whisper was trained in 16 bits. On a CPU, they are faster only where it has instructions for them."""
    if device.type == "cuda":
        return torch.float16
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
