"""From a black box or a capture to a verified model."""

import dataclasses
import fnmatch
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from mxjax._src.files import PathLike
from mxjax._src.formats import ELEMENTS, Format, as_format
from mxjax._src.units.builtin import MODELS
from mxjax._src.units.devices import as_model
from mxjax._src.units.model import Evidence, Input, Model, attested
from mxjax.probe import capture, nans, questions, search
from mxjax.probe.jobs import Dot
from mxjax.probe.report import Outcome, Report, verdicts
from mxjax.probe.rows import Form, Rows, is_nan
from mxjax.probe.search import Point

FIRST_ROWS, FRESH_ROWS, ROUNDS = 1 << 13, 1 << 16, 12
DEEPEST = 256
FAILURES = 3  # A search that fails is slow, so a fit gives up after this many.


class Unexplained(ValueError):
    """No parameters were found that explain a black box.

    Attributes:
        model: The best that were found.
    """

    def __init__(self, message: str, model: Model | None = None) -> None:
        super().__init__(message)
        self.model = model


def identify(
    fn: Callable[..., Any], *, a_format: Format | str, b_format: Format | str, k: int, seed: int = 0
) -> Model:
    """The model of a black box that computes rows of dot products.

    It is returned once it has matched 65,536 fresh rows in every bit. It multiplies the given
    formats only, and its evidence is `"inferred"`.

    Args:
        fn: Maps `(a_codes, b_codes, c)` to `d`. Codes are `[rows, k]`: uint8, or uint16 for
            bfloat16 and float16, or uint32 for TF32. `c` and `d` are float32 `[rows]`, all in
            NumPy. For each format with block scales, their uint8 codes `[rows, k / block]` follow
            as one more argument.
        a_format: A `Format`, its name, or an element's name for no scales. A tensor scale is
            applied after the unit, and so is left out.
        b_format: Likewise.
        k: The depth of `fn`, up to 256.
        seed: Seeds the rows.

    Returns:
        The model.

    Raises:
        Unexplained: If no model matches. The message shows the smallest rows that disagree.
        TypeError: If `fn` returns anything but one float32 for each row.
        ValueError: If no unit takes these formats, or `k` is not whole blocks of them.

    Examples:
        >>> import mxjax as mx
        >>> from mxjax import probe
        >>> def black_box(a, b, c):
        ...     e4m3 = mx.Format("e4m3", block=None)
        ...     x = mx.MXArray.from_codes(a[:, None, :], None, e4m3)
        ...     w = mx.MXArray.from_codes(b[:, :, None], None, e4m3, axis=-2)
        ...     return mx.scaled_matmul(x, w, c[:, None, None], hardware="ada").ravel()
        >>> probe.identify(black_box, a_format="e4m3", b_format="e4m3", k=16).sum_bits
        13
    """
    form, rng = _checked_form(a_format, b_format, k), np.random.default_rng(seed)

    def ask(count: int, near: Model) -> Rows:
        rows = questions.draw(form, count, rng, near)
        scales = (x for x in (rows.scale_a, rows.scale_b) if x.size)
        d = np.asarray(fn(*map(np.copy, (rows.a, rows.b, rows.c, *scales))))
        if (d.dtype, d.shape) != (np.float32, (count,)):
            raise TypeError(f"fn must return float32 of shape ({count},); got {d.dtype} {d.shape}.")
        return dataclasses.replace(rows, d=d.copy().view(np.uint32))

    rows = ask(FIRST_ROWS, MODELS["gfx950"])
    units = (unit for model in MODELS.values() for unit in model.units)
    kin = (unit for unit in units if any(a.wide == form.a.wide for a, _ in unit.inputs))
    starts = [search.as_point(unit) for unit in kin if unit.result_format == "float32"]
    for _ in range(ROUNDS):
        point = nans.fit(search.fit([rows], starts), [rows])
        model = search.as_model(point).replace(name="identified", inputs=frozenset([form[:2]]))
        if not search.explains(point, [rows]):
            break
        fresh = ask(FRESH_ROWS, model)
        if not len(missed := fresh[fresh.wrong(model)]):
            if not rows.wrong(model).any():
                return model
            break
        settled = search.explains(point, [missed]) and rows.wrong(model).any()
        rows, starts = Rows.join([rows, missed]), [point]
        if settled:  # The adder holds, and no rule for NaNs does.
            break
    summary = "No parameters explain this black box."
    if search.explains(point, [rows]):
        summary = "This error's `model` explains the black box but for the patterns of its NaNs."
    raise Unexplained(
        f"{summary} The best parameters that were found get {rows.wrong(model).sum()} of "
        f"{len(rows)} rows wrong. The smallest:\n" + "\n".join(rows.smallest_disagreements(model)),
        model,
    )


