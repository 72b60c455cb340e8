"""The MNIST recipe's presets. It needs no settings beyond the shared ones."""

from common.settings import PredictToFile, Recipe, Settings


def standard() -> Settings:
    return Settings(global_batch=128, epochs=4, lr=4e-3, warmup=0.1)


def laptop() -> Settings:
    return Settings(global_batch=32, epochs=8, lr=4e-3, warmup=0.1)


RECIPE = Recipe({"standard": standard, "laptop": laptop}, "standard", predict_settings=PredictToFile)
