"""What the layouts in XML share: streaming their units, and a sentence without its inline markup."""

import logging
import re
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from xml.etree.ElementTree import Element, ParseError

from common.files.text import read_chunks
from common.runtime.errors import InputError
from recipes.translation.config import Direction
from recipes.translation.formats.languages import columns_of

log = logging.getLogger(__name__)

# In TMX and XLIFF, these hold the formatting codes of the original document, and not its text.
_CODES = ("bpt", "ept", "it", "ph", "ut")

Unit = dict[str, str]
"""One sentence, by language."""


def root_of(path: Path) -> str:
    """The name of a file's outermost element."""
    return name_of(next(_events(path))[1])


def elements(path: Path, names: Collection[str]) -> Iterator[tuple[Element, list[Element]]]:
    """Each whole element of these names, and those around it. It leaves the tree then, to free the memory."""
    around: list[Element] = []
    for event, element in _events(path):
        if event == "start":
            around.append(element)
            continue
        around.pop()
        if around and name_of(element) in names:
            yield element, around
            around[-1].remove(element)


def name_of(element: Element) -> str:
    """Without its namespace, which differs from one version of a format to the next."""
    return element.tag.rpartition("}")[2]


def child(element: Element, name: str) -> Element | None:
    return next((found for found in element if name_of(found) == name), None)


def text_of(element: Element | None) -> str:
    """On one line, and with single spaces where markup or indentation has left more."""
    pieces, waiting = [], [element]
    while waiting:
        item: Element | str | None = waiting.pop()
        if isinstance(item, str):
            pieces.append(item)
        elif item is not None and name_of(item) not in _CODES:
            waiting += reversed([item.text, *(part for inner in item for part in (inner, inner.tail))])  # type: ignore[list-item]
    return re.sub(r"[ \t\r\n]+", " ", "".join(pieces)).strip()


def pairs_of(units: Iterable[Unit], direction: Direction, path: Path) -> Iterator[tuple[str, str]]:
    """Those units that have both languages. `de` matches de-DE, unless the unit also has de-AT."""
    languages: set[str] = set()
    kept = lacking = 0
    for unit in units:
        languages.update(unit)
        keys = _keys(tuple(unit), direction)
        if keys and all(map(unit.get, keys)):
            kept += 1
            yield unit[keys[0]], unit[keys[1]]
        else:
            lacking += 1
    has = f"Its languages are {', '.join(sorted(languages)) or 'none'}."
    if not kept:
        raise InputError(
            f"{path} has no sentence in exactly one {direction[0]} and one {direction[1]}. {has}"
        )
    if lacking:
        _warn_once(f"{path}: left out {lacking} units that lack {' or '.join(direction)}. {has}")


_keys = cache(columns_of)


@cache
def _warn_once(message: str) -> None:
    """A set is read again for each validation."""
    log.warning("%s", message)


def _events(path: Path) -> Iterator[tuple[str, Element]]:
    from defusedxml import DefusedXmlException, ElementTree  # Most runs read no XML.

    chunks = read_chunks(path)
    try:
        yield from ElementTree.iterparse(SimpleNamespace(read=lambda _: next(chunks, b"")), ("start", "end"))
    except DefusedXmlException:
        raise InputError(f"{path} defines entities of its own, which are never expanded") from None
    except (ParseError, ValueError, LookupError) as error:
        raise InputError(f"{path} is not readable as XML: {error}") from None
