import gzip
import json
import re
import tracemalloc
from dataclasses import replace

import numpy as np
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from common.data import Plan
from common.formats import parallel
from common.runtime.errors import InputError
from common.text import vocabulary
from recipes.translation import data
from recipes.translation.config import PackConfig, laptop
from support import SHARED, needs_shared
from toy.parallel import corpus_of, found
from toy.sentences import sentences, write_lines, write_parallel
from toy.tables import write_table

PAIRS = [('a "cat"', "eine Katze."), ("NA", "null"), ("two, dogs", "zwei Hünde")]


def write_pair(folder, name, pairs=PAIRS):
    for side, language in enumerate(("en", "de")):
        write_lines(folder / name.format(language), [pair[side] for pair in pairs])


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    vocabulary.learn_vocabulary(
        sentences("en", 99, 0) + sentences("de", 99, 0), 400, folder := tmp_path_factory.mktemp("v")
    )
    return AutoTokenizer.from_pretrained(folder)


def test_sets_are_found_by_their_usual_names(tmp_path):
    for name in (
        "train.{}",
        "train2.de-en.{}",
        "valid.{}.txt",
        "dev.{}",
        "test_2016.{}",
        "newstest2014.{}",
        "all.{}",
    ):
        write_pair(tmp_path, name)
    for stray in ("train.fr", "train.en-fr.en", "train.en-fr.fr", "._train.en", "train.log", "test_fr.fr"):
        write_lines(tmp_path / stray, ["stray"])
    (tmp_path / "train.de.gz").write_bytes(gzip.compress((tmp_path / "train.de").read_bytes()))
    with pytest.raises(InputError, match=r"both train\.de and train\.de\.gz.*--exclude"):
        found(tmp_path)
    (tmp_path / "train.de").unlink()
    assert found(tmp_path) == dict.fromkeys(
        ["train", "train2.de-en", "dev", "valid", "newstest2014", "test_2016"], PAIRS
    )
    assert found(tmp_path, "de", "en")["train"] == [pair[::-1] for pair in PAIRS]


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("train.en-de.tsv", ["\t".join(pair) for pair in PAIRS]),
        ("train.tsv", ["A title\t\t", "id\tDE\ten ", "", *(f"1\t{de}\t{en}" for en, de in PAIRS)]),
        *(
            ("train.tsv", [header, *(f"{de}\t{en}" for en, de in PAIRS)])
            for header in (
                "deu\teng",
                "de_DE\ten-US",
                "Deutsch\tEnglish",
                "de_text\ten_text",
                "German (Germany)\tEnglish (US)",
                "Target (German)\tSource: en-GB",
            )
        ),
        *(
            (f"train{pair}.tsv", [f"{de}\t{en}" for en, de in PAIRS])
            for pair in (".deu-eng", ".deen", "_German_to_English", ".de2en")
        ),
        ("train.en-de.tsv", ["target_text\tSource text", *(f"{de}\t{en}" for en, de in PAIRS)]),
        ("train.jsonl", [json.dumps({"deu_Latn": de, "eng_Latn": en}) for en, de in PAIRS]),
        ("train.jsonl", [json.dumps({"de": de, "en": en}) for en, de in PAIRS]),
        ("train.jsonl", [json.dumps({"id": 1, "translation": {"de": de, "en": en}}) for en, de in PAIRS]),
        ("train.de-en.jsonl", [json.dumps({"source": de, "target": en}) for en, de in PAIRS]),
    ],
)
def test_tables_give_the_same_pairs_in_both_directions(tmp_path, name, lines):
    path = write_lines(tmp_path / name, lines)
    assert list(found(tmp_path).values()) == list(found(path).values()) == [PAIRS]
    assert list(found(tmp_path, "de", "en").values()) == [[pair[::-1] for pair in PAIRS]]


def test_a_table_is_never_taken_for_another_pair_of_languages(tmp_path):
    write_pair(tmp_path, "de-en.train.{}")
    for language in ("de", "fr"):
        write_lines(tmp_path / f"val_en_{language}.tsv", [f"dog\tin {language}."])
    assert found(tmp_path) == {"de-en.train": PAIRS, "val_en_de": [("dog", "in de.")]}
    with pytest.raises(InputError, match="does not say that it holds en and de"):
        found(write_lines(tmp_path / "pairs.tsv", ["dog\tHund."]), "en,de", "en,de")
    with pytest.raises(InputError, match=r"--val-files: there is no file x\.en"):
        found(tmp_path, val_files=("x.en", "x.de"))


