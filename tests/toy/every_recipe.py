"""Flags with which each recipe trains a tiny model on tiny data."""

from toy import language, voices
from toy.encoder import write_colours, write_encoder, write_tagged
from toy.photos import write_photo_set
from toy.sentences import write_parallel

CASES = [
    "bert",
    "bert --no-pack",
    "imagenet",
    "lm",
    "lm --max-length 128",
    "mnist",
    "tacotron2",
    "tacotron2 --decoder durations",
    "tagging",
    "translation",
    "translation --norm after",
]


def tiny(case, folder):
    """The recipe of a case such as `bert --no-pack`, and its flags."""
    recipe, *flags = case.split()
    data = folder / "data"
    if recipe == "bert":
        flags += ["--data", write_colours(data), "--model", write_encoder(folder / "encoder"), "--lr", 0.005]
    if recipe == "tagging":
        flags += ["--data", write_tagged(data), "--model", write_encoder(folder / "encoder"), "--lr", 0.005]
    if recipe == "lm":  # Chats need a longer length, so a case that gives one has those.
        own = [language.write_chats(data)] if flags else [language.write_documents(data), "--max-length", 16]
        flags += ["--data", *own, *language.SMALL]
    if recipe == "imagenet":
        flags += ["--data", write_photo_set(data), "--model", "shufflenet_v2_x0_5", "--image-size", 32]
        flags += ["--phases", "--mixup", 0.2, "--cutmix", 1]
    if recipe == "tacotron2":
        flags += [
            "--data",
            voices.write_voices(data),
            *(voices.SMALL_QUICK if "durations" in flags else voices.SMALL),
        ]
    if recipe == "translation":
        flags += ["--data", write_parallel(data), "--src", "en", "--tgt", "de", "--layers", 1, "--width", 32]
        flags += ["--max-length", 8, "--beams", 1]
    return recipe, ["--preset", "laptop", "--global-batch", 8, "--log-every", 1, *flags]
