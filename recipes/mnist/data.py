"""Grey images as bytes, with their labels."""

from pathlib import Path

import torch
from torch.utils.data import TensorDataset

from common.runtime.errors import InputError
from common.settings import Machine
from recipes.mnist.formats.idx import find_idx, read_idx, torchvision_idx


def load(data: Path | None, split: str, machine: Machine) -> TensorDataset:
    """`split` is "train" or "t10k", as MNIST's files are named."""
    if data is None:
        from sklearn.datasets import load_digits

        digits, rows = load_digits(), slice(1500) if split == "train" else slice(1500, None)
        return TensorDataset(torch.tensor(digits.images[rows] * 15).byte(), torch.tensor(digits.target[rows]))
    if str(data) == "synthetic" and not data.exists():
        noise = torch.randint(256, (10_000, 28, 28), generator=torch.Generator().manual_seed(len(split)))
        return TensorDataset(noise.byte(), noise[:, 0, 0] % 10)
    folder = data if data.exists() else torchvision_idx(machine.cache_dir, str(data))
    images = read_idx(find_idx(folder, f"{split}-images"), dimensions=3)
    labels = read_idx(find_idx(folder, f"{split}-labels"), dimensions=1)
    if len(images) != len(labels):
        raise InputError(f"{folder} has {len(images)} {split} images, but {len(labels)} labels")
    return TensorDataset(torch.from_numpy(images), torch.from_numpy(labels).long())
