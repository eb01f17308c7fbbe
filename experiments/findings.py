"""From stored rows to means and paired differences, with their confidence intervals."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from scipy import stats  # type: ignore[import-untyped]

from experiments.results import Row

Samples = dict[Any, float]  # By window or by seed.


class Estimate(NamedTuple):
    """A mean, and half the width of its 95% confidence interval."""

    mean: float
    margin: float

    @classmethod
    def of(cls, values: Iterable[float]) -> Estimate:
        x = np.array(list(values))
        return cls(x.mean(), stats.t.ppf(0.975, len(x) - 1) * stats.sem(x))

    def __format__(self, spec: str) -> str:
        return f"{self.mean:{spec}} ± {self.margin:{spec.lstrip('+')}}"


def difference(ours: Samples, theirs: Samples | None) -> Estimate | None:
    """Over the samples that both have, unless they are the same run."""
    shared = [] if theirs is None or theirs is ours else [key for key in ours if key in theirs]
    return Estimate.of(ours[key] - theirs[key] for key in shared) if theirs and shared else None


def grouped(rows: Iterable[Row], key: Callable[[Row], Any]) -> dict[Any, list[Row]]:
    groups: dict[Any, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups


def hardware(rows: list[Row]) -> list[Row]:
    """For each model, format and device. BF16 is the same chip's; Blackwell's unit is Hopper's."""
    groups = grouped(rows, lambda row: (row["model"], row["format"], row["device"]))
    losses = {
        key: {(row["batch"], i): x for row in group for i, x in enumerate(row["loss"])}
        for key, group in groups.items()
    }
    found = []
    for (model, format, device), group in groups.items():
        loss = losses[model, format, device]
        chip = device.partition("[")[0].replace("blackwell", "hopper")
        found.append(
            {"model": model, "format": format, "device": device, "windows": len(loss)}
            | {"above_bfloat16": difference(loss, losses.get((model, "bfloat16", chip)))}
            | {"above_ideal": difference(loss, losses.get((model, format, "ideal")))}
            | {"kl": np.mean([row["kl"] for row in group])}
            | {"top1_changed": 1 - np.mean([row["top1"] for row in group])}
        )
    return found


def train(rows: list[Row]) -> list[Row]:
    """For each recipe, paired by seed."""
    alike = (r | {"device": "backend", "first_seed": r["seed"], "loss": [r["loss"]]} for r in rows)
    return train_devices(alike)


def train_devices(rows: Iterable[Row]) -> list[Row]:
    """For each recipe and device, paired by seed."""
    losses = {
        key: {row["first_seed"] + i: x for row in group for i, x in enumerate(row["loss"])}
        for key, group in grouped(rows, lambda row: (row["recipe"], row["device"])).items()
    }
    return [
        {"recipe": recipe, "device": device, "seeds": len(loss)}
        | {"loss": np.mean(list(loss.values()))}
        | {"above_float32": difference(loss, losses.get(("float32", "backend")))}
        | {"above_ideal": difference(loss, losses.get((recipe, "ideal")))}
        for (recipe, device), loss in losses.items()
    ]


def four_bits(rows: list[Row]) -> list[Row]:
    """For each configuration and method, the run that did best on the validation windows."""
    groups = grouped(rows, lambda r: (r["model"], r["weights"], r["scheme"], r["method"]))
    best = (min(group, key=lambda row: np.mean(row["validation"])) for group in groups.values())
    return [
        row
        | {text: Estimate.of(row[text]) for text in ("test", "other")}
        | {"perplexity": np.exp(np.mean(row["loss"]))}
        for row in best
    ]