def _checked_form(a_format: Format | str, b_format: Format | str, k: int) -> Form:
    a, b = (
        Input(ELEMENTS[x]) if isinstance(x, str) and x in ELEMENTS else Input.of(as_format(x))
        for x in (a_format, b_format)
    )
    if (a.wide or b.wide) and a != b:
        raise ValueError(f"A 16-bit or TF32 instruction takes one format twice; got {a} and {b}.")
    small, large = sorted(side.block or 1 for side in (a, b))
    if k not in range(2, DEEPEST + 1) or k % large or large % small:
        raise ValueError(
            f"k must be from 2 to {DEEPEST} and hold whole blocks, and one format's block must "
            f"divide the other's; got k={k!r} for {a} and {b}."
        )
    MODELS["gfx950"].replace(inputs=frozenset([(a, b)]))  # Refuses elements that no model takes.
    return Form(a, b, int(k))


def check(path: PathLike, hardware: Model | str | None = None) -> Report:
    """Compares every row of a capture with a model: by default, the built-in one of its target.

    Returns:
        The report, which prints in full.

    Raises:
        ValueError: If the file is no capture, or the model multiplies nothing in it.

    Examples:
        >>> from mxjax import probe
        >>> probe.check("probes/capture.zip", "hopper").matches  # doctest: +SKIP
        True
    """
    recorded = capture.read(path)
    model = as_model(hardware or recorded.target, "check")
    if model.result_format != (own := MODELS[recorded.target].result_format):
        raise ValueError(
            f"{model} has {model.result_format} accumulators, but this capture's are {own}. "
            f"Check it against a model such as {recorded.target!r}."
        )
    outcomes = [
        Outcome.of(job, rows, unit)
        for job, rows in recorded.dots.items()
        if (unit := capture.unit_for(model, job.form))
    ]
    if recorded.dots and not outcomes:
        raise ValueError(f"{model} multiplies none of the formats in a {recorded.target} capture.")
    return Report(recorded, outcomes, model)


@dataclasses.dataclass
class _Unit:
    """Parameters, the rows that they were fitted to, and the built-in unit that they replace."""

    point: Point
    sets: dict[Dot, Rows]
    prior: Model


