"""Has every device compute one and the same micro-batch. A faulty card gives wrong numbers, and no error."""

import logging
import socket
from collections import Counter

import torch
from torch import nn

from common.data import seed_generators
from common.runtime.errors import RunFailed
from common.training import hardware
from common.training.fingerprints import digest_of
from common.world import World

log = logging.getLogger(__name__)


def compare_devices(world: World) -> None:
    """Fails if a device's bits are not those of most devices of its kind. Every rank calls this."""
    place = f"rank {world.rank} ({world.device} on {socket.gethostname()})"
    reports = world.gather((hardware.platform(world.device), place, digest_of_a_pass(world.device)))
    for kind in dict.fromkeys(kind for kind, _, _ in reports):
        digests = {place: digest for their_kind, place, digest in reports if their_kind == kind}
        usual, votes = Counter(digests.values()).most_common(1)[0]
        if votes == len(digests):
            outcome = f"ok: {votes} devices agree" if votes > 1 else "not compared: there is only one device"
            log.info("same bits      %s, of the kind %s", outcome, kind)
            continue
        # Without a majority, any of them may be the wrong one.
        odd = [place for place, digest in digests.items() if digest != usual or 2 * votes <= len(digests)]
        raise RunFailed(
            f"one micro-batch gave other bits on {', '.join(odd)} than on other devices of the kind {kind}."
            " Unless their drivers, libraries or processors differ, a device is faulty."
        )


def digest_of_a_pass(device: torch.device) -> str:
    """Of the outputs and gradients of a convolution and a Transformer layer, in each precision."""
    hardware.configure(threads=1, exact=True)
    seed_generators(0)
    model = nn.Sequential(
        nn.Conv2d(3, 64, 3, padding=1),
        nn.Flatten(2),
        nn.TransformerEncoderLayer(256, 4, 1024, dropout=0, batch_first=True),
    ).to(device)
    images = torch.rand(16, 3, 16, 16).to(device)
    results = []
    # The half precisions run on a GPU's tensor cores, which fp32 leaves untried.
    for precision in ("fp32", "fp16") if device.type == "cuda" else ("fp32",):
        model.zero_grad()
        with hardware.autocast(device, precision):
            output = model(images)
        output.float().sin().mean().backward()
        results.append(digest_of([output, [parameter.grad for parameter in model.parameters()]]))
    return digest_of(results)
