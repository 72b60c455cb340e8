"""The recipe from flags to files."""

import base64
import io
import re
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import soundfile
import torch
from safetensors.torch import load_file

from common.runtime.errors import InputError, Planned, RunFailed
from common.serving import export, load
from common.speech.audio import log_mel, read_sound, trimmed
from common.speech.judge import distance
from common.speech.text import phonemes_of
from recipes.tacotron2.config import RECIPE, EvalConfig, PredictConfig, guided
from recipes.tacotron2.exported import _Graph, _piper_config
from recipes.tacotron2.model.voice import Card
from recipes.tacotron2.predict import evaluate, predict
from support import (
    CPU,
    EXACT,
    lines,
    losses,
    needs_espeak,
    on_ranks,
    results,
    run,
    run_command,
    samestep,
    train_recipe,
    weights_hash,
)
from toy.encoder import write_encoder
from toy.voices import AUDIO, GUIDED, SMALL, SMALL_QUICK, tones, write_generator, write_voices, write_whisper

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


@pytest.fixture(scope="module")
def quick(data, tmp_path_factory):
    out, vocoder = tmp_path_factory.mktemp("quick"), write_generator(tmp_path_factory.mktemp("vocoder"))
    flags = ["--data", data, "--out", out, "--max-steps", 150, "--lr", 0.02, "--holdout", 0.1]
    train_recipe("tacotron2", [*SMALL_QUICK, *flags, "--eval-every", 10, "--vocoder", vocoder])
    return out


def spoken(trained, folder, text, name="in.txt", **options):
    folder.mkdir(exist_ok=True)
    (folder / name).write_text(text)
    predict(trained / "final", PredictConfig(input=folder / name, output=folder / "out", **options), CPU)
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


@pytest.mark.parametrize(
    ("name", "table", "options", "numbers"),
    [
        ("in.csv", 'id,text,speaker\n7,"ab, c",ann\n8,,ann\n9,de,bo\n', {}, [2, 4]),
        ("in.jsonl", '{"text": "ab, c", "speaker": "ann"}\n{"text": "de", "speaker": "bo"}\n', {}, [1, 2]),
        ("in.txt", "who\tsay\nann\tab, c\nbo\tde\n", {"text_column": "say", "speaker_column": "who"}, [2, 3]),
        ("in.txt", "text|speaker\nab, c|ann\nde|bo\n", {"header": "yes"}, [2, 3]),
        (
            "metadata.csv",
            "x1|ann|ab, c\nx2|bo|de\n",
            {"text_column": "3", "speaker_column": "2", "header": "no"},
            [1, 2],
        ),
    ],
)
def test_predict_speaks_a_tables_texts_as_it_does_those_lines(quick, tmp_path, name, table, options, numbers):
    rows = spoken(quick, tmp_path / "table", table, name, **options)
    assert [(row["line"], row["text"]) for row in rows] == list(zip(numbers, ["ab, c", "de"], strict=True))
    for row, line in zip(rows, spoken(quick, tmp_path / "lines", "ab, c|ann\nde|bo"), strict=True):
        sound = (tmp_path / "table/out" / row["prediction"]).read_bytes()
        assert sound == (tmp_path / "lines/out" / line["prediction"]).read_bytes()


def test_predict_asks_for_a_column_that_it_cannot_tell(quick, tmp_path):
    with pytest.raises(InputError, match=r"is the text. Give --text-column"):
        spoken(quick, tmp_path, "title,body\nab,cd\n", "in.csv", header="yes")
    with pytest.raises(InputError, match="--teacher-forced"):
        PredictConfig(input=tmp_path / "in.csv", output=tmp_path / "out", path_column="title").check()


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
    with pytest.raises(InputError, match="dB off the mels"):  # Its weights are random.
        spoken(trained, tmp_path, "abc|bo", vocoder=str(tmp_path / "fits"))
    spoken(trained, tmp_path, "abc|bo", vocoder=str(tmp_path / "fits"), mels=True, check_vocoder=False)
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
    assert Card.load(tmp_path / "run/final").alphabet == " abcdexy"
    assert torch.equal(new["encoder.embedding.weight"][:8], old["encoder.embedding.weight"])
    assert torch.equal(
        new["speakers.weight"], torch.stack([old["speakers.weight"][1], old["speakers.weight"].mean(0)])
    )
    assert torch.equal(new["decoder.recurrence.weight"], old["decoder.recurrence.weight"])


