"""The measuring parts of `python -m benchmarks.gpu`: the recipes at their real sizes, with default flags."""

import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks import bert, lm, quick, resnet, sharding, speech, stand_ins, translation
from benchmarks.timed_run import settings_of
from benchmarks.turns import Length, compare
from common.cli.options import read_command
from common.data.environment import allowed_cores
from common.images import PackOptions
from common.images.sets import pack
from common.runtime.errors import InputError, Stopped
from common.runtime.runs import logged_lines
from common.training.hardware import configure
from common.world import choose_device

Figure = tuple[str, str, str, str]
"""What was measured, its rate, its ratio, and the target for that on one H100."""


@dataclass(frozen=True)
class Workloads:
    """Each recipe's flags, on generated data. A `small` one is for a rehearsal."""

    folder: Path
    small: bool

    @property
    def cards(self) -> int:
        return 2 if self.small else torch.cuda.device_count()

    @property
    def device(self) -> list[object]:
        # A rehearsal is given what a GPU gets by default.
        return (
            ["--device", "cpu", "--precision", "bf16", "--workers", 1] if self.small else ["--device", "cuda"]
        )

    def length(self, real: Length) -> Length:
        return Length(1, 2, 1) if self.small else real

    def imagenet(self, data: Path | str) -> list[object]:
        sizes = ["--model", "resnet18", "--image-size", 32, "--global-batch", 16] * self.small
        return [*self.device, "--data", data, "--lr", 0.01, "--drop-last", *sizes]

    def bert(self) -> list[object]:
        sizes = {"hidden_size": 96, "num_hidden_layers": 1, "intermediate_size": 96} if self.small else {}
        model = stand_ins.write_encoder(self.folder / "encoder", **sizes)
        data = stand_ins.write_reviews(self.folder / "reviews.csv", 500 if self.small else 20_000)
        return [*self.device, "--model", model, "--data", data]

    def translation(self) -> list[object]:
        data = stand_ins.write_parallel(self.folder, 500 if self.small else 40_000)
        # Seq2SeqTrainer pads a whole step at once, and the preset's 25,000 tokens would not fit a card so.
        sizes = ["--preset", "laptop", "--layers", 1] if self.small else ["--max-tokens", 8192]
        return [*self.device, "--data", data, "--src", "en", "--tgt", "de", *sizes]

    def tacotron2(self) -> list[object]:
        data = stand_ins.write_speech(self.folder, 8 if self.small else 600)
        return [*self.device, "--data", data, *[*speech.SMALL, "--global-batch", 2] * self.small]

    def scalable(self) -> Iterator[tuple[str, list[object]]]:
        yield "imagenet", self.imagenet("synthetic")
        yield "bert", self.bert()
        yield "translation", self.translation()


def figures(rates: Mapping[str, float], unit: str, targets: Mapping[str, str]) -> Iterator[Figure]:
    """Each rate beside the first."""
    first = next(iter(rates.values()))
    for name, rate in rates.items():
        yield (
            name.strip(),
            f"{rate:,.0f} {unit} a second",
            f"{rate / first:.2f}",
            targets.get(name.strip(), ""),
        )


def resnet_part(work: Workloads) -> Iterator[Figure]:
    photos = stand_ins.write_photos(work.folder / "photos", 24 if work.small else 1000)
    pack(PackOptions(data=photos, out=work.folder / "shards", max_size=400))
    flags, shards = work.imagenet(photos), ["--data", work.folder / "shards"]
    sources: dict[str, Sequence[object]] = {
        "from the folder": [],
        "from the folder, --micro-batches 1": ["--micro-batches", 1],
        "from shards": shards,
        "from shards, --gpu-decode": [*shards, "--gpu-decode"],
        "synthetic": ["--data", "synthetic"],
    }
    # Workers load two batches each ahead, which the warm-up must use up.
    warm_up = 2 * max(1, settings_of("imagenet", flags).workers)
    rates = resnet.race(flags, sources, work.length(Length(warm_up, 45, 1)))
    yield from figures(rates, "images", {"ours, from the folder": "1.5"})
    yield "shards over synthetic", "", f"{rates['ours, from shards'] / rates['ours, synthetic']:.2f}", "0.9"


def bert_part(work: Workloads) -> Iterator[Figure]:
    options = ["", "--no-pack", "--varlen", "--group-by-length"]
    yield from figures(bert.race(work.bert(), options, work.length(Length(40, 50, 2))), "rows", {"ours": "2"})


