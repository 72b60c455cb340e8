import re
import shutil
import subprocess
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.runtime.errors import InputError
from common.speech import ipa
from common.speech import text as text_module
from common.speech.text import Spelling, phonemes_of, sentences_of
from support import needs_espeak
from toy.corpora import corpus
from toy.voices import write_voices


def read(text, mode="phonemes", language="en-us", rule="clauses"):
    return Spelling(mode, language, rule)(text, "line 1")


@pytest.fixture
def without_espeak(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    text_module.espeak_version.cache_clear()
    text_module._check_language.cache_clear()


@needs_espeak
@pytest.mark.parametrize(
    ("language", "written", "spoken"),
    [
        ("en-us", 'Hello, "cat" (yes)!', 'həlˈoʊ, "kˈæt" (jˈɛs)!'),
        ("en-us", "Mr. Smith: $5.", "mˈɪstɚ smˈɪθ: fˈaɪv dˈɑːlɚz."),
        ("en-us", "the US", "ðə jˌuːˈɛs"),
        ("en-us", "THE CAT", "ðə kˈæt"),
        ("en-us", "cat {D AO1 G}s—no", "kˈæt dˈɔːɡˈɛs - nˈoʊ"),
        ("en-us", "--help", "--hˈɛlp"),
        ("en-us", "At 10:00 am", "æt tˈɛn ˈeɪˈɛm"),
        ("hu", "A 3. emeleten lakom", "ˌɑ hˈɑrmɑdik ˈɛmɛlɛtɛn lˈɑkom"),
        ("nb", "Den 17. mai.", "deːn sˈytːənda mˈɑɪ."),
        ("de", "Nur 3. Dann", "nˈuːɾ dɾˈaɪ. dˈan"),
        ("es", "¿Sí, 3,5?", '"sˈi, tɾˈes koma θˈinko?'),
    ],
)
def test_older_runs_keep_their_phonemes_and_punctuation(language, written, spoken):
    assert (
        Spelling("phonemes", language)(written) == read(written, language=language, rule="pieces") == spoken
    )


@needs_espeak
@pytest.mark.parametrize(
    ("language", "written", "said"),
    [
        ("en-us", "Wait 10-15 minutes.", "Wait ten to fifteen minutes."),
        ("en-us", "It costs $5\u201310.", "It costs five to ten dollars."),
        (
            "en-us",
            "In 1963 we sold 1234 pens",
            "In nineteen sixty-three we sold one thousand two hundred and thirty-four pens",
        ),
        (
            "en-us",
            "Add 50g or 2/3 of a cup, for 5G.",
            "Add fifty grams or two thirds of a cup, for five gee.",
        ),
        ("en-us", "It shuts at 10:00 AM on May 3.", "It shuts at ten a-m on May third."),
        ("en-us", "I live on Main St. in town.", "I live on Main street in town."),
        ("en-us", "Call 555-0134", "Call five five five, zero one three four"),
        ("en-us", 'She has a "cat"', "She has a cat"),
        ("en-us", "Yes (I think)\u2014or no\u2026 Why?!", "Yes, I think; or no. Why?"),
        ("en-us", "Baker St. is open 9am-5pm", "Baker street is open nine a-m to five p-m"),
        ("en-us", "Get 10 000 for US$5", "Get ten thousand for five dollars"),
        ("en-us", "Go 60 km/h for >2 hrs", "Go sixty kilometers per hour for more than two hours"),
        (
            "en-us",
            "It was <5 ft on 03.04.2024",
            "It was less than five feet on April third, twenty twenty-four",
        ),
        ("en-us", "IT IS US", "it is us"),
        ("en-us", "Dr. Jones has a .38", "doctor Jones has a 0.38"),
    ],
)
def test_text_is_read_as_people_say_it(language, written, said):
    def sounds(text):
        return re.sub("[ˈˌ ]", "", text)

    clauses = re.findall(r".+?(?:[.,;?](?!\S)|$)", said)
    expected = [phonemes_of(each, language) + each[-1] * (not each[-1].isalnum()) for each in clauses]
    assert sounds(read(written, language=language)) == sounds("".join(expected))


@needs_espeak
@pytest.mark.parametrize(
    ("language", "text"),
    [
        ("en-us", 'The Polish IT staff, and J. Smith, read a "book"; it had 321 pages. Did he? Yes: twice!'),
        ("en-us", "Send your résumé to where I live on an iPhone, with version 1.2.3."),
        ("da", "Den 3. maj kommer vi."),
        ("nb", "Den 17. mai er fri."),
        ("hu", "A 3. emeleten lakom."),
        ("de", "Dr. Klein kommt am 3. Mai. Gut, danke."),
    ],
)
def test_phonemes_are_those_of_espeak_for_the_whole_text(language, text):
    whole = subprocess.check_output(["espeak-ng", "-q", "--ipa", "-v", language, text], encoding="utf-8")
    clauses = re.split(r"[.,;:!?] ?", read(text, language=language))
    assert clauses == [
        *map(str.strip, unicodedata.normalize("NFD", whole.replace("?", "ʔ")).splitlines()),
        "",
    ]


@needs_espeak
@pytest.mark.parametrize("language", ["en-us", "en-GB", "no", "fr-fr", "es-mx", "cmn-latn-pinyin"])
def test_piper_knows_each_voice_and_says_what_we_do(language):
    from piper.phonemize_espeak import EspeakPhonemizer

    word = "天" if language.startswith("cmn") else "motor"
    (said,) = EspeakPhonemizer().phonemize(text_module.voice_of(language), word)
    assert "".join(said) == read(word, language=language)


@needs_espeak
def test_chinese_characters_are_refused_where_espeak_would_misread_them():
    for language in ("en-us", "ja", "zh"):
        with pytest.raises(InputError, match="line 1: espeak-ng can't read '天'"):
            read("天气", language=language)
    assert read("天", language="cmn-latn-pinyin").startswith("thˈiɛ")


def test_the_alphabet_has_all_that_piper_can_give():
    from piper.phoneme_ids import DEFAULT_PHONEME_ID_MAP

    signs = set(unicodedata.normalize("NFD", "".join(DEFAULT_PHONEME_ID_MAP)))
    assert signs - ipa.ALPHABET == set("_^$'()\"#X")  # These are no sounds.


@needs_espeak
def test_a_sound_that_was_never_heard_becomes_the_most_alike():
    heard = set(read("The quick brown fox, she said, jumps over the lazy dog.").replace("ʒ", ""))
    found = Spelling("phonemes", "en-us", "clauses").stand_ins(heard)
    assert [found[sign] for sign in "ʒŋɾᵻ;?ʲ"] == ["ʃ", "n", "d", "ɪ", ",", ".", ""]
    assert heard.isdisjoint(found) and heard >= set("".join(found.values()))
    assert all(said for sign, said in found.items() if unicodedata.category(sign) in ("Ll", "Lo"))
    assert not Spelling("phonemes", "en-us", "pieces").stand_ins(heard)


@needs_espeak
def test_espeaks_own_markup_is_neither_obeyed_nor_passed_on():
    assert "həlˈoʊ" not in read("[[h@l'oU]]")
    assert read("\x0150S cat") == read("50S cat")
    assert "(" not in read("le weekend", language="fr")


@needs_espeak
def test_arpabet_gives_what_espeak_gives():
    braced = "{HH AH0 L OW1} {JH AH1 JH} {TH IH1 NG} {CH OY1 S} {M EH1 ZH ER0} {HH AE1 P IY0}"
    assert read(braced) == read("hello, judge, thing, choice, measure, happy").replace(",", "")


@needs_espeak
@pytest.mark.parametrize(
    ("text", "language", "message"),
    [
        ("cat", "en-usa", "no 'en-usa'. It has en, .*en-us"),
        ("cat", "../en", "espeak-ng --voices"),
        ("həlˈoʊ", "en-us", "line 1: .* needs --text ipa"),
        ("{HH AH7}", "en-us", "line 1: 'AH7' in {HH AH7} is no symbol"),
    ],
)
def test_refusals(text, language, message):
    with pytest.raises(InputError, match=message):
        read(text, language=language)


@needs_espeak
def test_phonemes_are_cached_for_each_language(tmp_path, monkeypatch):
    (write_voices(tmp_path, 1) / "metadata.csv").write_text("0|pain\n")

    def symbols(language):
        return corpus(tmp_path, "--text", "phonemes", "--language", language)[1].clips[0].symbols

    assert symbols("en-us") != symbols("fr")
    monkeypatch.delattr(text_module, "phonemes_of")
    assert symbols("en-us") == "pˈeɪn"


def test_ipa_and_arpabet_need_no_espeak_and_words_say_how_to_get_it(without_espeak):
    assert read("ʃˈã  {K AE1 T}.", "ipa") == "ʃˈa\u0303 kˈæt."
    with pytest.raises(InputError, match="apt install espeak-ng"):
        read("cat")


def test_arpabet_among_letters_is_refused():
    Spelling("ipa").refuse_arpabet("{HH AH0}", "line 1")
    Spelling("english").refuse_arpabet("{a set}", "line 1")
    with pytest.raises(InputError, match=r"line 2: {HH AH0} is ARPAbet"):
        Spelling("english").refuse_arpabet("say {HH AH0}", "line 2")


@needs_espeak
def test_an_espeak_that_drops_the_last_byte_of_its_input_loses_no_sound(tmp_path, monkeypatch):
    whole = read("The cat sat")
    (program := tmp_path / "espeak-ng").write_text(
        f'#!/bin/sh\nhead -c -1 | {shutil.which("espeak-ng")} "$@"\n'
    )
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    assert read("The cat sat") == whole and whole.endswith("t")


def test_long_text_is_cut_at_sentences_and_short_ones_stay_together():
    sentences = [
        'j. edgar said "this is the first sentence."',
        "no. and is this one the second, or not?",
        "yes",
    ]
    assert sentences_of(" ".join(sentences)) == sentences
    assert sentences_of("猫" * 40 + "。" + "犬" * 5) == ["猫" * 40 + "。", "犬" * 5]
    assert sentences_of("a " * 100 + "b, " + "c " * 100 + "d") == ["a " * 100 + "b,", "c " * 100 + "d"]


@given(st.lists(st.sampled_from(["a", "bc" * 90, " ", ". ", ",", "?", '"', "。"]), max_size=30).map("".join))
def test_cutting_loses_no_letter(text):
    pieces = sentences_of(text)
    assert [*filter(str.isalpha, "".join(pieces))] == [*filter(str.isalpha, text)]
    assert max(map(len, pieces)) <= 303
