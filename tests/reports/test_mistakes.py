"""Mistakes that one can see: in predictions, in the report, and in the ranking that --exclude-rows takes."""

import csv
import io
import math
import re
from base64 import b64decode

import pytest
import torch
from PIL import Image

from common.cli.options import training_settings
from common.files import row_id, write_rows
from common.reports.mislabelled import rank_mislabelled
from common.reports.page import Listing, Marked, section
from common.runtime.errors import InputError
from common.training import confidence_of, planning
from recipes.tagging.train import build_task
from support import CPU, lines, train_recipe
from toy.encoder import COLOURS, colour_rows, tagged_rows, write_conll, write_csv
from toy.photos import write_photos

pytestmark = pytest.mark.xdist_group("mistakes")

FLIPPED = (4, 31, 77)


def ranked(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file, delimiter="\t"))


def trained_rows(run):
    return {row for step in lines(run / "trace.jsonl") for row in step["rows"]}


def thumbnails(run):
    found = re.findall(r'<td><img title="(.*?)" src=".*?base64,(.*?)"', (run / "report.html").read_text())
    return {title: Image.open(io.BytesIO(b64decode(data))) for title, data in found}


@pytest.fixture(scope="module")
def noisy(encoder, tmp_path_factory):
    """The flags for a table with three wrong labels, its rows, and its ranking."""
    folder, rows = tmp_path_factory.mktemp("noisy"), list(dict.fromkeys(colour_rows(200)))[:120]
    for number in FLIPPED:
        text, label = rows[number]
        rows[number] = text.replace(" ", "\n\t", 1), COLOURS[COLOURS.index(label) - 1]
    flags = ["--model", encoder, "--data", write_csv(folder / "a.csv", rows), "--global-batch", 16]
    runs = [folder / str(fold) for fold in (1, 2)]
    for run in runs:
        train_recipe("bert", [*flags, "--lr", 0.005, "--epochs", 10, "--fold", f"{run.name}/2", "--out", run])
    rank_mislabelled(runs, folder / "mislabelled.tsv")
    return flags, rows, folder / "mislabelled.tsv"


def test_wrong_labels_come_first(noisy):
    _, rows, ranking = noisy
    expected = {(" ".join(rows[number][0].split()), rows[number][1]) for number in FLIPPED}
    assert {(row["text"], row["label"]) for row in ranked(ranking)[:3]} == expected


@pytest.mark.parametrize("holdout", [0.1, 0.5])
def test_the_listed_rows_are_left_out_under_any_hold_out_and_order(noisy, holdout, tmp_path):
    flags, rows, ranking = noisy
    header, *listed = ranking.read_text().splitlines()
    (top := tmp_path / "top.tsv").write_text("\n".join([header, *(x.removeprefix("# ") for x in listed[:3])]))
    data, run = write_csv(tmp_path / "b.csv", rows[::-1]), tmp_path / "run"
    more = ["--holdout", holdout, "--exclude-rows", top, "--epochs", 1, "--trace", "--out", run]
    train_recipe("bert", [*flags, "--data", data, *more])
    held = {row["text"] for row in lines(run / "predictions.jsonl")}
    training = [row for row in rows[::-1] if row[0] not in held]
    wrong = {training.index(rows[number]) for number in FLIPPED if rows[number] in training}
    assert wrong and set(range(len(training))) - trained_rows(run) == wrong
    assert f"--exclude-rows leaves out {len(wrong)} training row" in (run / "data.txt").read_text()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("form", [{"delimiter": "\t", "quoting": csv.QUOTE_ALL}, {"delimiter": ";"}, {}])
def test_the_ranking_may_be_saved_by_a_spreadsheet(tmp_path, encoding, form):
    with (path := tmp_path / "saved.csv").open("w", encoding=encoding, newline="") as file:
        rows = [["# id", "text"], [row_id("a"), "£5, Á"], ["# " + row_id("b"), "hard"]]
        csv.writer(file, **form).writerows(rows)
    assert planning._listed_rows(path) == ([], [row_id("a")])


def test_a_fold_may_hold_out_all_the_listed_rows(noisy, tmp_path):
    (one := tmp_path / "one.tsv").write_text(ranked(noisy[2])[0]["# id"].removeprefix("# "))
    for fold in "12":
        more = ["--fold", f"{fold}/2", "--epochs", 1, "--exclude-rows", one, "--out", tmp_path / fold]
        train_recipe("bert", [*noisy[0], *more])
    counts = [(tmp_path / fold / "data.txt").read_text().partition("rows leaves out ")[2][0] for fold in "12"]
    assert sorted(counts) == ["0", "1"]


def test_ids_of_other_data_are_refused(noisy, tmp_path):
    (other := tmp_path / "other.tsv").write_text(row_id("other"))
    with pytest.raises(InputError, match="no training row has one of the ids"):
        train_recipe("bert", [*noisy[0], "--exclude-rows", other, "--out", tmp_path / "run"])


