"""English as it is read aloud: numbers, money, dates, units and abbreviations in words."""

import re
import string
import unicodedata
from collections.abc import Callable

from num2words import num2words

ALPHABET = " !\"'(),-.:;?abcdefghijklmnopqrstuvwxyz"

_LOOKALIKES = str.maketrans(
    dict(zip("\u2018\u2019`\u201c\u201d\u00ab\u00bb[]\u00f8\u0142\u2212", '\'\'\'""""()ol-', strict=True))
    | {"\u2010": "-", "\u2013": "-", "\u2014": " - ", "\u00df": "ss", "\u00e6": "ae", "\u0153": "oe"}
    | {"&": " and ", "%": " percent", "+": " plus ", "\u00b0": " degrees "}
)
_DASHES = str.maketrans("\u2010\u2013\u2212", "---")
_LOWER_CASE = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)
_ABBREVIATED = """capt=captain, co=company, col=colonel, dr=doctor, drs=doctors, esq=esquire, etc=et cetera,
    gen=general, gov=governor, hon=honorable, jr=junior, lt=lieutenant, ltd=limited, maj=major,
    messrs=messieurs, mr=mister, mrs=missus, prof=professor, rev=reverend, sgt=sergeant, sr=senior,
    st=saint, vs=versus, e.g=for example, i.e=that is"""
_MEASURES = """mg=milligram, g=gram, kg=kilogram, mm=millimeter, cm=centimeter, km=kilometer, ml=milliliter,
    oz=ounce, lb=pound, lbs=pound, min=minute, kb=kilobyte, mb=megabyte, gb=gigabyte, hr=hour, hrs=hour,
    ft=foot"""
_TITLES, _UNITS = (dict(re.findall(r"(\S+)=([^,]+)", table)) for table in (_ABBREVIATED, _MEASURES))
_PER = _UNITS | {"h": "hour", "s": "second", "l": "liter"}
_MONTHS = "january|february|march|april|may|june|july|august|september|october|november|december"
_MONEY = {
    "$": ("dollar", "dollars", "cent", "cents"),
    "\u00a3": ("pound", "pounds", "penny", "pence"),
    "\u20ac": ("euro", "euros", "cent", "cents"),
}
_SCALES = {"k": "thousand", "m": "million", "b": "billion"}
_NUMBER = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)"
_TELEPHONE = r"(?<![\w-])(?:(?:1-)?\d{3}-|\(\d{3}\) ?|(?!\d\d0-\d\d00))\d{3}-\d{4}(?![\w-])"
_MOST_DIGITS = 15
# Before a plural, four digits are a count, unless the word in front of them says that they are a year.
_PLURAL = re.compile(r" (?!(?:this|thus|does|across)\b)(?:[a-z]{3,}s|people|men|women|children|feet)\b")
_BEFORE_A_YEAR = re.compile(rf"\b(?:in|since|until|year|the|{_MONTHS})(?: [\w-]+,)? $")


def spoken(text: str) -> str:
    """The text in lower case, with words for all that is not spelt as it is said."""
    # Accents go. Marks on other scripts' letters go too, but those letters stay, to be reported.
    letters = unicodedata.normalize("NFKD", _by_case_and_form(text).lower())
    text = "".join(letter for letter in letters if not unicodedata.combining(letter)).translate(_LOOKALIKES)
    for pattern, in_words in (*_RULES, *_PLAIN_NUMBERS):
        text = re.sub(pattern, in_words, text)
    return text


def for_espeak(text: str) -> str:
    """Words only for what espeak-ng misreads, such as $5 as "dollar five". Capitals and accents stay."""
    text = unicodedata.normalize("NFKC", _by_case_and_form(text)).translate(_DASHES)
    text = re.sub(r"(?<=\d)G\b", " gee", text)  # No grams.
    text = re.sub(r"(?<!\S)(?=\.\d)", "0", text)
    for pattern, in_words in _RULES:
        # The rules are written for lower case. This copy has each character in the same place.
        lowered, parts, end = text.translate(_LOWER_CASE), [], 0
        for found in re.finditer(pattern, lowered):
            parts += [
                text[end : found.start()],
                in_words(found) if callable(in_words) else found.expand(in_words),
            ]
            end = found.end()
        text = "".join(parts) + text[end:]
    return text


