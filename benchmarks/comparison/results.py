"""The table of a finished study."""

import csv
import io
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import numpy as np

import measure
from ssg2 import metrics
from ssg2.console import say, say_table
from ssg2.files import write_bytes, write_json
from ssg2.processes import processes

from . import costs, search
from .study import TEST, Study

Row = dict[str, Any]


def write_results(study: Study) -> list[Row]:
    subjects = {}
    for name, contestant in study.contestants.items():
        chosen = search.best(study.trials(name))
        sizes = study.bands, len(study.legend.codes), chosen.window if chosen else None
        subjects[name] = replace(contestant, pretrained=False), *sizes, study.config()
    measured = costs.step_costs(subjects)
    rows = [_row(study, name, measured[name]) for name in study.contestants]
    _write_csv(study.folder / "results.csv", rows)
    trials = [
        {"model": name, "trial": number, **asdict(trial)}
        for name in study.contestants
        for number, trial in enumerate(study.trials(name), start=1)
    ]
    _write_csv(study.folder / "trials.csv", trials)
    write_json(study.folder / "machine.json", measure.describe_machine(processes().device))
    _show(rows, study.legend.names)
    return rows


def iou(matrix: np.ndarray, names: tuple[str, ...]) -> float | None:
    """Of the second class if there are two, and otherwise the mean over classes."""
    scores = metrics.scores(matrix, names)
    return scores["classes"][names[1]]["iou"] if len(names) == 2 else scores["mean_iou"]


def _row(study: Study, name: str, cost: Row) -> Row:
    fits, trials, names = study.fits(name), study.trials(name), study.legend.names
    tests, chosen = [dict(np.load(folder / TEST)) for folder in fits], search.best(trials)

    def by_seed(region: str | None = None) -> list[float]:
        parts = (x["matrices"][x["regions"] == region] if region else x["matrices"] for x in tests)
        return [value for part in parts if (value := iou(part.sum(0), names)) is not None]

    overall, regions = by_seed(), dict.fromkeys(study.split.test.values())
    return {
        "model": name,
        "parameters": cost["parameters"],
        "iou": _mean(overall),
        "iou_std": stdev(overall) if overall[1:] else None,
        "iou_lowest": min(overall, default=None),
        "iou_highest": max(overall, default=None),
        **{f"region_iou_{region}": _mean(by_seed(region)) for region in regions},
        "seeds": len(fits),
        "train_seconds": _mean([fit.seconds for fit in fits.values()]),
        "test_seconds": _mean([float(test["seconds"]) for test in tests]),
        "step_seconds": cost["step_seconds"],
        "step_memory_mib": cost.get("step_memory_mib"),
        "steps": _mean([fit.steps for fit in fits.values()]),
        "ended_by_schedule": sum(fit.ended_by_schedule for fit in fits.values()),
        **{key: chosen and getattr(chosen, key) for key in ("rate", "weight_decay", "window")},
        "diverged_trials": sum(trial.state == "diverged" for trial in trials),
        "diverged_seeds": study.plan.seeds - len(fits) if chosen else 0,
        "loss": "Tanimoto (its own)" if study.contestants[name].is_ours else "CE + soft IoU",
        "weights": study.description["weights"][name] or "random",
    }


def _mean(values: list[float]) -> float | None:
    return fmean(values) if values else None


def _write_csv(path: Path, rows: list[Row]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    for row in rows:
        writer.writerow({k: f"{x:.5g}" if isinstance(x, float) else x for k, x in row.items()})
    write_bytes(path, text.getvalue().encode())


def _show(rows: list[Row], names: tuple[str, ...]) -> None:
    say(f"Test IoU, {f'of class {names[1]}' if len(names) == 2 else 'as a mean over classes'}:")
    cells = [
        [
            row["model"],
            f"{row['parameters']:,}",
            metrics.shown(row["iou"]) if row["seeds"] else "diverged",
            metrics.shown(row["iou_std"]),
            f"{1000 * row['step_seconds']:,.0f}",
            "-" if row["step_memory_mib"] is None else f"{row['step_memory_mib']:,.0f}",
            row["loss"],
        ]
        for row in rows
    ]
    say_table(["model", "parameters", "IoU", "std", "ms a step", "MiB", "loss"], cells)
