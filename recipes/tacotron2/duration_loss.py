"""The duration model's loss, as a sum for each row. Padding is in no term."""

from collections.abc import Callable

from torch import Tensor
from torch.nn import functional

from recipes.tacotron2.card import PAD
from recipes.tacotron2.data import Batch
from recipes.tacotron2.duration_model import Forecast
from recipes.tacotron2.voice import SPREAD, within

# The melody and the durations are soon learnt by heart, and must not crowd the sound out of the encoder.
_PROSODY_WEIGHT = 0.2

COUNTS: dict[str, Callable[[Batch], Tensor]] = {
    **dict.fromkeys(("mel", "guess", "pitch", "voicing"), lambda batch: batch.frames),
    "duration": lambda batch: (batch.letters != PAD).sum(1),
}
"""For each term, what each row counts towards its mean."""


def row_sums(forecast: Forecast, batch: Batch) -> dict[str, Tensor]:
    voicing = functional.binary_cross_entropy_with_logits(
        forecast.voicing_logits, forecast.true_voicing, reduction="none"
    )
    by_frame = {
        "mel": (forecast.mels - batch.mels).abs().mean(2) / SPREAD,
        # The absolute error, since the tracker is now and then an octave off.
        "pitch": _PROSODY_WEIGHT * (forecast.pitch - forecast.true_pitch).abs() * forecast.true_voicing,
        "voicing": _PROSODY_WEIGHT * voicing,
    }
    is_frame = within(batch.frames, batch.mels.shape[1])
    sums = {name: (values * is_frame).sum(1) for name, values in by_frame.items()}
    # The gamma deviance is least at the mean duration. A squared error of logarithms would speak too fast.
    excess = forecast.alignment.durations.clamp(min=1).log() - forecast.log_durations
    deviance = (excess.exp() - excess - 1) * (batch.letters != PAD)
    return sums | {"guess": forecast.alignment.errors, "duration": _PROSODY_WEIGHT * deviance.sum(1)}
