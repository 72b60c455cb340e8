"""The symbols of a voice of phonemes: ARPAbet as IPA, the whole alphabet, and which sounds are alike."""
# ruff: noqa: RUF001  (The IPA's letters look like others, and are meant.)

from collections.abc import Collection

_VOWELS = {"AA": "ɑː", "AE": "æ", "AH": "ʌ", "AO": "ɔː", "AW": "aʊ", "AX": "ə", "AXR": "ɚ", "AY": "aɪ"}
_VOWELS |= {"EH": "ɛ", "ER": "ɜː", "EY": "eɪ", "IH": "ɪ", "IX": "ᵻ", "IY": "iː", "OW": "oʊ", "OY": "ɔɪ"}
_VOWELS |= {"UH": "ʊ", "UW": "uː"}
_CONSONANTS = {letter.upper(): letter for letter in "bdfklmnpstvwz"}
_CONSONANTS |= {"CH": "tʃ", "DH": "ð", "DX": "ɾ", "G": "ɡ", "HH": "h", "JH": "dʒ", "NG": "ŋ", "R": "ɹ"}
_CONSONANTS |= {"SH": "ʃ", "TH": "θ", "Y": "j", "ZH": "ʒ"}
_STRESSES = {"": "", "0": "", "1": "ˈ", "2": "ˌ"}
FROM_ARPABET = {
    name + digit: mark + ipa for name, ipa in _VOWELS.items() for digit, mark in _STRESSES.items()
}
FROM_ARPABET |= _CONSONANTS | {"AH0": "ə", "ER0": "ɚ", "IY0": "i"}
"""As espeak-ng writes American English."""

# Each word is a group of sounds that are alike, with the best stand-in first. Later groups are wider.
_ALIKE_VOWELS = "ɪᵻɨiʏy eɛεæ æaɐɑ ɑɒɔʌ oɔɵɤ uʊʉɯᵿ yʏøœɶ ɚɜɝɞə əɐʌɘɜ əaɛeɪiouɔʊɑ"
_ALIKE_CONSONANTS = (
    "pbɓʙʘ tʈʔʡǀǃǂǁ dɖɗɾ kcq ɡgɢɟɠʄʛk mɱ nɳɲŋɴ fɸθ vβʋⱱð szʦθ ʃʒɕʂʑʐɧ hxχħɦʜ ɣʁʕʢɰɡ"
    " ɹrɾɽɻʀʁɺ lɫɭʟʎɬɮ jʝʎɥ wʍʷv tdnsklm"
)
_ALIKE_MARKS = ".!? ,;:. ˈˌ ːˑ"
# These only colour a sound, or give its tone, so it can do without them.
_SHADES = "ʰʲˠˤⁿʼ˞↑↓-0123456789\u0303\u030a\u031d\u031e\u0325\u0327\u0329\u032a\u032f\u0330\u033a\u033b"
ALPHABET = frozenset(_ALIKE_VOWELS + _ALIKE_CONSONANTS + _ALIKE_MARKS + _SHADES)
"""One alphabet for all languages, since espeak-ng says a foreign word with its own language's sounds."""


def stand_ins(heard: Collection[str]) -> dict[str, str]:
    """For each symbol that is not among the `heard` ones: the most alike that is, or else nothing."""
    found = dict.fromkeys(sorted(ALPHABET - {*heard, " "}), "")
    for alike in (_ALIKE_VOWELS, _ALIKE_CONSONANTS, _ALIKE_MARKS):
        for sign in found.keys() & set(alike):
            own = "".join(group for group in alike.split() if sign in group)
            # Where its own groups have no such sound, any vowel or consonant is better than a gap.
            others = "" if alike == _ALIKE_MARKS else alike.split()[-1]
            found[sign] = next((each for each in own + others if each in heard), "")
    return found
