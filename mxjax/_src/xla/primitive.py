"""Turns a function of arrays into a JAX primitive with every rule that JAX asks for."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from mxjax._src.xla import mappings
from mxjax._src.xla.apart import lower_apart, on_one_device
from mxjax._src.xla.cuda import for_cuda

# XLA keeps to 256-bit vectors by default. Only an outermost jit, as in an eager call, gets more.
CPU_OPTIONS = {"xla_cpu_prefer_vector_width": 512}

Mapped = tuple[tuple[int | None, ...], ...]


@contextlib.contextmanager
def wide_types() -> Iterator[None]:
    """Traces with 64-bit types and standard promotion, whatever the caller has configured."""
    with (
        jax.enable_x64(True),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield


class Primitive:
    """One equation in a jaxpr, defined by a function that takes pytrees and static keywords.

    Args:
        name: What the jaxpr shows.
        function: The reference, which returns a pytree of arrays. It is traced with 64-bit types.
        tangent: Maps `(primals, tangents)` and the keywords to the tangent of a single result.
            Zero tangents are `None`. Without this rule, the results are constants.
        once: Whether a CPU's compiler optimises equal calls once and copies the result, or a
            function of the keywords that says so. This suits a long function that a deep model
            repeats, but no loop around it can then merge with its own.
        **lowerings: For a platform such as `cpu`, a function to use in the reference's place.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        tangent: Callable[..., Array] | None = None,
        *,
        once: bool | Callable[..., bool] = False,
        **lowerings: Callable[..., Any],
    ) -> None:
        self.on_cpu, self.tangent, self.once = lowerings.pop("cpu", function), tangent, once
        self.primitive = primitive = core.Primitive(name)
        primitive.multiple_results = True
        primitive.def_impl(self._run)
        primitive.def_abstract_eval(self._types)
        batching.primitive_batchers[primitive] = self._batch
        ad.primitive_jvps[primitive] = self._jvp
        lowerings["cuda"] = for_cuda(lowerings.get("cuda", function))
        for platform, variant in [(None, function), *lowerings.items()]:
            lowering = mlir.lower_fun(functools.partial(_apply, variant))
            mlir.register_lowering(primitive, lowering, platform=platform)
        mlir.register_lowering(primitive, self.lower_for_cpu, platform="cpu")

    def __call__(self, *args: Any, **params: Any) -> Sequence[Array]:
        """Binds the primitive, and returns the leaves of its result."""
        leaves, tree = jax.tree.flatten(vary_together(args))
        return self.primitive.bind(*leaves, tree=tree, mapped=(), **params)

    def _types(self, *avals: Any, **params: Any) -> list[Any]:
        # Tracing carries shardings and manual axes through, as a hand-written rule would have to.
        # A CPU's lowering then reuses this trace.
        trace = jax.make_jaxpr(functools.partial(_apply, self.on_cpu, **params))
        return [aval.update(weak_type=False) for aval in trace(*avals).out_avals]

    def lower_for_cpu(
        self, context: Any, *leaves: Any, tree: Any, mapped: Mapped, **params: Any
    ) -> Any:
        """Every call that is compiled for a CPU comes through here."""
        mappings.BUDGET.spend()
        function = functools.partial(_apply, self.on_cpu, tree=tree, mapped=mapped, **params)
        once = self.once(**params) if callable(self.once) else self.once
        if once and on_one_device(context.module_context):
            return lower_apart(self.primitive.name, function, context, leaves)
        return mlir.lower_fun(function)(context, *leaves)

    def _run(self, *leaves: Array, **params: Any) -> list[Array]:
        with jax.disable_jit(False):
            return _compiled(self.primitive, **params)(*leaves)

    def _batch(
        self, leaves: Any, axes: Any, /, *, mapped: Mapped, **params: Any
    ) -> tuple[Any, Any]:
        # The lowering applies the vmap, so each example keeps its own tensor scale and noise.
        results = self.primitive.bind(*leaves, mapped=(*mapped, tuple(axes)), **params)
        return results, [0] * len(results)

    def _jvp(self, leaves: Any, dots: Any, *, tree: Any, mapped: Mapped, **params: Any) -> Any:
        results = self.primitive.bind(*leaves, tree=tree, mapped=mapped, **params)
        if (tangent := self.tangent) is None:
            return results, [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results]
        dots = [
            None if isinstance(dot, ad.Zero) or not jnp.issubdtype(x.dtype, jnp.floating) else dot
            for x, dot in zip(leaves, dots, strict=True)
        ]

        def flat(leaves: Sequence[Array], dots: Sequence[Array | None]) -> Array:
            return tangent(tree.unflatten(leaves), tree.unflatten(dots), **params)

        return results, [_vmap(flat, mapped, arguments=2)(tuple(leaves), tuple(dots))]


def _apply(function: Any, *leaves: Array, tree: Any, mapped: Mapped, **params: Any) -> list[Array]:
    # To JAX's caches, no mesh is not the same as the empty one that a lowering sets.
    with wide_types(), jax.sharding.use_abstract_mesh(jax.sharding.get_abstract_mesh()):
        return _traced_once(leaves, function, tree, mapped, tuple(sorted(params.items())))


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4), inline=True)
def _traced_once(leaves: Any, function: Any, tree: Any, mapped: Mapped, params: Any) -> list[Array]:
    def flat(leaves: Sequence[Array]) -> list[Array]:
        return jax.tree.leaves(function(*tree.unflatten(leaves), **dict(params)))

    return _vmap(flat, mapped)(leaves)


def _vmap(function: Callable[..., Any], mapped: Mapped, arguments: int = 1) -> Callable[..., Any]:
    for axes in mapped:
        function = jax.vmap(function, in_axes=(axes,) * arguments)
    return function


@functools.lru_cache(maxsize=4096)
def _compiled(primitive: core.Primitive, **params: Any) -> Callable[..., list[Array]]:
    def bind(*leaves: Array) -> list[Array]:
        return primitive.bind(*leaves, **params)

    bind.__name__ = primitive.name
    return mappings.disposable_jit(bind, compiler_options=CPU_OPTIONS)


def varying_axes(tree: Any) -> frozenset[Any]:
    """The axes of an enclosing `shard_map` along which any leaf differs between devices."""
    traced = (x for x in jax.tree.leaves(tree) if isinstance(x, jax.core.Tracer))
    return frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in traced))


def vary_together(tree: Any) -> Any:
    """Makes all leaves vary alike, so that a replicated one's gradient is summed over devices."""
    if not (axes := varying_axes(tree)):
        return tree

    def cast(x: Array) -> Array:
        missing = tuple(axes - varying_axes(x))
        return lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(cast, tree)
