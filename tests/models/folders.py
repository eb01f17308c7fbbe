"""Tiny models on disk, written without PyTorch."""

import json

import jax
import numpy as np
from flax import nnx
from safetensors.numpy import load_file, save_file

from mxjax import nnx as mxnn
from mxjax.models import Decoder

LLAMA = {
    "model_type": "llama", "vocab_size": 256, "hidden_size": 64, "intermediate_size": 96,
    "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2,
    "max_position_embeddings": 64, "dtype": "float32",
}  # fmt: skip
MIXTRAL = LLAMA | {"model_type": "mixtral", "num_local_experts": 4}
TOKENS = np.random.default_rng(0).integers(0, 256, (4, 17))


def random_tensors(config, seed=0):
    """Under the names of a Llama or a Mixtral. Every matrix has a size of its own."""
    rng, tensors = np.random.default_rng(seed), {}
    outline = nnx.eval_shape(lambda: Decoder(config, rngs=nnx.Rngs(0)))
    for name, x in jax.eval_shape(mxnn.weights, outline).items():
        name = name if name.startswith("lm_head") else f"model.{name}"
        experts = [name.replace(".experts.", f".experts.{i}.") for i in range(x.shape[0])]
        for each in experts if x.ndim == 3 else [name]:
            noise = rng.standard_normal(x.shape[-2:], np.float32) * rng.uniform(0.05, 0.2)
            tensors[each] = noise + (x.ndim == 1)
    return tensors


def write_tokenizer(folder, reverse=False):
    """One token for each character. It adds a special token, pads and cuts, unless told not to.

    This is plain JSON because the library's classes differ between its versions.
    """
    alphabet = sorted(map(chr, range(256)), reverse=reverse)
    vocabulary = {letter: i for i, letter in enumerate(alphabet)}
    single = [{"SpecialToken": {"id": "!", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    settings = {
        "version": "1.0",
        "added_tokens": [],
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"!": {"id": "!", "ids": [33], "tokens": ["!"]}},
        },
        "truncation": {
            "direction": "Right", "max_length": 8, "strategy": "LongestFirst", "stride": 0,
        },
        "padding": {
            "strategy": {"Fixed": 4096}, "direction": "Right", "pad_to_multiple_of": None,
            "pad_id": 0, "pad_type_id": 0, "pad_token": "!",
        },
    }  # fmt: skip
    (folder / "tokenizer.json").write_text(json.dumps(settings))


def write(folder, config=LLAMA, seed=0):
    folder.mkdir(exist_ok=True)
    save_file(random_tensors(config, seed), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder)
    return folder


def change_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def change_tensors(folder, changes):
    """`None` removes one."""
    tensors = load_file(file := folder / "model.safetensors") | changes
    save_file({name: x for name, x in tensors.items() if x is not None}, file)
