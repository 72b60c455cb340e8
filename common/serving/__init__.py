"""A finished model outside its run: loaded into a program, or exported for a server."""

import ast
import importlib
import logging
import shutil
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from common.files.cards import CARD, public_card
from common.files.outputs import check_new_folder
from common.runtime.atomic import filled_whole
from common.runtime.errors import InputError, suggest
from common.settings import recipes
from common.settings.kinds import checked
from common.settings.recipes import find_function, short_name

__all__ = ["export", "import_extra", "load"]

log = logging.getLogger(__name__)

FORMATS = {"onnx": "model.onnx", "ctranslate2": "model.bin", "piper": CARD}
"""Each with the file that is written last."""
_SCRIPT = "predict.py"


def load(run: str | Path, **options: Any) -> Callable[[Iterable[Any]], list[dict[str, Any]]]:
    """A function from a list of inputs to a prediction for each, as `samestep predict` would write it.

    Args:
        run: A run folder, for its final model or else its newest checkpoint, or a saved model such as
            RUN/best.
        options: Flags of `samestep predict` by their Python names, such as `top_k=3` or `device="cpu"`.
    """
    # These import torch, which the command's --help does without.
    from common.data.seeding import generators_restored
    from common.serving.unfinished import as_saved_model
    from common.world import World, choose_device

    folder, package = recipes.saved_model_of(Path(run))
    if not options.get("accept_new_code"):
        recipes.require_same_code(package, folder)
    if not (predictor := find_function(package, "predictor", "predict")):
        raise InputError(f"the recipe {package} has no `predictor` in its predict.py, which load() calls")
    kind = recipes.recipe_of(package).predict_settings
    names = [name for name in kind.__dataclass_fields__ if name not in ("input", "output")]
    for name in options.keys() - names:
        raise InputError(f"there is no option {name!r}. {suggest(name, names)}")
    options = {name: checked(kind, name, value, name) for name, value in options.items()}
    settings = kind(input=Path("the input"), output=Path(), **options)
    with generators_restored(), as_saved_model(folder, package, machine=settings) as saved:
        predict = predictor(saved, settings, World(choose_device(settings.device)))

    def predict_all(inputs: Iterable[Any]) -> list[dict[str, Any]]:
        if isinstance(inputs, str | bytes | Path):
            raise InputError("the model takes a list of inputs, so put this one into a list")
        if isinstance(inputs, Mapping) or hasattr(inputs, "columns"):  # These would give their keys.
            given = type(inputs).__name__
            raise InputError(f"the model takes a list of inputs, such as one column, not a {given}")
        # Prediction seeds the generators, which are the calling program's too.
        with generators_restored():
            return predict(some) if (some := list(inputs)) else []

    return predict_all


def export(run: Path, to: str, out: Path, accept_new_code: bool = False, **vocoding: Any) -> None:
    """Writes a folder that serves a run's model alone. It stays empty unless the export agrees with the run.

    The recipe has a `to_FORMAT(saved model, empty folder)` in export.py, exported/ or predict.py. That may
    return a script for raw inputs, which imports neither samestep nor torch. Default: exported/FORMAT.py.
    A voice's also takes the `vocoding` flags.
    """
    from common.serving.unfinished import as_saved_model  # It imports torch.

    check_new_folder(out)
    folder, package = recipes.saved_model_of(run)
    if not accept_new_code:
        recipes.require_same_code(package, folder)
    modules = "export", "exported", "predict"
    writers = {name: find_function(package, f"to_{name}", *modules) for name in FORMATS}
    if not (write := writers.get(to)):
        offered = " or ".join(name for name in FORMATS if writers[name])
        what = f"exports only --to {offered}" if offered else "has no export"
        raise InputError(f"the recipe {short_name(package)} {what}")
    if vocoding and not writers["piper"]:
        raise InputError(f"--vocoder is for a voice, and the recipe is {short_name(package)}")
    with as_saved_model(folder, package) as saved, filled_whole(out, FORMATS[to]) as partial:
        script = write(saved, partial, **vocoding) or recipes.folder_of(package) / "exported" / f"{to}.py"
        readme = public_card(saved)
        if script.exists():  # Its docstring, in Markdown, ends the README.
            shutil.copyfile(script, partial / _SCRIPT)
            use = ast.get_docstring(ast.parse(script.read_bytes())) or f"See `{_SCRIPT}`."
            readme += f"\n## Use\n\n{use}\n"
        if readme:
            (partial / CARD).write_text(readme, encoding="utf-8")
    log.info("exported %s to %s", folder, out)


def import_extra(name: str, extra: str) -> ModuleType:
    """Imports an optional package, or names the extra that has it."""
    try:
        return importlib.import_module(name)
    except ImportError:
        raise InputError(f"--to {extra} needs the {extra} extra: pip install {name}") from None
