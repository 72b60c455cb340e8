"""The translator: one of transformers' sequence-to-sequence models with its tokenizer, and its loss."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from tokenizers import AddedToken
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForSeq2SeqLM, GenerationConfig

from common.files.pretrained import hub_options, loading, require_weights
from common.formats.parallel import Direction
from common.runtime import InputError
from common.text import IGNORED, fused_cross_entropy, save_model, vocabulary
from recipes.translation.config import Config, EvalConfig, Search
from recipes.translation.data import Card

log = logging.getLogger(__name__)

_ROOM_FOR_PREFIX = 32
_TAKE_READY_MASKS = ("m2m_100", "marian", "mbart", "mt5", "t5")


@dataclass(frozen=True)
class Translator:
    """A model with all that it needs to translate. Making one sets the model's search up."""

    model: Any
    tokenizer: Any
    card: Card
    added: Sequence[str] = ()
    """The tensors that have rows for tokens which the pretrained model lacked."""

    def __post_init__(self) -> None:
        start, forced = self.turn_to(self.card.directions[0])
        end = self.tokenizer.eos_token_id if self.card.codes else self.tokenizer(text_target="").input_ids[-1]
        # Marian has no padding. transformers adds the token to start the decoder with, and must ban it.
        bans_padding = self.model.config.model_type == "marian" and start == self.tokenizer.pad_token_id
        longest = 2 * self.card.max_length + 10  # A translation may well be longer than its source.
        # A pretrained model's own settings are dropped, since they may be a summariser's, say.
        self.model.generation_config = GenerationConfig(
            num_beams=self.card.beams,
            length_penalty=self.card.length_penalty if self.card.beams > 1 else None,
            max_length=min(longest, getattr(self.model.config, "max_position_embeddings", None) or longest),
            pad_token_id=self.tokenizer.pad_token_id,
            eos_token_id=end,
            decoder_start_token_id=start,
            forced_bos_token_id=forced[0] if forced else None,
            bad_words_ids=[[start]] if bans_padding else None,
            renormalize_logits=bans_padding or None,
        )

    def turn_to(self, direction: Direction) -> tuple[int, list[int]]:
        """Sets the tokenizer's languages. Returns the decoder's first input, and its forced outputs."""
        self.card.set_languages(self.tokenizer, direction)
        if not self.card.codes:
            return self.model.config.decoder_start_token_id, []
        first, last = self.tokenizer(text_target="").input_ids
        # The first mBART ends a text with its language, and starts the decoder from that.
        return last, [] if first == self.tokenizer.eos_token_id else [first]

    def save(self, folder: Path) -> None:
        self.turn_to(self.card.directions[0])  # So that the folder's defaults are those of one direction.
        save_model(self.model, self.tokenizer, self.card.max_length + _ROOM_FOR_PREFIX, folder)
        self.card.save(folder)

    def save_preprocessing(self, folder: Path) -> None:
        """What a fork needs to give the weights the same meaning."""
        self.model.config.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        self.card.save(folder)


def new_translator(
    tokenizer: Any, directions: list[Direction], config: Config, parent: Path | None = None
) -> Translator:
    """A Transformer from scratch. For a fork, `parent` is a folder that `save_preprocessing` wrote."""
    known = Card.load(parent).by_direction if parent else {}
    card = Card(directions, _prefixes(tokenizer, directions, config.prefix, known), config.max_length)
    positions = 2 * config.max_length + max(map(len, card.prefixes)) + _ROOM_FOR_PREFIX
    if parent:
        theirs = AutoConfig.from_pretrained(parent)
        if theirs.encoder_attention_heads != config.heads:  # No shape would show that.
            raise InputError(f"--fork: the run's weights are for --heads {theirs.encoder_attention_heads}")
        if config.max_length <= Card.load(parent).max_length:
            positions = theirs.max_position_embeddings
    sizes = {"attention_heads": config.heads, "ffn_dim": config.feed_forward, "layerdrop": 0.0}
    layout = AutoConfig.for_model(
        # Both are the original Transformer, with sinusoidal positions and one shared embedding.
        "m2m_100" if config.norm == "before" else "marian",
        **{f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()},
        encoder_layers=config.layers,
        decoder_layers=config.decoder_layers or config.layers,
        vocab_size=len(tokenizer),
        d_model=config.width,
        max_position_embeddings=positions,
        activation_function="relu",
        scale_embedding=True,
        dropout=config.dropout,
        attention_dropout=0.0,
        init_std=config.init_std,
        pad_token_id=tokenizer.pad_token_id,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        forced_eos_token_id=None,
        decoder_start_token_id=tokenizer.eos_token_id,
    )
    return Translator(AutoModelForSeq2SeqLM.from_config(layout), tokenizer, card.searching(config))


