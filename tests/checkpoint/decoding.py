"""Decodes a servable folder from its bytes, as its layout prescribes. No mxjax here."""

import re
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_E2M3 = [(m + 8 * (e > 0)) * 2.0 ** (max(e, 1) - 4) for e in range(4) for m in range(8)]
E2M3 = torch.tensor([*_E2M3, *(-x for x in _E2M3)])


def values(elements, scales, divisor=None):
    """In float32, with blocks along the last axis."""
    if elements.dtype == torch.uint8 and elements.numel() == 24 * scales.numel():
        bits = (elements[..., None] >> torch.arange(8) & 1).reshape(*scales.shape, 32, 6)
        elements = E2M3[(bits << torch.arange(6)).sum(-1)]
    elif elements.dtype == torch.uint8:
        elements = E2M1[torch.stack([elements & 15, elements >> 4], -1).long()]
    scales = 2.0 ** (scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()
    scales = scales if divisor is None else scales / divisor
    return (elements.float().reshape(*scales.shape, -1) * scales[..., None]).flatten(-2)


def tensors(folder):
    return {
        k: x for file in Path(folder).glob("model*.safetensors") for k, x in load_file(file).items()
    }


def write_decoded(source, converted, folder):
    """The source's model, in its own names and shapes, holding what `converted` decodes to."""
    stored, found = tensors(converted), {}
    for name, x in stored.items():
        if name.endswith(".weight_scale"):
            stem = name.removesuffix("_scale")
            elements = stored.get(f"{stem}_packed", stored.get(stem))
            found[stem] = values(elements, x, stored.get(f"{stem}_global_scale"))
        elif name.endswith("_proj_scales"):
            stem = name.removesuffix("_scales")
            found[stem] = values(stored[f"{stem}_blocks"], x).mT
    stored |= found
    result = {}
    for name, x in tensors(source).items():
        if name not in stored:  # Stacked experts, which servers take one by one.
            layer, kind = re.fullmatch(r"(.*)\.(gate_up|down)_proj", name).groups()
            stack = torch.stack(
                [
                    torch.cat(
                        [stored[f"{layer}.{i}.{part}_proj.weight"] for part in kind.split("_")]
                    )
                    for i in range(len(x))
                ]
            )
            stored[name] = stack if stack.shape == x.shape else stack.mT  # None is square.
        result[name] = stored[name].to(x.dtype).contiguous()
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    save_file(result, Path(folder, "model.safetensors"), {"format": "pt"})
