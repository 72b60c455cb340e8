"""A pretrained encoder and its tokenizer, loaded through transformers and given a head for a task."""

import copy
import logging
import shlex
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from textwrap import shorten
from typing import Any, Self

import torch
import transformers
from transformers import AutoConfig, PreTrainedTokenizerBase

from common.files import pretrained
from common.files.digest import digest_value
from common.runtime.errors import InputError, suggest
from common.runtime.runs import model_folder
from common.settings import PretrainedEncoder, Settings
from common.text.tagging import MARKED
from common.training import NamedRows, kept_preprocessing, start_from
from common.world import World

log = logging.getLogger(__name__)

TAKE_READY_MASKS = ("bert", "roberta", "xlm-roberta", "distilbert")
"""The kinds of model that take an attention mask of four dimensions as it is."""
_HINT = "--model takes a name on the Hugging Face hub, or a folder that save_pretrained wrote"
_OWN_LIMIT = "pretrained_max_length"
"""The key under which a saved tokenizer keeps the model's limit, once `model_max_length` is the run's."""


class Encoder:
    """A model's name on the Hugging Face hub, or its folder. `tokenizer` is a folder with another one."""

    def __init__(self, source: str | Path, tokenizer: Path | None = None) -> None:
        self.source = str(source)
        with pretrained.loading(self.source, _HINT):
            self._hub = pretrained.hub_options(source)
            self._config = AutoConfig.from_pretrained(self.source, **self._hub)
            self.tokenizer: PreTrainedTokenizerBase = pretrained.load_tokenizer(tokenizer or self.source)
        self.added: list[str] = []
        """The tensors for which the last `with_head` found no weights, wholly or in some rows."""
        self._classes: dict[str, NamedRows] = {}
        self._must_be_whole = False
        self.unused: dict[str, str] = {}
        """For `Task.unused`: the settings that this model can't follow."""
        self.trained_length: int | None = None
        """The --max-length of the run that saved the model, if one did."""
        if own_limit := self.tokenizer.init_kwargs.get(_OWN_LIMIT):
            self.trained_length, self.tokenizer.model_max_length = self.tokenizer.model_max_length, own_limit
        if self.tokenizer.pad_token_id is None:
            if self.tokenizer.eos_token is None:
                raise InputError(f"{source}'s tokenizer has neither a padding token nor an end token")
            # A decoder such as GPT-2 reads the last token that is not padding, and counts from the left.
            self.tokenizer.pad_token, self.tokenizer.padding_side = self.tokenizer.eos_token, "right"

    @classmethod
    def of_run(cls, model: str, settings: Settings, world: World) -> Self:
        """Opens --init-from, or else --model. A fork gets its parent's tokenizer. Call it on all ranks."""
        source = settings.init_from
        if source and not (source / "config.json").exists():
            source = model_folder(source)
        encoder = cls(source or model, kept_preprocessing(settings, world))
        if source:
            encoder.unused["model"] = "--init-from gives the model"
        return encoder

    def as_it_is(self, options: PretrainedEncoder, per_token: bool = False) -> list[str]:
        """Returns the model's classes under the data's names. From now on, `with_head` adds no weights."""
        self._must_be_whole, own = True, _classes(self._config)
        # The two kinds of head have the same tensors.
        other, recipe = ("Sequence", "bert") if per_token else ("Token", "tagging")
        if any(name.endswith(f"For{other}Classification") for name in self._config.architectures or ()):
            raise InputError(
                f"{self.source} is for {other.lower()} classification, as the {recipe} recipe is"
            )
        kinds = [(per_token and (tag := MARKED.fullmatch(name)) and tag[2]) or name for name in own]
        renamed = {}
        for text in options.rename_classes:
            old, _, renamed[old] = text.partition("=")
            if not renamed[old]:
                raise InputError(
                    f"--rename-classes takes the model's name, = and the data's, and not {text!r}"
                )
            if old not in kinds:
                choices = suggest(old, dict.fromkeys(kinds))
                raise InputError(f"--rename-classes: {self.source} has no class {old!r}. {choices}")
        names = [n.removesuffix(kind) + renamed.get(kind, kind) for n, kind in zip(own, kinds, strict=True)]
        if twice := [name for name, count in Counter(names).items() if count > 1]:
            raise InputError(f"two classes of {self.source} would be called {twice[0]!r}")
        self._config.id2label = dict(enumerate(names))
        return names

    @property
    def problem_type(self) -> str | None:
        """What the model's configuration says that its head was trained for."""
        return getattr(self._config, "problem_type", None)

    def identity(self) -> str:
        """For `Task.inputs`: the model's name, or a digest of its folder."""
        return pretrained.identity(self.source)

    def fitting_length(self, wanted: int) -> int:
        """Returns --max-length, or the model's own limit if that is lower."""
        positions = max(getattr(self._config, "max_position_embeddings", 0), 0)
        most = min(self.tokenizer.model_max_length, positions or wanted)
        if wanted > most:
            self.unused["max_length"] = f"{self.source} takes at most {most} tokens"
            log.info("%s", self.unused["max_length"])
        if wanted <= (special := self.tokenizer.num_special_tokens_to_add(pair=True)):
            raise InputError(f"--max-length {wanted} leaves no room for text beside {special} special tokens")
        return int(min(wanted, most))

    def with_head(
        self, kind: Any, classes: Sequence[str] | None = None, dropout: float | None = None, **options: Any
    ) -> Any:
        """Loads the model in training mode. A class that its head knows by name keeps its weights.

        Args:
            kind: One of transformers' classes, such as AutoModelForTokenClassification.
            classes: The names of the head's outputs, if the task has any.
            dropout: Replaces every dropout rate of the model.
            options: Further changes to the model's configuration.
        """
        if classes is not None:
            options["id2label"] = dict(enumerate(classes))
            options["label2id"] = {name: number for number, name in enumerate(classes)}
        # Each architecture has its own names for these.
        rates = [name for name, rate in self._config.to_dict().items() if _is_dropout(name, rate)]
        if not rates:
            self.unused["dropout"] = f"{self.source} names no dropout rate"
        if dropout is not None:
            options |= dict.fromkeys(rates, dropout)
        if getattr(self._config, "pad_token_id", None) is None:
            options["pad_token_id"] = self.tokenizer.pad_token_id
        model, report = self._load(kind, **options)
        rows = self._classes = {} if classes is None else _class_rows(model)
        known, new_rows = _classes(self._config), []
        has_head = rows and not set(rows["classes"].tensors) <= set(report["missing_keys"])
        if has_head and _classes(model.config) != known:
            # transformers goes by shape alone, so it has dropped that head, or loaded it in the wrong order.
            model = kind.from_config(model.config, dtype=torch.float32)
            own, report = self._load(kind)
            new_rows = start_from(model, own.state_dict(), self.source, rows, {"classes": known})
        self.added = _unloaded(report)
        if self._must_be_whole and (lacking := self.added + new_rows):
            raise InputError(
                f"{self.source} has no weights for {_layers(lacking)}, so it must be trained first"
            )
        if dropped := report["unexpected_keys"]:
            log.info("%s: the model has no place for %s", self.source, _layers(dropped))
        if self.added:
            log.info("%s: new weights are made for %s", self.source, _layers(self.added))
        self.added += new_rows
        return model.train()

    def task_fields(self, model: Any, max_length: int) -> dict[str, Any]:
        """The fields of a `Task` by which --init-from, --fork, --head-lr and LoRA know this model."""
        return {
            "head": head_of(model),
            "named_rows": self._classes,
            "added": self.added,
            "baseline": not self.added,
            "loads_init_from": True,
            "save_preprocessing": partial(save_preprocessing, model, self.tokenizer, max_length),
        }

    def _load(self, kind: Any, **options: Any) -> tuple[Any, dict[str, Any]]:
        """Also returns transformers' report of the tensors that it has not loaded."""
        options |= {"dtype": torch.float32, "ignore_mismatched_sizes": True, **self._hub}
        with pretrained.loading(self.source, _HINT):
            model, report = kind.from_pretrained(self.source, output_loading_info=True, **options)
        body = (name for name in _unloaded(report) if name.startswith(f"{model.base_model_prefix}."))
        pretrained.require_weights(self.source, [name for name in body if "pooler" not in name])
        return model, report


