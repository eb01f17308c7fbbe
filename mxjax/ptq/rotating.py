"""Rotations that are folded into a model's weights, and leave its predictions as they are.

An RMS norm commutes with a rotation, once its scale is folded into the layers that read it. So the
residual stream can be turned, and so can each head's values. That spreads large weights over many.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mxjax import models
from mxjax import nnx as mxnn
from mxjax.checkpoint import folders
from mxjax.checkpoint.planning import Plan
from mxjax.checkpoint.writing import write
from mxjax.models.tensors import Tensors


def write_rotated(model: models.Streamed, folder: Path) -> dict[str, str]:
    """Saves the rotated model, with an output layer of its own. Returns the files that it left."""
    a, source = model.architecture, model.checkpoint
    if a.layer_norm or any(a.routed) or source.quantised or not source.path.is_dir():
        raise ValueError(
            "Rotating takes the folder of an unquantised model with RMS norms and no experts, "
            "such as Llama, Mistral or Qwen. Leave --rotate out."
        )
    config = {**source.config, "tie_word_embeddings": False}
    needed = folders.every_file(source.path)
    return write(folder, _tensors(model), Plan(config, (), {}), source.path, needed, False)


def _tensors(model: models.Streamed) -> Iterator[tuple[str, Any]]:
    """Each tensor of the rotated model, in the type that it had. Matrices are `(out, in)`."""
    a, source, random = model.architecture, model.checkpoint, np.random.default_rng(0)
    where = Tensors(source, a).where

    def read(variable: str) -> np.ndarray:
        return np.asarray(source[where(variable)[0].name], np.float32)

    def stored(variable: str, x: np.ndarray, like: str | None = None) -> tuple[str, np.ndarray]:
        original: Any = source[where(like or variable)[0].name]
        return where(variable)[0].name, x.astype(original.dtype)

    def rotation(size: int) -> np.ndarray:
        return np.linalg.qr(random.standard_normal((size, size), np.float32))[0]

    def by_head(x: np.ndarray, turn: np.ndarray) -> np.ndarray:
        return (x.reshape(-1, a.head_size) @ turn).reshape(x.shape)

    stream, output = rotation(a.width), "embed_tokens.weight" if a.tied else "lm_head.weight"
    yield stored("embed_tokens.weight", read("embed_tokens.weight") @ stream)
    yield stored("lm_head.weight", (read(output) * read("norm.weight")) @ stream, like=output)
    yield stored("norm.weight", np.ones(a.width))
    for index, (qkv, out, up, down) in enumerate(a.groups):
        prefix, values = f"layers.{index}.", rotation(a.head_size)
        readers = dict.fromkeys(qkv.paths, a.wiring.norms[0])
        readers |= dict.fromkeys(up.paths, a.wiring.norms[1])
        for variable, value in mxnn.weights(model.layers[index]).items():
            (path, _, leaf), x = variable.rpartition("."), np.asarray(value)
            if path in a.wiring.norms:
                x = np.ones_like(x)
            if path in readers and leaf == "weight":
                x = (x * read(f"{prefix}{readers[path]}.weight")) @ stream
            if path == qkv.paths[2]:
                x = by_head(x.T, values).T
            if path in out.paths and leaf == "weight":
                x = by_head(x, values)
            if path in out.paths + down.paths:
                x = stream.T @ x
            yield stored(prefix + variable, x)