def _by_case_and_form(text: str) -> str:
    """Reads what lower case and Unicode's normal forms would hide."""
    # "St." is a street after a name, and a saint before one.
    text = re.sub(r"((?:[a-z,] [A-Z]\w+|\d\w*) )St\.(?! ?[A-Z])($)?", _street, text)
    text = re.sub(r"(?<=\w )St\.(?= [a-z])", "street", text)
    text = re.sub(r"(?<=\d)(?=[\u00bc-\u00be])", " and ", text)
    text = re.sub(r"(?<=\d)(\u207b?)([\u00b2\u00b3\u00b9\u2070\u2074-\u2079]+)", _power, text)
    return text.replace("\u00b4", "'")


def _street(found: re.Match[str]) -> str:
    return f"{found[1]}street{'' if found[2] is None else '.'}"


def _whole(digits: str, form: str = "cardinal") -> str:
    digits = digits.replace(",", "")
    if len(digits) > _MOST_DIGITS or (digits.startswith("0") and form == "cardinal"):
        return _one_by_one(digits)
    return str(num2words(int(digits), to=form)).replace(",", "")


def _one_by_one(digits: str) -> str:
    return " ".join(num2words(int(digit)) for digit in digits)


def _decimal(whole: str, fraction: str | None) -> str:
    return f"{_whole(whole or '0')} point {_one_by_one(fraction)}" if fraction else _whole(whole)


def _money(found: re.Match[str]) -> str:
    (one, many, small_one, small_many), whole, fraction, scale = _MONEY[found[1]], *found.groups()[1:]
    if scale or len(fraction or "") > 2:
        return f"{_decimal(whole, fraction)}{scale or ''} {many}"
    small = int((fraction or "").ljust(2, "0"))
    parts = [f"{_whole(whole)} {one if whole == '1' else many}"] if whole.strip("0") or not small else []
    return " ".join(parts + [f"{_whole(str(small))} {small_one if small == 1 else small_many}"] * bool(small))


def _power(found: re.Match[str]) -> str:
    named = {"\u00b2": " squared", "\u00b3": " cubed"}
    return named.get(found[0]) or f" to the power of {'minus ' * bool(found[1])}{found[2]}"


def _time(found: re.Match[str]) -> str:
    minutes = int(found[2])
    rest = "oh " * (minutes < 10) + _whole(str(minutes)) if minutes else "" if found[3] else "o'clock"
    return f"{_whole(str(int(found[1])))} {rest} {found[3] or ''}"


def _date(found: re.Match[str]) -> str:
    """The month comes first, as in America, unless that number can't be one."""
    month, day = int(found["month"]), int(found["day"])
    month, day = (day, month) if month > 12 else (month, day)
    is_date = 1 <= month <= 12 and 1 <= day <= 31
    return f"{_MONTHS.split('|')[month - 1]} {day}th, {found['year']}" if is_date else found[0]


def _measure(found: re.Match[str]) -> str:
    unit = _UNITS[found[2]] if found[1] == "1" else f"{_UNITS[found[2]]}s".replace("foots", "feet")
    return f"{found[1]} {unit}" + (f" per {_PER[found[3]]}" if found[3] else "")


def _fraction(found: re.Match[str]) -> str:
    part = {"2": "half", "4": "quarter"}.get(found[2]) or _whole(found[2], "ordinal")
    return f"{_whole(found[1])} {part}{'s' * (found[1] != '1')}"


def _year(found: re.Match[str]) -> str:
    before, after = found.string[: found.start()], found.string[found.end() :]
    is_count = _PLURAL.match(after) and not _BEFORE_A_YEAR.search(before[-40:])
    words = _whole(found[1], "year" if len(found[1]) == 4 and not is_count else "cardinal")
    return (words[:-1] + "ies" if words.endswith("y") else words + "s") if found[2] else words


