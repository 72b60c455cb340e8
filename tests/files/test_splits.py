import numpy as np
import pytest

from common.files import Reading, Splitting, account, find_splits, hold_out, split_in
from common.runtime.errors import InputError


def found(folder, names, whole="", **flags):
    for name in names.split():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()
    return find_splits(folder, Reading(**flags), whole=whole)


def named(splits):
    sets = [*splits.train.values(), None, *splits.val.values(), None, *splits.test.values()]
    return " ".join("+".join(path.name for path in shards) if shards else "|" for shards in sets)


@pytest.mark.parametrize(
    ("split", "names"),
    [
        ("train", "train.csv trainLabels.csv wnut17train.conll SemEval_train.tsv TRAINING-0001.tar"),
        ("val", "dev_matched.tsv validation.jsonl newsdev2016.de eng.testa metadata_eval.csv"),
        ("test", "newstest2014.en generaltest2022.en-de.src.en tst2013.vi devtest.txt eng.testb"),
        (None, "train_test.csv testament.txt validated.tsv latest.csv SemEval.csv device.csv"),
    ],
)
def test_a_word_of_the_name_says_the_split(split, names):
    assert {split_in(name) for name in names.split()} == {split}


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (
            "train.csv dev_a.tsv dev_b.tsv test.jsonl.gz notes.csv",
            "train.csv | dev_a.tsv dev_b.tsv | test.jsonl.gz",
        ),
        (
            "data/train-0-of-2.parquet data/train-1-of-2.parquet",
            "train-0-of-2.parquet+train-1-of-2.parquet | |",
        ),
        (
            "train_000.csv train_001.csv test2016.csv test2017.csv",
            "train_000.csv+train_001.csv | | test2016.csv test2017.csv",
        ),
        ("train/a.csv train/b.csv val/a.csv", "a.csv+b.csv | a.csv |"),
        ("reviews.csv README.md .hidden.csv ~$reviews.xlsx", "reviews.csv | |"),
        ("train.csv train.csv.zip test.csv.zip", "train.csv | | test.csv.zip"),
        ("train.csv train.xlsx", "train.csv | |"),
        ("train.csv val/val.csv test/a.csv old/test.csv", "train.csv | val.csv | a.csv"),
        ("train/train.csv sample_test.csv", "train.csv | | sample_test.csv"),
        ("train.xlsx test.csv", "train.xlsx | | test.csv"),
        ("sample_submission.csv test.csv", "| | test.csv"),
    ],
)
def test_files_are_sorted_into_sets(tmp_path, names, expected):
    assert named(found(tmp_path, names)) == expected


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("train.csv train.jsonl", "both train.csv and train.jsonl.*--exclude"),
        ("train.csv train.csv.gz", "both train.csv and train.csv.gz"),
        ("train.csv train-0-of-1.csv", "both train-0-of-1.csv and train.csv"),
        ("cola/train.csv sst2/train.csv", "both cola/train.csv and sst2/train.csv"),
        ("train.csv train_extra.csv", "several train sets.*--exclude"),
        ("train-0-of-3.csv train-1-of-3.csv", "has 2 of the 3 files"),
        ("a.csv b.csv", "no train file among a.csv, b.csv"),
        ("a.doc", "no train file that can be read. It holds a.doc"),
    ],
)
def test_doubt_is_refused(tmp_path, names, message):
    with pytest.raises(InputError, match=message):
        found(tmp_path, names).only("train")


def test_patterns_choose_files_and_the_account_counts_the_others(tmp_path):
    account.take()
    assert named(found(tmp_path, "train.csv train.jsonl notes.csv", exclude=("*.JSONL",))) == "train.csv | |"
    assert [line.split(": ", 1)[1] for line in account.take()] == [
        "left out 1 file: by --include or --exclude (first: train.jsonl)",
        "left out 1 file: not named for one split (first: notes.csv)",
    ]
    assert named(found(tmp_path, "", include=("notes.csv",))) == "notes.csv | |"
    with pytest.raises(InputError, match=r"--exclude '\*\.josn' matches no file"):
        found(tmp_path, "", exclude=("*.josn",))


