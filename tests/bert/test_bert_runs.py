"""The recipe from flags to files, in this process."""

import json
import math
import random
import shutil
import tracemalloc
from collections import Counter

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sklearn.metrics import accuracy_score, f1_score, matthews_corrcoef
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from common.cli.options import training_settings
from common.runtime.errors import InputError, Stopped
from common.text import Tokeniser, logits_of
from common.world import World
from recipes.bert.config import EvalConfig, PredictConfig
from recipes.bert.model import load_model, row_losses
from recipes.bert.predict import correlations, evaluate, predict
from recipes.bert.train import main
from support import lines, results, train_recipe, weights_hash
from toy.encoder import COLOURS, colour_rows, sentence, write_colours, write_csv

CPU = World(torch.device("cpu"))


@pytest.fixture(scope="module")
def train(encoder):
    def train(data, out, *flags):
        usual = ["--lr", 0.01, "--global-batch", 16, "--epochs", 10, "--trace"]
        usual += [] if "--init-from" in flags else ["--model", encoder]
        arguments = [*usual, "--data", data, "--out", out, *flags]
        main(training_settings("recipes.bert", list(map(str, arguments))), CPU)
        return out

    return train


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    return write_colours(tmp_path_factory.mktemp("colours"))


@pytest.fixture(scope="module")
def run(train, colours, tmp_path_factory):
    return train(colours, tmp_path_factory.mktemp("run"))


def test_it_learns_and_reports_each_dev_row_in_order(run):
    scores = results(run)
    assert (scores["step"], scores["train_rows"], scores["eval"]["count"]) == (80, 120, 31)
    assert scores["eval"]["accuracy"] == scores["best"]["accuracy"] == 1
    predictions = [row["prediction"] for row in lines(run / "predictions.jsonl")]
    assert predictions == [label for _, label in colour_rows(31, seed=1)]


def test_the_final_model_opens_with_transformers_alone(run):
    model = AutoModelForSequenceClassification.from_pretrained(run / "final")
    batch = AutoTokenizer.from_pretrained(run / "final")(
        ["the red cat is here", "a blue house"], padding=True, return_tensors="pt"
    )
    assert [model.config.id2label[i] for i in model(**batch).logits.argmax(1).tolist()] == ["red", "blue"]


def test_eval_gives_the_runs_own_score_and_takes_a_subset_of_the_labels(run, colours, tmp_path):
    evaluate(run / "final", EvalConfig(data=colours, out=tmp_path / "same"), CPU)
    assert results(tmp_path / "same")["eval"] == results(run)["eval"]
    other = write_csv(
        tmp_path / "other.csv", [("red", "a red cat"), ("red", "a blue cat")], ("class", "review")
    )
    evaluate(run / "final", EvalConfig(data=other, out=tmp_path / "other"), CPU)
    assert results(tmp_path / "other")["eval"]["accuracy"] == 0.5


def test_predict_keeps_a_text_files_lines(run, tmp_path):
    (tmp_path / "in.txt").write_text("a red cat\n\n" + "blue " * 500 + "\nthe green house\n")
    predict(run / "final", PredictConfig(input=tmp_path / "in.txt", output=tmp_path / "out.jsonl"), CPU)
    rows = lines(tmp_path / "out.jsonl")
    assert [row["line"] for row in rows] == [1, 2, 3, 4]
    assert [rows[i]["prediction"] for i in (0, 3)] == ["red", "green"]


def test_predict_labels_a_table(run, tmp_path):
    table = write_csv(tmp_path / "in.csv", [(7, "a green cat"), (8, "a red cat")], ("id", "text"))
    predict(run / "final", PredictConfig(input=table, output=tmp_path / "new" / "out.tsv"), CPU)
    rows = [line.split("\t")[:2] for line in (tmp_path / "new" / "out.tsv").read_text().splitlines()]
    assert rows == [["line", "prediction"], ["2", "green"], ["3", "red"]]


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        ("in.txt", "id\ttext\n7\ta green cat\n8\ta red cat\n", {"text_column": "text"}),
        ("in.txt", "text\na green cat\na red cat\n", {"header": "yes"}),
        ("in.en", "id\ttext\n7\ta green, green cat\n8\ta red cat\n", {"text_column": "text"}),
        ("in.dat", "n;say\n7;a green cat\n8;a red cat\n", {"delimiter": ";", "text_column": "say"}),
    ],
)
def test_a_tables_flag_makes_any_file_a_table(run, tmp_path, name, content, flags):
    (tmp_path / name).write_text(content)
    predict(run / "final", PredictConfig(input=tmp_path / name, output=tmp_path / "out.jsonl", **flags), CPU)
    found = [(row["line"], row["prediction"]) for row in lines(tmp_path / "out.jsonl")]
    assert found == [(2, "green"), (3, "red")]


