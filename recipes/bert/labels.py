"""Works out from the training data what the labels are, and turns labels into targets."""

import re
import unicodedata
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common.files.header import is_number
from common.runtime.errors import InputError, suggest
from recipes.bert.config import Kind
from recipes.bert.formats.examples import Examples

_SEPARATORS = "|;,"
_SWITCHES = {"0": 0, "1": 1, "false": 0, "true": 1}


@dataclass(frozen=True)
class Labels:
    """Saved with the model, so that other data gets the same class numbers."""

    kind: Kind
    names: list[str]
    """One for each output of the model."""
    switches: bool = False
    """Multi-label data has a 0 or 1 for each name, instead of listing names."""

    def encode(self, examples: Examples) -> NDArray[Any]:
        """A class number for each row, or a row of floats."""
        if self.kind == "regression":
            return np.array(_numbers(examples), dtype=np.float32)[:, None]
        ids = {name: index for index, name in enumerate(self.names)}

        def id_of(name: str, row: int) -> int:
            if name not in ids:
                raise InputError(
                    f"{examples.where(row)}: the training data has no label {name!r}. {suggest(name, ids)}"
                )
            return ids[name]

        if self.kind == "classification":
            return np.array(
                [id_of(name, row) for row, name in enumerate(_single_names(examples))], dtype=np.int64
            )
        targets = np.zeros((len(examples.labels), len(ids)), dtype=np.float32)
        for row, cells in enumerate(examples.labels):
            names = _listed_names(cells)
            if not self.switches:
                targets[row, [id_of(name, row) for name in names]] = 1
            elif len(names) == len(ids) and set(names) <= _SWITCHES.keys():
                targets[row] = [_SWITCHES[name] for name in names]
            else:
                raise InputError(
                    f"{examples.where(row)}: expected a 0 or 1 for each of {len(ids)} labels, not {cells}"
                )
        return targets

    def decode(self, target: NDArray[Any]) -> str | float | list[str]:
        """A target or a prediction as the data would write it: a name, a score or a list of names."""
        if self.kind == "classification":
            return self.names[int(target)]
        if self.kind == "regression":
            return float(str(np.float32(target[0])))  # 3.8, and not float32's 3.799999952
        return [name for name, present in zip(self.names, target, strict=True) if present]


def learn_labels(examples: Examples, task: Kind | None) -> Labels:
    """Builds the label map from the training set. Without a `task`, the labels decide which it is."""
    kind = task or _find_kind(examples)
    if kind == "regression":
        return Labels(kind, ["score"])
    if kind == "multi-label":
        if len(examples.columns.labels) > 1:
            return Labels(kind, examples.columns.labels, switches=True)
        listed = [_listed_names(cells) for cells in examples.labels]
        found = {name for names in listed for name in names}
        if found <= _SWITCHES.keys() and len(set(map(len, listed))) == 1 and len(listed[0]) > 1:
            return Labels(kind, [str(index) for index in range(len(listed[0]))], switches=True)
    else:
        found = set(_single_names(examples))
    if len(found) < 2:
        raise InputError(
            f"{examples.where(0)}: the training data needs at least two labels, but has {list(found)}"
        )
    by_value = all(is_number(name) and "," not in name for name in found)
    return Labels(kind, sorted(found, key=lambda name: (float(name) if by_value else 0, name)))


def _find_kind(examples: Examples) -> Kind:
    """Where the labels could be read in two ways, the user must choose."""
    if any(len(cells) > 1 or isinstance(cells[0], list) for cells in examples.labels):
        return "multi-label"
    names = _single_names(examples)
    distinct = dict.fromkeys(names)

    def refuse(name: str, doubt: str) -> InputError:
        return InputError(f"{examples.where(names.index(name))}: the label {name!r} {doubt}")

    words = [name for name in distinct if not is_number(name)]
    if not words:
        if (name := next((name for name in distinct if "," in name), None)) and not examples.semicolons:
            raise refuse(name, "may be a number or a list. Say --task regression or --task multi-label.")
        if not all(re.fullmatch(r"[-+]?\d+", name) for name in distinct):
            return "regression"
        if len(distinct) > max(20, len(names) // 4):
            raise refuse(
                names[0],
                f"is one of {len(distinct)} numbers. Say --task regression or --task classification.",
            )
        return "classification"
    if sum(map(is_number, names)) > len(names) / 2:
        raise refuse(words[0], "is not a number, as the others are. Mend it, or say --task classification.")
    folded: dict[str, str] = {}
    for name in distinct:
        loose = unicodedata.normalize("NFKC", name).casefold().removesuffix(".")
        if (twin := folded.setdefault(loose, name)) != name:
            raise refuse(
                name, f"may be {twin!r} in another case or spelling. Mend it, or say --task classification."
            )
        parts = _listed_names([name])
        if len(parts) > 1 and (name.startswith("[") or any(part in distinct for part in parts)):
            raise refuse(name, "may be a list of labels. Say --task multi-label or --task classification.")
    return "classification"


def _name(cell: Any) -> str:
    """One spelling for what formats store differently: 1, 1.0 and "1", or true and "TRUE"."""
    text = unicodedata.normalize("NFC", str(cell).strip())
    if is_number(plain := unicodedata.normalize("NFKC", text)):
        text = plain  # Full-width digits
    if text.lower() in ("true", "false"):
        return text.lower()
    if re.fullmatch(r"-?\d(\.\d+)?[eE]\+?0?\d", text) and float(text).is_integer():
        return str(int(float(text)))  # numpy.savetxt writes 1 as 1.000e+00.
    return text.partition(".")[0] if re.fullmatch(r"-?\d+\.0+", text) else text


def _single_names(examples: Examples) -> list[str]:
    for row, cells in enumerate(examples.labels):
        if len(cells) > 1 or isinstance(cells[0], list | dict):
            raise InputError(f"{examples.where(row)}: expected one label, not {cells}")
    return [_name(cells[0]) for cells in examples.labels]


def _listed_names(cells: list[Any]) -> list[str]:
    """From several columns, a list, or a text such as `a|b` or pandas' `['a', 'b']`."""
    if len(cells) > 1:
        return [_name(cell) or "0" for cell in cells]
    if isinstance(cells[0], list):
        return list(map(_name, cells[0]))
    parts = re.split(f"[{_SEPARATORS}]", str(cells[0]).strip().removeprefix("[").removesuffix("]"))
    return [name for part in parts if (name := _name(part.strip().strip("'\"")))]


def _numbers(examples: Examples) -> list[float]:
    names = _single_names(examples)
    with_comma = [row for row, name in enumerate(names) if "," in name]
    grouped = (
        all(re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", names[row]) for row in with_comma)
        and not examples.semicolons
    )
    if with_comma and (grouped or any("." in name for name in names)):
        row = with_comma[0]
        raise InputError(
            f"{examples.where(row)}: the comma in {names[row]!r} may mark decimals or thousands; remove it"
        )
    for row, name in enumerate(names):
        if not is_number(name) or abs(float(name.replace(",", "."))) > 1e30:
            raise InputError(f"{examples.where(row)}: regression needs a number as the label, not {name!r}")
    return [float(name.replace(",", ".")) for name in names]
