"""Quantises a model's linear weights, from one checkpoint into another."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mxjax._files import PathLike
from mxjax._table import by_reason
from mxjax.checkpoint.configs import is_embedding
from mxjax.checkpoint.reading import load
from mxjax.checkpoint.writing import compressed_layout, write
from mxjax.ops.array import MXArray
from mxjax.ops.primitive import CPU_OPTIONS
from mxjax.ops.quantize import FLOATS, quantize
from mxjax.ops.quantizer import Quantizer, QuantizerLike, as_quantizer
from mxjax.training.patterns import Patterns, as_patterns, matches

HEADS = ("lm_head", "output", "proj_out", "head", "classifier", "score", "qa_outputs")
ROUTERS = ("gate", "router", "shared_expert_gate")
# Servers multiply by the matrices of a group at once, under one tensor scale.
FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("wq", "wk", "wv"),
    ("query", "key", "value"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
)
INPUTS_FIRST = ("gpt2", "openai-gpt", "imagegpt")  # Their layers are (in, out).
CHUNK = 1 << 17

# For many small calls, this is quicker than checking and copying the arguments each time.
_quantize = jax.jit(quantize, static_argnums=1, compiler_options=CPU_OPTIONS)


@dataclasses.dataclass(repr=False)
class Report:
    """What `convert` did.

    Attributes:
        converted: The quantised weights.
        kept: Why each other tensor of two axes or more was left as it is.
        portable: Whether all quantised weights have the compressed-tensors layout.
    """

    format: str
    converted: list[str] = dataclasses.field(default_factory=list)
    kept: dict[str, str] = dataclasses.field(default_factory=dict)
    portable: bool = True

    def __repr__(self) -> str:
        layout = (
            "the compressed-tensors layout" if self.portable else "a layout that only mxjax reads"
        )
        lines = [f"Quantised {len(self.converted)} weights to {self.format}, in {layout}."]
        return "\n".join(lines + by_reason("Kept", self.kept))


def convert(
    source: PathLike,
    destination: PathLike,
    quantizer: QuantizerLike,
    *,
    exclude: Patterns = (),
    include: Patterns = (),
    overwrite: bool = False,
    progress: Callable[[Sequence[str]], Iterable[str]] = iter,
) -> Report:
    """Quantises the matrices named `*.weight`, and saves them with all else that the model has.

    Embeddings, the output head and routers are kept as they are. Each fused q/k/v and gate/up group
    shares one tensor scale.

    Args:
        source: As for `load`.
        destination: As for `save`.
        quantizer: A `Quantizer`, a `Format` or a format's name.
        exclude: Patterns for more layers to keep, such as `"layers.0"`.
        include: Patterns for layers to quantise although they are kept by default.
        overwrite: Whether to replace a checkpoint at `destination`.
        progress: Wraps the list of tensor names, as `tqdm` does.
    """
    quantizer = as_quantizer(quantizer)
    if quantizer.stochastic or quantizer.per_row or quantizer.format.tiled:
        raise ValueError(
            f"convert takes no key, tiles or scales per row; got {quantizer!r}. Use quantize and "
            "checkpoint.save."
        )
    model, report = load(source), Report(str(quantizer))
    if model.path.resolve().is_relative_to(Path(destination).expanduser().resolve()):
        raise ValueError("The destination would replace the source. Choose another folder.")
    excluded, included = as_patterns(exclude), as_patterns(include)
    for pattern in excluded + included:
        if not any(matches(pattern, name) for name in model):
            known = ", ".join(map(repr, list(model)[:4]))
            raise ValueError(f"The pattern {pattern!r} matches no layer. Names look like: {known}.")
    turned = model.config.get("model_type") in INPUTS_FIRST

    def inputs_first(name: str) -> bool:
        return turned and bool(re.search(r"\.(c_\w+|q_attn)\.weight$", name))

    def reason_to_keep(name: str, x: Any) -> str | None:
        if isinstance(x, MXArray):
            raise ValueError(f"{name!r} is {x.format.name} already. Convert the original model.")
        module = name.removesuffix(".weight")
        last = module.rpartition(".")[2]
        if x.ndim != 2 or module == name or not jnp.issubdtype(x.dtype, jnp.floating):
            return "not a floating-point matrix named *.weight"
        if any(matches(pattern, name) for pattern in excluded):
            return "excluded"
        usual = is_embedding(module) or last in ROUTERS or module in HEADS or last == "lm_head"
        if usual and not any(matches(pattern, name) for pattern in included):
            return "an embedding, output head or router"
        if not x.size or x.shape[0 if inputs_first(name) else 1] % _multiple(quantizer):
            return f"its inputs are no multiple of {_multiple(quantizer)}"
        if x.dtype not in FLOATS:
            raise ValueError(f"{name!r} is {x.dtype}. Save it as float32, bfloat16 or float16.")
        return None

    @functools.cache
    def largest(name: str) -> float:
        x: Any = model.get(name)
        return 0 if x is None or reason_to_keep(name, x) else _largest(name, x)

    def converted() -> Iterator[tuple[str, Any]]:
        for name in progress(list(model)):
            x: Any = model[name]
            if reason := reason_to_keep(name, x):
                report.kept |= {name: reason} if x.ndim > 1 else {}
            else:
                others = _fused_with(name) if quantizer.format.tensor_scale else []
                top = max([_largest(name, x), *map(largest, others)])
                x = (
                    _quantized(x.T, quantizer, top).mT
                    if inputs_first(name)
                    else _quantized(x, quantizer, top)
                )
                report.converted.append(name)
                report.portable &= compressed_layout(name, x) is not None
            yield name, x
        if not report.converted:
            reasons = "; ".join(dict.fromkeys(report.kept.values())) or "there is no matrix"
            raise ValueError(f"No weight can be quantised: {reasons}.")

    write(destination, converted(), model.path if model.path.is_dir() else None, False, overwrite)
    return report


def _fused_with(name: str) -> list[str]:
    parent, dot, last = name.removesuffix(".weight").rpartition(".")
    group = next((group for group in FUSED if last in group), ())
    return [f"{parent}{dot}{other}.weight" for other in group if other != last]


def _multiple(quantizer: Quantizer) -> int:
    """Rows of a multiple of this hold whole blocks and whole words."""
    format = quantizer.format
    return int(np.lcm(format.block_size or 1, 32 // np.gcd(32, format.element.bits)))


def _largest(name: str, x: np.ndarray) -> float:
    # Magnitudes are ordered as their patterns are, and NumPy is slow on 16-bit floats.
    patterns = x.view(f"i{x.itemsize}")
    negative = patterns.view(f"u{x.itemsize}").max() & np.iinfo(patterns.dtype).max
    top = float(np.array(max(int(patterns.max()), int(negative)), patterns.dtype).view(x.dtype))
    if not np.isfinite(top):
        raise ValueError(f"{name!r} holds NaN or infinity. Repair the model, or exclude the layer.")
    return top


def _quantized(x: np.ndarray, quantizer: Quantizer, largest: float) -> MXArray:
    """`quantize` under the tensor scale of `largest`, in chunks, so that one shape is compiled."""
    size, flat = max(CHUNK // _multiple(quantizer), 1) * _multiple(quantizer), x.reshape(-1)
    scale = None
    if quantizer.format.tensor_scale:
        scale = np.asarray(_quantize(np.array([largest], np.float32), quantizer).tensor_scale)
    chunks = [flat[start : start + size] for start in range(0, flat.size, size)]
    chunks[-1] = np.pad(chunks[-1], (0, size - chunks[-1].size))
    pieces = [_quantize(chunk, quantizer, tensor_scale=scale) for chunk in chunks]

    def joined(*parts: jax.Array) -> Any:
        if parts[0].ndim == 0:
            return parts[0]
        whole = np.concatenate(parts)
        return whole[: flat.size * parts[0].size // size].reshape(len(x), -1)

    return dataclasses.replace(jax.tree.map(joined, *pieces), length=x.shape[1])