def _number(found: re.Match[str]) -> str:
    # Spaces only where a letter touches it, as in b12.
    before, after = found.string[: found.start()][-1:], found.string[found.end() :][:1]
    return " " * before.isalpha() + _decimal(found[1], found[2]) + " " * after.isalpha()


_Rules = tuple[tuple[str, str | Callable[[re.Match[str]], str]], ...]
_RULES: _Rules = (
    (r"\bno\. ?(?=\d)", "number "),
    (r"(?<![\w.,:-])(?<!\d )\d{1,3}(?: 000| \d{3}(?= 000))+\b", lambda found: found[0].replace(" ", ",")),
    (r"< ?(?=[$\u00a3\u20ac]?\d)", " less than "),
    (r"(?<![-=])> ?(?=[$\u00a3\u20ac]?\d)", " more than "),
    (r"\bus(?=\$\d)", ""),
    (r"(\d ?[ap]m)-(?=\d)", r"\1 to "),
    (r"\b(mrs?|dr)\b(?!\.)", r"\1."),
    (rf"\b({'|'.join(map(re.escape, _TITLES))})\.", lambda found: _TITLES[found[1]] + " "),
    (r"([$\u00a3\u20ac][\d,.]*\d)(k|m|bn?)\b", lambda found: f"{found[1]} {_SCALES[found[2][0]]}"),
    (r"(?<=[$\u00a3\u20ac])(?=\.\d)", "0"),
    (r"\b(?P<year>\d{4})-(?P<month>\d\d)-(?P<day>\d\d)\b", _date),
    (r"\b(?P<month>\d\d?)/(?P<day>\d\d?)/(?P<year>\d{4})\b", _date),
    (r"(?<![\w.])(?P<day>\d\d)\.(?P<month>\d\d)\.(?P<year>(?:19|20)\d\d)\b", _date),
    (rf"\b((?:{_MONTHS}) (?:[12]?[1-9]|[123]0|31))(?=,? \d{{4}}\b|[,.](?!\d)|$)", r"\1th"),
    (_TELEPHONE, lambda found: ", ".join(map(_one_by_one, re.findall(r"\d+", found[0])))),
    (rf"([$\u00a3\u20ac])({_NUMBER})-\1?(?=\d)", r"\2 to \1"),
    (r"(?<![\w.,:-])(\d[\d.,:]*)-(?=\d[\d.,:]*+(?!-))", r"\1 to "),
    (rf"(?<![\w.,])(\d[\d.,]*) ?({'|'.join(_UNITS)})(?:/({'|'.join(_PER)}))?\b", _measure),
    (r"\b(\d\d?(?::\d\d)?) ?([ap])(?:m\b|\.m(?:\.(?!$)|\b))", r"\1 \2-m"),
    (r"(?<![\w-])-(?=[$\u00a3\u20ac]?\d)", "minus "),
    (rf"([$\u00a3\u20ac]) ?({_NUMBER})(?:\.(\d+))?( (?:thousand|[mb]illion|trillion)\b)?", _money),
    (r"\b([01]?\d|2[0-4]):([0-5]\d)(?!\d)( [ap]-m)?", _time),
    (r"(?<![\w/])(\d) (?=[1-9]/[2-9]\b)", r"\1 and "),
    (r"(?<![\w/.])(1/[2-9]|2/[35]|3/[458]|[57]/8)(?![\w/])", lambda found: found[0].replace("/", "\u2044")),
    (r"(\d)\u2044(\d\d?)", _fraction),
    (rf"({_NUMBER})(?:st|nd|rd|th)\b", lambda found: _whole(found[1], "ordinal")),
    (r"(?<!\d[.,])\b(1[1-9]\d\d|20\d\d|[2-9]0(?='?s))('?s)?\b(?![.,]\d)", _year),
)
_PLAIN_NUMBERS: _Rules = (
    (rf"({_NUMBER}|(?<!\S)(?=\.\d))(?:\.(\d+))?", _number),
    (r" +(?=[,.;:!?])", ""),
)
