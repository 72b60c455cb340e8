"""Recognises languages in the names of files and columns: de is also deu, ger, German and Deutsch."""

import re
from collections.abc import Iterable
from functools import cache

from babel import Locale, localedata
from babel.core import get_global

from common.files.header import column_name
from recipes.translation.config import Direction


def language_of(word: str) -> str | None:
    """A language's two-letter code. Rarer languages are left out, since their codes spell words like new."""
    return _codes().get(word.casefold())


@cache
def spellings(language: str) -> frozenset[str]:
    """A language's codes and names. A variety such as pt-BR has no others, so it is never taken for pt-PT."""
    own = {language.casefold(), column_name(language), column_name(language).replace("_", "-")}
    if code := language_of(language):
        own |= {word for word, other in _codes().items() if other == code}
        if localedata.exists(code) and (native := Locale(code).get_language_name()):
            own.add(native.casefold())
    return frozenset(own)


def names_pair(name: str, direction: Direction) -> bool:
    """Whether a file's name states this direction, as train.de-en.tsv and german_to_english.tsv do."""
    first, second = ("|".join(map(re.escape, spellings(language))) for language in direction)
    return bool(re.search(rf"(?<![a-z])({first})([-_.2]|[-_]to[-_])?({second})(?![a-z])", name.casefold()))


def bare(column: str) -> str:
    """A column's name without `text` or `sentence` around it: Target text gives target."""
    return re.sub(r"^(text|sentence)_|_(text|sentence)$", "", column_name(column))


def columns_of(names: tuple[str, ...], direction: Direction) -> tuple[str, str] | None:
    """The source's and the target's column, if exactly one is named for each language."""
    source, target = (_columns(names, language) for language in direction)
    return (source[0], target[0]) if len(source) == len(target) == 1 and source != target else None


def count_languages(names: Iterable[str]) -> int:
    """How many different languages these column names name."""
    return len({language_of(_without_variety(bare(name))) for name in names} - {None})


def _columns(names: tuple[str, ...], language: str) -> list[str]:
    return (
        [name for name in names if column_name(name) == column_name(language)]
        or [name for name in names if bare(name) in spellings(language)]
        or [name for name in names if _without_variety(bare(name)) in spellings(language)]
    )


def _without_variety(name: str) -> str:
    """`de` of de_de, `deu` of deu_latn, `zh` of zh_hans_cn, and `es` of es_419."""
    return re.sub(r"^([a-z]{2,3})_([a-z]{2}|[a-z]{4}|[a-z]{4}_[a-z]{2}|\d{3})$", r"\1", name)


@cache
def _codes() -> dict[str, str]:
    names = {code: name for code, name in Locale("en").languages.items() if len(code) == 2}
    aliases = {alias: code for alias, code in get_global("language_aliases").items() if code in names}
    del aliases["src"]  # To CLDR it is Sardinian.
    return aliases | {word.casefold(): code for code, name in names.items() for word in (code, name)}