def test_files_that_are_passed_over_are_counted(tmp_path, caplog):
    caplog.set_level("INFO")
    others = ["train.fr.tsv", "train.fra-eng.tsv", "train_fr_es.tsv", "train.en-liv.tsv", "val.fr"]
    for name in [*others, "train_en_web.tsv", "devtest.tsv"]:
        write_lines(tmp_path / name, ["dog\tHund."])
    assert list(found(tmp_path)) == ["train_en_web", "devtest"]
    assert "left out 5 files: for another direction or reference (first: train.en-liv.tsv)" in caplog.text


def test_directions_without_pairs_are_left_out_unless_a_language_has_none(tmp_path, caplog):
    for language in ("de", "fr"):
        write_lines(tmp_path / f"train.en-{language}.tsv", ["dog\tHund.", "cat\tKatze."])
    directions = corpus_of(tmp_path, "en,de,fr", "en,de,fr").directions
    assert directions == [("en", "de"), ("en", "fr"), ("de", "en"), ("fr", "en")]
    assert "de to fr has no training pairs" in caplog.text
    with pytest.raises(InputError, match=r"has no train\.en and train\.cs"):
        found(tmp_path, "en", "de,cs")


def test_flags_decide_what_a_table_leaves_open(tmp_path):
    rows = [f"{de}\t{en}" for en, de in PAIRS]
    for header in ("Vorlage\tErgebnis", "The German text as written\tThe English text that we got"):
        table = write_lines(tmp_path / "pairs.tsv", [header, *rows])
        with pytest.raises(InputError, match="--header yes"):
            found(table)
        with pytest.raises(InputError, match="Give --source-column"):
            found(table, header="yes")
        columns = {"source_column": "2", "target_column": header.split("\t")[0]}
        assert found(table, header="yes", **columns) == {"train": PAIRS}
    glossary = write_lines(tmp_path / "words.tsv", ["dog\tHund", "a\tstray\ttab", "cat\tKatze", "I\tich"])
    with pytest.raises(InputError, match=r"line 2: .*--skip-bad-rows"):
        found(glossary, header="no")
    kept = found(glossary, header="no", skip_bad_rows=True)
    assert kept == {"train": [("dog", "Hund"), ("cat", "Katze"), ("I", "ich")]}


def test_patterns_choose_among_the_files(tmp_path):
    for name in ("train.news.{}", "train.web.{}", "test.{}"):
        write_pair(tmp_path, name)
    assert list(found(tmp_path, exclude=("*.web.*",))) == ["train.news", "test"]
    assert list(found(tmp_path, include=("*.web.*",))) == ["train.web"]


def test_a_scored_sets_shards_are_one_set_and_a_subfolder_may_name_the_split(tmp_path):
    for number, pair in enumerate(PAIRS):
        for split in ("train", "test"):
            write_table(tmp_path / f"a/{split}-0000{number}-of-00003.parquet", ("en", "de"), [pair])
            write_table(tmp_path / f"b/{split}/news.tsv", ("en", "de"), PAIRS)
    *shards, test = found(tmp_path / "a").values()
    assert [pair for (pair,) in shards] == test == PAIRS
    assert found(tmp_path / "b") == {"train.news": PAIRS, "test.news": PAIRS}


def test_a_workbooks_other_sheets_are_asked_about(tmp_path):
    book = openpyxl.load_workbook(path := write_table(tmp_path / "train.xlsx", ("en", "de"), PAIRS[:1]))
    sheet = book.create_sheet("More")
    for row in (("de", "en"), ("Hund", "dog")):
        sheet.append(row)
    book.save(path)
    with pytest.raises(InputError, match="Choose one with --sheet"):
        found(path)
    assert found(path, sheet="More") == {"train": [("dog", "Hund")]}


def test_one_damaged_byte_is_named_with_its_line(tmp_path):
    write_pair(tmp_path, "train.{}")
    (path := tmp_path / "train.de").write_bytes(path.read_bytes().replace(b"null", b"n\xc3ll"))
    with pytest.raises(InputError, match=r"train\.de, line 2: byte 0xc3 is not valid UTF-8"):
        found(tmp_path)


