"""Carries a classifier's head over to another list of classes, for `--init-from`."""

import logging
from collections.abc import Mapping, Sequence

from torch import Tensor

log = logging.getLogger(__name__)


def with_known_rows(
    new: Mapping[str, Tensor], classes: Sequence[str], old: Mapping[str, Tensor], known: Sequence[str]
) -> dict[str, Tensor]:
    """The tensors of a head for `classes`, which has each class's row from the old head if that has one.

    Args:
        new: A freshly made model's tensors, by name.
        classes: That model's classes.
        old: The tensors of the trained head alone, under the same names.
        known: The classes that it was trained on.
    """
    rows = {name: row for row, name in enumerate(known)}
    shared = {row: rows[name] for row, name in enumerate(classes) if name in rows}
    if not (shared and old):
        log.warning("--init-from: the run has none of these classes, so the head is new")
        return {}
    log.info("--init-from: the head keeps what it knows of %d of the %d classes", len(shared), len(classes))
    merged = dict(old)
    for name, tensor in old.items():
        # The head's other layers are as wide as the model, and stay whole.
        if tensor.ndim and (len(tensor), len(new[name])) == (len(known), len(classes)):
            merged[name] = new[name].clone()
            merged[name][list(shared)] = tensor[list(shared.values())]
    return merged
