"""Applies --freeze, LoRA and --activation-checkpointing in place, finds blocks, and saves adapters."""

import importlib
import logging
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from common.core.buffers import matches
from common.core.exact import seed_alike
from common.core.state import copy_to_cpu
from common.files import revisions
from common.runtime.atomic import write_json
from common.runtime.errors import InputError, suggest
from common.settings import Settings
from common.settings.shared import FineTuning
from common.training.base_weights import BaseWeights, hold_in_half

log = logging.getLogger(__name__)

_ADAPTER = "samestep"
ADAPTER_WEIGHTS = "adapter_model.safetensors"


def adapt_model(
    model: nn.Module,
    settings: Settings,
    head: Sequence[str],
    blocks: Sequence[nn.Module],
    added: Sequence[str] = (),
) -> None:
    """`head`, `blocks` and `added` are the task's."""
    wanted = settings.fine_tuning()
    require_matches([name for name, _ in model.named_parameters()], wanted.freeze, "--freeze")
    if wanted.lora_rank:
        seed_alike(settings.seed, 0, "adapters")
        add_adapters(model, wanted, [*head, *added], blocks)
    if wanted.freeze or wanted.lora_rank:
        _freeze(model, wanted.freeze)
    if wanted.lora_rank:
        _note_base(model, settings, head, blocks, added)
    if wanted.activation_checkpointing:
        require_blocks(blocks, "--activation-checkpointing")
        # The backward pass begins with the last block, so dropping its activations would save nothing.
        for block in blocks[:-1]:
            block.forward = partial(_checkpointed, block.forward)


def _matching(model: nn.Module, patterns: Sequence[str]) -> dict[str, nn.Parameter]:
    """Tied weights have several names, and any of them will do."""
    return {name: p for name, p in model.named_parameters(remove_duplicate=False) if matches(name, patterns)}


def require_trained(model: nn.Module, added: Sequence[str]) -> None:
    for name, parameter in _matching(model, added).items():
        if not parameter.requires_grad:
            raise InputError(
                f"{name} is new, wholly or in some rows, and frozen it would stay untrained. Narrow --freeze."
            )


def _freeze(model: nn.Module, patterns: Sequence[str]) -> None:
    for parameter in _matching(model, patterns).values():
        parameter.requires_grad_(False)
    for module in model.modules():
        own = list(module.parameters(recurse=False))
        if getattr(module, "track_running_stats", False) and own and not any(p.requires_grad for p in own):
            module.eval()
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    if not trained:
        raise InputError("--freeze matches every parameter, so nothing is left to train")
    log.info("training %s of %s parameters", f"{trained:,}", f"{sum(map(torch.numel, model.parameters())):,}")


def _checkpointed(forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments, **keywords)
    # It restores torch's generators for the second pass, so dropout draws the same masks.
    return checkpoint(partial(forward, **keywords), *arguments, use_reentrant=False)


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
            has_layers = any(list(inner.parameters()) for inner in child.children())
            is_composite = has_layers and type(child) not in (nn.ModuleList, nn.Sequential)
            # A Sequential also holds one-off parts, such as a stem.
            is_repeated = isinstance(module, nn.Sequential) and kinds[type(child)] > 1
            is_listed = is_repeated or isinstance(module, nn.ModuleList)
            yield from [child] if is_composite and is_listed else inside(child)

    return list(inside(model))


def require_blocks(blocks: Sequence[nn.Module], flag: str) -> None:
    if not blocks:
        raise InputError(f"{flag} needs a model of repeated blocks, and none are found. See Task.blocks.")


