"""The recipe from flags to files."""

import json
import sys
from dataclasses import replace

import pytest
import torch
from torch.nn import functional
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, T5Config, T5ForConditionalGeneration

from common.runtime.errors import InputError
from common.text import fused_loss
from recipes.translation.config import EvalConfig, PackConfig, PredictConfig, laptop
from recipes.translation.data import Card, Collator, pack
from recipes.translation.model import loss_sum, new_translator
from recipes.translation.predict import evaluate, predict
from support import CPU, EXACT, lines, on_ranks, results, run, train_recipe, weights_hash
from toy.sentences import WORDS, sentences, write_lines, write_parallel

pytestmark = pytest.mark.xdist_group("translation-runs")

SMALL = ["--preset", "laptop", "--layers", 1, "--width", 32, "--feed-forward", 64, "--heads", 2]
SMALL += ["--lr", 0.01, "--init-std", 0.15]
SMALL += ["--max-length", 8, "--max-tokens", 200, "--beams", 2, "--src", "en", "--tgt", "de"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_parallel(tmp_path_factory.mktemp("text"))


@pytest.fixture(scope="module")
def trained(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    train_recipe("translation", [*SMALL, "--data", data, "--out", out, "--tgt", "de,ru", "--max-steps", 300])
    return out


def test_one_model_answers_in_the_language_asked_for_and_each_set_is_scored_apart(trained):
    scores = results(trained)
    for language, name in (("de", "predictions.txt"), ("ru", "predictions-val.en-ru.txt")):
        assert set((trained / name).read_text().split()) <= set(WORDS[language])
        assert scores[f"val.en-{language}"]["chrf"] > 70 and scores[f"test2016.en-{language}"]["count"] == 7
    last = lines(trained / "metrics.jsonl")[-1]["eval"]
    assert last["bleu"] == pytest.approx((scores["val.en-de"]["bleu"] + last["val.en-ru/bleu"]) / 2)
    assert (
        "test2016.en-de/bleu" not in last and "Sample translations" in (trained / "report.html").read_text()
    )


def test_the_sacrebleu_command_gives_our_score(trained, data, tmp_path):
    # Other references, so that the score is not a plain 100.
    references = write_lines(tmp_path / "val.de", [f"{line} Hund." for line in sentences("de", 11, 1)])
    write_lines(tmp_path / "val.en", sentences("en", 11, 1))
    evaluate(trained / "final", EvalConfig(data=tmp_path, tgt="de", out=tmp_path), CPU)
    flags = ["-i", tmp_path / "predictions.txt", "-m", "bleu", "chrf", "-w", 6]
    for name, theirs in zip(
        ("bleu", "chrf"), json.loads(run(sys.executable, "-m", "sacrebleu", references, *flags)), strict=True
    ):
        ours = results(tmp_path)["eval"]
        assert 5 < ours[name] < 95 and ours[name] == pytest.approx(theirs["score"], abs=1e-5)
        assert ours[f"{name}_signature"] == theirs["signature"]


def test_the_final_model_opens_with_transformers_alone(trained):
    model, tokenizer = (
        auto.from_pretrained(trained / "final") for auto in (AutoModelForSeq2SeqLM, AutoTokenizer)
    )
    ids = model.generate(**tokenizer("<2de>" + sentences("en", 1, 1)[0], return_tensors="pt"))
    assert (
        tokenizer.decode(ids[0], skip_special_tokens=True)
        == lines(trained / "predictions.jsonl")[0]["prediction"]
    )


def test_predict_keeps_the_lines_empty_and_long_ones_too(trained, tmp_path):
    texts = ["red cat sees", "", "red cat sees. " * 30, " ", "dog\u2028runs", "x" * 300]
    config = PredictConfig(input=write_lines(tmp_path / "in.txt", texts), output=tmp_path / "out.txt")
    with pytest.raises(InputError, match=r"translates en to de, en to ru. Choose one"):
        predict(trained / "final", config, CPU)
    with pytest.raises(InputError, match="and not en to fr"):
        predict(trained / "final", replace(config, src="en", tgt="fr"), CPU)
    predict(trained / "final", replace(config, tgt="ru"), CPU)
    found = config.output.read_text().splitlines()
    assert (len(found), found[0], found[1], found[3]) == (6, "красный кот видит", "", "")
    assert len(found[2].split()) >= 30  # In one piece, the length cap would leave fewer.


def test_exact_by_token_budget_on_any_ranks_from_text_or_shards(data, tmp_path):
    flags = [
        *SMALL,
        *EXACT,
        "--epochs",
        2,
        "--average-last",
        3,
        "--average-every",
        3,
        "--norm",
        "after",
        "--trace",
    ]
    one, other = tmp_path / "one", tmp_path / "other"
    on_ranks(1, train_recipe, "translation", [*flags, "--data", data, "--out", one])
    assert len({len(step["rows"]) for step in lines(one / "trace.jsonl")}) > 2
    pack(PackConfig(data=data, out=tmp_path / "shards", src="en", tgt="de"))
    flags += ["--out", other, "--cache-dir", tmp_path / "cache"]
    assert not any(
        on_ranks(2, train_recipe, "translation", [*flags, "--data", tmp_path / "shards", "--stop-at", 7])
    )
    assert all(on_ranks(3, train_recipe, "translation", [*flags, "--data", data]))
    assert weights_hash(other) == weights_hash(one) and results(other) == results(one)


def test_quick_learns_with_a_shallow_decoder_and_the_same_bits_on_other_ranks(data, tmp_path):
    flags = [*SMALL, "--data", data, "--preset", "quick", "--decoder-layers", 1, "--layers", 2]
    train_recipe("translation", [*flags, "--max-steps", 60, "--out", tmp_path / "long"])
    assert results(tmp_path / "long")["eval"]["chrf"] > 50
    flags += [*EXACT, "--max-steps", 6, "--beams", 1, "--exclude", "test*"]
    on_ranks(1, train_recipe, "translation", [*flags, "--out", tmp_path / "one"])
    on_ranks(3, train_recipe, "translation", [*flags, "--out", tmp_path / "other", "--stop-at", 4])
    on_ranks(1, train_recipe, "translation", [*flags, "--out", tmp_path / "other"])
    assert weights_hash(tmp_path / "one") == weights_hash(tmp_path / "other")
    model = AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "one/final").model
    assert (len(model.encoder.layers), len(model.decoder.layers)) == (2, 1)


def test_evaluation_rows_are_never_filtered(data, tmp_path):
    pairs = ["en\tde", "\tHund", "cat\t", "red cat " * 200 + "\t" + "Hund " * 400, "cat\tKatze"]
    flags = ["--val-files", write_lines(tmp_path / "odd.tsv", pairs), "--max-steps", 1, "--norm", "after"]
    train_recipe("translation", [*SMALL, "--data", data, "--out", tmp_path / "run", *flags])
    assert results(tmp_path / "run")["eval"]["count"] == 4


def test_a_pretrained_t5_gets_its_own_prefix_and_a_run_keeps_its_tags(trained, data, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(trained / "final")
    sizes = {
        "d_model": 16,
        "d_kv": 8,
        "d_ff": 16,
        "num_layers": 1,
        "num_heads": 2,
        "decoder_start_token_id": 0,
    }
    tasks = {"translation_en_to_de": {"prefix": "to German: "}}
    for part in (
        T5ForConditionalGeneration(T5Config(vocab_size=len(tokenizer), task_specific_params=tasks, **sizes)),
        tokenizer,
    ):
        part.save_pretrained(tmp_path / "t5")
    for flags, prefix in ((["--model", tmp_path / "t5"], "to German: "), (["--init-from", trained], "<2de>")):
        out = tmp_path / flags[0]
        flags += ["--data", data, "--src", "en", "--tgt", "de", "--max-length", 8, "--max-steps", 2]
        train_recipe("translation", [*flags, "--out", out, "--lr", 1e-5])
        assert Card.load(out / "final").prefixes == [prefix]
    assert results(out)["eval"]["chrf"] > 70


def test_a_lone_table_is_validated_on_held_out_pairs_unless_the_run_is_older_than_that(tmp_path):
    table = write_lines(tmp_path / "pairs.tsv", [f"red cat {n}.\tröt Katze {n}." for n in range(10)])
    flags = [*SMALL, "--data", table, "--epochs", 1]
    train_recipe("translation", [*flags, "--out", tmp_path / "run"])
    scores = results(tmp_path / "run")
    assert (scores["train_rows"], scores["eval_set"], scores["eval"]["count"]) == (9, "holdout", 1)
    evaluate(tmp_path / "run/best", EvalConfig(data=table, out=tmp_path), CPU)
    assert results(tmp_path)["eval"]["count"] == 10
    train_recipe("translation", [*flags, "--split-rule", "none", "--out", tmp_path / "all"])
    assert results(tmp_path / "all") == {"step": 1, "train_rows": 10, "best": None}


def test_a_given_tokenizer_is_used(encoder, data, tmp_path):
    flags = ["--tokenizer", encoder, "--max-steps", 1, "--max-length", 60]
    train_recipe("translation", [*SMALL, "--data", data, "--out", tmp_path, *flags])
    ours, given = (AutoTokenizer.from_pretrained(each).get_vocab() for each in (tmp_path / "final", encoder))
    assert ours == given | {"ß": len(given), "##ß": len(given) + 1}


@pytest.mark.parametrize("norm", ["before", "after"])
def test_the_loss_and_its_gradient_are_torchs_whatever_the_padding(trained, monkeypatch, norm):
    monkeypatch.setitem(fused_loss._CHUNK_FLOATS, "cpu", 1)
    tokenizer = AutoTokenizer.from_pretrained(trained / "final")
    config = replace(laptop(), layers=1, width=16, dropout=0, norm=norm)
    model = new_translator(tokenizer, [("en", "de")], config).model
    rows = list(
        zip(*(tokenizer(sentences(language, 40, 0)).input_ids for language in ("en", "de")), strict=True)
    )
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]

    ours, theirs = loss_sum(model, Collator(tokenizer.pad_token_id)(rows), 0.1), 0
    for source, target in rows:
        logits = model(torch.tensor([source]), labels=torch.tensor([target])).logits[0]
        theirs += functional.cross_entropy(logits, torch.tensor(target), reduction="sum", label_smoothing=0.1)
    assert ours.item() == pytest.approx(theirs.item(), rel=1e-5)
    torch.testing.assert_close(
        *(torch.autograd.grad(loss / 100, trainable) for loss in (ours, theirs)), atol=1e-5, rtol=1e-3
    )


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        ("in.csv", "German,English\nx,red cat sees\ny,\n", {}),
        ("in.jsonl", '{"id": 1, "text": "red cat sees"}\n{"id": 2, "text": null}\n', {}),
        ("in.txt", "a\tb\nx\tred cat sees\ny\t\n", {"source_column": "b"}),
    ],
)
def test_predict_translates_a_tables_column(trained, tmp_path, name, content, flags):
    (tmp_path / name).write_text(content)
    config = PredictConfig(input=tmp_path / name, output=tmp_path / "out.ru", tgt="ru", **flags)
    predict(trained / "final", config, CPU)
    assert config.output.read_text() == "красный кот видит\n\n"
    with pytest.raises(InputError, match="--keep-columns would do nothing"):
        predict(trained / "final", config := replace(config, keep_columns=True), CPU)
    predict(trained / "final", replace(config, output=tmp_path / "out.jsonl"), CPU)
    row = lines(tmp_path / "out.jsonl")[0]
    assert list(row)[2:] == ["line", "source", "prediction"] and row["source"] == "red cat sees"


def test_the_account_never_names_another_file_of_the_same_bytes(tmp_path, caplog):
    caplog.set_level("INFO")
    table = "en\tde\n" + "".join(map("{}\t{}\n".format, sentences("en", 30, 1), sentences("de", 30, 1)))
    for name, other in (("train.tsv", "train.csv"), ("train.csv", "train.tsv")):
        (data := tmp_path / name[-3:]).mkdir()
        (data / name).write_text(table)
        train_recipe("translation", [*SMALL, "--data", data, "--out", data / "run", "--max-steps", 1])
        assert name in caplog.text and other not in caplog.text
        caplog.clear()
