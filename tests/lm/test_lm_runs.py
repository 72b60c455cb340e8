"""Whole runs of the language-model recipe, and what can be done with their models."""

import math
from collections import Counter

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from common.cli.options import parse_flags
from common.runtime import InputError
from common.serving import load
from recipes.lm import data, predict
from recipes.lm.config import EvalConfig, PackConfig, PredictConfig
from support import (
    CPU,
    DEVICE,
    lines,
    losses,
    on_a_real_device,
    on_ranks,
    results,
    samestep,
    train_recipe,
    weights_hash,
)
from toy.every_recipe import tiny
from toy.language import SMALL, chat, sentences, write_chats, write_decoder, write_lines

EXACT = ["--exact", "--micro-batches", 3, "--max-steps", 4]


def parsed(kind, *flags):
    return parse_flags(kind, list(map(str, flags)), "")


def own_losses(folder, chats):
    """By transformers alone: the nats and the number of all answers' tokens, under the tests' template."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    nats = count = 0
    for messages in chats:
        ids = torch.tensor([tokenizer.apply_chat_template(messages)["input_ids"]])
        labels = torch.full_like(ids, -100)
        for turn in range(1, len(messages), 2):
            start = len(
                tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True)["input_ids"]
            )
            answer = slice(start, start + len(messages[turn]["content"].encode()) + 1)
            labels[0, answer] = ids[0, answer]
        count += (answered := int((labels != -100).sum()))
        nats += model(input_ids=ids, labels=labels).loss.item() * answered
    return nats, count


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    flags = ["--model", write_decoder(folder / "model"), "--data", write_chats(folder / "data"), "--lr", 0.02]
    flags += ["--global-batch", 40, "--micro-batches", 3, "--epochs", 40, "--eval-every", 40]
    train_recipe("lm", [*flags, "--out", folder / "run"])
    return folder


def test_a_steps_loss_is_the_mean_over_all_its_answers(tuned):
    nats, count = own_losses(tuned / "model", [row["messages"] for row in lines(tuned / "data/train.jsonl")])
    assert losses(tuned / "run")[0] == pytest.approx(nats / count, rel=1e-5)


@pytest.mark.parametrize("which", ["model", "run/final"])
def test_the_scores_are_those_of_transformers(tuned, tmp_path, which):
    chats = [row["messages"] for row in lines(tuned / "data/val.jsonl")]
    nats, count = own_losses(tuned / which, chats)
    size = sum(len(message["content"].encode()) for messages in chats for message in messages[1::2])
    expected = {
        "loss": nats / count,
        "perplexity": math.exp(nats / count),
        "bits_per_byte": nats / math.log(2) / size,
    }
    folder, flags = (None, ["--model", tuned / which]) if which == "model" else (tuned / which, [])
    predict.evaluate(folder, parsed(EvalConfig, "--data", tuned / "data", "--out", tmp_path, *flags), CPU)
    for scored in (tmp_path, tuned / "run")[: 2 if folder else 1]:
        assert results(scored)["eval"] == pytest.approx({"count": 3, **expected}, rel=1e-4)


def test_replay_meets_a_steps_loss_and_shows_its_rows(tuned):
    printed = samestep("replay", tuned / "run", "--step", 1, "--top", 2)
    assert "meets the logged loss" in printed and "line " in printed


def test_the_tuned_model_stops_by_itself_here_and_in_transformers(tuned, tmp_path, capsys):
    final, output = tuned / "run/final", tmp_path / "answers.jsonl"
    predict.predict(
        final, parsed(PredictConfig, "--input", tuned / "data/val.jsonl", "--output", output), CPU
    )
    chats = [row["messages"][:-1] for row in lines(tuned / "data/val.jsonl")]
    model, tokenizer = AutoModelForCausalLM.from_pretrained(final), AutoTokenizer.from_pretrained(final)
    for messages, row in zip(chats, lines(output), strict=True):
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        written = model.generate(**inputs, max_new_tokens=50)[0, inputs["input_ids"].shape[1] :]
        assert row["stopped"] and tokenizer.decode(written) == row["prediction"] + "<|im_end|>"
    answers = [row["prediction"] for row in lines(output)]
    assert [row["prediction"] for row in load(final)([chats[0], chats[1][0]["content"]])] == answers[:2]
    capsys.readouterr()
    predict.predict(final, parsed(PredictConfig, "--prompt", chats[1][0]["content"]), CPU)
    assert capsys.readouterr().out == f"{answers[1]}\n"
    assert "the model goes on" in (tuned / "run/report.html").read_text()


def test_rows_marks_what_is_trained_on(tuned):
    printed = samestep("rows", tuned / "run", "--step", 1)
    asked, answer = (message["content"] for message in lines(tuned / "data/train.jsonl")[1]["messages"])
    assert (
        f"1\tline 2\t<|im_start|>user\\n{asked}<|im_end|>\\n<|im_start|>assistant\\n⟦{answer}<|im_end|>⟧\n"
        in printed
    )


def test_eval_reads_the_column_that_training_was_given(tmp_path):
    table = write_lines(tmp_path / "a.jsonl", [{"text": "a", "body": text} for text in sentences(20)])
    flags = ["--data", table, "--text-column", "body", "--max-length", 8, "--max-steps", 1]
    train_recipe("lm", [*SMALL, *flags, "--out", tmp_path / "run"])
    predict.evaluate(
        tmp_path / "run/final", parsed(EvalConfig, "--data", table, "--out", tmp_path / "scores"), CPU
    )
    assert sum(row["tokens"] for row in lines(tmp_path / "scores/predictions.jsonl")) > 20 * 3


def train_all(commands, world):
    for flags in commands:
        train_recipe("lm", flags, world)


def test_a_sharded_exact_run_has_one_hash_and_one_score_on_1_2_and_3_ranks_and_across_a_stop(tmp_path):
    text = [*tiny("lm", tmp_path / "text")[1], *EXACT, "--shard"]
    chats = ["--model", write_decoder(tmp_path / "model"), "--data", write_chats(tmp_path / "chats"), *EXACT]
    chats += ["--shard", "--lora-rank", 2]
    moved = [*text, "--out", tmp_path / "text-moved"]
    for size, more in {1: [], 2: [[*moved, "--stop-at", 2]], 3: [moved]}.items():
        commands = [
            [*text, "--out", tmp_path / f"text-{size}"],
            [*chats, "--out", tmp_path / f"chats-{size}"],
        ]
        on_ranks(size, train_all, [*commands, *more])
    for runs in (list(tmp_path.glob("text-*")), list(tmp_path.glob("chats-*"))):
        assert len(runs) > 2 and len({(weights_hash(run), str(results(run)["eval"])) for run in runs}) == 1


def test_a_mixture_keeps_its_shares_and_gives_the_same_run_from_a_pack(tmp_path):
    for seed, (name, count) in enumerate({"web": 200, "books": 60}.items()):
        write_lines(tmp_path / "data" / name / "a.jsonl", [{"text": text} for text in sentences(count, seed)])
    mix = ["--mix", "web=1", "books=3"]
    data.pack(parsed(PackConfig, "--data", tmp_path / "data", *mix, "--out", tmp_path / "pack"))
    flags = [*SMALL, *mix, *EXACT, "--max-length", 8, "--global-batch", 20, "--trace"]
    train_recipe("lm", [*flags, "--data", tmp_path / "data", "--out", tmp_path / "local"])
    train_recipe("lm", [*flags, "--data", tmp_path / "pack", "--out", tmp_path / "stored"])
    assert weights_hash(tmp_path / "local") == weights_hash(tmp_path / "stored")
    assert {"holdout-web", "holdout-books"} <= results(tmp_path / "stored").keys()
    drawn = Counter(row for step in lines(tmp_path / "local/trace.jsonl") for row in step["rows"])
    printed = samestep("rows", tmp_path / "local", "--step", 1)
    assert set(drawn.values()) == {1} and printed.count("\tbooks\t") > printed.count("\tweb\t") > 0


def test_a_new_model_opens_in_transformers_and_goes_on_to_chats_and_to_other_text(tmp_path):
    flags, first = [*tiny("lm", tmp_path)[1], "--max-steps", 2], tmp_path / "first"
    train_recipe("lm", [*flags, "--out", first])
    model, tokenizer = (
        kind.from_pretrained(first / "final") for kind in (AutoModelForCausalLM, AutoTokenizer)
    )
    end, text = tokenizer.eos_token_id, "grün 猫 runs 12"
    ids = torch.tensor([[end, *tokenizer.encode(text), end]])
    table = write_lines(tmp_path / "one.jsonl", [{"text": text}])
    predict.evaluate(first / "final", parsed(EvalConfig, "--data", table, "--out", tmp_path / "scores"), CPU)
    assert results(tmp_path / "scores")["eval"]["loss"] == pytest.approx(
        model(ids, labels=ids).loss.item(), rel=1e-5
    )

    (other := tmp_path / "other.txt").write_text("quite other words " * 300)
    train_recipe("lm", ["--fork", first, "--data", other, "--max-steps", 3, "--out", tmp_path / "fork"])
    assert AutoTokenizer.from_pretrained(tmp_path / "fork/final").get_vocab() == tokenizer.get_vocab()
    chats = ["--data", write_chats(tmp_path / "chats"), "--max-length", 128, "--max-steps", 1]
    train_recipe("lm", ["--init-from", first, *chats, "--out", tmp_path / "chat"])
    assert len(load(tmp_path / "chat", max_new_tokens=2)([chat("red dog")])) == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--layers 3", "--layers would do nothing, since the model is pretrained"),
        ("--preset quick", "is for a new model"),
        ("--exact --micro-batches 2 --compile", "only for packed text"),
        ("--mix web", "such as web=3"),
    ],
)
def test_flags_that_do_not_fit_are_refused(tuned, tmp_path, flags, message):
    with pytest.raises(InputError, match=message):
        train_recipe(
            "lm", ["--model", tuned / "model", "--data", tuned / "data", "--out", tmp_path, *flags.split()]
        )


@pytest.mark.slow
@pytest.mark.parametrize("case", ["lm", "lm --max-length 128 --shard"])
def test_verify_finds_every_promise_kept(tmp_path, case):
    printed = samestep("verify", "lm", *tiny(case, tmp_path)[1], cwd=tmp_path)
    assert printed.count("kept") >= 6, printed


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param(DEVICE, marks=on_a_real_device, id="device")])
@pytest.mark.parametrize("sharding", [[], ["--shard"]])
def test_a_compiled_exact_run_has_one_hash(tmp_path, device, sharding):
    """Its micro-batches have 3, 3 and 2 rows, so the ranks meet the shapes in other orders."""
    flags = [*tiny("lm", tmp_path)[1], *EXACT, "--compile", "--layers", 1, "--workers", 0, *sharding]
    sizes = (1, 3) if device == "cpu" else (1, min(2, torch.cuda.device_count()))
    for run, size in enumerate(sizes):
        on_ranks(
            size, train_all, [[*flags, "--out", tmp_path / str(run)]], seconds=900, on_gpus=device != "cpu"
        )
    assert weights_hash(tmp_path / "0") == weights_hash(tmp_path / "1")
