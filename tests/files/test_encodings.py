import gzip

import pytest

from common.files import lines
from common.files.lines import read_lines
from common.files.text import read_text
from common.runtime.errors import InputError

POLISH = "Dzień dobry\nDziękuję bardzo\n"
ENGLISH = "Nothing but plain letters on this line.\n" * 8000


@pytest.fixture(params=["whole", "streamed"])
def read(request, tmp_path):
    def read(raw, encoding=None):
        (path := tmp_path / "text").write_bytes(raw)
        if request.param == "whole":
            return read_text(path, encoding)
        return "".join(f"{line}\n" for line in read_lines(path, encoding))

    return read


@pytest.mark.parametrize("packed", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *((POLISH, name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1250")),
        ("лишь шли\n", "cp1251"),
        ("It costs £5, or 6 €\n", "cp1252"),
        ("ü\n", "utf-8"),
        ("a +AGE- ~{<:~} \x1b[1m\n", "ascii"),
    ],
)
def test_the_encoding_is_detected(read, text, encoding, packed):
    assert read(packed(text.encode(encoding))) == text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_the_first_accent_may_come_late(read, encoding):
    text = ENGLISH + "Müller paid £5 at the café.\n"
    assert read(text.encode(encoding)) == text


def test_a_damaged_utf8_file_is_shown_as_it_is_read_and_the_flag_names_its_line(read, caplog):
    raw = "Zwei Männer stehen draußen.\nEin Mädchen läuft.\n".encode() + b"\xf1\n"
    garbled = read(raw).split()[1]
    assert garbled != "Männer"
    assert garbled in caplog.text
    assert "--encoding utf-8 names the line" in caplog.text
    with pytest.raises(InputError, match="line 3: byte 0xf1 is not valid UTF-8"):
        read(raw, "utf-8")


def test_a_stream_that_begins_as_ascii_goes_on_as_utf8(tmp_path, monkeypatch):
    (path := tmp_path / "text").write_bytes("ab\ncd\ncafé\n".encode())
    for size in range(1, 13):
        monkeypatch.setattr(lines, "_SAMPLE_BYTES", size)
        assert list(read_lines(path)) == ["ab", "cd", "café"]


def test_a_detected_code_page_is_announced_and_a_given_one_overrules_it(read, caplog):
    assert read(POLISH.encode("mac_latin2"), "mac_latin2") == POLISH
    assert read(POLISH.encode("cp1250"), "cp1252").startswith("Dzieñ")
    assert not caplog.messages
    read(POLISH.encode("cp1250"))
    assert "reading it as cp1250" in caplog.text


@pytest.mark.parametrize(
    ("raw", "encoding", "message"),
    [
        (b"a\n", "utf-9", "--encoding 'utf-9' is not a text encoding"),
        (b"a\n", "base64", "--encoding 'base64' is not a text encoding"),
        (b"a\n", "", "--encoding '' is not a text encoding"),
        (b"a\nb\xf1\n", "utf-8", "line 2: byte 0xf1 is not valid UTF-8.*--encoding"),
        (b"a\n\x81\n", "cp1252", "line 2: byte 0x81 is not valid CP1252.*--encoding"),
        (b"a\0\n\0", "utf-16", "not valid UTF-16.*--encoding"),
        (b"\x89PNG\r\n\x1a\n" + bytes(range(64)), None, "or not text.*--encoding"),
    ],
)
def test_a_wrong_name_or_unfitting_bytes_are_refused(read, raw, encoding, message):
    with pytest.raises(InputError, match=message):
        read(raw, encoding)
