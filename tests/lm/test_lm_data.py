"""From files to rows: documents, hold-outs, packs, and which tokens of a chat are trained on."""

import csv
import gzip
import json
import re
from importlib.resources import files

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from transformers import AutoTokenizer

from common.cli.options import read_command
from common.files import account
from common.formats import documents
from common.formats.packed_documents import open_documents
from common.runtime import InputError
from common.text import IGNORED
from common.text.chat import ChatFormat
from recipes.lm.data import facts_of, load_sets, marked_text
from recipes.lm.tokenizer import learn_tokenizer
from toy.language import byte_tokenizer, chat, sentences, write_lines


def opened(data, *flags):
    config = read_command("recipes.lm", ["--data", *map(str, [data, *flags])])
    return open_documents(config.data, config, list(config.shares)), config


def texts(source):
    return [each.text for each in source()]


def rows_of(data, *flags, tokenizer=None, length=200):
    found, config = opened(data, "--split-rule", "none", *flags)
    return load_sets(found, tokenizer or byte_tokenizer(), length, config)[0]["train"]


def marked(data, *flags, tokenizer=None):
    rows = rows_of(data, *flags, tokenizer=tokenizer)
    return [marked_text(rows[row], tokenizer or byte_tokenizer()) for row in range(len(rows))]


def test_a_text_holds_out_its_last_tenth_or_its_fold(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "_PASSAGE", 64)
    text = "\n".join(sentences(100))
    (path := tmp_path / "play.txt.gz").write_bytes(gzip.compress(text.encode()))
    found, _ = opened(path)
    assert "".join(texts(found.train["train"])) == text[: int(0.9 * len(text))]
    assert "".join(texts(found.val["holdout"])) == text[int(0.9 * len(text)) :]
    folds = [opened(path, "--fold", f"{number}/3")[0] for number in (1, 2, 3)]
    held = ["".join(texts(each.val["holdout"])) for each in folds]
    assert "".join(held) == text and "".join(texts(folds[1].train["train"])) == held[0] + held[2]


def test_passages_have_the_tokens_of_the_whole_text_and_the_vocabulary_ignores_held_out_text(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(documents, "_PASSAGE", 64)
    text = "\n\n".join(sentences(100)) + " zzzz" * 50
    (path := tmp_path / "play.txt").write_text(text)
    for size in (257, 300):  # Bytes are looked up without the tokenizer.
        tokenizer = AutoTokenizer.from_pretrained(learn_tokenizer(opened(path)[0], size, None))
        rows = rows_of(path, tokenizer=tokenizer, length=16)
        targets = np.concatenate([targets for row in range(len(rows)) for _, targets in rows[row]])
        assert targets.tolist() == [*tokenizer.encode(text), tokenizer.eos_token_id]
        assert facts_of(rows)["bytes"] == len(text.encode()) and "zz" not in tokenizer.get_vocab()


@pytest.mark.parametrize("adds_start", [False, True])
def test_rows_are_full_and_a_document_begins_a_piece(tmp_path, adds_start):
    tokenizer = byte_tokenizer(adds_start=adds_start)
    table = write_lines(tmp_path / "a.jsonl", [{"text": text} for text in ("abc", "", "defghij</s>k</s>")])
    rows = rows_of(table, tokenizer=tokenizer, length=6 + adds_start)
    start, again = ("<s>", "<s>") if adds_start else ("</s>", "")
    shown = [[tokenizer.decode(inputs) for inputs, _ in rows[row]] for row in range(len(rows))]
    assert shown == [[f"{start}abc", f"{start}d"], [f"{again}efghij"], [f"{start}k"]]
    targets = np.concatenate([targets for row in range(len(rows)) for _, targets in rows[row]])
    assert tokenizer.decode(targets[targets != IGNORED]) == "abc</s>defghij</s>k</s>"


def test_a_tables_held_out_rows_take_their_copies_along(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "_CANDIDATES", 50)
    found, _ = opened(write_lines(tmp_path / "a.jsonl", [{"text": f"row {n % 50}"} for n in range(150)]))
    trained, held = texts(found.train["train"]), texts(found.val["holdout"])
    assert (len(trained), len(held), len(set(held))) == (135, 15, 5) and not set(trained) & set(held)


def test_a_folder_is_trained_on_whole_unless_it_names_splits(tmp_path):
    for name in ("a.txt", "b.md", "more/c.txt", "LICENSE.txt", "d.txt", ".hidden/e.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    assert texts(opened(tmp_path, "--split-rule", "none")[0].train["train"]) == [
        "a.txt",
        "b.md",
        "d.txt",
        "more/c.txt",
    ]
    (tmp_path / "the_great_train_robbery.txt").write_text("robbery")
    with pytest.raises(InputError, match="--take-split all"):
        opened(tmp_path)
    assert len(texts(opened(tmp_path, "--take-split", "all", "--split-rule", "none")[0].train["train"])) == 5
    with pytest.raises(InputError, match=r"b\.md must be in one source"):
        opened(tmp_path, "--take-split", "all", "--mix", "*.txt=1")


def test_every_layout_of_a_chat_gives_the_same_row(tmp_path):
    messages = chat("Add.\n\n1, 2", "3")
    layouts = [
        {"messages": messages, "prompt": "not this"},
        {"conversations": [{"from": "human", "value": "Add.\n\n1, 2"}, {"from": "gpt", "value": "3"}]},
        {"messages": [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]},
        {"prompt": "Add.\n\n1, 2", "completion": 3},
        {"prompt": messages[:1], "completion": messages[1:]},
        {"instruction": "Add.", "input": "1, 2", "output": "3", "text": "not this"},
        {"question": "Add.\n\n1, 2", "answer": "3"},
        {"prompt": "Add.\n\n1, 2", "completion": messages},
    ]
    paths = [write_lines(tmp_path / f"{number}.jsonl", [row]) for number, row in enumerate(layouts)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(layouts[:1]), tmp_path / "a.parquet")
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["Messages", "id"], [json.dumps(messages), 1]])
    expected = "<|im_start|>user\nAdd.\n\n1, 2<|im_end|>\n<|im_start|>assistant\n⟦3<|im_end|>⟧"
    for path in [*paths, tmp_path / "a.parquet", tmp_path / "a.csv"]:
        assert marked(path) == [expected], path


