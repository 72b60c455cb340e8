"""Uses a model: its scores, in training and for `samestep eval`; the report's samples; `samestep predict`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common.files import account, read_lines
from common.formats.chats import as_messages
from common.formats.documents import Passage, read_passages
from common.formats.packed_documents import open_documents
from common.runtime import InputError
from common.settings import Machine
from common.text import IGNORED, Batch
from common.text.causal import CausalModel
from common.text.chat import ChatFormat
from common.training import (
    Input,
    Listing,
    Scores,
    evaluating,
    predict_file,
    predict_rows,
    predict_set,
    score_sets,
)
from common.training.hardware import autocast
from common.world import World
from recipes.lm.config import Config, EvalConfig, PredictConfig
from recipes.lm.data import ChatRows, Rows, facts_of, load_sets
from recipes.lm.model import Card, fit_length, load_model, load_tokenizer, stop_tokens

METRICS = ("loss", "perplexity", "bits_per_byte")
_TEXT_TEMPERATURE = 0.8
"""The likeliest tokens of a text soon go round in a circle."""
_SAMPLES, _SAMPLE_TOKENS = 4, 96


def score(causal: CausalModel, rows: Rows, machine: Machine, world: World) -> Scores:
    """The loss is a mean over all the set's targets, in nats."""

    def known(row: int) -> dict[str, int]:
        return {"line": int(rows.lines[row])} if isinstance(rows, ChatRows) else {}

    def forward(_: Any, batch: Batch) -> list[dict[str, Any]]:
        return [{"tokens": tokens, "loss": nats / tokens} for nats, tokens in causal.row_losses(batch)]

    collate, model = causal.collator(keeps_rows=not isinstance(rows, ChatRows)), causal.model
    found = predict_set(
        model, forward, rows, machine, world, collate=collate, lengths=rows.lengths, known=known
    )
    nats = math.fsum(row["loss"] * row["tokens"] for row in found)
    loss, size = nats / sum(row["tokens"] for row in found), facts_of(rows)["bytes"]
    values = loss, math.inf if loss > 700 else math.exp(loss), nats / math.log(2) / max(size, 1)
    return Scores(dict(zip(METRICS, values, strict=True)), found)


