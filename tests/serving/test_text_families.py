"""Raw text gets the validation's own predictions on every path, and those of the model's own pipeline."""

import json
import logging
import random
import runpy
import sys

import pytest
import torch
import transformers

from common.serving import export, load
from common.text.encoder import Encoder
from common.text.tagging import entities
from recipes.bert import config as bert_config
from recipes.bert import predict as bert
from recipes.tagging import config as tagging_config
from recipes.tagging import predict as tagging
from support import CPU, lines, run, train_recipe
from toy.encoder import write_conll, write_csv

pytestmark = pytest.mark.xdist_group("text-families")

TEXTS = [
    "Coca-Cola's CEO, Ms. O'Neil, left the U.S. on 3.5.2020!",
    "It broke. I sent it back!  Why?",
    "ma\u00f1ana cafe\u0301 \u6771\u4eac \U0001f600 \ufb01n",
    "[SEP] <s> </s> <b>C:\\temp</b>",
    "a\u00a0b\u200bc",
    "no " * 200 + "end",
    "?",
]
PLAIN = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
FAMILIES = {
    "bert": ("Bert", PLAIN),
    "roberta": ("Roberta", PLAIN),
    "xlm-roberta": ("XLMRoberta", PLAIN),
    "distilbert": ("DistilBert", {"dim": 16, "n_layers": 1, "n_heads": 2, "hidden_dim": 16}),
    "albert": ("Albert", PLAIN),
    "electra": ("Bert", PLAIN),
    "mpnet": ("MPNet", PLAIN),
    "deberta-v2": ("DebertaV2", PLAIN | {"pooler_hidden_size": 16}),
    "modernbert": ("Bert", PLAIN),
    "gpt2": ("GPT2", {"n_embd": 16, "n_layer": 1, "n_head": 2}),
    # These two mix a row's padding into its tokens.
    "convbert": ("Bert", PLAIN | {"embedding_size": 16}),
    "mobilebert": ("Bert", PLAIN | {"embedding_size": 8, "intra_bottleneck_size": 8}),
}


def write_family(folder, family):
    name, sizes = FAMILIES[family]
    corpus = [text.encode("ascii", "ignore").decode() for text in TEXTS[:2]]
    tokenizer = getattr(transformers, f"{name}Tokenizer")().train_new_from_iterator(corpus, 300)
    if family == "modernbert":
        tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = [
            "input_ids",
            "attention_mask",
        ]
    tokenizer.save_pretrained(folder)
    options = {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id, "initializer_range": 0.3}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **sizes, **options)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    return folder


def trained(recipe, folder, model, *flags):
    flags = ["--model", model, "--data", folder / "data", "--max-length", 24, "--max-steps", 1, *flags]
    train_recipe(recipe, [*flags, "--out", folder / "run"])
    return folder / "run"


def classifier(folder, model, inputs=TEXTS, labels="abcabca", *flags):
    rows = [
        [*([each] if isinstance(each, str) else each), label]
        for each, label in zip(inputs, labels, strict=True)
    ]
    for split in ("train", "dev"):
        write_csv(
            folder / f"data/{split}.csv", rows, [*["sentence1", "sentence2"][: len(rows[0]) - 1], "label"]
        )
    return trained("bert", folder, model, *flags)


def assert_alike(found, expected):
    """Rows of two paths, whose numbers may round otherwise."""
    for ours, theirs in zip(found, expected, strict=True):
        for key in {"prediction", "confidence", "type", "start", "end"} & theirs.keys():
            if isinstance(theirs[key], list) and any(isinstance(each, dict) for each in theirs[key]):
                assert_alike(ours[key], theirs[key])
            else:
                assert ours[key] == pytest.approx(theirs[key], abs=3e-4)


def served(folder, out):
    export(folder, "onnx", out)
    assert "python predict.py" in (out / "README.md").read_text()
    return runpy.run_path(str(out / "predict.py"))["Predictor"]


def printed_by_script(folder, file):
    """From a process that can import neither samestep nor torch nor transformers."""
    alone = (
        "import runpy, sys; sys.modules.update(dict.fromkeys(['common', 'recipes', 'torch', 'transformers']))"
    )
    with file.open() as given:
        code = f"{alone}; runpy.run_path({str(folder / 'predict.py')!r}, run_name='__main__')"
        return list(map(json.loads, run(sys.executable, "-c", code, stdin=given, stderr=None).splitlines()))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_classifier_predicts_as_it_validated_and_as_its_pipeline_does(family, tmp_path):
    folder = classifier(tmp_path, write_family(tmp_path / "model", family))
    validated = lines(folder / "predictions.jsonl")
    assert len({row["confidence"] for row in validated}) > 3
    (file := tmp_path / "in.txt").write_text("\n".join(TEXTS), encoding="utf-8")
    bert.predict(folder / "final", bert_config.PredictConfig(input=file, output=tmp_path / "out.jsonl"), CPU)
    assert_alike(lines(tmp_path / "out.jsonl"), validated)
    assert_alike(load(folder)(TEXTS), validated)
    theirs = transformers.pipeline("text-classification", str(folder / "final"), truncation=True)(TEXTS)
    assert_alike([{"prediction": row["label"], "confidence": row["score"]} for row in theirs], validated)
    if family == "gpt2":
        odd = ["", " ", "half a pair \ud83d"]
        assert_alike(served(folder, tmp_path / "served")()(odd), load(folder)(odd))
        assert_alike(printed_by_script(tmp_path / "served", file), validated)


