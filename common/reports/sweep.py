"""Many runs side by side, the best first: the settings that differ, and the scores over folds and seeds."""

import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from os.path import commonpath
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, TypeVar

from common.files.digest import digest_value
from common.reports.mislabelled import predictions_of
from common.reports.page import Listing, as_text, element, section, write_page
from common.reports.run_report import LOSS, draw_grid, draw_loss, read_curves
from common.runtime.errors import InputError, suggest
from common.runtime.runs import METRICS, RUN_RECORD, logged, read_record, recorded_fork
from common.settings import flag
from common.settings.recipes import is_built_in
from common.settings.stored import read_run

T = TypeVar("T")

_PLACES = ("data", "model", "init_from", "fork")
"""A resume may change these, so they name a run's inputs, and only the content tells those apart."""
_CONTENT, _VALIDATION = "data and code", "best/ validation"
_NO_SETS = ("eval", "best", "best_on_tests", "by_class", "shared_rows")
_LONGEST_NAME = 60


@dataclass(frozen=True)
class Run:
    folder: Path
    seed: int
    fold: int
    """From 1, or 0 without --fold."""
    settings: dict[str, str]
    """By flag, all that defines the run but its seed and fold, less the settings that did nothing in it."""
    places: dict[str, str]
    content: str
    """A digest of its data and code."""
    results: dict[str, Any]
    lower_is_better: bool | None
    """None for an older run of one's own recipe."""

    @classmethod
    def read(cls, folder: Path) -> "Run":
        run, record, path = read_run(folder), read_record(folder / RUN_RECORD), folder / "results.json"
        try:
            results = dict(json.loads(path.read_bytes())) if path.exists() else {}
        except (TypeError, ValueError):
            raise InputError(f"{path} is damaged") from None
        stored, unused = dict(run.settings), record.get("unused", ())
        seed, fold = stored.pop("seed", 0), 0
        # A recipe of one's own may have another setting by that name.
        if "split_seed" in stored and "/" in str(stored.get("fold")):
            fold, stored["folds"] = map(int, stored.pop("fold").split("/"))
        settings = {"recipe": run.recipe.rpartition(".")[2]}
        settings |= {flag(name): _text(value) for name, value in stored.items() if name not in unused}
        places = {flag(n): _text(run.config.get(n)) for n in _PLACES if n not in (*stored, *unused)}
        settings |= {
            "--fork": places.pop("--fork", "None"),
            "--fork-step": _text(recorded_fork(folder).get("step")),
        }
        settings.setdefault("--folds", "None")
        content = digest_value([run.inputs, run.code])
        # Older runs don't record it.
        usual = results.get("metric") in ("loss", "distance") if is_built_in(run.recipe) else None
        is_low = record.get("lower_is_better", usual)
        return cls(folder, seed, fold, settings, places, content, results, is_low)

    @property
    def validated(self) -> float | None:
        """The score that chose best/."""
        return (self.results.get("best") or {}).get(self.results.get("metric"))

    @property
    def ends_at_its_best(self) -> bool:
        return not self.results.get("best") or self.results["best"]["step"] == self.results["step"]

    def scores(self, metric: str | None) -> dict[str, tuple[float | None, int]]:
        """Each set's score and size: by `metric`, else by the one that chose best/, else by all it has."""
        results, metric = self.results, metric or self.results.get("metric")
        sets = {name: of for name, of in results.items() if isinstance(of, dict) and name not in _NO_SETS}
        if results.get("best"):
            on_tests = {f"best/ {name}": of for name, of in results.get("best_on_tests", {}).items()}
            sets = {_VALIDATION: results["best"]} | on_tests | sets
        return {
            f"{name} {key}": (value, summary.get("count") or 1)
            for name, summary in sets.items()
            for key, value in summary.items()
            if key == (metric or key)
            and key not in ("count", "step")
            and isinstance(value, float | int | None)
        }


@dataclass(frozen=True)
class Group:
    """Runs that differ only in their seed and fold."""

    by_seed: list[list[Run]]
    described: dict[str, str]

    @property
    def runs(self) -> list[Run]:
        return [run for folds in self.by_seed for run in folds]

    def scores(self, column: str, metric: str | None = None) -> list[float | None]:
        """For each seed, the mean of its finished folds, weighted by their rows."""
        pooled: list[float | None] = []
        for folds in self.by_seed:
            parts: list[Any] = [run.scores(metric).get(column, (None, 1)) for run in folds if run.results]
            is_known = parts and all(value is not None for value, _ in parts)
            pooled.append(fmean(*zip(*parts, strict=True)) if is_known else None)
        return pooled

    @property
    def is_finished(self) -> bool:
        return self.described["state"] == "finished"

    @property
    def merits(self) -> list[float]:
        """Each seed's validation score, signed so that higher is better. Empty unless all are known."""
        first = self.runs[0]
        scores = self.scores(f"{_VALIDATION} {first.results.get('metric')}")
        if first.lower_is_better is None or None in scores or not self.is_finished:
            return []
        return [-score if first.lower_is_better else score for score in scores if score is not None]