def pretrained_translator(
    source: str | Path,
    directions: list[Direction],
    config: Config,
    characters: Collection[str] = (),
    parent: Path | None = None,
) -> Translator:
    """The vocabulary gains those of the `characters` that it lacks. A fork starts from its `parent`'s."""
    model, tokenizer = _load(source)
    before = vocabulary.token_rows(model, tokenizer)
    tokenizer = vocabulary.load_tokenizer(parent) if parent else tokenizer
    tokenizer = vocabulary.with_characters(tokenizer, characters)
    # T5 states the prefixes that it was trained with, and a run of ours has its own.
    stated = getattr(model.config, "task_specific_params", None) or {}
    known = {d: task["prefix"] for d in directions if (task := stated.get("translation_" + "_to_".join(d)))}
    codes: dict[str, str] = {}
    if ((folder := parent or Path(source)) / Card.file_name).exists():
        earlier = Card.load(folder)
        known, codes = known | earlier.by_direction, earlier.codes
    if not vocabulary.target_codes(tokenizer):
        codes = vocabulary.find_codes(tokenizer, chain(*directions), config.language_codes, codes)
    elif config.prefix is None:  # A multilingual Marian model takes the target's code as its prefix.
        had = {target: prefix.strip("<> ") for (_, target), prefix in known.items() if prefix[:2] == ">>"}
        found = vocabulary.find_codes(tokenizer, [t for _, t in directions], config.language_codes, had)
        known = {direction: f">>{found[direction[1]]}<< " for direction in directions}
    prefixes = _prefixes(tokenizer, directions, config.prefix, known, has_codes=bool(codes))
    added = vocabulary.fit_rows(model, tokenizer, before, source)
    positions = getattr(model.config, "max_position_embeddings", None)
    max_length = min(config.max_length, positions - _ROOM_FOR_PREFIX) if positions else config.max_length
    if max_length < config.max_length:
        log.warning("%s takes only %d tokens, so that is the --max-length", source, max_length)
    card = Card(directions, prefixes, max_length, codes=codes)
    return Translator(model.train(), tokenizer, card.searching(config), added)


def saved_translator(folder: Path, search: Search | None = None, device: Any = "cpu") -> Translator:
    """Opens what `Translator.save` wrote."""
    model, tokenizer = _load(folder)
    return Translator(model.to(device), tokenizer, Card.load(folder).searching(search or Search()))


def translator_as_it_is(directions: list[Direction], options: EvalConfig, device: Any) -> Translator:
    """Opens --model for `samestep eval`. A direction that it can't be asked for is refused."""
    names = ("prefix", "language_codes", "beams", "length_penalty")
    source, config = str(options.model), Config(**{name: getattr(options, name) for name in names})
    translator = pretrained_translator(source, directions, config)
    tasks = getattr(translator.model.config, "task_specific_params", None) or {}
    has_prefixes = any(name.startswith("translation_") for name in tasks)
    # Training would teach the model a tag of ours, or to do without its prefix.
    if translator.added or (has_prefixes and options.prefix is None and not all(translator.card.prefixes)):
        raise InputError(
            f"{source} does not say how to ask it for {translator.card.described}. If it was trained for"
            " that, give its --prefix, as in 'translate {src} to {tgt}: '."
        )
    translator.model.to(device)
    return translator