@pytest.mark.parametrize(
    ("name", "flag", "value"),
    [
        ("in.txt", "skip_bad_rows", True),
        ("in.txt", "include", ("*.txt",)),
        ("in.csv", "sheet", "new"),
        ("in.jsonl", "header", "yes"),
    ],
)
def test_predict_refuses_a_flag_that_it_would_ignore(run, tmp_path, name, flag, value):
    (path := tmp_path / name).write_text('{"text": "a red cat"}' if "json" in name else "text\na red cat")
    with pytest.raises(InputError, match=f"--{flag.replace('_', '-')} would do nothing"):
        predict(run / "final", PredictConfig(input=path, output=tmp_path / "out.tsv", **{flag: value}), CPU)


def test_multi_label(train, tmp_path):
    chance = random.Random(0)
    tags = [sorted(chance.sample(COLOURS, chance.randint(0, 2))) for _ in range(240)]
    rows = [json.dumps({"text": sentence(chance, *some), "labels": some}) + "\n" for some in tags]
    (tmp_path / "data.jsonl").write_text("".join(rows))
    run = train(tmp_path / "data.jsonl", tmp_path / "run", "--lr", 0.003, "--epochs", 30)
    assert results(run)["eval"]["f1"] > 0.9
    assert all(row["label"] == tags[row["line"] - 1] for row in lines(run / "predictions.jsonl"))


def test_regression_on_pairs(train, tmp_path):
    chance = random.Random(0)
    rows = [(sentence(chance), sentence(chance, COLOURS[row % 3]), row % 3 / 2) for row in range(150)]
    run = train(write_csv(tmp_path / "data.csv", rows, ("sentence1", "sentence2", "score")), tmp_path / "run")
    assert min(results(run)["eval"][name] for name in ("pearson", "spearman")) > 0.9
    assert all(abs(row["prediction"] - row["label"]) < 0.25 for row in lines(run / "predictions.jsonl"))


def test_balanced_classes_are_drawn_equally_often(train, tmp_path):
    for split in ("train", "dev"):
        write_csv(tmp_path / "data" / f"{split}.csv", [("red", "rare")] * 10 + [("blue", "common")] * 190)
    run = train(tmp_path / "data", tmp_path / "run", "--balance-classes", "--epochs", 3)
    drawn = Counter(row < 10 for step in lines(run / "trace.jsonl") for row in step["rows"])
    assert drawn.total() == 600
    assert 250 < drawn[True] < 350


def test_a_test_set_is_scored_and_chooses_nothing(train, tmp_path):
    (write_colours(tmp_path / "data") / "dev.csv").rename(tmp_path / "data" / "test.csv")
    run = train(tmp_path / "data", tmp_path / "run", "--epochs", 1)
    assert [results(run)[name] for name in ("eval_set", "best")] == ["test", None]
    assert not (run / "best").exists()
    with pytest.raises(InputError, match="a test set chooses nothing"):
        train(tmp_path / "data", tmp_path / "patient", "--patience", 1)


def test_moved_data_resumes_and_changed_data_is_refused(train, colours, encoder, run, tmp_path):
    with pytest.raises(Stopped):
        train(colours, tmp_path / "run", "--stop-at", 13)
    with pytest.raises(InputError, match="the train data has changed"):
        train(write_colours(tmp_path / "changed", train=119), tmp_path / "run")
    moved = [shutil.copytree(folder, tmp_path / folder.name) for folder in (colours, encoder)]
    assert weights_hash(train(moved[0], tmp_path / "run", "--model", moved[1])) == weights_hash(run)


@pytest.mark.parametrize(("rename", "keeps_head"), [(str, True), (str.upper, False)])
def test_init_from_keeps_the_head_only_for_the_same_labels(train, run, tmp_path, rename, keeps_head):
    data = write_csv(tmp_path / "data.csv", [(text, rename(label)) for text, label in colour_rows(30)])
    new = train(data, tmp_path / "run", "--init-from", run, "--lr", 0, "--epochs", 1)
    before, after = (load_file(folder / "final" / "model.safetensors") for folder in (run, new))
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == (set() if keeps_head else {"classifier.weight", "classifier.bias"})


def test_more_padding_does_not_change_a_loss(run):
    text, _ = load_model(run / "final")
    model, collate = text.model.eval(), text.collate
    tokens = Tokeniser(text.tokenizer, 128)([["red"], ["a very small old blue cat " * 9]])
    rows = [(row, np.int64(1)) for row in tokens]

    def loss(rows):
        batch = collate(rows)
        assert batch["inputs"]["input_ids"].shape[1] == max(len(row) for row, _ in rows)
        return row_losses(logits_of(model, batch), batch["targets"], "classification").sum().item()

    assert loss(rows) == pytest.approx(loss(rows[:1]) + loss(rows[1:]), abs=1e-5)