class Sweep:
    """Runs in groups. Validation alone orders those: a test set's score is shown, and decides nothing."""

    def __init__(self, folders: Iterable[Path]) -> None:
        runs = list(map(Run.read, {folder.resolve(): folder for folder in folders}.values()))
        varied = _differing([run.settings for run in runs])

        def alike(run: Run) -> list[str | None]:
            return [run.settings.get(name) for name in varied]

        # Each fold may have another digest, so the folds of a seed are known by their data's place.
        pooled = _gathered(
            runs,
            lambda run: [alike(run), run.seed, run.places if run.fold else id(run)],
            lambda run: run.fold,
        )
        by_kind = _gathered(
            pooled, lambda folds: [alike(folds[0]), _state(folds)], lambda folds: folds[0].seed
        )
        groups = []
        for seeds in by_kind:
            first = seeds[0][0]
            groups.append(Group(seeds, first.places | first.settings | _state(seeds[0])))
        self.metric = _shared_metric([group.by_seed[0] for group in groups if group.merits])
        """What the groups are ordered by, if they are."""
        if self.metric:
            groups.sort(key=lambda group: -fmean(group.merits or [-math.inf]))
        self.groups = groups

        described = [group.described for group in groups]
        differing = _differing(described)
        if "recipe" in differing:  # Recipes differ in nearly all settings.
            differing = [name for name in differing if name in ("recipe", "state", *map(flag, _PLACES))]
        # A digest tells a reader little, so it stands only where nothing else says that the inputs differ.
        if any(name in differing for name in ("state", "--folds", *map(flag, _PLACES))):
            without = [name for name in differing if name != _CONTENT]
            if len({tuple(map(each.get, without)) for each in described}) == len(described):
                differing = without
        if "state" not in differing and any(each["state"].endswith("folds") for each in described):
            differing.append("state")
        self.differences = [{name: each.get(name, "") for name in differing} for each in described]

    def table(self, metric: str | None = None) -> Listing:
        columns = self._columns(metric)
        rows = [
            [
                str(group.runs[0].folder) + (", ..." if group.runs[1:] else ""),
                *(_spread(group.scores(column, metric)) for column in columns),
                " ".join(str(folds[0].seed) for folds in group.by_seed),
                *differences.values(),
            ]
            for group, differences in zip(self.groups, self.differences, strict=True)
        ]
        # The scores come first, since many settings may differ, and run off the screen.
        return Listing("Scores and settings", ["runs", *columns, "seeds", *self.differences[0]], rows)

    def _columns(self, metric: str | None) -> list[str]:
        runs = [run for group in self.groups for run in group.runs]
        columns = list(dict.fromkeys(name for run in runs for name in run.scores(metric)))
        if metric and not columns:
            known = {key for run in runs for key in run.results.get("eval", {})} - {"count"}
            raise InputError(f"--metric: no run has {metric!r}. {suggest(metric, sorted(known))}")
        if all(run.ends_at_its_best for run in runs):
            return [name for name in columns if not name.startswith("best/ ")]
        return columns

    def remarks(self, metric: str | None = None) -> Iterator[str]:
        """How to read the table, and what it shows."""
        runs = [run for group in self.groups for run in group.runs]
        means = ["the folds, weighted by their rows"] * any(run.fold for run in runs)
        means += ["the seeds, ± their standard deviation"] * any(group.by_seed[1:] for group in self.groups)
        if means:
            yield f"A score is the mean over {', and then over '.join(means)}."
        ranked = [group.merits for group in self.groups if group.merits]
        if not self.metric or len(ranked) < 2:
            if self.groups[1:] and not any(run.results.get("best") for run in runs):
                yield "The runs are not ranked: none has a validation score, and a test set must not choose."
            elif ranked[1:]:
                yield "The runs are not ranked: they validate on different rows or by different metrics."
            return
        first, second, *_ = ranked
        lead = f"{self.names()[0]} leads by {fmean(first) - fmean(second):.2g}"
        yield f"The best comes first, by the validation {self.metric} of best/."
        if metric not in (None, self.metric):
            yield f"To choose by {metric}, train the runs with --metric {metric}."
        elif not (first[1:] and second[1:]):
            yield f"{lead}, which may be chance: it takes several seeds of each to tell."
        else:
            spread = max(stdev(first), stdev(second))
            verdict = "within" if fmean(first) - fmean(second) <= spread else "more than"
            yield f"{lead}, which is {verdict} the spread of the seeds (± {spread:.2g})."

    def names(self) -> list[str]:
        """For each group, the settings that set it apart, or where those are too many its first folder."""
        names = list(map(_as_flags, self.differences))
        if all(0 < len(name) <= _LONGEST_NAME for name in names) and len(set(names)) == len(names):
            return names
        if not self.groups[1:]:
            return ["all"]
        above = commonpath([group.runs[0].folder.absolute().parent for group in self.groups])
        return [
            str(group.runs[0].folder.absolute().relative_to(above)) + ", ..." * bool(group.runs[1:])
            for group in self.groups
        ]

    def as_text(self, metric: str | None = None) -> list[str]:
        return [*as_text(self.table(metric)), *self.remarks(metric)]

    def write_page(self, path: Path, metric: str | None = None, more: Sequence[Listing] = ()) -> None:
        losses, others, names = [], [], self.names()
        for group, name in zip(self.groups, names, strict=True):
            for run in group.runs:
                curves = read_curves(logged(run.folder / METRICS))
                if LOSS in curves:
                    losses.append((name, curves.pop(LOSS)))
                    others.append((name, curves))
        # Two tables, so that no number of settings pushes a score out of sight.
        table, end = self.table(metric), 1 + len(self._columns(metric))
        scores = [
            [name, *(cell.replace(" ", "\N{NO-BREAK SPACE}") for cell in row[1:end])]
            for name, row in zip(names, table.rows, strict=True)
        ]
        settings = [
            [row[0], row[end], _as_flags(differences)]
            for row, differences in zip(table.rows, self.differences, strict=True)
        ]
        parts = [
            section(Listing("Scores", table.columns[:end], scores), is_wide=True),
            *(element("p", remark) for remark in self.remarks(metric)),
            section(
                Listing("The settings that differ", ["runs", "seeds", "settings"], settings), is_wide=True
            ),
            element("h2", "By step"),
            draw_loss(losses),
            *map(section, more),
            draw_grid(others),
        ]
        write_page(path, f"{sum(len(group.runs) for group in self.groups)} runs", parts)