def test_a_fork_matches_letters_and_speakers_by_name_and_keeps_its_mels(trained, tmp_path):
    data = write_voices(tmp_path / "data", 12, speakers=("bo", "cy"), letters="cde1x")
    flags = ["--fork", trained, "--data", data, "--out", tmp_path / "run", "--max-steps", 121, "--lr", 0]
    with pytest.raises(InputError, match="needs --highest-hz 4000"):
        train_recipe("tacotron2", [*flags, "--highest-hz", 3000])
    train_recipe("tacotron2", flags)
    old, new = (load_file(run / "final/model.safetensors") for run in (trained, tmp_path / "run"))
    assert Card.load(tmp_path / "run/final").alphabet == " 1abcdex"
    assert torch.equal(new["encoder.embedding.weight"][4:9], old["encoder.embedding.weight"][3:])
    assert torch.equal(new["speakers.weight"][0], old["speakers.weight"][1])


def test_init_from_may_change_the_guide_but_not_the_decoder_or_the_kind_of_text(trained, data, tmp_path):
    flags = ["--data", data, "--max-steps", 1, "--lr", 0, "--text", "plain"]
    source = trained
    for guide in ("diagonal", "alignment"):
        train_recipe(
            "tacotron2", [*SMALL, *flags, "--init-from", source, "--guide", guide, "--out", tmp_path / guide]
        )
        source = tmp_path / guide
    old, new = (load_file(run / "final/model.safetensors") for run in (trained, source))
    assert torch.equal(old["decoder.frames.weight"], new["decoder.frames.weight"])
    for others, needed in [(SMALL_QUICK, "--decoder attention"), ([*SMALL, "--text", "ipa"], "--text plain")]:
        with pytest.raises(InputError, match=f"needs {needed}"):
            train_recipe(
                "tacotron2", [*flags, *others, "--init-from", trained, "--out", tmp_path / "refused"]
            )


def test_the_model_with_durations_learns_each_letters_tone_and_length(quick, tmp_path):
    distances = [entry["eval"]["distance"] for entry in lines(quick / "metrics.jsonl") if "eval" in entry]
    assert results(quick)["best"]["distance"] == min(distances) < distances[0] / 2
    spoken(quick, tmp_path, "ebdac|ann", mels=True)
    mel, recorded = np.load(tmp_path / "out/0001.npy").T, log_mel(tones("ebdac").astype("f4"), AUDIO)
    assert len(mel) == pytest.approx(len(recorded), abs=2)
    # A tone lies across two bands.
    assert mel[2:20:4].argmax(1) == pytest.approx(recorded[2:20:4].argmax(1), abs=1)


def test_the_reports_sound_is_the_vocoders(quick):
    sound = re.search('data:audio/wav;base64,([^"]+)', (quick / "report.html").read_text())[1]
    # The random generator is all but always at full scale, and the tones stay under a third of it.
    assert soundfile.read(io.BytesIO(base64.b64decode(sound)))[0].std() > 0.5


def test_the_pace_can_be_set_only_with_durations(quick, trained, tmp_path):
    (usual,), (slow,) = (spoken(quick, tmp_path / str(pace), "abcde|bo", pace=pace) for pace in (1, 0.5))
    assert slow["seconds"] == pytest.approx(2 * usual["seconds"], rel=0.15)
    with pytest.raises(InputError, match="--pace needs a model with --decoder durations"):
        spoken(trained, tmp_path, "abc|bo", pace=2)