def test_held_out_pairs_are_never_trained_on_as_a_copy_or_the_other_way_round(tmp_path, caplog):
    caplog.set_level("INFO")
    pairs = [(f"dog {number}", f"Hund {number}") for number in range(50)]
    write_pair(tmp_path, "train.{}", pairs), write_pair(tmp_path, "train2.{}", pairs[::-1])
    sets = found(tmp_path, "en,de", "en,de", split_rule="even")
    held = sets["holdout.en-de"]
    assert len(held) == 5 and sets["holdout.de-en"] == [pair[::-1] for pair in held]
    assert sets["train.en-de"] == sets["train2.en-de"][::-1] == [pair for pair in pairs if pair not in held]
    assert sets["train.de-en"] == [pair[::-1] for pair in sets["train.en-de"]]
    assert "held out 10 of the 100 training pairs of en to de" in caplog.text
    assert found(tmp_path, split_rule="even", split_seed=1)["holdout"] != held

    write_pair(tmp_path, "test.{}")
    assert "holdout" not in found(tmp_path, split_rule="even")
    assert len(found(tmp_path, holdout=0.2)["holdout"]) == 10
    write_pair(tmp_path, "val.{}")
    with pytest.raises(InputError, match="--holdout is for data without a validation set"):
        found(tmp_path, holdout=0.2)


def test_reading_and_holding_out_take_no_more_memory_at_ten_times_the_size(tmp_path, monkeypatch):
    monkeypatch.setattr(parallel, "_CANDIDATES", 500)
    peaks = []
    for count in (10, 1000, 10_000):  # The first run imports what is needed.
        pairs = [(f"{'dog ' * 50}{number}", f"{'Hund ' * 50}{number}") for number in range(count)]
        write_pair(tmp_path / str(count), "train.{}", pairs)
        tracemalloc.start()
        corpus = corpus_of(tmp_path / str(count))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert corpus.val[0].count == 50 and peaks[2] < peaks[1] + 100_000


def test_flags_name_other_files(tmp_path):
    write_pair(tmp_path, "corpus.{}")
    write_lines(tmp_path / "held.tsv", ["en\tde", "a\tb"])
    files = {"train_files": ("corpus.de", "corpus.en"), "val_files": ("held.tsv", "corpus.en", "corpus.de")}
    assert found(tmp_path, **files) == {"train": PAIRS, "val": [("a", "b")], "val2": PAIRS}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"train.en": "abc", "train.de": "abcde"}, r"train.en has 3 lines, but .*train.de has 5"),
        ({"train.en": "abc", "train.de": "ab"}, r"train.en has 3 lines, but .*train.de has 2 lines$"),
        ({"train.en": ["a", "", " "], "train.de": "a"}, "has 3 lines, .* has 1 lines. The extra .* blank"),
        ({"train.en": "a", "train.de": "a", "train.tsv": ["a.\tb."]}, "train.en and train.tsv are the same"),
        ({"train.en": "a", "train.de": "a", "val.en": "a"}, "val.en has no file of the other language"),
        ({"train.en": "a", "train.fr": "a"}, "has no train.en and train.de"),
        ({"train.tsv": ["a.\tb.", "a\tb\tc", "a\tb"]}, "line 2: the wrong width .3 cells, not 2"),
        ({"train.tsv": ["en\tfr", "a\tb"]}, "is the target. Give --target-column"),
        ({"train.tsv": ["French\tspa", "a\tb"]}, "line 1: can't tell whether .* is a header"),
        ({"train.tsv": ['"de"\t"en"', '"a \\"b\\" c"\t"d"']}, "--quotes|--header"),
        ({"train.jsonl": ['{"en": "a", "de": ["b"]}']}, "line 1: the target is not a string"),
        ({"train.jsonl": ['{"translation": {"en": "a"}}']}, "line 1: no texts under 'en' and 'de'"),
        ({"train.jsonl": ["", '{"en": ']}, "line 2: not valid JSON"),
    ],
)
def test_faults_are_named(tmp_path, files, message):
    for name, lines in files.items():
        write_lines(tmp_path / name, lines)
    with pytest.raises(InputError, match=message):
        found(tmp_path)


def test_shards_give_the_same_pairs_in_both_directions(tmp_path):
    folder = write_parallel(tmp_path / "text", train=9)
    data.pack(PackConfig(data=folder, out=tmp_path / "shards", src="en", tgt="de,ru"))
    assert found(tmp_path / "shards", None, None) == found(folder, "en", "de,ru")
    assert found(tmp_path / "shards", "ru", "en") == found(folder, "ru", "en")