def renaming_advice(classes: Sequence[str]) -> str:
    """For an error that says that the data has a class which a pretrained model lacks."""
    return (
        f"Its own are {shorten(', '.join(classes), 300)}. If the data calls them otherwise, say so:"
        f" --rename-classes {' '.join(shlex.quote(f'{name}=NAME') for name in classes[:4])}"
    )


def _unloaded(report: dict[str, Any]) -> list[str]:
    return sorted([*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])])


def _layers(tensors: Sequence[str]) -> str:
    return ", ".join(sorted({".".join((name.rpartition(".")[0] or name).split(".")[:2]) for name in tensors}))


def _classes(config: Any) -> list[str]:
    return [str(name) for _, name in sorted(config.id2label.items())]


def _class_rows(model: Any) -> dict[str, NamedRows]:
    """Finds the tensors that have a row for each class."""
    # Names differ between architectures, and a hidden layer may be as wide as the classes are many.
    config = copy.deepcopy(model.config)
    config.id2label = {number: str(number) for number in range(config.num_labels + 1)}
    with torch.device("meta"):
        wider = type(model)(config).state_dict()
    tensors = [name for name, tensor in model.state_dict().items() if tensor.shape != wider[name].shape]
    return {"classes": NamedRows(_classes(model.config), tensors, _saved_classes)}


