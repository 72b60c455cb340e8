import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from common.files.lines import delimited_rows
from common.files.tables import read_table
from common.files.text import read_text, split_lines
from common.runtime.errors import InputError

ROWS = [["café au lait, please", "1"], ["NA", "0"], ["null", "1"], ["it costs 5 €", "0"], ["007", "1"]]
CLEAN = 'text,label\n"café au lait, please",1\nNA,0\nnull,1\nit costs 5 €,0\n007,1\n'
KNOWN = {"text", "label"}


def table(folder, name, content, **options):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(folder / name, KNOWN, **options)


def joined(delimiter):
    return "".join(delimiter.join(row) + "\n" for row in [["text", "label"], *ROWS])


VARIANTS = {
    "clean.csv": CLEAN,
    "bom.csv": CLEAN.encode("utf-8-sig"),
    "crlf.csv": CLEAN.replace("\n", "\r\n"),
    "cr.csv": CLEAN.replace("\n", "\r"),
    "no-final-newline.csv": CLEAN.rstrip(),
    "utf-16.csv": CLEAN.encode("utf-16"),
    "unmarked-utf-16.csv": CLEAN.encode("utf-16-be"),
    "windows-1252.csv": CLEAN.encode("cp1252"),
    "packed.csv.gz": gzip.compress(CLEAN.encode(), mtime=0),
    "semicolons.csv": joined(";"),
    "declared.csv": "sep=;\n" + joined(";"),
    "tabs.csv": joined("\t"),
    "tabs.tsv": joined("\t"),
    "commas.tsv": CLEAN,
    "header-case.CSV": CLEAN.replace("text,label", " Text , LABEL "),
    "blank-rows.csv": "\n" + CLEAN.replace("NA,0\n", "NA,0\n\n,\n") + "\n\n",
    "title.csv": "Reviews of March\n\n" + CLEAN,
    "padded-title.csv": "Reviews of March,\n,\n" + CLEAN,
    "empty-columns.csv": CLEAN.replace("\n", ",,\n"),
    "two-files-joined.csv": CLEAN.replace("null,1\n", "text,label\nnull,1\n"),
    "lines.jsonl": "".join(json.dumps({"Text": text, "label": label}) + "\n\n" for text, label in ROWS),
    "array.json": json.dumps([{"text": text, "label": label} for text, label in ROWS], indent=1),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_gives_the_clean_files_rows(tmp_path, name):
    read = table(tmp_path, name, VARIANTS[name])
    assert (read.columns, read.rows) == (["text", "label"], ROWS)


def test_a_code_page_is_detected_or_given(tmp_path):
    content = "text,label\nлишь шли,1\n"
    assert table(tmp_path, "a.csv", content.encode("cp1251")).rows == [["лишь шли", "1"]]
    assert table(tmp_path, "a.csv", content.encode("cp866"), encoding="cp866").rows == [["лишь шли", "1"]]
    with pytest.raises(InputError, match=r"a\.csv, line 2: .*another encoding"):
        table(tmp_path, "a.csv", content.encode("cp1251"), encoding="utf-8")


def test_parquet(tmp_path):
    pq.write_table(pa.table({"Text": ["a", "NA"], "label": [[1, 2], []]}), tmp_path / "data.parquet")
    read = read_table(tmp_path / "data.parquet")
    assert (read.columns, read.rows) == (["text", "label"], [["a", [1, 2]], ["NA", []]])


@pytest.mark.parametrize(
    "texts",
    [
        ['"It is late," he said.', "plain"],
        ['"An opening quote', "between", 'and one that closes"'],
        ['"A whole quotation"', "plain", "plain too"],
        ['a 5" nail', '"'],
    ],
)
def test_quotes_are_literal_in_glues_tsv(tmp_path, texts):
    read = table(tmp_path, "a.tsv", "label\ttext\n" + "".join(f"1\t{text}\n" for text in texts))
    assert read.column("text") == texts


@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.tsv", "\t")])
def test_quotes_are_syntax_in_a_spreadsheets_file(tmp_path, name, delimiter):
    content = 'text|label\n"two\nlines"|0\n"say ""hi"""|1\nplain|0\n'.replace("|", delimiter)
    read = table(tmp_path, name, content)
    assert read.column("text") == ["two\nlines", 'say "hi"', "plain"]
    assert read.lines == [2, 4, 5]


@pytest.mark.parametrize(
    ("rows", "texts"),
    [
        (['"Hi"\tHallo'], ['"Hi"']),
        (['"Hi"\tHallo', "Bye\tAde", '"No"\tNein'], ['"Hi"', "Bye", '"No"']),
        (['"Hi"\tHallo', '"Bye"\tAde', '"No"\tNein'], ["Hi", "Bye", "No"]),
        (['"Hi"\tHallo', '"Say ""no"""\tAde', "No\tNein"], ["Hi", 'Say "no"', "No"]),
    ],
)
def test_tables_and_corpora_have_one_rule_for_quotes(tmp_path, rows, texts):
    assert table(tmp_path, "a.tsv", "\n".join(["text\tlabel", *rows])).column("text") == texts
    assert [cells[0] for _, cells in delimited_rows(tmp_path / "a.tsv", "\t")][1:] == texts


def test_a_quoted_header_decides_that_quotes_are_syntax(tmp_path):
    assert table(tmp_path, "a.tsv", '"label"\t"text"\n"1"\t"two\nand\tlines"\n').rows == [
        ["1", "two\nand\tlines"]
    ]


def test_a_file_without_a_header_loses_no_row(tmp_path):
    read = table(tmp_path, "a.csv", CLEAN.removeprefix("text,label\n"))
    assert (read.has_header, read.columns, read.rows) == (False, ["1", "2"], ROWS)


def test_an_unfamiliar_header_is_told_from_the_data(tmp_path):
    assert table(tmp_path, "a.csv", CLEAN.replace("text,label", "Satz,Note")).columns == ["satz", "note"]


def test_a_doubtful_header_is_for_the_user_to_decide(tmp_path):
    content = "cat,dog\nmouse,horse\nbird,fish\n"
    with pytest.raises(InputError, match=r"line 1: can't tell.*--header yes"):
        table(tmp_path, "a.csv", content)
    assert [len(table(tmp_path, "a.csv", content, header=said).rows) for said in ("yes", "no")] == [2, 3]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "has no rows"),
        ("a.csv", "text,label\n", "has no rows"),
        ("a.csv", CLEAN + "one, two,1\n", "line 7: 3 cells, not 2"),
        ("a.csv", CLEAN + "alone\n", "line 7: 1 cells, not 2"),
        ("a.csv", CLEAN + '"never closed,1\nmore,0\n', "line 7: .*must end with one"),
        ("a.csv", b"PK\x03\x04rest", "workbook"),
        ("a.csv.gz", gzip.compress(CLEAN.encode(), mtime=0)[:-9], "cut short"),
        ("a.jsonl", '{"text": "a"}\n{"text": \n', "line 2: not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n"b"\n', "line 2: expected a JSON object"),
        ("a.parquet", "text", "not readable as Parquet"),
        ("a.xlsx", "text", "not readable as a workbook"),
        ("a.xls", "text", "not named as a table"),
    ],
)
def test_a_bad_file_is_named_with_its_line_and_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        table(tmp_path, name, content)


def test_only_a_line_feed_ends_a_line(tmp_path):
    lines = ["a\u2028b", "c\x85d", "e\rf", "", "g\x0ch"]
    (tmp_path / "a.txt").write_bytes("\r\n".join(lines).encode())
    assert split_lines(read_text(tmp_path / "a.txt")) == lines


def test_a_byte_that_does_not_fit_the_given_encoding_is_named_with_its_line(tmp_path):
    with pytest.raises(InputError, match=r"a\.csv, line 7: byte 0xff is not valid UTF-8"):
        table(tmp_path, "a.csv", CLEAN.encode() + b"\xff,1\n", encoding="utf-8")