def _load(source: str | Path) -> tuple[Any, Any]:
    hint = "--model takes a sequence-to-sequence model's name on the Hugging Face hub, or its folder"
    with loading(source, hint):
        tokenizer = vocabulary.load_tokenizer(source)
        model, report = AutoModelForSeq2SeqLM.from_pretrained(
            source, dtype=torch.float32, output_loading_info=True, **hub_options(source)
        )
    require_weights(source, report["missing_keys"])
    return model, tokenizer


def _prefixes(
    tokenizer: Any,
    directions: list[Direction],
    given: str | None,
    known: dict[Direction, str],
    has_codes: bool = False,
) -> list[str]:
    """--prefix, or else the `known` ones, or with several targets tags, which the tokenizer gains."""
    several = len({target for _, target in directions}) > 1 and not has_codes
    if given is not None:
        if several and "{tgt}" not in given:
            raise InputError("with several target languages, --prefix must hold {tgt}")
        return [given.replace("{src}", source).replace("{tgt}", target) for source, target in directions]
    tags = {d: f"<2{d[1]}>" if several else "" for d in directions if not known.get(d)}
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in dict.fromkeys(tags.values()) if tag])
    return [(known | tags)[direction] for direction in directions]


def loss_sum(model: Any, batch: dict[str, Tensor], smoothing: float) -> Tensor:
    """The label-smoothed loss, summed over the target tokens."""

    def real(values: Tensor) -> Tensor:
        values = values.flatten(0, 1)
        return values.index_select(0, batch["real"]) if "real" in batch else values

    kind, labels, inputs = model.config.model_type, real(batch["labels"]), _inputs(model, batch)
    if kind in _TAKE_READY_MASKS and model.config._attn_implementation == "sdpa":
        # Given other masks or none, transformers waits for the GPU to say whether there is padding.
        places = torch.arange(batch["labels"].shape[1], device=labels.device)
        inputs["attention_mask"] = batch["attention_mask"][:, None, None].bool()
        inputs["decoder_attention_mask"] = (places[:, None] >= places)[None, None]
    if kind in ("m2m_100", "marian"):
        states = real(model.model(**inputs).last_hidden_state)
        bias = getattr(model, "final_logits_bias", None)
        return fused_cross_entropy(states, model.lm_head.weight, bias, labels, smoothing)
    logits = real(model(**inputs).logits)
    return nn.functional.cross_entropy(logits.float(), labels, reduction="sum", label_smoothing=smoothing)


def row_losses(model: Any, batch: dict[str, Tensor]) -> list[tuple[float, int]]:
    """Each row's sum without smoothing, and its tokens."""
    logits, labels = model(**_inputs(model, batch)).logits.float(), batch["labels"]
    losses = nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
    return list(zip(losses.view_as(labels).sum(1).tolist(), (labels != IGNORED).sum(1).tolist(), strict=True))


def _inputs(model: Any, batch: dict[str, Tensor]) -> dict[str, Any]:
    # The decoder needs no mask: padding comes last, where no real token looks.
    labels = batch["labels"]
    if model.config.model_type == "mbart":  # It starts from a target's last token, which may be its language.
        last = ((labels != IGNORED).sum(1, keepdim=True) - 1).clamp(min=0)
        shifted = torch.cat([labels.gather(1, last), labels[:, :-1]], 1)
    else:
        shifted = nn.functional.pad(labels[:, :-1], (1, 0), value=model.config.decoder_start_token_id)
    return {
        "input_ids": batch["input_ids"],
        "attention_mask": batch["attention_mask"],
        "decoder_input_ids": shifted.masked_fill(shifted == IGNORED, model.config.pad_token_id),
        "use_cache": False,
    }
