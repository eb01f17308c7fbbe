"""Inputs whose features go together, as a real model's do, and a tiny language model on disk."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.support import normal

CONFIG = {
    "model_type": "llama", "vocab_size": 128, "hidden_size": 64, "intermediate_size": 96,
    "num_hidden_layers": 2, "num_attention_heads": 2, "tie_word_embeddings": True,
    "num_key_value_heads": 1, "dtype": "bfloat16",
}  # fmt: skip
# Few distinct tokens, so that the inputs of a random model have some structure.
TOKENS = np.random.default_rng(0).integers(3, 20, (16, 32))
CALIBRATION, HELD_OUT = TOKENS[:8], TOKENS[8:]


def correlated(tokens, width, seed=0):
    mixing = normal(width, width) * 0.85 ** np.arange(width, dtype=np.float32)[:, None]
    return normal(tokens, width, seed=seed + 1) @ mixing


def write_tokenizer(folder):
    """Its words are the tokens' numbers. Returns a text of `CALIBRATION`."""
    tokenizer = Tokenizer(models.WordLevel({str(i): i for i in range(128)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(f"{folder}/tokenizer.json")
    return "\n".join(" ".join(map(str, window)) for window in CALIBRATION)


def write_llama(folder="model"):
    shapes = {"embed_tokens": (128, 64), "norm": (64,)}
    for i in range(2):
        shapes |= {f"layers.{i}.self_attn.{x}_proj": (32 if x in "kv" else 64, 64) for x in "qkvo"}
        shapes |= {f"layers.{i}.mlp.{x}_proj": (96, 64) for x in ("gate", "up")}
        shapes[f"layers.{i}.mlp.down_proj"] = (64, 96)
        shapes |= {f"layers.{i}.{x}_layernorm": (64,) for x in ("input", "post_attention")}
    tensors = {
        f"model.{name}.weight": normal(*shape, seed=i) / 8 + (len(shape) == 1)
        for i, (name, shape) in enumerate(shapes.items())
    }
    Path(folder).mkdir()
    save_file(tensors, f"{folder}/model.safetensors")
    Path(folder, "config.json").write_text(json.dumps(CONFIG))
    Path("text.txt").write_text(write_tokenizer(folder))
    return tensors
