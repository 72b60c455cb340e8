"""`samestep compare`: what differs between runs, and for two the first step where they part."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from common.files.digest import digest_file
from common.files.outputs import check_file, keep_receipt
from common.runtime.errors import InputError
from common.runtime.runs import FINGERPRINTS, METRICS, RUN_RECORD, TRACE, last_state, logged, read_record
from common.settings import flag
from common.settings.stored import StoredRun, read_run

_BEYOND_ROUNDING = 1e-3


def compare(first: Path, second: Path) -> Iterator[str]:
    runs = first, second
    stored = [read_run(run) for run in runs]
    one, other = map(_described, stored)
    idle = {flag(name) for run in runs for name in read_record(run / RUN_RECORD).get("unused", ())}
    # An older run lacks only the newer settings that are no part of a run.
    for run, own, others in zip(stored, (one, other), (other, one), strict=True):
        idle |= {name for name in others.keys() - own.keys() if run.is_older and name.startswith("--")}
    differing = [name for name in one | other if str(one.get(name)) != str(other.get(name))]
    differing = [name for name in differing if name not in idle]
    yield "What differs:" if differing else "The settings are the same."
    yield from (f"  {name}: {one.get(name)} | {other.get(name)}" for name in differing)
    one, other = (run.inputs for run in stored)
    changed = [name for name in one | other if one.get(name) != other.get(name)]
    yield f"The content differs of: {', '.join(changed)}." if changed else "The data is the same."

    rows = _agreement(runs, TRACE) or "are not compared: that needs --trace in both runs"
    yield f"The rows {rows}."
    if agreement := _agreement(runs, FINGERPRINTS):
        yield f"The gradients' bits {agreement}."
    yield from _where_losses_part(runs)
    weights = [run / "final/model.safetensors" for run in runs]
    if all(map(Path.exists, weights)):
        same = digest_file(weights[0]) == digest_file(weights[1])
        yield "The final weights " + ("are the same, to the bit." if same else "differ.")


def compare_many(runs: list[Path], html: Path | None, metric: str | None) -> Iterator[str]:
    from common.reports.sweep import Sweep

    if html and (html.suffix.lower() not in (".html", ".htm") or html.is_dir()):
        raise InputError(f"--html takes the name of a page to write, such as runs.html, and not {html}")
    if html:
        check_file(html, "compare", "--html")
    # A shell's runs/* also gives logs and such.
    found = [run for run in runs if (run / RUN_RECORD).exists() or not run.exists()] or runs
    yield from (f"{run} is no run folder, and is left out." for run in runs if run not in found)
    sweep = Sweep(found)
    yield from sweep.as_text(metric)
    if not html:
        yield "--html FILE writes a page with the curves."
        return
    try:
        sweep.write_page(html, metric)
    except OSError as error:
        raise InputError(f"can't write {html}: {error.strerror}") from None
    keep_receipt(html, "compare")
    yield f"The curves are in {html}."


def _described(stored: StoredRun) -> dict[str, Any]:
    # The place of a fork's copy of its parent is no setting.
    newer = {name: value for name, value in stored.settings.items() if name not in stored.config}
    settings = {flag(name): value for name, value in (stored.config | newer).items() if name != "fork_copy"}
    described = {"recipe": stored.recipe} | settings
    if stored.code:
        described["the recipe's code"] = stored.code[:12]
    if layout := last_state(stored.folder).get("layout"):
        described["platform at the last checkpoint"] = layout["platform"]
        if len(layout["cut"]) > 1:
            described["processes at the last checkpoint, which cut its steps"] = layout["cut"][0]
    return described


def _in_both(runs: tuple[Path, Path], name: str) -> Iterator[tuple[int, Any, Any]]:
    """Each step that both files have, with their entries. Steps only rise, so one pair is held at a time."""
    others = logged(runs[1] / name)
    other = next(others, None)
    for one in logged(runs[0] / name):
        while other and other["step"] < one["step"]:
            other = next(others, None)
        if not other:
            return
        if other["step"] == one["step"]:
            yield one["step"], one, other


def _agreement(runs: tuple[Path, Path], name: str) -> str | None:
    """The end of a sentence, or None if the files have no step in common."""
    count = 0
    for step, one, other in _in_both(runs, name):
        if one != other:
            return f"first differ at step {step}"
        count += 1
    return f"agree in {count} steps" if count else None


def _where_losses_part(runs: tuple[Path, Path]) -> Iterator[str]:
    agreed, count = "", 0
    for step, one, other in _in_both(runs, METRICS):
        if name := next((name for name in ("lr", "loss", "grad_norm") if one[name] != other[name]), None):
            yield f"The runs part at step {step}{agreed}: {name} {one[name]} | {other[name]}."
            break
        agreed, count = f", after agreeing at step {step}", count + 1
    else:
        agreement = f"The losses agree in all {count} steps that both runs have logged."
        yield agreement if count else "There is no step that both runs have logged."
        return
    for step, *entries in _in_both(runs, METRICS):
        one, other = (entry["loss"] for entry in entries)
        # A loss that is not finite is logged as null.
        if one != other and (None in (one, other) or not math.isclose(one, other, rel_tol=_BEYOND_ROUNDING)):
            yield f"The losses first differ by over {_BEYOND_ROUNDING:.1%} at step {step}: {one} | {other}."
            return
    yield f"The losses stay within {_BEYOND_ROUNDING:.1%} of each other."
