"""The settings that say which parameters are trained, and how fast."""

from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from common.runtime.errors import InputError
from common.settings.kinds import Amount, Count, Free, own_part


@dataclass(frozen=True, kw_only=True)
class FineTuning:
    """A pattern is a parameter's or a module's name, in which * stands for any text."""

    layer_decay: Annotated[float, Meta(gt=0, le=1)] | None = None
    """Layer-wise learning rate decay: each block's rate is this times that of the block above it."""
    head_lr: Amount | None = None
    """The peak learning rate of the model's head. Default: --lr."""
    freeze: tuple[str, ...] = ()
    """Don't train the parameters or modules that match these patterns, such as 'bert.embeddings' or
    '*.layer.[0-5]'. A frozen BatchNorm keeps its statistics too."""
    lora_rank: Count | None = None
    """Train only LoRA adapters of this rank, and the head. Saved models have the adapters merged in."""
    lora_alpha: Amount | None = None
    """An adapter's output is multiplied by this over the rank. Default: twice the rank."""
    lora_targets: tuple[str, ...] = ()
    """Patterns for the layers that get an adapter, such as '*.query'. Default: the blocks' linear layers."""
    activation_checkpointing: Free[bool] = False
    """Compute each block again in the backward pass instead of keeping its activations: less memory, about
    a third more arithmetic, and the same result."""

    def fine_tuning(self) -> "FineTuning":
        """These settings alone. One that a recipe declares again is that recipe's own to act on."""
        return own_part(self, FineTuning)

    def check_fine_tuning(self) -> None:
        given = self.fine_tuning()
        if (given.lora_alpha is not None or given.lora_targets) and not given.lora_rank:
            raise InputError("--lora-alpha and --lora-targets need --lora-rank")