@pytest.mark.parametrize(
    ("task", "labels"),
    [
        ("regression", [0.5, 1.5, 2, 0, 1, 3, 2.5]),
        ("multi-label", ["a|b", "c", "d|e", "f|a", "b", "c|g", "a"]),
    ],
)
def test_pairs_are_served_as_they_validated(task, labels, tmp_path):
    pairs, model = (
        list(zip(TEXTS, [*TEXTS[2:], "", "it"], strict=True)),
        write_family(tmp_path / "model", "bert"),
    )
    if task == "multi-label":  # One that is Python code, and has no tokenizer.json.
        vocabulary = transformers.AutoTokenizer.from_pretrained(model).get_vocab()
        (tmp_path / "vocab.txt").write_text("\n".join(sorted(vocabulary, key=vocabulary.get)))
        (model / "tokenizer.json").unlink()
        transformers.BertJapaneseTokenizer(str(tmp_path / "vocab.txt")).save_pretrained(model)
    folder = classifier(tmp_path, model, pairs, labels, "--task", task)
    validated = lines(folder / "predictions.jsonl")
    assert len({str(row["prediction"]) for row in validated}) > 1
    # Several labels get one confidence only where they are scored, to rank the mistakes.
    validated = [{"prediction": row["prediction"]} for row in validated]
    assert_alike(load(folder)(pairs), validated)
    assert_alike(served(folder, tmp_path / "served")()(pairs), validated)
    assert (tmp_path / "served/tokenizer.json").exists() == (task == "regression")


def news(count, seed):
    """Each sentence as it would be written, and its tagged words."""
    chance = random.Random(seed)
    names = ["Coca-Cola", "AT&T", "O'Neil", "U.S.", "Stoke-on-Trent", "Z\u00fcrich", "Oslo"]
    others = ["met", "a well-known firm", "3.5", "\U0001f600", "in"]
    for _ in range(count):
        text, words = "", []
        for _ in range(chance.choice([1, 3, 20])):
            name, other, mark = chance.choice(names), chance.choice(others), chance.choice(",!?;")
            text += f" {name} {other}{mark}"
            words += [(name, f"B-{'XY'[len(name) % 2]}"), *((word, "O") for word in [*other.split(), mark])]
        yield text, words


@pytest.mark.parametrize("family", FAMILIES)
def test_a_tagger_finds_in_raw_text_what_it_validated_and_has_its_own_models_logits(family, tmp_path):
    write_conll(tmp_path / "data/train.conll", [words for _, words in news(20, 0)])
    texts, sentences = zip(*news(6, 1), strict=True)
    write_conll(tmp_path / "data/dev.conll", sentences)
    folder = trained("tagging", tmp_path, write_family(tmp_path / "model", family), "--max-length", 40)
    found, validated = load(folder)(texts), lines(folder / "predictions.jsonl")
    assert any(row["prediction"] for row in found)
    for row, known in zip(found, validated, strict=True):
        spans = entities(known["prediction"]).items()
        expected = [(kind, "".join(known["words"][first:after])) for (first, after), kind in spans]
        assert [(span["type"], span["text"].replace(" ", "")) for span in row["prediction"]] == expected

    (file := tmp_path / "in.txt").write_text("\n".join(texts), encoding="utf-8")
    config = tagging_config.PredictConfig(input=file, output=tmp_path / "out.jsonl")
    tagging.predict(folder / "final", config, CPU)
    assert_alike(lines(tmp_path / "out.jsonl"), found)

    pipeline = transformers.pipeline("token-classification", str(folder / "final"), ignore_labels=[])
    checked = 0
    for row in load(folder)(
        ["Coca-Cola met", "Oslo", "in U.S. , AT&T met O'Neil", "a b c d e f g", "it broke"]
    ):
        theirs = pipeline(row["text"])
        for span in row["prediction"]:
            # A word's first token may be the space before it.
            first = next(token for token in theirs if token["end"] >= span["start"])
            assert (first["entity"], first["score"]) == (
                f"B-{span['type']}",
                pytest.approx(span["confidence"], abs=3e-4),
            )
            checked += 1
    assert checked
    if family == "roberta":
        predictor, odd = served(folder, tmp_path / "served"), ["", *TEXTS, "half a pair \ud83d"]
        assert_alike(printed_by_script(tmp_path / "served", file), found)
        assert_alike(predictor()(odd), load(folder)(odd))
        assert_alike(predictor(pre_split=True)(odd), load(folder, pre_split=True)(odd))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("task", ["SequenceClassification", "TokenClassification"])
def test_each_class_keeps_its_logit_in_a_head_of_other_order(family, task, tmp_path, caplog):
    # As many as the hidden layers are wide, so that no shape tells which tensor has the classes.
    kind, names = getattr(transformers, f"AutoModelFor{task}"), list("abcdefghijklmnop")
    old = kind.from_pretrained(write_family(tmp_path, family), id2label=dict(enumerate(names)))
    old.save_pretrained(tmp_path)
    caplog.set_level(logging.INFO)
    encoder, ids = Encoder(tmp_path), torch.tensor([[5, 6, 7, 8]])
    expected = old(ids).logits
    assert torch.allclose(
        encoder.with_head(kind, names[::-1]).eval()(ids).logits.flip(-1), expected, atol=1e-6
    )
    assert not encoder.added
    logits = encoder.with_head(kind, ["new", "c", "a"]).eval()(ids).logits
    assert torch.allclose(logits[..., 1:], expected[..., [2, 0]], atol=1e-6) and encoder.added
    assert "new: 'new'; dropped: 'b', 'd'" in caplog.text
