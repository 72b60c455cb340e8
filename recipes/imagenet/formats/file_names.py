"""Finds the image that a table's cell names: with or without its folder and its ending."""

import posixpath

from common.files.splits import split_in
from recipes.imagenet.index import ENDINGS, Index, plain_name


class FileNames:
    def __init__(self, index: Index) -> None:
        self._index = index
        self._rows: dict[str, list[int]] = {}
        for row in range(len(index)):
            parts = self._parts(row)
            # Also with its folder, since every folder may have an image of one name.
            for key in {parts[-1], "/".join(parts[-2:])}:
                self._rows.setdefault(key, []).append(row)

    def rows_for(self, cell: str, folder: str, split: str) -> list[int]:
        """The index's rows that fit best. `folder` is the table's own, below the index's root."""
        written = plain_name(cell.strip().replace("\\", "/").encode(errors="replace").decode())
        wanted = _without_ending(posixpath.normpath(posixpath.join(folder, written))).split("/")
        rows = self._rows.get("/".join(wanted[-2:])) or self._rows.get(wanted[-1], [])
        # Where train/1.jpg is missing, test/1.jpg is another image.
        if stated := _splits_in(written.split("/")[-3:]):
            rows = [row for row in rows if (_splits_in(self._parts(row)) or stated) & stated]
        if len(rows) < 2:
            return rows

        def fit(row: int) -> tuple[int, ...]:
            parts = self._parts(row)
            # Tables are often written on another machine, so the ends of the paths count.
            alike = [ours == theirs for ours, theirs in zip(parts[::-1], wanted[::-1], strict=False)]
            same_ending = posixpath.splitext(self._index.name(row))[1] == posixpath.splitext(written)[1]
            return parts == wanted, [*alike, False].index(False), split in _splits_in(parts), same_ending

        fits = list(map(fit, rows))
        best = max(fits)
        return [row for row, found in zip(rows, fits, strict=True) if found == best]

    def _parts(self, row: int) -> list[str]:
        return _without_ending(plain_name(self._index.name(row))).split("/")


def _without_ending(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith(ENDINGS) else name


def _splits_in(parts: list[str]) -> set[str | None]:
    """Those that a path's folders are named for."""
    return {split_in(part) for part in parts[:-1]} - {None}
