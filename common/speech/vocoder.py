"""From a log-mel spectrogram back to sound: by Griffin-Lim, or by a trained HiFi-GAN (Kong et al., 2020)."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

from common.files.pretrained import hub_options, loading, require_weights
from common.files.text import read_text
from common.runtime import InputError
from common.settings import flag
from common.speech import Audio, Vocoding
from common.speech.audio import FLOOR, Floats, log_mel, mel_filters

log = logging.getLogger(__name__)

_ROUNDS, _MOMENTUM = 60, 0.99
_MOST_MISFIT = 0.7
_AUTHORS = "https://github.com/jik876/hifi-gan"
_HINT = (
    "--vocoder takes a HiFi-GAN generator's file, or a folder or hub name of one of transformers' HiFi-GANs"
)
# What a vocoder's config.json calls our audio settings.
_NAMES = {"num_mels": "bands", "hop_size": "hop", "sampling_rate": "sample_rate", "n_fft": "fft"}
_NAMES |= {"win_size": "fft", "fmin": "lowest_hz", "fmax": "highest_hz"}
_SIZES = ["upsample_rates", "upsample_kernel_sizes", "upsample_initial_channel"]
_SIZES += ["resblock_kernel_sizes", "resblock_dilation_sizes"]


class Vocoder:
    """A function from a log-mel spectrogram to samples.

    Few vocoders state their frequency range or their logarithm, but a wrong one shows in the sound. So the
    first sound is checked against its mels: a misfit is an error if this `is_strict`, and else a warning.
    """

    def __init__(
        self, settings: Vocoding, audio: Audio, device: torch.device, is_strict: bool = True
    ) -> None:
        self.audio, self.generator = audio, None
        self.scale = math.log(10) if settings.vocoder_log == "10" else 1
        self._device, self._is_strict, self._is_checked = device, is_strict, False
        if source := settings.vocoder:
            load = _from_file if Path(source).is_file() else _from_transformers
            self.generator = load(source, audio).to(device).eval()

    def __call__(self, mel: Floats) -> Floats:
        if not self.generator:
            return self._griffin_lim(mel)
        with torch.no_grad(), torch.autocast(self._device.type, enabled=False):
            logs = torch.tensor(mel, device=self._device) / self.scale
            samples = self.generator(logs).numpy(force=True).reshape(-1)
        if not self._is_checked:
            self._check(mel, samples)
            self._is_checked = True
        return samples

    @property
    def advice(self) -> str:
        """Where to get a vocoder for these mels."""
        if self.audio != replace(Audio(), trim_db=self.audio.trim_db):
            return (
                f"This voice has other mels than the published HiFi-GANs, and {_AUTHORS} trains one for them."
            )
        return (
            f"Download the folder LJ_V2 from the link at {_AUTHORS}#pretrained-model, and give --vocoder"
            " LJ_V2/generator_v2. UNIVERSAL_V1 there is slower, and made for any voice."
        )

    def _check(self, mel: Floats, samples: Floats) -> None:
        if (misfit := np.abs(log_mel(samples, self.audio)[: len(mel)] - mel).mean()) < _MOST_MISFIT:
            return
        fault = (
            f"the vocoder's sound is {misfit * 20 / math.log(10):.0f} dB off the mels that it is given. Was"
            f" it trained on mels from {self.audio.lowest_hz:g} to {self.audio.highest_hz:g} Hz, and with"
            " this --vocoder-log?"
        )
        if self._is_strict:
            raise InputError(f"{fault} --no-check-vocoder goes on.")
        log.warning("%s", fault)

    def _griffin_lim(self, mel: Floats) -> Floats:
        """Finds phases that fit the magnitudes, with momentum (Perraudin et al., 2013)."""
        fft, hop = self.audio.fft, self.audio.hop
        # Silence after the end, since the transform needs a whole window.
        padded = np.pad(np.exp(np.minimum(mel, 10)), ((0, fft // hop + 1), (0, 0)), constant_values=FLOOR)
        magnitudes = (self._unmixing @ torch.from_numpy(padded).T).clamp(min=0)
        options: dict[str, Any] = {"n_fft": fft, "hop_length": hop, "window": torch.hann_window(fft)}
        phases = 2 * math.pi * torch.rand(magnitudes.shape, generator=torch.Generator().manual_seed(0))
        spectrum = before = torch.polar(magnitudes, phases)
        for _ in range(_ROUNDS):
            possible = torch.stft(torch.istft(spectrum, **options), **options, return_complex=True)
            spectrum, before = magnitudes * (possible + _MOMENTUM * (possible - before)).sgn(), possible
        return torch.istft(spectrum, **options)[: len(mel) * hop].numpy()

    @cached_property
    def _unmixing(self) -> Tensor:
        return torch.from_numpy(np.linalg.pinv(mel_filters(self.audio).toarray()))


def _from_file(source: str, audio: Audio) -> nn.Module:
    """The authors' V1, V2 or V3, or a checkpoint of their training script."""
    if not (config_file := Path(source).with_name("config.json")).is_file():
        raise InputError(f"{source} needs the config.json that it was trained with, in the same folder")
    with loading(config_file, _HINT):
        stated = msgspec.json.decode(read_text(config_file), type=dict)
    if lacking := [name for name in (*_SIZES, "resblock") if name not in stated]:
        raise InputError(f"{config_file} has no {lacking[0]!r}. {_HINT}.")
    _check_mels(source, stated, audio)
    try:
        stored = torch.load(source, map_location="cpu", weights_only=True)
    except Exception:  # torch has no narrower kind, and its message advises to load the file unsafely.
        raise InputError(f"{source} is damaged, or not a file of plain tensors. {_HINT}.") from None
    if not isinstance(stored, dict) or "generator" not in stored:
        raise InputError(f"{source} holds no generator. Of a training's files, that is g_*, and not do_*.")
    with loading(source, f"Its tensors don't fit {config_file}"):
        sizes = {name: stated[name] for name in _SIZES}
        config = transformers.SpeechT5HifiGanConfig(model_in_dim=audio.bands, normalize_before=False, **sizes)
        model = transformers.SpeechT5HifiGan(config)
        if str(stated["resblock"]) == "2":
            model.resblocks = nn.ModuleList(_LightBlock(block) for block in model.resblocks)
        model.load_state_dict({"mean": model.mean, "scale": model.scale} | _folded(stored["generator"]))
    return model


