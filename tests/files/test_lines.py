import csv
import gzip
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.files import lines
from common.files.lines import delimited_rows, read_lines
from common.runtime.errors import InputError

LINES = ["Grüße, sagt er", "", "café\tcrème"]
TEXT = "\n".join(LINES) + "\n"


@pytest.mark.parametrize(
    "raw",
    [
        TEXT.encode(),
        TEXT.encode()[:-1],
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.encode("utf-16-be"),
        TEXT.encode("cp1252"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        gzip.compress(TEXT.encode()),
        TEXT.encode() + b"\x1a",
    ],
    ids=range(10),
)
def test_ordinary_variants_give_the_same_lines(tmp_path, raw):
    (tmp_path / "text").write_bytes(raw)
    assert list(read_lines(tmp_path / "text")) == LINES


def test_only_a_line_feed_ends_a_line(tmp_path):
    (tmp_path / "text").write_bytes("a\rb\x85c\u2028d\u2029e\x0cf\ng\n".encode())
    assert list(read_lines(tmp_path / "text")) == ["a\rb\x85c\u2028d\u2029e\x0cf", "g"]


def test_faults_beyond_the_sample_are_named_by_line(tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "_SAMPLE_BYTES", 6)
    for raw, message in [
        ("a\nbbbä\n".encode() + b"\xff\n", "line 3: byte 0xff is not UTF-8"),
        (b"ab\ncd\n" + b"c" * 1_000_005, "line 3: over 1,000,000 characters"),
        (gzip.compress(b"a\n" * 9999)[:-9], "damaged or cut short"),
    ]:
        (tmp_path / "text").write_bytes(raw)
        with pytest.raises(InputError, match=message):
            list(read_lines(tmp_path / "text"))


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_a_spreadsheets_quotes_are_honoured(tmp_path, quoting):
    rows, text = [['He said "no".', "a, b"], ["two\nlines", ""]], io.StringIO()
    csv.writer(text, "excel-tab", quoting=quoting).writerows(rows)
    (tmp_path / "table").write_text(text.getvalue(), newline="")
    assert [cells for _, cells in delimited_rows(tmp_path / "table", "\t")] == rows


def test_a_spreadsheet_may_quote_for_commas_alone(tmp_path):
    (tmp_path / "table").write_text('"Yes, sir"\tJawohl\nNo\tNein\n')
    assert [cells for _, cells in delimited_rows(tmp_path / "table", "\t")] == [
        ["Yes, sir", "Jawohl"],
        ["No", "Nein"],
    ]


@pytest.mark.parametrize(
    "rows",
    [
        [['"Yes"', '"Ja"'], ["No", "Nein"]],
        [['"Go, he said.', "Geh."], ['Now."', "Jetzt."]],
        [["Go.", '"Geh.'], ["Now.", 'Jetzt."']],
        [['a 5" nail', "ein Nagel"]],
        [['"Yes, sir"', '"Ja, Herr"'], ["No, sir", "Nein"]],
    ],
)
def test_a_corpuss_quotes_are_text(tmp_path, rows):
    (tmp_path / "table").write_text("".join("\t".join(row) + "\n" for row in rows))
    assert [cells for _, cells in delimited_rows(tmp_path / "table", "\t")] == rows


@given(
    st.lists(
        st.sampled_from([b'"', b"\t", b"\n", b"\r", b"a", b"\0", b"\xff", b"\xfe", b"\xc3", b"\x1f\x8b"])
    )
)
def test_any_bytes_give_rows_or_our_error(tmp_path_factory, pieces):
    (path := tmp_path_factory.getbasetemp() / "fuzzed").write_bytes(b"".join(pieces))
    try:
        assert all("\0" not in cell for _, cells in delimited_rows(path, "\t") for cell in cells)
    except InputError as error:
        assert str(error).startswith(str(path))
