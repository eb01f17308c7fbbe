"""A transformer's whole training step."""

import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

from experiments import fitting


class Step:
    """Two Llama layers of `width` and AdamW, on 4 sequences of 256 bytes.

    Attributes:
        compile_seconds: The time to trace and compile.
        mebibytes: The memory that XLA assigns to arguments, results and temporaries.
    """

    def __init__(self, width: int, change: Callable[[nnx.Module], Any]) -> None:
        model = fitting.small_llama(width, layers=2, vocabulary=256, seed=0)
        change(model)
        optimizer = nnx.Optimizer(model, optax.adamw(1e-4), wrt=nnx.Param)
        graph, self.state = nnx.split((model, optimizer))
        self.tokens = jax.device_put(np.random.default_rng(0).integers(0, 256, (4, 257), np.int32))

        def step(state: Any, tokens: jax.Array) -> Any:
            model, optimizer = nnx.merge(graph, state)
            optimizer.update(model, nnx.grad(fitting.loss)(model, tokens))
            return nnx.state((model, optimizer))

        start = time.perf_counter()
        self.compiled = jax.jit(step, donate_argnums=0).lower(self.state, self.tokens).compile()
        self.compile_seconds = time.perf_counter() - start
        used: Any = self.compiled.memory_analysis()
        held = used.argument_size_in_bytes + used.output_size_in_bytes - used.alias_size_in_bytes
        self.mebibytes = (held + used.temp_size_in_bytes) / 2**20

    def __call__(self) -> None:
        self.state = jax.block_until_ready(self.compiled(self.state, self.tokens))
