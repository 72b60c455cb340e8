import re
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import pytest

from common.cli.flags import GROUPS, read_flags
from common.cli.options import parse_flags, training_settings
from common.runtime.errors import InputError
from common.settings import EvalSettings, Settings, flag
from common.settings.config_file import write_config
from common.settings.kinds import flag_names, seconds
from support import run, samestep


def settings(*flags):
    return training_settings("recipes.bert", list(map(str, flags)))


def test_the_default_preset_depends_on_data():
    standard = settings("--data", "glue/RTE")
    assert (standard.preset, standard.lr, standard.global_batch, standard.epochs) == ("base", 2e-5, 32, 3)
    assert settings().preset == settings("--data", "glue/RTE", "--preset", "laptop").preset == "laptop"


def test_a_file_overrides_the_preset_and_flags_override_the_file(tmp_path):
    (tmp_path / "a.toml").write_text('preset = "base"\nlr = 1\nseed = 5\nmax-steps = 9\n')
    chosen = settings("--config", tmp_path / "a.toml", "--seed", 6)
    assert (chosen.preset, chosen.lr, chosen.seed, chosen.max_steps, chosen.epochs) == ("base", 1, 6, 9, None)
    chosen = settings("--config", tmp_path / "a.toml", "--epochs=2", "--max-tokens", 500)
    assert (chosen.epochs, chosen.max_steps, chosen.max_tokens, chosen.global_batch) == (2, None, 500, None)


def test_a_runs_config_comes_back_without_the_invocations_settings(tmp_path):
    flags = ["--data", tmp_path, "--max-steps", 7, "--warmup-steps", 2, "--betas", 0.8, 0.9, "--trace"]
    write_config(tmp_path / "config.toml", settings(*flags, "--nproc", 3, "--stop-at", 5, "--out", "x"))
    assert settings("--config", tmp_path / "config.toml") == settings(
        *flags, "--config", tmp_path / "config.toml"
    )
    assert settings("--config", tmp_path / "config.toml").lasting() == settings(*flags).lasting()
    assert settings("--config", tmp_path / "config.toml").stop_at is None


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("epoch = 3", "no setting 'epoch'. Did you mean 'epochs'"),
        ('lr = "fast"', "lr can't be 'fast'"),
        ("global_batch = 0", "global_batch can't be 0"),
        ("epochs = 1\nmax_steps = 2", "not both"),
        ("lr = ", "not valid TOML"),
    ],
)
def test_a_bad_config_file_is_named(tmp_path, content, message):
    (tmp_path / "a.toml").write_text(content)
    with pytest.raises(InputError, match=f"a.toml.*{message}"):
        settings("--config", tmp_path / "a.toml")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--epoch 1", "there is no flag --epoch. Did you mean '--epochs'"),
        ("--build-only", "there is no flag"),
        ("stray --lr 1", "expected a flag"),
        ("--epochs 1.5", "--epochs takes N, and not '1.5'"),
        ("--epochs", "--epochs takes N, and not 0 values"),
        ("--lr None", "--lr takes X"),
        ("--lr -1", "--lr can't be -1"),
        ("--betas 0.9", "--betas takes X X"),
        ("--optimizer adam", r"takes adamw\|sgd"),
        ("--trace False", "takes no value"),
        ("--preset labtop", "Did you mean 'laptop'"),
        ("--exact", "--exact needs --micro-batches"),
        ("--exact --micro-batches 2 --compile", "refuses --compile"),
        ("--epochs 1 --max-steps 2", "not both"),
        ("--nproc 0", "--nproc can't be 0"),
        ("--lr nan", "--lr can't be nan"),
        ("--launcher python --nproc 2", "runs one process"),
        ("--micro-batches 2 --device-batch 4", "more than --device-batch"),
        ("--time-limit soon", "not a duration"),
        ("--config nowhere.toml", "nowhere.toml: No such file"),
        ("--fork nowhere", "nowhere was not written by samestep"),
    ],
)
def test_bad_flags_are_named(flags, message):
    with pytest.raises(InputError, match=message):
        settings(*flags.split())