def _shared_metric(contenders: Sequence[list[Run]]) -> str | None:
    """The metric by which all validate, if that is on the same rows. Each contender is a seed's folds."""
    yardsticks = {
        (folds[0].results["metric"], sum(run.results["best"].get("count", 0) for run in folds))
        for folds in contenders
    }
    if len({run.content for folds in contenders for run in folds}) > 1:
        scored = (predictions_of(run.folder for run in folds) for folds in contenders)
        ids = (sorted(str(row["id"]) for row in rows if "id" in row) for rows in scored)
        if len({digest_value(each) for each in ids if each}) > 1:
            return None
    return yardsticks.pop()[0] if len(yardsticks) == 1 else None


def _as_flags(settings: dict[str, str]) -> str:
    """Unset ones are left out, unless there is no other."""
    used = [f"{name} {value}" for name, value in settings.items() if value]
    return " ".join([each for each in used if not each.endswith(" None")] or used)


def _differing(described: Sequence[dict[str, str]]) -> list[str]:
    """The settings with several values among the runs that have them."""
    names = dict.fromkeys(name for each in described for name in each)
    return [name for name in names if len({each[name] for each in described if name in each}) > 1]


def _gathered(items: Iterable[T], kind: Callable[[T], object], number: Callable[[T], int]) -> list[list[T]]:
    """The items of each kind, by their number. The same run made twice adds nothing, so it starts a list."""
    lists: dict[tuple[str, int], list[T]] = {}
    repeats: Counter[tuple[str, int]] = Counter()
    for item in items:
        repeats[key := json.dumps(kind(item)), number(item)] += 1
        lists.setdefault((key, repeats[key, number(item)]), []).append(item)
    return [sorted(each, key=number) for each in lists.values()]


def _state(folds: list[Run]) -> dict[str, str]:
    """What a seed's runs have in common besides their settings."""
    done = sum(bool(run.results) for run in folds)
    if folds[0].fold and done < int(count := folds[0].settings["--folds"]):
        state = f"{done} of {count} folds"
    else:
        state = "finished" if done else "unfinished"
    return {_CONTENT: digest_value([run.content for run in folds])[:6], "state": state}


def _spread(values: Sequence[float | None]) -> str:
    known = [value for value in values if value is not None]
    if not known:
        return ""
    text = f"{fmean(known):.4g}" + (f" ± {stdev(known):.2g}" if known[1:] else "")
    return text if len(known) == len(values) else f"{text} (of {len(known)})"


def _text(value: object) -> str:
    return " ".join(map(str, value)) if isinstance(value, list) else str(value)
