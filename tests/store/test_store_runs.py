"""A run from a store is the run from the local shards, and records no credentials."""

import os
import random
import re
import sys
import time
import tomllib
from pathlib import Path

import pytest

from common.cli.options import parse_flags, training_settings
from common.data.store import transport
from common.files.store_paths import StorePath
from common.images import PackOptions
from common.images import sets as images
from common.runtime.errors import InputError, RunFailed
from recipes.imagenet import predict as classifier
from recipes.imagenet.config import Config, EvalConfig
from recipes.lm import config as lm_config
from recipes.lm import data as documents
from recipes.translation import config as text_config
from recipes.translation import data as texts
from recipes.translation import predict as translator
from support import (
    CPU,
    finish,
    lines,
    results,
    samestep,
    train_recipe,
    wait_for_steps,
    weights_hash,
)
from toy.every_recipe import tiny

pytestmark = pytest.mark.xdist_group("store")

EXACT = ["--exact", "--micro-batches", 2]


def packed(recipe, folder):
    """A tiny set as shards, and the other flags to train on it."""
    _, flags = tiny(recipe, folder)
    data = flags[(place := flags.index("--data")) + 1]
    if recipe == "imagenet":
        images.pack(PackOptions(data=data, out=folder / "shards"))
    else:
        texts.pack(text_config.PackConfig(data=data, out=folder / "shards", src="en", tgt="de"))
    return folder / "shards", [*flags[:place], *flags[place + 2 :], *EXACT]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return packed("imagenet", tmp_path_factory.mktemp("photos"))


def now_and_then(request, chance=random.Random(0)):  # noqa: B008
    return chance.choice(["drop", "cut", *[None] * 8])


def all_bytes(folder):
    return b"".join(bytes(path) + path.read_bytes() for path in folder.rglob("*") if path.is_file())


