"""A run's log, progress bar, metrics.jsonl and report.html."""

import json
import logging
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from statistics import fmean, median_low
from typing import Any

import torch
from tqdm import tqdm

from common.data import Share
from common.reports.page import Exhibit
from common.reports.run_report import Summaries, class_tables, write_report
from common.runtime import logs
from common.runtime.atomic import json_line, new_file, write_text, writing
from common.runtime.errors import DiskFull
from common.runtime.runs import (
    FINGERPRINTS,
    METRICS,
    MODEL_RECORD,
    TRACE,
    logged,
    logged_lines,
    read_record,
    recorded_fork,
)
from common.settings import Settings
from common.training.dashboards import TensorBoardLog, WandbLog
from common.training.evaluation import describe
from common.training.step import StepResult
from common.training.task import Scores, Validation
from common.world import World

log = logging.getLogger(__name__)

_REPORT_SECONDS = 120
_LONG_WAIT, _SETTLING_STEPS = 0.3, 20
_TIMED_STEPS, _TIMED_SECONDS = 10, 30
"""The expected time comes after so many steps, or sooner if they are slow."""

JOURNAL_FILES = (METRICS, TRACE, FINGERPRINTS)


class Tracker:
    """Writes on rank 0 only. Rates cover the steps since the last logged one, less validating and saving."""

    def __init__(
        self,
        folder: Path,
        origin: Path,
        done: int,
        total: int,
        settings: Settings,
        world: World,
        length_unit: str = "tokens",
        command: str | None = None,
        validation: Validation | None = None,
    ) -> None:
        """`origin` is the run whose records up to step `done` this one goes on from."""
        self._folder, self._total, self._writes = folder, total, world.is_main
        self.journal = Journal(folder, origin, done, world.is_main)
        self.command = command
        """For the report: the one that repeats the run."""
        self._wandb = WandbLog(folder, settings) if settings.wandb and world.is_main else None
        self._services: list[WandbLog | TensorBoardLog] = [self._wandb] if self._wandb else []
        if settings.tensorboard and world.is_main:
            self._services.append(TensorBoardLog(folder, done))
        self._first_step, self._started = done, time.monotonic()
        self._settings, self._reported_at = settings, self._started
        self._world, self._length_unit = world, length_unit
        self._totals = defaultdict[str, float](float)
        """Over the steps since the last logged one, under the names of the rates that they give."""
        self._has_warned_of_input, self._described_speed = False, ""
        self._validation, self._baseline = validation, dict[str, float]()
        self._first_times: list[float] | None = []
        """Each step's seconds, until the expected time has been said."""
        self._bar = logs.new_bar(world.is_main, total=total, initial=done, unit="step")

    def step(
        self, step: int, rows: int, seconds: float, waited: float, result: StepResult, tokens: int = 0
    ) -> None:
        """`waited` is the part of the `seconds` in which this rank waited for its data before the step."""
        totals = self._totals
        totals["seconds"] += seconds
        totals["rows_per_second"] += rows
        totals["steps_per_second"] += 1
        totals["data_wait"] += waited + result.data_wait
        if tokens:
            totals[f"{self._length_unit}_per_second"] += tokens
        if by_rank := result.rank_seconds:
            totals["rank_wait"] += max(by_rank) - fmean(by_rank)
        self._bar.set_postfix_str(f"loss {result.loss:.4f}  {self._described_speed}", refresh=False)
        self._bar.update()
        if result.fingerprint:
            self.journal.append(FINGERPRINTS, {"step": step, "gradient": result.fingerprint})
        if result.skipped:
            log.warning("step %d is skipped: %s", step, result.skipped)
        if (times := self._first_times) is not None:
            times.append(seconds)
            is_enough = len(times) >= min(_TIMED_STEPS, (self._total - self._first_step) / 2)
            if is_enough or sum(times[1:]) > _TIMED_SECONDS:
                self.say_expected_time(step)

    def say_expected_time(self, step: int) -> None:
        """Once in an invocation. It takes the median, since the first steps also compile and warm up."""
        times, self._first_times = self._first_times, None
        if times and (left := self._total - step):
            pace = median_low(times)
            log.info(
                f"expected time: about {_roughly(pace * left)} more, at {pace:.3g} s a step up to step"
                f" {self._total}, plus validation"
            )

    def note_baseline(self, scores: Mapping[str, float]) -> None:
        """Takes the scores of the first weights. They go into step 1's entry, which a resume keeps."""
        log.info("before step 1  validation: %s", describe(scores))
        self._send({"step": 0, "eval": scores})
        self._baseline, self._started = dict(scores), time.monotonic()

    def against_baseline(self) -> list[str]:
        """A sentence on whether training has helped, if there is a baseline."""
        record, validation = self._folder / "best" / MODEL_RECORD, self._validation
        # A fork's log begins with its parent's, which may have validated on other data.
        if not (self._writes and validation and record.exists()) or recorded_fork(self._folder).get("step"):
            return []
        first, metric = next(logged(self._folder / METRICS, 1), {}), validation.metric
        before, best = first.get("baseline", {}).get(metric), read_record(record)["eval"].get(metric)
        if before is None or best is None:
            return []
        has_helped = best < before if validation.lower_is_better else best > before
        return [
            f"Training has {'' if has_helped else 'not '}improved the validation {metric}: it was"
            f" {before:.4g} before step 1, and is {best:.4g} for best/."
        ]

    def record(
        self,
        step: int,
        epoch: int,
        lr: float,
        result: StepResult,
        scores: Mapping[str, float] | None,
        losses: Mapping[str, float] | None = None,
    ) -> None:
        """Writes a log entry. `scores` are a validation's, and `losses` cover the steps since the last."""
        speed = self._take_speed()
        entry: dict[str, Any] = {"step": step, "epoch": epoch, "loss": result.loss, "lr": lr}
        entry |= {**(losses or {}), "grad_norm": result.grad_norm, "ranks": self._world.size, **speed}
        optional = {
            "terms": len(result.terms) > 1 and result.terms,
            "metrics": result.metrics,
            "skipped": result.skipped,
            "eval": scores,
        }
        entry |= {name: value for name, value in optional.items() if value}
        self.journal.append(METRICS, entry | ({"baseline": self._baseline} if self._baseline else {}))
        self._baseline = {}
        self._send(entry)
        # The first steps also wait for the workers to start.
        is_waiting = speed["data_wait"] > _LONG_WAIT and step - self._first_step > _SETTLING_STEPS
        if is_waiting and not self._has_warned_of_input:
            self._has_warned_of_input = True
            log.warning(
                f"the input is the bottleneck: {speed['data_wait']:.0%} of a step waits for data."
                f" Try more --workers than {self._settings.workers}, or a faster disk."
            )

        left = (time.monotonic() - self._started) / (step - self._first_step) * (self._total - step)
        line = f"step {step}/{self._total}  epoch {epoch}  loss {result.loss:.4f}"
        if losses and losses["loss_mean"] != result.loss:
            line += " (mean {loss_mean:.4f}, most {loss_max:.4f} at {loss_max_step})".format(**losses)
        line += f"  {describe(result.metrics)}".rstrip() + f"  lr {lr:.2e}  {self._described_speed}"
        log.info("%s  %s left", line, tqdm.format_interval(left), extra=logs.SHOWN_BY_BAR)
        if scores:
            log.info("step %d  validation: %s", step, describe(scores))

    def _take_speed(self) -> dict[str, float]:
        """The rates of the interval that ends here, which the log and the bar show from now on."""
        totals, self._totals = self._totals, defaultdict(float)
        speed = {name: total / totals["seconds"] for name, total in totals.items() if name != "seconds"}
        if self._world.size > 1:
            # The ranks' times come a step late, so after a slow step they can exceed a short interval.
            speed["rank_wait"] = min(1.0, speed.get("rank_wait", 0.0))
        if self._world.device.type == "cuda":
            speed["peak_gpu_gib"] = torch.cuda.max_memory_allocated(self._world.device) / 2**30
        forms = {
            "rows_per_second": "{:.0f} rows/s",
            f"{self._length_unit}_per_second": "{:.0f} " + f"{self._length_unit}/s",
            "peak_gpu_gib": "peak {:.1f} GiB",
            "rank_wait": "ranks wait {:.0%}",
        }
        self._described_speed = "  ".join(forms[name].format(speed[name]) for name in forms if name in speed)
        return speed

    def add_scores(self, step: int, scores: Mapping[str, float]) -> None:
        """Adds to the last record the scores of its validation, which a stop has put off until now."""
        log.info("step %d  validation: %s", step, describe(scores))
        self._send({"step": step, "eval": scores})
        records = list(logged_lines(self._folder / METRICS, step)) if self._writes else []
        if records and json.loads(records[-1])["step"] == step:  # A full disk may have cost that record.
            records[-1] = json_line(json.loads(records[-1]) | {"eval": scores})
            write_text(self._folder / METRICS, "".join(records))

    @property
    def report_is_due(self) -> bool:
        return self._writes and time.monotonic() - self._reported_at > _REPORT_SECONDS

    def report(
        self,
        step: int,
        scores: Mapping[str, Scores],
        show: Callable[[Scores | None], Iterable[Exhibit]] | None,
        outcome: Sequence[str] = (),
        more_scores: Summaries | None = None,
    ) -> None:
        """At a run's end, `outcome` has the sentences to lead with, and `more_scores` those of best/."""
        if not self._writes:
            return
        unfinished = f"The run is unfinished. This page is of step {step} of {self._total}."
        try:
            exhibits: list[Exhibit] = [
                table for name, scored in scores.items() for table in class_tables(name, scored.details)
            ]
            exhibits += show(next(iter(scores.values()), None)) if show else []
            if self._wandb:
                self._wandb.show(step, exhibits)
            write_report(
                self._folder / "report.html",
                logged(self._folder / METRICS, step),
                {name: scored.summary() for name, scored in scores.items()} | dict(more_scores or {}),
                exhibits,
                self._settings.defining(),
                [*(outcome or [unfinished]), *self.against_baseline()],
                self.command,
            )
        except Exception as error:  # A fault in a recipe's pictures must not end the run.
            log.warning("report.html is not written: %r", error)
        self._reported_at = time.monotonic()

    def trace(self, step: int, rows: list[int]) -> None:
        self.journal.append(TRACE, {"step": step, "rows": rows})

    def close(self) -> None:
        self._bar.close()
        for service in self._services:
            service.close()

    def _send(self, entry: Mapping[str, Any]) -> None:
        for service in self._services:
            service.log(entry)