@given(st.text(st.characters(exclude_categories=["Cs"])) | st.sampled_from(["a </s> <pad>", "猫 🐈 ต้น , ."]))
def test_any_text_survives_the_round_trip(tokenizer, text):
    ids = tokenizer(text).input_ids
    assert ids.count(tokenizer.eos_token_id) == 1 and tokenizer.decode(ids, skip_special_tokens=True) == text


def test_the_vocabulary_is_reproducible(tokenizer, tmp_path):
    vocabulary.learn_vocabulary(sentences("en", 99, 0) + sentences("de", 99, 0), 400, tmp_path)
    assert vocabulary.digest_vocabulary(
        AutoTokenizer.from_pretrained(tmp_path)
    ) == vocabulary.digest_vocabulary(tokenizer)


def tokenised(folder, tokenizer, tgt="de", **settings):
    config = replace(laptop(), data=folder, src="en", tgt=tgt, split_rule="none", **settings)
    corpus = data.load_corpus(config)
    card = data.Card(corpus.directions, ["cat: "] * len(corpus.directions), config.max_length)
    return data.TokenPairs(corpus, tokenizer, card, config)


def test_each_rule_drops_both_sides_and_is_counted(tokenizer, tmp_path, caplog):
    sizes = [(2, 2), (0, 2), (2, 0), (13, 12), (5, 9), (1, 3), (4, 6), (12, 12)]
    write_pair(tmp_path, "train.{}", [("cat " * en, "Hund " * de) for en, de in sizes])
    caplog.set_level("INFO")
    training = tokenised(tmp_path, tokenizer, max_length=12, max_difference=3, max_ratio=2, ratio_over=2)
    counts = re.findall(r"train: left out (\d) pairs?: (.*) \(first", caplog.text)
    rules = ["--min-length 1", "--max-length 12", "--max-difference 3", "--max-ratio 2"]
    assert counts == list(zip("2111", rules, strict=True))
    assert (training.lengths - [3, 1]).tolist() == [[2, 2], [4, 6], [12, 12]]
    assert tokenizer.decode(training[1][0].tolist()) == "cat: cat cat cat cat</s>"
    with pytest.raises(InputError, match="has 16 tokens, over --max-tokens 15"):
        tokenised(tmp_path, tokenizer, max_tokens=15)


def test_the_ratio_spares_a_word_of_several_subwords(tokenizer, tmp_path):
    write_pair(tmp_path, "train.{}", [("cat", "agua"), ("cat", "agua " * 3)])
    assert (tokenised(tmp_path, tokenizer).lengths - [3, 1]).tolist() == [[1, 5]]


def test_temperature_evens_out_the_directions(tokenizer, tmp_path):
    for language, count in (("de", 90), ("fr", 10)):
        write_lines(tmp_path / f"train.en-{language}.tsv", ["cat\tHund."] * count)
    pairs = tokenised(tmp_path, tokenizer, "de,fr")
    rows = next(Plan(100, global_batch=100, weights=pairs.weights(2, replacement=False)).steps()).rows
    assert len(set(rows[rows < 90])) == (rows < 90).sum() == 75
    weights = pairs.weights(2, replacement=True)
    assert np.add.reduceat(weights, [0, 90]) / weights.sum() == pytest.approx([0.75, 0.25])


@needs_shared
def test_the_real_corpora_have_their_known_sizes():
    multi30k = found(SHARED / "translation/multi30k")
    assert {name: len(pairs) for name, pairs in multi30k.items()} == {
        "train": 29_000,
        "val": 1014,
        "test_2016_flickr": 1000,
    }
    assert "\t" in multi30k["train"][7365][1]
    wmt = found(SHARED / "translation/wmt-ende-10k", "src", "tgt")
    assert (len(wmt["train"]), len(wmt["val"]), wmt["train"][4][0]) == (10_000, 50, "")


@pytest.mark.parametrize(
    "files",
    [
        {"train.en": "day\n", "train.pl": "dzień\n"},
        {"train.tsv": "en\tpl\nday\tdzień\n"},
        {"train.jsonl": '{"en": "day", "pl": "dzień"}\n'},
    ],
)
def test_the_encoding_reaches_every_layout_and_the_caches_key(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).write_bytes(text.encode("mac_latin2"))
    assert found(tmp_path, "en", "pl", encoding="mac_latin2") == {"train": [("day", "dzień")]}
    right, wrong = (
        corpus_of(tmp_path, "en", "pl", encoding=name, split_rule="none") for name in ("mac_latin2", "cp1252")
    )
    assert right.train[0].digest != wrong.train[0].digest
