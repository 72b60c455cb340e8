"""Real tokens a second, beside TRL's SFTTrainer. SmolLM2-135M on GSM8K, with 8 chats a step."""

import importlib.util
import json
import statistics
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import transformers

from benchmarks.timed_run import settings_of, timed_steps
from benchmarks.trainer import trainer_rate
from benchmarks.turns import Length, compare
from common.formats.packed_documents import open_documents
from recipes.lm.data import load_sets
from recipes.lm.model import load_tokenizer

_PEERS: dict[str, dict[str, Any]] = {
    "SFTTrainer": {},
    "SFTTrainer, packing": {"packing": True},
    "SFTTrainer, packing, no checkpointing": {"packing": True, "gradient_checkpointing": False},
}
_PEERS_ROWS, _PACKED_LENGTH = 2000, 1024


def race(flags: Sequence[object], length: Length) -> dict[str, float]:
    """A real token is one of a chat, whether it is trained on or not. Without TRL, only ours is timed."""
    config = settings_of("lm", flags)
    documents = open_documents(config.data, config)
    lengths = load_sets(documents, load_tokenizer(config.model), 2048, config)[0]["train"].lengths
    chats = json.loads(json.dumps([{"messages": each.messages} for each in documents.train["train"]()]))

    def theirs(options: dict[str, Any], seed: int) -> float:
        import datasets
        import trl

        # A packed step gets at least the tokens of the others, so that the update weighs no more in it.
        packed_rows = -(-config.global_batch * int(statistics.mean(lengths.tolist())) // _PACKED_LENGTH)
        arguments = trl.SFTConfig(
            tempfile.gettempdir(),  # Nothing is saved.
            per_device_train_batch_size=packed_rows if options else config.global_batch,
            use_cpu=config.device == "cpu",
            bf16=config.precision == "bf16",
            save_strategy="no",
            disable_tqdm=True,
            seed=seed,
            **options,
        )
        datasets.disable_progress_bars()
        trainer = trl.SFTTrainer(
            config.model, arguments, train_dataset=datasets.Dataset.from_list(chats[:_PEERS_ROWS])
        )
        trainer.remove_callback(transformers.PrinterCallback)
        return trainer_rate(trainer, lambda labels: (labels != -100).sum(), length)

    def ours(seed: int) -> float:
        rows, seconds = timed_steps("lm", [*flags, "--seed", seed], length)
        return int(lengths[rows].sum()) / seconds

    peers = {
        name: partial(theirs, options) for name, options in _PEERS.items() if importlib.util.find_spec("trl")
    }
    return compare(peers | {"ours": ours}, length.rounds, "real tokens a second")


def main(data: Path) -> None:
    chats = data / "language/gsm8k-messages/train.jsonl"
    flags = ["--model", "HuggingFaceTB/SmolLM2-135M-Instruct", "--data", chats, "--split-rule", "none"]
    # SFTTrainer's default is bf16, which most processors only emulate, so all compute in fp32.
    race([*flags, "--device", "cpu", "--precision", "fp32", "--global-batch", 8], Length(1, 2, 2))