def test_a_long_line_is_its_sentences_with_pauses_between(quick, tmp_path):
    first, second = "abcde" * 7, "edcba" * 7
    text, vocoder = f"{first}\n{second}\n{f'{first}. {second}. ' * 30}", str(write_generator(tmp_path))
    spoken(quick, tmp_path, text, speaker="ann", mels=True, vocoder=vocoder, check_vocoder=False)
    one, two, whole = (np.load(tmp_path / f"out/000{line}.npy").T for line in (1, 2, 3))
    pause = 19
    assert len(whole) == 30 * (len(one) + len(two)) + 59 * pause
    np.testing.assert_allclose(whole[-len(two) :], two, atol=1e-3)
    assert soundfile.info(tmp_path / "out/0003.wav").frames == len(whole) * AUDIO.hop


def test_predict_and_load_speak_a_text_as_it_is_scored(quick, tmp_path):
    texts = ["ab-c, d'e", f"{'abcde' * 7}. {'edcba' * 7}! a", "A  B \u2603 c"]
    data = write_voices(tmp_path / "data", 3, speakers=("bo",))
    for number in range(3):
        soundfile.write(data / f"wavs/{number}.wav", tones("abcde" * (20 if number == 1 else 4)), 8000)
    (data / "train.txt").write_text("".join(f"wavs/{n}.wav|{text}|bo\n" for n, text in enumerate(texts)))
    evaluate(quick / "final", EvalConfig(data=data, out=tmp_path / "scores"), CPU)
    scored = lines(tmp_path / "scores/predictions.jsonl")
    listed = spoken(quick, tmp_path, "\n".join(texts), speaker="bo", mels=True)
    loaded = load(quick / "final", speaker="bo")(texts)
    for number, (row, entry, sound) in enumerate(zip(scored, listed, loaded, strict=True)):
        assert row["prediction"] == round(entry["seconds"], 3) == round(len(sound["prediction"]) / 8000, 3)
        recorded = log_mel(trimmed(read_sound(data / f"wavs/{number}.wav", 8000), AUDIO), AUDIO)
        mel = np.load(tmp_path / f"out/000{number + 1}.npy").T
        assert row["distance"] == pytest.approx(distance(mel, recorded), rel=1e-3)


@pytest.mark.parametrize("name", ["trained", "quick"])
def test_teacher_forced_mels_match_their_recordings_frame_for_frame(name, data, tmp_path, request):
    config = PredictConfig(input=data, output=tmp_path, teacher_forced=True)
    predict(request.getfixturevalue(name) / "final", config, CPU)
    listed = lines(tmp_path / "speech.jsonl")
    assert [row["recording"] for row in listed] == [f"wavs/{number}.wav" for number in range(40)]
    errors = np.zeros(3)
    for file in (tmp_path / row["prediction"] for row in listed):
        mel, (samples, _) = np.load(file).T, soundfile.read(file.with_suffix(".wav"), dtype="float32")
        assert len(samples) == len(mel) * AUDIO.hop
        recorded = log_mel(samples, AUDIO)[: len(mel)]
        errors += [abs(np.roll(mel, shift, 0) - recorded).mean() for shift in (0, -1, 1)]
    assert errors[0] < 0.7 * min(errors[1:])


def test_the_judge_counts_the_words_that_whisper_hears_wrongly(quick, data, tmp_path):
    texts = ["Abc, de!", "abc ab de", "cd"]
    (tmp_path / "list.txt").write_text(
        "".join(f"{data}/wavs/{n}.wav|{text}|ann\n" for n, text in enumerate(texts))
    )
    config = EvalConfig(data=tmp_path / "list.txt", out=tmp_path / "scores", judge=str(tmp_path / "whisper"))
    write_whisper(tmp_path / "whisper", ["abc", "De."])
    evaluate(quick / "final", config, CPU)
    judged = [(row["heard"], row["errors"]) for row in lines(tmp_path / "scores/predictions.jsonl")]
    assert judged == [("abc De.", 0), ("abc De.", 1), ("abc De.", 2)]
    assert results(tmp_path / "scores")["eval"]["word_errors"] == 3 / 6
    with pytest.raises(InputError, match="is not a Whisper model"):
        evaluate(quick / "final", replace(config, judge=str(write_encoder(tmp_path / "bert"))), CPU)


