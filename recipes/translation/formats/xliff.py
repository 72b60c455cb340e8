"""XLIFF: a <source> and a <target> in each <trans-unit> of version 1, or in each <segment> of version 2."""

from collections.abc import Iterator
from pathlib import Path

from common.runtime.errors import InputError
from recipes.translation.formats.markup import Unit, child, elements, name_of, text_of

ROOT = "xliff"
# Tools fill such a target with a copy of the source.
_UNTRANSLATED = ("new", "needs-translation", "initial")


def units(path: Path) -> Iterator[Unit]:
    for unit, around in elements(path, ["trans-unit", "unit"]):
        # The innermost element that states something decides it.
        stated = {name: value for element in (*around, unit) for name, value in element.attrib.items()}
        source_language = stated.get("source-language") or stated.get("srcLang")
        target_language = stated.get("target-language") or stated.get("trgLang")
        if not (source_language and target_language):
            raise InputError(f"{path} does not state both its source language and its target language")
        for segment in [part for part in unit if name_of(part) == "segment"] or [unit]:
            source, target = child(segment, "source"), child(segment, "target")
            texts = {source_language: text_of(source), target_language: text_of(target)}
            is_waiting = target is not None and target.get("state", segment.get("state")) in _UNTRANSLATED
            if stated.get("translate") == "no" or (is_waiting and text_of(source) == text_of(target)):
                texts[target_language] = ""
            yield texts
