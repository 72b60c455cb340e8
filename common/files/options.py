"""The flags by which every recipe reads its data. A recipe's settings inherit them."""

from dataclasses import dataclass, field, fields
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal

from msgspec import Meta

from common.runtime.errors import InputError

Header = Literal["auto", "yes", "no"]
SplitRule = Literal["even", "per-class", "per-speaker", "by-text", "none"]


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How files are read. Ordinary files need none of these, and a refusal names the one to add."""

    encoding: str | None = None
    """The encoding of the data's text files, such as cp1252. Default: UTF-8, or what a byte order mark
    says."""
    header: Header = "auto"
    """Whether a table starts with the names of its columns."""
    delimiter: str | None = None
    """The character between a table's cells, or `tab`. Default: the one that splits the rows evenly."""
    quotes: Literal["auto", "csv", "text"] = "auto"
    """Whether double quotes enclose cells, as in CSV, or are part of the text."""
    sheet: str | None = None
    """The sheet to read, where a workbook has several."""
    take_split: Literal["train", "val", "test", "all"] | None = None
    """Which rows to read of a table whose column `split` has several."""
    skip_bad_rows: bool = False
    """Leave out and count the rows that can't be used, such as those without a label."""
    include: tuple[str, ...] = ()
    """Read only the files that match one of these patterns, such as '*.jpg'."""
    exclude: tuple[str, ...] = ()
    """Leave out the files and folders that match one of these patterns, such as '*_mask.png'."""

    def takes(self, path: str) -> bool:
        """Whether --include and --exclude let a file through, given its path below the data's folder."""
        is_included = not self.include or any(matches(path, pattern) for pattern in self.include)
        return is_included and not any(matches(path, pattern) for pattern in self.exclude)

    def reading_key(self) -> dict[str, Any]:
        """For a cache's key: these flags, those of `Splitting`, and all that name a column."""
        shared = {each.name for each in (*fields(Reading), *fields(Splitting))}
        return {name: value for name, value in vars(self).items() if name in shared or "_column" in name}


@dataclass(frozen=True, kw_only=True)
class Splitting:
    """How validation rows are taken from the training data."""

    holdout: Annotated[float, Meta(gt=0, le=0.5)] | None = None
    """Validate on this fraction of the training rows. Default: a small part, if the data has no set to
    score."""
    fold: Annotated[str, Meta(pattern=r"^[1-9][0-9]{0,5}/[1-9][0-9]{0,5}\Z")] | None = None
    """Validate on one of several equal parts of the training rows: 2/5 is the second of five.
    `samestep sweep --folds 5` trains all five."""
    split_seed: Annotated[int, Meta(ge=0)] = 0
    """Chooses the held-out rows, so that a sweep over --seed keeps them."""
    split_duplicates: bool = field(default=False, metadata={"was": True})
    """Let copies of one row be both held out and trained on."""
    split_rule: SplitRule = "even"
    """How the held-out rows are drawn. The rules other than `even` keep the rows of older runs."""

    @property
    def asking_flag(self) -> str | None:
        """The flag that asks for training rows to be held out, if one does."""
        if self.fold and self.holdout:
            raise InputError("give --holdout or --fold, not both")
        return "--fold" if self.fold else "--holdout" if self.holdout else None


def matches(path: str, pattern: str) -> bool:
    """Whether a pattern fits a file's name, a folder above it, or a run of those. Case is ignored."""
    return fnmatchcase(f"/{path}/".casefold(), f"*/{pattern.removeprefix('./').strip('/')}/*".casefold())
