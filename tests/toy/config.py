from dataclasses import dataclass

from common.settings import Recipe, Settings
from common.settings.kinds import Free


@dataclass(frozen=True, kw_only=True)
class Config(Settings):
    rows: int = 53
    noise: bool = True
    """Augmentation, dropout and BatchNorm."""
    blocks: int = 0
    """Residual blocks, which --shard needs."""
    nan_rows: tuple[int, ...] = ()
    loss_factor: float = 1.0
    scripted_scores: tuple[float, ...] = ()
    """What the validations report, in turn."""
    pause: Free[float] = 0.0
    """Seconds that each micro-batch takes."""
    rows_that_fit: Free[int] = 1000
    stuck_rank: Free[int | None] = None
    """It never ends its third micro-batch."""
    unreadable_row: Free[int | None] = None


def laptop():
    return Config(global_batch=12, epochs=3, lr=0.02, warmup=0.2, log_every=1, trace=True)


def long():
    return Config(global_batch=12, max_steps=100_000, log_every=1, trace=True, pause=0.02, eval_every=100_000)


RECIPE = Recipe({"laptop": laptop, "long": long}, "long")
