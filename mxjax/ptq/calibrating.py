"""Calibrates a model in memory."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from mxjax import nnx as mxnn
from mxjax._src.quantize.quantizer import Quantizer
from mxjax._src.table import by_reason
from mxjax._src.training.patterns import Patterns, Recipes, as_patterns
from mxjax._src.training.recipe import Matmul
from mxjax.checkpoint.converting import Progress
from mxjax.models import Decoder
from mxjax.models.decoder import checked_tokens
from mxjax.nnx.freezing import install
from mxjax.nnx.hooks import hook_of, hooked, is_frozen, modules, stack_shape
from mxjax.ptq import decoders, watched
from mxjax.ptq.decoders import Choice
from mxjax.ptq.fitting import Fitted, Settings, check_fittable


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What `calibrate` did.

    Attributes:
        tokens: For each layer that was frozen, how many tokens each of its matrices saw. A stack of
            layers or of experts has several.
        notes: What was unusual about some of those layers.
        skipped: Why each other module that may hold a matmul was left.
    """

    tokens: dict[str, list[int]]
    notes: dict[str, str]
    skipped: dict[str, str]

    def __repr__(self) -> str:
        lines = [*by_reason("Check", self.notes), *by_reason("Skipped", self.skipped)]
        return "\n".join([f"Calibrated {len(self.tokens)} layers.", *lines])


def calibrate(
    model: nnx.Module,
    recipe: Recipes,
    batches: Iterable[Any],
    *,
    exclude: Patterns = (),
    forward: watched.Forward | None = None,
    settings: Settings | None = None,
    rngs: nnx.Rngs | None = None,
    progress: Progress = iter,
) -> Report:
    """Converts and freezes a model in place, with the weights that best keep its layers' outputs.

    Activations that take a tensor scale, such as NVFP4's, get a static one. If anything fails, the
    model is left as it was.

    Args:
        model: Any NNX module. Call its `eval()` first if it has dropout or batch statistics. Of a
            `mxjax.models.Decoder`, the output layer and the routers are left alone.
        recipe: As for `mxjax.nnx.convert`: a `Recipe`, or a mapping from patterns to recipes.
        batches: Typical inputs: arrays, or pytrees of them. They are all held in memory.
        exclude: Patterns of layers to leave as they are.
        forward: Runs the model, as `forward(model, batch)` under `jax.jit`. The default is
            `model(batch)`.
        settings: In place of the defaults.
        rngs: As for `mxjax.nnx.convert`, if the recipe is stochastic.
        progress: Wraps the sequence of steps, as `tqdm` does.

    Returns:
        The tokens that each layer saw, and all that was unusual or left.

    Raises:
        ValueError: If there is no batch or nothing to calibrate, a layer is frozen already, or a
            quantiser of weights is stochastic or a function of your own.

    Examples:
        >>> import jax, mxjax as mx
        >>> from flax import nnx
        >>> from mxjax import ptq
        >>> model = nnx.Sequential(nnx.Linear(64, 64, rngs=nnx.Rngs(0)))
        >>> batches = [jax.random.normal(jax.random.key(0), (128, 64))]
        >>> ptq.calibrate(model, mx.recipes.qat("nvfp4"), batches).tokens
        {'layers.0': [128]}
        >>> model.layers[0].kernel[...]
        MXArray(nvfp4[64,64], axis=-2, 2308 bytes)
    """
    if hasattr(batches, "shape") or isinstance(batches, Mapping) or not (batches := list(batches)):
        raise ValueError("batches must hold one batch or more. For a single one, pass [batch].")
    exclude = as_patterns(exclude) + (model.kept if isinstance(model, Decoder) else [])
    settings, copy = settings or Settings(), nnx.clone(model)
    found = mxnn.convert(copy, recipe, exclude=exclude, rngs=rngs and nnx.clone(rngs))
    layers, configs = dict(modules(copy)), {p: r.forward for p, r in found.converted.items()}
    _check(configs, layers)
    if isinstance(copy, Decoder) and forward is None and _streams(copy, configs):
        results = _calibrate_decoder(copy, configs, batches, settings, progress)
    else:
        run = forward or (lambda model, batch: model(batch))
        results = watched.calibrate_in_place(copy, list(configs), batches, run, settings, progress)

    mxnn.convert(model, recipe, exclude=exclude, rngs=rngs)
    for path, layer, hook in hooked(model):
        if path in results:
            install(layer, layers[path].kernel[...])
        if path in configs and (source := hook_of(layers[path])):
            hook.input_scale = source.input_scale
    tokens = {path: [one.tokens for one in fitted] for path, fitted in results.items()}
    notes = {path: note for path, fitted in results.items() if (note := _note(fitted))}
    return Report(tokens, notes, found.skipped)