def test_an_image_run_moves_between_the_disk_and_a_faulty_store(s3, photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shards, flags = photos[0], [*photos[1], "--max-steps", 4, "--eval-every", 4]
    train_recipe("imagenet", [*flags, "--data", shards, "--out", local := tmp_path / "local"])
    address, s3.fault = s3.upload(shards), now_and_then
    assert not train_recipe("imagenet", [*flags, "--data", shards, "--stop-at", 1])
    assert train_recipe("imagenet", [*flags, "--data", address, "--store-cache", 1, "--cache-dir", "kept"])
    (run,) = Path("runs").iterdir()
    assert weights_hash(run) == weights_hash(local)
    assert lines(run / "predictions.jsonl") == lines(local / "predictions.jsonl")
    assert tomllib.loads((run / "config.toml").read_text())["data"] == address
    assert not re.search(rb"s3:/\w|local-key-id|local-secret-key", all_bytes(run))
    assert sum(path.stat().st_size for path in Path("kept").iterdir()) > 50_000

    s3.fault, s3.requests = lambda request: None, []
    classifier.evaluate(run / "final", EvalConfig(data=Path(address), out=tmp_path / "scores"), CPU)
    assert results(tmp_path / "scores")["eval"] == results(local)["eval"]
    assert sum("val/shard" in request for request in s3.requests) == 2  # Its size, and then all its rows.


def test_a_translation_run_from_a_store_has_the_local_hash(s3, tmp_path):
    shards, flags = packed("translation", tmp_path)
    address, s3.fault = s3.upload(shards), now_and_then
    for name, data in {"stored": address, "local": shards}.items():
        own = ["--data", data, "--cache-dir", tmp_path / f"{name}-cache", "--out", tmp_path / name]
        train_recipe("translation", [*flags, "--max-steps", 2, *own])
    assert weights_hash(tmp_path / "stored") == weights_hash(tmp_path / "local")
    scoring = text_config.EvalConfig(data=Path(address), out=tmp_path / "scores", beams=1)
    translator.evaluate(tmp_path / "stored/final", scoring, CPU)
    assert results(tmp_path / "scores")["eval"] == results(tmp_path / "local")["eval"]


def test_a_language_model_from_a_store_has_the_hash_of_its_files(s3, tmp_path):
    _, flags = tiny("lm", tmp_path)
    documents.pack(lm_config.PackConfig(data=tmp_path / "data", out=tmp_path / "shards"))
    address, s3.fault = s3.upload(tmp_path / "shards"), now_and_then
    for name, data in {"stored": address, "local": tmp_path / "data"}.items():
        train_recipe("lm", [*flags, *EXACT, "--max-steps", 2, "--data", data, "--out", tmp_path / name])
    assert weights_hash(tmp_path / "stored") == weights_hash(tmp_path / "local")


def test_an_outage_is_not_repeated_among_a_caches_warnings(s3, tmp_path, caplog, monkeypatch):
    shards, _ = packed("translation", tmp_path)
    config = text_config.Config(data=Path(s3.upload(shards)), cache_dir=tmp_path / "cache")
    monkeypatch.setattr(transport, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(transport, "_next_warning", 0)
    rows = iter(["cut"])
    s3.fault = lambda request: next(rows, None) if re.search(r"bytes=0-[1-9]", request) else None
    for warnings in (1, 0):
        caplog.clear()
        assert texts.load_corpus(config).train[0].count == 200
        assert caplog.text.count("Trying again") == warnings


def test_credentials_leave_the_settings_wherever_they_are_given(tmp_path):
    given, clean = "https://me:hush@127.0.0.1:1/set?sig=hush//x", "https://127.0.0.1:1/set"
    (config := tmp_path / "mine.toml").write_text(f'data = "{given}"')
    for flags in (["--data", given], [f"--data={given}"], ["--config", str(config)]):
        os.environ["SAMESTEP_CREDENTIALS"] = ""
        settings = training_settings("recipes.imagenet", flags)
        assert str(settings.data) == clean and "hush" not in repr(settings)
        assert os.environ["SAMESTEP_CREDENTIALS"] == given
    for kind in (Config, EvalConfig):
        assert str(kind(data=Path(given)).data) == clean
    assert str(parse_flags(PackOptions, ["--data", given, "--out", "new"], "").data) == clean


def test_a_folder_on_the_disk_that_looks_like_an_address_stays_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("s3:/bucket").mkdir(parents=True)
    assert not isinstance(training_settings("recipes.imagenet", ["--data", "s3://bucket"]).data, StorePath)


@pytest.mark.parametrize(
    ("recipe", "flags", "said"),
    [
        ("bert", ["--data", "s3://bucket/set"], "the bert recipe reads no shards.*Copy s3://bucket/set"),
        ("imagenet", ["--out", "s3://bucket/run"], "--out can't be s3://bucket/run"),
        ("imagenet", ["--cache-dir", "gs://bucket"], "Only --data may be in a store"),
        ("imagenet", ["--data", "s3://key:hush@bucket/set"], "the form is s3://BUCKET/FOLDER"),
        ("imagenet", ["--data", "az://me:hush@box/set"], "an address begins with s3://"),
    ],
)
def test_an_address_in_the_wrong_place_is_refused(recipe, flags, said):
    with pytest.raises(InputError, match=said) as refusal:
        training_settings(f"recipes.{recipe}", flags)
    assert "hush" not in str(refusal.value)


@pytest.mark.parametrize("recipe", ["imagenet", "translation"])
def test_a_store_without_packed_data_or_without_an_answer_is_named(s3, photos, recipe, monkeypatch):
    address = s3.upload(photos[0] / "val")
    with pytest.raises(InputError, match=f"there is no {address}/.*json.*`samestep pack`"):
        train_recipe(recipe, ["--data", address])
    monkeypatch.setattr(transport, "_PATIENCE_AT_FIRST", 0)
    with pytest.raises(RunFailed, match=r"http://127\.0\.0\.1:1/set/.*can't connect"):
        train_recipe(recipe, ["--data", "http://127.0.0.1:1/set"])


def test_a_launcher_is_not_given_the_credentials():
    given = "https://me:hush@127.0.0.1:1/set"
    command = samestep("train", "imagenet", "--data", given, "--nproc", 2, "--dry-run")
    assert "--data https://127.0.0.1:1/set" in command and "hush" not in command


@pytest.mark.slow
def test_a_run_on_two_ranks_outlasts_a_restart_of_the_server(s3, s3_server, started, tmp_path):
    from toy.photos import write_photo_set

    # More rows than the workers hold ahead, so that the run has to wait.
    images.pack(
        PackOptions(data=write_photo_set(tmp_path / "many", 500), out=(shards := tmp_path / "shards"))
    )
    flags = [*packed("imagenet", tmp_path / "few")[1], "--global-batch", 32, "--max-steps", 90, "--trace"]
    samestep("train", "imagenet", *flags, "--data", shards, "--out", tmp_path / "local")

    flags += [
        "--data",
        s3.upload(shards),
        "--nproc",
        2,
        "--workers",
        1,
        "--out",
        (out := tmp_path / "stored"),
    ]
    s3.delay, s3.fault = 0.03, now_and_then
    process = started(sys.executable, "-m", "common.cli", "train", "imagenet", *flags)
    wait_for_steps(process, out)
    s3_server.kill()
    time.sleep(15)
    reached = len(lines(out / "trace.jsonl"))
    s3_server.start()
    output = finish(process)
    assert reached < 45 and "Trying again" in output and "Signature" not in output
    assert weights_hash(out) == weights_hash(tmp_path / "local")


@pytest.mark.slow
def test_every_command_reads_a_protected_store_and_records_no_credentials(https, photos, tmp_path):
    host = https(
        photos[0],
        lambda request: request.query.get("sig") == "hush-hush" and request.headers.get("Authorization"),
    )
    given, flags = f"https://me:hush-hush@{host}?sig=hush-hush", [*photos[1], "--max-steps", 3]
    (work := tmp_path / "work").mkdir()
    said = []

    def command(*words, status=0, **variables):
        variables |= {"WANDB_MODE": "offline", "HOME": str(tmp_path)}
        said.append(samestep(*words, cwd=work, env=variables, status=status))
        return said[-1]

    command("train", "imagenet", *flags, "--data", given, "--wandb", "trials", "--stop-at", 1, status=75)
    command("train", "imagenet", *flags, "--data", given, "--wandb", "trials", "--tensorboard", "--nproc", 2)
    (run,) = (work / "runs").iterdir()
    assert "SAMESTEP_CREDENTIALS" in command("rows", run, "--step", 2, status=2)
    assert command("rows", run, "--step", 2, "--data", given).count(".jpg") == 8
    assert ".jpg" in command("replay", run, "--step", 2, SAMESTEP_CREDENTIALS=given)
    command("train", "imagenet", "--fork", run, "--max-steps", 4, "--out", "fork", SAMESTEP_CREDENTIALS=given)
    command("eval", run, "--data", given, "--out", "scores")
    assert results(work / "scores")["eval"] == results(run)["eval"]
    command("pack", "imagenet", "--data", given, "--out", "again")
    assert (work / "again/train/index.json").read_text() == (photos[0] / "train/index.json").read_text()
    command("verify", "imagenet", *flags, "--data", given)
    assert list(run.glob("wandb/*/*.wandb")) and f"https://{host}".encode() in all_bytes(run)
    assert b"hush-hush" not in all_bytes(work) + "".join(said).encode()
