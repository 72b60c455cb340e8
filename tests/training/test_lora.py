"""LoRA's checkpoints, its frozen weights in half precision, and its adapter, which peft itself opens."""

import json
import shutil
from contextlib import suppress
from dataclasses import replace
from itertools import count

import peft
import pytest
import timm
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from common.checking.replay import replay
from common.cli.options import training_settings
from common.core import checkpoints
from common.runtime.errors import InputError, Stopped
from common.serving import load
from common.settings import Settings
from common.training import Objective, Scores, Task, Validation, fine_tuning, train
from common.training.base_weights import BaseWeights
from common.training.hardware import HALF_TYPES, autocast
from recipes.imagenet.train import build_task
from support import CPU, EXACT, needs_cuda, on_ranks, results, train_recipe, weights_hash
from toy.every_recipe import tiny
from toy.multilingual import write_translator
from toy.sentences import sentences, write_lines, write_parallel

SETTINGS = Settings(global_batch=4, max_steps=4, lr=0.03, lora_rank=2, exact=True, micro_batches=2, ema=0.5)
HALF = replace(SETTINGS, precision="bf16", lora_targets=("*.q_proj", "*.down_proj"))
TOKENS = torch.randint(40, (16, 6), generator=torch.Generator().manual_seed(0))


def write_model(folder, kind="llama", dtype=torch.bfloat16):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 40}
    config = AutoConfig.for_model(kind, **sizes, intermediate_size=24, tie_word_embeddings=True)
    AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(folder)
    return folder