def add_adapters(
    model: nn.Module, wanted: FineTuning, in_full: Sequence[str], blocks: Sequence[nn.Module]
) -> None:
    """Puts LoRA's adapters (Hu et al., 2022) into the model itself, through peft.

    Afterwards only they are trained, and what matches the patterns `in_full`, such as the head.
    """
    try:
        peft = importlib.import_module("peft")
    except ImportError:
        raise InputError("--lora-rank needs the lora extra: pip install peft") from None
    assert wanted.lora_rank
    trained = {parameter for parameter in _matching(model, in_full).values() if parameter.requires_grad}
    layers = {name: model.get_submodule(name) for name in _lora_targets(model, wanted, blocks)}
    targets = [name for name in layers if not (layers[name].weight in trained or matches(name, in_full))]
    if not targets:
        raise InputError("LoRA finds no linear layer or convolution outside the head. See --lora-targets.")
    config = peft.LoraConfig(
        r=wanted.lora_rank,
        lora_alpha=2 * wanted.lora_rank if wanted.lora_alpha is None else wanted.lora_alpha,
        target_modules=targets,
        fan_in_fan_out=any(map(_is_transposed, layers.values())),
    )
    peft.inject_adapter_in_model(config, model, _ADAPTER)
    for parameter in trained:
        parameter.requires_grad_()


def _is_transposed(layer: nn.Module) -> bool:
    """GPT-2's linear layers, which transformers calls Conv1D, hold their weight as inputs by outputs."""
    return type(layer) is getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)


def _is_linear(layer: nn.Module) -> bool:
    """By exact type: MultiheadAttention reads its layer's weight directly, and would pass an adapter by."""
    return type(layer) is nn.Linear or _is_transposed(layer)


def _lora_targets(model: nn.Module, wanted: FineTuning, blocks: Sequence[nn.Module]) -> list[str]:
    # Merging into a weight that is tied to an embedding would change the embedding too.
    tied = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    linear = {n: m for n, m in model.named_modules() if _is_linear(m) and m.weight not in tied}
    convolutions = {n: m for n, m in model.named_modules() if type(m) is nn.Conv2d and m.groups == 1}
    if wanted.lora_targets:
        names = [*linear, *convolutions]
        require_matches(names, wanted.lora_targets, "--lora-targets")
        return [name for name in names if matches(name, wanted.lora_targets)]
    require_blocks(blocks, "LoRA without --lora-targets")
    inside = {module for block in blocks for module in block.modules()}
    found = ([name for name, layer in kind.items() if layer in inside] for kind in (linear, convolutions))
    return next(filter(None, found), [])


def _note_base(
    model: nn.Module,
    settings: Settings,
    head: Sequence[str],
    blocks: Sequence[nn.Module],
    added: Sequence[str],
) -> None:
    """Finds the frozen weights that any machine builds again to the bit, since they come from a file."""
    inside = {module for block in blocks for module in block.modules()}
    # A parameter that is no layer's may be computed, as a ViT's positions are for another image size.
    layers = inside | {module for module in model.modules() if not any(module.children())}
    given = {each for layer in layers for each in layer.parameters(recurse=False) if not each.requires_grad}
    given -= set(_matching(model, [*head, *added, f"*.{_ADAPTER}"]).values())
    # A pass changes such an embedding, frozen or not.
    given -= {layer.weight for layer in layers if getattr(layer, "max_norm", None)}

    owners = Counter[Any](each for module in model.modules() for each in module.parameters(recurse=False))
    linear = [
        each for each in inside if _is_linear(each) and each.weight in given and owners[each.weight] == 1
    ]
    named, grown = dict(model.named_parameters(remove_duplicate=False)), set(_matching(model, added).values())
    source = getattr(model, "name_or_path", "")
    BaseWeights(
        names={name for name, each in named.items() if each in given},
        grown={name for name, each in named.items() if each in grown and each.requires_grad},
        in_half=hold_in_half(model, linear, settings.precision),
        origin=source if source in revisions.loaded() and not settings.init_from else None,
    ).attach(model)


