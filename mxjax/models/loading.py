"""A checkpoint as a model: all at once, or one layer at a time."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike, DTypeLike

from mxjax import checkpoint
from mxjax import nnx as mxnn
from mxjax._src.files import PathLike
from mxjax._src.quantize.array import MXArray
from mxjax._src.quantize.ops import dequantize
from mxjax._src.quantize.quantizer import Quantizer, QuantizerLike
from mxjax._src.sources import folder_of, locate, read_json
from mxjax._src.training.patterns import Patterns, assign
from mxjax._src.training.recipe import Recipe
from mxjax._src.training.recipes import qat
from mxjax._src.units.devices import HardwareLike
from mxjax.checkpoint.converting import best_quantizer
from mxjax.models.architecture import Architecture
from mxjax.models.decoder import Decoder
from mxjax.models.layer import Layer, run
from mxjax.models.served import Server, as_served
from mxjax.models.sharding import shard
from mxjax.models.tensors import Location, Tensors
from mxjax.nnx.hooks import InputScale, hook_of, modules, stack_shape
from mxjax.nnx.names import places


def load(
    source: PathLike,
    *,
    weights: QuantizerLike | None = None,
    activations: QuantizerLike | Literal[False] | None = None,
    hardware: HardwareLike = None,
    exclude: Patterns = (),
    dtype: DTypeLike = jnp.float32,
    revision: str | None = None,
) -> Decoder:
    """Returns a published language model, as an NNX module.

    Quantised weights stay packed, and their inputs are quantised as the checkpoint's server would.
    Under `jax.set_mesh`, each matrix's outputs are sharded over the mesh's last axis.

    Args:
        source: A model's folder, or `owner/name` on the Hugging Face Hub.
        weights: A format or `Quantizer` in which to pack the layers' linear weights. A format
            gets the scale rule that `checkpoint.convert` gives it. The embedding, the output layer
            and the routers are left alone.
        activations: One for those layers' inputs, in place of the checkpoint's; or `False` for
            none. A format gets the scale rule that servers use.
        hardware: The device whose matrix unit adds the products.
        exclude: Patterns of layers to which these three do not apply, such as `"layers.0"`.
        dtype: That of the unquantised weights and of the activations.
        revision: A branch, tag or commit of a model on the Hub.

    Raises:
        ValueError: If the source cannot be read, an option cannot apply, or mxjax cannot run a
            family, a setting or a tensor, which it names.

    Examples:
        >>> from mxjax import models
        >>> name = "HuggingFaceTB/SmolLM2-135M"
        >>> model = models.load(name, weights="nvfp4")  # doctest: +SKIP
        >>> logits = model([[504, 2644]])  # doctest: +SKIP
    """
    change = _Change.of(weights, activations, hardware, exclude)
    streamed = Streamed(source, change, dtype, revision)
    model = streamed.ends
    model.architecture, model.layers = streamed.architecture, nnx.List(streamed.layers)
    return model


def stream(
    source: PathLike,
    *,
    weights: QuantizerLike | None = None,
    activations: QuantizerLike | Literal[False] | None = None,
    hardware: HardwareLike = None,
    exclude: Patterns = (),
    dtype: DTypeLike = jnp.float32,
    revision: str | None = None,
) -> Streamed:
    """As `load`, for a model that is larger than memory.

    Returns:
        A model that reads each layer when it is needed.

    Raises:
        ValueError: As for `load`.

    Examples:
        >>> from mxjax import models
        >>> name = "HuggingFaceTB/SmolLM2-135M"
        >>> model = models.stream(name, weights="nvfp4")  # doctest: +SKIP
        >>> score = models.evaluate(model, [[504, 2644, 2643]])  # doctest: +SKIP
    """
    return Streamed(source, _Change.of(weights, activations, hardware, exclude), dtype, revision)


@dataclasses.dataclass(frozen=True)
class _Change:
    """What a caller wants other than the checkpoint has it."""

    weights: Quantizer | None = None
    activations: Quantizer | Literal[False] | None = None
    hardware: HardwareLike = None
    exclude: Patterns = dataclasses.field(default=(), compare=False)

    @classmethod
    def of(cls, weights: Any, activations: Any, hardware: Any, exclude: Patterns) -> _Change:
        weights = None if weights is None else best_quantizer(weights)
        activations = activations if activations in (None, False) else as_served(activations)
        if any(side and side.stochastic for side in (weights, activations)):
            raise ValueError(
                "Stochastic rounding needs a seed. Load the model plain, and call "
                "mxjax.nnx.convert(model, recipe, exclude=model.kept, rngs=rngs)."
            )
        if weights:  # Raises now, if the device cannot multiply them.
            qat(weights, activations or None, hardware=hardware)
        if (change := cls(weights, activations, hardware, exclude)) == cls() and exclude:
            raise ValueError("exclude applies to weights, activations or hardware. Give one.")
        return change


class Streamed:
    """A model on disk, which `stream` makes. It is called and evaluated as a `Decoder` is.

    Attributes:
        architecture: The model's.
        checkpoint: Its tensors.
        dtype: That of its activations.

    Raises:
        ValueError: As for `load`.
    """

    def __init__(
        self, source: PathLike, change: _Change, dtype: DTypeLike, revision: str | None
    ) -> None:
        if not jnp.issubdtype(dtype, jnp.floating):
            raise ValueError(f"dtype must be a type of floats; got {jnp.dtype(dtype)}.")
        self.checkpoint = checkpoint.load(fetch(source, revision))
        self.architecture = Architecture.of(self.checkpoint.config)
        self._tensors = Tensors(self.checkpoint, self.architecture)
        if self.architecture.tied and self._has_own_head():
            self.architecture = dataclasses.replace(self.architecture, tied=False)
        self._server = Server(self.checkpoint, self.architecture.family)
        self._change, self.dtype = change, jnp.dtype(dtype)
        self._mesh = jax.sharding.get_mesh()
        self._check()

    def _has_own_head(self) -> bool:
        """As in transformers, a stored head that differs from the embedding is not tied to it."""
        roots = self._tensors.roots
        names = [f"{roots[root]}.weight" for root in ("embed_tokens", "lm_head")]
        if any(name not in self.checkpoint for name in names):
            return False
        embedding, head = (jax.tree.leaves(self.checkpoint[name]) for name in names)
        return not all(map(np.array_equal, embedding, head, strict=True))

    def _check(self) -> None:
        a, change = self.architecture, self._change
        shapes, paths = _shapes(self._outline(None)), []
        kinds = {groups: _shapes(self._outline(a.groups.index(groups))) for groups in {*a.groups}}
        for i, groups in enumerate(a.groups):
            shapes |= {f"layers.{i}.{name}": shape for name, shape in kinds[groups].items()}
            paths += [f"layers.{i}.{path}" for group in groups for path in group.paths]
        self._tensors.check(shapes)
        if change.weights and (name := min(self.checkpoint.quantised, default=None)):
            raise ValueError(f"{name!r} is quantised already. Quantise the original model.")
        chosen = assign(Recipe(), change.exclude, paths, list(shapes))
        self._changed = {path for path in paths if chosen[path]}
        if self._server.quantises_cache:
            warnings.warn(
                "The checkpoint asks for a quantised cache. mxjax keeps keys and values as floats.",
                stacklevel=4,
            )

    def stored(self, index: int, path: str) -> list[Location]:
        """Returns the places in the checkpoint of the weights of a layer's linear layer."""
        return self._tensors.where(f"layers.{index}.{path}.weight")

    @property
    def layers(self) -> Sequence[Layer]:
        """A sequence that reads a layer anew each time it is indexed."""
        return _Lazy(self._layer, self.architecture.depth)

    @functools.cached_property
    def ends(self) -> Decoder:
        """The model without its layers. It is read once, and kept."""
        return self._filled(self._outline(None), "")

    @property
    def head(self) -> tuple[Any, Any]:
        """As `Decoder.head`."""
        return self.ends.head

    def embed(self, tokens: ArrayLike) -> Array:
        """Returns what `Decoder.embed` does."""
        return self.ends.embed(tokens)

    def logits(self, x: Array) -> Array:
        """Returns what `Decoder.logits` does."""
        return self.ends.logits(x)

    def __call__(self, tokens: ArrayLike) -> Array:
        """Returns the logits. Each call reads every layer."""
        x = self.embed(tokens)
        for index in range(len(self.layers)):
            x = run(self.layers[index], x).block_until_ready()
        return self.logits(x)

    def _layer(self, index: int) -> Layer:
        return self._filled(self._outline(index), f"layers.{index}.")

    def _outline(self, index: int | None) -> Any:
        """A layer, or the model without layers, whose variables have no values yet."""
        a = self.architecture
        kinds = list(zip(a.windows, a.routed, strict=True))
        index = None if index is None else kinds.index(kinds[index])  # The first stands for all.
        return nnx.clone(_outline(a, index, self.dtype, self._mesh))

    def _filled(self, module: Any, prefix: str) -> Any:
        tensors = self._tensors.read([prefix + name for name in _shapes(module)])
        linears = {path: m for path, m in modules(module) if isinstance(m, nnx.Linear)}
        plans = {}
        for path in linears:
            stored = tensors[name := f"{prefix}{path}.weight"]
            plans[path] = self._plan(prefix + path, stored)
            if isinstance(stored, MXArray) and stored.axis != -1:
                tensors[name] = dequantize(stored)  # No matmul takes blocks along the outputs.
        if recipes := {path: recipe for path, (recipe, _) in plans.items() if recipe}:
            # Packed weights have their tensor scales already.
            mxnn.convert(module, recipes, share_scales=bool(self._change.weights))
        mxnn.load_weights(module, tensors, prefix)
        if recipes and self._change.weights:
            mxnn.freeze(module)
        for path, (_, scale) in plans.items():
            if scale is not None and (hook := hook_of(linears[path])):
                hook.input_scale = InputScale(jnp.full(stack_shape(linears[path]), scale))
        return module

    def _plan(self, path: str, stored: Any) -> tuple[Recipe | None, np.float32 | None]:
        """A linear layer's recipe, given its `stored` weights, and its inputs' static scale."""
        change = self._change if path in self._changed else _Change()
        weights, activations, scale = change.weights, change.activations, None
        if isinstance(stored, MXArray):
            weights = Quantizer(stored.format.mT) if stored.axis == -1 else None
            owners = [place.module for place in self._tensors.where(f"{path}.weight")]
            activations, scale = self._server.inputs(owners, stored.format, activations)
        elif self.checkpoint.quantised:  # A server leaves the other layers alone.
            return None, None
        if not (weights or activations or change.hardware):
            return None, None
        return qat(weights, activations or None, hardware=change.hardware), scale