@needs_espeak
def test_a_voice_of_phonemes_shows_them_and_reads_new_text_in_its_language(data, tmp_path, capsys, caplog):
    run, flags = (
        tmp_path / "run",
        ["--data", data, "--text", "phonemes", "--language", "de", "--max-steps", 1],
    )
    # Spelt out, these letters take longer to say than their tones last.
    with pytest.raises(InputError, match="fewer frames than its text has letters"):
        train_recipe("tacotron2", [*SMALL_QUICK, *flags, "--out", run])
    flags.append("--no-check-text")
    train_recipe("tacotron2", [*SMALL_QUICK, *flags, "--out", run])
    with pytest.raises(Planned):
        train_recipe("tacotron2", [*SMALL_QUICK, *flags, "--out", run, "--plan-only", "--rows-of", 1])
    _, _, text, phonemes = capsys.readouterr().out.splitlines()[-1].split("\t")
    assert phonemes == phonemes_of(text, "de") != phonemes_of(text, "en-us")
    caplog.clear()
    assert spoken(run, tmp_path, f"{text}|bo")[0]["seconds"] > 0 and "not in the alphabet" not in caplog.text
    # No recording has these sounds. Piper, with its own espeak-ng, gives the model what predict does.
    piper = pytest.importorskip("piper", reason="piper-tts is not installed")
    card, new = Card.load(run / "final"), "Schön, Juli!"
    letters = card.letters_of(card.spelling(new))
    assert "ʃ" in card.stand_ins and {card.symbols[number] for number in letters[:-1]} <= card.heard
    voice = piper.PiperVoice(None, piper.PiperConfig.from_dict(_piper_config(card)))
    assert list(map(voice.phonemes_to_ids, voice.phonemize(new))) == [letters]


@pytest.mark.parametrize("model", [SMALL, GUIDED, SMALL_QUICK], ids=["attention", "guided", "durations"])
@pytest.mark.slow
def test_exact_by_frame_budget_on_any_ranks_and_across_a_resume(model, data, tmp_path):
    flags = [*model, *EXACT, "--data", data, "--max-tokens", 150, "--epochs", 2]
    one, other = tmp_path / "one", tmp_path / "other"
    on_ranks(1, train_recipe, "tacotron2", [*flags, "--out", one])
    assert not any(on_ranks(3, train_recipe, "tacotron2", [*flags, "--out", other, "--stop-at", 6]))
    assert all(on_ranks(2, train_recipe, "tacotron2", [*flags, "--out", other]))
    assert weights_hash(other) == weights_hash(one) and results(other) == results(one)


@pytest.mark.parametrize("model", [SMALL, GUIDED, SMALL_QUICK], ids=["attention", "guided", "durations"])
def test_bf16_gives_nearly_the_same_loss(model, data, tmp_path):
    for precision in ("fp32", "bf16"):
        flags = ["--data", data, "--out", tmp_path / precision, "--max-steps", 2, "--precision", precision]
        train_recipe("tacotron2", [*model, *flags])
    assert losses(tmp_path / "bf16") == pytest.approx(losses(tmp_path / "fp32"), rel=0.02)


