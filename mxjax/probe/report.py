"""What `fit` and `check` found, as text."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

from mxjax._src.table import Table, by_reason, column
from mxjax._src.units.model import Model
from mxjax.probe import nans, search
from mxjax.probe.capture import Capture
from mxjax.probe.jobs import Dot, WaveDot
from mxjax.probe.rows import Rows

SHOWN = 3
UNFITTED = ("result_format", "fp16_ovfl")


@dataclasses.dataclass(frozen=True)
class Outcome:
    """How many of one job's rows a model gets wrong, and the smallest of those.

    Attributes:
        other_nans: How many of the wrong rows are NaNs with another pattern.
        hint: A reading of the instruction under which no row is wrong, if one is known.
    """

    job: Dot
    model: Model
    rows: int
    wrong: int
    smallest: list[str]
    other_nans: int = 0
    hint: str = ""

    @classmethod
    def of(cls, job: Dot, rows: Rows, model: Model) -> Outcome:
        model = model.replace(fp16_ovfl=True) if job.fp16_ovfl else model
        wrong = rows[rows[:].wrong(model)]  # A copy, so that its decoded form is not kept.
        if not len(wrong):
            return cls(job, model, len(rows), 0, [])
        numbers = wrong[wrong.wrong_numbers(model)]
        smallest = (numbers if len(numbers) else wrong).smallest_disagreements(model)
        hint = _hint(job, rows[:], model) if len(numbers) else ""
        return cls(job, model, len(rows), len(wrong), smallest, len(wrong) - len(numbers), hint)


def _hint(job: Dot, rows: Rows, model: Model) -> str:
    point = search.as_point(model)
    if job.fp16_ovfl:
        return "FP16_OVFL has no effect" if search.explains(point, [rows]) else ""
    if job.order_in_doubt and search.explains(point, [rows.renumbered()]):
        return "k is numbered otherwise: the second and third 8 of every 32 are exchanged"
    return ""


@dataclasses.dataclass(frozen=True)
class Verdict:
    """What a capture says of one parameter.

    Attributes:
        verdict: `"corrected"` if the built-in value cannot explain the rows; else `"undetermined"`
            if another value can too, with the other parameters fixed; else `"confirmed"`.
            The parameters for NaNs are `"unexplained"` if no values give every pattern.
        possible: All such values, if there are several.
    """

    parameter: str = column("parameter")
    built_in: str = column("built in")
    fitted: str = column("fitted")
    verdict: str = column("verdict")
    possible: str = column("could be")


def verdicts(point: search.Point, prior: Model, sets: Sequence[Rows]) -> Table[Verdict]:
    """A verdict on each parameter of a unit that explains `sets`."""
    fitted, ranges = search.as_model(point).parameters, search.ranges_for(sets, prior.result_format)
    trials = (point | {key: value} for key in ranges for value in ranges[key])
    # Leaving sets out can only make a parameter look less determined than it is.
    rivals = [search.as_model(p).parameters for p in trials if search.explains(p, sets[:8])]
    rules = nans.rivals(point, sets)
    rivals += [search.as_model(p).parameters for wrong, p in rules if not wrong]

    def verdict(key: str) -> Verdict:
        old, new = prior.parameters[key], fitted[key]
        possible = {new, *(rival[key] for rival in rivals)}
        word = "corrected" if new != old else "undetermined" if possible != {new} else "confirmed"
        if key in search.NAN_KEYS and rules[0][0]:
            word = "unexplained"
        if key.endswith("nan_bits"):
            old, new, possible = _pattern(old), _pattern(new), set(map(_pattern, possible))
        return Verdict(key, str(old), str(new), word, _runs(possible) if possible != {new} else "")  # type: ignore[call-arg]

    return Table(verdict(key) for key in fitted if key not in UNFITTED)


def _pattern(bits: int | None) -> str:
    return "None" if bits is None else f"{bits:08X}"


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
    forms: str = column("jobs that match", ">")
    rows: int = column("rows", ",d")
    wrong: int = column("wrong", ",d")


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """The result of `fit` or `check`, which prints in full.

    Attributes:
        capture: What was recorded, with the comparison of each conversion.
        outcomes: One for each matrix job. A fit counts held-out rows.
        model: The model that was checked, or the one that was fitted if there is any.
        verdicts: For a fit, one table for each unit.
        left_out: For a fit, how many pairs of formats the model does not multiply.
        other_nans: For a fit, whether the model gives some NaNs another pattern.
    """

    capture: Capture
    outcomes: list[Outcome]
    model: Model | None
    verdicts: list[Table[Verdict]] | None = None
    left_out: int = 0
    other_nans: bool = False

    @property
    def matches(self) -> bool:
        """Whether the model gives every bit of every dot product."""
        return not (self.left_out or self.other_nans or any(x.wrong for x in self.outcomes))

    def __repr__(self) -> str:
        parts = [str(self.capture)]
        parts += by_reason("The runner refused", self.capture.refused)
        stopped = "the run stopped. Run run.py again in the same folder"
        parts += by_reason(
            "There is no result for", dict.fromkeys(self.capture.unfinished, stopped)
        )
        if self.capture.version == 1 and any(isinstance(x.job, WaveDot) for x in self.outcomes):
            parts += [
                "A version 1 capture has rows on D's diagonal only, so D's layout is untested."
            ]
        for i, table in enumerate(self.verdicts or []):
            parts += [f"Unit {i + 1}:", str(table)]
        parts += ["Rows that the fit did not use:"] * (self.verdicts is not None)
        return "\n\n".join([*parts, *self._dots(), *self._conversions(), self._conclusion()])

    def _dots(self) -> list[str]:
        if not self.outcomes:
            return []

        def heading(job: Dot) -> str:
            return (
                job.instruction
                + ", other selectors" * any(job.sels)
                + ", FP16_OVFL" * job.fp16_ovfl
            )

        def total(name: str) -> _Total:
            own = [outcome for outcome in self.outcomes if heading(outcome.job) == name]
            matching = f"{sum(not outcome.wrong for outcome in own)} of {len(own)}"
            return _Total(name, matching, sum(x.rows for x in own), sum(x.wrong for x in own))

        names = dict.fromkeys(heading(outcome.job) for outcome in self.outcomes)
        hints = {x.job.name: x.hint for x in self.outcomes if x.hint}
        examples = [
            "\n  ".join(
                [f"The smallest rows that disagree for {x.job.name}, under {x.model}:", *x.smallest]
            )
            for x in self.outcomes
            if x.wrong
        ]
        table = str(Table(map(total, names)))
        return [table, *by_reason("Another reading explains", hints), *examples[:SHOWN]]

    def _conversions(self) -> list[str]:
        if not (count := len(self.capture.conversions)):
            return []
        wrong = Table(result for result in self.capture.conversions if result.wrong)
        summary = f"{count - len(wrong)} of {count} conversions match mxjax.isa in every bit."
        return [summary, str(wrong)] if wrong else [summary]

    def _conclusion(self) -> str:
        if not self.outcomes:
            return "This capture has no dot products."
        if self.model is None:
            return "No parameters were found that explain this capture."
        if self.left_out:
            return (
                f"{self.model} leaves out {self.left_out} pairs of formats: no parameters explain "
                "them, or instructions that take them differ from each other."
            )
        wrong = [outcome for outcome in self.outcomes if outcome.wrong]
        if not self.matches and all(x.wrong == x.other_nans for x in wrong):
            return f"{self.model} gives every number, but not the pattern of every NaN."
        plain = [x for x in self.outcomes if x.job == x.job.plain]
        if wrong and plain and not (self.other_nans or any(x.wrong for x in plain)):
            return (
                f"{self.model} matches with selectors of 0 and FP16_OVFL clear, but not otherwise."
            )
        return f"{self.model} {'matches' if self.matches else 'does not match'} these dot products."