def save_adapter(model: nn.Module, part: str, folder: Path) -> None:
    """Writes all that LoRA has changed, in peft's format. `part` is the task's `exported_part`."""
    network, prefix = cast(Any, model.get_submodule(part)), part and f"{part}."
    base, modules = BaseWeights.of(model), dict(network.named_modules(remove_duplicate=False))
    state = network.state_dict(keep_vars=True)
    own = {name: x for name, x in state.items() if prefix + name not in base.names and isinstance(x, Tensor)}
    adapted, uses = _adapted_layers(network), Counter[Tensor | None](own.values())

    def is_saved_whole(name: str) -> bool:
        """peft gives such a layer a copy, and finds it by its name's end. It loads the rest in place."""
        names = [f"{name}.{last}" for last, _ in modules[name].named_parameters()]
        is_own = bool(names) and all(uses[own.get(each)] == 1 for each in names)
        return is_own and not matches(name, adapted) and sum(f".{name}." in f".{n}." for n in modules) == 1

    settings, of_network = cast(Any, model).peft_config[_ADAPTER], getattr(network, "config", None)
    kind = "SEQ_2_SEQ_LM" if getattr(of_network, "is_encoder_decoder", False) else "CAUSAL_LM"
    config = {
        "peft_type": "LORA",
        "task_type": kind if hasattr(network, "can_generate") and network.can_generate() else None,
        "base_model_name_or_path": base.origin,
        "revision": base.origin and revisions.loaded().get(base.origin),
        **{name: getattr(settings, name) for name in ("r", "lora_alpha", "fan_in_fan_out")},
        "target_modules": list(adapted),
        "modules_to_save": list(filter(is_saved_whole, modules)) or None,
    }
    tensors = {_peft_name(name): each for name, each in own.items()}
    folder.mkdir()
    write_json(folder / "adapter_config.json", config)
    save_file(copy_to_cpu(tensors), folder / ADAPTER_WEIGHTS, {"format": "pt"})


def with_saved_adapter(model: nn.Module, part: str, saved: Mapping[str, Any]) -> dict[str, Any]:
    """The tensors that `save_adapter` has written, under the model's names."""
    names = {name: _peft_name(name.removeprefix(f"{part}.")) for name in model.state_dict()}
    return {name: saved[theirs] for name, theirs in names.items() if theirs in saved}


def _peft_name(name: str) -> str:
    return "base_model.model." + name.replace(f".{_ADAPTER}.", ".")


@contextmanager
def lora_merged(model: nn.Module) -> Iterator[None]:
    """Inside this context, the model has no adapters, and its weights include them, as others load it.

    A weight that is marked `is_spare` is changed in place, which saves a copy.
    """
    adapted, in_half = _adapted_layers(model), BaseWeights.of(model).in_half
    adapters = {layer.base_layer: layer for layer in adapted.values()}
    # Subtracting the adapters again would round, so the weights are put back as they were.
    weights = {layer: layer.weight for layer in (*adapters, *in_half)}
    try:
        with torch.no_grad():
            for layer, weight in weights.items():
                # Half precision would round most of an adapter away, and the GPU may have no room for fp32.
                place = ("cpu", torch.float32) if layer in in_half else (weight.device, weight.dtype)
                merged = weight.to(*place, copy=not hasattr(weight, "is_spare"))
                if layer in adapters:
                    merged += adapters[layer].get_delta_weight(_ADAPTER).to(merged.device)
                layer.weight = nn.Parameter(merged.data, False)
        for name, layer in adapted.items():
            model.set_submodule(name, layer.base_layer)
        yield
    finally:
        for layer, weight in weights.items():
            layer.weight = weight
        for name, layer in adapted.items():
            model.set_submodule(name, layer)


def with_idle_adapters(model: nn.Module, weights: Mapping[str, Any]) -> dict[str, Any]:
    """A plain model's weights, as `model` loads them: under its names, and with adapters that add nothing."""
    adapted, renamed = _adapted_layers(model), {}
    for name, value in weights.items():
        layer, _, last = name.rpartition(".")
        renamed[f"{layer}.base_layer.{last}" if layer in adapted else name] = value
    adapters = {name: each for name, each in model.state_dict().items() if _ADAPTER in name.split(".")}
    return renamed | {name: torch.zeros(each.shape) for name, each in adapters.items()}


def _adapted_layers(model: nn.Module) -> dict[str, Any]:
    return {name: m for name, m in model.named_modules() if _ADAPTER in getattr(m, "lora_A", ())}
