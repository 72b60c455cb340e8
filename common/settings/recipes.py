"""What a recipe declares, how one is found among the built-in ones or in the working folder, and copied."""

import importlib.util
import keyword
import os
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common.files.digest import digest_code
from common.runtime.atomic import filled_whole
from common.runtime.errors import InputError, suggest
from common.runtime.recipe_names import built_in_names as built_in_names
from common.runtime.recipe_names import folder_of as folder_of
from common.runtime.recipe_names import names as names
from common.runtime.recipe_names import own_names
from common.runtime.runs import CHECKPOINTS, MODEL_RECORD, RUN_RECORD, model_folder, read_record
from common.settings.machine import EvalSettings, PackSettings, PredictSettings
from common.settings.shared import Settings


@dataclass(frozen=True)
class Recipe:
    """What a recipe's config.py tells the command line, as `RECIPE`."""

    presets: Mapping[str, Callable[[], Settings]]
    """`laptop` is the default without --data."""
    standard: str
    """The default preset with --data."""
    eval_settings: type[EvalSettings] = EvalSettings
    predict_settings: type[PredictSettings] = PredictSettings
    pack_settings: type[PackSettings] | None = None
    """With these, `samestep pack` calls `pack(settings)` in the recipe's data.py or pack.py."""
    fine_tuning: str | None = None
    """The default preset with --model or --init-from, where the others train from scratch."""
    on_cpu: str | None = None
    """The preset to offer where the standard one is too long for a CPU. A new run without a GPU must then
    choose a preset, a length or a stop."""


def recipe_of(package: str) -> Recipe:
    return importlib.import_module(f"{package}.config").RECIPE


def settings_class(package: str) -> type[Settings]:
    recipe = recipe_of(package)
    return type(recipe.presets[recipe.standard]())


def is_built_in(package: str) -> bool:
    """The user's own recipes are top-level packages."""
    return "." in package


def short_name(package: str) -> str:
    return package.rpartition(".")[2]


def package_of(name: str) -> str:
    """A recipe's package. The user's own becomes importable, also in the ranks started from here."""
    name = name.removeprefix("./").removesuffix("/")
    if name in built_in_names():
        return f"recipes.{name}"
    if name not in own_names():
        raise InputError(f"there is no recipe {name!r}, built in or in this folder. {suggest(name, names())}")
    _import_from_here()
    _refuse_taken(name)
    return name


def module_of_script(path: Path) -> str:
    """What to import for a file such as examples/contrastive.py."""
    file = Path(os.path.normpath(path.absolute()))
    if not file.is_file() or not file.is_relative_to(Path.cwd()):
        raise InputError(f"there is no file {path} in or below the working folder")
    _import_from_here()
    name = ".".join(file.relative_to(Path.cwd()).with_suffix("").parts)
    with suppress(ImportError, ValueError):
        if (spec := importlib.util.find_spec(name)) and spec.origin and file.samefile(spec.origin):
            return name
    raise InputError(f"Python takes {name} for another module than {path}, so that file needs another name")


def _import_from_here() -> None:
    # Last, so that no file in the working folder shadows a library.
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)


def package_of_run(recorded: object, run: Path) -> str:
    """The package of the recipe that a run names. Code is never loaded from the run's own folder."""
    if (name := str(recorded).removeprefix("recipes.")) not in names():
        raise InputError(
            f"{run} is a run of {name}, but there is no recipe {name!r}, built in or in this folder."
            " Work from the folder that holds it."
        )
    package = package_of(name)
    if not is_built_in(package) and Path(package).resolve().is_relative_to(run.resolve()):
        raise InputError(f"{run} holds the code of its own recipe, and no code is run from a run's folder")
    return package


def code_digest(package: str) -> str | None:
    """The digest of an imported package's source. None for a name that is no package."""
    file = Path(getattr(sys.modules.get(package), "__file__", None) or "")
    return digest_code(file.parent) if file.name == "__init__.py" else None


def saved_model_of(run: Path) -> tuple[Path, str]:
    """A run's saved model, or the checkpoints of one that has no final/ yet; and its recipe's package."""
    if not (run / "final").exists() and any(run.glob(f"{CHECKPOINTS}/step-*")):
        return run / CHECKPOINTS, package_of_run(read_record(run / RUN_RECORD).get("recipe"), run)
    folder = model_folder(run)
    return folder, package_of_run(read_record(folder / MODEL_RECORD).get("recipe"), run)


def require_same_code(package: str, model: Path) -> None:
    """Refuses a model of the user's own recipe if that has been edited since: it might be misread."""
    record = model.resolve().with_name(RUN_RECORD)
    stored = read_record(record).get("code") if record.exists() else None
    if stored and stored != digest_code(folder_of(package)):
        raise InputError(
            f"the code in {package}/ has changed since {model} was trained, and may give other predictions."
            " Go back to that code, or add --accept-new-code."
        )


def find_function(package: str, name: str, *modules: str) -> Callable[..., Any] | None:
    """A recipe's function, from the first of these modules that has it."""
    for module in (f"{package}.{each}" for each in modules):
        if importlib.util.find_spec(module) and hasattr(importlib.import_module(module), name):
            return getattr(sys.modules[module], name)
    return None


def copy(source: str, name: str) -> None:
    """Copies the Python files of the recipe `source` into a new folder `name` in the working folder."""
    if not (name.replace("-", "_").isidentifier() and name.isascii()) or keyword.iskeyword(name):
        raise InputError(f"{name!r} can't name a recipe. Use letters, digits, - and _, with a letter first.")
    if os.path.lexists(name) or name in built_in_names():
        raise InputError(f"{name} exists already. Choose another name.")
    _refuse_taken(name)
    package = package_of(source)
    origin = folder_of(package)
    own_import = re.compile(rf"\bfrom {re.escape(package)}(\.|(?= import))")
    try:
        with filled_whole(Path(name), last="__init__.py") as folder:
            for file in origin.rglob("*.py"):
                inside = file.relative_to(origin)
                # With relative imports, the copy's folder may be renamed. Each further dot goes up a level.
                code = own_import.sub("from " + "." * len(inside.parts), file.read_text(encoding="utf-8"))
                code = code.replace(f"train.sh {origin.name}", f"train.sh {name}")
                (folder / inside).parent.mkdir(parents=True, exist_ok=True)
                (folder / inside).write_text(code, encoding="utf-8")
    except OSError as error:
        raise InputError(f"can't write {name}: {error.strerror}") from None
    print(f"{name}/ is a copy of {source}. Read {name}/train.py, and run it with: samestep train {name}")
    print(f"After a change, check that the run is still the same on any hardware: samestep verify {name}")


def _refuse_taken(name: str) -> None:
    spec = importlib.util.find_spec(name)
    if spec and not (spec.origin and Path(spec.origin).resolve().parent == Path(name).resolve()):
        raise InputError(f"Python has a module named {name} already, so a recipe needs another name")
