"""Models and tokenizers that are given by a name on the Hugging Face hub, or as a folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import transformers
from huggingface_hub import try_to_load_from_cache

from common.files.digest import digest_files
from common.runtime.errors import Ending, InputError

# Each rank would print a table of the weights that a new head lacks.
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def is_at_hand(source: str | Path, needs_tokenizer: bool = True) -> bool:
    """With all files here, asking the hub would only cost seconds on every rank."""
    if Path(source).is_dir():
        return True
    if str(source).startswith((".", "/")) or Path(source).exists():
        raise InputError(f"{source} is not a folder")

    def has(*names: str) -> bool:
        return any(isinstance(try_to_load_from_cache(str(source), name), str) for name in names)

    has_tokenizer = has("tokenizer.json", "vocab.txt", "vocab.json", "spiece.model")
    return has("model.safetensors", "pytorch_model.bin") and (has_tokenizer or not needs_tokenizer)


def identity(source: str | Path) -> str:
    """A folder is known by its content, so that it may move."""
    if not Path(source).is_dir():
        return str(source)
    return digest_files(sorted(path for path in Path(source).glob("[!.]*") if path.is_file()))


@contextmanager
def loading(source: str | Path, hint: str) -> Iterator[None]:
    try:
        yield
    except (Ending, MemoryError):
        raise
    except Exception as error:  # tokenizers raises no narrower kind.
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"can't load {source}: {cause}\n{hint}.") from None
