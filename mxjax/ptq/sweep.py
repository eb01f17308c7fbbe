"""GPTQ for any block format: inputs are rounded in turn, and later ones make up for the errors.

Write the inputs' Hessian as `H = R R^T` with `R` upper triangular, and let `F[i, j]` be
`R[i, j] / R[j, j]` above the diagonal and `d[j]` be `R[j, j]^2`. The loss of `Q` against a target
`T` is then the sum of `d[j] (t[j] - Q[j])^2`, where `t[j] = T[j] + sum_i F[i, j] (T[i] - Q[i])`
depends on earlier rows alone. So the sweep rounds each `t[j]`, and needs no inverse.
"""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mxjax._src.formats.floats import MAGNITUDE, bits_of, from_bits, to_bits
from mxjax._src.formats.scales import Scales
from mxjax._src.quantize.array import MXArray
from mxjax._src.quantize.blocks import Blocks
from mxjax._src.quantize.ops import quantize
from mxjax._src.quantize.quantizer import Quantizer
from mxjax._src.quantize.roundings import NEAREST
from mxjax._src.quantize.rules.search import FLOAT_OFFSETS, POWER_OF_TWO_OFFSETS

RUN = 16  # The rows between two matmuls, where blocks do not decide that.
HIGHEST = lax.Precision.HIGHEST


class Factor(NamedTuple):
    """A Hessian's `R`, with the inputs in the `order` of the sweep."""

    order: Array
    upper: Array

    def solve(self, b: Array) -> Array:
        """`H^-1 b`, in the inputs' own order."""
        half = lax.linalg.triangular_solve(self.upper, b[self.order], left_side=True)
        whole = lax.linalg.triangular_solve(self.upper, half, left_side=True, transpose_a=True)
        return whole[jnp.argsort(self.order)]


def searches_as_it_goes(quantizer: Quantizer) -> bool:
    """Whether a block's scale is chosen when the sweep reaches it, and not beforehand.

    That needs a block's rows to be visited together, which costs more than powers of two gain.
    """
    format = quantizer.format
    fine = format.scale is not None and not format.power_of_two
    return fine and not format.tiled and quantizer.rule.adaptive


def run_length(quantizer: Quantizer) -> int:
    """What the number of inputs must be a multiple of."""
    return (quantizer.format.block_size or 1) if searches_as_it_goes(quantizer) else RUN


def factorise(hessian: Array, quantizer: Quantizer) -> Factor:
    """Orders the inputs by falling energy. The factor is NaN unless the Hessian is positive."""
    size = run_length(quantizer) if searches_as_it_goes(quantizer) else 1
    energy = jnp.diagonal(hessian).reshape(-1, size)
    blocks = jnp.argsort(-energy.sum(1))
    order = (blocks[:, None] * size + jnp.argsort(-energy[blocks], axis=1)).reshape(-1)
    backwards = hessian[order[::-1]][:, order[::-1]]
    return Factor(order, lax.linalg.cholesky(backwards, symmetrize_input=False)[::-1, ::-1])


def roomy_tensor_scale(weights: Array, quantizer: Quantizer) -> Array | None:
    """The quantiser's own, raised so that the search has room for larger block scales."""
    scale, own = quantizer.format.scale, quantize(weights, quantizer, 0).tensor_scale
    if own is None or scale is None or not quantizer.measures_tensor or quantizer.rule.spare:
        return own
    return own * (scale.max / 2.0**scale.emax)


