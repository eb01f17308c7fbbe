"""What `fit` and `check` found, as text."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

from mxjax._hardware.model import Model
from mxjax._table import Table, by_reason, column
from mxjax.probe import search
from mxjax.probe.capture import Capture
from mxjax.probe.jobs import Dot
from mxjax.probe.rows import Rows

SHOWN = 3


@dataclasses.dataclass(frozen=True)
class Outcome:
    """How many of one form's rows a model gets wrong, and the smallest of those."""

    job: Dot
    model: Model
    rows: int
    wrong: int
    smallest: list[str]

    @classmethod
    def of(cls, job: Dot, rows: Rows, model: Model) -> "Outcome":
        wrong = rows[rows[:].wrong(model)]  # A copy, so that its decoded form is not kept.
        return cls(job, model, len(rows), len(wrong), wrong.smallest_disagreements(model))


@dataclasses.dataclass(frozen=True)
class Verdict:
    """What a capture says of one parameter.

    Attributes:
        verdict: `"corrected"` if the built-in value cannot explain the rows; else `"undetermined"`
            if another value can too, with the other parameters fixed; else `"confirmed"`.
        possible: All such values, if there are several.
    """

    parameter: str = column("parameter")
    built_in: str = column("built in")
    fitted: str = column("fitted")
    verdict: str = column("verdict")
    possible: str = column("could be")


def verdicts(point: search.Point, prior: Model, sets: Sequence[Rows]) -> Table[Verdict]:
    """A verdict on each parameter of a unit that explains `sets`."""
    fitted, ranges = search.as_model(point).parameters, search.ranges_for(sets)
    trials = (point | {key: value} for key in ranges for value in ranges[key])
    # Leaving sets out can only make a parameter look less determined than it is.
    rivals = [search.as_model(p).parameters for p in trials if search.explains(p, sets[:8])]

    def verdict(key: str) -> Verdict:
        old, new = prior.parameters[key], fitted[key]
        possible = {new, *(rival[key] for rival in rivals)}
        word = "corrected" if new != old else "undetermined" if possible != {new} else "confirmed"
        shown = (f"{x:08X}" if key == "nan_bits" else str(x) for x in (old, new))
        return Verdict(key, *shown, word, _runs(possible) if possible != {new} else "")  # type: ignore[call-arg]

    return Table(map(verdict, fitted))


def _runs(values: set[Any]) -> str:
    numbers = sorted(value for value in values if type(value) is int)
    runs = (
        [n for _, n in run]
        for _, run in itertools.groupby(enumerate(numbers), lambda p: p[1] - p[0])
    )
    texts = [f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return ", ".join(texts + sorted(str(value) for value in values if type(value) is not int))


@dataclasses.dataclass(frozen=True)
class _Total:
    instruction: str = column("instruction")
    forms: str = column("forms that match", ">")
    rows: int = column("rows", ",d")
    wrong: int = column("wrong", ",d")


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """The result of `fit` or `check`, which prints in full.

    Attributes:
        capture: What was recorded, with the comparison of each conversion.
        outcomes: One for each instruction and pair of formats. A fit counts held-out rows.
        model: The model that was checked, or the one that was fitted if there is any.
        verdicts: For a fit, one table for each unit.
        left_out: For a fit, how many pairs of formats the model does not multiply.
    """

    capture: Capture
    outcomes: list[Outcome]
    model: Model | None
    verdicts: list[Table[Verdict]] | None = None
    left_out: int = 0

    @property
    def matches(self) -> bool:
        """Whether the model gives every bit of every dot product."""
        return not (self.left_out or any(outcome.wrong for outcome in self.outcomes))

    def __repr__(self) -> str:
        parts = [str(self.capture)]
        parts += by_reason("The runner refused", self.capture.refused)
        for i, table in enumerate(self.verdicts or []):
            parts += [f"Unit {i + 1}:", str(table)]
        parts += ["Rows that the fit did not use:"] * (self.verdicts is not None)
        return "\n\n".join([*parts, *self._dots(), *self._conversions(), self._conclusion()])

    def _dots(self) -> list[str]:
        def total(name: str) -> _Total:
            own = [outcome for outcome in self.outcomes if outcome.job.instruction == name]
            matching = f"{sum(not outcome.wrong for outcome in own)} of {len(own)}"
            return _Total(name, matching, sum(x.rows for x in own), sum(x.wrong for x in own))

        names = dict.fromkeys(outcome.job.instruction for outcome in self.outcomes)
        examples = [
            "\n  ".join(
                [f"The smallest rows that disagree for {x.job.name}, under {x.model}:", *x.smallest]
            )
            for x in self.outcomes
            if x.wrong
        ]
        return [str(Table(map(total, names))), *examples[:SHOWN]]

    def _conversions(self) -> list[str]:
        if not (count := len(self.capture.conversions)):
            return []
        wrong = Table(result for result in self.capture.conversions if result.wrong)
        summary = f"{count - len(wrong)} of {count} conversions match mxjax.isa in every bit."
        return [summary, str(wrong)] if wrong else [summary]

    def _conclusion(self) -> str:
        if self.model is None:
            return "No parameters were found that explain this capture."
        if self.left_out:
            return (
                f"{self.model} leaves out {self.left_out} pairs of formats: no parameters explain "
                "them, or instructions that take them differ from each other."
            )
        return f"{self.model} {'matches' if self.matches else 'does not match'} these dot products."
