"""PyTorch's tensors, whose bytes travel by DLPack. Its types have the names of ml_dtypes'."""

import sys
from typing import Any

import numpy as np


def from_torch(x: Any) -> Any:
    """A NumPy copy of a PyTorch tensor, with pairs of FP4 codes as uint8. Anything else as it is.

    JAX reads its arguments later, by when the tensor itself may have changed.
    """
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(x, torch.Tensor):
        return x
    if x.device.type != "cpu":
        raise ValueError(f"This PyTorch tensor is on {x.device}. Call .cpu() on it first.")
    if x.layout != torch.strided or x.is_quantized or hasattr(x, "__tensor_flatten__"):
        raise TypeError(
            f"This {type(x).__name__} is no plain dense tensor. Pass its values, or give its "
            "elements and scales to MXArray.from_packed."
        )
    name = str(x.dtype).removeprefix("torch.").replace("float4_e2m1fn_x2", "uint8")
    plain = x.detach().resolve_neg()
    plain = plain.view(torch.uint8) if plain.element_size() == 1 else plain
    flat = plain.new_empty(x.numel())
    flat.view(x.shape).copy_(plain)
    return np.from_dlpack(flat.view(torch.uint8)).view(name).reshape(x.shape)


def to_torch(x: Any, dtype: str | None = None) -> Any:
    """A PyTorch copy of an array, as its own type or as the one named."""
    import torch

    x = np.array(x, order="C")
    raw = torch.from_dlpack(x.view(f"u{x.itemsize}"))
    return raw.view(getattr(torch, dtype or x.dtype.name, raw.dtype))