def opened(folder, dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


def norm_of_logits(model, precision):
    with torch.no_grad(), autocast(CPU.device, precision):
        return model(TOKENS).logits.double().norm().item()


def tuned(source, settings, world=CPU, dtype=torch.float32, after_step=None, scored=False):
    """Its inputs don't name the model, so that only the checkpoint can notice another."""
    model = opened(source, dtype).train()

    def sums(model, batch):
        return {"loss": model(batch, labels=batch, use_cache=False).loss * len(batch)}

    task = Task(
        recipe="own",
        inputs={},
        dataset=TOKENS,
        objective=Objective(sums, {"loss": len}),
        export=model.save_pretrained,
        after_step=after_step and (lambda *_: after_step(model)),
    )
    if scored:  # The first validation is the best.
        ranks = count()

        def score():
            return Scores({"rank": next(ranks), "logits": norm_of_logits(model, settings.precision)}, [])

        sets, validation = {"val": score, "test": score}, Validation("val", "rank", lower_is_better=True)
        task = replace(task, evaluations=sets, validation=validation, reload=opened)
    with suppress(Stopped):
        train(model, task, settings, world)
    return model


def tuned_on_a_rank(*arguments):
    tuned(*arguments)


def saved(run):
    return checkpoints.load_newest(run / "checkpoints")


def assert_peft_agrees(base, merged, run, **inputs):
    def logits(model):
        output = model.eval()(**inputs)
        return getattr(output, "logits", output)

    before, adapted = logits(base), peft.PeftModel.from_pretrained(base, run / "final/adapter")
    torch.testing.assert_close(logits(adapted), logits(merged), atol=1e-5, rtol=1e-4)
    assert not torch.allclose(before, logits(merged), atol=1e-3)
    return adapted


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def stopped(source, tmp_path_factory):
    tuned(source, replace(HALF, out=(run := tmp_path_factory.mktemp("stopped")), stop_at=2))
    return run


@pytest.fixture(scope="module")
def whole(source, tmp_path_factory):
    tuned(source, replace(HALF, out=(run := tmp_path_factory.mktemp("whole"))))
    return run


@pytest.mark.parametrize(("kind", "precision"), [("llama", "fp32"), ("llama", "bf16"), ("gpt2", "bf16")])
def test_peft_gives_a_causal_models_outputs_from_the_adapter_alone(kind, precision, tmp_path):
    source, run = write_model(tmp_path / "model", kind), tmp_path / "run"
    model = tuned(source, replace(SETTINGS, out=run, precision=precision, ema=None, lora_alpha=7.0))
    adapted = assert_peft_agrees(opened(source), opened(run / "final"), run, input_ids=TOKENS)
    assert isinstance(adapted, peft.PeftModelForCausalLM)
    assert all(".lora_" in name for name in load_file(run / "final/adapter/adapter_model.safetensors"))
    # Outside autocast too, as a recipe's own evaluation may be.
    torch.testing.assert_close(model.eval()(TOKENS).logits, adapted(TOKENS).logits)


def test_peft_gives_a_classifiers_outputs_and_keeps_its_head_apart(tmp_path):
    train_recipe(
        "bert", [*tiny("bert", tmp_path)[1], "--lora-rank", 2, "--max-steps", 3, "--out", tmp_path / "r"]
    )
    kind, final = transformers.AutoModelForSequenceClassification, tmp_path / "r/final"
    base = kind.from_pretrained(tmp_path / "encoder", config=AutoConfig.from_pretrained(final))
    adapted = assert_peft_agrees(base, kind.from_pretrained(final), tmp_path / "r", input_ids=TOKENS)
    assert adapted.peft_config["default"].modules_to_save == ["classifier"]


@pytest.mark.parametrize("name", ["test_vit", "test_resnet"])
def test_peft_gives_an_image_networks_outputs(name, tmp_path):
    flags = [*tiny("imagenet", tmp_path)[1], "--model", f"timm/{name}", "--lora-rank", 2, "--max-steps", 2]
    train_recipe("imagenet", [*flags, "--out", run := tmp_path / "run"])
    settings = training_settings("recipes.imagenet", list(map(str, flags)))
    base = build_task(settings, CPU)[0].network
    merged = timm.create_model(f"local-dir:{run / 'final'}", pretrained=True)
    assert_peft_agrees(base, merged, run, x=torch.randn(2, 3, 32, 32))


def test_a_fork_adds_characters_to_the_embedding_that_its_parent_left_out(tmp_path):
    source, data = write_translator("t5", tmp_path / "t5"), write_parallel(tmp_path / "data")
    flags = ["--src", "en", "--tgt", "de", "--max-length", 8, "--max-ratio", 9, "--beams", 1, "--lr", 0.01]
    flags += ["--model", source, "--data", data, "--lora-rank", 2, "--max-steps", 3, "--ema", 0.5]
    train_recipe("translation", [*flags, "--stop-at", 2, "--out", parent := tmp_path / "parent"])
    for language, line in {"en": "cat", "de": "я"}.items():
        write_lines(data / f"train.{language}", sentences(language, 200, 0) + [line] * 20)
    train_recipe("translation", ["--fork", parent, "--out", run := tmp_path / "fork"])
    assert "shared.weight" in saved(parent)["frozen"].keys() & saved(run)["model"].keys()
    base, merged = map(transformers.AutoModelForSeq2SeqLM.from_pretrained, (source, run / "final"))
    base.resize_token_embeddings(merged.config.vocab_size, mean_resizing=False)
    assert_peft_agrees(base, merged, run, input_ids=TOKENS % 9, decoder_input_ids=TOKENS % 9)


def test_weights_in_half_precision_change_no_bit(source, whole, tmp_path, monkeypatch):
    for dtype in (torch.float32, torch.bfloat16):
        model = tuned(source, replace(HALF, out=tmp_path / str(dtype), stop_at=1), dtype=dtype)
        for name, weight in model.named_parameters():
            is_matrix = "_proj" in name and "lora" not in name
            assert weight.dtype == (torch.bfloat16 if is_matrix else torch.float32), name
    monkeypatch.setattr(fine_tuning, "hold_in_half", lambda *_: ())
    tuned(source, replace(HALF, out=tmp_path / "wide"))
    assert weights_hash(tmp_path / "wide") == weights_hash(whole)


def test_weights_that_need_fp32_are_not_rounded(tmp_path):
    tuned(source := write_model(tmp_path / "model", dtype=torch.float32), replace(HALF, out=tmp_path / "run"))
    before, after = (load_file(each / "model.safetensors") for each in (source, tmp_path / "run/final"))
    assert {name.split(".")[-2] for name in before if not before[name].equal(after[name])} == {
        "q_proj",
        "down_proj",
    }


def test_a_checkpoint_holds_only_what_is_trained_and_resumes_on_more_ranks(source, stopped, whole, tmp_path):
    state = saved(stopped)
    assert len(state["model"]) == 8 and all(".lora_" in name for name in state["model"])
    assert state["average"]["weights"].keys() == state["model"].keys()
    assert json.loads(next(stopped.glob("checkpoints/*/state.json")).read_text())["format"] == 3
    on_ranks(
        2, tuned_on_a_rank, source, replace(HALF, out=(run := shutil.copytree(stopped, tmp_path / "run")))
    )
    assert weights_hash(run) == weights_hash(whole)


@pytest.mark.slow
def test_a_sharded_run_resumes_on_another_size_with_the_same_bits(source, tmp_path):
    first, second = (replace(HALF, shard=True, out=tmp_path / name) for name in "ab")
    on_ranks(2, tuned_on_a_rank, source, replace(first, stop_at=2))
    assert len(saved(first.out)["model"]) == 8
    on_ranks(1, tuned_on_a_rank, source, first)
    on_ranks(2, tuned_on_a_rank, source, second)
    assert weights_hash(first.out) == weights_hash(second.out)
    assert_peft_agrees(opened(source), opened(second.out / "final"), second.out, input_ids=TOKENS)


@pytest.mark.parametrize("name", ["model.layers.1.mlp.up_proj.weight", "model.embed_tokens.weight"])
def test_other_frozen_weights_are_noticed(name, source, stopped, tmp_path):
    weights = load_file(file := shutil.copytree(source, tmp_path / "model") / "model.safetensors")
    weights[name][[3, 4]] = weights[name][[4, 3]]
    save_file(weights, file, {"format": "pt"})
    for way in (
        {"out": shutil.copytree(stopped, tmp_path / "run")},
        {"fork": stopped, "out": tmp_path / "f"},
    ):
        with pytest.raises(InputError, match=r"frozen weights are not the ones .* such as"):
            tuned(file.parent, replace(HALF, **way))


def test_an_older_checkpoint_with_all_weights_goes_on_and_its_weights_count(source, whole, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fine_tuning, "_note_base", lambda *_: None)
        tuned(source, replace(HALF, out=(old := tmp_path / "old"), stop_at=2))
    assert "frozen" not in saved(old)
    other = opened(source)
    other.model.norm.weight.data += 1
    other.save_pretrained(tmp_path / "other")
    for step in (3, None):
        tuned(tmp_path / "other", replace(HALF, out=old, stop_at=step))
    assert [name for name in saved(old)["model"] if ".lora_" not in name] == ["model.norm.weight"]
    assert weights_hash(old) == weights_hash(whole)


def test_what_a_fork_freezes_keeps_what_it_has_learnt(source, stopped, tmp_path):
    fork = replace(HALF, fork=stopped, freeze=("*.layers.0",), precision="fp32", out=tmp_path)
    tuned(source, replace(fork, stop_at=3))
    ours, theirs = tuned(source, fork).state_dict(), saved(stopped)["model"]
    assert all(ours[name].equal(each) == (".layers.0." in name) for name, each in theirs.items())


@pytest.mark.parametrize("precision", HALF_TYPES)
def test_the_best_model_is_tested_with_no_more_rounding_than_autocasts(precision, source, tmp_path):
    settings = replace(HALF, precision=precision, out=(run := tmp_path / "run"), eval_every=10, max_steps=12)
    model = tuned(source, settings, scored=True)
    found, by_eval = results(run), norm_of_logits(opened(run / "best"), precision)
    expected = by_eval if precision == "bf16" else found["best"]["logits"]
    assert found["best_on_tests"]["test"]["logits"] == expected != found["test"]["logits"]
    assert model(TOKENS).logits.equal(tuned(source, replace(settings, out=tmp_path / "plain"))(TOKENS).logits)


def test_a_frozen_weight_that_the_recipe_changes_is_saved(source, tmp_path):
    def shift(model):
        model.model.norm.weight.data += 1

    for step in (2, None):
        model = tuned(source, replace(HALF, out=tmp_path, stop_at=step), after_step=shift)
    assert model.model.norm.weight.eq(5).all() and not BaseWeights.of(model).names


def test_a_step_is_replayed_to_the_bit(tmp_path, capsys):
    flags = [*tiny("bert", tmp_path)[1], *EXACT, "--lora-rank", 2, "--max-steps", 4, "--save-every", 2]
    train_recipe("bert", flags := [*flags, "--out", tmp_path / "run"])
    replay("recipes.bert.train", 4, 1, training_settings("recipes.bert", list(map(str, flags))), CPU)
    assert "has the run's bits in steps 3 to 4" in capsys.readouterr().out


def test_a_stopped_run_predicts_as_its_final_model_would(tmp_path):
    flags = [*tiny("bert", tmp_path)[1], "--lora-rank", 2, "--precision", "bf16", "--schedule", "constant"]
    transformers.AutoModel.from_pretrained(tmp_path / "encoder").bfloat16().save_pretrained(
        tmp_path / "encoder"
    )
    for name, steps in {"stopped": 4, "ended": 2}.items():
        more = ["--warmup", 0, "--max-steps", steps, "--stop-at", 2, "--out", tmp_path / name]
        train_recipe("bert", [*flags, *more])
    assert load(tmp_path / "stopped")(["a red cat"]) == load(tmp_path / "ended")(["a red cat"])


@needs_cuda
@pytest.mark.parametrize(("shard", "precision"), [(False, "bf16"), (True, "bf16"), (False, "fp16")])
def test_on_a_gpu_the_merged_model_is_made_on_the_host(shard, precision, source, tmp_path):
    settings = replace(HALF, out=tmp_path, shard=shard, precision=precision, max_steps=6)
    for step in (3, None):
        on_ranks(2 if shard else 1, tuned_on_a_rank, source, replace(settings, stop_at=step), on_gpus=True)
    assert len(saved(tmp_path)["model"]) == 8
    assert_peft_agrees(opened(source), opened(tmp_path / "final"), tmp_path, input_ids=TOKENS)