def test_files_that_look_like_sets_and_are_not_read_are_in_the_account(tmp_path):
    account.take()
    found(tmp_path, "data/train.csv data/unsupervised.csv val.xls")
    notes = " ".join(account.take())
    assert "data/unsupervised.csv" in notes and "val.xls" in notes


def test_only_a_pattern_that_chooses_shards_excuses_missing_ones(tmp_path):
    with pytest.raises(InputError, match="1 of the 2"):
        found(tmp_path, "train-0-of-2.csv notes.csv", exclude=("notes.csv",))
    assert named(found(tmp_path, "train-1-of-2.csv", exclude=("*-1-*",))) == "train-0-of-2.csv | |"


def test_a_list_of_all_rows_is_trained_on_only_without_a_training_file(tmp_path):
    assert named(found(tmp_path, "metadata.csv test.csv", "metadata")) == "metadata.csv | | test.csv"
    assert named(found(tmp_path, "train.csv", "metadata")) == "train.csv | | test.csv"


def test_rows_are_held_out_on_request_or_where_nothing_else_is_scored(tmp_path):
    assert found(tmp_path, "train.csv").holds_out(Splitting())
    assert not found(tmp_path, "test.csv").holds_out(Splitting())
    assert found(tmp_path, "").holds_out(Splitting(holdout=0.2))
    with pytest.raises(InputError, match=r"--holdout .* has dev\.csv"):
        found(tmp_path, "dev.csv").holds_out(Splitting(holdout=0.2))


def test_a_hold_out_is_stratified_keeps_copies_together_and_spares_a_lone_row():
    ids = np.r_[np.arange(201), np.arange(50)].astype(np.uint64)
    classes = np.r_[np.arange(200) // 150, 2, np.zeros(50, int)]
    held, other = (hold_out(ids, Splitting(split_seed=seed), classes) for seed in (0, 1))
    assert np.bincount(classes[:201][held[:201]], minlength=3).tolist() == [15, 5, 0]
    assert (held[201:] == held[:50]).all() and (held != other).any()
    assert hold_out(ids[:200], Splitting(), most=7).sum() == 7
    assert hold_out(ids[:200], Splitting(holdout=0.5), most=7).sum() == 100
    with pytest.raises(InputError, match="too few"):
        hold_out(ids[:1], Splitting())


@pytest.mark.parametrize("count", [2, 3, 7])
def test_folds_hold_each_row_out_once_by_class_and_with_its_copies(count):
    ids = np.r_[np.arange(201), np.arange(50)].astype(np.uint64)
    classes = np.r_[np.arange(200) // 150, 2, np.zeros(50, int)]
    folds = np.array([hold_out(ids, Splitting(fold=f"{n + 1}/{count}"), classes) for n in range(count)])
    assert (folds.sum(0) == 1).all() and (folds[:, 201:] == folds[:, :50]).all()
    by_class = [np.bincount(classes[:201][held[:201]], minlength=3) for held in folds]
    assert np.ptp(by_class, axis=0).max() == 1
    assert (folds[0] != hold_out(ids, Splitting(fold=f"1/{count}", split_seed=1), classes)).any()


def test_folds_that_cannot_be_made_are_refused(tmp_path):
    for fold, message in [
        ("4/3", "such as 2/5"),
        ("1/1", "such as 2/5"),
        ("1/4", "3 different rows are too"),
    ]:
        with pytest.raises(InputError, match=message):
            hold_out(np.arange(9, dtype=np.uint64) // 3, Splitting(fold=fold))
    splits = found(tmp_path, "train.csv dev.csv")
    for holdout, message in [(None, "--fold is for data without a validation set"), (0.1, "not both")]:
        with pytest.raises(InputError, match=message):
            splits.holds_out(Splitting(fold="1/2", holdout=holdout))