def test_correlations_have_their_textbook_values():
    rows = [{"prediction": score**2, "label": score} for score in (1.0, 2.0, 3.0)]
    assert correlations(rows) == pytest.approx({"pearson": 8 / math.sqrt(2 * 98 / 3), "spearman": 1})


def test_a_runs_scores_are_scikit_learns(train, colours, tmp_path):
    rows = lines(train(colours, tmp_path, "--epochs", 1) / "predictions.jsonl")
    truth, found = ([row[key] for row in rows] for key in ("label", "prediction"))
    right = [row for row in rows if row["prediction"] == row["label"]]
    assert 0 < len(right) < len(rows)
    assert [row["loss"] for row in right] == pytest.approx(
        [-math.log(row["confidence"]) for row in right], abs=1e-3
    )
    assert results(tmp_path)["eval"] == pytest.approx(
        {
            "count": 31,
            "loss": np.mean([row["loss"] for row in rows]),
            "accuracy": accuracy_score(truth, found),
            "f1": f1_score(truth, found, average="macro"),
            "matthews": matthews_corrcoef(truth, found),
        }
    )


@pytest.mark.parametrize("task", ["classification", "multi-label"])
def test_memory_does_not_grow_with_rows_times_classes(train, tmp_path, task, monkeypatch):
    rows = [("red", f"class{number}") for number in range(1000)] * 2
    for split, some in {"train": rows, "dev": rows[:4]}.items():
        write_csv(tmp_path / f"data/{split}.csv", some)
    model = train(tmp_path / "data", tmp_path / "run", "--task", task, "--epochs", 1, "--lr", 0.1) / "final"
    monkeypatch.setattr("common.training.evaluation._CELLS_AT_ONCE", 20_000)

    def peak(call, config):
        tracemalloc.start()
        try:
            call(model, config, CPU)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    def peaks(count):
        many, few = (write_csv(tmp_path / f"{n}.csv", rows[:n]) for n in (20 * count, count))
        wide = PredictConfig(input=few, output=tmp_path / "out.jsonl", probabilities=True)
        return np.array([peak(evaluate, EvalConfig(data=many)) / 20, peak(predict, wide)])

    # A float32 for each class would be 4,000 bytes a row.
    assert (-(peaks(40) - peaks(100)) / 60 < 2000).all()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--metric", "acuracy"], "Did you mean 'accuracy'"),
        (["--model", "./nowhere"], "is not a folder"),
        (["--model", "no/such-model"], "can't load no/such-model"),
        (["--max-length", 3], "no room for text"),
        (["--task", "regression"], "train.csv, line 2: regression needs a number"),
    ],
)
def test_a_bad_flag_is_named_before_anything_is_written(train, colours, tmp_path, flags, message):
    with pytest.raises(InputError, match=message):
        train(colours, tmp_path / "run", *flags)
    assert not (tmp_path / "run").exists()


def test_the_report_shows_the_surest_mistakes_with_users_text_escaped(encoder, tmp_path):
    write_csv(tmp_path / "train.csv", [("red", "<b>"), ("blue", "<i>")] * 16)
    write_csv(tmp_path / "dev.csv", [("red", "<b>"), ("blue <", "<b>")])
    flags = ["--model", encoder, "--data", tmp_path, "--out", tmp_path / "run", "--lr", 0.01, "--epochs", 15]
    train_recipe("bert", flags)
    report = (tmp_path / "run/report.html").read_text()
    assert "<td>3</td><td>&lt;b&gt;</td><td>&lt;i&gt;</td>" in report and "blue &lt;" in report
    assert "<td>2</td><td>&lt;" not in report and "<b>" not in report


@pytest.mark.parametrize("above", [[], ["text", "a blue house"]], ids=["no header", "a header"])
@pytest.mark.parametrize("mark", [", ", ",", "; "])
def test_texts_with_bare_commas_are_never_predicted_in_part(run, above, mark, tmp_path):
    texts = [f"red{mark}the cat is here {'very ' * number}old" for number in range(14)]
    (source := tmp_path / "texts.csv").write_text("\n".join(above + texts))
    options = {"input": source, "output": tmp_path / "out.jsonl", "keep_columns": True}
    with pytest.raises(InputError, match="--delimiter tab"):
        predict(run / "final", PredictConfig(**options), CPU)
    predict(run / "final", PredictConfig(**options, delimiter="tab"), CPU)
    assert [next(iter(row.values())) for row in lines(tmp_path / "out.jsonl")] == above[1:] + texts
