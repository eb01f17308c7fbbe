"""What the compiler is given, and what it makes of that. No test here looks at time."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import mxjax as mx
from mxjax._src.xla import fusion
from mxjax._src.xla.keys import fold_in
from mxjax._src.xla.primitive import Primitive
from tests.support import MATMUL, assert_same_bits, normal, quick_if

X = normal(32, 32)
halved = Primitive("halved", lambda x: fusion.materialize(x / 2) + 1, once=True)


def thrice(x):
    return halved(halved(halved(x)[0])[0])[0]


def steps(function, *args):
    """The lines of the main computation, as compiled for a CPU."""
    with jax.default_device(jax.devices("cpu")[0]):
        text = jax.jit(function).lower(*args).compile().as_text()
    return text[text.index("\nENTRY") :]


def lowered(function, *args, platform="cpu"):
    return jax.jit(function).trace(*args).lower(lowering_platforms=(platform,)).as_text()


def test_equal_calls_are_one_function_that_is_optimised_apart():
    callees = re.findall(r"call (@\w+).*compilation_unit", lowered(thrice, X))
    assert len(callees) == 3 and len(set(callees)) == 1
    assert steps(thrice, X).count('compilation_unit="halved"') == 3


def test_nothing_is_apart_that_may_be_partitioned_or_fused_on_a_gpu():
    mesh = Mesh(jax.devices("cpu"), ("x",))
    texts = (
        lowered(thrice, jax.device_put(X, NamedSharding(mesh, P("x")))),
        jax.export.export(jax.jit(thrice), platforms=["cpu"])(X).mlir_module(),
        lowered(thrice, X, platform="cuda"),
    )
    assert not any("compilation_unit" in text for text in texts)
    assert "inlineable" not in texts[2]


def test_a_function_apart_has_no_tracebacks_for_jaxlib_to_hang_on():
    module = jax.jit(thrice).trace(X).lower(lowering_platforms=("cpu",)).compiler_ir()
    main, *called = ({str(op.location) for op in f.entry_block} for f in module.body)
    assert called == [{"loc(unknown)"}] * 2 and "thrice" in str(main)


def test_calls_apart_keep_their_values_in_loops_and_in_donated_memory():
    def step(x, _):
        return halved(x)[0].at[0].add(x[1]), x

    expected, x = [], X[0]
    for _ in range(3):
        expected.append(x)
        x = x / 2 + 1 + (np.arange(32) == 0) * x[1]
    found = jax.jit(lambda x: jax.lax.scan(step, x, length=3), donate_argnums=0)(jnp.array(X[0]))
    assert_same_bits(found, (x, np.stack(expected)))


def test_a_call_is_traced_once_for_its_types_and_its_lowering():
    traces = []
    primitive = Primitive("counted", lambda x: traces.append(1) or -x)
    for wrap in (lambda f: f, jax.checkpoint):
        lowered(wrap(lambda x: primitive(primitive(x)[0])), X)
    assert len(traces) == 1


def test_materialize_parts_two_loops_and_copies_nothing():
    found = re.findall(r" (fusion|copy|while)\(", steps(lambda x: fusion.materialize(2 * x) + x, X))
    assert found == ["fusion", "fusion"]


def test_transposed_moves_the_data():
    assert "f32[32,8]{1,0}" in steps(lambda x: fusion.transposed(x) @ x, X[:8])


def test_keep_shape_is_a_barrier_on_a_cpu_only():
    texts = [lowered(fusion.keep_shape, X, platform=platform) for platform in ("cpu", "cuda")]
    assert ["optimization_barrier" in text for text in texts] == [True, False]


def test_largest_keeps_a_branch_under_vmap():
    def branch(x):
        return jax.lax.cond(fusion.largest(x > 0), jnp.sin, jnp.cos, x)

    assert "cond[" in str(jax.make_jaxpr(jax.vmap(branch))(X))


def layers(recipe, x, weights, dys):
    def forward(x, weights):
        key = jax.random.key(0)
        return [mx.dot_general(x, w, MATMUL, recipe=recipe, key=key) for w in weights]

    ys, pull = jax.vjp(forward, x, weights)
    return ys, pull(dys)


@pytest.mark.parametrize(("name", "each"), [("mxfp8", 4), quick_if(False, "nvfp4", 3)])
def test_layers_with_one_input_quantise_it_once_forward_and_once_for_wgrad(name, each):
    """Each also quantises its gradient twice, and its weights twice unless they are in tiles."""
    recipe = getattr(mx.recipes, name)()
    text = steps(lambda *args: layers(recipe, *args), X, [X] * 3, [X] * 3)
    assert len(re.findall(r' call\(.*compilation_unit="mx_operand"', text)) == 2 + 3 * each


@pytest.mark.parametrize(
    ("name", "waiting"),
    [
        ("mxfp4_amd", ["bf16[8,16]", "bf16[8,32]"]),  # The inputs have a barrier of their own.
        ("mxfp8", ["bf16[32,16]", "bf16[8,16]"]),
        ("mxfp4_tseng", ["bf16[8,32]", "bf16[32,16]", "u32[2]", "bf16[8,16]"]),
    ],
)
def test_what_cannot_be_shared_waits_for_the_gradient_which_is_not_widened(name, waiting):
    x, w, dy = (jnp.ones(shape, jnp.bfloat16) for shape in [(8, 32), (32, 16), (8, 16)])
    jaxpr = jax.make_jaxpr(functools.partial(layers, getattr(mx.recipes, name)()))(x, [w], [dy])
    barriers = re.findall(r"((?:\w+:\w+\[[\d,]*\]\s+)+)= optimization_barrier", str(jaxpr))
    assert re.findall(r":(\S+)", "".join(barriers)) == waiting


def test_random_signs_are_hashed_once_and_not_in_each_operands_loop():
    def both(x, key):
        return [mx.Hadamard(2, "random")(x, axis, key=key) for axis in (0, 1)]

    text = steps(both, X, jax.random.key(0))
    assert len(re.findall(r' call\(.*compilation_unit="mx_signs"', text)) == 1


def test_fold_in_is_jaxs_without_its_loop():
    def keys(fold_in, key, numbers):
        one, each = fold_in(key, numbers[0]), jax.vmap(fold_in, (None, 0))(key, numbers)
        return jax.random.key_data(one), jax.random.key_data(each)

    args = jax.random.key(7), np.uint32([0, 1, 2**32 - 1])
    ours = functools.partial(keys, fold_in)
    assert_same_bits(
        jax.jit(ours)(*args), jax.jit(keys, static_argnums=0)(jax.random.fold_in, *args)
    )
    assert "while" not in lowered(ours, *args)