@pytest.fixture(scope="module")
def exported(quick, tmp_path_factory):
    """The export's folder, and the samples that the run gives for a text, with a pause after them."""
    folder = tmp_path_factory.mktemp("export")
    vocoder = str(write_generator(folder))
    samestep(
        "export", quick, "--to", "onnx", "--vocoder", vocoder, "--no-check-vocoder", "--out", folder / "out"
    )
    speak = partial(load, quick, speaker="bo", vocoder=vocoder, check_vocoder=False)
    return folder / "out", lambda text, pace: np.pad(speak(pace=pace)([text])[0]["prediction"], (0, 2400))


def test_the_exports_script_gives_the_runs_sound(exported, tmp_path):
    folder, expected = exported
    run(sys.executable, folder / "predict.py", "Ebd  ac", tmp_path / "a.wav", "bo", "--pace", 2)
    np.testing.assert_allclose(soundfile.read(tmp_path / "a.wav")[0], expected("Ebd  ac", 2.0), atol=1e-3)


def test_piper_plays_the_export_with_its_speakers_and_at_its_pace(exported, tmp_path):
    pytest.importorskip("piper", reason="piper-tts is not installed")
    folder, expected = exported
    (tmp_path / "in.txt").write_text("Ebd ac")
    flags = ["--speaker", 1, "--length-scale", 2, "--no-normalize", "--input-file", tmp_path / "in.txt"]
    run(sys.executable, "-m", "piper", "-m", folder / "model.onnx", "-f", tmp_path / "a.wav", *flags)
    np.testing.assert_allclose(soundfile.read(tmp_path / "a.wav")[0], expected("Ebd ac", 0.5), atol=1e-3)


@pytest.mark.slow
def test_an_export_that_ignores_the_speaker_is_not_written(quick, tmp_path, monkeypatch):
    forward = _Graph.forward
    monkeypatch.setattr(_Graph, "forward", lambda graph, a, b, c, sid: forward(graph, a, b, c, sid * 0))
    with pytest.raises(RunFailed, match="sound differs from the run's"):
        export(quick, "piper", tmp_path / "out", vocoder=str(write_generator(tmp_path)), check_vocoder=False)
    assert not (tmp_path / "out").exists()


def test_laptop_needs_no_espeak_and_predict_says_where_to_get_a_vocoder(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("PATH", "")
    flags = ["--preset", "laptop", "--data", write_voices(tmp_path / "data", 6), "--max-steps", 1]
    train_recipe("tacotron2", [*flags, "--out", tmp_path / "run"])
    with caplog.at_level("INFO", "recipes"):
        spoken(tmp_path / "run", tmp_path, "A bad cab.")
    assert "hifi-gan#pretrained-model, and give --vocoder LJ_V2/generator_v2" in caplog.text


def test_attentions_flags_are_refused_with_durations_but_not_for_a_run_that_began_with_them(
    data, tmp_path, monkeypatch
):
    flags = ["--preset", "laptop", "--data", data, "--frames-per-step", 2, "--max-steps", 2]
    with monkeypatch.context() as earlier:
        earlier.setitem(RECIPE.presets, "laptop", lambda: replace(guided(), text="plain", blocks=1))
        assert not run_command("tacotron2", [*flags, "--out", tmp_path / "old", "--stop-at", 1])
    assert run_command("tacotron2", [*flags, "--out", tmp_path / "old"])
    assert Card.load(tmp_path / "old/final").layout.decoder == "attention"
    with pytest.raises(InputError, match="--frames-per-step is for the attention decoder"):
        run_command("tacotron2", [*flags, "--out", tmp_path / "new"])


def test_what_cannot_be_exported_is_named(trained, quick, tmp_path):
    vocoder = str(write_generator(tmp_path))
    for folder, options, message in [
        (trained, {"vocoder": vocoder}, "this one has attention"),
        (quick, {}, "needs a --vocoder.*other mels than the published"),
        (quick, {"vocoder": vocoder}, "dB off the mels"),
    ]:
        with pytest.raises(InputError, match=message):
            export(folder, "piper", tmp_path / "out", **options)
        assert not (tmp_path / "out").exists()
