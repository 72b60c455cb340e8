"""`--postnet text`: the final frames are made anew from what the attention has read.

In training the decoder is shown each true frame, so its cheapest guess at the next one is a smoothed copy.
Speaking freely, it copies its own blur, and the paper's post-net sees nothing else. This one sees no frame,
only the attended text before and after, so it can't lean on something that speaking does not have.
"""

from torch import Tensor, nn

from recipes.tacotron2.config import Layout
from recipes.tacotron2.convnext import Blocks


class TextPostnet(nn.Module):
    def __init__(self, layout: Layout, bands: int) -> None:
        super().__init__()
        self.width = layout.postnet_width
        self.to_frames = nn.Linear(layout.encoder_width, layout.frames_per_step * self.width)
        self.blocks = Blocks(layout.blocks, self.width, 7)
        self.spectrum = nn.Linear(self.width, bands)
        nn.init.zeros_(self.spectrum.weight)
        nn.init.zeros_(self.spectrum.bias)

    def forward(self, contexts: Tensor, is_frame: Tensor) -> Tensor:
        """From rows by decoder steps, to rows by frames by bands."""
        hidden = self.to_frames(contexts).view(len(contexts), -1, self.width)
        return self.spectrum(self.blocks(hidden[:, : is_frame.shape[1]], is_frame))
