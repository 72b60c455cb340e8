"""From a log-mel spectrogram back to sound."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.runtime.errors import InputError
from recipes.tacotron2.audio import FLOOR, Floats, mel_filters
from recipes.tacotron2.config import Audio

_ROUNDS, _MOMENTUM = 60, 0.99


def griffin_lim(mel: Floats, audio: Audio) -> Floats:
    """Finds phases that fit the magnitudes, with momentum (Perraudin et al., 2013). It needs no training."""
    # Silence after the end, since the transform needs a whole window.
    padded = np.pad(
        np.exp(np.minimum(mel, 10)), ((0, audio.fft // audio.hop + 1), (0, 0)), constant_values=FLOOR
    )
    magnitudes = (_unmixing(audio) @ torch.from_numpy(padded).T).clamp(min=0)
    options: dict[str, Any] = {
        "n_fft": audio.fft,
        "hop_length": audio.hop,
        "window": torch.hann_window(audio.fft),
    }
    phases = 2 * math.pi * torch.rand(magnitudes.shape, generator=torch.Generator().manual_seed(0))
    spectrum = before = torch.polar(magnitudes, phases)
    for _ in range(_ROUNDS):
        possible = torch.stft(torch.istft(spectrum, **options), **options, return_complex=True)
        spectrum, before = magnitudes * (possible + _MOMENTUM * (possible - before)).sgn(), possible
    return torch.istft(spectrum, **options)[: len(mel) * audio.hop].numpy()


@cache
def _unmixing(audio: Audio) -> Tensor:
    return torch.from_numpy(np.linalg.pinv(mel_filters(audio).toarray()))


def hifi_gan(source: str, log_base: str, audio: Audio, device: torch.device) -> Callable[[Floats], Floats]:
    """Loads a pretrained HiFi-GAN as a function from a log-mel spectrogram to samples.

    `log_base` is that of the spectrograms which it was trained on.
    """
    import transformers  # Its models are slow to import.

    from common.files.pretrained import is_at_hand, loading

    with loading(source, "--vocoder takes a HiFi-GAN's name on the Hugging Face hub, or its folder"):
        offline = is_at_hand(source, needs_tokenizer=False)
        stated, _ = transformers.PretrainedConfig.get_config_dict(source, local_files_only=offline)
        kind = next(iter(stated.get("architectures") or [""]))
        if kind not in ("SpeechT5HifiGan", "FastSpeech2ConformerHifiGan"):
            raise InputError(f"{source} is neither a SpeechT5HifiGan nor a FastSpeech2ConformerHifiGan")
        options = {"local_files_only": offline, "output_loading_info": True, "dtype": torch.float32}
        model, report = getattr(transformers, kind).from_pretrained(source, **options)
    if lacking := sorted(report["missing_keys"]):
        raise InputError(f"{source} has no weights for {len(lacking)} tensors, such as {lacking[0]}")
    model.to(device)
    theirs = {
        "bands": model.config.model_in_dim,
        "hop": math.prod(model.config.upsample_rates),
        "sample_rate": stated.get("sampling_rate", audio.sample_rate),
    }
    for name, value in theirs.items():
        if value != getattr(audio, name):
            raise InputError(
                f"{source} needs mels with {name} {value}, but the model's have {getattr(audio, name)}"
            )

    @torch.no_grad()
    def vocode(mel: Floats) -> Floats:
        logs = torch.from_numpy(mel).to(device) / (math.log(10) if log_base == "10" else 1)
        return model(logs).float().numpy(force=True).reshape(-1)

    return vocode