def translation_part(work: Workloads) -> Iterator[Figure]:
    rates = translation.race(work.translation(), work.length(Length(40, 50, 2)))
    yield from figures(rates, "target tokens", {"ours": "1.5"})


def speech_part(work: Workloads) -> Iterator[Figure]:
    # Two epochs of warm-up meet every shape, for which graphs are then captured.
    rates = speech.race(work.tacotron2(), [""], work.length(Length(18, 5, 1)))
    yield from figures(rates, "frames", {"ours": "3"})


def lm_part(work: Workloads) -> Iterator[Figure]:
    """Fine-tuning beside TRL, where that is installed, and the steps of the `gpt2` preset."""
    sizes = {"hidden_size": 72, "num_hidden_layers": 1, "intermediate_size": 72} if work.small else {}
    model = stand_ins.write_decoder(work.folder / "decoder", **sizes)
    chats = stand_ins.write_chats(work.folder / "chats.jsonl", 100 if work.small else 7000)
    flags = [*work.device, "--model", model, "--data", chats, "--global-batch", 2 if work.small else 32]
    rates = lm.race(flags, work.length(Length(30, 30, 2)))
    yield from figures(rates, "real tokens", {"ours": "1.3, and level with packing"})

    documents = stand_ins.write_documents(work.folder / "documents.jsonl", 20 if work.small else 5000)
    flags = [
        *work.device,
        "--preset",
        "gpt2",
        "--data",
        documents,
        "--tokenizer",
        model,
        "--micro-batches",
        2,
    ]
    flags += (
        ["--layers", 1, "--width", 24, "--max-length", 32, "--global-batch", 4]
        if work.small
        else ["--global-batch", 16]
    )
    options = {f"gpt2 {more}": [*flags, *more.split()] for more in ("", "--compile", "--compile --exact")}
    length = settings_of("lm", flags).max_length
    yield from figures(
        {name: rate * length for name, rate in race_commands("lm", options, work).items()}, "tokens", {}
    )


def quick_part(work: Workloads) -> Iterator[Figure]:
    data = os.environ.get("SAMESTEP_BENCHMARK_DATA")
    for name, score in quick.scores(Path(data) if data else None, work.device, work.small):
        yield name if data else f"{name}, on the demo", score, "", ""


def compile_part(work: Workloads) -> Iterator[Figure]:
    for recipe, flags in work.scalable():
        options = {recipe: flags, f"{recipe} --compile": [*flags, "--compile"]}
        yield from figures(race_commands(recipe, options, work), "rows", {})


def graphs_part(work: Workloads) -> Iterator[Figure]:
    """On one card and on all, with one step size. The usual shapes are captured during the warm-up."""
    for recipe, flags in [*work.scalable(), ("tacotron2", work.tacotron2())]:
        length = Length(18, 18, 1) if recipe == "tacotron2" else Length(60, 60, 1)
        for cards in sorted({1, work.cards}):
            spread, name = [*flags, "--nproc", cards], f"{recipe} on {cards}"
            options = {f"{name}, eager": [*spread, "--no-cuda-graphs"], f"{name}, graphs": spread}
            yield from figures(race_commands(recipe, options, work, length), "rows", {})


def exact_part(work: Workloads) -> Iterator[Figure]:
    """On all cards, with one micro-batch for each, so that the cost includes that of the ordered sum."""
    for recipe, flags in work.scalable():
        flags = on_cards(recipe, flags, work.cards)
        options = {f"{recipe} on {work.cards}": flags, f"{recipe} --exact": [*flags, "--exact"]}
        yield from figures(race_commands(recipe, options, work), "rows", {f"{recipe} --exact": "0.85"})


def scaling_part(work: Workloads) -> Iterator[Figure]:
    """Each card keeps one card's work, so the step grows with their number."""
    if work.cards == 1:
        yield "not measured: there is one GPU", "", "", ""
        return
    for recipe, flags in work.scalable():
        options = {f"{recipe} on {cards}": on_cards(recipe, flags, cards) for cards in (1, work.cards)}
        one, many = (rates := race_commands(recipe, options, work)).values()
        yield from figures(rates, "rows", {})
        yield f"{recipe}: scaling efficiency", f"{many / (work.cards * one):.0%}", "", ""