def sweep(
    target: Array, factor: Factor, quantizer: Quantizer, tensor_scale: Array | None, inputs: int
) -> tuple[MXArray, Array]:
    """Quantises weights `[in, out]`, of which the rows after `inputs` are padding.

    Returns:
        The result, and whether it is finite. It holds the sweep's own codes, because quantising
        its values again could choose other scales.
    """
    size, grid = run_length(quantizer), _Grid(quantizer, tensor_scale)
    pivots, undo = jnp.diagonal(factor.upper), jnp.argsort(factor.order)
    feedback = jnp.triu(factor.upper / pivots[None], 1).T
    fixed = steps = None
    if not searches_as_it_goes(quantizer):
        fixed = grid.best_codes(target[:inputs], pivots[undo[:inputs]] ** 2)
        steps = grid.per_weight(fixed, target.shape)[factor.order]

    def step(errors: Array, run: Any) -> tuple[Array, Any]:
        start, rows, weights, feeds, scales = run
        moved = rows + jnp.dot(feeds, errors, precision=HIGHEST)
        within = lax.dynamic_slice_in_dim(feeds, start, size, 1)
        if scales is None:
            codes = grid.candidates(moved)[:, 0]
            elements, loss = _round_rows(rows, moved, within, weights, grid.of(codes)[None], grid)
            best = jnp.argmin(loss, 0)[None]
            elements = jnp.take_along_axis(elements, best[None], 1)
            scales = grid.of(code := jnp.take_along_axis(codes, best, 0))
        else:
            elements, _ = _round_rows(rows, moved, within, weights, scales[:, None], grid)
            code = None
        error = rows - elements[:, 0] * scales
        return lax.dynamic_update_slice_in_dim(errors, error, start, 0), (elements, code)

    in_order = target[factor.order], pivots**2, feedback, steps
    runs = [x if x is None else x.reshape(-1, size, *x.shape[1:]) for x in in_order]
    starts = jnp.arange(0, len(target), size)
    errors, (elements, found) = lax.scan(step, jnp.zeros_like(target), (starts, *runs))
    scales = fixed if found is None else found[undo[::size] // size, 0]
    codes = NEAREST.elements(*grid.arguments(elements.reshape(target.shape)[undo[:inputs]])).code
    result = MXArray.from_codes(codes, scales, quantizer.stored_format, 0, tensor_scale)
    return result, jnp.isfinite(errors).all() & jnp.isfinite(pivots).all()


class _Grid(NamedTuple):
    """The values that one matrix's weights can take."""

    quantizer: Quantizer
    tensor_scale: Array | None

    def of(self, codes: Array | None) -> Array:
        """What scale codes `[rows, out]` stand for, times the tensor scale."""
        unit = jnp.float32(1) if self.tensor_scale is None else self.tensor_scale
        return Scales(self.quantizer.format, codes).block_value() * unit.reshape(1, -1)

    def arguments(self, scaled: Array) -> tuple[Any, ...]:
        """Those of a rounding's `elements`."""
        bits, element = to_bits(scaled), self.quantizer.format.element
        return bits, bits & MAGNITUDE, bits_of(element.max), element, None

    def rounded(self, x: Array, scales: Array) -> Array:
        """The element for each value under its scale, by the quantiser's rounding."""
        scaled = x * jnp.where(scales > 0, 1 / scales, 0)
        found = self.quantizer.rounder.elements(*self.arguments(scaled))
        elements = from_bits(found.sign | found.magnitude)
        return elements if found.broken is None else jnp.where(found.broken, jnp.nan, elements)

    def candidates(self, rows: Array) -> Array:
        """`[choices, blocks, out]`: the rule's scale codes, and those that `"search"` tries too."""
        quantizer = dataclasses.replace(self.quantizer, per_row=False)
        format, given = quantizer.format, self.tensor_scale if quantizer.measures_tensor else None
        codes = quantize(rows, quantizer, 0, tensor_scale=given).scales
        assert codes is not None and format.scale is not None
        codes = codes.astype(jnp.int32)[None]
        if format.tiled or not quantizer.rule.adaptive:
            return codes
        offsets = np.array(POWER_OF_TWO_OFFSETS if format.power_of_two else FLOAT_OFFSETS, np.int32)
        steps = offsets[:, None, None] << max(format.scale.mantissa_bits - 3, 0)
        top = format.scale.max_code
        return jnp.where(codes > top, codes, jnp.clip(codes + steps, 0, top))  # NaN stays.

    def best_codes(self, target: Array, weights: Array) -> Array | None:
        """For each block, the candidate under which plain rounding has the least weighted error."""
        if self.quantizer.format.scale is None:
            return None
        if len(candidates := self.candidates(target)) == 1:
            return candidates[0]
        blocks = Blocks(target.shape, self.quantizer.format, -2)

        def loss(codes: Array) -> Array:
            scales, x = self.of(codes)[:, None], blocks.split(target)
            error = x - self.rounded(x, scales) * scales
            return (blocks.split(weights[:, None]) * error**2).sum(1)

        return jnp.take_along_axis(candidates, jnp.argmin(lax.map(loss, candidates), 0)[None], 0)[0]

    def per_weight(self, codes: Array | None, shape: tuple[int, ...]) -> Array:
        """The scale of each weight."""
        if codes is not None:
            block = self.quantizer.format.block
            sides = block if isinstance(block, tuple) else (block or 1, 1)
            for axis, side in enumerate(sides):
                codes = jnp.take(codes, np.arange(shape[axis]) // side, axis, mode="clip")
        return jnp.broadcast_to(self.of(codes), shape)


def _round_rows(
    rows: Array, moved: Array, feedback: Array, weights: Array, scales: Array, grid: _Grid
) -> tuple[Array, Array]:
    """Sweeps one run under each choice of `scales`, `[rows or 1, choices, out]`.

    Returns:
        The elements `[rows, choices, out]`, and the loss `[choices, out]`.
    """

    def step(j: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        errors, wanted = carry
        scale = scales[j if len(scales) > 1 else 0]
        value = moved[j][None] + jnp.tensordot(feedback[j], errors, 1, precision=HIGHEST)
        error = rows[j][None] - grid.rounded(value, scale) * scale
        put = lax.dynamic_update_index_in_dim
        return put(errors, error, j, 0), put(wanted, value, j, 0)

    blank = jnp.zeros((len(rows), *scales.shape[1:]), jnp.float32)
    _, wanted = lax.fori_loop(0, len(rows), step, (blank, blank))
    elements = grid.rounded(wanted, scales)
    return elements, jnp.tensordot(weights, (wanted - elements * scales) ** 2, 1, precision=HIGHEST)
