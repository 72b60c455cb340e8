"""A pretrained model is scored as it is: by `eval RECIPE --model NAME`, and before a fine-tuning's step 1."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
import transformers
from seqeval.metrics import f1_score

from common.cli.options import training_settings
from common.runtime.errors import InputError
from common.training import train
from support import CPU, EXACT, lines, on_ranks, results, run_command, weights_hash
from toy import train as toy
from toy.commands import command
from toy.encoder import COLOURS, colour_rows, tagged_rows, write_colours, write_conll, write_csv
from toy.multilingual import write_translator
from toy.sentences import write_parallel

TAGS = ["I-HOT", "O", "B-COLD", "B-HOT"]


def with_head(encoder, folder, kind, classes, **options):
    torch.manual_seed(1)
    auto = getattr(transformers, f"AutoModelFor{kind}Classification")
    model = auto.from_pretrained(encoder, id2label=dict(enumerate(classes)), **options)
    # Untrained, it would give every text the same class.
    inputs = transformers.AutoTokenizer.from_pretrained(encoder)(COLOURS, return_tensors="pt")
    model.classifier.bias.data -= model(**inputs).logits.flatten(0, -2).mean(0)
    model.save_pretrained(shutil.copytree(encoder, folder))
    return folder


@pytest.fixture(scope="module")
def classifier(encoder, tmp_path_factory):
    return with_head(encoder, tmp_path_factory.mktemp("a") / "model", "Sequence", ["red", "BLUE", "green"])


@pytest.fixture(scope="module")
def tagger(encoder, tmp_path_factory):
    return with_head(encoder, tmp_path_factory.mktemp("a") / "model", "Token", TAGS)


def scored(recipe, model, data, out, *flags):
    command("eval", recipe, "--model", model, "--data", data, "--out", out, *flags)
    return results(out)["eval"], [row["prediction"] for row in lines(out / "predictions.jsonl")]


def by_transformers(model, texts, **options):
    return transformers.pipeline("text-classification", str(model), device="cpu", **options)(list(texts))


def tags_by_transformers(source, sentences):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    model = transformers.AutoModelForTokenClassification.from_pretrained(source)
    for words in sentences:
        inputs = tokenizer(words, is_split_into_words=True, return_tensors="pt")
        best = model(**inputs).logits[0].argmax(1).tolist()
        yield [model.config.id2label[best[inputs.word_ids().index(n)]] for n in range(len(words))]


def test_a_classifier_predicts_as_transformers_does(classifier, tmp_path):
    texts, labels = zip(*(rows := colour_rows(40)), strict=True)
    data = write_csv(tmp_path / "any.csv", rows)
    scores, found = scored("bert", classifier, data, tmp_path / "out", "--rename-classes", "BLUE=blue")
    expected = [row["label"].lower() for row in by_transformers(classifier, texts)]
    assert found == expected and len(set(found)) > 1
    assert scores["accuracy"] == pytest.approx(sum(map(str.__eq__, expected, labels)) / 40)


def test_columns_of_labels_are_matched_by_name(encoder, tmp_path):
    several = {"problem_type": "multi_label_classification"}
    model = with_head(encoder, tmp_path / "model", "Sequence", ["red", "blue", "green"], **several)
    rows = [(text, int(label == "blue"), int(label == "red")) for text, label in colour_rows(20)]
    data = write_csv(tmp_path / "any.csv", rows, ("text", "blue", "red"))
    _, found = scored("bert", model, data, tmp_path / "out", "--label-column", "blue,red")
    theirs = by_transformers(model, (row[0] for row in rows), top_k=None)
    expected = [{each["label"] for each in row if each["score"] > 0.5} - {"green"} for row in theirs]
    assert list(map(set, found)) == expected and any(expected)


def test_a_regression_gives_the_models_own_scores(encoder, tmp_path):
    model = with_head(encoder, tmp_path / "model", "Sequence", ["LABEL_0"])
    rows = [(text, n / 4) for n, (text, _) in enumerate(colour_rows(9))]
    _, found = scored("bert", model, write_csv(tmp_path / "any.csv", rows), tmp_path / "out")
    theirs = by_transformers(model, (text for text, _ in rows), function_to_apply="none")
    assert found == pytest.approx([row["score"] for row in theirs], abs=1e-4)


def test_a_tagger_scores_as_transformers_and_seqeval_do(tagger, tmp_path):
    sentences = [[word for word, _ in row] for row in tagged_rows(30)]
    theirs = [[tag.replace("HOT", "WARM") for tag in row] for row in tags_by_transformers(tagger, sentences)]
    truth = theirs[:15] + [[tag for _, tag in row] for row in tagged_rows(30)[15:]]
    data = write_conll(tmp_path / "any.conll", map(zip, sentences, truth))
    scores, found = scored("tagging", tagger, data, tmp_path / "out", "--rename-classes", "HOT=WARM")
    assert found == theirs and 0.1 < scores["f1"] == pytest.approx(f1_score(truth, theirs))


@pytest.mark.parametrize(
    ("recipe", "model", "flags", "said"),
    [
        ("bert", "classifier", "", "line 2: the model has no class 'blue'.*red, BLUE, green.*BLUE=NAME"),
        ("bert", "classifier", "--rename-classes BLUE", "takes the model's name, = and the data's"),
        ("bert", "classifier", "--rename-classes blue=BLUE", "has no class 'blue'"),
        ("bert", "classifier", "--rename-classes BLUE=red", "two classes .* 'red'"),
        ("bert", "encoder", "", "no weights for classifier, so it must be trained first"),
        ("bert", "tagger", "", "as the tagging recipe is"),
        ("tagging", "classifier", "", "as the bert recipe is"),
        ("tagging", "encoder", "", "must be trained first"),
        ("tagging", "tagger", "", "the model has no 'WARM'.*--rename-classes HOT=NAME"),
    ],
)
def test_what_cannot_be_matched_is_refused(recipe, model, flags, said, request, tmp_path):
    data = write_colours(tmp_path) if recipe == "bert" else write_conll(tmp_path / "a.conll", tagged_rows(9))
    with pytest.raises(InputError, match=said):
        command("eval", recipe, "--model", request.getfixturevalue(model), "--data", data, *flags.split())


def test_a_translator_scores_as_it_does_before_step_1_and_is_not_asked_for_what_it_lacks(tmp_path):
    model, data = write_translator("t5", tmp_path / "model"), write_parallel(tmp_path / "data", val=3)
    config = json.loads((model / "config.json").read_text())
    tasks = {"task_specific_params": {"translation_en_to_de": {"prefix": "red "}}}
    (model / "config.json").write_text(json.dumps(config | tasks))
    flags = ["--src", "en", "--beams", 1, "--tgt", "de"]
    scores, _ = scored("translation", model, data, tmp_path / "out", *flags)
    run = tmp_path / "run"
    command("train", "translation", "--model", model, "--data", data, *flags, "--stop-at", 1, "--out", run)
    baseline = lines(run / "metrics.jsonl")[0]["baseline"]
    assert baseline == {name: scores[name] for name in ("count", "bleu", "chrf", "loss")}
    with pytest.raises(InputError, match="how to ask it for en to ru"):
        scored("translation", model, data, tmp_path / "out", *flags, "--tgt", "ru")
    with pytest.raises(InputError, match="--prefix would do nothing"):
        command("eval", run, "--data", data, "--prefix", "cat")


def test_only_a_head_that_is_kept_whole_is_validated(classifier, tmp_path):
    data = write_colours(tmp_path / "data")
    flags = ["train", "bert", "--model", classifier, "--data", data, "--max-steps", 2, "--out"]
    command(*flags, tmp_path / "new class")
    assert "baseline" not in lines(tmp_path / "new class/metrics.jsonl")[0]
    for file in data.iterdir():
        file.write_text(file.read_text().replace(",blue", ",BLUE"))
    command(*flags, tmp_path / "kept")
    scores, _ = scored("bert", classifier, data, tmp_path / "out")
    assert lines(tmp_path / "kept/metrics.jsonl")[0]["baseline"] == pytest.approx(scores)


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    run_command("toy", ["--blocks", 2, "--max-steps", 2, "--out", out := tmp_path_factory.mktemp("parent")])
    return out


def _with_and_without(flags, folder, world):
    for name, baseline in {"with": None, "without": False}.items():
        settings = training_settings("toy", list(map(str, [*flags, "--out", folder / name])))
        model, task = toy.make_task(settings, world)
        train(model, replace(task, baseline=baseline), settings, world)


@pytest.mark.parametrize(
    "more", [["--ema", 0.9], pytest.param(["--shard", "--no-noise"], marks=pytest.mark.slow)]
)
def test_it_changes_no_bit_and_a_resume_keeps_it(parent, more, tmp_path):
    flags = [*EXACT, "--blocks", 2, "--max-steps", 6, *more]
    if "--shard" in flags:
        run_command("toy", ["--blocks", 2, "--no-noise", "--out", parent := tmp_path / "parent"])
        on_ranks(2, _with_and_without, [*flags, "--init-from", parent], tmp_path)
    else:
        _with_and_without([*flags, "--init-from", parent], tmp_path, CPU)
    for stop in (["--stop-at", 1], []):
        run_command("toy", [*flags, "--init-from", parent, *stop, "--out", tmp_path / "resumed"])
    runs = [tmp_path / name for name in ("with", "resumed", "without")]
    assert len({(weights_hash(run), weights_hash(run, "best")) for run in runs}) == 1
    found = [[entry.get("baseline") for entry in lines(run / "metrics.jsonl")] for run in runs]
    assert found[0] == found[1] == [results(parent)["eval"], *[None] * 5] and not any(found[2])


@pytest.mark.parametrize(("before", "verdict"), [(0.9, "has not improved"), (0.1, "has improved")])
def test_it_chooses_nothing_and_the_report_says_whether_training_helped(parent, before, verdict, tmp_path):
    flags = ["--blocks", 2, "--init-from", parent, "--eval-every", 1, "--patience", 1, "--out", tmp_path]
    run_command("toy", [*flags, "--scripted-scores", before, 0.3, 0.5, 0.4])
    assert (results(tmp_path)["step"], results(tmp_path)["best"]["step"]) == (3, 2)
    said = f"{verdict} the validation accuracy: it was {before} before step 1, and is 0.5 for best/"
    assert said in (tmp_path / "report.html").read_text()