def _roughly(seconds: float) -> str:
    units = {"days": 86400, "hours": 3600, "minutes": 60}
    unit = next((name for name, size in units.items() if seconds >= 2 * size), "seconds")
    count = seconds / units.get(unit, 1)
    return f"{count:,.{int(count < 10)}f} {unit}"


def consumed_rows(share: Share, world: World) -> list[int]:
    """A step's rows as the ranks loaded them, and not as planned, so that the trace can show a fault."""
    loaded = chain(*world.gather([part.draws for part in share.micro_batches.values()]))
    pairs = (zip(draws.positions.tolist(), draws.rows.tolist(), strict=True) for draws in loaded)
    return [row for _, row in sorted(chain(*pairs))]


class Journal:
    """Rank 0's files that get a line for a step: metrics.jsonl, trace.jsonl and fingerprints.jsonl.

    A full disk is noted and not raised, so that the ranks can first stop together and save.
    """

    def __init__(self, folder: Path, origin: Path, step: int, writes: bool) -> None:
        """Goes on from the lines of the run in `origin` up to `step`, so that no step appears twice."""
        self._folder, self._writes = folder, writes
        self.failure: DiskFull | None = None
        for name in JOURNAL_FILES:
            if writes and ((origin / name).exists() or (folder / name).exists()):
                with new_file(folder / name) as file:
                    file.writelines(logged_lines(origin / name, step))

    def append(self, name: str, entry: Mapping[str, Any]) -> None:
        try:
            if self._writes:
                with writing(path := self._folder / name), path.open("a", encoding="utf-8") as file:
                    file.write(json_line(entry))
        except DiskFull as full:
            self.failure = full

    def make_durable(self) -> None:
        """Call this before a checkpoint, whose steps a resume will not log again."""
        for path in (self._folder / name for name in JOURNAL_FILES):
            # A checkpoint is worth more than the log's last lines.
            with suppress(OSError), path.open("rb") as file:
                os.fsync(file.fileno())
