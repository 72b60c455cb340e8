"""From a text as it is written to the symbols that a model reads: letters, or phonemes.

Phonemes come from the program espeak-ng. It is under the GPL, so it is run and never imported.
"""

import re
import subprocess
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache

from common.runtime import InputError
from common.speech import PhonemeRule, TextMode, english, ipa

# Marks of other scripts become those that mean the same, so that a model's few marks serve any text.
_MARKS = str.maketrans(
    dict.fromkeys("[]{}()\u201c\u201d\u201e\u00ab\u00bb\u300c\u300d\u00bf\u00a1", '"')
    | dict(zip("()\u2019\u2013\u2014", "()'--", strict=True))
    | {"\u2014": " - ", "\u2026": ". ", "\u3002": ". ", "\u0964": ". ", "\u06d4": ". ", "\u061f": "? "}
    | {"\uff1f": "? ", "\uff01": "! ", "\uff0c": ", ", "\u3001": ", ", "\u060c": ", ", "\uff1b": "; "}
)
# A full stop, comma or colon inside a number or an address is espeak-ng's to read. So is a full stop between
# a number and a word, which in many languages makes an ordinal.
_PUNCTUATION = re.compile(r"""((?:\s*(?:["()!?;]|(?!(?<=\d)\. +\w)[.,:](?!\w)|--+|(?<!\S)-(?!\S)))+\s*)""")
# A clause and the marks that end it. Only espeak-ng knows which full stops inside it end a sentence.
_CLAUSE = re.compile(r"""(?=\S)(.*?)(?: ?((?:[!?;,:]|^\.|\.+(?=["') ]*$))[!?;,:."') ]*)(?!\S)|(?= ?$))""")
# These make up a fifth of English, and are rare in its neighbours.
_COMMONEST = ("the", "and", "of", "to", "that", "you", "it", "for", "with", "this", "your", "have", "not")
_MANDARIN = "cmn-latn-pinyin"
_SENTENCE = re.compile(
    r"""(?x) .{30,300}? (?: [.!?\u0964\u06d4\u061f]["')\u201d\u00bb]*\s | [\u3002\uff01\uff1f] )
    | .{1,300}$
    | .{30,300} (?: [,;:\u060c]\s | [\uff0c\u3001] ) | .{1,300}\s | .{300}"""
)

ARPABET = re.compile(r"\{\s*([A-Z]{1,3}[0-9]?(?:\s+[A-Z]{1,3}[0-9]?)*)\s*\}")
"""Phonemes in braces, such as {HH AH0 L OW1}."""


@dataclass(frozen=True)
class Spelling:
    """A function from a written text to its symbols, by the values of --text and --language."""

    mode: TextMode
    language: str = "en-us"
    phoneme_rule: PhonemeRule = "pieces"
    """The default is that of the runs, and the copies of the recipe, that are older than the setting."""

    @property
    def is_phonetic(self) -> bool:
        return self.mode in ("phonemes", "ipa")

    @property
    def tongue(self) -> str | None:
        """The language without its region, such as "en", if the mode implies one."""
        return {"english": "en", "phonemes": self.language.lower().partition("-")[0]}.get(self.mode)

    def __call__(self, text: str, place: str = "") -> str:
        """`place` names the text in messages."""
        if self.mode == "english":
            return " ".join(english.spoken(text).split())
        if self.mode == "plain":
            return " ".join(unicodedata.normalize("NFC", text.lower()).split())
        parts = ARPABET.split(text)
        try:
            parts[1::2] = [
                "".join(ipa.FROM_ARPABET[symbol] for symbol in braced.split()) for braced in parts[1::2]
            ]
        except KeyError as unknown:
            raise InputError(f"{place}: {unknown} in {text} is no symbol of ARPAbet") from None
        if self.mode == "phonemes":
            if re.search("[ˈˌː]", text):
                raise InputError(f"{place}: {text!r} is written in IPA, which needs --text ipa")
            if self.phoneme_rule == "clauses":
                self._refuse_chinese_characters(text, place)
            parts[::2] = map(self._pronounced, parts[::2])
        # Apart from its accents, a vowel is the same symbol with any of them.
        return " ".join(unicodedata.normalize("NFD", "".join(parts)).split())

    def stand_ins(self, heard: Collection[str]) -> dict[str, str]:
        """The symbols that texts may have beyond the `heard` ones, each with what is said in its place."""
        return ipa.stand_ins(heard) if (self.mode, self.phoneme_rule) == ("phonemes", "clauses") else {}

    def refuse_arpabet(self, text: str, place: str) -> None:
        """A model of letters would spell it out."""
        if not self.is_phonetic and (braced := ARPABET.search(text)):
            raise InputError(
                f"{place}: {braced[0]} is ARPAbet, which needs a model with --text phonemes."
                " --no-check-text reads it as letters."
            )

    def refuse_other_languages(self, texts: Sequence[str]) -> None:
        """The default modes would read any Latin script without an error, but with English sounds."""
        sample = [text for text in texts if self.tongue == "en" and not ARPABET.search(text)]
        accented = [text for text in sample if any(sign.isalpha() and not sign.isascii() for sign in text)]
        words = re.findall(r"\w+", " ".join(sample).lower())
        # Single words and digits have none of the commonest words either.
        are_sentences = len(words) >= max(50, 4 * len(sample))
        lacks_commonest = are_sentences and 25 * sum(map(_COMMONEST.count, words)) < len(words)
        if lacks_commonest or 5 * len(accented) > len(sample):
            raise InputError(
                f"the transcripts don't look English, such as {(accented or sample)[0]!r}. Give --text plain"
                " for their letters, or --text phonemes with their --language. For English, --no-check-text"
                " goes on."
            )

    def _refuse_chinese_characters(self, text: str, place: str) -> None:
        """espeak-ng would say "Chinese letter" for each, or in its voice cmn read their pinyin as English."""
        is_read = self.language.lower() == _MANDARIN or self.tongue in ("yue", "hak")
        if not is_read and (found := re.search("[\u3400-\u9fff]", text)):
            raise InputError(
                f"{place}: espeak-ng can't read {found[0]!r} in --language {self.language}. Mandarin needs"
                f" --language {_MANDARIN}, and Japanese must be written in kana."
            )

    def _pronounced(self, text: str) -> str:
        _check_language(self.language)
        # Control characters and double brackets would be commands to espeak-ng.
        text = re.sub(r"[\x00-\x1f]", " ", unicodedata.normalize("NFC", text))
        if self.phoneme_rule == "pieces":
            return self._in_pieces(text.translate(_MARKS))
        # In a text of capitals they mean nothing, and espeak-ng would spell IT and US.
        text = text.lower() if text.isupper() and " " in text.strip() else text
        text = re.sub(r"\s+", " ", english.for_espeak(text) if self.tongue == "en" else text)
        # Piper has no symbol for a dash or a bracket, so their pauses become those of marks that it has.
        text = re.sub(r"(?<=\S)(?: ?\u2014 ?| [-\u2013]+ |--+)", "; ", text)
        text = re.sub(r" \(([^()]*)\)(?!\w)", r", \1,", text)
        return _CLAUSE.sub(self._clause, re.sub(" +", " ", text.translate(_MARKS)))

    def _clause(self, found: re.Match[str]) -> str:
        """espeak-ng looks no further than a clause, and drops its mark. The strongest one is put back."""
        mark = next((mark for mark in "?!.;:," if mark in (found[2] or "")), "")
        said = phonemes_of(found[1] + mark, self.language) if found[1].strip("\"'() ") else ""
        return said.replace("?", "ʔ") + mark  # In Danish, it writes a glottal stop as a question mark.

    def _in_pieces(self, text: str) -> str:
        """For older runs: espeak-ng gets the words between any two marks, and all marks stay."""
        parts = _PUNCTUATION.split(_in_english_words(text) if self.tongue == "en" else text)
        parts[::2] = [
            re.sub(r"\S(.*\S)?", lambda words: phonemes_of(words[0], self.language), part)
            for part in parts[::2]
        ]
        return "".join(parts)