@dataclass(frozen=True, kw_only=True)
class OwnKinds(Settings):
    no_noise: bool = False
    mirror: bool | None = None
    bits: Literal[8, 16] | None = 8
    size: int | str = 1
    layers: list[int] = field(default_factory=list)
    rates: dict[str, float] = field(default_factory=dict)
    prefix: str = ""


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--no-noise --no_cuda_graphs", {"no_noise": True, "cuda_graphs": False}),
        ("--mirror False --bits 16 --size 3", {"mirror": False, "bits": 16, "size": 3}),
        ("--bits None --size big --prefix None", {"bits": None, "size": "big", "prefix": "None"}),
        ("--layers 1 -2 --rates a 1e-3 --freeze", {"layers": [1, -2], "rates": {"a": 0.001}, "freeze": ()}),
        ("--prefix=--a_b=c --max_steps 1 --max-steps=1_000", {"prefix": "--a_b=c", "max_steps": 1000}),
        ("--out ~/a --betas 0 .5", {"out": Path.home() / "a", "betas": (0.0, 0.5)}),
    ],
)
def test_a_flag_takes_what_its_fields_type_says(words, expected):
    assert read_flags(OwnKinds, words.split()) == expected


def test_a_required_flag_is_named():
    with pytest.raises(InputError, match="samestep eval RUN needs --data"):
        parse_flags(EvalSettings, [], "samestep eval RUN")


def test_durations():
    assert list(map(seconds, ["90", "1.5m", "2h", "1d", "1:01:30"])) == [90, 90, 7200, 86400, 3690]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("trian bert", "Did you mean 'train'"),
        ("train brt", "Did you mean 'bert'"),
        ("train bert --epoch 1", "--epochs"),
        ("train --data x", "takes a recipe"),
        ("eval nowhere --data x", "neither a run folder nor a model"),
    ],
)
def test_a_mistyped_command_exits_with_2_and_a_hint(arguments, message):
    output = samestep(*arguments.split(), status=2)
    assert message in output
    assert "Traceback" not in output


def test_help_does_not_import_torch():
    output = run(sys.executable, "-X", "importtime", "-m", "common.cli", "train", "bert", "--help")
    assert "--micro-batches" in output
    assert " torch" not in {
        line.rpartition("|")[2].rstrip()[-6:] for line in output.splitlines() if "|" in line
    }


@pytest.mark.parametrize("recipe", ["bert", "imagenet", "mnist", "tacotron2", "translation"])
def test_help_describes_every_flag_with_the_data_first_and_clusters_last(recipe, capsys):
    with pytest.raises(SystemExit, match="0"):
        training_settings(f"recipes.{recipe}", ["--help"])
    text, given = capsys.readouterr().out, training_settings(f"recipes.{recipe}", [])
    titles = re.findall(r"^(\w.*):$", text, re.MULTILINE)
    assert (titles[0], titles[-1]) == ("Data and model", "Launchers and clusters")
    described = re.findall(r"^  (--[\w-]+).*\n {8}[^(]", text, re.MULTILINE)
    assert sorted(described) == sorted(flag(name) for name in flag_names(type(given)))
    assert f"(default: {given.lr:g})" in text
    assert set(flag_names(Settings)) <= set(" ".join(GROUPS.values()).split())


def test_a_home_folder_in_a_file_is_expanded(tmp_path):
    (tmp_path / "a.toml").write_text('data = "~/glue"')
    assert settings("--config", tmp_path / "a.toml").data == Path.home() / "glue"


def test_the_list_of_commands_imports_no_library():
    output = run(sys.executable, "-X", "importtime", "-m", "common.cli", "--help", cold=True)
    assert "common.cli.entry" in output and "Recipes: bert" in output
    assert not any(f" {name}\n" in output for name in ("numpy", "msgspec", "common.cli.commands"))