def test_a_system_column_comes_first_and_a_prompts_own_answers_are_context(tmp_path):
    (row,) = marked(write_lines(tmp_path / "a.jsonl", [{"system": "Be brief.", "messages": chat("a", "b")}]))
    assert row.startswith("<|im_start|>system\nBe brief.<|im_end|>")
    (row,) = marked(write_lines(tmp_path / "b.jsonl", [{"prompt": chat("a", "b", "c"), "completion": "d"}]))
    assert re.findall("⟦(.*?)⟧", row) == ["d<|im_end|>"]


@pytest.mark.parametrize("column", ["question", "choices", "history", "label"])
def test_a_column_that_changes_the_meaning_is_left_out_only_on_request(tmp_path, column):
    path = write_lines(tmp_path / "a.jsonl", [{"instruction": "a", "output": "b", column: "c"}])
    with pytest.raises(InputError, match=f"'{column}' may change .* --prompt-column instruction"):
        rows_of(path)
    assert len(rows_of(path, "--prompt-column", "instruction")) == 1


def test_tools_are_refused_unless_the_template_writes_them():
    tokenizer, tools = byte_tokenizer(), [{"name": "weather"}]
    called = [*chat("a"), {"role": "assistant", "content": "", "tool_calls": tools}]
    with pytest.raises(ValueError, match="no place for tools"):
        ChatFormat(tokenizer).prompt(chat("a"), tools)
    writing_calls = tokenizer.chat_template.replace("m.content", "m.content + (m.tool_calls or '')|string")
    tokenizer.chat_template = "{{ tools or '' }}" + writing_calls
    assert ChatFormat(tokenizer).rendered(called, tools)[0].text.count("weather") == 2


def test_a_title_that_names_a_split_pushes_out_no_other_text(tmp_path):
    for name in ("Emma.txt", "The Night Train.txt"):
        (tmp_path / name).write_text(name)
    with pytest.raises(InputError, match=r"but Emma\.txt is not"):
        opened(tmp_path)


def test_the_plain_template_trains_every_answer_that_has_weight(tmp_path):
    messages = [{"role": "system", "content": "Be brief."}, *chat("a", "b", "c", "d", "e", "f", "g")]
    messages[4]["weight"] = 0
    assert marked(
        write_lines(tmp_path / "a.jsonl", [{"messages": messages}]), tokenizer=byte_tokenizer(None)
    ) == [
        "<s>System:\nBe brief.\n\nUser:\na\n\nAssistant:\n⟦b</s>⟧\n\nUser:\nc\n\nAssistant:\nd</s>\n\n"
        "User:\ne\n\nAssistant:\n⟦f</s>⟧"
    ]