def _saved_classes(folder: Path) -> list[str]:
    with pretrained.loading(folder, "A saved model names its classes in config.json"):
        return _classes(AutoConfig.from_pretrained(folder, local_files_only=True))


def _is_dropout(name: str, value: object) -> bool:
    return ("dropout" in name or name.endswith("pdrop")) and type(value) in (int, float)


def head_of(model: Any) -> list[str]:
    """For `Task.head`: all that is not the encoder."""
    return [name for name, _ in model.named_children() if name != model.base_model_prefix]


def save_model(model: Any, tokenizer: PreTrainedTokenizerBase, max_length: int, folder: Path) -> None:
    """For `Task.export`: writes a folder that transformers opens."""
    model.save_pretrained(folder)
    save_tokenizer(tokenizer, max_length, folder)


def save_preprocessing(model: Any, tokenizer: PreTrainedTokenizerBase, max_length: int, folder: Path) -> None:
    """Saves the tokenizer, and the configuration, which names the classes."""
    model.config.save_pretrained(folder)
    save_tokenizer(tokenizer, max_length, folder)


def save_tokenizer(tokenizer: PreTrainedTokenizerBase, max_length: int, folder: Path) -> None:
    """Saves it with the run's length limit, so that `truncation=True` cuts a text where training did."""
    saved = copy.copy(tokenizer)
    saved.init_kwargs = tokenizer.init_kwargs | {_OWN_LIMIT: tokenizer.model_max_length}
    saved.init_kwargs["model_max_length"] = saved.model_max_length = max_length
    saved.save_pretrained(folder)


def digest_tokenizer(tokenizer: PreTrainedTokenizerBase) -> str:
    """For a cache's key: all that decides which tokens a text gets."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = backend.to_str() if backend else [tokenizer.get_vocab(), repr(tokenizer.init_kwargs)]
    kind = type(tokenizer).__name__
    return digest_value([transformers.__version__, kind, tokenizer.truncation_side, rules])
