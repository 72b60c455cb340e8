"""Trains a language model: `launch/train.sh lm --data input.txt`, or with `--model NAME` on chats."""

from bisect import bisect_right
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn
from torch.utils.data import ConcatDataset

from common.cli import train_as_script
from common.data import Mixture
from common.files import account, digest_value, pretrained
from common.formats.documents import Documents
from common.formats.packed_documents import open_documents
from common.runtime import InputError
from common.runtime.runs import model_folder
from common.text import count_targets, language_lessons
from common.text.causal import CausalModel
from common.text.chat import PLAIN_TEMPLATE
from common.training import (
    Objective,
    Task,
    Validation,
    choose_metric,
    kept_preprocessing,
    seed_weights,
    train,
)
from common.world import World
from recipes.lm.config import SIZES, Config
from recipes.lm.data import ChatRows, facts_of, load_sets, marked_text
from recipes.lm.model import Card, fit_length, load_model, load_tokenizer, new_model, stop_tokens
from recipes.lm.predict import METRICS, samples, score
from recipes.lm.tokenizer import learn_tokenizer


def build_task(config: Config, world: World) -> tuple[nn.Module, Task]:
    """Every rank runs this from top to bottom, and none needs to know which rank it is."""
    metric, shares = choose_metric(config.metric, "loss", METRICS), config.shares
    source = model_folder(config.init_from) if config.init_from else config.model
    data = config.data or language_lessons(config.cache_dir, as_chats=bool(source))
    documents = open_documents(data, config, list(shares))
    if not documents.train:
        raise InputError(f"{data} has no training file. To train on one of its files, name it in --data.")
    are_chats = documents.are_chats

    # A fork keeps its parent's tokenizer, whatever its own data would teach.
    given = kept_preprocessing(config, world) or source or config.tokenizer
    given = given or learn_tokenizer(documents, config.vocab_size, config.cache_dir)
    tokenizer = load_tokenizer(given, config.chat_template)
    seed_weights(config.seed)
    is_frozen_half = bool(config.lora_rank) and config.precision == "bf16"
    model = load_model(source, tokenizer, is_frozen_half) if source else new_model(config, tokenizer)
    causal = CausalModel(model, fit_length(model, config.max_length))
    sources, scored = load_sets(documents, tokenizer, causal.max_length, config)
    # The saved model then stops by itself in any program.
    stops = model.generation_config.eos_token_id = stop_tokens(model, tokenizer, are_chats)
    if are_chats:
        which = "the plain" if tokenizer.chat_template == PLAIN_TEMPLATE else "the model's own"
        account.note(
            f"chats are written in {which} template, and an answer ends with {tokenizer.decode(stops[0])}"
        )
    if config.exact and config.compile:
        compile_alike(are_chats or not causal.packs)

    parts: list[Any] = list(sources.values())
    dataset = ConcatDataset[Any](parts)
    lengths = np.concatenate([part.lengths for part in parts]) if are_chats else None

    def describe(row: int) -> list[str]:
        number = bisect_right(dataset.cumulative_sizes, row)
        part, cells = parts[number], [list(sources)[number]] * bool(shares)
        row -= dataset.cumulative_sizes[number] - len(part)
        cells += [f"line {part.lines[row]}"] if isinstance(part, ChatRows) else []
        return [*cells, marked_text(part[row], tokenizer)]

    def export(folder: Path) -> None:
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        Card(causal.max_length, are_chats, config.named_columns).save(folder)

    origin = {"the model (--model or --init-from)": pretrained.identity(source)} if source else {}
    task = Task(
        recipe=__package__,
        inputs=documents.digests
        | origin
        | {"the tokenizer's vocabulary": digest_value(tokenizer.get_vocab())},
        unused=unused_settings(config, documents),
        dataset=dataset,
        collate=causal.collator(keeps_rows=not are_chats, training_on=world.device),
        lengths=np.broadcast_to(np.int64(causal.max_length), len(dataset)) if lengths is None else lengths,
        weights=Mixture(parts, list(shares.values())) if shares else None,
        objective=Objective(
            lambda _, batch: {"loss": causal.loss_sum(batch)},
            counts={"loss": count_targets},
            steady_shapes=not are_chats and causal.packs,
        ),
        evaluations={name: partial(score, causal, rows, config, world) for name, rows in scored.items()},
        shared_rows={name: facts_of(rows)["shared"] for name, rows in scored.items() if are_chats},
        validation=Validation.on(documents.val, metric, lower=METRICS),
        baseline=bool(source),
        export=export,
        reload=lambda folder: load_model(folder, tokenizer),
        show=lambda _: samples(causal, tokenizer, next(iter((scored or sources).values())), config),
        describe=describe,
        save_preprocessing=tokenizer.save_pretrained,
        loads_init_from=True,
    )
    return model, task


def unused_settings(config: Config, documents: Documents) -> dict[str, str]:
    unused: dict[str, str] = {}
    if config.model or config.init_from:
        unused |= dict.fromkeys(SIZES, "the model is pretrained")
    elif config.tokenizer:
        unused["vocab_size"] = "--tokenizer gives the vocabulary"
    if config.init_from:
        unused["model"] = "--init-from gives the model"
    if not documents.are_chats:
        unused |= dict.fromkeys(
            ["chat_template", "group_by_length"], "the data is text, in rows of one length"
        )
    return unused | documents.unused


def compile_alike(shapes_vary: bool) -> None:
    """Makes a pass's kernels depend on its shape alone, and not on what its rank has computed before."""
    if shapes_vary:
        raise InputError("--exact takes --compile only for packed text, whose rows all have one shape")
    from torch._dynamo import config as dynamo
    from torch._inductor import config as inductor

    dynamo.automatic_dynamic_shapes, dynamo.fail_on_recompile_limit_hit = False, True
    # On a GPU it would time several kernels, and each rank might choose another.
    inductor.deterministic = True


def main(config: Config, world: World) -> None:
    train(*build_task(config, world), config, world)


if __name__ == "__main__":
    train_as_script(__package__)
