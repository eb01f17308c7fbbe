"""A model converted by the compressed-tensors package's own functions, with nothing around them."""

import json
import shutil
from pathlib import Path

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file

PRESETS = {"nvfp4": "NVFP4A16", "mxfp4": "MXFP4A16", "mxfp6_e2m3": "MXFP6A16", "mxfp8": "MXFP8A16"}


def convert(source: Path, destination: Path, format: str) -> None:
    """Quantises the projections of a model that has one shard."""
    scheme = preset_name_to_scheme(PRESETS[format], ["Linear"])
    layout = infer_module_format(torch.nn.Linear, scheme).value
    compressor = BaseCompressor.get_value_from_registry(layout)
    tensors = load_file(source / "model.safetensors")
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        state = {"weight": tensors.pop(name)}
        blocks = state["weight"].unflatten(-1, (-1, scheme.weights.group_size))
        low, high = blocks.amin(-1), blocks.amax(-1)
        if format == "nvfp4":
            state["weight_global_scale"] = generate_gparam(low.min(), high.max())
        scale = state.get("weight_global_scale")
        state["weight_scale"], _ = calculate_qparams(low, high, scheme.weights, global_scale=scale)
        for key, part in compressor.compress(state, scheme).items():
            tensors[name.removesuffix("weight") + key] = part
    shutil.copytree(source, destination, ignore=shutil.ignore_patterns("*.safetensors"))
    save_file(tensors, destination / "model.safetensors", {"format": "pt"})
    settings = QuantizationConfig(
        config_groups={"group_0": scheme},
        format=layout,
        quantization_status="compressed",
        ignore=["lm_head"],
    )
    config = json.loads((source / "config.json").read_bytes())
    config["quantization_config"] = settings.model_dump(mode="json")
    (destination / "config.json").write_text(json.dumps(config))