def _check(configs: Mapping[str, Matmul], layers: Mapping[str, Any]) -> None:
    for path, config in configs.items():
        if is_frozen(layers[path]):
            raise ValueError(f"{path!r} is frozen already. Calibrate the original, or exclude it.")
        if isinstance(config.rhs, Quantizer):
            check_fittable(config.rhs)
        elif config.rhs is not None:
            raise ValueError(
                f"Calibration rounds one weight at a time, which {config.rhs} cannot do. Give "
                f"{path!r} a Quantizer, with your own scale rule or rounding if you like."
            )
    if not any(c.rhs or getattr(c.lhs, "measures_tensor", False) for c in configs.values()):
        raise ValueError(
            "This recipe leaves nothing to calibrate. Use one that quantises the weights in the "
            "forward pass, such as recipes.qat('nvfp4')."
        )


def _note(fitted: list[Fitted]) -> str | None:
    if not fitted:
        return "rounded without calibration, because it has a mask or was never called"
    notes = [one.note for one in fitted if one.note]
    share = f"{len(notes)} of its {len(fitted)} matrices: " * (len(fitted) > 1)
    return share + "; ".join(dict.fromkeys(notes)) if notes else None


def _streams(model: Decoder, configs: Mapping[str, Matmul]) -> bool:
    """Whether the quick way for language models computes what these recipes do."""
    if {path for path, _, _ in hooked(model)} != configs.keys():
        return False
    for index, layer in enumerate(model.layers):
        for group in layer.groups:
            first, *others = (configs.get(f"layers.{index}.{path}") for path in group.paths)
            if any(other != first for other in others):
                return False
    return all(
        config.rhs
        and not (config.transform or config.stochastic or config.rhs.format.tiled)  # type: ignore[union-attr]
        and isinstance(config.lhs, Quantizer | None)
        for config in configs.values()
    )


def _calibrate_decoder(
    model: Decoder,
    configs: Mapping[str, Any],
    batches: list[Any],
    settings: Settings,
    progress: Progress,
) -> dict[str, list[Fitted]]:
    """As `watched.calibrate_in_place`, in one pass."""

    def choose(index: int, path: str) -> Choice | None:
        config = configs.get(f"layers.{index}.{path}")
        return config and Choice(config.rhs, config.lhs)

    checked = (np.asarray(checked_tokens(batch, model.architecture)) for batch in batches)
    parts = [part for batch in checked for part in decoders.in_batches(batch)]
    results = list(decoders.calibrated(model, parts, choose, settings, progress))
    for index, path, fitted, scale in results:
        linear, matrices = model.layers[index].linear(path), [one.weights for one in fitted]
        stack, hook = stack_shape(linear), hook_of(linear)
        install(linear, jax.tree.map(lambda *x: jnp.stack(x), *matrices) if stack else matrices[0])
        if hook and scale is not None:
            hook.input_scale = mxnn.InputScale(jnp.full(stack, scale))
    return {f"layers.{result.layer}.{result.path}": result.fitted for result in results}