def sentences_of(symbols: str) -> list[str]:
    """Cuts a long text where its sentences end, and a very long sentence at a comma or else a space.

    A sentence of under 30 symbols stays with the next, since its full stop may well be an abbreviation's.
    """
    pieces = [piece.strip() for piece in _SENTENCE.findall(symbols)]
    return [piece for piece in pieces if any(map(str.isalnum, piece))] or [symbols]


def _in_english_words(text: str) -> str:
    """espeak-ng reads $5 as "dollar five", but it knows from the capitals that US is not "us"."""
    capitals = set() if text.isupper() else set(re.findall(r"\b[A-Z]{2,}\b", text))
    return re.sub(
        r"\w+", lambda word: word[0].upper() if word[0].upper() in capitals else word[0], english.spoken(text)
    )


@cache
def espeak_version() -> str:
    """Releases differ in how they say some words."""
    return _espeak(["--version"]).partition("Data at")[0].strip()


@cache
def _check_language(language: str) -> None:
    """espeak-ng itself would take a name that only begins like one of its languages, or a file's."""
    # A voice's language follows its priority, and its further languages stand in brackets.
    known = set(re.findall(r"(?m)(?:^ *\d+ +|\((?=\S+ \d+\)))([a-z][\w-]*)", _espeak(["--voices"]).lower()))
    if language.lower() not in known:
        near = sorted(name for name in known if name[:2] == language[:2].lower())
        choices = f"It has {', '.join(near)}." if near else "`espeak-ng --voices` lists them."
        raise InputError(f"--language: espeak-ng has no {language!r}. {choices}")


def voice_of(language: str) -> str:
    """The name of a language's voice, such as "en" for en-gb. Piper takes only those."""
    files = re.findall(r"(?m)^ *\d+(?: +\S+){3} +(?!mb/|!v/)(\S+)", _espeak([f"--voices={language.lower()}"]))
    return str(files[0]).rpartition("/")[2].lower() if files else language


def phonemes_of(words: str, language: str) -> str:
    """The IPA of some words. espeak-ng drops their punctuation."""
    # Some releases drop the input's last byte, which they take for a line feed.
    said = _espeak(["-q", "--ipa", "-b", "1", "-v", language, "--stdin"], f"{words}\n")
    # It marks a foreign word with the languages that it changes between.
    clauses = [" ".join(line.split()) for line in re.sub(r"\([\w-]+\)", "", said).splitlines()]
    # A new line shows that it has taken a full stop for a sentence's end.
    return (". " if re.search(r"""\.["')]* """, words) else " ").join(filter(None, clauses))


def _espeak(arguments: list[str], text: str = "") -> str:
    try:
        done = subprocess.run(["espeak-ng", *arguments], input=text, encoding="utf-8", capture_output=True)
    except FileNotFoundError:
        raise InputError(
            "--text phonemes needs the program espeak-ng: `apt install espeak-ng` gets it."
            " To train on letters instead, give --text english or --text plain."
        ) from None
    if done.returncode:
        raise InputError(f"espeak-ng failed on {text or arguments!r}: {done.stderr.strip()}")
    return done.stdout
