"""What each library runs for a case. A function returns `None` where its library cannot."""

import dataclasses
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

Run = Callable[[], Any]
MATMUL = (((1,), (0,)), ((), ()))


class Case(NamedTuple):
    """One piece of work.

    Attributes:
        shape: A tensor's; M, K and N; a number of waves; or a transformer's width.
        dtype: Of a tensor, or of a layer's operands.
        calls: How many are queued before waiting, to keep a GPU busy.
    """

    work: str
    format: str
    shape: tuple[int, ...]
    axis: int = -1
    hardware: Any = None
    dtype: str = "float32"
    calls: int = 1


@dataclasses.dataclass
class Queued:
    """A call that returns before its work is done, and how to wait for the result."""

    start: Run
    wait: Callable[[Any], Any]

    def __call__(self, calls: int = 1) -> Any:
        for _ in range(calls):
            result = self.start()
        return self.wait(result)


@functools.lru_cache(maxsize=3)
def normal(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def _array(case: Case, *shape: int, seed: int = 0) -> Any:
    import jax

    return jax.device_put(normal(*shape, seed=seed)).astype(case.dtype)


def _jax_run(function: Callable[..., Any], *args: Any, jit: bool = True) -> Run:
    import jax

    function, args = jax.jit(function) if jit else function, jax.device_put(args)
    return Queued(lambda: function(*args), jax.block_until_ready)


def _layer(dot: Callable[..., Any], case: Case, jit: bool = True) -> Run:
    import jax

    def step(x: Any, w: Any, dy: Any) -> Any:
        y, pull = jax.vjp(lambda x, w: dot(x, w, MATMUL), x, w)
        return y, pull(dy)

    m, k, n = case.shape
    shapes = enumerate([(m, k), (k, n), (m, n)])
    return _jax_run(step, *(_array(case, *shape, seed=i) for i, shape in shapes), jit=jit)


def _step(case: Case, change: Callable[[Any], Any]) -> Run:
    from experiments.benchmark.training import Step

    return Step(case.shape[0], change)


def float32(case: Case) -> Run:
    """Plain JAX: a matmul, a layer, or one pass over a tensor."""
    import jax

    dot = functools.partial(jax.lax.dot_general, precision="highest")
    if case.work == "step":
        return _step(case, lambda model: None)
    if case.work.startswith("layer"):
        return _layer(dot, case)
    if case.work == "matmul":
        return _jax_run(lambda x, w: dot(x, w, MATMUL), *_matrices(case))
    return _jax_run(lambda x: -x, _array(case, *case.shape))


def laid_out(case: Case) -> Run:
    """`float32`, with the left operand of each weight's gradient stored by rows, as ours is."""
    import jax

    from mxjax._src.xla.fusion import transposed

    def backward(saved: Any, dy: Any) -> Any:
        x, w = saved
        return dy @ w.T, transposed(x.reshape(-1, len(w))) @ dy.reshape(-1, w.shape[1])

    dense = jax.custom_vjp(lambda x, w: x @ w)
    dense.defvjp(lambda x, w: (x @ w, (x, w)), backward)
    return _hooked(lambda x, w, dimensions: dense(x, w), case)


def _hooked(dot: Callable[..., Any], case: Case) -> Run:
    """A layer, or a step whose every `Linear` multiplies with `dot`."""

    def hook(model: Any) -> None:
        from flax import nnx

        for _, layer in nnx.iter_modules(model):
            if isinstance(layer, nnx.Linear):
                layer.dot_general = lambda *args, **_: dot(*args)

    return _step(case, hook) if case.work == "step" else _layer(dot, case)


def _matrices(case: Case) -> tuple[np.ndarray, np.ndarray]:
    return normal(*case.shape[:2]), normal(*case.shape[1:], seed=1)


def mxjax(case: Case, jit: bool = True) -> Run:
    import jax

    import mxjax as mx

    format, axis = case.format, case.axis
    if case.work == "convert":
        from mxjax import checkpoint

        def anew(source: Path, destination: Path, name: str) -> None:
            jax.clear_caches()
            checkpoint.convert(source, destination, mx.Quantizer(name))  # No search, as the peer.

        return _converting(anew, case)
    if case.work == "step":
        from flax import nnx

        from experiments.recipes import RECIPES
        from mxjax.nnx import convert

        return _step(case, lambda model: convert(model, RECIPES[format], rngs=nnx.Rngs(0)))
    if case.work.startswith("layer"):
        if case.work == "layer without bfloat16":
            from mxjax._src.matmul import backend

            backend.cpu_multiplies_bfloat16 = lambda: False  # type: ignore[assignment]
        recipe = mx.recipes.mxfp8() if format == "mxfp8" else mx.recipes.ocp(format)
        return _layer(functools.partial(mx.dot_general, recipe=recipe), case, jit)
    if case.work == "instruction":
        from experiments.benchmark import waves

        op = waves.instruction(format)
        return _jax_run(op, *waves.operands(op, *case.shape), jit=jit)
    if case.work == "matmul":
        x, w = _matrices(case)
        # Cutting is what MMA-Sim does with the same words.
        quantizer = mx.Quantizer(
            format, rounding="truncate" if format == "tf32" else "nearest_even"
        )
        a, b = mx.quantize(x, quantizer), mx.quantize(w, quantizer, axis=0)
        return _jax_run(functools.partial(mx.scaled_matmul, hardware=case.hardware), a, b, jit=jit)
    x, noisy = _array(case, *case.shape), mx.Quantizer(format, rounding="stochastic")
    if case.work == "dequantize":
        return _jax_run(mx.dequantize, mx.quantize(x, format, axis), jit=jit)
    if case.work == "stochastic":
        key = jax.random.key(0)
        return _jax_run(lambda x, key: mx.fake_quantize(x, noisy, axis, key=key), x, key, jit=jit)
    return _jax_run(lambda x: getattr(mx, case.work)(x, format, axis), x, jit=jit)


def _converting(convert: Callable[[Path, Path, str], Any], case: Case) -> Run:
    from mxjax import checkpoint

    source = checkpoint.load("HuggingFaceTB/SmolLM2-135M").path

    def run() -> None:
        with tempfile.TemporaryDirectory() as folder:
            convert(source, Path(folder, "out"), case.format)

    return run


def compressed_tensors(case: Case) -> Run:
    from experiments.benchmark.compressing import convert

    return _converting(convert, case)


def eager(case: Case) -> Run:
    return mxjax(case, jit=False)


def nearest(case: Case) -> Run:
    return mxjax(case._replace(work="fake_quantize"))


def qwix(case: Case) -> Run | None:
    import qwix
    from qwix._src.core import dot_general_qt  # Its quantised dot has no public name.

    block = 16 if case.format == "nvfp4" else 32
    if case.format.startswith("mxfp6") or any(n % block for n in case.shape):
        return None
    if case.work.startswith(("layer", "step")):
        operands = ("lhs", "rhs", "dlhs_grad", "drhs_grad", "dlhs_residual", "drhs_residual")
        config = dot_general_qt.DotGeneralQtConfig(
            **{f"{name}_qtype": case.format for name in operands},
            **dict.fromkeys(("tile_size", "dlhs_tile_size", "drhs_tile_size"), block),
            use_original_residuals=True,
            disable_gradient_clipping=True,
        )
        return _hooked(functools.partial(dot_general_qt.dot_general_qt, config=config), case)

    def quantize(x: Any) -> Any:
        axis = case.axis % 2
        return qwix.quantize(x, case.format, channelwise_axes=[1 - axis], tiled_axes={axis: block})

    x = _array(case, *case.shape)
    if case.work == "dequantize":
        return _jax_run(qwix.dequantize, _jax_run(quantize, x)())
    both = case.work == "fake_quantize"
    return _jax_run(lambda x: qwix.dequantize(quantize(x)) if both else quantize(x), x)


def torchao(case: Case, compiled: bool = False) -> Run | None:
    import torch
    from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor

    if case.axis != -1 or case.shape[-1] % 32:
        return None
    gpu, dtype = torch.cuda.is_available(), getattr(torch, case.dtype)
    x = torch.from_numpy(normal(*case.shape)).to("cuda" if gpu else "cpu").to(dtype)
    elements = {"mxfp8": torch.float8_e4m3fn, "mxfp4": torch.float4_e2m1fn_x2}

    def quantize() -> Any:
        if case.format == "nvfp4":
            scale = nvfp4_tensor.per_tensor_amax_to_scale(x.abs().max())
            return nvfp4_tensor.NVFP4Tensor.to_nvfp4(x, per_tensor_scale=scale)
        return mx_tensor.MXTensor.to_mx(x, elements.get(case.format, case.format[2:]), 32)

    stored = quantize()
    run: Run = {
        "quantize": quantize,
        "dequantize": lambda: stored.dequantize(torch.float32),
        "fake_quantize": lambda: quantize().dequantize(dtype),
    }[case.work]
    if compiled:
        torch.compiler.reset()  # Or it stops compiling once it has seen a few cases.
        run = torch.compile(run, dynamic=False)
    return Queued(run, lambda _: torch.cuda.synchronize() if gpu else None)


def torchao_compiled(case: Case) -> Run | None:
    return torchao(case, compiled=True)


def _mmasim_wide(case: Case) -> Run:
    """The device's instruction, on tiles of 64 x 64. Most real ones are smaller, and run slower."""
    import torch
    from mmasim.amd.sim import MFMA
    from mmasim.nv_ptx.sim import MMA, WGMMA

    name, k = case.format.replace("float", "f"), 8 if case.format == "tf32" else 16
    instruction = {
        "volta": lambda: MMA("Volta", "m8n8k4.f32.f16.f16.f32"),
        "ampere": lambda: MMA("Ampere", f"m16n8k{k}.f32.{name}.{name}.f32"),
        "hopper": lambda: WGMMA("Hopper", f"m64n64k{k}.f32.{name}.{name}"),
        "gfx942": lambda: MFMA("CDNA3", f"f32_16x16x{k}_{name.replace('tf', 'xf')}"),
    }[str(case.hardware)]()
    x, w = (torch.from_numpy(t).to(instruction.a_type) for t in _matrices(case))

    def run() -> np.ndarray:
        rows = []
        for left in x.split(64):
            tiles = []
            for right in w.split(64, 1):
                d = torch.zeros(len(left), right.shape[1])
                for a, b in zip(
                    left.split(instruction.k, 1), right.split(instruction.k), strict=True
                ):
                    d = instruction(a, b, d)
                tiles.append(d)
            rows.append(torch.cat(tiles, 1))
        return torch.cat(rows).numpy()

    return run


def mmasim(case: Case) -> Run:
    """Blackwell's MXFP8 instruction, chained along K, in the tile shape that runs fastest."""
    if case.format != "mxfp8":
        return _mmasim_wide(case)
    import torch
    from mmasim.nv_ptx.sim import TCGen05MMABlockScale
    from torchao.prototype.mx_formats.mx_tensor import to_mx

    name = "m128n16k32.kind::mxf8f6f4.block32.f32.e4m3.e4m3.ue8m0"
    instruction = TCGen05MMABlockScale("Blackwell", name)
    # The arithmetic is symmetric, and a skinny M would leave the instruction's 128 rows empty.
    w, x = (torch.from_numpy(t.copy()) for t in (_matrices(case)[0], _matrices(case)[1].T))
    (x_scales, x), (w_scales, w) = (to_mx(t, torch.float8_e4m3fn, 32) for t in (x, w))

    def run() -> np.ndarray:
        d = torch.zeros(len(x), len(w))
        for i, j, k in np.ndindex(len(x) // 128, len(w) // 16, x.shape[1] // 32):
            rows, columns = slice(128 * i, 128 * i + 128), slice(16 * j, 16 * j + 16)
            d[rows, columns] = instruction(
                x[rows, 32 * k : 32 * k + 32],
                w[columns, 32 * k : 32 * k + 32].T,
                d[rows, columns],
                x_scales[rows, k : k + 1],
                w_scales[columns, k : k + 1].T,
            )
        return d.T.numpy()

    return run
