"""Translation memories in TMX: each <tu> has a <tuv> for each language, with the text in its <seg>."""

from collections.abc import Iterator
from pathlib import Path

from recipes.translation.formats.markup import Unit, child, elements, name_of, text_of

ROOT = "tmx"
_LANGUAGE = "{http://www.w3.org/XML/1998/namespace}lang"


def units(path: Path) -> Iterator[Unit]:
    for unit, _ in elements(path, ["tu"]):
        texts: Unit = {}
        for variant in (variant for variant in unit if name_of(variant) == "tuv"):
            # Before version 1.3, the attribute is a plain `lang`.
            texts.setdefault(
                variant.get(_LANGUAGE) or variant.get("lang", ""), text_of(child(variant, "seg"))
            )
        yield texts
