"""Recordings in which each letter is a tone, and speech models small enough for a test."""

import json

import numpy as np
import soundfile
import torch

from recipes.tacotron2.config import Audio

AUDIO = Audio(sample_rate=8000, fft=256, hop=128, bands=16, highest_hz=4000)
_AUDIO_FLAGS = ["--sample-rate", 8000, "--fft", 256, "--hop", 128, "--bands", 16, "--highest-hz", 4000]
_SIZES = [*_AUDIO_FLAGS, "--encoder-width", 16, "--attention-width", 16, "--location-filters", 4]
_SIZES += ["--prenet-width", 16, "--decoder-width", 32, "--postnet-width", 8, "--frames-per-step", 2]
SMALL = ["--preset", "laptop", *_SIZES, "--decoder", "attention", "--guided-attention", 1, "--mel-loss", "l1"]
SMALL += ["--optimizer", "adamw", "--dropout", 0.1, "--metric", "loss"]
GUIDED = ["--preset", "guided", *_SIZES, "--text", "plain", "--blocks", 1]
SMALL_QUICK = ["--preset", "quick", *_AUDIO_FLAGS, "--encoder-width", 16, "--decoder-width", 16]
SMALL_QUICK += ["--blocks", 1, "--text", "plain"]


def tones(text, rate=8000):
    time = np.arange(int(0.064 * rate)) / rate
    notes = [np.sin(2 * np.pi * (300 + 450 * (ord(letter) % 6)) * time) for letter in text]
    return 0.3 * np.concatenate([note * np.hanning(len(time)) ** 0.25 for note in notes])


def write_voices(folder, count=24, speakers=(), letters="abcde"):
    """As LJSpeech, or with speakers as a list of paths. The second speaker is ten times quieter."""
    (folder / "wavs").mkdir(parents=True)
    generator, lines = np.random.default_rng(0), []
    for number in range(count):
        text = "".join(generator.permutation([*letters])[: generator.integers(2, 6)])
        voice = number % max(1, len(speakers))
        soundfile.write(folder / f"wavs/{number}.wav", tones(text) / 10**voice, 8000)
        lines.append(
            f"wavs/{number}.wav|{text}|{speakers[voice]}\n" if speakers else f"{number}|{text}|{text}\n"
        )
    (folder / ("train.txt" if speakers else "metadata.csv")).write_text("".join(lines), encoding="utf-8")
    return folder


def write_generator(folder, light=False):
    """A random HiFi-GAN generator for AUDIO, in its authors' layout. V3 has the `light` blocks."""
    shapes = {"conv_pre": (8, 16, 7), "ups.0": (8, 4, 32), "ups.1": (4, 2, 16), "conv_post": (1, 2, 7)}
    for kind in ["convs"] if light else ["convs1", "convs2"]:
        shapes |= {f"resblocks.{n}.{kind}.{m}": (4 >> n, 4 >> n, 3) for n in (0, 1) for m in (0, 1)}
    generator, weights = torch.Generator().manual_seed(0), {}
    for name, shape in shapes.items():
        sizes = {"weight_v": shape, "weight_g": (shape[0], 1, 1), "bias": (shape[name.startswith("ups")],)}
        weights |= {
            f"{name}.{part}": torch.rand(size, generator=generator) - 0.4 for part, size in sizes.items()
        }
        weights[f"{name}.weight_g"] += 1
    config = {"resblock": "2" if light else "1", "upsample_rates": [16, 8], "upsample_kernel_sizes": [32, 16]}
    config |= {
        "upsample_initial_channel": 8,
        "resblock_kernel_sizes": [3],
        "resblock_dilation_sizes": [[1, 3]],
    }
    config |= {"num_mels": 16, "n_fft": 256, "hop_size": 128, "win_size": 256, "sampling_rate": 8000}
    (folder / "config.json").write_text(json.dumps(config | {"fmin": 0, "fmax": None}))
    torch.save({"generator": weights}, folder / "generator")
    return folder / "generator"


def write_whisper(folder, words):
    """A Whisper that hears these words in any sound: each position's embedding names the next token."""
    import transformers

    pieces = [f"\u0120{word}" for word in words]
    marks = ["<|endoftext|>", "<|startoftranscript|>", "<|notimestamps|>"]
    vocabulary = {piece: number for number, piece in enumerate(pieces + marks)}
    end, start, no_times = (vocabulary[mark] for mark in marks)
    tokenizer = transformers.WhisperTokenizer(vocabulary, [], additional_special_tokens=marks[1:])
    transformers.WhisperProcessor(transformers.WhisperFeatureExtractor(), tokenizer).save_pretrained(folder)
    ids = {"pad_token_id": end, "bos_token_id": end, "eos_token_id": end, "decoder_start_token_id": start}
    sizes = {
        f"{side}_{name}": 1
        for side in ("encoder", "decoder")
        for name in ("layers", "attention_heads", "ffn_dim")
    }
    config = transformers.WhisperConfig(
        vocab_size=len(vocabulary), d_model=16, begin_suppress_tokens=None, **sizes, **ids
    )
    model = transformers.WhisperForConditionalGeneration(config).requires_grad_(False)
    model.model.decoder.embed_tokens.weight.copy_(torch.eye(len(vocabulary), 16))
    model.model.decoder.embed_positions.weight[: len(words) + 2] = (
        9 * torch.eye(16)[[no_times, *range(len(words)), end]]
    )
    model.generation_config = transformers.GenerationConfig(no_timestamps_token_id=no_times, **ids)
    model.save_pretrained(folder)
    return folder
