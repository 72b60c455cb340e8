"""The recipe from flags to files."""

import numpy as np
import pytest
import soundfile
import torch
from safetensors.torch import load_file

from common.runtime.errors import InputError
from recipes.tacotron2.card import Card
from recipes.tacotron2.config import EvalConfig, PredictConfig
from recipes.tacotron2.predict import evaluate, predict
from support import CPU, EXACT, lines, losses, on_ranks, results, train_recipe, weights_hash
from toy.voices import SMALL, write_voices

pytestmark = pytest.mark.xdist_group("speech-runs")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_voices(tmp_path_factory.mktemp("voices"), 40, speakers=("ann", "bo"))


@pytest.fixture(scope="module")
def trained(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    flags = [
        "--data",
        data,
        "--out",
        out,
        "--text",
        "plain",
        "--max-steps",
        120,
        "--lr",
        0.02,
        "--holdout",
        0.1,
    ]
    train_recipe("tacotron2", [*SMALL, *flags])
    return out


def spoken(trained, folder, text, **options):
    folder.mkdir(exist_ok=True)
    (folder / "in.txt").write_text(text)
    predict(trained / "final", PredictConfig(input=folder / "in.txt", output=folder / "out", **options), CPU)
    return lines(folder / "out/speech.jsonl")


def test_it_learns_stops_and_shows_its_work(trained, data, tmp_path):
    scores, report = results(trained)["eval"], (trained / "report.html").read_text()
    assert losses(trained)[-1] < losses(trained)[0] / 3
    assert (scores["count"], scores["stopped"]) == (4, 1) and scores["alignment"] > 0.7
    assert report.count("data:audio/wav") == report.count("data:image/png") == 2
    evaluate(trained / "final", EvalConfig(data=data, out=tmp_path), CPU)
    assert results(tmp_path)["eval"]["count"] == 40


def test_predict_writes_a_wav_for_each_line_in_the_speakers_voice(trained, tmp_path):
    rows = spoken(trained, tmp_path, "abc\n\nabc|bo\n", speaker="ann", mels=True)
    assert [(row["prediction"], row["stopped"]) for row in rows] == [("0001.wav", True), ("0003.wav", True)]
    assert soundfile.info(tmp_path / "out/0001.wav").duration == pytest.approx(rows[0]["seconds"])
    loud, quiet = (np.load(tmp_path / f"out/000{line}.npy").mean() for line in (1, 3))
    assert loud > quiet + 0.5
    with pytest.raises(InputError, match="new or empty folder"):
        spoken(trained, tmp_path, "abc|bo")
    with pytest.raises(InputError, match=r"line 1: a speaker must be named. The choices are: ann, bo"):
        spoken(trained, tmp_path / "other", "abc")


def test_the_length_cap_says_so(trained, tmp_path, caplog):
    (row,) = spoken(trained, tmp_path, "abcde|bo", max_seconds=0.06)
    assert (row["stopped"], row["seconds"]) == (
        False,
        0.064,
    ) and "line 1 did not stop by itself" in caplog.text


@pytest.mark.parametrize("kind", ["SpeechT5HifiGan", "FastSpeech2ConformerHifiGan"])
def test_a_hifi_gan_from_a_folder(trained, tmp_path, kind):
    import transformers

    sizes = {"upsample_initial_channel": 8, "upsample_rates": [16, 8], "upsample_kernel_sizes": [16, 8]}
    config = getattr(transformers, f"{kind}Config")(
        model_in_dim=16, sampling_rate=8000, initializer_range=0.3, **sizes
    )
    (vocoder := getattr(transformers, kind)(config)).save_pretrained(tmp_path / "fits")
    spoken(trained, tmp_path, "abc|bo", vocoder=str(tmp_path / "fits"), mels=True)
    expected = vocoder(torch.from_numpy(np.load(tmp_path / "out/0001.npy").T)).detach().numpy()
    np.testing.assert_allclose(soundfile.read(tmp_path / "out/0001.wav")[0], expected, atol=0.011)
    config.sampling_rate = 16_000
    config.save_pretrained(tmp_path / "fits")
    with pytest.raises(InputError, match="needs mels with sample_rate 16000"):
        spoken(trained, tmp_path / "other", "abc|bo", vocoder=str(tmp_path / "fits"))


def test_init_from_matches_letters_and_speakers_by_name(trained, tmp_path):
    data = write_voices(tmp_path / "data", 8, speakers=("bo", "cy"), letters="cdexy")
    flags = [*SMALL, "--data", data, "--out", tmp_path / "run", "--init-from", trained, "--text", "plain"]
    with pytest.raises(InputError, match="needs --decoder-width 32"):
        train_recipe("tacotron2", [*flags, "--decoder-width", 64])
    train_recipe("tacotron2", [*flags, "--max-steps", 1, "--lr", 0])
    old, new = (load_file(run / "final/model.safetensors") for run in (trained, tmp_path / "run"))
    assert Card.load(tmp_path / "run/final").alphabet == " cdexy"
    assert torch.equal(
        new["encoder.embedding.weight"][:6], old["encoder.embedding.weight"][[0, 1, 2, 5, 6, 7]]
    )
    assert torch.equal(
        new["speakers.weight"], torch.stack([old["speakers.weight"][1], old["speakers.weight"].mean(0)])
    )
    assert torch.equal(new["decoder.recurrence.weight"], old["decoder.recurrence.weight"])


def test_exact_by_frame_budget_on_any_ranks_and_across_a_resume(data, tmp_path):
    flags = [*SMALL, *EXACT, "--data", data, "--max-tokens", 150, "--epochs", 2]
    one, other = tmp_path / "one", tmp_path / "other"
    on_ranks(1, train_recipe, "tacotron2", [*flags, "--out", one])
    assert not any(on_ranks(3, train_recipe, "tacotron2", [*flags, "--out", other, "--stop-at", 6]))
    assert all(on_ranks(2, train_recipe, "tacotron2", [*flags, "--out", other]))
    assert weights_hash(other) == weights_hash(one) and results(other) == results(one)


def test_bf16_gives_nearly_the_same_loss(data, tmp_path):
    for precision in ("fp32", "bf16"):
        train_recipe(
            "tacotron2",
            [
                *SMALL,
                "--data",
                data,
                "--out",
                tmp_path / precision,
                "--max-steps",
                2,
                "--precision",
                precision,
            ],
        )
    assert losses(tmp_path / "bf16") == pytest.approx(losses(tmp_path / "fp32"), rel=0.02)