def _from_transformers(source: str, audio: Audio) -> nn.Module:
    if source.startswith((".", "/")) and not Path(source).exists():
        raise InputError(f"--vocoder: {source} does not exist")
    with loading(source, _HINT):
        options = hub_options(source, needs_tokenizer=False)
        stated, _ = transformers.PretrainedConfig.get_config_dict(source, **options)
        if "resblock" in stated:
            raise InputError(
                f"{source} is a folder as HiFi-GAN's authors make it: name the generator's file in it"
            )
        kind = next(iter(stated.get("architectures") or [""]))
        if kind not in ("SpeechT5HifiGan", "FastSpeech2ConformerHifiGan"):
            raise InputError(f"{source} is neither a SpeechT5HifiGan nor a FastSpeech2ConformerHifiGan")
        options |= {"output_loading_info": True, "dtype": torch.float32}
        model, report = getattr(transformers, kind).from_pretrained(source, **options)
    require_weights(source, report["missing_keys"])
    sizes = {"num_mels": model.config.model_in_dim, "hop_size": math.prod(model.config.upsample_rates)}
    _check_mels(source, stated | sizes, audio)
    return model


def _check_mels(source: str, stated: Mapping[str, Any], audio: Audio) -> None:
    for theirs, ours in _NAMES.items():
        # An fmax of null is the whole range.
        value = stated.get(theirs, getattr(audio, ours))
        if (value := audio.sample_rate / 2 if value is None else value) != getattr(audio, ours):
            raise InputError(
                f"{source} needs mels with {ours} {value!r}, but the model's have {getattr(audio, ours)}."
                f" Choose another vocoder, or train with {flag(ours)} {value}."
            )


def _folded(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Under transformers' names. Weight norm stores each filter as a length and a direction."""
    folded = {name: value for name, value in weights.items() if not name.endswith(("weight_g", "weight_v"))}
    for name in (name.removesuffix("_v") for name in weights if name.endswith("weight_v")):
        length, direction = weights[f"{name}_g"], weights[f"{name}_v"]
        folded[name] = length * direction / direction.norm(dim=(1, 2), keepdim=True)
    return {name.replace("ups.", "upsampler."): value for name, value in folded.items()}


class _LightBlock(nn.Module):
    """V3's residual block, which transformers lacks: that of V1 without every second convolution."""

    def __init__(self, full: Any) -> None:
        super().__init__()
        self.convs, self.slope = full.convs1, full.leaky_relu_slope

    def forward(self, values: Tensor) -> Tensor:
        for convolution in self.convs:
            values = values + convolution(functional.leaky_relu(values, self.slope))
        return values
