"""The parts of a report, such as tables, pictures and sounds, as one HTML file or as plain text."""

import io
import re
from base64 import b64encode
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any

from common.runtime.atomic import write_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from PIL.Image import Image

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62em; margin: 2em auto; padding: 0 1em; }
h1, h2, p { overflow-wrap: anywhere; }
h2 { font-size: 1.1em; margin-top: 2em; }
img { max-width: 100%; }
pre { white-space: pre-wrap; overflow-wrap: anywhere; background: #f4f4f4; padding: .8em; }
table { border-collapse: collapse; display: block; overflow-x: auto; font-variant-numeric: tabular-nums; }
th, td { text-align: left; vertical-align: top; padding: .2em 1.5em .2em 0; border-bottom: 1px solid #ddd; }
th { vertical-align: bottom; }
td img { display: block; max-width: none; }
.flag { white-space: nowrap; }
.long { overflow-wrap: anywhere; min-width: 16em; }
.legend { display: inline-block; margin-right: 1.5em; }
mark { background: #ffe9a8; border-radius: .2em; padding: 0 .2em; }
mark small { font-weight: bold; color: #7a4a00; white-space: nowrap; }
@media (max-width: 40em) {
  table { font-size: .85em; }
  th, td { padding-right: .7em; }
  /* A sentence or a picture leaves no room for other columns, so each row becomes a block. */
  .blocks tbody, .blocks td { display: block; border: 0; padding: 0; min-width: 0; overflow-wrap: anywhere; }
  .blocks tr { display: flow-root; border-bottom: 1px solid #ddd; padding: .5em 0; }
  .blocks tr:first-child { display: none; }
  .blocks td[data-name]::before { content: attr(data-name) " "; color: #666; }
  .blocks td img { float: right; margin-left: .7em; }
}
"""
_THUMBNAIL_SIDE, _LONG_TEXT = 112, 40


@dataclass(frozen=True)
class Picture:
    title: str
    png: bytes

    @classmethod
    def of_figure(cls, title: str, figure: "Figure") -> "Picture":
        file = io.BytesIO()
        figure.savefig(file, format="png")
        return cls(title, file.getvalue())

    @classmethod
    def thumbnail(cls, title: str, image: "Image") -> "Picture":
        """All of an image, in a size for a cell of a `Listing`."""
        from PIL.Image import Resampling

        scale = _THUMBNAIL_SIDE / max(image.size)
        sides = max(1, round(image.width * scale)), max(1, round(image.height * scale))
        small = image.resize(sides, Resampling.NEAREST if scale > 1 else Resampling.BICUBIC)
        small.info = {}  # The file's own colour profile may be larger than all these pixels.
        small.save(file := io.BytesIO(), "png")
        return cls(title, file.getvalue())


@dataclass(frozen=True)
class Marked:
    """For a cell of a `Listing`: a sentence with some spans marked."""

    words: Sequence[str]
    spans: Mapping[tuple[int, int], str]
    """A name for each span's first word and the word after its last. Spans don't overlap."""

    def joined(self, form: str, quoted: Callable[[str], str] = str) -> str:
        """`form` makes a span of its words and its name."""
        parts = list(map(quoted, self.words))
        for (first, after), name in sorted(self.spans.items(), reverse=True):
            parts[first:after] = [form.format(" ".join(parts[first:after]), quoted(name))]
        return " ".join(parts)

    def __str__(self) -> str:
        return self.joined("[{}]({})")


@dataclass(frozen=True)
class Sound:
    title: str
    wav: bytes


@dataclass(frozen=True)
class Listing:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]
    """A cell is a plain value, a `Picture` or a `Marked`."""


Exhibit = Picture | Sound | Listing
"""What a recipe shows in report.html. In wandb, its name is its title up to the first colon."""


def write_page(path: Path, title: str, parts: Iterable[str]) -> None:
    """Writes a page that needs no network. `parts` are HTML, as the functions below give it."""
    head = f'<!doctype html>\n<html lang="en"><meta charset="utf-8"><title>{escape(title)}</title>'
    head += '<meta name="viewport" content="width=device-width">'
    page = "\n".join([head, f"<style>{_STYLE}</style><h1>{escape(title)}</h1>", *parts, "</html>\n"])
    # A file name may hold bytes that are not UTF-8.
    write_text(path, page.encode(errors="replace").decode())


def element(tag: str, text: str) -> str:
    return f"<{tag}>{escape(text)}</{tag}>"


def drawing(title: str, svg: bytes, narrow: bytes | None = None) -> str:
    """A small screen gets the `narrow` one, since a wide one's text would shrink with it."""
    image = _embedded("img", "image/svg+xml", svg, title)
    if not narrow:
        return image
    source = f'<source media="(max-width: 40em)" srcset="{_address("image/svg+xml", narrow)}">'
    return f"<picture>{source}{image}</picture>"


def legend(colours: Mapping[str, str]) -> str:
    entry = '<span class="legend"><span style="color: {}">&#9632;</span> {}</span>'
    return "<p>" + " ".join(entry.format(colour, _as_html(name)) for name, colour in colours.items()) + "</p>"


def section(exhibit: Exhibit, is_wide: bool = False) -> str:
    """On a narrow screen, a table that `is_wide` has a block for each row."""
    match exhibit:
        case Picture():
            body = _embedded("img", "image/png", exhibit.png, exhibit.title)
        case Sound():
            body = _embedded("audio controls", "audio/wav", exhibit.wav, exhibit.title) + "</audio>"
        case Listing():
            body = _table(exhibit, is_wide)
    return f"<h2>{_as_html(exhibit.title)}</h2>{body}"


def as_text(listing: Listing) -> list[str]:
    """A line for each row, with the columns aligned. No cell can break a line or steer a terminal."""
    cells = [
        ["".join(c if c.isprintable() else ascii(c)[1:-1] for c in _shown(cell)) for cell in row]
        for row in (listing.columns, *listing.rows)
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def _embedded(tag: str, kind: str, data: bytes, title: str) -> str:
    return f'<{tag} title="{escape(title)}" src="{_address(kind, data)}">'


def _address(kind: str, data: bytes) -> str:
    return f"data:{kind};base64,{b64encode(data).decode()}"


def _table(listing: Listing, is_wide: bool) -> str:
    cells = [cell for row in listing.rows for cell in row]
    # A table of two columns fits any screen.
    is_wide |= any(isinstance(c, Picture | Marked) or (_is_long(c) and " " in str(c)) for c in cells)
    has_blocks = is_wide and len(listing.columns) > 2

    def td(name: str, cell: Any) -> str:
        if isinstance(cell, Picture):
            return f"<td>{_embedded('img', 'image/png', cell.png, cell.title)}</td>"
        named = f' data-name="{escape(str(name))}"' * has_blocks
        long = ' class="long"' * _is_long(cell)
        return f"<td{named}{long}>{_as_html(cell)}</td>"

    rows = [(f"<th>{_as_html(name)}</th>" for name in listing.columns)]
    rows += [(td(*pair) for pair in zip_longest(listing.columns, row, fillvalue="")) for row in listing.rows]
    opening = '<table class="blocks">' if has_blocks else "<table>"
    return opening + "\n".join(f"<tr>{''.join(row)}</tr>" for row in rows) + "</table>"


def _is_long(cell: Any) -> bool:
    return len(_shown(cell)) > _LONG_TEXT


def _as_html(cell: Any) -> str:
    if isinstance(cell, Marked):
        return cell.joined("<mark>{} <small>{}</small></mark>", escape)
    # A browser would break a flag's name at any of its hyphens.
    return re.sub(r"(?<!\S)--[a-z][a-z-]{,30}", r'<span class="flag">\g<0></span>', escape(_shown(cell)))


def _shown(cell: Any) -> str:
    if isinstance(cell, list):
        return ", ".join(map(_shown, cell)) or "none"
    return f"{cell:.4g}" if isinstance(cell, float) else str(cell)