def samples(causal: CausalModel, tokenizer: Any, rows: Rows, config: Config) -> Iterator[Listing]:
    """For the report: what the model writes after the beginnings of a few rows."""
    is_chat, prompts, references = isinstance(rows, ChatRows), [], []
    for row in np.unique(np.linspace(0, len(rows) - 1, _SAMPLES).astype(int)).tolist():
        inputs, targets = max(rows[row], key=lambda piece: len(piece[0]))
        first = int(np.argmax(targets != IGNORED)) if is_chat else min(len(inputs) // 2, _SAMPLE_TOKENS)
        rest = targets[first : first + _SAMPLE_TOKENS]
        prompts.append(inputs[: first + 1].tolist())
        references.append(rest[np.cumsum(rest == IGNORED) == 0].tolist())
    stops, most = (
        causal.model.generation_config.eos_token_id,
        min(_SAMPLE_TOKENS, 2 * max(map(len, references))),
    )
    torch.manual_seed(config.seed)
    with (
        evaluating(causal.model),
        autocast(causal.model.get_input_embeddings().weight.device, config.precision),
    ):
        written = causal.continued(prompts, most, stops, 0 if is_chat else _TEXT_TEMPERATURE)
    cells = [list(map(tokenizer.decode, each)) for each in zip(prompts, written, references, strict=True)]
    yield Listing("Samples", ["prompt", "the model goes on", "the data goes on"], cells)


def evaluate(folder: Path | None, config: EvalConfig, world: World) -> None:
    """Scores the model that is saved in `folder`, or else --model."""
    source, card = folder or str(config.model), Card.load(folder) if folder else None
    found = open_documents(config.data, config, like=card.columns if card else None)
    sets = found.val | found.test or {"eval": next(iter(found.train.values()))}
    tokenizer = load_tokenizer(source, config.chat_template)
    model = load_model(source, tokenizer)
    length = fit_length(model, config.max_length or (card.max_length if card else None))
    _, scored = load_sets(replace(found, train={}, val=sets, test={}), tokenizer, length, config)
    causal = CausalModel(model, length)
    model.to(world.device)
    score_sets(scored, lambda rows: score(causal, rows, config, world), config, world)


class _Writer:
    """A model, as a function from prompts, or lists of messages, to what it writes after them."""

    def __init__(self, folder: Path | None, config: PredictConfig, world: World) -> None:
        source, self._config, self._world = folder or str(config.model), config, world
        tokenizer = self._tokenizer = load_tokenizer(source, config.chat_template)
        is_chat = Card.load(folder).is_for_chats if folder else bool(tokenizer.chat_template)
        is_chat = config.chat_template != "none" if config.chat_template else is_chat
        self._chat = ChatFormat(tokenizer) if is_chat else None
        model = load_model(source, tokenizer)
        self._causal, self._stops = (
            CausalModel(model, fit_length(model, None)),
            stop_tokens(model, tokenizer, is_chat),
        )
        model.to(world.device)

    def __call__(self, inputs: Sequence[Any]) -> list[dict[str, Any]]:
        prompts, context = list(map(self.tokens_of, inputs)), self._causal.context
        if cut := sum(len(prompt) >= context for prompt in prompts):
            text = f"{cut} of {len(prompts)} prompts fill the model's {context} tokens, and lose their start"
            account.note(text, is_warning=True)
        batching: dict[str, Any] = {"collate": tuple, "lengths": list(map(len, prompts))}
        return predict_rows(self._causal.model, self._write, prompts, self._config, self._world, **batching)

    def tokens_of(self, given: Any) -> list[int]:
        where = given.where if isinstance(given, Passage) else f"the prompt {given!r:.60}"
        try:
            if isinstance(given, str):  # No tokenizer takes half a surrogate pair.
                given = Passage(where, given.encode(errors="replace").decode())
            elif not isinstance(given, Passage):
                given = Passage(where, messages=as_messages(given))
            messages = list(given.messages) or [{"role": "user", "content": given.text}]
            while messages[1:] and messages[-1]["role"] == "assistant":
                messages.pop()
            if self._chat:
                return self._chat.prompt(messages, given.tools)
            if messages[1:]:
                raise ValueError("the model continues texts. For a chat, give --chat-template own")
        except ValueError as fault:
            raise InputError(f"{where}: {fault}") from None
        return self._tokenizer.encode(messages[0]["content"]) or [self._tokenizer.eos_token_id]

    def _write(self, _: Any, prompts: Sequence[list[int]]) -> Iterator[dict[str, Any]]:
        config, decode = self._config, self._tokenizer.decode
        # Each batch comes with a seed of its own, which is the same on any number of ranks.
        torch.manual_seed((torch.initial_seed() + config.seed) % 2**63)
        usual = 0 if self._chat else _TEXT_TEMPERATURE
        temperature = usual if config.temperature is None else config.temperature
        written = self._causal.continued(prompts, config.max_new_tokens, self._stops, temperature)
        for prompt, tokens in zip(prompts, written, strict=True):
            has_stopped = tokens[-1] in self._stops
            # Decoded alone, the new tokens might lose their first space.
            whole, before = decode([*prompt, *tokens[: len(tokens) - has_stopped]]), decode(list(prompt))
            yield {"prediction": whole[len(before) :], "stopped": has_stopped}


def predictor(folder: Path, config: PredictConfig, world: World) -> _Writer:
    """For `load()`."""
    return _Writer(folder, config, world)


def predict(folder: Path | None, config: PredictConfig, world: World) -> None:
    writer = _Writer(folder, config, world)
    if config.prompt is not None:
        (row,) = writer([config.prompt])
        world.on_main(lambda: print(row["prediction"], flush=True))
        return

    def read() -> Iterator[Input]:
        if config.is_table(config.input):
            options = config.with_columns(Card.load(folder).columns if folder else None, config.input)
            return (
                Input(each, each.line) for each in read_passages([config.input], options, to_predict=True)
            )
        return (Input(text, line) for line, text in enumerate(read_lines(config.input, config.encoding), 1))

    predict_file(config, read, writer, world)
