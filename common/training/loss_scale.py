"""fp16's loss scale. torch's GradScaler starts with a rank's first batch, and a rank here may have none."""

from dataclasses import dataclass

_GROWTH_STEPS = 2000


@dataclass
class LossScale:
    """All ranks see the same overflows, so all hold the same scale."""

    value: float = 2.0**16
    steps_since_change: int = 0

    def after_good_step(self) -> None:
        self.steps_since_change += 1
        if self.steps_since_change == _GROWTH_STEPS:
            self.value, self.steps_since_change = self.value * 2, 0

    def after_overflow(self) -> bool:
        """Halves the scale. False if it is 1 already, since the scale is then not to blame."""
        if self.value <= 1:
            return False
        self.value, self.steps_since_change = self.value / 2, 0
        return True
