import io
import random
import time
import wave
from dataclasses import replace
from itertools import count

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from common.cli import train_as_script
from common.data import Purpose, key, seed_generators
from common.runtime import launched
from common.runtime.errors import InputError
from common.training import Listing, Objective, Picture, Scores, Sound, Task, Validation, predict_rows, train


class Sequences:
    def __init__(self, config, noise):
        generator = np.random.default_rng(1)
        self.config, self.noise = config, noise
        self.lengths = generator.integers(1, 20, config.rows)
        self.values = [generator.normal(size=(length, 4)).astype(np.float32) for length in self.lengths]

    def __len__(self):
        return len(self.values)

    def __getitem__(self, row):
        if row == self.config.unreadable_row:
            raise InputError(f"row {row} is unreadable")
        values = torch.tensor(self.values[row])
        if self.noise:
            values = values + 0.1 * (torch.randn_like(values) + np.random.rand() + random.random())
        return row, values


def collate(items):
    rows, values = zip(*items, strict=True)
    mask = pad_sequence([torch.ones(len(row)) for row in values], batch_first=True)
    return {"rows": torch.tensor(rows), "values": pad_sequence(values, batch_first=True), "mask": mask}


class Block(nn.Module):
    def __init__(self, noise):
        super().__init__()
        # Seven rows leave the last of five ranks without any.
        self.norm, self.inner, self.outer = nn.LayerNorm(64), nn.Linear(64, 7), nn.Linear(7, 64)
        self.dropout = nn.Dropout(0.1 * noise)

    def forward(self, hidden):
        return hidden + self.dropout(self.outer(self.inner(self.norm(hidden)).tanh()))


class Model(nn.Module):
    def __init__(self, noise, blocks=0):
        super().__init__()
        self.tokens = nn.Sequential(nn.Linear(4, 64), nn.LayerNorm(64), nn.Tanh(), nn.Dropout(0.2 * noise))
        self.token_head = nn.Linear(64, 4)
        self.norm = nn.BatchNorm1d(64) if noise else nn.Identity()
        self.image_head = nn.Conv2d(4, 3, 3).to(memory_format=torch.channels_last)
        self.unused = nn.Linear(2, 2)
        self.blocks = nn.ModuleList(Block(noise) for _ in range(blocks))

    def forward(self, batch):
        hidden = self.tokens(batch["values"])
        for block in self.blocks:
            hidden = block(hidden)
        hidden = hidden * batch["mask"][..., None]
        pooled = self.norm(hidden.sum(1) / batch["mask"].sum(1, keepdim=True))
        return self.token_head(hidden), self.image_head(pooled.view(-1, 4, 4, 4)).mean((2, 3))


def objective(config):
    calls = count(1)

    def sums(model, batch):
        time.sleep(3600 if next(calls) == 3 and launched.rank() == config.stuck_rank else config.pause)
        if len(batch["rows"]) > config.rows_that_fit:
            torch.empty(2**60, dtype=torch.uint8, device=batch["rows"].device)
        tokens, classes = model(batch)
        by_row = nn.functional.cross_entropy(classes.float(), batch["rows"] % 3, reduction="none")
        poison = torch.tensor([np.nan if row in config.nan_rows else 1.0 for row in batch["rows"].tolist()])
        by_token = (tokens.float() - batch["values"]).square().sum(2) * batch["mask"]
        return {"rows": (by_row * poison.to(by_row)).sum(), "tokens": by_token.sum() * config.loss_factor}

    return Objective(
        sums, {"rows": lambda batch: len(batch["rows"]), "tokens": lambda batch: batch["mask"].sum()}
    )


def make_model(config):
    seed_generators(key(config.seed, Purpose.INITIAL_WEIGHTS))
    return Model(config.noise, config.blocks)


def classify(model, batch):
    return zip(batch["rows"].tolist(), model(batch)[1].argmax(1).tolist(), strict=True)


def show(scores):
    yield Listing("Guesses", ["row", "guess"], [list(row.values()) for row in scores.predictions[:3]])
    Image.new("RGB", (4, 4)).save(png := io.BytesIO(), "png")
    yield Picture("A picture: of <nothing>", png.getvalue())
    with wave.open(wav := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(800))
    yield Sound("A sound", wav.getvalue())


def make_task(config, world):
    model, scripted = make_model(config), iter(config.scripted_scores)
    dataset, plain = Sequences(config, config.noise), Sequences(replace(config, unreadable_row=None), False)

    def validate():
        pairs = predict_rows(model, classify, plain, config, world, collate=collate, lengths=plain.lengths)
        accuracy = next(scripted, float(np.mean([row % 3 == guess for row, guess in pairs])))
        return Scores({"accuracy": accuracy}, [{"row": row, "prediction": guess} for row, guess in pairs])

    def export(folder):
        save_file(
            {name: value.contiguous() for name, value in model.state_dict().items()},
            folder / "model.safetensors",
        )

    task = Task(
        recipe="toy",
        inputs={"the data": config.data.read_text() if config.data else "built in"},
        dataset=dataset,
        collate=collate,
        lengths=dataset.lengths,
        min_rows=2 if config.noise else 1,
        objective=objective(config),
        evaluations={"dev": validate},
        validation=Validation("dev", config.metric or "accuracy"),
        export=export,
        show=show,
    )
    return model, task


def main(config, world):
    return train(*make_task(config, world), config, world)


if __name__ == "__main__":
    train_as_script(__package__)
