"""The three matmuls of a linear layer: the VJP of dense, grouped and attention products."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from mxjax._src.matmul.grouped import Groups, grouped_matmul
from mxjax._src.matmul.operand import Operand
from mxjax._src.matmul.ops import matmul
from mxjax._src.quantize.array import MXArray
from mxjax._src.quantize.noise import subkey, typed_key
from mxjax._src.quantize.ops import dequantize, weighted
from mxjax._src.quantize.quantizer import Quantizer
from mxjax._src.training.custom import OwnQuantizer, apply_transform
from mxjax._src.training.observer import Product, Watch
from mxjax._src.training.recipe import Matmul, Recipe, Side

Tensor = Array | MXArray | Operand


class Role(NamedTuple):
    """One of the three matmuls.

    Attributes:
        name: Its attribute of a `Recipe`.
        axes: The contracted axis of each operand.
        subkey: The first of three subkeys: for the left operand, the right one and the transform.
    """

    name: str
    axes: tuple[int, int]
    subkey: int


FORWARD = Role("forward", (-1, -2), 0)
DGRAD = Role("dgrad", (-1, -1), 3)
WGRAD = Role("wgrad", (-2, -2), 6)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Call:
    """What a call has besides its operands.

    Attributes:
        key: A key's words.
        groups: Of the rows, for experts.
        watch: An observer.
        rows: A traced number of rows, after which all are zeros.
        dtype: The result's. A cast afterwards would have its gradient stored as float32.
    """

    key: Array | None = None
    groups: Groups | None = None
    watch: Watch | None = None
    rows: Array | None = None
    dtype: Any = dataclasses.field(default=jnp.dtype("float32"), metadata={"static": True})


def linear(x: Tensor, w: Tensor, call: Call, recipe: Recipe) -> Array:
    """The product of matrices under `recipe`. A packed operand is taken to be transformed."""
    return _linear(*transformed(recipe.forward, (x, w), FORWARD, call.key), call, recipe)


def transformed(config: Matmul, tensors: Any, role: Role, key: Any) -> list[Any]:
    """Both operands, transformed. `None` stands for one that is not wanted."""
    if (transform := config.transform) is None:
        return list(tensors)
    key = typed_key(subkey(key, role.subkey + 2)) if transform.stochastic else None

    def one(x: Any, axis: int) -> Any:
        if isinstance(x, Operand):
            return dataclasses.replace(x, x=one(x.x, axis))
        return x if isinstance(x, MXArray | None) else apply_transform(transform, x, axis, key)

    return list(map(one, tensors, role.axes, strict=True))


def operand(x: Tensor, quantizer: Side, axis: int, key: Any, index: int) -> Operand:
    """`x` as one side of a matmul, which takes the subkey `index`."""
    given = x if isinstance(x, Operand) else Operand(x)
    if given.packed or quantizer is None:
        return Operand(given.x, axis=axis)
    key = subkey(key, index) if quantizer.stochastic else None
    if isinstance(quantizer, OwnQuantizer):
        key = None if key is None else typed_key(key)
        return Operand(quantizer(_first_order_only(given.x), axis, key), axis=axis)
    if given.tensor_scale is not None:
        quantizer = _whole(quantizer)
    return Operand(given.x, given.tensor_scale, key, quantizer, axis)


def _whole(quantizer: Quantizer) -> Quantizer:
    """A given tensor scale takes the place of those of the rows."""
    return dataclasses.replace(quantizer, per_row=False) if quantizer.per_row else quantizer


def _operands(config: Matmul, tensors: Any, role: Role, call: Call) -> list[Operand]:
    def one(side: int, quantizer: Side) -> Operand:
        rows = not side or role == WGRAD
        if call.groups and isinstance(quantizer, OwnQuantizer) and not rows:
            quantizer = dataclasses.replace(quantizer, per_matrix=True)
        x = operand(tensors[side], quantizer, role.axes[side], call.key, role.subkey + side)
        return call.groups.scaled(x, rows=rows) if call.groups else x

    return [one(0, config.lhs), one(1, config.rhs)]


def _multiply(config: Matmul, operands: list[Operand], call: Call) -> Array:
    a, b = operands
    run = getattr(config.transform, "size", 1) if a.axis == -2 else 1
    if call.groups is not None:
        return grouped_matmul(a, b, call.groups, hardware=config.hardware, run=run)
    length = None if call.rows is None or a.axis == -1 else (call.rows + run - 1) // run * run
    return matmul(a, b, hardware=config.hardware, length=length)


def _observed(
    role: Role, config: Matmul, given: Any, used: Any, y: Array, call: Call
) -> tuple[Array, dict[str, Any]]:
    """The result `y` that the layer goes on with, and what any observer makes of the matmul."""
    if call.watch is None:
        return y, {}
    given = tuple(x.x if isinstance(x, Operand) else x for x in given)

    @functools.cache
    def exact() -> Array:
        return _multiply(Matmul(), _operands(Matmul(), given, role, call), call)

    rest = call.groups, call.watch.attention
    return call.watch.measure(Product(role.name, config, given, tuple(used), y, exact, *rest))


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _linear(x: Tensor, w: Tensor, call: Call, recipe: Recipe) -> Array:
    used = _operands(recipe.forward, (x, w), FORWARD, call)
    return reported(recipe.forward, (x, w), used, _multiply(recipe.forward, used, call), call)


def reported(config: Matmul, given: Any, used: Any, y: Array, call: Call) -> Array:
    """The result of a forward matmul to go on with, once any observer has been told of it."""
    y, seen = _observed(FORWARD, config, given, used, y, call)
    if call.watch is not None:
        call.watch.send(seen)
    return y.astype(call.dtype)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Saved:
    """What the backward pass needs of a forward operand. A frozen one has no `dtype`."""

    source: Array | MXArray
    factor: Array | None
    tensor_scale: Array | None  # If it was given.
    dtype: Any = dataclasses.field(metadata={"static": True})

    def floats(self) -> Array:
        return dequantize(self.source) if isinstance(self.source, MXArray) else self.source

    def for_dgrad(self, recipe: Recipe) -> Array | Operand:
        """Weights that dgrad quantises as the forward matmul did keep their given tensor scale."""
        if _weights_alike(recipe) and self.tensor_scale is not None:
            return Operand(self.floats(), self.tensor_scale)
        return self.floats()

    def cotangent(self, product: Array) -> Array | Operand:
        dx = weighted(product, self.factor).astype(self.dtype)
        return dx if self.tensor_scale is None else Operand(dx, jnp.zeros_like(self.tensor_scale))


@jax.custom_jvp
def _first_order_only(x: Array) -> Array:
    return x


@_first_order_only.defjvp
def _(primals: Any, tangents: Any) -> Any:
    raise TypeError(
        "With backward_from='forward', or a whole quantiser of your own, the operands carry no "
        "second derivative. Use backward_from='original' and a Quantizer, or fake_quantize and a "
        "plain matmul."
    )


def _save(call: Call, recipe: Recipe, given: Tensor, used: Operand) -> tuple[Operand, _Saved]:
    x, scale = (given.x, given.tensor_scale) if isinstance(given, Operand) else (given, None)
    if isinstance(x, MXArray):
        return used, _Saved(x, None, None, None)
    if call.watch is not None and call.watch.observer.exact:
        return used, _Saved(x, None, scale, x.dtype)
    factor, requantised = used.derivative(), recipe.backward_from == "forward"
    if requantised and used.quantizer is not None:
        used = dataclasses.replace(used, x=_first_order_only(x)).pack()
    return used, _Saved(used.x if requantised else x, factor, scale, x.dtype)


def _linear_forward(x: Tensor, w: Tensor, call: Call, recipe: Recipe) -> tuple[Array, Any]:
    config = recipe.forward
    used = _operands(config, (x, w), FORWARD, call)
    (a, saved_x), (b, saved_w) = map(
        functools.partial(_save, call, recipe), (x, w), used, strict=True
    )
    # What is seen waits for the backward pass, which runs once even if this one is repeated.
    y, seen = _observed(FORWARD, config, (x, w), used, _multiply(config, [a, b], call), call)
    return y.astype(call.dtype), (saved_x, saved_w, call, seen)


def _repeats(recipe: Recipe) -> tuple[bool, bool]:
    """Whether the backward pass quantises the inputs, and the weights, as another matmul does.

    Layers with one input do so for wgrad, unless there is noise. Square tiles are the same for
    dgrad as they were. XLA then quantises once, and holds the result, which packed values are not
    worth giving up for.
    """
    if recipe.backward_from != "original":
        return False, False
    wgrad, side = recipe.wgrad, recipe.forward.rhs
    square = isinstance(side, Quantizer) and side.format.tiled and side.format == side.format.mT
    return (
        not any(part and part.stochastic for part in (wgrad.lhs, wgrad.transform)),
        square and not (side and side.stochastic) and _weights_alike(recipe),
    )


def _weights_alike(recipe: Recipe) -> bool:
    """Whether dgrad has the forward matmul's quantiser for the weights, and no transform."""
    return (recipe.dgrad.rhs, recipe.dgrad.transform) == (recipe.forward.rhs, None)