class _Lazy(Sequence[Layer]):
    def __init__(self, read: Callable[[int], Layer], count: int) -> None:
        self._read, self._indices = read, range(count)

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        chosen = self._indices[index]
        return list(map(self._read, chosen)) if isinstance(chosen, range) else self._read(chosen)


def fetch(source: PathLike, revision: str | None = None) -> Path:
    """A model's folder. Its configuration may refuse it before any weights are downloaded."""
    path = locate(source, revision=revision, weights=False)
    file = folder_of(path) / "config.json"
    if not (config := read_json(file)):
        raise ValueError(f"There is no {str(file)!r}. Give a model's folder, with its config.json.")
    Architecture.of(config)
    return locate(source, revision=revision)


@functools.lru_cache(maxsize=16)
def _outline(architecture: Architecture, index: int | None, dtype: Any, mesh: Mesh) -> Any:
    def build() -> nnx.Module:
        if index is not None:
            return Layer(architecture, index, dtype=dtype, rngs=nnx.Rngs(0))
        shallow = dataclasses.replace(architecture, windows=(), routed=())
        return Decoder(shallow, dtype=dtype, rngs=nnx.Rngs(0))

    outline = nnx.eval_shape(build)
    if not mesh.empty:
        shard(outline, mesh)
    return outline


def _shapes(outline: Any) -> dict[str, tuple[int, ...]]:
    """Those of a module's variables, as `mxjax.nnx.weights` would give them."""
    shapes = {}
    for place, *_ in places(outline, ""):
        shape = place.variable.shape
        shapes[place.name] = (*shape[:-2], shape[-1], shape[-2]) if place.transposed else shape
    return shapes