def test_seeds_count_by_their_median_and_only_sure_mistakes_are_excluded(tmp_path):
    def row(text, chance):
        """`chance` is that of the label, of two classes."""
        guess = {"prediction": "a" if chance > 0.5 else "b", "confidence": max(chance, 1 - chance)}
        return {"id": row_id(text), "text": text, "label": "a", "loss": -math.log(chance), **guess}

    chances = {"right": (0.9,) * 3, "once": (0.9, 0.01, 0.8), "hard": (0.4,) * 3, "=1+1": (0.01, 0.1, 0.02)}
    runs = [tmp_path / str(seed) for seed in range(3)]
    for seed, run in enumerate(runs):
        run.mkdir()
        write_rows(run / "predictions.jsonl", [row(text, each[seed]) for text, each in chances.items()])
    listing = rank_mislabelled(runs, out := tmp_path / "out.tsv")
    assert [(row["# id"], row["text"], row["confidence"]) for row in ranked(out)] == [
        (row_id("=1+1"), "'=1+1", "0.98"),
        (f"# {row_id('hard')}", "hard", "0.6"),
    ]
    assert "2 mistakes in 4 rows" in listing.title and "the 1 surest" in listing.title
    write_rows(runs[0] / "predictions.jsonl", [{"prediction": "a translation"}])
    assert rank_mislabelled(runs[:1], out) is None and not out.exists()


def test_a_misfiled_image_is_shown_whole_ranked_and_left_out(tmp_path):
    data = write_photos(tmp_path / "data", 8)
    Image.new("RGB", (90, 30), (220, 30, 30)).save(data / "blue/a.png")
    flags = ["--preset", "laptop", "--phases", "--model", "small-resnet", "--widths", 8, 8, "--data", data]
    flags += ["--image-size", 16, "--lr", 0.02, "--eval-every", 100]
    runs = [tmp_path / str(fold) for fold in (1, 2)]
    for run in runs:
        train_recipe("imagenet", [*flags, "--max-steps", 25, "--fold", f"{run.name}/2", "--out", run])
    shown = (thumbnails(runs[0]) | thumbnails(runs[1]))["blue/a.png"]
    assert shown.size == (112, 37) and shown.getpixel((50, 20)) == (220, 30, 30)
    rank_mislabelled(runs, out := tmp_path / "out.tsv")
    first = ranked(out)[0]
    assert (first["file"], first["label"], first["prediction"]) == ("blue/a.png", "blue", "red")
    out.write_text(first["# id"].removeprefix("# "))
    write_photos(tmp_path / "split/val", 1)
    data.rename(tmp_path / "split/train")
    more = ["--data", tmp_path / "split", "--exclude-rows", out, "--epochs", 1, "--trace"]
    train_recipe("imagenet", [*flags, *more, "--out", tmp_path / "run"])
    assert trained_rows(tmp_path / "run") == set(range(1, 25))


def test_mnist_shows_its_surest_mistakes(tmp_path):
    train_recipe("mnist", ["--max-steps", 10, "--out", tmp_path])
    rows = lines(tmp_path / "predictions.jsonl")
    right = [row for row in rows if row["label"] == row["prediction"]]
    assert [row["confidence"] for row in right] == pytest.approx(
        [math.exp(-r["loss"]) for r in right], abs=1e-4
    )
    shown = [rows[int(title.removeprefix("row "))] for title in thumbnails(tmp_path)]
    wrong = sorted((row["confidence"] for row in rows if row not in right), reverse=True)
    assert [row["confidence"] for row in shown] == wrong[:12]


def test_a_taggers_wrong_span_is_marked_and_a_sentences_id_names_all_its_windows(encoder, tmp_path):
    long = [("the", "O"), ("blue", "B-COLD")] * 20
    write_conll(tmp_path / "train.conll", [*tagged_rows(30), long, *tagged_rows(30, 1)])
    write_conll(tmp_path / "dev.conll", [[("<", "O"), ("very", "B-COLD"), ("red", "I-COLD")], long])
    flags = ["--model", encoder, "--data", tmp_path, "--max-length", 12, "--lr", 0.01, "--global-batch", 16]
    train_recipe("tagging", [*flags, "--epochs", 6, "--out", run := tmp_path / "run"])
    report, (wrong, right) = (run / "report.html").read_text(), lines(run / "predictions.jsonl")
    assert all(f"<mark>very red <small>{kind}</small></mark>" in report for kind in ("COLD", "WARM"))
    assert wrong["loss"] > 1 and wrong["loss"] > right["loss"] >= -math.log(right["confidence"]) - 1e-3
    rank_mislabelled([run], out := tmp_path / "out.tsv")
    assert ranked(out)[0]["label"].endswith("very/B-COLD red/I-COLD")
    _, task = build_task(training_settings("recipes.tagging", list(map(str, flags))), CPU)
    its = [row for row in range(len(task.dataset)) if task.row_id(row) == right["id"]]
    assert len(its) > 3 and sum((task.dataset[row][1] >= 0).sum() for row in its) == len(long)


def test_confidence_is_torchs():
    logits = torch.tensor([1.5, -0.4, 3.0])
    assert confidence_of(logits.numpy()) == pytest.approx(logits.softmax(0).max().item(), abs=1e-4)
    assert confidence_of(logits.numpy(), True) == pytest.approx(1 - logits[1].sigmoid().item(), abs=1e-4)


def test_marked_text_stays_text():
    cell = Marked(["<i>", "{0}", "&"], {(0, 2): "<u>"})
    html = section(Listing("t", ["a", '"><b>', "c"], [[1, cell, "--lr <s>"]]))
    assert "<mark>&lt;i&gt; {0} <small>&lt;u&gt;</small></mark> &amp;" in html
    assert not re.search("<[iubs]>", html) and str(cell) == "[<i> {0}](<u>) &"
