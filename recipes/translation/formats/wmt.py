"""WMT's test sets: an SGML file for each language, and since 2021 one XML file for both.

IWSLT's XML files are like the SGML ones.
"""

import html
import re
from collections.abc import Iterator
from pathlib import Path

from common.files.text import leading_text, read_text
from common.runtime.errors import InputError
from recipes.translation.formats.markup import Unit, elements, name_of, text_of

ROOT = "dataset"


def units(path: Path) -> Iterator[Unit]:
    """Of the XML. Of several references, the first counts, as in sacreBLEU. Systems' outputs never do."""
    for document, _ in elements(path, ["doc"]):
        sides: dict[str, dict[str | None, str]] = {}
        for side in (side for side in document if name_of(side) in ("src", "ref")):
            if segments := {seg.get("id"): text_of(seg) for seg in side.iter("seg")}:
                sides.setdefault(side.get("lang", ""), segments)
        for number in next(iter(sides.values()), {}):
            yield {language: segments.get(number, "") for language, segments in sides.items()}


def has_segments(path: Path) -> bool:
    """Whether a file is one language's SGML, whatever its name."""
    begins = r"\s*(<[?!][^>]*>\s*)*<(mteval|(src|ref|tst)set|doc\s[^>]*>\s*(<\w+>\s*)*<seg)\b"
    return path.is_file() and bool(re.match(begins, leading_text(path), re.IGNORECASE))


def segments(path: Path, encoding: str | None = None) -> dict[tuple[str, str], str]:
    """The texts by document and number. No parser takes these files, whose & and < are mostly bare.

    As in sacreBLEU, entities stay as they are in SGML, and are undone in XML.
    """
    text = read_text(path, encoding)
    unescape = html.unescape if text.lstrip().startswith("<?xml") else str
    found: dict[tuple[str, str], str] = {}
    document, count = "", 0
    for tag in re.finditer(
        r"<doc\b([^<>]*)>|<seg\b([^<>]*)>((?:(?!</?seg\b).)*+)(</seg>)?", text, re.I | re.S
    ):
        if tag[1] is not None:
            document, count = _attribute(tag[1], "docid") or f"at {len(found)}", 0
            continue
        if not tag[4]:
            line = text.count("\n", 0, tag.start()) + 1
            raise InputError(f"{path}, line {line}: this <seg> is not closed")
        # A further reference repeats the documents, and is passed over.
        count += 1
        found.setdefault(
            (document, _attribute(tag[2], "id") or str(count)), " ".join(unescape(tag[3]).split())
        )
    return found


def aligned_segments(first: Path, second: Path, encoding: str | None) -> Iterator[tuple[str, str]]:
    """In the first file's order. The second may have its documents in another."""
    sources, targets = segments(first, encoding), segments(second, encoding)
    if sources.keys() != targets.keys():
        document, number = min(sources.keys() ^ targets.keys())
        raise InputError(
            f"only one of {first} and {second} has segment {number} of the document {document!r}"
        )
    return ((source, targets[place]) for place, source in sources.items())


def _attribute(attributes: str, name: str) -> str | None:
    found = re.search(rf"""\b{name}\s*=\s*(?:"([^"]*)"|'([^']*)'|(\S+))""", attributes, re.IGNORECASE)
    return found and (found[1] or found[2] or found[3])
