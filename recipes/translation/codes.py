"""The codes by which mBART, NLLB and M2M100 know languages: de is de_DE, deu_Latn or de."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from common.runtime.errors import InputError, suggest
from recipes.translation.formats.languages import language_of


def find_codes(
    tokenizer: Any, languages: Iterable[str], given: Iterable[str], earlier: Mapping[str, str]
) -> dict[str, str]:
    """The model's code for each of the data's languages. Empty for a model that has none.

    Args:
        tokenizer: The model's.
        languages: As the data names them.
        given: The values of --language-codes.
        earlier: The codes of the run that the model comes from.
    """
    chosen = {language: code for language, _, code in (pair.partition("=") for pair in given)}
    if not hasattr(tokenizer, "src_lang"):
        if chosen:
            raise InputError("--language-codes is for mBART, NLLB and M2M100, and this model has no codes")
        return {}
    known = list(getattr(tokenizer, "lang_code_to_id", None) or ()) or [
        token for token in tokenizer.get_added_vocab() if re.fullmatch(r"[a-z]{3}_[A-Z][a-z]{3}", token)
    ]
    languages = list(dict.fromkeys(languages))
    for language, code in chosen.items():
        if language not in languages:
            raise InputError(
                f"--language-codes: the data has no language {language!r}. {suggest(language, languages)}"
            )
        if code not in known:
            raise InputError(f"--language-codes: the model has no code {code!r}. {suggest(code, known)}")
    return {name: chosen.get(name) or earlier.get(name) or _code_of(name, known) for name in languages}


def _code_of(language: str, known: list[str]) -> str:
    def parts(name: str) -> tuple[str, str]:
        base, _, variety = name.replace("-", "_").casefold().partition("_")
        return language_of(base) or base, variety

    fitting = [code for code in known if parts(code) == parts(language)]
    fitting = fitting or [code for code in known if parts(code)[0] == parts(language)[0]]
    if len(fitting) == 1:
        return fitting[0]
    fault = (
        f"has several codes for {language}: {', '.join(fitting)}"
        if fitting
        else f"has no code for {language}"
    )
    advice = "Choose one" if fitting else "Lend it that of a related language"
    raise InputError(
        f"the model {fault}. {advice}, as in --language-codes {language}={(fitting or known)[0]}."
    )