def fit(path: PathLike, instructions: str = "*") -> Report:
    """Infers a model from some of a capture's rows, and verifies it on the others.

    The report's `model` multiplies only the pairs of formats for which every held-out bit of every
    instruction matches. It is `"silicon"` if the capture is from a device, and `None` if there is
    no such pair. If no rule gives the patterns of the NaNs, it has every other bit right and is
    `"inferred"`. Jobs with other scale selectors or modes are compared with it, and not fitted.

    Args:
        path: The capture.
        instructions: A glob, to fit only some instructions if they differ from each other.

    Returns:
        The report, which prints in full.

    Raises:
        ValueError: If the file is no capture, or has no dot products of those instructions.

    Examples:
        >>> from mxjax import hardware, probe
        >>> hardware.save(probe.fit("probes/capture.zip").model, "card.json")  # doctest: +SKIP
    """
    recorded = capture.read(path)
    if not recorded.dots:
        raise ValueError(
            f"{str(path)!r} has no dot products to fit. mxjax probe check says why, and compares "
            "its conversions."
        )
    jobs = [job for job in recorded.dots if fnmatch.fnmatch(job.instruction, instructions)]
    if not jobs:
        names = ", ".join(dict.fromkeys(job.instruction for job in recorded.dots))
        raise ValueError(f"{instructions!r} matches no matrix instruction. There are: {names}.")
    dots = {job: recorded.dots[job] for job in jobs if job == job.plain}
    # Beside the leading forms, a few rows of each keep the search quick.
    used = {job: min(len(dots[job]) * 3 // 4, 24_576) for job in capture.leaders(dots)}
    used |= {job: min(len(rows) // 2, 1024) for job, rows in dots.items() if job not in used}
    units, unexplained = _units({job: dots[job][:n] for job, n in used.items()}, recorded.target)

    chosen = {job: unit.point for unit in units for job in unit.sets}
    outcomes, points = {}, chosen | unexplained
    for job in jobs:
        model, rows = capture.built_in(recorded.target, job.form), recorded.dots[job]
        if job.plain in points:
            model = _derived(model, points[job.plain])
        outcomes[job] = Outcome.of(job, rows[used[job] :] if job in chosen else rows, model)

    # A model knows formats, not instructions, so one unit must serve all that take a pair.
    owners = {job.form[:2]: chosen[job] for job in reversed(dots) if job in chosen}

    def served(job: Dot) -> bool:
        if job not in chosen or outcomes[job].wrong > outcomes[job].other_nans:
            return False
        owner = owners[job.form[:2]]
        return owner is chosen[job] or search.explains(owner, [dots[job]])

    failed = {job.form[:2] for job in dots if not served(job)}
    verified = [(u.point, {p for p in owners if owners[p] is u.point} - failed) for u in units]
    tables = [verdicts(unit.point, unit.prior, list(unit.sets.values())) for unit in units]
    kept = [job for job in dots if job.form[:2] not in failed]
    exact = not any(_wrong_nans(owners[job.form[:2]], dots[job]) for job in kept)
    evidence: Evidence = "silicon" if recorded.from_silicon and exact else "inferred"
    result = _assembled(verified, f"{recorded.target}_probed", evidence)
    return Report(recorded, list(outcomes.values()), result, tables, len(failed), not exact)


def _wrong_nans(point: Point, rows: Rows) -> bool:
    rows = rows[is_nan(rows.d)]
    return bool(len(rows) and rows.wrong(search.as_model(point)).any())


def _derived(prior: Model, point: Point) -> Model:
    """The parameters, under a name that says how they differ from the built-in ones."""
    fitted = search.as_model(point).parameters
    changes = {key: value for key, value in fitted.items() if value != prior.parameters[key]}
    return prior.replace(**changes) if changes else prior


def _units(sets: dict[Dot, Rows], target: str) -> tuple[list[_Unit], dict[Dot, Point]]:
    """As few units as explain the sets; and for each set that none does, the best attempt."""
    units, unexplained, attempts = list[_Unit](), dict[Dot, Point](), list[Point]()
    for job, rows in sets.items():
        prior = capture.built_in(target, job.form)
        kin = [unit for unit in units if unit.prior == prior]
        if unit := next((unit for unit in kin if search.explains(unit.point, [rows])), None):
            unit.sets[job] = rows
            continue
        starts = [search.as_point(prior), *(unit.point for unit in units), *attempts]
        point = _search(job, rows, starts, give_up=len(attempts) >= FAILURES)
        if not search.explains(point, [rows]):
            unexplained[job] = nans.fit(point, [rows])
            attempts = [*attempts, point][:FAILURES]
            continue
        for unit in kin:
            both = [*unit.sets.values(), rows]
            if search.explains(shared := search.fit(both, [point, unit.point], attempts=1), both):
                unit.point, unit.sets[job] = shared, rows
                break
        else:
            units.append(_Unit(point, {job: rows}, prior))
    for unit in units:  # What the rows leave open stays as it was.
        for key, value in [*search.as_point(unit.prior).items()] * 2:
            trial = unit.point | {key: value}
            if trial != unit.point and search.explains(trial, unit.sets.values()):
                unit.point = trial
        unit.point = nans.fit(unit.point, unit.sets.values())
    return units, unexplained


def _search(job: Dot, rows: Rows, starts: list[Point], give_up: bool) -> Point:
    """Parameters for the rows; or failing that, for another order of k; or else the best found."""
    orders = [rows, rows.renumbered()] if job.order_in_doubt else [rows]
    if known := next((p for order in orders for p in starts if search.explains(p, [order])), None):
        return known
    if give_up:
        return min(starts, key=lambda point: search.wrong(point, rows).sum())
    tries = []
    for order in orders:
        tries.append(search.fit([order], starts))
        if search.explains(tries[-1], [order]):
            return tries[-1]
    return tries[0]


def _assembled(
    verified: Iterable[tuple[Point, set[Any]]], name: str, evidence: Evidence
) -> Model | None:
    def finished(model: Model, **changes: Any) -> Model:
        return attested(evidence, model.replace(name=name, **changes))

    units = [
        finished(search.as_model(p), inputs=frozenset(pairs)) for p, pairs in verified if pairs
    ]
    return finished(units[0], paths=tuple(units[1:])) if units else None
