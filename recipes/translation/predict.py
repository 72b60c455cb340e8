"""Translating and scoring, for validation, `samestep eval` and `samestep predict`; and `samestep export`."""

import logging
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.files import on_disk
from common.formats.parallel import Direction, Pair, find_sets
from common.runtime import InputError, RunFailed
from common.runtime.atomic import write_json
from common.serving import import_extra
from common.settings import Machine
from common.text import made_up_texts, predict_sources, translating, vocabulary
from common.text.bleu import bleu_and_chrf
from common.training import Scores, predict_rows, require_texts, score_sets
from common.world import World
from recipes.translation.config import EvalConfig, PredictConfig
from recipes.translation.data import Card, Collator
from recipes.translation.model import Translator, row_losses, saved_translator, translator_as_it_is

log = logging.getLogger(__name__)

_TOLERANCE = 1e-2
_BANNED = -1e3
"""A logit that leaves no probability, and is finite in half precision."""
_LAID_OUT_AS_BART = {
    "marian": (False, False),
    "m2m_100": (True, False),
    "mbart": (True, True),
    "bart": (False, True),
}
"""Whether LayerNorm comes first in a block, and whether the embeddings have one."""


def translate(
    translator: Translator, lines: Sequence[str], direction: Direction, machine: Machine, world: World
) -> list[str]:
    """Translates by beam search, spread over the ranks. All but the search is the export's code too."""
    model, tokenizer, card = translator.model, translator.tokenizer, translator.card
    prefix, (start, forced) = card.prefix(direction), translator.turn_to(direction)
    opening = {"decoder_start_token_id": start, "forced_bos_token_id": forced[0] if forced else None}

    def generate(model: Any, batch: dict[str, Tensor]) -> list[tuple[list[int], bool]]:
        # A model that never ends a sentence would otherwise run to the full length on every batch.
        most, end = model.generation_config.max_length, model.generation_config.eos_token_id
        caps = (card.max_ratio * batch["attention_mask"].sum(1) + 10).clamp(max=most).tolist()
        ids = model.generate(
            batch["input_ids"], attention_mask=batch["attention_mask"], max_length=max(caps), **opening
        )
        # Each row is cut at its own cap, so that its translation does not depend on its batch.
        kept = [row[1 + len(forced) : cap] for row, cap in zip(ids.tolist(), caps, strict=True)]
        return [(row[: row.index(end)], True) if end in row else (row, False) for row in kept]

    def search(texts: list[str]) -> list[list[int]]:
        rows = [(tokenizer(prefix + text).input_ids, [0]) for text in texts]
        collate, lengths = Collator(tokenizer.pad_token_id), [len(source) for source, _ in rows]
        found = predict_rows(model, generate, rows, machine, world, collate=collate, lengths=lengths)
        if cut := sum(not ended for _, ended in found):
            log.warning("translations that did not end by themselves, and are cut: %d of %d", cut, len(rows))
        return [ids for ids, _ in found]

    limits = card.max_length, card.max_sentences
    return translating.translate_lines(lines, direction[0], search, tokenizer, *limits)


def score(
    translator: Translator, pairs: Sequence[Pair], direction: Direction, machine: Machine, world: World
) -> Scores:
    """BLEU, chrF, and the loss for each token of the first references. Every pair counts."""
    tokenizer, card, sources = translator.tokenizer, translator.card, [pair[0] for pair in pairs]
    found = translate(translator, sources, direction, machine, world)
    metrics, notes = bleu_and_chrf(found, [pair[1:] for pair in pairs], direction[1])

    encoded = tokenizer([card.prefix(direction) + s for s in sources], text_target=[p[1] for p in pairs])
    most = card.max_length
    rows = [
        # Of an over-long pair only the beginning counts here, but a text's last token may be its language.
        (source[:most], target[:-1][: most - 1] + target[-1:] if card.codes else target[:most])
        for source, target in zip(encoded.input_ids, encoded.labels, strict=True)
    ]
    lengths, collate = [max(map(len, row)) for row in rows], Collator(tokenizer.pad_token_id)
    sums = predict_rows(translator.model, row_losses, rows, machine, world, collate=collate, lengths=lengths)
    metrics["loss"] = sum(loss for loss, _ in sums) / sum(tokens for _, tokens in sums)
    predictions = [
        {"source": pair[0], "prediction": guess, "reference": pair[1]}
        for pair, guess in zip(pairs, found, strict=True)
    ]
    return Scores(metrics, predictions, notes, also_as_text=True)


def evaluate(folder: Path | None, config: EvalConfig, world: World) -> None:
    """Scores the model saved in `folder`, or else --model, on a file or a folder's val and test sets."""
    data, named = on_disk(config.data, config.cache_dir), {"val": config.val_files, "test": config.test_files}
    if data.is_file() and not any(named.values()):
        named["test"] = (str(data.absolute()),)
    directions = config.directions(Card.load(folder).directions if folder else [])
    found = find_sets(data, directions, config, named)
    sets = {pairs.name: (list(pairs), pairs.direction) for pairs in found["val"] + found["test"]}
    if not sets or not all(pairs for pairs, _ in sets.values()):
        raise InputError(f"{data} has no val or test files, or empty ones. Name some with --test-files.")
    if folder:
        translator = saved_translator(folder, config, world.device)
    else:
        translator = translator_as_it_is(directions, config, world.device)
    score_sets(sets, lambda each: score(translator, *each, config, world), config, world)


