"""Finds the parts of any model: its blocks, its hidden matrices, and what a pattern names."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase

from torch import nn

from common.runtime.errors import InputError, suggest

_LISTS = (nn.ModuleList, nn.Sequential)


def matches(name: str, patterns: Iterable[str]) -> bool:
    """A pattern that matches a module's name also matches everything inside that module."""
    return any(fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*") for pattern in patterns)


def require_matches(names: Sequence[str], patterns: Iterable[str], flag: str) -> None:
    """A mistyped pattern would otherwise do nothing, without a word."""
    for pattern in patterns:
        if not any(matches(name, [pattern]) for name in names):
            tops = dict.fromkeys(".".join(name.split(".")[:2]) for name in names)
            raise InputError(f"{flag}: nothing in the model matches {pattern!r}. {suggest(pattern, tops)}")


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """The outermost composite modules that stand in a list, such as a Transformer's layers."""
    kinds = Counter(map(type, model.modules()))

    def inside(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            is_composite = type(child) not in _LISTS and any(map(_has_parameters, child.children()))
            # A Sequential also holds one-off parts, such as a stem.
            is_listed = isinstance(module, nn.ModuleList) or (
                isinstance(module, _LISTS) and kinds[type(child)] > 1
            )
            yield from [child] if is_composite and is_listed else inside(child)

    return list(inside(model))


def require_blocks(blocks: Sequence[nn.Module], flag: str) -> None:
    if not blocks:
        raise InputError(f"{flag} needs a model of repeated blocks, and none are found. See Task.blocks.")


def depths_below_top(model: nn.Module, blocks: Sequence[nn.Module]) -> dict[nn.Parameter, int]:
    """0 for what comes after the last block, 1 for that block, and so on down to the embeddings."""
    levels = {parameter: level for level, block in enumerate(blocks, 1) for parameter in block.parameters()}
    depths, level = {}, 0
    for parameter in model.parameters():
        # What stands between two blocks counts to the one before it.
        level = levels.get(parameter, level + 1 if level == len(blocks) else level)
        depths[parameter] = len(blocks) + 1 - level
    return depths


def hidden_matrices(model: nn.Module) -> set[nn.Parameter]:
    """The weights that map features to features: no embedding, and no filter on pixels or on one channel."""
    matrices, tables = set(), set[nn.Parameter]()
    for module in model.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag | nn.LayerNorm):
            tables.update(module.parameters())
        for name, parameter in module.named_parameters(recurse=False):
            if "weight" in name and parameter.ndim >= 2 and (parameter.ndim == 2 or parameter.shape[1] > 4):
                matrices.add(parameter)
    return matrices - tables


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None