@pytest.mark.parametrize(
    ("name", "end", "count"),
    [
        ("smollm2", "<|im_end|>", 1),
        ("qwen2_5", "<|im_end|>", 1),
        ("llama3_1", "<|eot_id|>", 1),
        ("gemma3", "<end_of_turn>", 1),
        ("phi3", "<|end|>", 1),
        ("qwen3", "<|im_end|>", 2),
    ],
)
def test_published_templates_mark_the_answers_that_trl_marks(name, end, count):
    folder = files(pytest.importorskip("trl")) / "chat_templates"
    tokenizer = byte_tokenizer((folder / f"{name}.jinja").read_text(), special=[end])
    form, messages = ChatFormat(tokenizer), chat("One?", "Two.", "Two.", "Two. Three.")
    rendered = form.rendered(messages)
    assert form.end == end and len(rendered) == count
    # Each answer follows just the prompt that generation gives.
    prompts = [text[:start] for text, answers in rendered for start, _ in answers]
    assert prompts == [tokenizer.decode(form.prompt(messages[:turn])) for turn in (1, 3)]
    ours = "".join(tokenizer.decode(row[row[:, 1] == 1, 0]) for row in form.marked(rendered))
    marking = (folder / f"{name}_training.jinja").read_text()
    encoded = tokenizer.apply_chat_template(
        messages, chat_template=marking, return_assistant_tokens_mask=True
    )
    theirs = tokenizer.decode(np.array(encoded["input_ids"])[np.array(encoded["assistant_masks"]) == 1])
    # TRL also trains on the line feed after an end token, which no generation reaches.
    assert ours == theirs.replace(f"{end}\n", end).removesuffix("</s>")


def test_a_template_gets_one_day_for_ever_and_one_that_loses_text_is_refused():
    folder = files(pytest.importorskip("trl")) / "chat_templates"

    def form(name):
        return ChatFormat(byte_tokenizer((folder / f"{name}.jinja").read_text(), special=["<|eot_id|>"]))

    assert "Today Date: 01 Jan 2025\n" in form("llama3_2").rendered(chat("a", "b"))[0].text
    with pytest.raises(InputError, match="leaves out an answer"):
        form("idefics2")
    with pytest.raises(ValueError, match="rewrites a prompt"):  # It drops the system's message then.
        form("mistral_7b_v0_3").rendered([{"role": "system", "content": "s"}, *chat("a", "b")])


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (chat("Only a question"), "no answer"),
        (chat("a", " "), "an answer is empty"),
        (chat(None, "b"), "a question is empty"),
        ([{"role": "narrator", "content": "a"}], "'narrator' is none of"),
        ("text", "not valid JSON"),
        ([*chat("a"), {"role": "assistant", "tool_calls": [{"name": "f"}]}], "no place for tools"),
        ([{"role": "user", "content": [{"type": "image"}]}, *chat("a", "b")[1:]], "not a string"),
    ],
)
def test_a_bad_chat_is_refused_with_its_line_or_counted(tmp_path, bad, reason):
    path = write_lines(tmp_path / "a.jsonl", [{"messages": chat("a", "b")}, {"messages": bad}])
    with pytest.raises(InputError, match=f"line 2: .*{reason}"):
        rows_of(path)
    assert len(rows_of(path, "--skip-bad-rows")) == 1


def test_long_chats_are_counted_and_many_are_refused(tmp_path):
    rows = [{"prompt": "a" * (300 if n in (4, 7) else n + 1), "completion": "b"} for n in range(20)]
    account.take()
    assert len(rows_of(write_lines(tmp_path / "few.jsonl", rows))) == 18
    assert (
        "train: left out 2 rows: over 200 tokens (--max-length) (first: few.jsonl, line 5)" in account.take()
    )
    with pytest.raises(InputError, match="2 of 10 chats have over 200 tokens") as refusal:
        rows_of(path := write_lines(tmp_path / "many.jsonl", rows[:10]))
    assert len(rows_of(path, length=int(re.search(r"--max-length (\d+)", str(refusal.value))[1]))) == 10