def predictor(
    folder: Path, config: PredictConfig, world: World
) -> Callable[[Sequence[str]], list[dict[str, str]]]:
    """A function from sources to their translations."""
    card = Card.load(folder)
    direction, *others = config.directions(card.directions)
    if len({card.prefix(each) for each in (direction, *others)}) > 1 or (others and card.codes):
        raise InputError(f"the model translates {card.described}. Choose one with --tgt and --src.")
    translator = saved_translator(folder, config, world.device)

    def translated(lines: Sequence[str]) -> list[dict[str, str]]:
        require_texts(lines)
        found = translate(translator, lines, direction, config, world)
        return [{"source": line, "prediction": guess} for line, guess in zip(lines, found, strict=True)]

    return translated


def predict(folder: Path, config: PredictConfig, world: World) -> None:
    """Translates each line of a text file or each row of a table, into as many lines or into a table."""
    source, _ = config.directions(Card.load(folder).directions)[0]
    predict_sources(config, predictor(folder, config, world), world, source)


def to_ctranslate2(folder: Path, out: Path) -> Path:
    """`samestep export`. It fails unless the result agrees with the run, and returns the script to add."""
    import_extra("ctranslate2", "ctranslate2")
    translator = saved_translator(folder)
    translator.model.eval()
    spec, tokens = _converted(translator)
    spec.validate()
    spec.optimize()
    spec.save(str(out))

    def served_as(direction: Direction) -> dict[str, Any]:
        start, forced = translator.turn_to(direction)
        opening = [tokens[number] for number in ([start] if card.codes else []) + forced]
        source = {"prefix": card.prefix(direction), "source_code": card.codes.get(direction[0])}
        return {"languages": direction, **source, "target_prefix": opening}

    card = translator.card
    directions = list(map(served_as, card.directions))
    names = ("beams", "length_penalty", "max_length", "max_sentences", "max_ratio")
    search = {name: getattr(card, name) for name in names}
    longest = translator.model.generation_config.max_length
    write_json(out / "serving.json", {"directions": directions, "longest_output": longest, **search})
    translator.tokenizer.save_pretrained(out / "tokenizer")
    shutil.copyfile(translating.__file__, out / "translate.py")

    served = translating.Translator(out, device="cpu")
    error = max(_largest_error(translator, served, direction) for direction in card.directions)
    if not error < _TOLERANCE:
        raise RunFailed(f"the export's log-probabilities differ from the run's by {error:.2g}")
    log.info("CTranslate2's log-probabilities are within %.1g of the run's", error)
    return Path(translating.__file__)


def _converted(translator: Translator) -> tuple[Any, list[str]]:
    """CTranslate2's own converter assumes the special tokens of each architecture's first checkpoints."""
    from ctranslate2.converters import transformers as loaders

    model, tokenizer, kind = translator.model, translator.tokenizer, translator.model.config.model_type

    class Loader(loaders.BartLoader):  # type: ignore[misc]
        def set_position_encodings(self, spec: Any, module: Any) -> None:
            if kind == "m2m_100":  # Its positions count from after the padding token's id, whatever that is.
                spec.encodings = module.weights[module.padding_idx + 1 :]
            else:
                super().set_position_encodings(spec, module)

    if kind in _LAID_OUT_AS_BART:
        model.config.normalize_before, model.config.normalize_embedding = _LAID_OUT_AS_BART[kind]
    loader = dict.fromkeys(_LAID_OUT_AS_BART, Loader) | {"t5": loaders.T5Loader, "mt5": loaders.MT5Loader}
    if kind not in loader:
        raise InputError(f"--to ctranslate2 takes {', '.join(loader)}, and not {kind}")
    if getattr(tokenizer, "separate_vocabs", False):
        raise InputError("--to ctranslate2 takes no Marian model with a vocabulary for each side")
    with torch.no_grad():
        # In the weights, the ban also holds for a program that opens model.bin without the script.
        for (banned,) in model.generation_config.bad_words_ids or ():
            model.final_logits_bias[0, banned] = _BANNED
        spec = loader[kind]().get_model_spec(model)

    tokens = vocabulary.token_names(tokenizer, rows := model.lm_head.out_features)[:rows]
    spec.register_source_vocabulary(tokens)
    spec.register_target_vocabulary(tokens)
    spec.config.bos_token = tokenizer.pad_token
    spec.config.unk_token = tokenizer.unk_token or tokenizer.pad_token
    spec.config.eos_token = tokens[model.generation_config.eos_token_id]
    # With language codes, the decoder's first token may depend on the direction, so the prefix has it.
    spec.config.decoder_start_token = (
        None if translator.card.codes else tokens[model.config.decoder_start_token_id]
    )
    return spec, tokens


@torch.no_grad()
def _largest_error(translator: Translator, served: Any, direction: Direction) -> float:
    """Has the run score what the export writes, since a near tie may fairly come out either way."""
    tokenizer, most = translator.tokenizer, translator.card.max_length
    texts = made_up_texts(tokenizer, [1, 2, 3, 5, 8, 13])
    texts = [text for text in texts if 0 < len(tokenizer.tokenize(text)) <= most] or ["a"]
    (start, forced), errors = translator.turn_to(direction), []
    options = {"beam_size": 1, "max_decoding_length": 12}
    options |= {"return_logits_vocab": True, "return_end_token": True}
    for text, (_, result) in zip(texts, served.search(texts, *direction, **options), strict=True):
        source = tokenizer(translator.card.prefix(direction) + text).input_ids
        written = tokenizer.convert_tokens_to_ids(result.hypotheses[0])
        decoded = torch.tensor([[start, *written[:-1]]])
        ours = translator.model(input_ids=torch.tensor([source]), decoder_input_ids=decoded).logits[0]
        theirs = torch.from_numpy(np.stack([np.asarray(step) for step in result.logits[0]]))
        errors.append((ours.log_softmax(1) - theirs.log_softmax(1))[len(forced) :].abs().max())
    return float(torch.stack(errors).max())
