"""ARPAbet in braces, such as {HH AH0 L OW1}, as the IPA that espeak-ng gives for American English."""

import re

from common.runtime.errors import InputError

IN_BRACES = re.compile(r"\{\s*([A-Z]{1,3}[0-9]?(?:\s+[A-Z]{1,3}[0-9]?)*)\s*\}")

_VOWELS = {"AA": "ɑː", "AE": "æ", "AH": "ʌ", "AO": "ɔː", "AW": "aʊ", "AX": "ə", "AXR": "ɚ", "AY": "aɪ"}
_VOWELS |= {"EH": "ɛ", "ER": "ɜː", "EY": "eɪ", "IH": "ɪ", "IX": "ᵻ", "IY": "iː", "OW": "oʊ", "OY": "ɔɪ"}
_VOWELS |= {"UH": "ʊ", "UW": "uː"}
_CONSONANTS = {letter.upper(): letter for letter in "bdfklmnpstvwz"}
_CONSONANTS |= {"CH": "tʃ", "DH": "ð", "DX": "ɾ", "G": "ɡ", "HH": "h", "JH": "dʒ", "NG": "ŋ", "R": "ɹ"}
_CONSONANTS |= {"SH": "ʃ", "TH": "θ", "Y": "j", "ZH": "ʒ"}
_STRESSES = {"": "", "0": "", "1": "ˈ", "2": "ˌ"}
_REDUCED = {"AH0": "ə", "ER0": "ɚ", "IY0": "i"}
_IPA = {name + digit: mark + ipa for name, ipa in _VOWELS.items() for digit, mark in _STRESSES.items()}
_IPA |= _CONSONANTS | _REDUCED


def as_ipa(symbols: str, place: str) -> str:
    """Of what stands between the braces. `place` names the text in a message."""
    try:
        return "".join(_IPA[symbol] for symbol in symbols.split())
    except KeyError as unknown:
        raise InputError(f"{place}: {unknown} in {{{symbols}}} is no symbol of ARPAbet") from None