def _linear_backward(recipe: Recipe, residuals: Any, dy: Array) -> tuple[Any, Any, None]:
    *saved, call, forward = residuals
    late = [None if repeats else x for x, repeats in zip(saved, _repeats(recipe), strict=True)]
    # Otherwise XLA quantises every layer's backward operands at the start, and holds them all.
    late, call, forward, dy = lax.optimization_barrier((late, call, forward, dy))
    x, w = (waited or x for waited, x in zip(late, saved, strict=True))
    if recipe.wgrad.transform and late[0] is None:
        x = lax.optimization_barrier(x)  # A GPU would compute it anew for each term of a transform.
    dy, seen = dy.astype(jnp.float32), dict(forward)

    def product(role: Role, *tensors: Any) -> Array:
        config = getattr(recipe, role.name)
        if call.groups and role == WGRAD and (config.transform or call.watch):
            tensors = tuple(map(call.groups.tiled, tensors))
        given = transformed(config, tensors, role, call.key)
        used = _operands(config, given, role, call)
        y, more = _observed(role, config, given, used, _multiply(config, used, call), call)
        seen.update(more)
        return y

    dx = None if x.dtype is None else x.cotangent(product(DGRAD, dy, w.for_dgrad(recipe)))
    if recipe.backward_from == "forward" and recipe.dgrad.transform and recipe.wgrad.transform:
        # Or a GPU decodes and transforms the operands of both at once, and holds them all.
        dx, dy = lax.optimization_barrier((dx, dy))
    dw = None if w.dtype is None else w.cotangent(product(WGRAD, x.floats(), dy))
    if call.watch is not None:
        call.watch.send(seen)
    return dx, dw, None


_linear.defvjp(_linear_forward, _linear_backward)