def shard_part(work: Workloads) -> Iterator[Figure]:
    """BERT-base on all cards. On one card FSDP shards nothing, and this shows only what it costs."""
    flags = [*work.bert(), "--global-batch", 32 * work.cards, "--precision", "bf16"]
    peaks = sharding.peak_memory(flags, work.cards)
    for name, of_ranks in peaks.items():
        ratio = max(of_ranks) / max(peaks["unsharded"])
        yield f"{name} on {work.cards}: peak memory", f"{max(of_ranks):,.0f} MiB", f"{ratio:.2f}", ""
    rates = sharding.race(flags, work.cards, work.length(Length(10, 50, 1)))
    yield from figures({name: rate / 60 for name, rate in rates.items()}, "rows", {"--shard": "0.9"})


def on_cards(recipe: str, flags: Sequence[object], cards: int) -> list[object]:
    settings: Any = read_command(f"recipes.{recipe}", list(map(str, flags)))
    flag, size = (
        ("--max-tokens", settings.max_tokens)
        if settings.max_tokens
        else ("--global-batch", settings.global_batch)
    )
    return [*flags, flag, size * cards, "--micro-batches", cards, "--nproc", cards]


def race_commands(
    recipe: str, options: Mapping[str, Sequence[object]], work: Workloads, length: Length | None = None
) -> dict[str, float]:
    length = work.length(length or Length(30, 60, 1))
    contenders = {name: partial(rate_of_command, recipe, flags, length) for name, flags in options.items()}
    return compare(contenders, length.rounds, "rows a second")


def rate_of_command(recipe: str, flags: Sequence[object], length: Length, seed: int) -> float:
    """Rows a second as the run logs them, in processes of its own, since --exact sets torch up for good."""
    with tempfile.TemporaryDirectory() as out:
        own = ["--out", out, "--seed", seed, "--max-steps", 10_000]
        own += [] if "synthetic" in flags else ["--eval-every", 10_000]  # Noise has no validation set.
        own += ["--log-every", length.warm_up, "--stop-at", length.warm_up + length.steps]
        words = [sys.executable, "-m", "common.cli", "train", recipe, *map(str, [*flags, *own])]
        ended = subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        if ended.returncode != Stopped.status:
            sys.exit(f"{' '.join(words)} ended with status {ended.returncode}:\n{ended.stdout}")
        # So that the rate of a run that has fallen back is not taken for that of graphs in silence.
        print(*re.findall(".*without CUDA graphs.*\n", ended.stdout), sep="", end="")
        logged: list[Any] = list(map(json.loads, logged_lines(Path(out) / "metrics.jsonl")))
    timed = [entry for entry in logged if entry["step"] > length.warm_up]
    seconds = [1 / entry["steps_per_second"] for entry in timed]  # The intervals have equally many steps.
    return sum(entry["rows_per_second"] * taken for entry, taken in zip(timed, seconds, strict=True)) / sum(
        seconds
    )


PARTS = {
    "resnet": resnet_part,
    "bert": bert_part,
    "translation": translation_part,
    "speech": speech_part,
    "lm": lm_part,
    "quick": quick_part,
    "compile": compile_part,
    "graphs": graphs_part,
    "exact": exact_part,
    "scaling": scaling_part,
    "shard": shard_part,
}


def describe_machine(rehearses: bool) -> str:
    cards = "A rehearsal on the CPU at tiny sizes, whose figures mean nothing"
    if not rehearses:
        name = torch.cuda.get_device_name(choose_device("cuda"))
        cards = f"{torch.cuda.device_count()} x {name}, in {settings_of('mnist', []).precision}"
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    return f"{cards}; {allowed_cores()} cores; Python {platform.python_version()}, {versions}"


def main(part: str, output: Path, rehearses: bool) -> None:
    if part == "machine":
        print(describe_machine(rehearses))
        return
    configure(None, exact=False)  # For the peers too.
    warnings.filterwarnings("error", "--gpu-decode failed")  # The fallback's rate is not nvJPEG's.
    with tempfile.TemporaryDirectory() as folder, output.open("w") as file:
        for figure in PARTS[part](Workloads(Path(folder), rehearses)):
            print(json.dumps(figure), file=file, flush=True)


if __name__ == "__main__":
    try:
        main(sys.argv[1], Path(sys.argv[2]), "--rehearse" in sys.argv)
    except InputError as error:
        sys.exit(f"error: {error}")
